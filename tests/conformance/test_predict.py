import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import entr, expit, log_expit, log_softmax

import lossd
from lossd._utils.arrays import BFLOAT16


def rank_classes(scores, count):
    """The `count` best classes on the last axis, by a stable sort."""
    scores = np.asarray(scores, np.float64)
    return np.argsort(-np.where(np.isnan(scores), np.inf, scores), axis=-1, kind="stable")[..., :count]


def assert_prediction(prediction, scores, count, axis=-1, tolerance=1e-5):
    scores = np.moveaxis(np.asarray(scores, np.float64), axis, -1)
    log_probabilities, indices = log_softmax(scores, axis=-1), rank_classes(scores, count)
    np.testing.assert_array_equal(prediction.indices, indices, strict=True)
    expected = np.take_along_axis(log_probabilities, indices, -1)
    np.testing.assert_allclose(prediction.log_probabilities, expected, tolerance, tolerance)
    np.testing.assert_allclose(
        prediction.entropy, entr(np.exp(log_probabilities)).sum(-1), tolerance, tolerance
    )
    probabilities = np.moveaxis(prediction.probabilities, axis, -1).astype(np.float64)
    relative_error = 1e-2 if prediction.probabilities.dtype == BFLOAT16 else 10 * tolerance
    np.testing.assert_allclose(probabilities, np.exp(log_probabilities), relative_error)


@settings(max_examples=25)
@given(data=st.data())
def test_any_shape_axis_and_memory_order(client, data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
    axis, class_count = data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([2, 7, 70]))
    shape.insert(axis, class_count)
    order, count = (
        data.draw(st.permutations(range(len(shape)))),
        data.draw(st.sampled_from([1, 2, class_count])),
    )
    # Integers give many ties.
    scores = np.random.default_rng(0).integers(-4, 5, np.take(shape, order)).astype(np.float32)
    scores = scores.transpose(np.argsort(order))
    prediction = client.predict(scores, class_axis=axis, top_k=count, entropy=True, probabilities=True)
    assert_prediction(prediction, scores, count, axis)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, BFLOAT16, np.int32], ids=str)
def test_dtypes(client, dtype):
    scores = (4 * np.random.default_rng(0).normal(size=(9, 301))).astype(dtype)
    assert_prediction(client.predict(scores, top_k=17, entropy=True, probabilities=True), scores, 17)


@pytest.mark.parametrize("class_count", [6, 70, 20_001])
def test_masked_classes_rank_last_in_order(client, class_count):
    scores = np.full((2, class_count), -np.inf, np.float32)
    scores[0, -1], scores[1, 1::2] = 1e4, -1e4
    assert_prediction(client.predict(scores, top_k=5, entropy=True, probabilities=True), scores, 5)


@pytest.mark.parametrize("class_count", [6, 70])
def test_nan_affects_only_its_own_position(client, class_count):
    scores = np.zeros((2, class_count), np.float32)
    scores[0, 3] = np.nan
    prediction = client.predict(scores, top_k=3)
    assert prediction.indices.tolist() == [[3, 0, 1], [0, 1, 2]]
    np.testing.assert_allclose(prediction.log_probabilities, [[np.nan] * 3, [-np.log(class_count)] * 3], 1e-6)


def test_log_probability_near_zero_is_accurate(client):
    prediction = client.predict(np.array([[1000, 960]], np.float32))
    assert prediction.log_probabilities.item() == pytest.approx(-np.exp(-40), rel=1e-5, abs=0)
    assert (prediction.entropy, prediction.probabilities) == (None, None)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_softcap_and_temperature(client, softcap):
    scores = np.random.default_rng(0).normal(size=(5, 60)).astype(np.float32)
    prediction = client.predict(
        scores, top_k=4, softcap=softcap, temperature=0.7, entropy=True, probabilities=True
    )
    assert_prediction(prediction, (softcap * np.tanh(scores / softcap) if softcap else scores) / 0.7, 4)


def test_given_indices(client):
    rng = np.random.default_rng(0)
    scores, indices = np.asfortranarray(rng.normal(size=(3, 7, 4))), rng.integers(0, 7, (3, 4, 9), np.uint8)
    prediction = client.predict(scores, indices=indices)
    expected = np.take_along_axis(log_softmax(scores, axis=1).swapaxes(1, 2), indices, 2)
    np.testing.assert_allclose(prediction.log_probabilities, expected)
    np.testing.assert_array_equal(prediction.indices, indices)


@pytest.mark.parametrize("class_count", [1, 5])
def test_logistic_probabilities_are_independent(client, class_count):
    rng = np.random.default_rng(0)
    features, head = 30 * rng.normal(size=(8, 3)), lossd.Linear(rng.normal(size=(class_count, 3)))
    scores = features @ head.weight.T
    for array, options in (scores, {}), (features, {"head": head}):
        prediction = client.predict(array, loss="logistic", probabilities=True, **options)
        np.testing.assert_allclose(prediction.probabilities, expit(scores))
        np.testing.assert_allclose(prediction.log_probabilities, log_expit(scores.max(1, keepdims=True)))


@pytest.mark.parametrize("shape", [(4,), (0, 4), (3, 5, 4)], ids=str)
def test_head_equals_its_scores(client, shape):
    rng = np.random.default_rng(0)
    features, weight, bias = rng.normal(size=shape), rng.normal(size=(60, 4)), rng.normal(size=60)
    for head in lossd.Linear(weight, bias), (weight, bias):
        prediction = client.predict(features, head=head, top_k=3, entropy=True, probabilities=True)
        assert_prediction(prediction, features @ weight.T + bias, 3)


def test_blocks_cover_every_row(local):
    rng = np.random.default_rng(0)
    features, weight = rng.normal(size=(2100, 4)), rng.normal(size=(1100, 4))
    for scores, head in (features, (weight, None)), (features @ weight.T, None):
        prediction = local.predict(scores, head=head, top_k=3, entropy=True, probabilities=True)
        assert_prediction(prediction, features @ weight.T, 3)


def test_frame_is_matched_by_column_name(client):
    head = lossd.Linear([[1.0, 0.0], [0.0, 1.0]], feature_names=["a", "b"])
    frame = pd.DataFrame({"id": ["x", "y"], "b": [1.0, 0.0], "a": [0.0, 1.0]})
    assert client.predict(frame, head=head).indices.tolist() == [[1], [0]]
    assert client.predict(frame.iloc[0], head=head).indices.tolist() == [1]
    assert client.predict(pa.table(frame), head=head).indices.tolist() == [[1], [0]]
    assert client.evaluate(frame, [1, 0], head=head, loss="classerror").loss == 0
    assert client.predict(pd.DataFrame([[1.0, 0.0]]), head=head).indices.tolist() == [[0]]
    with pytest.raises(lossd.InvalidInput, match="0 columns named 'a'"):
        client.predict(frame[["b", "id"]], head=head)
    with pytest.raises(lossd.InvalidInput, match="2 columns named 'a'"):
        client.predict(frame[["a", "a", "b"]], head=head)


@pytest.mark.parametrize(
    ("options", "argument", "index"),
    [
        ({"top_k": 0}, "top_k", None),
        ({"top_k": 4}, "top_k", None),
        ({"top_k": 1, "indices": [[0], [0]]}, "top_k", None),
        ({"indices": [[0], [3]]}, "indices", (1, 0)),
        ({"indices": [[-100], [0]]}, "indices", (0, 0)),
        ({"indices": [0, 1]}, "indices", None),
        ({"indices": [[0.0], [1.0]]}, "indices", None),
        ({"loss": "svm"}, "loss", None),
        ({"loss": "logistic", "entropy": True}, "entropy", None),
        ({"temperature": 0}, "temperature", None),
        ({"matmul_precision": "high"}, "matmul_precision", None),
    ],
    ids=str,
)
def test_invalid_option_is_named(client, options, argument, index):
    with pytest.raises(lossd.InvalidInput) as error:
        client.predict(np.zeros((2, 3)), **options)
    assert (error.value.argument, error.value.index) == (argument, index)
