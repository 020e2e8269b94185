"""A server that does not confirm an option makes the call fail, since it would have ignored the option."""

import numpy as np
import pytest

import lossd
from lossd import _requests
from lossd_server import LocalClient

SCORES, LABELS = np.zeros((2, 3)), [0, 1]
CASES = {
    "temperature": (LABELS, {"temperature": 2}),
    "softcap": (LABELS, {"softcap": 2}),
    "z_loss": (LABELS, {"z_loss": 2}),
    "entropy": (LABELS, {"entropy": True}),
    "pos_weight": (SCORES, {"loss": "logistic", "pos_weight": 2}),
    "SparseLabels": (lossd.SparseLabels(SCORES, SCORES), {}),
    "Teacher": (lossd.Teacher(SCORES, lossd.Linear(np.eye(3))), {}),
}


@pytest.fixture
def unconfirming_client(monkeypatch):
    monkeypatch.setattr("lossd_server.engine.requests.find_extension_options", lambda field_names: [])
    return LocalClient("cpu")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", ["evaluate", "gradient_check"])
def test_unconfirmed_option_is_named(unconfirming_client, method, name):
    labels, options = CASES[name]
    with pytest.raises(lossd.InvalidInput, match=f"too old to know the option {name}"):
        getattr(unconfirming_client, method)(SCORES, labels, **options)


def test_unconfirmed_option_of_a_fit_is_named(unconfirming_client):
    with pytest.raises(lossd.InvalidInput, match="too old to know the option pos_weight"):
        unconfirming_client.fit(np.eye(2), np.eye(2), loss="logistic", pos_weight=2, epochs=1, progress=False)


def test_unset_options_need_no_confirmation(unconfirming_client):
    assert unconfirming_client.evaluate(SCORES, LABELS, entropy=False, softcap=None).count == 2


def test_rejection_without_an_argument_names_the_option():
    call = _requests.build_evaluate_call(SCORES, *CASES["pos_weight"])
    assert "too old to know pos_weight" in str(call.explain_rejection(lossd.InvalidInput("too many bytes")))
    error = lossd.InvalidInput("labels is invalid", "labels")
    assert call.explain_rejection(error) is error
