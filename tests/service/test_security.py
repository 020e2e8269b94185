"""Tokens, TLS and mutual TLS."""

import pickle
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import grpc
import pytest
import trustme

import lossd
from lossd.v1.service_pb2 import DESCRIPTOR
from lossd_server.service.config import Config
from lossd_server.service.server import Server, parse_listen_address
from tests.proxy import run_proxy
from tests.servers import LOSSD, build_environment, run_server, wait_until
from tests.service.callers import (
    assert_evaluate_succeeds,
    get_rpc_path,
    make_batch,
    open_channel,
    write_tls_options,
)

TOKENS = '\ufeff# the team\r\nfirst-secret  vision "team"\r\n\r\nsecond-secret\r\n'
EXPIRED_VALIDITY = {
    "not_before": datetime(2001, 1, 1, tzinfo=UTC),
    "not_after": datetime(2002, 1, 1, tzinfo=UTC),
}


@pytest.fixture(scope="module")
def token_server(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    path.write_bytes(TOKENS.encode())
    with run_server("--token-file", path, "--log-level", "debug") as server:
        yield server


def test_each_token_is_accepted_and_counted_by_name(token_server, connect, transport):
    for token, name in ("first-secret", 'vision "team"'), ("second-secret", "line-4"):
        with connect(token_server.address, token=token) as client:
            assert_evaluate_succeeds(client)
        wait_until(
            lambda name=name: token_server.get_metric("lossd_calls_total", token=name, transport=transport)
        )


@pytest.mark.parametrize("token", [None, "first-secre", "first-secret2", "vision", "#"])
def test_unknown_tokens_are_rejected(token_server, connect, token):
    with connect(token_server.address, token=token) as client, pytest.raises(lossd.Unauthenticated):
        client.evaluate(*make_batch())


def test_every_rpc_except_health_requires_token(token_server):
    methods = [get_rpc_path(method.name) for method in DESCRIPTOR.services_by_name["LossService"].methods]
    with open_channel(token_server.address) as channel:
        for method in *methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo":
            for metadata in (), (("authorization", "Basic first-secret"),):
                assert (
                    channel.stream_stream(method)(iter([b""]), metadata=metadata).code().name
                    == "UNAUTHENTICATED"
                )
        assert channel.unary_unary("/grpc.health.v1.Health/Check").future(b"").code() is grpc.StatusCode.OK


def test_tokens_are_absent_from_reprs_errors_logs_and_metrics(token_server):
    client = lossd.Client(token_server.address, token="first-secret")
    assert_evaluate_succeeds(pickle.loads(pickle.dumps(client)))
    with pytest.raises(lossd.Unauthenticated) as wrong:
        lossd.Client(token_server.address, token="wrong-secret").info()
    with pytest.raises(lossd.InvalidInput) as malformed:
        lossd.Client(token_server.address, token="a secret\n")
    wait_until(lambda: {"OK", "UNAUTHENTICATED"} <= {entry.get("code") for entry in token_server.read_log()})
    outputs = (
        client,
        vars(client._transport),
        wrong.value,
        malformed.value,
        token_server.read_log(),
        token_server.fetch_metrics_page(),
    )
    assert "secret" not in repr(outputs)


def test_environment_token_is_ignored_with_explicit_address(token_server, monkeypatch):
    monkeypatch.setenv("LOSSD_ADDRESS", token_server.address)
    monkeypatch.setenv("LOSSD_TOKEN", "first-secret")
    assert_evaluate_succeeds(lossd.Client())
    with pytest.raises(lossd.Unauthenticated):
        lossd.Client(token_server.address).info()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none\n", "contains no token"),
        ("secret a\nsecret b", "repeats a token on line 2"),
        ("secreté", "on line 1"),
    ],
)
def test_invalid_token_file_is_rejected(tmp_path, text, message):
    (tmp_path / "tokens").write_text(text, "utf-8")
    with pytest.raises(lossd.InvalidInput, match=message) as raised:
        Server(Config(token_file=tmp_path / "tokens"))
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


NON_LOOPBACK_ADDRESSES = ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "node.invalid:1", "127.0.0.1.invalid:1"]


@pytest.mark.parametrize("listen", NON_LOOPBACK_ADDRESSES)
def test_non_loopback_listen_requires_authentication_or_opt_in(listen):
    with pytest.raises(lossd.InvalidInput, match="--allow-anonymous"):
        parse_listen_address(Config(listen=listen, tls_cert=Path("cert"), tls_key=Path("key")))
    for option in {"token_file": Path("tokens")}, {"tls_client_ca": Path("ca")}, {"allow_anonymous": True}:
        assert str(parse_listen_address(Config(listen=listen, **option))) == listen


@pytest.mark.parametrize("address", [*NON_LOOPBACK_ADDRESSES, "localhost:1,node.invalid:1"])
def test_cleartext_token_to_remote_host_requires_opt_in(address):
    with pytest.raises(lossd.InvalidInput, match="allow_cleartext_token"):
        lossd.Client(address, token="secret")
    for option in {"allow_cleartext_token": True}, {"tls": True}:
        assert lossd.Client(address, token="secret", **option).address == address


@pytest.mark.parametrize("address", ["localhost:1", "127.0.0.2:1", "[::1]:1"])
def test_loopback_requires_no_opt_in(address):
    assert lossd.Client(address, token="secret").address == str(parse_listen_address(Config(listen=address)))


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


def assert_all_unavailable(*clients, match=None):
    for future in [client.submit(*make_batch(), timeout=1) for client in clients]:
        with pytest.raises(lossd.Unavailable, match=match):
            future.result()


def test_tls(tmp_path, authority):
    ca = tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    with run_server(*write_tls_options(tmp_path, authority.issue_cert("127.0.0.1", "lossd.test"))) as server:
        for shared_memory in True, False:
            assert_evaluate_succeeds(lossd.Client(server.address, tls=ca, shared_memory=shared_memory))
        assert_evaluate_succeeds(
            lossd.Client([server.address] * 2, tls=lossd.TLS(ca, server_name="lossd.test"))
        )
        wrong = None, True, trustme.CA().cert_pem.bytes(), lossd.TLS(ca, server_name="other.test")
        assert_all_unavailable(*(lossd.Client(server.address, tls=tls) for tls in wrong))
        health = [*LOSSD, "health", "--server", server.address, "--tls-ca", ca]
        assert subprocess.check_output(health, env=build_environment(), text=True) == "SERVING\n"


@pytest.mark.parametrize(
    ("validity", "message"),
    [
        (EXPIRED_VALIDITY, "expired on 2002-01-01"),
        ({"not_before": datetime(2200, 1, 1, tzinfo=UTC)}, "is not valid before 2200-01-01"),
    ],
)
def test_server_does_not_start_with_certificate_outside_its_validity(tmp_path, authority, validity, message):
    options = write_tls_options(tmp_path, authority.issue_cert("127.0.0.1", **validity))
    serve = [*LOSSD, "serve", "--listen", "127.0.0.1:0", *options]
    process = subprocess.run(serve, env=build_environment(), capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    assert process.stderr.startswith(f"lossd: --tls-cert {options[1]} {message}")


@pytest.mark.parametrize("address_count", [1, 2])
def test_server_name_indication_has_no_port(tmp_path, authority, address_count):
    options = write_tls_options(tmp_path, authority.issue_cert("localhost"))
    with run_server(*options) as server, run_proxy(server.address) as proxy:
        addresses = [proxy.address.replace("127.0.0.1", "localhost")] * address_count
        with lossd.Client(addresses, tls=authority.cert_pem.bytes()) as client:
            assert_evaluate_succeeds(client)
    (client_hello,) = proxy.first_packets[0]
    assert b"\x00\x09localhost" in client_hello  # The name follows its length.


def test_refusal_on_ipv6_does_not_hide_tls_error_of_localhost(tmp_path, authority):
    with run_server(*write_tls_options(tmp_path, authority.issue_cert("localhost"))) as server:
        address, other_ca = server.address.replace("127.0.0.1", "localhost"), trustme.CA().cert_pem.bytes()
        assert_all_unavailable(
            *(lossd.Client(address, tls=other_ca) for _ in range(6)), match="(?i)handshake"
        )
        assert_all_unavailable(*(lossd.Client(address) for _ in range(6)), match="requires TLS")


def test_mutual_tls(tmp_path, authority):
    clients = trustme.CA()
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    options = write_tls_options(tmp_path, authority.issue_cert("127.0.0.1"))
    with run_server(*options, "--tls-client-ca", tmp_path / "clients.pem", "--log-level", "debug") as server:

        def connect_with_certificate(certificate):
            pems = authority.cert_pem, certificate.cert_chain_pems[0], certificate.private_key_pem
            tls = lossd.TLS(*(pem.bytes() for pem in pems))
            assert "PRIVATE" not in repr(tls)
            return lossd.Client(server.address, tls=tls)

        assert_evaluate_succeeds(connect_with_certificate(clients.issue_cert("worker", common_name="vision")))
        wait_until(lambda: any(entry.get("token") == "vision" for entry in server.read_log()))
        assert server.get_metric("lossd_calls_total", token="vision") == 1
        assert_all_unavailable(lossd.Client(server.address), match="requires TLS")
        health = [*LOSSD, "health", "--server", server.address]
        assert b"requires TLS" in subprocess.run(health, env=build_environment(), capture_output=True).stderr
        assert_all_unavailable(
            lossd.Client(server.address, tls=authority.cert_pem.bytes()),
            match="requires a client certificate",
        )
        assert_all_unavailable(
            connect_with_certificate(authority.issue_cert("worker")),
            connect_with_certificate(clients.issue_cert("worker", **EXPIRED_VALIDITY)),
            match="rejected the client certificate",
        )


def test_invalid_tls_files_are_named_in_error(tmp_path, authority):
    _, cert, _, key = write_tls_options(tmp_path, authority.issue_cert("127.0.0.1"))
    authority.private_key_pem.write_to_path(tmp_path / "other.pem")
    for config, message in (
        (Config(tls_client_ca=cert), "requires both --tls-cert and --tls-key"),
        (Config(tls_cert=cert, tls_key=tmp_path / "other.pem"), "other.pem is not the unencrypted PEM key"),
        (Config(tls_cert=cert, tls_key=tmp_path / "absent.pem"), "absent.pem cannot be read"),
        (
            Config(tls_cert=cert, tls_key=key, tls_client_ca=key),
            "--tls-client-ca contains no PEM certificate",
        ),
    ):
        with pytest.raises(lossd.InvalidInput, match=message):
            Server(config)
    with pytest.raises(lossd.InvalidInput, match="only one of cert and key"):
        lossd.Client("localhost:1", tls=lossd.TLS(cert=cert))


def test_environment_supplies_tls_and_removed_secrets(tmp_path, authority, monkeypatch):
    ca, combined, tokens = tmp_path / "ca.pem", tmp_path / "worker.pem", tmp_path / "tokens"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("worker").private_key_and_cert_chain_pem.write_to_path(combined)
    tokens.write_text("first-secret")
    options = write_tls_options(tmp_path, authority.issue_cert("lossd.test"))
    with run_server(*options, "--tls-client-ca", ca, "--token-file", tokens) as server:
        variables = {"TOKEN": "first-secret", "TLS_CA": ca, "TLS_SERVER_NAME": "lossd.test"}
        variables |= {"ADDRESS": server.address, "TLS_CLIENT_CERT": combined, "TLS_CLIENT_KEY": combined}
        for name, value in variables.items():
            monkeypatch.setenv(f"LOSSD_{name}", str(value))
        client = lossd.Client()
        assert_evaluate_succeeds(client)
        assert lossd.Client(server.address)._transport.endpoint.tls is None

        client._transport = client._transport.copy_without_secrets()
        assert_evaluate_succeeds(client)
        pickled = pickle.dumps(client)
        assert b"first-secret" not in pickled
        assert b"PRIVATE KEY" not in pickled
        assert_evaluate_succeeds(pickle.loads(pickled))
        for name in "LOSSD_TOKEN", "LOSSD_TLS_CLIENT_KEY":
            with monkeypatch.context() as patch:
                patch.delenv(name)
                with pytest.raises(lossd.Unauthenticated):
                    pickle.loads(pickled).info()


@pytest.mark.parametrize(("value", "expected"), [("1", lossd.TLS()), ("True", lossd.TLS()), ("0", None)])
def test_tls_flag_is_read_from_environment(monkeypatch, value, expected):
    monkeypatch.setenv("LOSSD_TLS", value)
    assert lossd.Client()._transport.endpoint.tls == expected
