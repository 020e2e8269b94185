"""The 8×8 handwritten digits of E. Alpaydin and C. Kaynak, which ship with scikit-learn."""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Digits(NamedTuple):
    pixels: np.ndarray
    """Shape (N, 64), from 0 (background) to 1 (ink)."""
    labels: np.ndarray


def load_digit_splits() -> tuple[Digits, Digits]:
    """Returns a stratified split: 75% for training and 25% for testing."""
    pixels, labels = load_digits(return_X_y=True)
    train_pixels, test_pixels, train_labels, test_labels = train_test_split(
        pixels.astype(np.float32) / 16, labels, stratify=labels, random_state=0
    )
    return Digits(train_pixels, train_labels), Digits(test_pixels, test_labels)
