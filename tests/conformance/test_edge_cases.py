"""Edge cases: overflow, NaN, infinities, masks, ties, empty batches and label dtypes."""

from concurrent.futures import ThreadPoolExecutor
from math import inf, isnan, log, nan

import numpy as np
import pytest

from lossd._utils.arrays import BFLOAT16
from lossd_server.losses.registry import LOSSES
from tests.conformance.cases import (
    ATTRIBUTE,
    CATEGORICAL,
    ERROR_RATES,
    HARD_LABEL_LOSSES,
    assert_close,
    make_random_batch,
)

CLASS_COUNTS = [4, 70, 20000]
"""Rows shorter than a SIMD vector, rows of several vectors, and rows that a GPU reads in several blocks."""


@pytest.mark.parametrize("score", [1e8, 3e38, -3e38])
def test_large_equal_scores_do_not_overflow(client, score):
    scores = np.full((2, 4), score, np.float32)
    result = client.evaluate(scores, [0, 3], reduction="sum", gradient=True, metrics=["svm", "mshinge"])
    assert_close(result.loss, 2 * log(4), np.float32)
    assert_close(result.dzdx[0], [-0.75, 0.25, 0.25, 0.25], np.float32)
    assert result.metrics == {"svm": 3, "mshinge": 1}


@pytest.mark.parametrize("loss", LOSSES)
class TestEachLoss:
    def test_empty_batch_has_zero_loss(self, client, loss):
        result = client.evaluate(*make_random_batch(loss, (0, 4)), loss=loss, gradient=True)
        assert (result.loss, result.count, result.dzdx.shape) == (0, 0, (0, 4))

    @pytest.mark.parametrize("exclusion", ["ignored", "zero weight"])
    def test_excluded_positions_contribute_exactly_zero(self, client, loss, exclusion):
        scores, labels = make_random_batch(loss, (4, 4))
        scores[:] = np.array([nan, inf, -inf, 7])[:, None]
        can_ignore = exclusion == "ignored" and loss in HARD_LABEL_LOSSES
        options = {} if can_ignore else {"instance_weights": np.zeros(4)}
        labels = labels if options else np.full_like(labels, -100)
        result = client.evaluate(scores, labels, loss=loss, gradient=True, **options)
        assert (result.loss, result.total, result.weight) == (0, 0, 0)
        assert not result.dzdx.any()

    def test_nan_score_propagates_to_loss_and_gradient(self, client, loss):
        for class_count in CLASS_COUNTS[:1] if loss in ATTRIBUTE else CLASS_COUNTS:
            scores, labels = make_random_batch(loss, (3, class_count), np.float32)
            nan_index = labels[1] if loss in ("log", "mhinge") else class_count - 1
            scores[1, nan_index] = nan
            result = client.evaluate(scores, labels, loss=loss, reduction="none", gradient=True)
            assert np.isnan(result.loss.reshape(3, -1)).any(axis=1).tolist() == [False, True, False]
            assert np.isnan(result.dzdx).any(axis=1).tolist() == [False, loss not in ERROR_RATES, False]
            assert isnan(result.total)


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
@pytest.mark.parametrize("loss", [name for name in CATEGORICAL if name not in ("log", "reversekl")])
def test_masked_classes_do_not_affect_the_result(client, loss, class_count):
    scores, labels = make_random_batch(loss, (5, 3), np.float32)
    masked = np.full((5, class_count), -inf, np.float32)
    masked[:, -3:] = scores
    option_sets = [{}, {"label_smoothing": 0.2}] if loss == "softmaxlog" else [{}]
    for options in option_sets:
        expected = client.evaluate(scores, labels, loss=loss, gradient=True, **options)
        result = client.evaluate(masked, labels + class_count - 3, loss=loss, gradient=True, **options)
        assert_close(result.loss, expected.loss, np.float32)
        assert_close(result.dzdx[:, -3:], expected.dzdx, np.float32)
        assert not result.dzdx[:, :-3].any()


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
def test_softmax_of_infinite_scores(client, class_count):
    scores = np.zeros((3, class_count), np.float32)
    scores[0, 0], scores[1, -1], scores[2] = -inf, inf, -inf
    assert_close(client.evaluate(scores, [0, 0, 0], reduction="none").loss, [inf, nan, nan])


def test_masked_class_with_zero_soft_label_has_finite_loss(client):
    assert_close(client.evaluate([[0, 0, -inf]], [[0.5, 0.5, 0]]).loss, log(2))


def test_masked_target_with_full_smoothing_has_finite_loss(client):
    assert_close(client.evaluate([[0, 0, -inf]], [2], label_smoothing=1).loss, log(2))


@pytest.mark.parametrize("loss", ["svm", "squaredsvm", "mshinge"])
def test_masked_or_nan_target_gives_nan_if_other_classes_are_masked(client, loss):
    scores = [[-inf, -inf], [nan, -inf], [-inf, 0], [0, -inf]]
    assert_close(client.evaluate(scores, [0] * 4, loss=loss, reduction="none").loss, [nan, nan, inf, 0])


def test_probabilities_of_zero_and_one(client):
    options = {"reduction": "none", "gradient": True}
    result = client.evaluate([[0.0, 1], [0, 1]], [0, 1], loss="log", **options)
    assert_close(result.loss, [inf, 0])
    assert_close(result.dzdx, [[-1e8, 0], [0, -1]])
    result = client.evaluate([[0.0, 1, 0, 1, 1e-30]], [[1, 0, 0, 1, 0]], loss="binarylog", **options)
    assert result.loss.tolist() == [[inf, inf, 0, 0, pytest.approx(1e-30, abs=0)]]
    assert_close(result.dzdx, [[-1e8, 1e8, 1, -1, 1]])


def test_logistic_is_accurate_for_large_logits(client):
    scores = np.array([[-1e4, 50, inf, -inf]], np.float32)
    result = client.evaluate(scores, np.ones((1, 4)), loss="logistic", reduction="none", gradient=True)
    np.testing.assert_allclose(result.loss, [[1e4, np.exp(-50), 0, inf]], rtol=1e-5)
    np.testing.assert_allclose(result.dzdx, [[-1, -np.exp(-50), 0, -1]], rtol=1e-5)


@pytest.mark.parametrize("class_count", CLASS_COUNTS)
def test_ties_resolve_to_the_lowest_class_index(client, class_count):
    scores, labels = np.ones((4, class_count), np.float32), [0, 1, 2, class_count - 1]
    options = {"reduction": "none", "gradient": True, "predictions": True}
    result = client.evaluate(scores, labels, loss="classerror", **options)
    assert (result.loss.tolist(), result.predictions.tolist()) == ([0, 1, 1, 1], [0] * 4)
    assert client.evaluate(scores, labels, loss="topkerror", top_k=2, **options).loss.tolist() == [0, 0, 1, 1]
    gradient = client.evaluate(scores, labels, loss="mshinge", **options).dzdx
    assert np.argwhere(gradient > 0).tolist() == [[0, 1], [1, 0], [2, 0], [3, 0]]


def test_top_k_equal_to_class_count_has_zero_error(client):
    assert client.evaluate(*make_random_batch("topkerror", (9, 4)), loss="topkerror", top_k=4).loss == 0


def test_score_equal_to_threshold_is_an_error(client):
    assert client.evaluate([[0.0, 0.0]], [[0, 1]], loss="binaryerror").loss == 1


def test_large_float16_batch_does_not_overflow_or_underflow(client):
    row_count = 1 << 17
    result = client.evaluate(
        np.zeros((row_count, 2), np.float16), np.zeros(row_count, np.uint8), gradient=True, dzdy=1e-3
    )
    assert_close(result.total, row_count * log(2), np.float32)
    assert_close(result.dzdx, np.tile([-5e-4 / row_count, 5e-4 / row_count], (row_count, 1)), np.float32)


def test_bfloat16_gradient_is_rounded_to_nearest(client):
    dzdy = np.linspace(1, 2, 999, dtype=np.float32)[None]
    scores, labels = np.zeros(dzdy.shape, BFLOAT16), np.zeros(dzdy.shape, bool)
    result = client.evaluate(scores, labels, loss="hinge", reduction="none", gradient=True, dzdy=dzdy)
    np.testing.assert_array_equal(result.dzdx, dzdy.astype(BFLOAT16))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32", "uint64", "float16", "float32"])
def test_label_dtype_does_not_affect_the_loss(client, dtype):
    scores, labels = make_random_batch("softmaxlog", (40, 300))
    labels %= 128
    assert client.evaluate(scores, labels.astype(dtype)).loss == client.evaluate(scores, labels).loss


def test_uint8_label_does_not_wrap_to_ignore_index(client):
    assert client.evaluate(np.zeros((1, 200)), np.array([156], np.uint8)).count == 1


def test_integer_scores_compute_in_float64(client):
    result = client.evaluate(np.array([[2**40, 2**40 + 1]]), [0], loss="svm", gradient=True)
    assert (result.loss, result.dzdx.dtype) == (2, np.float64)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_weights_outside_float32_range_give_the_correct_mean(client, scale):
    (scores, labels), weights = make_random_batch("softmaxlog", (6, 4), np.float32), np.arange(6.0)
    expected = client.evaluate(scores, labels, instance_weights=weights, gradient=True)
    result = client.evaluate(scores, labels, instance_weights=weights * scale, gradient=True)
    assert_close(result.loss, expected.loss, np.float32)
    assert_close(result.dzdx, expected.dzdx, np.float32)


def test_concurrent_calls_are_bit_identical(client):
    scores, labels = make_random_batch("softmaxlog", (400, 1000), np.float32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: client.evaluate(scores, labels, gradient=True), range(8)))
    assert len({(result.loss, result.dzdx.tobytes()) for result in results}) == 1
