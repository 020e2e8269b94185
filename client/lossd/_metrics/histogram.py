"""Per-class histograms of scores, from which AUROC and average precision are computed.

A bin is a float32 *rank value*, such as −log p, without its lowest `shift` bits. Each class takes the
smallest shift that leaves at most `get_max_bins` occupied bins, so the resolution follows the data, and few
distinct values are exact. More data never lowers a shift. So a merge of histograms equals the histogram of
the combined data, as with the uniform collapse of UDDSketch (Epicoco et al., arXiv:2004.08604).
"""

from collections.abc import Sequence
from math import isnan
from typing import NamedTuple, Self

import numpy as np

TOTAL_BINS, MIN_BINS_PER_CLASS = 1 << 22, 1 << 11
KEY_BITS = 32


class Histogram(NamedTuple):
    """The occupied bins of all classes."""

    bins: np.ndarray
    """Ascending int64: class · 2³² + key. A lower key is a higher score."""
    weights: np.ndarray
    """float64, (2, len(bins)): the positives and the negatives in each bin."""
    shifts: np.ndarray
    """uint8, (D,)."""

    @classmethod
    def create_empty(cls, class_count: int) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros((2, 0)), np.zeros(class_count, np.uint8))

    def scale_weights(self, scale: float) -> Self:
        """A `scale` of NaN leaves one bin with NaN weights, which every later sum keeps."""
        if isnan(scale):
            return self._replace(bins=np.zeros(1, np.int64), weights=np.full((2, 1), scale))
        return self if scale == 1 else self._replace(weights=self.weights * scale)

    def get_class_weights(self, class_index: int) -> np.ndarray:
        """The `weights` of one class, from its highest score to its lowest."""
        start, stop = self.bins.searchsorted([class_index << KEY_BITS, (class_index + 1) << KEY_BITS])
        return self.weights[:, start:stop]

    def find_classes_with_positives(self) -> list[int]:
        return np.unique(self.bins[self.weights[0] > 0] >> KEY_BITS).tolist()


def get_max_bins(class_count: int) -> int:
    """The maximum number of occupied bins of each class."""
    return max(TOTAL_BINS // class_count, MIN_BINS_PER_CLASS)


def count_unweighted(values: np.ndarray, is_positive: np.ndarray, max_bins: int) -> Histogram:
    """The histogram of C-contiguous (D, N) float32 rank `values`, which are sorted in place."""
    class_count, length = values.shape
    if not length:
        return Histogram.create_empty(class_count)
    positive_indices = np.flatnonzero(is_positive)
    positive_values = values.ravel()[positive_indices]
    values.sort(axis=1)
    bits = values.view(np.uint32)
    # Two neighbours share a bin if their XOR is below 2 ** shift.
    differences = bits[:, 1:] ^ bits[:, :-1]
    shifts = np.zeros(class_count, np.uint8)
    if length > max_bins:
        rank = length - 1 - max_bins
        shifts[:] = _get_bit_lengths(np.partition(differences, rank, axis=1)[:, rank])
    is_first = np.ones(values.shape, bool)
    np.greater_equal(differences, (np.uint32(1) << shifts)[:, None], out=is_first[:, 1:])
    starts = np.flatnonzero(is_first)

    bins = _to_bins(starts // length, values.ravel()[starts], shifts)
    positive_bins = _to_bins(positive_indices // length, positive_values, shifts)
    positives = np.bincount(bins.searchsorted(np.sort(positive_bins)), minlength=len(bins))
    negatives = np.diff(starts, append=values.size) - positives
    return Histogram(bins, np.array([positives, negatives], np.float64), shifts)


def count_weighted(
    values: np.ndarray, is_positive: np.ndarray, weights: np.ndarray, max_bins: int
) -> Histogram:
    """The histogram of (D, N) float32 rank `values`, without those whose weight is 0."""
    is_counted, shifts = weights > 0, np.zeros(len(values), np.uint8)
    bins = _to_bins(is_counted.nonzero()[0], values[is_counted], shifts)
    weights, is_positive = weights[is_counted].astype(np.float64), is_positive[is_counted]
    histogram = Histogram(bins, np.array([weights * is_positive, weights * ~is_positive]), shifts)
    return _coarsen(histogram, bins.argsort(), max_bins)


def stack_histograms(parts: Sequence[Histogram]) -> Histogram:
    """One histogram from those of consecutive ranges of classes."""
    first_classes = np.cumsum([0, *(len(part.shifts) for part in parts[:-1])])
    return Histogram(
        np.concatenate(
            [part.bins + (first << KEY_BITS) for part, first in zip(parts, first_classes, strict=True)]
        ),
        np.concatenate([part.weights for part in parts], axis=1),
        np.concatenate([part.shifts for part in parts]),
    )


def merge_histograms(parts: Sequence[Histogram]) -> Histogram:
    """The histogram of the combined data of `parts`."""
    if len(parts) == 1:
        return parts[0]
    shifts = np.maximum.reduce([part.shifts for part in parts])
    bins = _clear_low_bits(np.concatenate([part.bins for part in parts]), shifts)
    histogram = Histogram(bins, np.concatenate([part.weights for part in parts], axis=1), shifts)
    # Timsort merges the sorted runs.
    return _coarsen(histogram, bins.argsort(kind="stable"), get_max_bins(len(shifts)))


def append_histograms(parts: tuple[Histogram, ...], others: tuple[Histogram, ...]) -> tuple[Histogram, ...]:
    """Merges only once the later parts outgrow the first, so that a long sum takes linear time."""
    parts += others
    if sum(len(part.bins) for part in parts[1:]) >= len(parts[0].bins):
        return (merge_histograms(parts),)
    return parts


def _coarsen(histogram: Histogram, order: np.ndarray, max_bins: int) -> Histogram:
    """Sorts the bins by `order`, raises the shift of each class that has too many, and adds up equal bins."""
    bins, shifts = histogram.bins[order], histogram.shifts
    if not len(bins):
        return histogram
    classes, differences = bins[1:] >> KEY_BITS, bins[1:] ^ bins[:-1]
    differences[differences >> KEY_BITS > 0] = 0
    if np.bincount(classes[differences > 0]).max(initial=0) >= max_bins:
        level_count = KEY_BITS + 1
        counts = np.bincount(
            classes * level_count + _get_bit_lengths(differences), minlength=len(shifts) * level_count
        )
        # Entry (c, s) is the number of boundaries between the bins of class c under the shift s.
        boundary_counts = counts.reshape(-1, level_count)[:, :0:-1].cumsum(axis=1)[:, ::-1]
        shifts = np.maximum(shifts, (boundary_counts >= max_bins).sum(axis=1).astype(np.uint8))
        bins = _clear_low_bits(bins, shifts)
    is_first = np.concatenate([[True], bins[1:] != bins[:-1]])
    indices = is_first.cumsum() - 1
    weights = np.array([np.bincount(indices, row[order]) for row in histogram.weights])
    return Histogram(bins[is_first], weights, shifts)


def _to_bins(classes: np.ndarray, values: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """The key of a float is its bits with the sign flipped, or with all flipped if it is negative."""
    bits = values.view(np.int32)
    keys = (bits ^ ((bits >> 31) | np.int32(-(2**31)))).view(np.uint32)
    return _clear_low_bits((classes << KEY_BITS) | keys, shifts)


def _clear_low_bits(bins: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    return bins & (np.int64(-1) << shifts)[bins >> KEY_BITS] if shifts.any() else bins


def _get_bit_lengths(integers: np.ndarray) -> np.ndarray:
    return np.frexp(integers.astype(np.float64))[1]
