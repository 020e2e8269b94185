"""The classification metrics beside scikit-learn's and TorchMetrics'."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics

import lossd
from lossd._utils.arrays import BFLOAT16
from tests.optional import require_package

COUNT_FUNCTIONS = {
    "precision": sklearn_metrics.precision_score,
    "recall": sklearn_metrics.recall_score,
    "f1": sklearn_metrics.f1_score,
    "iou": sklearn_metrics.jaccard_score,
}
RANKING_FUNCTIONS = {
    "auroc": sklearn_metrics.roc_auc_score,
    "average_precision": sklearn_metrics.average_precision_score,
}
ATTRIBUTE_METRICS = ["accuracy", *COUNT_FUNCTIONS, *RANKING_FUNCTIONS]
ALL_METRICS = [*ATTRIBUTE_METRICS, "ece", "brier", "confusion"]


def compute_per_class(targets, predictions, scores, weights):
    """scikit-learn's one-vs-rest values for (N, D) arrays."""
    values = {name: np.full(targets.shape[1], np.nan) for name in (*COUNT_FUNCTIONS, *RANKING_FUNCTIONS)}
    for index, columns in enumerate(zip(targets.T, predictions.T, scores.T, weights.T, strict=True)):
        target, prediction, score, weight = (column[columns[-1] > 0] for column in columns)
        for name, function in COUNT_FUNCTIONS.items() if (target | prediction).any() else ():
            values[name][index] = function(target, prediction, sample_weight=weight, zero_division=0)
        for name, function in RANKING_FUNCTIONS.items() if target.any() and not target.all() else ():
            values[name][index] = function(target, score, sample_weight=weight)
    return values


def assert_per_class(result, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(result.per_class[name], values, atol=1e-6, err_msg=name)
        if not np.isnan(values).all():
            assert result.metrics[name] == pytest.approx(np.nanmean(values), abs=1e-6)


def assert_categorical_metrics(result, probabilities, labels, weights):
    """For (N, D) probabilities."""
    classes, weights = np.arange(probabilities.shape[1]), np.where(labels < 0, 0, weights)
    predictions, targets = probabilities.argmax(1), labels[:, None] == classes
    class_weights = np.broadcast_to(weights[:, None], targets.shape)
    assert_per_class(
        result, compute_per_class(targets, predictions[:, None] == classes, probabilities, class_weights)
    )
    confusion = sklearn_metrics.confusion_matrix(labels, predictions, labels=classes, sample_weight=weights)
    np.testing.assert_allclose(result.confusion_matrix, confusion, 1e-6)
    confidences, is_correct = probabilities.max(1), predictions == labels
    gaps = np.bincount(np.minimum(15 * confidences, 14).astype(int), weights * (confidences - is_correct))
    expected = {
        "accuracy": np.average(is_correct, weights=weights),
        "brier": np.average(((probabilities - targets) ** 2).sum(1), weights=weights),
        "ece": abs(gaps).sum() / weights.sum(),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def make_batch(row_count, class_count, seed=0, signal=2.0):
    rng = np.random.default_rng(seed)
    labels, scores = rng.integers(0, class_count, row_count), rng.normal(size=(row_count, class_count))
    scores[np.arange(row_count), labels] += signal
    return scores, labels


@settings(max_examples=12)
@given(data=st.data())
def test_categorical_metrics_match_sklearn(client, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    class_count, shape = data.draw(st.integers(2, 5)), data.draw(st.sampled_from([(24,), (2, 12), (2, 3, 4)]))
    # Repeated rows tie, and the last class has no label.
    scores = (3 * rng.normal(size=(10, class_count)))[rng.integers(0, 10, 24)].astype(np.float32)
    labels, weights, options = rng.integers(0, max(class_count - 1, 2), 24), np.ones(24), {}
    if data.draw(st.booleans()):
        labels[::5] = -100
    if data.draw(st.booleans()):
        weights = rng.random(24) * (rng.random(24) < 0.8)
        options["instance_weights"] = weights.reshape(shape)
    if data.draw(st.booleans()):
        options["class_weights"] = np.arange(class_count)
    array = np.moveaxis(scores.reshape(*shape, -1), -1, 1).copy(data.draw(st.sampled_from("CFK")))
    result = client.evaluate(array, labels.reshape(shape), metrics=ALL_METRICS, gradient=True, **options)
    assert_categorical_metrics(result, softmax(scores.astype(np.float64), 1), labels, weights)


def test_metrics_match_torchmetrics(local):
    torch, functional = require_package("torch"), require_package("torchmetrics").functional.classification
    scores, labels = make_batch(500, 6)
    labels[::7] = -100
    arguments = torch.from_numpy(scores), torch.from_numpy(labels), 6
    functions = {"f1": "f1_score", "iou": "jaccard_index", "ece": "calibration_error"}
    result = local.evaluate(scores, labels, metrics=ALL_METRICS)
    for name in (*COUNT_FUNCTIONS, *RANKING_FUNCTIONS, "ece"):
        expected = getattr(functional, f"multiclass_{functions.get(name, name)}")(
            *arguments, ignore_index=-100
        )
        assert result.metrics[name] == pytest.approx(expected.item(), abs=1e-5), name
    expected = functional.multiclass_confusion_matrix(*arguments, ignore_index=-100).numpy()
    np.testing.assert_array_equal(result.confusion_matrix, expected, strict=True)


def test_many_classes_are_counted_without_a_confusion_matrix(client):
    scores, labels = make_batch(300, 260)
    labels[::9], weights = -100, np.random.default_rng(0).random(300)
    for options in {}, {"instance_weights": weights}:
        result = client.evaluate(scores, labels, metrics=["f1", "iou"], **options)
        expected = client.evaluate(scores, labels, metrics=["f1", "iou", "confusion"], **options)
        assert result.confusion_matrix is None
        np.testing.assert_allclose(result.statistics.class_counts, expected.statistics.class_counts)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.int8], ids=str)
def test_dtypes(client, dtype):
    scores, labels = make_batch(6, 4)
    scores = (np.arange(4) * 0.5 + 9 * scores).astype(dtype)
    result, expected = (
        client.evaluate(x, labels, metrics=ALL_METRICS) for x in (scores, scores.astype(np.float64))
    )
    assert result.metrics == pytest.approx(expected.metrics, abs=1e-5)


def test_probabilities_temperature_and_matlab_labels(client):
    scores, labels = make_batch(40, 4)
    probabilities = softmax(3 * np.tanh(scores / 3) / 2, 1)
    for array, array_labels, options in (
        (probabilities, labels, {"loss": "log"}),
        (scores, labels, {"softcap": 3, "temperature": 2}),
        (probabilities.T[None, None], labels + 1, {"loss": "log", "convention": "matlab"}),
    ):
        result = client.evaluate(array, array_labels, metrics=ALL_METRICS, gradient=True, **options)
        assert_categorical_metrics(result, probabilities, labels, 1.0)


@pytest.mark.parametrize("loss", ["logistic", "binarylog"])
@pytest.mark.parametrize("shape", [(40,), (40, 3), (5, 3, 8)], ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_each_attribute_is_a_class(client, loss, shape, is_weighted):
    rng = np.random.default_rng(0)
    scores, labels = (
        np.asfortranarray(rng.random(shape).round(1) + 0.001).clip(0, 1),
        rng.integers(0, 2, shape),
    )
    weights, options, threshold = np.ones(shape), {}, 0.5
    if loss == "logistic":
        scores, threshold = scores - 0.3, 0
    if is_weighted:
        labels[::3], options["instance_weights"] = -100, rng.random(shape)
        weights = options["instance_weights"] * (labels >= 0)
    result = client.evaluate(scores, labels, loss=loss, metrics=ATTRIBUTE_METRICS, gradient=True, **options)
    arrays = labels == 1, scores > threshold, scores, weights
    assert_per_class(
        result, compute_per_class(*(np.moveaxis(np.atleast_2d(a.T).T, 1, -1).reshape(40, -1) for a in arrays))
    )
    assert result.metrics["accuracy"] == pytest.approx(np.average(arrays[0] == arrays[1], weights=weights))


def assert_head_equals_its_scores(client, loss, row_count, class_count):
    rng = np.random.default_rng(0)
    features, weight = rng.normal(size=(3, row_count, 4)), rng.normal(size=(class_count, 4))
    if loss == "softmaxlog":
        labels, metrics = rng.integers(0, 5, (3, row_count)), ALL_METRICS
    else:
        labels, metrics = rng.integers(0, 2, (3, row_count, class_count), np.int8), ["f1", "accuracy"]
    labels[:, 5] = -100
    result = client.evaluate(features, labels, loss=loss, metrics=metrics, head=(weight, None), gradient=True)
    expected = client.evaluate(features @ weight.T, labels, loss=loss, metrics=metrics, class_axis=-1)
    assert result.metrics == pytest.approx(expected.metrics)


@pytest.mark.parametrize("loss", ["softmaxlog", "logistic"])
def test_head_equals_its_scores(client, loss):
    assert_head_equals_its_scores(client, loss, 9, 7)


@pytest.mark.parametrize("loss", ["softmaxlog", "logistic"])
def test_head_in_several_blocks_equals_its_scores(local, loss):
    assert_head_equals_its_scores(local, loss, 700, 1030)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_any_sharding_adds_up_to_the_whole(local, is_weighted):
    """The classes have more distinct scores than bins, so shards differ in their resolution."""
    (scores, labels), rng = make_batch(5000, 1500), np.random.default_rng(0)
    scores, labels[::11] = scores.astype(np.float32), -100

    def evaluate_rows(rows):
        weights = 1 + np.arange(5000)[rows] % 3 if is_weighted else None
        return local.evaluate(scores[rows], labels[rows], metrics=ALL_METRICS, instance_weights=weights)

    expected, order = evaluate_rows(slice(None)), rng.permutation(5000)
    shards = [evaluate_rows(order[start:stop]) for start, stop in pairwise([0, 0, 1, 4000, 4000, 4100, 5000])]
    actual = pickle.loads(pickle.dumps(sum(shards)))
    assert expected.statistics.histograms[0].shifts.all()
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-6)
    np.testing.assert_array_equal(actual.confusion_matrix, expected.confusion_matrix)
    for name, array in expected.statistics.to_arrays().items():
        np.testing.assert_allclose(
            actual.statistics.to_arrays()[name], array, 0 if "histogram" in name else 1e-9
        )


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (15, 0), (1e-3, -7)], ids=["plain", "confident", "flat"]
)
@pytest.mark.parametrize("positive_count", [3, 2000])
def test_ranking_metrics_are_within_their_bound(local, scale, offset, positive_count):
    """64 classes have 65,536 bins each."""
    scores, labels = (
        np.random.default_rng(0).normal(size=(150_000, 64)).astype(np.float32),
        np.ones(150_000, int),
    )
    labels[:positive_count] = 0
    scores[:positive_count, 0] += 4
    scores[:, 0] += offset / scale
    scores *= scale
    result = local.evaluate(scores, labels, metrics=list(RANKING_FUNCTIONS))
    exact = scores.astype(np.float64)
    log_odds = exact[:, 0] - np.logaddexp.reduce(exact[:, 1:], axis=1)
    for name, function in RANKING_FUNCTIONS.items():
        assert result.per_class[name][0] == pytest.approx(function(labels == 0, log_odds), abs=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ranking_survives_probabilities_that_underflow(client, dtype):
    rng = np.random.default_rng(0)
    labels = (rng.random(200) < 0.2).astype(int)
    margins = (50 * (rng.normal(size=200) + labels + 2)).astype(dtype)
    scores = np.c_[0 * margins, margins, np.full_like(margins, -np.inf)]
    scores[0, :2], margins[0] = (-np.inf, 0), 1e30
    result = client.evaluate(scores, labels, metrics=list(RANKING_FUNCTIONS))
    for name, function in RANKING_FUNCTIONS.items():
        expected = [function(1 - labels, -margins), function(labels, margins), np.nan]
        np.testing.assert_allclose(result.per_class[name], expected, atol=1e-6)


def test_counts_stay_exact_past_32_bits(client):
    one = client.evaluate([[1.0, 0.0]], [0], metrics=["confusion", "recall", "auroc"])
    total = one
    for _ in range(40):
        total += total
    statistics = (total + one).statistics
    assert statistics.confusion[0, 0] == statistics.class_counts[0, 0] == 2**40 + 1
    assert statistics.to_arrays()["histogram_weights"][0, 0] == 2**40 + 1


def test_one_call_counts_past_24_bits(local):
    scores = np.broadcast_to(np.array([1, 0], np.float16), (2**24 + 1, 2))
    result = local.evaluate(scores, np.zeros(len(scores), np.int8), metrics=["confusion"])
    assert result.confusion_matrix.tolist() == [[2**24 + 1, 0], [0, 0]]


def test_nan_counts_only_where_it_is_not_ignored(client):
    scores, labels = make_batch(20, 3)
    clean = client.evaluate(scores[1:], labels[1:], metrics=ALL_METRICS)
    scores[0, 2] = np.nan
    ignored = client.evaluate(scores, labels, metrics=ALL_METRICS, instance_weights=np.arange(20) > 0)
    assert ignored.metrics == pytest.approx(clean.metrics)
    counted = client.evaluate(scores, labels, metrics=ALL_METRICS)
    assert np.isnan([*counted.metrics.values(), *(counted + clean).metrics.values()]).all()


def test_curves_match_sklearn(local):
    scores, labels = make_batch(50, 2)
    statistics = local.evaluate(scores, labels, metrics=["auroc", "ece"]).statistics
    margins = scores[:, 1] - scores[:, 0]
    roc = sklearn_metrics.roc_curve(labels, margins, drop_intermediate=False)
    np.testing.assert_allclose(statistics.compute_roc_curve(1), roc[:2])
    precisions, recalls, _ = sklearn_metrics.precision_recall_curve(labels, margins)
    np.testing.assert_allclose(
        statistics.compute_precision_recall_curve(1), [precisions[-2::-1], recalls[-2::-1]]
    )
    _, accuracies, weights = statistics.compute_reliability_curve()
    assert np.nansum(accuracies * weights) == pytest.approx((scores.argmax(1) == labels).sum())


def test_results_of_different_metrics_or_attribute_counts_do_not_add(local):
    def evaluate_attributes(count, metrics):
        return local.evaluate(np.ones((2, count)), np.ones((2, count)), loss="logistic", metrics=metrics)

    with pytest.raises(lossd.InvalidInput, match="different class_count"):
        evaluate_attributes(1, ["f1"]) + evaluate_attributes(3, ["f1"])
    with pytest.raises(lossd.InvalidInput, match="different metrics"):
        evaluate_attributes(3, ["f1"]) + evaluate_attributes(3, ["iou"])


@pytest.mark.parametrize(
    ("shape", "labels", "options", "message"),
    [
        ((1, 4097), [0], {"metrics": ["confusion"]}, "at most 4096"),
        ((1, 2), [[0, 1]], {"loss": "logistic", "metrics": ["ece"]}, "categorical"),
        ((1, 2), [[0, 1]], {"loss": "logistic", "metrics": ["brier"]}, "categorical"),
        ((1, 2), [[0.5, 0.5]], {"metrics": ["f1"]}, "f1 takes no soft labels"),
        ((1, 2), [[0.5, 0.5]], {"loss": "logistic", "metrics": ["f1"]}, r"labels\[0, 0\] is 0.5"),
        ((1, 2), [0], {"metrics": ["aurocc"]}, "auroc"),
    ],
)
def test_invalid_request_is_rejected(client, shape, labels, options, message):
    with pytest.raises(lossd.InvalidInput, match=message):
        client.evaluate(np.zeros(shape), labels, **options)


def test_probability_out_of_range_is_rejected_for_any_class(client):
    for metric in "ece", "brier", "auroc":
        with pytest.raises(lossd.InvalidInput, match="0 to 1"):
            client.evaluate([[0.5, 3.0]], [0], loss="log", metrics=[metric])
