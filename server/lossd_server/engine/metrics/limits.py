"""The shapes, size limits and memory of a batch's statistics, which follow from the header alone."""

from math import prod

from lossd import InvalidInput
from lossd._metrics.histogram import get_max_bins
from lossd._metrics.statistics import COUNT_METRICS, RANKING_METRICS
from lossd_server.backends.base import Backend
from lossd_server.engine.batch.layout import Layout
from lossd_server.engine.batch.options import MAX_CLASSES, LossOptions
from lossd_server.engine.metrics.ranking import SORT_COST, count_chunk_classes, count_pending_positions

MAX_CONFUSION_CLASSES = 4096
MAX_HISTOGRAM_BINS = 1 << 26
BLOCK_POSITIONS = 1 << 18
"""Positions are counted in blocks of this size, which bounds the temporaries."""
MAX_BLOCK_SCORES = 1 << 26

type MetricShape = tuple[int, int, int]


def find_metric_shape(layout: Layout, head_rows: int | None) -> MetricShape:
    """(outer, D, inner), in which each attribute is a class. Raises if the statistics exceed a limit."""
    options, shape = layout.convention.options, layout.shape
    if head_rows:
        shape = prod(shape) // head_rows, head_rows, 1
    elif not options.loss.categorical:
        axis = layout.convention.find_attribute_axis()
        lengths = [layout.convention.shape[axis] for axis in layout.axis_order]
        index = len(lengths) if axis is None else layout.axis_order.index(axis)
        shape = prod(lengths[:index]), prod(lengths[index : index + 1]), prod(lengths[index + 1 :])
        if not 1 <= shape[1] <= MAX_CLASSES:
            raise InvalidInput(
                f"scores has {shape[1]} attributes. Allowed for metrics: 1 to {MAX_CLASSES}",
                "scores",
            )
        shape = shape if shape[2] else (0, shape[1], 1)
    if "confusion" in options.statistics and shape[1] > MAX_CONFUSION_CLASSES:
        raise InvalidInput(
            f"metrics holds 'confusion' for {shape[1]} classes. Allowed: at most {MAX_CONFUSION_CLASSES}",
            "metrics",
        )
    if (bin_count := _count_histogram_bins(options, shape)) > MAX_HISTOGRAM_BINS:
        raise InvalidInput(
            f"auroc and average_precision need up to {bin_count} histogram bins for {shape[1]} classes. "
            f"Allowed: at most {MAX_HISTOGRAM_BINS}",
            "metrics",
        )
    return shape


def uses_confusion(options: LossOptions, shape: MetricShape) -> bool:
    """Whether to count the confusion matrix. If it is small, it is the fastest way to the class counts."""
    needs_class_counts = options.loss.categorical and any(
        name in COUNT_METRICS for name in options.statistics
    )
    return "confusion" in options.statistics or (needs_class_counts and shape[1] <= 256)


def count_block_items(options: LossOptions, shape: MetricShape) -> int:
    _, class_count, inner = shape
    if _has_score_temporaries(options):
        return max(BLOCK_POSITIONS // (class_count * inner), 1)
    return max(min(BLOCK_POSITIONS, MAX_BLOCK_SCORES // class_count) // inner, 1)


def estimate_statistics_bytes(layout: Layout, head_rows: int | None, itemsize: int, backend: Backend) -> int:
    """An upper bound on the memory that counting and returning the statistics takes."""
    options = layout.convention.options
    outer, class_count, inner = shape = find_metric_shape(layout, head_rows)
    block_positions = min(count_block_items(options, shape), outer) * inner
    is_per_score = _has_score_temporaries(options)
    byte_count = 200 * class_count + block_positions * (64 + is_per_score * 24 * class_count)
    if uses_confusion(options, shape):
        byte_count += 3 * 8 * class_count**2
    if bin_count := _count_histogram_bins(options, shape):
        pending = min(count_pending_positions(class_count) + block_positions, outer * inner)
        thread_count = len(backend.split_for_threads(pending, SORT_COST * class_count))
        chunk_scores = pending * min(count_chunk_classes(pending), class_count)
        is_copied = bool(head_rows) or not backend.uses_host_memory
        byte_count += pending * (24 + (is_copied * itemsize + is_per_score) * class_count)
        # A bin takes 24 bytes. A merge holds up to three histograms, and sorts their bins.
        is_merged = outer * inner > count_pending_positions(class_count)
        byte_count += 100 * thread_count * chunk_scores + bin_count * (200 if is_merged else 60)
    return byte_count


def _has_score_temporaries(options: LossOptions) -> bool:
    """Attributes and probabilities have temporaries for each score, and logits only for each position."""
    return bool(options.loss.for_logits) or not options.loss.categorical


def _count_histogram_bins(options: LossOptions, shape: MetricShape) -> int:
    outer, class_count, inner = shape
    is_requested = any(name in RANKING_METRICS for name in options.statistics)
    return is_requested * class_count * min(outer * inner, get_max_bins(class_count))
