"""Saving and copying a model that contains a `RemoteLoss`, against a server that requires credentials."""

import copy
import io
import pickle

import pytest
import trustme

import lossd
from tests.optional import require_package
from tests.servers import run_server

torch = require_package("torch")
RemoteLoss = require_package("lossd.torch").RemoteLoss

TOKEN = "secret-token"
SCORES, LABELS, EXPECTED_LOSS = torch.tensor([[3.0, 0.0]]), [1], 4


@pytest.fixture(scope="module")
def secure_client_arguments(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("credentials"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for name in ("lossd.test", "worker"):
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(directory / name)
    (directory / "tokens").write_text(TOKEN)
    with run_server(
        *("--tls-cert", directory / "lossd.test", "--tls-key", directory / "lossd.test"),
        *("--tls-client-ca", directory / "ca.pem", "--token-file", directory / "tokens"),
    ) as server:
        tls = lossd.TLS(directory / "ca.pem", directory / "worker", directory / "worker", "lossd.test")
        yield {"address": server.address, "token": TOKEN, "tls": tls}


@pytest.fixture
def criterion(secure_client_arguments, monkeypatch):
    for name in ("LOSSD_TOKEN", "LOSSD_TLS_CLIENT_CERT", "LOSSD_TLS_CLIENT_KEY"):
        monkeypatch.delenv(name, raising=False)
    with lossd.Client(**secure_client_arguments) as client:
        yield RemoteLoss(client, "svm")


def save_module(module):
    file = io.BytesIO()
    torch.save(module, file)
    return file.getvalue()


def load_module(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@pytest.mark.parametrize(("dumps", "loads"), [(save_module, load_module), (pickle.dumps, pickle.loads)])
def test_saved_model_has_no_secrets(criterion, secure_client_arguments, monkeypatch, dumps, loads):
    assert criterion(SCORES, LABELS) == EXPECTED_LOSS
    content = dumps(torch.nn.ModuleList([torch.nn.Linear(2, 2), criterion]))
    assert TOKEN.encode() not in content
    assert b"PRIVATE KEY" not in content
    assert criterion(SCORES, LABELS) == EXPECTED_LOSS

    loaded = loads(content)[1]
    with pytest.raises(lossd.Unauthenticated):
        loaded(SCORES, LABELS)
    loaded.client = criterion.client
    assert loaded(SCORES, LABELS) == EXPECTED_LOSS

    monkeypatch.setenv("LOSSD_TOKEN", TOKEN)
    monkeypatch.setenv("LOSSD_TLS_CLIENT_KEY", str(secure_client_arguments["tls"].key))
    assert loads(content)[1](SCORES, LABELS) == EXPECTED_LOSS


def test_checkpoint_has_no_secrets_wherever_it_holds_the_client(criterion):
    model = torch.nn.ModuleList([criterion])
    model.client = criterion.client
    content = save_module({"model": model, "client": criterion.client})
    assert TOKEN.encode() not in content
    assert b"PRIVATE KEY" not in content
    assert TOKEN.encode() in pickle.dumps(criterion.client)


@pytest.mark.parametrize("copy_module", [copy.copy, copy.deepcopy])
def test_copy_shares_client_but_not_options(criterion, copy_module):
    copied = copy_module(criterion)
    copied.margin = 2
    assert copied.client is criterion.client
    assert (criterion(SCORES, LABELS), copied(SCORES, LABELS)) == (EXPECTED_LOSS, EXPECTED_LOSS + 1)


def test_model_with_local_client_can_be_saved(local):
    assert load_module(save_module(RemoteLoss(local, "svm")))(SCORES, LABELS) == EXPECTED_LOSS
