"""Seeded random batches, and the properties of each loss that determine its valid inputs."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
MULTI_LABEL_LOSSES = {"binaryerror", "binarylog", "logistic", "hinge", "binaryfocal"}
PROBABILITY_LOSSES = {"log", "binarylog"}
"""Losses whose scores are probabilities instead of logits."""
SOFT_LABEL_LOSSES = {"softmaxlog", "binarylog", "logistic"}
ERROR_RATES = {"classerror", "topkerror", "binaryerror"}
"""Losses that are not differentiable."""


def make_random_batch(
    loss: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Returns scores, with classes on axis 1, and labels.

    Multi-label targets have the dtype of the scores, as PyTorch requires.
    """
    rng = np.random.default_rng(seed)
    if loss in PROBABILITY_LOSSES:
        scores = 0.02 + 0.96 * rng.random(shape, np.float32)
    else:
        scores = 2 * rng.standard_normal(shape, np.float32)
    if loss in MULTI_LABEL_LOSSES:
        labels = rng.integers(2, size=shape, dtype=np.uint8).astype(dtype)
    else:
        labels = rng.integers(shape[1], size=(shape[0], *shape[2:]))
    return scores.astype(dtype, copy=False), labels


def assert_correct_cross_entropy(
    loss: float, dzdx: np.ndarray, scores: np.ndarray, labels: np.ndarray
) -> None:
    """Checks a mean cross-entropy and its gradient against NumPy, for scores of shape (N, D)."""
    target_indices = np.arange(len(labels)), labels
    probabilities = np.exp(scores)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(loss, -np.log(probabilities[target_indices]).mean(dtype=np.float64), rtol=1e-5)
    probabilities[target_indices] -= 1
    np.testing.assert_allclose(dzdx, probabilities / len(labels), rtol=1e-3)
