"""`kl` and `reversekl`, with dense labels, `SparseLabels` and a `Teacher`."""

from math import inf, log

import numpy as np
import pytest
from scipy.special import softmax

import lossd
from lossd_server.backends.base import Backend
from tests.conformance.autograd import SHAPES, assert_matches_autograd, transform_scores
from tests.conformance.cases import FLOATS, assert_close, make_random_batch
from tests.optional import require_package

DIVERGENCES = ["kl", "reversekl"]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(Backend, "max_block_bytes", 2000)
    monkeypatch.setattr(Backend, "target_block_bytes", 2000)


def assert_same_results(actual, expected, dtype=np.float64):
    for name in ("loss", "total", "weight", "count", "dzdx", "dzdw", "dzdb", "entropy"):
        if getattr(expected, name) is not None:
            assert_close(getattr(actual, name), getattr(expected, name), dtype)
    assert actual.metrics == pytest.approx(expected.metrics)


def make_teacher(position_shape, class_count, feature_count=3):
    """Returns a teacher's features, weight and bias."""
    rng = np.random.default_rng(5)
    shapes = (*position_shape, feature_count), (class_count, feature_count), (class_count,)
    return tuple(map(rng.standard_normal, shapes))


def make_sparse_labels(position_shape, class_count, entry_count=4):
    """Returns sparse labels with a repeated index, and their dense form with the classes last."""
    rng = np.random.default_rng(6)
    indices = rng.integers(class_count, size=(*position_shape, entry_count))
    indices[..., 0] = indices[..., 1]
    probabilities = rng.uniform(0, 0.3, indices.shape)
    dense = (np.eye(class_count)[indices] * probabilities[..., None]).sum(axis=-2)
    return lossd.SparseLabels(indices, probabilities), dense


@pytest.mark.parametrize("shape", [*SHAPES, (2, 20001)], ids=str)
@pytest.mark.parametrize("loss", DIVERGENCES)
def test_dense_labels_match_autograd(client, loss, shape):
    torch = require_package("torch")
    scores, labels = make_random_batch("reversekl", shape)
    labels, transform = 0.9 * labels, {"softcap": 4.0, "temperature": 1.5}

    def compute_losses(leaf):
        log_p, log_q = transform_scores(leaf, **transform).log_softmax(1), torch.tensor(labels).log()
        arguments = (log_p, log_q) if loss == "kl" else (log_q, log_p)
        return torch.nn.functional.kl_div(*arguments, reduction="none", log_target=True).sum(1)

    assert_matches_autograd(client, compute_losses, scores, labels, loss=loss, **transform)


def test_kl_of_class_indices_and_one_hot_labels_is_cross_entropy(client):
    scores, labels = make_random_batch("kl", (9, 7))
    options = {"gradient": True, "reduction": "sum", "class_weights": np.linspace(1, 2, 7)}
    expected = client.evaluate(scores, labels, **options)
    for each in (labels, np.eye(7)[labels]):
        result = client.evaluate(scores, each, loss="kl", **options)
        assert_close(result.loss, expected.loss)
        assert_close(result.dzdx, expected.dzdx)


def test_kl_with_masked_classes_and_zero_probabilities(client):
    scores, labels = [[0, 0, -inf], [0, 0, 0], [0, 0, -inf]], [[0.5, 0.5, 0], [0.5, 0.5, 0], [0.5, 0, 0.5]]
    result = client.evaluate(scores, labels, loss="kl", reduction="none", gradient=True)
    assert_close(result.loss, [0, log(1.5), inf])
    assert_close(result.dzdx, [[0, 0, 0], [-1 / 6, -1 / 6, 1 / 3], [0, 0.5, -0.5]])


def test_reverse_kl_with_masked_classes_and_zero_probabilities(client):
    scores = [[0, 0, -inf], [0, 0, -1e9], [0, 0, -inf], [0, 0, 0]]
    labels = [[0.5, 0.5, 0], [0.5, 0.5, 0], [0.25, 0.25, 0.5], [0.5, 0.5, 0]]
    options = {"loss": "reversekl", "reduction": "none"}
    assert_close(client.evaluate(scores, labels, **options).loss, [0, 0, log(2), inf])
    result = client.evaluate(scores, labels, gradient=True, instance_weights=[1, 1, 1, 0], **options)
    np.testing.assert_allclose(result.dzdx, 0, atol=1e-15)
    with pytest.raises(lossd.InvalidInput, match="reversekl is infinite and has no gradient"):
        client.evaluate(scores, labels, gradient=True, **options)


@pytest.mark.parametrize("value", [-0.1, np.nan, inf])
@pytest.mark.parametrize("loss", DIVERGENCES)
def test_invalid_probability_is_rejected_with_its_index(client, loss, value):
    scores, labels = make_random_batch("reversekl", (3, 7))
    labels[1, 2] = value
    for each in (labels, lossd.SparseLabels(np.zeros((3, 7), int), labels))[: 1 + (loss == "kl")]:
        with pytest.raises(lossd.InvalidInput) as raised:
            client.evaluate(scores, each, loss=loss)
        assert (raised.value.argument, raised.value.index) == ("labels", (1, 2))


@pytest.mark.parametrize(
    ("shape", "class_axis"), [((23, 70), 1), ((2, 9, 70), -1), ((2, 70, 9), 1), ((70,), 0)], ids=str
)
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "kl", "metrics": ["softmaxlog"]},
        {"label_smoothing": 0.1, "class_weights": np.linspace(0, 2, 70)},
    ],
    ids=["kl", "softmaxlog"],
)
def test_sparse_labels_equal_their_dense_form(client, small_blocks, shape, class_axis, options):
    scores = np.random.default_rng(0).standard_normal(shape)
    sparse, dense = make_sparse_labels(tuple(np.delete(shape, class_axis)), 70)
    options = options | {"class_axis": class_axis, "gradient": True, "reduction": "none", "entropy": True}
    expected = client.evaluate(scores, np.moveaxis(dense, -1, class_axis), **options)
    assert_same_results(client.evaluate(scores, sparse, **options), expected)


@pytest.mark.parametrize("loss", [*DIVERGENCES, "softmaxlog"])
@pytest.mark.parametrize("is_cached", [True, False])
def test_teacher_equals_its_softmax(client, small_blocks, loss, is_cached):
    scores = np.random.default_rng(0).standard_normal((2, 70, 9))
    features, weight, bias = make_teacher((2, 9), 70)
    teacher = lossd.Teacher(features, lossd.Linear(weight, bias) if is_cached else (weight, bias), softcap=2)
    dense = softmax(2 * np.tanh((features @ weight.T + bias) / 2) / 1.5, axis=-1).swapaxes(1, 2)
    options = {"loss": loss, "temperature": 1.5, "softcap": 4, "gradient": True}
    assert_same_results(
        client.evaluate(scores, teacher, **options), client.evaluate(scores, dense, **options)
    )


@pytest.mark.parametrize(("loss", "kind"), [("kl", "sparse"), ("kl", "teacher"), ("reversekl", "teacher")])
@pytest.mark.parametrize("entropy", [False, True])
def test_head_with_excluded_rows(client, small_blocks, loss, kind, entropy):
    rng, (teacher_features, *teacher_head) = np.random.default_rng(0), make_teacher((3, 8), 70)
    features, head = (
        rng.standard_normal((3, 8, 5)),
        lossd.Linear(rng.standard_normal((70, 5)), rng.random(70)),
    )
    instance_weights = rng.integers(0, 3, (3, 8))
    if kind == "sparse":
        labels, dense = make_sparse_labels((3, 8), 70)
    else:
        dense = softmax(teacher_features @ teacher_head[0].T + teacher_head[1], axis=-1)
        teacher_features[instance_weights == 0] = np.nan
        labels = lossd.Teacher(teacher_features, lossd.Linear(*teacher_head))
    options = {"loss": loss, "head": head, "instance_weights": instance_weights, "entropy": entropy}
    options |= {"gradient": True, "head_gradient": True}
    assert_same_results(
        client.evaluate(features, labels, **options), client.evaluate(features, dense, **options)
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_teacher_in_each_dtype(client, dtype):
    scores = np.random.default_rng(0).standard_normal((5, 70), np.float32)
    features, weight, _ = (array.astype(dtype) for array in make_teacher((5,), 70))
    dense = softmax(features.astype(np.float64) @ weight.astype(np.float64).T, axis=1)
    actual, expected = (
        client.evaluate(scores, labels, loss="kl", gradient=True)
        for labels in (lossd.Teacher(features, lossd.Linear(weight)), dense)
    )
    assert_same_results(actual, expected, np.float32)


def test_teacher_features_are_matched_by_column_name(client):
    features, weight, _ = make_teacher((5,), 4)
    head, scores = lossd.Linear(weight, feature_names=["a", "b", "c"]), np.zeros((5, 4))
    frame = require_package("pandas").DataFrame(features[:, ::-1], columns=["c", "b", "a"])
    actual, expected = (
        client.evaluate(scores, lossd.Teacher(each, head), loss="kl") for each in (frame, features)
    )
    assert_close(actual.loss, expected.loss)


def test_reverse_kl_is_finite_where_the_teachers_probability_underflows(client):
    teacher = lossd.Teacher([[1.0]], ([[0.0], [-2000.0]], None))
    assert_close(client.evaluate([[0.0, 0.0]], teacher, loss="reversekl").loss, 1000 - log(2))


@pytest.mark.parametrize("loss", DIVERGENCES)
def test_class_that_both_models_mask(client, loss):
    teacher = lossd.Teacher([[1.0]], ([[1.0], [1.0], [1.0]], [0, 0, -inf]), softcap=5)
    result = client.evaluate([[3, 3, -inf]], teacher, loss=loss, gradient=True, softcap=5)
    np.testing.assert_allclose([result.loss, *result.dzdx[0]], 0, atol=1e-15)


def test_empty_batch_and_empty_sparse_labels(client):
    features, weight, _ = make_teacher((0,), 4)
    for labels in (lossd.Teacher(features, (weight, None)), make_sparse_labels((0,), 4)[0]):
        result = client.evaluate(np.zeros((0, 4)), labels, loss="kl", gradient=True, entropy=True)
        assert (result.loss, result.dzdx.shape, result.entropy.shape) == (0, (0, 4), (0,))
    labels = lossd.SparseLabels(np.zeros((2, 0), int), np.zeros((2, 0)))
    assert client.evaluate(np.zeros((2, 4)), labels, loss="kl").loss == 0


SPARSE = lossd.SparseLabels([[0], [1]], [[1.0], [1.0]])
TEACHER = lossd.Teacher(np.zeros((2, 5)), (np.zeros((3, 5)), None))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1], {"loss": "reversekl"}, "class indices, for which reversekl is infinite"),
        (SPARSE, {"loss": "reversekl"}, "SparseLabels, for which reversekl is infinite"),
        (SPARSE, {"loss": "focal"}, "focal takes no soft labels"),
        (SPARSE, {"loss": "logistic"}, "logistic takes no soft labels"),
        (TEACHER, {"metrics": ["classerror"]}, "classerror takes no soft labels"),
        (SPARSE, {"metrics": ["f1"]}, "soft labels"),
        (TEACHER, {"ignore_index": 0}, "ignore_index=0 has no effect"),
        (TEACHER, {"loss": "reversekl", "class_weights": [1, 1, 1]}, "class_weights is not defined"),
        (SPARSE._replace(indices=[[0], [3]]), {}, r"labels\[1, 0\] is 3. Allowed: whole numbers from 0 to 2"),
        (SPARSE._replace(indices=[[-100], [0]]), {}, r"labels\[0, 0\] is -100"),
        (SPARSE._replace(indices=[0, 1]), {}, r"SparseLabels.indices has shape \(2,\).*\(2, K\)"),
        (SPARSE._replace(probabilities=[1.0, 1.0]), {}, "SparseLabels.probabilities has shape"),
        (TEACHER._replace(features=np.zeros((2, 4))), {}, r"Teacher.features has shape.*\(2, 5\)"),
        (TEACHER._replace(head=(np.zeros((4, 5)), None)), {}, r"teacher's weight has shape \(4, 5\)"),
        (TEACHER._replace(head=None), {}, "teacher is of type NoneType"),
        (TEACHER._replace(softcap=0), {}, "teacher_softcap is 0"),
    ],
)
def test_invalid_labels_are_rejected(client, labels, options, message):
    with pytest.raises(lossd.InvalidInput, match=message):
        client.evaluate(np.zeros((2, 3)), labels, **{"loss": "kl", **options})
