"""`Statistics`: counts that add up over batches, and the metrics and curves that follow from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import nan
from typing import Any, Self

import numpy as np

from lossd._errors import InvalidInput
from lossd._metrics.histogram import Histogram, append_histograms, merge_histograms

COUNT_METRICS = "precision", "recall", "f1", "iou"
RANKING_METRICS = "auroc", "average_precision"
STATISTICS_METRICS = *COUNT_METRICS, "confusion", "ece", *RANKING_METRICS
CALIBRATION_BIN_COUNT = 15

_COUNT_FIELDS = "class_counts", "confusion", "calibration"
_HISTOGRAM_FIELDS = tuple(f"histogram_{name}" for name in Histogram._fields)
STATISTICS_FIELDS = frozenset(_COUNT_FIELDS + _HISTOGRAM_FIELDS)
"""The tensors of `EvaluateResponse` that hold statistics. They are always in host memory."""


@dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """The sufficient statistics of a result's classification metrics, under `instance_weights`.

    An array is None unless a requested metric needs it, and NaN if a counted position has a NaN score.

    Attributes:
        names: The requested metrics that these statistics determine.
        class_counts: (3, D): the true positives, the labels and the predictions of each class.
        confusion: (D, D). Rows are labels, and columns are predictions.
        calibration: (3, 15): for each bin of confidence, its weight, and the weighted sums of its
            confidences and of its correct predictions.
        histograms: The histograms of the scores, which are merged on demand.

    Example:
        >>> result = client.evaluate([[2.0, 0.0], [0.0, 1.0]], [0, 1], metrics=["auroc"])
        >>> false_positive_rates, true_positive_rates = result.statistics.compute_roc_curve(1)
        >>> true_positive_rates.tolist()
        [0.0, 1.0, 1.0]
    """

    names: tuple[str, ...]
    class_counts: Any = None
    confusion: Any = None
    calibration: Any = None
    histograms: tuple[Histogram, ...] = ()

    @classmethod
    def from_arrays(cls, metric_names: Iterable[str], arrays: Mapping[str, np.ndarray]) -> Self:
        """From the keys of a response's `metrics`, and its tensors."""
        requested = {*metric_names, *arrays}
        names = tuple(name for name in STATISTICS_METRICS if name in requested)
        has_histogram = _HISTOGRAM_FIELDS[0] in arrays
        histograms = (Histogram(*(arrays[name] for name in _HISTOGRAM_FIELDS)),) if has_histogram else ()
        return cls(names, histograms=histograms, **{name: arrays.get(name) for name in _COUNT_FIELDS})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The inverse of `from_arrays`."""
        arrays = {name: getattr(self, name) for name in _COUNT_FIELDS if getattr(self, name) is not None}
        return (
            arrays | dict(zip(_HISTOGRAM_FIELDS, self._histogram, strict=True)) if self.histograms else arrays
        )

    def __add__(self, other: "Statistics") -> "Statistics":
        if self._count_classes() != other._count_classes():
            counts = f"{self._count_classes()} and {other._count_classes()}"
            raise InvalidInput(f"cannot add results with different class_count: {counts}", "class_count")
        sums = {
            name: getattr(self, name) + getattr(other, name)
            for name in _COUNT_FIELDS
            if getattr(self, name) is not None
        }
        histograms = self.histograms and append_histograms(self.histograms, other.histograms)
        return Statistics(self.names, histograms=histograms, **sums)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The macro mean of each of `per_class`, and "ece"."""
        metrics = {}
        for name, values in self.per_class.items():
            if (is_defined := ~np.isnan(values)).any():
                metrics[name] = float(values[is_defined].mean())
            else:
                metrics[name] = nan if name in RANKING_METRICS or self.class_counts.any() else 0.0
        if self.calibration is not None:
            weights, confidences, correct = self.calibration
            metrics["ece"] = float(_divide_or_zero(abs(confidences - correct).sum(), weights.sum()))
        return metrics

    @cached_property
    def per_class(self) -> dict[str, np.ndarray]:
        """Each class's value of each requested metric that has one, or NaN where it is undefined."""
        values = self._compute_ranking_metrics() if self.histograms else {}
        if self.class_counts is not None:
            true_positives, labels, predictions = self.class_counts
            occurrences = labels + predictions
            denominators = predictions, labels, occurrences / 2, occurrences - true_positives
            for name, denominator in zip(COUNT_METRICS, denominators, strict=True):
                values[name] = np.where(occurrences > 0, _divide_or_zero(true_positives, denominator), nan)
        return {name: values[name] for name in self.names if name in values}

    @np.errstate(invalid="ignore")
    def compute_reliability_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the mean confidence, the accuracy and the weight of each bin. It requires "ece"."""
        if self.calibration is None:
            raise InvalidInput("the reliability curve requires 'ece' in metrics", "metrics")
        weights, confidences, correct = self.calibration
        return confidences / weights, correct / weights, weights

    @np.errstate(invalid="ignore")
    def compute_roc_curve(self, class_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the false and the true positive rates of the class `class_index`, from (0, 0) to (1, 1)."""
        true_positives, false_positives = np.pad(self._accumulate_class(class_index), ((0, 0), (1, 0)))
        return false_positives / false_positives[-1], true_positives / true_positives[-1]

    @np.errstate(invalid="ignore")
    def compute_precision_recall_curve(self, class_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the precisions and the recalls of the class `class_index`, by decreasing threshold."""
        true_positives, false_positives = self._accumulate_class(class_index)
        return true_positives / (true_positives + false_positives), true_positives / true_positives[-1:]

    @cached_property
    def _histogram(self) -> Histogram:
        if not self.histograms:
            raise InvalidInput("this curve requires 'auroc' or 'average_precision' in metrics", "metrics")
        return merge_histograms(self.histograms)

    def _accumulate_class(self, class_index: int) -> np.ndarray:
        histogram = self._histogram
        if not 0 <= class_index < len(histogram.shifts):
            message = f"class_index is {class_index}. Allowed: 0 to {len(histogram.shifts) - 1}"
            raise InvalidInput(message, "class_index")
        return histogram.get_class_weights(int(class_index)).cumsum(axis=1)

    def _compute_ranking_metrics(self) -> dict[str, np.ndarray]:
        """The scores of one bin count as tied, with scikit-learn's rules for ties."""
        histogram = self._histogram
        values = np.full((2, len(histogram.shifts)), nan)
        if np.isnan(histogram.weights.sum()):
            return dict(zip(RANKING_METRICS, values, strict=True))
        for class_index in histogram.find_classes_with_positives():
            positives, negatives = histogram.get_class_weights(class_index)
            false_positives = negatives.cumsum()
            if false_positives[-1] > 0:
                [indices] = positives.nonzero()
                true_positives = positives[indices].cumsum()
                recall_steps, ranked_before = (
                    positives[indices] / true_positives[-1],
                    false_positives[indices],
                )
                auroc = 1 - recall_steps @ (ranked_before - negatives[indices] / 2) / false_positives[-1]
                values[:, class_index] = (
                    auroc,
                    recall_steps @ (true_positives / (true_positives + ranked_before)),
                )
        return dict(zip(RANKING_METRICS, values.clip(0, 1), strict=True))

    def _count_classes(self) -> int:
        if self.histograms:
            return len(self.histograms[0].shifts)
        return 0 if self.class_counts is None else self.class_counts.shape[1]

    def __repr__(self) -> str:
        return f"Statistics({', '.join(self.names)})"


def _divide_or_zero(numerator: Any, denominator: Any) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator != 0)
