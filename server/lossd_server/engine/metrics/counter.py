"""Counts the class and calibration statistics of a batch, one block of scores at a time."""

from math import isnan, nan

import numpy as np

from lossd._metrics.statistics import CALIBRATION_BIN_COUNT, COUNT_METRICS, RANKING_METRICS, Statistics
from lossd._protocol.message import TensorMessage
from lossd._utils.reductions import compute_mean
from lossd_server.backends.base import INT32, INT64, Array, LossPass, get_kernel_dtype
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import split_by_size
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.batch.validation import describe_probabilities, raise_invalid_value
from lossd_server.engine.metrics.limits import count_block_items, find_metric_shape, uses_confusion
from lossd_server.engine.metrics.ranking import HistogramCounter, ScoreBlock
from lossd_server.engine.probabilities import gather_scores
from lossd_server.losses.classification import (
    CHECKED_ARGMAX,
    LOG_ODDS_AGAINST,
    PROBABILITY_CONFIDENCE,
    SOFTMAX_CONFIDENCE,
)
from lossd_server.losses.formula import Categorical
from lossd_server.losses.modifiers import modify_formula, select_transform


class StatisticsCounter:
    """Accumulates `options.statistics`. Counts are float64, which is exact up to 2⁵³."""

    def __init__(self, batch: Batch, context: CallContext, head_rows: int | None = None) -> None:
        """`head_rows` is the number of rows of the head's weight, if a head computes the scores."""
        self._batch, self._backend, self._context = batch, batch.backend, context
        self._options = options = batch.options
        self._shape = find_metric_shape(batch.layout, head_rows)
        names, xp = options.statistics, batch.backend.xp
        class_count = self._shape[1]
        self._confusion = self._class_counts = self._calibration = self._histograms = None
        if uses_confusion(options, self._shape):
            self._confusion = xp.zeros((class_count, class_count))
        elif any(name in COUNT_METRICS for name in names):
            self._class_counts = xp.zeros((3, class_count))
        if "ece" in names:
            self._calibration = xp.zeros((3, CALIBRATION_BIN_COUNT))
        if any(name in RANKING_METRICS for name in names):
            self._histograms = HistogramCounter(
                class_count, options, batch.backend, context, copies_scores=bool(head_rows)
            )
        self._has_nan = False

        # Labels and weights have one row for each item, of one value for each of its positions.
        item_shape = self._shape[0], 1 if options.loss.categorical else class_count, self._shape[2]
        self._labels, weights = batch.encoded_labels.reshape(item_shape), batch.instance_weights.values
        self._weights = None if weights is None else weights.reshape(item_shape)

    @np.errstate(all="ignore")
    def count_scores(
        self, scores: Array, items: slice | Array = slice(None), part: slice = slice(None)
    ) -> None:
        """Counts dense scores of a kernel dtype: those of a `part` of some `items` of the outer axis."""
        scores = scores.reshape(-1, *self._shape[1:])
        labels, weights = (
            None if array is None else array[items][part] for array in (self._labels, self._weights)
        )
        assert labels is not None
        for block in split_by_size(len(scores), count_block_items(self._options, self._shape)):
            self._context.raise_if_cancelled()
            block_labels, block_weights = labels[block], None if weights is None else weights[block]
            if block_weights is not None:
                block_labels = self._backend.xp.where(block_weights > 0, block_labels, labels.dtype.type(-1))
            self._count_block(ScoreBlock(self._backend.to_device(scores[block]), block_labels, block_weights))

    def collect_statistics(self) -> Statistics:
        """The statistics of all blocks."""
        batch = self._batch
        histogram = self._histograms and self._histograms.build_histogram()
        scale = nan if self._has_nan else batch.instance_weights.scale
        class_counts, confusion, calibration = (
            None if counts is None else batch.backend.to_host(counts) * scale
            for counts in (self._class_counts, self._confusion, self._calibration)
        )
        if confusion is not None:
            class_counts = np.array([confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)])
            if "confusion" not in self._options.statistics:
                confusion = None
            elif self._weights is None and scale == 1:
                confusion = confusion.astype(INT64)
        histograms = (histogram.scale_weights(scale),) if histogram else ()
        return Statistics(self._options.statistics, class_counts, confusion, calibration, histograms)

    def _count_block(self, block: ScoreBlock) -> None:
        options = self._options
        if options.loss.for_logits:
            self._check_probabilities(block)
        if not options.loss.categorical:
            self._count_attributes(block)
        elif self._confusion is not None or self._class_counts is not None or self._histograms:
            predictions = self._run_formula(CHECKED_ARGMAX, block)
            if not self._has_nan:
                self._count_classes(block, predictions)
            if self._histograms and not (options.loss.for_logits or self._has_nan):
                block = self._add_softmax(block, predictions.astype(INT32).reshape(block.labels.shape))
        if self._calibration is not None:
            self._count_calibration(block)
        if self._histograms and not self._has_nan:
            self._histograms.add_block(block)

    def _add_softmax(self, block: ScoreBlock, argmax: Array) -> ScoreBlock:
        constants, xp, is_counted = self._options.constants, self._backend.xp, block.labels >= 0
        top_scores = gather_scores(block.scores, argmax, constants, self._backend)
        self._has_nan |= bool((is_counted & ~xp.isfinite(top_scores)).any())
        formula = modify_formula(LOG_ODDS_AGAINST, select_transform(constants))
        log_odds = self._run_formula(
            formula, block._replace(labels=xp.where(is_counted, argmax, block.labels))
        )
        return block._replace(top_scores=top_scores, log_odds=log_odds.reshape(argmax.shape))

    def _run_formula(self, formula: Categorical, block: ScoreBlock) -> Array:
        """The formula's value for each position, or 0 where it is ignored."""
        values = self._backend.empty((block.labels.size,), self._batch.compute_dtype)
        loss_pass = LossPass(
            formula, 0.0, block.labels.reshape(-1), losses=values, constants=self._options.constants
        )
        self._has_nan |= isnan(self._backend.run_passes(block.scores, [loss_pass], self._context)[0])
        return values

    def _count_classes(self, block: ScoreBlock, predictions: Array) -> None:
        labels, xp = block.labels.reshape(-1), self._backend.xp
        weights = None if block.weights is None else block.weights.reshape(-1)
        if self._confusion is not None:
            self._backend.count_pairs(labels, predictions, weights, self._confusion, self._context)
        elif self._class_counts is not None:
            # Positions that are ignored, or wrong in the first row, are counted at index 0.
            predictions = predictions.astype(INT32) + 1
            rows = predictions * (predictions == labels + 1), labels + 1, predictions * (labels >= 0)
            self._class_counts += xp.stack(
                [xp.bincount(row, weights, self._shape[1] + 1)[1:] for row in rows]
            )

    def _count_attributes(self, block: ScoreBlock) -> None:
        scores, is_counted = block.scores.astype(self._batch.compute_dtype, copy=False), block.labels >= 0
        self._has_nan |= bool(((scores != scores) & is_counted).any())
        if self._class_counts is not None:
            is_positive = block.labels > 0
            is_predicted = (scores > self._options.decision_threshold) & is_counted
            for counts, mask in zip(
                self._class_counts, (is_positive & is_predicted, is_positive, is_predicted), strict=True
            ):
                counts += (mask if block.weights is None else mask * block.weights).sum(
                    axis=(0, 2), dtype=np.float64
                )

    def _count_calibration(self, block: ScoreBlock) -> None:
        options, xp = self._options, self._backend.xp
        formula = PROBABILITY_CONFIDENCE
        if not options.loss.for_logits:
            formula = modify_formula(SOFTMAX_CONFIDENCE, select_transform(options.constants))
        signed_confidences = self._run_formula(formula, block)
        if self._has_nan:
            return
        confidences = abs(signed_confidences).astype(np.float64)
        bins = (confidences * CALIBRATION_BIN_COUNT).astype(INT32).clip(None, CALIBRATION_BIN_COUNT - 1)
        weights = (
            block.labels >= 0 if block.weights is None else (block.labels >= 0) * block.weights
        ).reshape(-1)
        summands = weights, weights * confidences, weights * ~xp.signbit(signed_confidences)
        self._calibration += xp.stack(
            [xp.bincount(bins, values.astype(np.float64), CALIBRATION_BIN_COUNT) for values in summands]
        )

    def _check_probabilities(self, block: ScoreBlock) -> None:
        """These metrics read every score of a position, unlike the loss "log"."""
        scores = block.scores.astype(self._batch.compute_dtype, copy=False)
        if (is_invalid := ((scores < 0) | (scores > 1)) & (block.labels >= 0)).any():
            allowed = describe_probabilities(self._options.loss)
            name = self._batch.layout.convention.scores_name
            raise_invalid_value(name, (), scores[is_invalid][0], allowed, f"an element of {name}")


def count_statistics(batch: Batch, scores: Array, context: CallContext) -> Statistics:
    """The statistics of `scores`, as the caller passed them."""
    counter = StatisticsCounter(batch, context)
    if scores.size:
        counter.count_scores(
            batch.layout.reshape_to_3d(scores, get_kernel_dtype(scores.dtype), batch.backend)
        )
    return counter.collect_statistics()


def add_statistics(response: TensorMessage, statistics: Statistics) -> None:
    """Puts `statistics` and their metrics into an `EvaluateResponse`."""
    response.header.metrics.update(statistics.metrics)
    response.arrays.update(statistics.to_arrays())
    if "accuracy" in statistics.names:
        weight, _, correct_weight = statistics.calibration.sum(axis=1).tolist()
        response.header.metrics["accuracy"] = compute_mean(correct_weight, weight)
