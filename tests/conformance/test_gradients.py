"""Each gradient against central differences of the loss."""

import numpy as np
import pytest

from tests.conformance.cases import DIFFERENTIABLE, make_random_batch

STEP = 1e-6


def assert_matches_finite_differences(client, scores, labels, **options):
    """Perturbs each score in a separate sample, so that one call evaluates all perturbations."""
    sample_count = scores.size
    perturbations = STEP * np.eye(sample_count).reshape(sample_count, *scores.shape[1:])
    repeated_labels = labels.repeat(sample_count, axis=0)
    upper_losses, lower_losses = (
        client.evaluate(scores + perturbation, repeated_labels, reduction="none", **options)
        .loss.reshape(sample_count, -1)
        .sum(axis=1)
        for perturbation in (perturbations, -perturbations)
    )
    dzdx = client.evaluate(scores, labels, reduction="sum", gradient=True, **options).dzdx
    assert dzdx.any()
    np.testing.assert_allclose(dzdx.ravel(), (upper_losses - lower_losses) / (2 * STEP), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("loss", DIFFERENTIABLE)
def test_each_loss(client, loss):
    assert_matches_finite_differences(
        client,
        *make_random_batch(loss, (1, 5, 6)),
        loss=loss,
        instance_weights=np.linspace(0, 2, 6).reshape(1, 1, 6),
    )


@pytest.mark.parametrize("loss", ["softmaxlog", "logistic", "binarylog"])
def test_soft_labels(client, loss):
    scores, _ = make_random_batch(loss, (1, 5, 6))
    assert_matches_finite_differences(
        client, scores, np.random.default_rng(1).random(scores.shape), loss=loss
    )


def test_smoothing_with_class_weights_and_a_masked_class(client):
    scores, labels = make_random_batch("softmaxlog", (1, 5, 6))
    scores[:, 4] = -np.inf
    assert_matches_finite_differences(
        client, scores, labels % 4, label_smoothing=0.3, class_weights=[1, 2, 0, 4, 5]
    )
