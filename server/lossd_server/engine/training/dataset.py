"""Labelled rows on the device, and the loss, error rate and gradient of a head on a subset of them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from lossd import InvalidInput
from lossd_server.backends.base import INT8, INT32, Array, Backend, LossPass
from lossd_server.backends.partitioning import ceil_div, round_up, split_by_size
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.batch.conventions import Shape
from lossd_server.engine.batch.validation import check_soft_labels, raise_first_invalid, raise_invalid_value
from lossd_server.engine.evaluate import build_loss_passes
from lossd_server.engine.linear.blocks import choose_block_rows, find_ignored_rows
from lossd_server.engine.linear.blockwise import BlockEvaluator, Gradients, count_positions_per_row
from lossd_server.engine.linear.evaluate import build_head_batch
from lossd_server.engine.linear.head import Head, to_dense_device_array
from lossd_server.engine.training.config import GATHER_COST_IN_CLASSES, FitConfig
from lossd_server.engine.training.history import History
from lossd_server.losses.registry import LOSSES


class FeatureScaling(NamedTuple):
    """A fit works on (features − centre) · scale, with a last column of ones for the bias."""

    centre: Array
    scale: Array


@dataclass(slots=True)
class BatchStatistics:
    """The contribution of some rows to the mean loss, the error rate and the gradient."""

    loss: float = 0.0
    error: float = 0.0
    squared_gradient_norm: float = 0.0
    """Of the gradient with respect to the scores."""
    gradient: Array = None

    def accumulate(self, other: "BatchStatistics") -> None:
        self.loss += other.loss
        self.error += other.error
        self.squared_gradient_norm += other.squared_gradient_norm
        if self.gradient is None:
            self.gradient = other.gradient
        else:
            self.gradient += other.gradient


class TrainingDataset:
    """Features that arrive on a GPU stay there.

    Attributes:
        active_rows: The indices of the rows that are not ignored, on the host. Others are never read.
        column_minima: Over the active rows, on the host, as are `column_maxima`.
    """

    def __init__(
        self,
        arrays: Mapping[str, Array],
        config: FitConfig,
        class_count: int,
        backend: Backend,
        history: History,
    ) -> None:
        self._backend, self._history = backend, history
        self._input_features = features = arrays["features"]
        history.report_progress()
        weight_shape = class_count, config.feature_count
        self.batch = batch = build_head_batch(
            config.options, arrays, features, weight_shape, backend, history.context
        )
        check_soft_labels(batch)
        if not batch.loss_weights.total:
            raise InvalidInput(
                "labels has no position that counts: all are ignored or have weight 0", "labels"
            )
        self.positions_per_row = count_positions_per_row(batch, class_count)
        self.loss_pass, self.error_pass = build_loss_passes(batch)["loss"], _build_error_pass(batch)
        is_ignored = find_ignored_rows(self.loss_pass, self.positions_per_row)
        self.active_rows = np.flatnonzero(~backend.to_host(is_ignored))
        if config.options.loss.requires_soft_labels:
            _check_positive_labels(batch, is_ignored)
        self._device_active_rows = backend.to_device(self.active_rows)
        self.column_minima, self.column_maxima = self._find_column_extrema()
        self._features = to_dense_device_array(backend, features, features.dtype)

    def read_features(self, rows: np.ndarray, columns: int | slice = slice(None)) -> np.ndarray:
        """A host copy of some features."""
        return self._backend.to_host(self._select_features(rows, columns))

    def select_active_rows(self, rows: slice = slice(0, sys.maxsize)) -> slice | Array:
        """The index of a slice of `active_rows`. If all rows are active, it is that slice."""
        return rows if len(self.active_rows) == len(self._features) else self._device_active_rows[rows]

    def read_active_rows(self, rows: slice) -> Array:
        """The features of a slice of `active_rows`, on the device. It may be a view."""
        return self._features[self.select_active_rows(rows)]

    def evaluate_head(self, head: Head) -> tuple[float, float]:
        """The mean loss and the error rate of a head on the host."""
        parameters = self._backend.to_device(np.c_[head.weight, head.bias])
        statistics = self.evaluate_batch(parameters, FeatureScaling(0, 1))
        return statistics.loss, statistics.error

    def evaluate_batch(
        self, parameters: Array, scaling: FeatureScaling, rows: Array | None = None, *, gradient: bool = False
    ) -> BatchStatistics:
        """Evaluates (D, F + 1) `parameters` on the device indices `rows`, or on all active rows."""
        backend, selected_rows = self._backend, self._device_active_rows if rows is None else rows

        def evaluate_part(part: slice) -> BatchStatistics:
            statistics, part_rows = BatchStatistics(), selected_rows[part]
            block_rows = choose_block_rows(len(part_rows), sum(parameters.shape), parameters.dtype, backend)
            loss_pass = self.loss_pass if gradient else None
            evaluator = BlockEvaluator(
                self.batch, Head(parameters, None), block_rows, loss_pass, backend.matmul_serial
            )
            for block in split_by_size(len(part_rows), block_rows):
                # Progress is reported from one thread only.
                if part.start == 0:
                    self._history.report_progress()
                statistics.accumulate(self._evaluate_block(evaluator, parameters, scaling, part_rows[block]))
            return statistics

        parts = split_rows_for_threads(len(selected_rows), parameters.shape, backend)
        total, *others = backend.map_parallel(evaluate_part, parts)
        for statistics in others:
            total.accumulate(statistics)
        return total

    def _evaluate_block(
        self, evaluator: BlockEvaluator, parameters: Array, scaling: FeatureScaling, rows: Array
    ) -> BatchStatistics:
        backend, factor = self._backend, self.loss_pass.factor
        features = backend.empty((len(rows), parameters.shape[1]), parameters.dtype)
        features[:, :-1], features[:, -1] = self._features.take(rows, axis=0), 1
        features -= scaling.centre
        features *= scaling.scale
        passes = [
            each.select_items(rows, self.positions_per_row) for each in (self.error_pass, self.loss_pass)
        ]
        totals = evaluator.evaluate(features, passes, self._history.context)
        gradient = None
        if evaluator.score_gradients is not None:
            gradient = backend.empty(parameters.shape, parameters.dtype)
            evaluator.backpropagate(features, factor, Gradients(dzdw=gradient), accumulate=False)
            score_gradients = evaluator.score_gradients[: len(rows)]
            totals.append(backend.xp.vdot(score_gradients, score_gradients))
        error, loss, *squared_norm = map(float, backend.read_totals(totals))
        return BatchStatistics(loss * factor, error * self.error_pass.factor, sum(squared_norm), gradient)

    def _select_features(self, rows: np.ndarray, columns: Any = slice(None)) -> Array:
        features = self._input_features
        return features[rows if isinstance(features, np.ndarray) else self._backend.to_device(rows), columns]

    def _find_column_extrema(self) -> tuple[np.ndarray, np.ndarray]:
        """Raises unless the features of all active rows are finite."""
        backend, features = self._backend, self._input_features
        feature_count = features.shape[1]
        minima, maxima = np.full(feature_count, np.inf), np.full(feature_count, -np.inf)
        # On the host, a chunk stays in one core's cache between the two reductions.
        chunk_values = 1 << 17 if isinstance(features, np.ndarray) else backend.target_block_bytes // 8
        joined_rows = ceil_div(512, feature_count)
        chunk_rows = round_up(max(chunk_values // feature_count, 16), joined_rows)
        for chunk in split_by_size(len(self.active_rows), chunk_rows):
            self._history.report_progress()
            rows = self.active_rows[chunk]
            is_contiguous = rows[-1] - rows[0] < len(rows)
            values = (
                features[int(rows[0]) : int(rows[-1]) + 1] if is_contiguous else self._select_features(rows)
            )
            values = values.astype(self.batch.compute_dtype, copy=False)
            # NumPy is slow on short rows, so several are reduced as one.
            joined = values.reshape(-1, gcd(len(values), joined_rows) * feature_count)
            for reduce, extrema in ((np.minimum, minima), (np.maximum, maxima)):
                reduced = joined.min(axis=0) if reduce is np.minimum else joined.max(axis=0)
                reduce(
                    extrema, reduce.reduce(backend.to_host(reduced).reshape(-1, feature_count)), out=extrema
                )
            if not (np.isfinite(minima).all() and np.isfinite(maxima).all()):
                values = backend.to_host(values)
                row, column = np.argwhere(~np.isfinite(values))[0].tolist()
                raise_invalid_value(
                    "features", (int(rows[row]), column), values[row, column], "finite numbers"
                )
        return minima, maxima


def split_rows_for_threads(row_count: int, parameter_shape: Shape, backend: Backend) -> list[slice]:
    class_count, column_count = parameter_shape
    return backend.split_for_threads(row_count, (class_count + GATHER_COST_IN_CLASSES) * column_count)


def _check_positive_labels(batch: Batch, is_ignored: Array) -> None:
    """A head's scores are finite, so they cannot match a probability of 0."""
    assert batch.soft_labels is not None
    labels = batch.soft_labels[..., 0]
    if (is_zero := (labels == 0) & ~is_ignored[:, None]).any():
        raise_first_invalid("labels", labels, is_zero, f"numbers above 0, to fit {batch.options.loss.name}")


def _build_error_pass(batch: Batch) -> LossPass:
    """The pass for the error rate. A soft label counts as its most probable value."""
    loss = LOSSES["classerror" if batch.options.loss.categorical else "binaryerror"]
    labels = batch.encoded_labels
    if batch.soft_labels is not None:
        labels = batch.soft_labels.argmax(axis=1).astype(INT32).reshape(-1)
    elif batch.has_soft_labels:
        labels = batch.backend.xp.where(labels < 0, labels, labels >= 0.5).astype(INT8)
    weights = batch.instance_weights
    return LossPass(loss.formula, loss.default, labels, weights.values, factor=weights.scale / weights.total)
