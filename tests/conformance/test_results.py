"""The sum of the results of several batches equals the result of their concatenation."""

import pickle

import numpy as np
import pytest

from lossd import InvalidInput
from tests.conformance.cases import make_random_batch


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_sum_of_shards_equals_the_full_batch(client, reduction):
    scores, labels = make_random_batch("softmaxlog", (30, 7))
    labels[5:12] = -100
    weights = np.linspace(0, 2, 30)
    options = {"class_weights": np.arange(7), "metrics": ["classerror", "svm"], "reduction": reduction}
    expected = client.evaluate(scores, labels, instance_weights=weights, **options)
    options |= {"normalizer": 3} if reduction == "mean" else {}
    summed = sum(
        client.evaluate(
            scores[shard], labels[shard], instance_weights=weights[shard], gradient=True, **options
        )
        for shard in np.split(np.arange(30), [5, 12, 12])
    )
    for name in ("loss", "total", "weight", "count", "ignored", "metrics"):
        assert getattr(summed, name) == pytest.approx(getattr(expected, name))
    assert summed.dzdx is None


@pytest.mark.parametrize(
    "other_options",
    [{"loss": "svm"}, {"reduction": "sum"}, {"metrics": ["classerror"]}, {"label_smoothing": 0.1}],
)
def test_adding_incompatible_results_is_rejected(client, other_options):
    batch = make_random_batch("softmaxlog", (3, 4))
    with pytest.raises(InvalidInput, match="cannot add"):
        client.evaluate(*batch) + client.evaluate(*batch, **other_options)


def test_explicit_default_option_is_compatible(client):
    batch = make_random_batch("svm", (3, 4))
    assert (client.evaluate(*batch, loss="svm") + client.evaluate(*batch, loss="svm", margin=1)).count == 6


def test_result_is_picklable_and_not_overwritten_by_later_calls(client):
    scores, labels = make_random_batch("softmaxlog", (100, 500), np.float32)
    result = client.evaluate(scores, labels, gradient=True, predictions=True)
    copy = pickle.loads(pickle.dumps(result))
    client.evaluate(-scores, labels, gradient=True, predictions=True)
    assert copy.loss == result.loss
    np.testing.assert_array_equal(result.dzdx, copy.dzdx)
    np.testing.assert_array_equal(result.predictions, scores.argmax(axis=1))
