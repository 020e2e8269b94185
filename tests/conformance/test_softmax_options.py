"""`softcap`, `temperature`, `z_loss` and `entropy`."""

from math import inf, log

import numpy as np
import pytest
from scipy.special import entr, softmax

import lossd
from tests.conformance.autograd import SHAPES, assert_matches_autograd, transform_scores
from tests.conformance.cases import FLOATS, assert_close, make_random_batch
from tests.optional import require_package

ALL_OPTIONS = {"softcap": 3.0, "temperature": 0.7, "z_loss": 0.1, "entropy": True}


def compute_entropy(scores):
    return entr(softmax(np.asarray(scores, np.float64), axis=1)).sum(axis=1)


def assert_matches_cross_entropy(client, scores, labels, z_loss=0.0, entropy=False, **options):
    torch = require_package("torch")
    transform = {name: options[name] for name in options.keys() & {"softcap", "temperature"}}
    class_weights = torch.tensor(options.get("class_weights", np.ones(scores.shape[1])))
    target = torch.tensor(labels)
    position_weights = 1 if target.is_floating_point() else class_weights[target.clamp(0)] * (target >= 0)

    def compute_losses(leaf):
        logits = transform_scores(leaf, **transform)
        losses = torch.nn.functional.cross_entropy(
            logits, target, class_weights, reduction="none", label_smoothing=options.get("label_smoothing", 0)
        )
        return losses + z_loss * position_weights * logits.logsumexp(1) ** 2

    result = assert_matches_autograd(
        client, compute_losses, scores, labels, z_loss=z_loss, entropy=entropy, **options
    )
    if entropy:
        logits = transform_scores(torch.tensor(scores.astype(np.float64)), **transform)
        assert_close(result.entropy, compute_entropy(logits), result.loss.dtype)
    else:
        assert result.entropy is None


@pytest.mark.parametrize("name", ALL_OPTIONS)
def test_each_option_alone(client, name):
    scores, labels = make_random_batch("softmaxlog", (3, 70))
    assert_matches_cross_entropy(client, scores, labels, **{name: ALL_OPTIONS[name]})


@pytest.mark.parametrize("shape", [*SHAPES, (2, 20001)], ids=str)
def test_all_options_with_masked_classes_and_an_ignored_position(client, shape):
    scores, labels = make_random_batch("softmaxlog", shape, np.float32)
    scores[:, : shape[1] // 2], labels = -inf, np.maximum(labels, shape[1] // 2)
    labels.flat[1] = -100
    assert_matches_cross_entropy(client, scores, labels, **ALL_OPTIONS)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_all_options_in_each_dtype(client, dtype):
    assert_matches_cross_entropy(client, *make_random_batch("softmaxlog", (3, 70), dtype), **ALL_OPTIONS)


@pytest.mark.parametrize("labels_kind", ["indices", "smoothed", "soft"])
def test_z_loss_has_the_weight_of_its_position(client, labels_kind):
    scores, labels = make_random_batch("softmaxlog", (3, 70))
    labels = np.random.default_rng(2).random(scores.shape) if labels_kind == "soft" else labels
    options = {"class_weights": np.linspace(0.5, 2, 70), "label_smoothing": 0.2 * (labels_kind == "smoothed")}
    assert_matches_cross_entropy(client, scores, labels, **options, **ALL_OPTIONS)


def test_softcap_saturates_infinite_and_huge_scores(client):
    scores = np.array([[inf, 3e38, -3e38, -inf]], np.float32)
    result = client.evaluate(scores, [0], softcap=1, gradient=True)
    assert_close(result.loss, log(2 + np.exp(-2)), np.float32)
    assert abs(result.dzdx).max() < 1e-6


def test_large_equal_scores_under_a_temperature(client):
    assert_close(
        client.evaluate(np.full((1, 70), 1e8, np.float32), [3], temperature=0.7).loss, log(70), np.float32
    )


@pytest.mark.parametrize("loss", ["svm", "classerror", "focal", "kl"])
def test_entropy_beside_other_losses(client, loss):
    scores, labels = make_random_batch(loss, (5, 7))
    result = client.evaluate(scores, labels, loss=loss, entropy=True, temperature=2, gradient=True)
    assert_close(result.entropy, compute_entropy(scores / 2))


def test_entropy_of_certain_uniform_and_nan_scores(client):
    scores = [[1e4, 0, -inf], [5, 5, -inf], [0, np.nan, 0]]
    assert_close(client.evaluate(scores, [0] * 3, loss="svm", entropy=True).entropy, [0, log(2), np.nan])


def test_metrics_see_transformed_scores_without_z_loss(client):
    scores, labels = make_random_batch("softmaxlog", (3, 70))
    result = client.evaluate(scores, labels, temperature=2, z_loss=1, metrics=["softmaxlog", "svm"])
    assert_close(result.metrics["softmaxlog"], client.evaluate(scores / 2, labels).loss)
    assert_close(result.metrics["svm"], client.evaluate(scores, labels, loss="svm").loss)


@pytest.mark.parametrize("name", ["softcap", "temperature", "z_loss"])
def test_results_with_different_options_do_not_add(client, name):
    scores, labels = make_random_batch("softmaxlog", (3, 70))
    with pytest.raises(lossd.InvalidInput, match=name):
        client.evaluate(scores, labels) + client.evaluate(scores, labels, **{name: 2})


def test_sum_of_results_has_no_entropy(client):
    result = client.evaluate(*make_random_batch("softmaxlog", (3, 70)), entropy=True)
    assert (result + result).entropy is None


@pytest.mark.parametrize(
    ("loss", "name", "value"),
    [
        ("softmaxlog", "temperature", 0),
        ("softmaxlog", "temperature", inf),
        ("softmaxlog", "softcap", -1),
        ("softmaxlog", "z_loss", -1),
        ("svm", "temperature", 2),
        ("logistic", "softcap", 2),
        ("kl", "z_loss", 1),
        ("log", "entropy", True),
        ("logistic", "entropy", True),
    ],
)
def test_invalid_or_inapplicable_option_is_rejected(client, loss, name, value):
    with pytest.raises(lossd.InvalidInput, match=name) as raised:
        client.evaluate(*make_random_batch(loss, (3, 4)), loss=loss, **{name: value})
    assert raised.value.argument == name
