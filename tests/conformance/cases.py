"""Seeded inputs for every loss, and the tolerance for each dtype."""

import numpy as np

from lossd._utils.arrays import BFLOAT16
from lossd_server.losses.registry import LOSSES

CATEGORICAL = [name for name, loss in LOSSES.items() if loss.categorical]
ATTRIBUTE = [name for name, loss in LOSSES.items() if not loss.categorical]
ERROR_RATES = [name for name, loss in LOSSES.items() if not loss.differentiable]
DIFFERENTIABLE = [name for name, loss in LOSSES.items() if loss.differentiable]
HARD_LABEL_LOSSES = [name for name, loss in LOSSES.items() if not loss.requires_soft_labels]
FLOATS = [np.dtype("float64"), np.dtype("float32"), np.dtype("float16"), BFLOAT16]


def make_random_batch(loss, shape, dtype=np.float64, seed=0):
    """Returns random scores, with classes on axis 1, and valid labels for `loss`."""
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0.02, 0.98, shape) if LOSSES[loss].for_logits else 2 * rng.standard_normal(shape)
    if loss in ATTRIBUTE:
        return scores.astype(dtype), rng.integers(0, 2, shape)
    if LOSSES[loss].requires_soft_labels:
        labels = rng.uniform(0.1, 1, shape)
        return scores.astype(dtype), labels / labels.sum(axis=1, keepdims=True)
    return scores.astype(dtype), rng.integers(0, shape[1], (shape[0], *shape[2:]))


def assert_close(actual, expected, dtype=np.float64):
    """Asserts equality within the rounding error of `dtype`, relative to the largest finite value."""
    tolerance = {"float64": 1e-11, "bfloat16": 2**-7}.get(np.dtype(dtype).name, 2e-5)
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        actual, expected, rtol=tolerance, atol=min(tolerance, 2e-5) * max_magnitude / 8
    )
