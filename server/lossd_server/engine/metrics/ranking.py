"""Builds the histograms of AUROC and average precision on the host, by sorting each class's scores."""

from typing import NamedTuple

import numpy as np

from lossd._metrics.histogram import (
    Histogram,
    append_histograms,
    count_unweighted,
    count_weighted,
    get_max_bins,
    merge_histograms,
    stack_histograms,
)
from lossd_server.backends.base import FLOAT32, Array, Backend, get_compute_dtype
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import split_by_size
from lossd_server.engine.batch.options import LossOptions
from lossd_server.engine.probabilities import transform_scores

MAX_PENDING_SCORES, MAX_PENDING_POSITIONS = 1 << 26, 1 << 18
"""Blocks are collected up to these sizes, since sorting is much faster than merging histograms."""
CHUNK_SCORES = 1 << 18
"""Classes are sorted in chunks of about this many scores."""
MIN_LOG_ODDS = -60.0
"""Below this, the best class's −log p nears underflow, so its rank value continues as the log-odds."""
SORT_COST = 256
"""The number of multiplications that take as long as counting one score."""


class ScoreBlock(NamedTuple):
    """Arrays of shape (outer, D, inner), or (outer, 1, inner) if they have one value for each position."""

    scores: Array
    labels: Array
    """Encoded. They are negative also where the weight is 0."""
    weights: Array | None
    top_scores: Array | None = None
    """This and the next field are set for the logits of a softmax."""
    log_odds: Array | None = None
    """Against the class with the highest score."""


class HistogramCounter:
    """Collects blocks of scores, and counts them in a histogram for each class."""

    def __init__(
        self,
        class_count: int,
        options: LossOptions,
        backend: Backend,
        context: CallContext,
        *,
        copies_scores: bool,
    ) -> None:
        """`copies_scores` is required if a block's scores are overwritten before `build_histogram`."""
        self._copies_scores = copies_scores and backend.uses_host_memory
        self._class_count, self._options, self._backend, self._context = (
            class_count,
            options,
            backend,
            context,
        )
        self._blocks: list[ScoreBlock] = []
        self._position_count = 0
        self._histograms: tuple[Histogram, ...] = (Histogram.create_empty(class_count),)

    def add_block(self, block: ScoreBlock) -> None:
        """Adds a block on the device."""
        backend = self._backend
        if self._copies_scores:
            block = block._replace(scores=backend.buffers.copy(block.scores))
        self._blocks.append(
            ScoreBlock._make(None if array is None else backend.to_host(array) for array in block)
        )
        self._position_count += block.scores.size // self._class_count
        if self._position_count >= count_pending_positions(self._class_count):
            self._count_pending_blocks()

    def build_histogram(self) -> Histogram:
        self._count_pending_blocks()
        return merge_histograms(self._histograms)

    def _count_pending_blocks(self) -> None:
        if not self._position_count:
            return
        backend, chunk_length = self._backend, count_chunk_classes(self._position_count)
        chunks = list(split_by_size(self._class_count, chunk_length))
        if len(backend.split_for_threads(self._position_count, SORT_COST * self._class_count)) > 1:
            histogram = stack_histograms(backend.map_parallel(self._count_chunk, chunks))
        else:
            histogram = stack_histograms([self._count_chunk(classes) for classes in chunks])
        has_bins = len(self._histograms[0].bins)
        self._histograms = append_histograms(self._histograms, (histogram,)) if has_bins else (histogram,)
        self._blocks, self._position_count = [], 0

    @np.errstate(all="ignore")
    def _count_chunk(self, classes: slice) -> Histogram:
        self._context.raise_if_cancelled()
        options, max_bins = self._options, get_max_bins(self._class_count)
        scores, labels, weights, top_scores, log_odds = (
            self._gather_classes(arrays, classes) for arrays in zip(*self._blocks, strict=True)
        )
        scores = scores.astype(get_compute_dtype(scores.dtype), copy=False)
        if top_scores is not None:
            scores = top_scores - transform_scores(scores, options.constants)
            scores += np.log1p(np.exp(log_odds))
            if (is_certain := log_odds < MIN_LOG_ODDS).any():
                np.copyto(scores, log_odds - MIN_LOG_ODDS, where=is_certain & (scores < 1))
        else:
            # The logarithm separates probabilities near 1 that float32 would not.
            scores = 0 - (np.log(scores) if options.loss.for_logits else scores)
        values = scores.astype(FLOAT32, copy=False)
        is_categorical = options.loss.categorical
        is_positive = labels == (
            np.arange(classes.start, classes.stop, dtype=labels.dtype)[:, None] if is_categorical else 1
        )
        is_counted = labels >= 0
        if weights is None and is_counted.all():
            return count_unweighted(values, is_positive, max_bins)
        if weights is None and len(labels) == 1:
            return count_unweighted(
                values.compress(is_counted[0], 1), is_positive.compress(is_counted[0], 1), max_bins
            )
        weights = np.broadcast_to(is_counted if weights is None else is_counted * weights, values.shape)
        return count_weighted(values, is_positive, weights, max_bins)

    def _gather_classes(self, arrays: tuple[Array, ...], classes: slice) -> Array:
        """One field of the pending blocks, as a row for each of `classes`, or one row that they share."""
        if arrays[0] is None:
            return None
        parts = []
        for array in arrays:
            view = (array if array.shape[1] == 1 else array[:, classes]).swapaxes(0, 1)
            parts.append(np.empty(view.shape, view.dtype))
            self._backend.host_backend.copy(view, parts[-1])
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        return rows.reshape(len(rows), -1)


def count_chunk_classes(position_count: int) -> int:
    """A chunk stays in a core's cache, but if it can, it spans a cache line of each row of scores."""
    return max(CHUNK_SCORES // position_count, min(4 * CHUNK_SCORES // position_count, 16), 1)


def count_pending_positions(class_count: int) -> int:
    return max(min(MAX_PENDING_SCORES // class_count, MAX_PENDING_POSITIONS), 1)
