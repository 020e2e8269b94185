"""The design matrix: the training rows in the coordinates in which the solver works."""

from dataclasses import dataclass
from math import sqrt
from typing import Self

import numpy as np
import scipy

from lossd_server.backends.base import FLOAT64, Array
from lossd_server.engine.linear.head import Head
from lossd_server.engine.linear.penalty import Penalty
from lossd_server.engine.training.dataset import TrainingDataset
from lossd_server.engine.training.row_blocks import BlockRunner

SAMPLE_ROWS = 64
"""The number of rows from which a column's typical values are estimated."""
GRAM_TOLERANCE = 1e-13
"""The rounding error of a Gram matrix, relative to its diagonal."""
MAX_GRAM_ROWS = 4096


@dataclass(frozen=True)
class RowSpace:
    """An orthonormal basis of the centred rows, factor⁻¹ · rows[pivots].

    Without an l1 penalty, the optimal weights lie in it. So N rows of F > N features reduce to fewer than N.
    """

    centre: np.ndarray
    rows: Array
    pivots: np.ndarray
    factor: np.ndarray
    """The Cholesky factor of the Gram matrix of rows[pivots]."""
    runner: BlockRunner

    @classmethod
    def reduce_features(cls, rows: Array, l2: float, runner: BlockRunner) -> tuple[Self, np.ndarray] | None:
        """Centres the float64 `rows` in place, and returns the basis and their coordinates in it.

        Returns None if rounding may have hidden a direction that the objective depends on.
        """
        backend = runner.backend
        rows -= (centre := rows.mean(axis=0))
        gram = backend.to_host(runner.compute_gram_matrix(rows.T))
        tolerance = GRAM_TOLERANCE * gram.diagonal().max()
        if not 1e-200 < tolerance < 1e200:
            return None
        lower, pivots, rank, _ = scipy.linalg.lapack.dpstrf(gram.T, tolerance, lower=True, overwrite_a=True)
        lower, pivots = np.tril(lower[:, :rank]), pivots - 1
        is_resolved = rank >= len(rows) - 1 and lower[rank - 1, -1] ** 2 > 1e3 * tolerance
        if not (is_resolved or tolerance < 1e-4 * l2):
            return None
        return cls(backend.to_host(centre), rows, pivots[:rank], lower[:rank], runner), lower[
            pivots.argsort()
        ]

    def project_head(self, head: Head) -> Head:
        if not head.weight.any():
            return Head(head.weight[:, : len(self.pivots)], head.bias)
        products = self._multiply(head.weight, self.rows.T)[:, self.pivots]
        weight = scipy.linalg.solve_triangular(self.factor, products.T, lower=True, check_finite=False).T
        return Head(weight, head.bias + head.weight @ self.centre)

    def expand_head(self, head: Head) -> Head:
        coefficients = np.zeros((len(head.weight), len(self.rows)))
        solution = scipy.linalg.solve_triangular(
            self.factor, head.weight.T, trans="T", lower=True, check_finite=False
        )
        coefficients[:, self.pivots] = solution.T
        weight = self._multiply(coefficients, self.rows)
        return Head(weight, head.bias - weight @ self.centre)

    def _multiply(self, left: np.ndarray, right: Array) -> np.ndarray:
        backend = self.runner.backend
        out = backend.empty((len(left), right.shape[1]), FLOAT64)
        return backend.to_host(backend.matmul(backend.to_device(left), right, out))


class Design:
    """Each active row as (features − centre) · scale, with a last column of ones for the bias.

    Attributes:
        column_count: That of the matrix, and of the (D, columns) parameters.
        l1: The penalty of a parameter p is l1 · |p| + weight_decay / 2 · p², with a value for each column.
        outlier_ratio: The largest ratio of a column's maximum deviation to its typical one.
    """

    def __init__(self, dataset: TrainingDataset, penalty: Penalty, runner: BlockRunner) -> None:
        backend = runner.backend
        self._runner, self._row_space = runner, None
        self._read_rows, self._row_count = dataset.read_active_rows, len(dataset.active_rows)
        minima, maxima = dataset.column_minima, dataset.column_maxima
        if can_reduce_features(self._row_count, len(minima), penalty):
            rows = backend.empty((self._row_count, len(minima)), FLOAT64)
            backend.copy(self._read_rows(slice(None)), rows)
            if reduced := RowSpace.reduce_features(rows, penalty.l2, runner):
                self._row_space, coordinates = reduced
                minima, maxima = coordinates.min(axis=0), coordinates.max(axis=0)
                self._read_rows = backend.to_device(coordinates).__getitem__

        stride = max(self._row_count // SAMPLE_ROWS, 1)
        sample = np.sort(backend.to_host(self._read_rows(slice(None, None, stride))).astype(FLOAT64).T)
        count = sample.shape[1]
        # Unlike the mean, the median ignores outliers, and leaves a constant column exactly 0.
        self._centre = sample[:, count // 2].copy()
        deviation = np.maximum(maxima - self._centre, self._centre - minima)
        spread = sample[:, -1 - count // 8] - sample[:, count // 8]
        spread = np.where(spread > 0, spread, sample[:, -1] - sample[:, 0])
        if self._row_space is not None:
            # The basis is arbitrary, so all coordinates are treated alike.
            spread[:], deviation[:] = np.median(deviation), deviation.max()
        self.outlier_ratio = float((deviation / spread).max(initial=1, where=spread > 0))
        # No feature then exceeds 1, and no penalty overflows.
        min_deviation = max(
            sqrt(penalty.l2), penalty.l1, float(np.finfo(dataset.batch.compute_dtype).tiny) ** 0.75
        )
        self._scale = 1 / np.where(deviation > 0, deviation, 1).clip(min_deviation)
        self.column_count = len(minima) + 1
        self.l1 = np.append(penalty.l1 * self._scale, 0)
        self.weight_decay = np.append(2 * np.square(sqrt(penalty.l2) * self._scale), 0)

    def build_matrix(self, dtype: np.dtype) -> Array:
        backend = self._runner.backend
        matrix = backend.empty((self._row_count, self.column_count), dtype)
        centre, scale = backend.to_device(self._centre), backend.to_device(self._scale)

        def fill_rows(rows: slice) -> tuple[()]:
            values = self._read_rows(rows).astype(FLOAT64)
            values -= centre
            values *= scale
            matrix[rows, :-1], matrix[rows, -1] = values, 1
            return ()

        block_rows = max(backend.target_block_bytes // (256 * self.column_count), 1)
        self._runner.sum_blocks(fill_rows, self._row_count, block_rows, 32 * self.column_count)
        return matrix

    def convert_to_parameters(self, head: Head) -> Array:
        if self._row_space is not None:
            head = self._row_space.project_head(head)
        parameters = np.column_stack([head.weight / self._scale, head.bias + head.weight @ self._centre])
        return self._runner.backend.to_device(parameters)

    def convert_to_head(self, parameters: Array) -> Head:
        """The head for the original features, in float64 on the host."""
        parameters = self._runner.backend.to_host(parameters)
        weight = parameters[:, :-1] * self._scale
        head = Head(weight, parameters[:, -1] - weight @ self._centre)
        return head if self._row_space is None else self._row_space.expand_head(head)


def can_reduce_features(row_count: int, feature_count: int, penalty: Penalty) -> bool:
    return not penalty.l1 and row_count < min(feature_count, MAX_GRAM_ROWS)
