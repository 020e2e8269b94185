"""`head=` against the same call on scores made here, and the chain rule."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import lossd
from lossd_server.backends.base import Backend
from lossd_server.backends.cpu import matmul
from lossd_server.losses.registry import LOSSES
from tests.conformance.cases import FLOATS, assert_close
from tests.engine.problems import make_head_problem
from tests.optional import require_package

BOTH_GRADIENTS = {"gradient": True, "head_gradient": True}


def assert_matches_explicit_scores(client, features, labels, weight, bias, **options):
    actual = client.evaluate(features, labels, head=lossd.Linear(weight, bias), **BOTH_GRADIENTS, **options)
    if LOSSES[options.get("loss", "softmaxlog")].categorical:
        options["class_axis"] = -1
    scores = features @ weight.T + (0 if bias is None else bias)
    expected = client.evaluate(scores, labels, gradient=True, **options)
    score_gradients = expected.dzdx.reshape(-1, len(weight))
    for name in ("loss", "total", "weight", "count", "ignored"):
        assert_close(getattr(actual, name), getattr(expected, name))
    assert actual.metrics == pytest.approx(expected.metrics)
    np.testing.assert_array_equal(actual.predictions, expected.predictions)
    assert_close(actual.dzdx, expected.dzdx @ weight)
    assert_close(actual.dzdw, score_gradients.T @ features.reshape(-1, weight.shape[1]))
    if bias is None:
        assert actual.dzdb is None
    else:
        np.testing.assert_allclose(actual.dzdb, score_gradients.sum(axis=0), atol=1e-11)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(Backend, "max_block_bytes", 400)
    monkeypatch.setattr(Backend, "target_block_bytes", 100)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_is_supported(client, loss):
    assert_matches_explicit_scores(client, *make_head_problem(loss), loss=loss)


RANDOM = np.random.default_rng(1).uniform(0.5, 2, (3, 9, 7))
OPTIONS = [
    {"reduction": "sum", "dzdy": -2.5},
    {"reduction": "none", "dzdy": RANDOM[..., 0] - 1},
    {"normalizer": 100, "instance_weights": RANDOM[:, 0, 0]},
    {"instance_weights": RANDOM[..., 0].round() - (RANDOM[..., 0] > 0.5), "ignore_index": 3},
    {"class_weights": RANDOM[0, 0], "label_smoothing": 0.2},
    {"class_weights": RANDOM[0, 0], "loss": "svm", "margin": 0.3},
    {"metrics": ["classerror", "topkerror", "mshinge"], "top_k": 2, "predictions": True, "ignore_index": 0},
    {"loss": "logistic", "metrics": ["binaryerror"], "threshold": 0.4, "instance_weights": RANDOM[:1, :1]},
    {"loss": "hinge", "reduction": "none", "dzdy": RANDOM, "ignore_index": 0},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_each_option_matches_explicit_scores_across_blocks(client, small_blocks, options):
    assert_matches_explicit_scores(
        client, *make_head_problem(options.get("loss", "softmaxlog"), (3, 9)), **options
    )


def test_head_without_bias_accepts_soft_labels(client, small_blocks):
    features, _, weight, _ = make_head_problem(batch_shape=(3, 9))
    assert_matches_explicit_scores(client, features, RANDOM / RANDOM.sum(-1, keepdims=True), weight, None)


@pytest.mark.parametrize("items", [(), (0,), (1,), (2, 0), (2, 3, 4)])
def test_head_accepts_any_rank_and_empty_batches(client, items):
    features, labels, weight, bias = make_head_problem(batch_shape=items)
    assert_matches_explicit_scores(
        client, np.array(features, order="F"), labels, np.asfortranarray(weight), bias
    )


@pytest.mark.parametrize(("rows", "classes", "width"), [(3000, 60, 70), (70, 3000, 60), (60, 70, 3000)])
def test_matmul_is_split_along_each_dimension(local_client, monkeypatch, rows, classes, width):
    monkeypatch.setattr(matmul.thread_pool, "get_thread_count", lambda: 3)
    monkeypatch.setattr(matmul, "MIN_MULTIPLICATIONS_PER_THREAD", 1000)
    monkeypatch.setattr(Backend, "max_block_bytes", 1 << 20)
    features, labels, weight, bias = make_head_problem("softmaxlog", (rows,), classes, width)
    assert_matches_explicit_scores(local_client, features, labels, weight / width**0.5, bias)


def test_single_attribute_labels_may_omit_the_class_axis(client):
    features, labels, weight, bias = make_head_problem("logistic", class_count=1)
    flat, column = (
        client.evaluate(
            features, each, loss="logistic", head=(weight, bias), reduction="none", **BOTH_GRADIENTS
        )
        for each in (labels[:, 0], labels)
    )
    np.testing.assert_array_equal(flat.loss, column.loss[:, 0])
    np.testing.assert_array_equal(flat.dzdw, column.dzdw)


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("uint8")], ids=str)
def test_features_set_the_compute_dtype(client, dtype):
    features, labels, weight, bias = make_head_problem()
    features = abs(2 * features).astype(dtype)
    actual = client.evaluate(features, labels, head=lossd.Linear(weight, bias), **BOTH_GRADIENTS)
    exact = client.evaluate(features.astype(np.float64), labels, head=(weight, bias), **BOTH_GRADIENTS)
    compute = np.float64 if dtype.name in ("float64", "uint8") else np.float32
    assert (actual.dzdx.dtype, actual.dzdw.dtype) == (dtype if dtype.name == "bfloat16" else compute, compute)
    assert_close(actual.loss, exact.loss, compute)
    assert_close(actual.dzdx, exact.dzdx, actual.dzdx.dtype)
    assert_close(actual.dzdw, exact.dzdw, compute)


def test_each_gradient_can_be_requested_alone(client):
    features, labels, *head = make_head_problem()
    both = client.evaluate(features, labels, head=tuple(head), dzdy=3, **BOTH_GRADIENTS)
    features_result = client.evaluate(features, labels, head=tuple(head), dzdy=3, gradient=True)
    head_result = client.evaluate(features, labels, head=tuple(head), dzdy=3, head_gradient=True)
    assert (features_result.dzdw, features_result.dzdb, head_result.dzdx) == (None, None, None)
    np.testing.assert_array_equal(features_result.dzdx, both.dzdx)
    np.testing.assert_array_equal(head_result.dzdw, both.dzdw)


def test_ignored_rows_may_contain_non_finite_values(client):
    features, labels, weight, bias = make_head_problem()
    weights = np.ones(len(labels))
    labels[0], weights[1], features[0], features[1] = -100, 0, np.nan, np.inf
    actual = client.evaluate(
        features, labels, head=(weight, bias), instance_weights=weights, **BOTH_GRADIENTS
    )
    expected = client.evaluate(features[2:], labels[2:], head=(weight, bias), **BOTH_GRADIENTS)
    assert not actual.dzdx[:2].any()
    assert_close(actual.loss, expected.loss)
    assert_close(actual.dzdw, expected.dzdw)


def test_nan_feature_propagates(client):
    features, labels, weight, bias = make_head_problem()
    features[4, 1] = np.nan
    actual = client.evaluate(features, labels, head=(weight, bias), loss="svm", **BOTH_GRADIENTS)
    assert np.isnan([actual.loss, *actual.dzdx[4], *actual.dzdw.flat]).all()
    assert np.isfinite(actual.dzdx[5:]).all()


def test_a_bias_of_minus_infinity_masks_a_class(client):
    features, labels, weight, bias = make_head_problem()
    bias[-1], labels = -np.inf, labels % 6
    assert_matches_explicit_scores(client, features, labels, weight, bias, label_smoothing=0.1)


def test_penalties_are_added_to_loss_and_dzdw(client, small_blocks):
    features, labels, weight, bias = make_head_problem()
    weight[0, 0] = 0
    options = {"head": lossd.Linear(weight, bias), "dzdy": 2, **BOTH_GRADIENTS}
    plain, actual = (
        client.evaluate(features, labels, **options, **more) for more in ({}, {"l1": 0.1, "l2": 0.3})
    )
    assert actual.penalty == pytest.approx(0.1 * abs(weight).sum() + 0.3 * (weight**2).sum())
    assert actual.loss == pytest.approx(plain.loss + actual.penalty)
    assert_close(actual.dzdw, plain.dzdw + 2 * (0.1 * np.sign(weight) + 0.6 * weight))
    np.testing.assert_array_equal(actual.dzdb, plain.dzdb)


def test_adding_results_counts_the_penalty_once(client):
    features, labels, weight, bias = make_head_problem()

    def evaluate_rows(rows, l2=0.3):
        return client.evaluate(features[rows], labels[rows], head=(weight, bias), l2=l2)

    assert (evaluate_rows(slice(5)) + evaluate_rows(slice(5, None))).loss == pytest.approx(
        evaluate_rows(slice(None)).loss
    )
    with pytest.raises(lossd.InvalidInput, match="penalty"):
        evaluate_rows(slice(5)) + evaluate_rows(slice(5), l2=0.2)


def test_head_gradients_match_pytorch(local_client):
    torch = require_package("torch")
    features, labels, *head = make_head_problem(batch_shape=(40,))
    x, weight, bias = (torch.tensor(each, requires_grad=True) for each in (features, *head))
    loss = torch.nn.functional.cross_entropy(x @ weight.T + bias, torch.tensor(labels), label_smoothing=0.1)
    loss = loss + 0.01 * weight.abs().sum() + 0.02 * weight.square().sum()
    loss.backward()
    result = local_client.evaluate(
        x, labels, head=(weight, bias), label_smoothing=0.1, l1=0.01, l2=0.02, **BOTH_GRADIENTS
    )
    for actual, expected in (
        (result.loss, loss),
        (result.dzdx, x.grad),
        (result.dzdw, weight.grad),
        (result.dzdb, bias.grad),
    ):
        assert_close(actual, expected.detach())


WEIGHT = np.ones((7, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": None, "l2": 0.1}, "l2=0.1 has no effect"),
        ({"head": None, "head_gradient": True}, "head_gradient=True has no effect"),
        ({"l1": -1}, "l1 is -1.0"),
        ({"l2": np.nan}, "l2 is nan"),
        ({"l2": 1, "reduction": "sum"}, "plain mean"),
        ({"l2": 1, "normalizer": 4}, "plain mean"),
        ({"class_axis": 0}, "class_axis is 0"),
        ({"head": WEIGHT}, "head is of type ndarray"),
        ({"head": (WEIGHT.T, None)}, r"features has shape \(23, 5\).*\(\.\.\., 7\)"),
        ({"head": (WEIGHT, np.ones(5))}, r"bias has shape \(5,\)"),
        ({"head": (WEIGHT[:3], None)}, r"labels\[\d+\] is \d. Allowed: whole numbers from 0 to 2"),
    ],
)
def test_invalid_arguments_are_rejected(client, options, message):
    with pytest.raises(lossd.InvalidInput, match=message):
        client.evaluate(*make_head_problem()[:2], **{"head": (WEIGHT, None), **options})


def test_invalid_probability_is_reported_with_its_index(client, small_blocks):
    features, labels, weight, bias = make_head_problem("log")
    features[17] *= 100
    with pytest.raises(lossd.InvalidInput, match=rf"scores\[17, {labels[17]}\].*softmaxlog"):
        client.evaluate(features, labels, head=(weight, bias), loss="log")


def test_scores_are_never_fully_materialized(local):
    features, labels, weight, bias = make_head_problem(
        batch_shape=(20_000,), class_count=1000, feature_count=4
    )
    local.evaluate(features[:100], labels[:100], head=(weight, bias), **BOTH_GRADIENTS)
    local.close()
    tracemalloc.start()
    local.evaluate(features, labels, head=(weight, bias), **BOTH_GRADIENTS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 1000 * 8 / 10


def test_concurrent_calls_are_deterministic_and_restore_blas_threads(local_client):
    features, labels, *head = (
        each.astype(np.float32)
        for each in make_head_problem(batch_shape=(700,), class_count=900, feature_count=64)
    )

    def evaluate_bits(_):
        result = local_client.evaluate(features, labels, head=tuple(head), **BOTH_GRADIENTS)
        return result.loss, result.dzdx.tobytes(), result.dzdw.tobytes()

    def get_blas_thread_counts():
        return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]

    original_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(evaluate_bits, range(24))) == {evaluate_bits(0)}
        assert get_blas_thread_counts() == original_counts
