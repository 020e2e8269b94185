"""`vl_nnloss` against reference outputs of MatConvNet."""

import json
from pathlib import Path

import numpy as np
import pytest

from lossd import InvalidInput
from tests.conformance.cases import assert_close

VECTORS = list(map(json.loads, (Path(__file__).parents[1] / "data/vl_nnloss.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("order", "FC")
def test_matches_reference_outputs(client, order):
    assert len(VECTORS) == 172
    for case in VECTORS:
        options = {name: case.get(name) for name in ("loss", "top_k", "threshold")}
        if case.get("instance_weights"):
            options["instance_weights"] = np.array(case["instance_weights"], order=order)
        x, c = np.array(case["x"], order=order), np.array(case["c"], order=order)
        assert client.vl_nnloss(x, c, **options) == pytest.approx(case["y"], rel=1e-10), case["name"]
        dzdx = client.vl_nnloss(x, c, case["dzdy"], **options)
        np.testing.assert_allclose(dzdx, case["dzdx"], 1e-9, 1e-11, err_msg=case["name"])


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((2, 3, 4, 5))


@pytest.mark.parametrize("shape", [(5,), (1, 5), (5, 1), (1, 1, 1, 5)])
def test_label_vector_is_broadcast_over_pixels(client, x, shape):
    c = np.array([1, 4, 0, 2, 3])
    y = client.vl_nnloss(x, c.reshape(shape))
    assert isinstance(y, float)
    labels = np.where(c == 0, -100, c - 1)
    assert_close(y, client.evaluate(x.transpose(3, 2, 0, 1), labels, reduction="sum").loss)


def test_trailing_singleton_axes_are_optional(client, x):
    c, weights = np.full((2, 3), 2), np.arange(6.0).reshape(2, 3)
    dzdx = client.vl_nnloss(x[..., 0], c, 1, instance_weights=weights)
    full = client.vl_nnloss(x[..., :1], c[..., None, None], 1, instance_weights=weights[..., None, None])
    assert_close(dzdx, full[..., 0])


def test_empty_arguments_equal_none(client, x):
    c = np.ones(5)
    assert client.vl_nnloss(x, c, [], instance_weights=np.zeros((0, 0))) == client.vl_nnloss(x, c)


def test_zero_dzdy_returns_a_gradient(client, x):
    assert_close(client.vl_nnloss(x, np.ones(5), 0), np.zeros_like(x))


@pytest.mark.parametrize(
    ("c", "options", "message"),
    [
        ([1, 2, 3, 4, 5], {}, r"c\[4\] is 5.*1 to 4"),
        ([1, 2, 3, 4, -100], {}, r"c\[4\] is -100"),
        ([1, 2, 3], {}, r"c has shape \(3,\)"),
        (np.full((2, 3, 4, 5), 2), {"loss": "hinge"}, r"is 2\. Allowed: \+1"),
        (np.ones(5), {"instance_weights": np.ones((2, 3, 4, 5))}, "instance_weights has shape"),
        (np.zeros((2, 3, 4, 5), bool), {"loss": "hinge"}, "c is logical"),
        (np.ones(5), {"reduction": "mean"}, "'reduction' is unknown"),
    ],
)
def test_invalid_input_is_rejected(client, x, c, options, message):
    with pytest.raises(InvalidInput, match=message):
        client.vl_nnloss(x, c, **options)
