"""The products that a head takes on tensor cores, and their rounding, on NumPy."""

import numpy as np
import pytest

import lossd
from lossd._utils.arrays import BFLOAT16
from lossd_server import LocalClient
from tests.engine.backends import TensorCoreBackend
from tests.engine.problems import make_head_problem

HALF_DTYPES = [BFLOAT16, np.dtype("float16")]
BOTH_GRADIENTS = {"gradient": True, "head_gradient": True}


def evaluate_in_half_precision(local, dtype, features, labels, weight, bias, backend=None, **options):
    """Compares with float64 on the same rounded operands, and returns the products."""
    features, weight, backend = features.astype(dtype), weight.astype(dtype), backend or TensorCoreBackend()
    options |= {"head": (weight, bias), **BOTH_GRADIENTS}
    actual = LocalClient(backend).evaluate(features, labels, **options)
    expected = local.evaluate(features.astype(float), labels, **options)
    np.testing.assert_allclose(actual.loss, expected.loss, rtol=2e-5, atol=1e-6)
    for name in ("dzdx", "dzdw", "dzdb"):
        error = np.linalg.norm(getattr(actual, name).astype(float) - getattr(expected, name))
        assert error <= (2**-7 if dtype == BFLOAT16 else 2**-10) * np.linalg.norm(getattr(expected, name))
    assert actual.dzdw.dtype == np.float32
    return backend.products


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("loss", ["softmaxlog", "mshinge", "logistic"])
def test_products_have_16_bit_operands_and_float32_results(local, dtype, loss):
    products = evaluate_in_half_precision(local, dtype, *make_head_problem(loss, (40,), 70, 9), loss=loss)
    assert [(left.dtype, out.dtype) for left, _, out in products] == 4 * [(dtype, np.float32)]


def test_rows_of_scores_are_padded(local):
    forward, backward, *_ = evaluate_in_half_precision(
        local, BFLOAT16, *make_head_problem("softmaxlog", (40,), 70, 9)
    )
    assert (forward[2].strides, backward[0].strides) == ((128 * 4, 4), (128 * 2, 2))


@pytest.mark.parametrize(
    "options",
    [
        {"normalizer": 1e12},
        {"dzdy": 65536.0 * 4},
        {"reduction": "none", "dzdy": np.full(40, 1e-9)},
        {"instance_weights": np.geomspace(1, 1e8, 40)},
        {"loss": "squaredsvm", "margin": 1e4},
        {"class_weights": np.geomspace(1, 1e8, 70), "label_smoothing": 0.1},
    ],
    ids=lambda options: "+".join(options),
)
def test_float16_gradient_neither_underflows_nor_overflows(local, options):
    evaluate_in_half_precision(
        local, np.dtype("float16"), *make_head_problem("softmaxlog", (40,), 70, 9), **options
    )


def test_ignored_rows_are_not_multiplied(local):
    features, labels, *head = make_head_problem("softmaxlog", (40,), 70, 9)
    labels[::4], features[::4] = -100, np.nan
    products = evaluate_in_half_precision(local, BFLOAT16, features, labels, *head, reduction="none")
    assert [out.shape for *_, out in products] == [(30, 70), (30, 9), (70, 9), (1, 70)]


def test_blocks_accumulate_into_one_dzdw_and_scores_take_half_a_block(local):
    backend = TensorCoreBackend()
    backend.min_block_rows, backend.target_block_bytes = 16, 1000
    products = evaluate_in_half_precision(
        local, BFLOAT16, *make_head_problem("softmaxlog", (48,), 70, 9), backend
    )
    assert [out.shape for *_, out in products] == 3 * [(8, 70), (8, 70), (16, 9), (70, 9), (1, 70)]
    assert products[3][2] is products[8][2] is products[13][2]


@pytest.mark.parametrize(
    ("features_dtype", "weight_dtype", "precision", "operand_dtype"),
    [
        ("float32", "float32", None, "float32"),
        ("float32", "float32", "high", "float32"),
        ("float32", "float32", "medium", "bfloat16"),
        ("float16", "float32", "medium", "float16"),
        ("bfloat16", "float32", None, "float32"),
        ("bfloat16", "float16", None, "float32"),
        ("bfloat16", "bfloat16", None, "bfloat16"),
        ("float64", "float64", "medium", "float64"),
    ],
)
def test_operands_are_rounded_only_on_request(features_dtype, weight_dtype, precision, operand_dtype):
    features, labels, weight, bias = make_head_problem()
    backend, head = TensorCoreBackend(), lossd.Linear(weight.astype(weight_dtype), bias)
    LocalClient(backend).evaluate(
        features.astype(features_dtype), labels, head=head, matmul_precision=precision, gradient=True
    )
    assert {left.dtype.name for left, *_ in backend.products} == {operand_dtype}


def test_matmul_precision_is_validated(client):
    features, labels, *head = make_head_problem()
    expected = client.evaluate(features, labels, head=tuple(head)).loss
    assert client.evaluate(features, labels, head=tuple(head), matmul_precision="high").loss == expected
    for options in ({"head": tuple(head), "matmul_precision": "low"}, {"matmul_precision": "high"}):
        with pytest.raises(lossd.InvalidInput) as raised:
            client.evaluate(features, labels % 5, **options)
        assert raised.value.argument == "matmul_precision"
