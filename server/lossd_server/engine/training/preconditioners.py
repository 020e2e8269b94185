"""Approximations of the inverse Hessian at some parameters, from cheap to exact."""

from math import inf

import numpy as np
import scipy

from lossd_server.backends.base import FLOAT64, Array
from lossd_server.backends.partitioning import split_by_size
from lossd_server.engine.training.curvature import compute_curvature
from lossd_server.engine.training.objective import Objective, estimate_row_cost

MAX_COVARIANCE_COLUMNS = 4097
MAX_HESSIAN_PARAMETERS = 2048
SAMPLES_PER_COLUMN, MIN_SAMPLES = 8, 2048
SAMPLES_PER_PARAMETER = 16
HESSIAN_BLOCK_ROWS = 1024
ROUNDING_ULPS = 16
"""A second moment is trusted to this many units in the last place."""


class Moments:
    """The first and second moments of the rows, weighted by their curvature, as float64 on the device.

    Attributes:
        masses: For each class, the sum of the weights.
        centres: For each class, the mean row.
        variances: For each column, the variance about those means, pooled over the classes.
        noise: The rounding error of `variances`.
    """

    def __init__(self, objective: Objective, parameters: Array) -> None:
        self.objective, self.parameters = objective, parameters
        runner, features, class_count = objective.runner, objective.features, len(parameters)
        xp = runner.backend.xp
        self._importances = runner.backend.empty((len(features),), features.dtype)
        class_ones, column_ones = (xp.ones(length, features.dtype) for length in parameters.shape)

        def sum_block(rows: slice) -> list[Array]:
            weights, squares = (
                compute_curvature(objective, parameters, rows, as_bound=True).diagonal,
                xp.square(features[rows]),
            )
            row_weights = weights @ class_ones
            self._importances[rows] = row_weights * (squares[:, :-1] @ column_ones[1:])
            sums = runner.multiply(weights.T, features[rows]), row_weights @ squares
            return [array.astype(FLOAT64) for array in sums]

        sums, squares = runner.sum_blocks(
            sum_block,
            len(features),
            objective.choose_block_rows(class_count),
            estimate_row_cost(*parameters.shape),
        )
        self.rounding = ROUNDING_ULPS * float(np.finfo(features.dtype).eps)
        self.total_mass = max(float(squares[-1]), 1e-12 / (objective.smoothing or 1))
        self.masses = sums[:, -1:] + 1e-9 * self.total_mass / class_count
        self.centres = sums / self.masses
        self.centres[:, -1] = 0
        self.is_varying = squares > 0
        self.noise = (self.rounding * squares / self.total_mass) + 1e-30
        self.variances = xp.maximum(
            (squares - (sums * self.centres).sum(axis=0)) / self.total_mass, self.noise
        )

    def sample_rows(self, count: int) -> tuple[Array, Array]:
        """At most `count` rows, by systematic importance sampling, and their inverse probabilities."""
        backend = self.objective.runner.backend
        xp, importances = backend.xp, self._importances.astype(FLOAT64) + 1e-300
        probabilities = xp.minimum(importances * (count / importances.sum()), 1)
        for _ in range(2):  # Outliers must not use up the sample.
            probabilities = xp.minimum(probabilities * (count / probabilities.sum()), 1)
        rows = xp.flatnonzero(xp.diff(xp.floor(probabilities.cumsum() + 0.5), prepend=0.0))
        return rows, (1 / probabilities[rows, None]).astype(self._importances.dtype)


class DiagonalPreconditioner:
    """Centres the rows on each class's mean, and scales the columns.

    Attributes:
        is_accurate: False if rounding or the damping hides the curvature in some direction.
    """

    def __init__(self, moments: Moments, damping: float) -> None:
        self._moments, self._backend = moments, moments.objective.runner.backend
        self._decay = moments.objective.weight_decay + damping
        self._inverse_diagonal = 1 / (moments.masses * moments.variances + self._decay)
        self.is_accurate = bool((damping * self._inverse_diagonal * moments.is_varying < 0.5).all())

    def apply(self, gradient: Array, is_free: Array | None) -> Array:
        """Multiplies `gradient` by the inverse, restricted to the parameters that `is_free` selects."""
        centres = self._moments.centres
        centred = gradient - gradient[:, -1:] * centres
        if is_free is None:
            step = self._solve_centred(centred)
        else:
            step = self._solve_centred(centred * is_free) * is_free
        step[:, -1] -= (step * centres).sum(axis=1)
        if self._moments.objective.is_shift_invariant:
            step -= step.sum(axis=0) / len(step)
        return step

    def _solve_centred(self, gradient: Array) -> Array:
        return gradient * self._inverse_diagonal


class CovariancePreconditioner(DiagonalPreconditioner):
    """Whitens the centred rows with one covariance for all classes, as in Kronecker-factored curvature."""

    def __init__(self, moments: Moments, damping: float) -> None:
        super().__init__(moments, damping)
        backend, mean_mass = self._backend, moments.total_mass / len(moments.masses)
        covariance = backend.to_host(self._estimate_covariance())
        variances, noise, decay, is_varying = map(
            backend.to_host, (moments.variances, moments.noise, self._decay / mean_mass, moments.is_varying)
        )
        covariance[-1], covariance[:, -1] = 0, 0
        # The sample may lack the few rows in which a column varies.
        np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), variances / 2) + decay)
        factor = factorize_matrix(covariance, noise)
        # The bias, in the last column, is not solved through this factor.
        perturbation = np.append(((noise + damping / mean_mass) * is_varying)[:-1], 0)
        self.is_accurate = is_negligible(perturbation, factor)
        inverse = scipy.linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
        self._inverse_factor = backend.to_device(inverse.astype(moments.objective.features.dtype, copy=False))
        # Only the loss's fraction of the curvature is proportional to a class's mass.
        fraction = max(1 - float(decay @ np.einsum("ij,ij->j", inverse, inverse)) / len(decay), 0)
        self._class_scales = 1 / (fraction * moments.masses + (1 - fraction) * mean_mass)

    @staticmethod
    def estimate_cost(row_count: int, column_count: int) -> float:
        """The multiplications that the constructor takes, or ∞ if it would take too much memory."""
        if column_count > min(MAX_COVARIANCE_COLUMNS, max(row_count, MAX_HESSIAN_PARAMETERS)):
            return inf
        return (min(row_count, count_covariance_rows(column_count)) + column_count) * column_count**2 / 2

    def _estimate_covariance(self) -> Array:
        """The weighted mean of (row − centre)(row − centre)ᵀ over a sample of the rows and all classes."""
        moments, objective, xp = self._moments, self._moments.objective, self._backend.xp
        runner, (class_count, column_count) = objective.runner, moments.centres.shape
        rows, multiplicities = moments.sample_rows(count_covariance_rows(column_count))
        centres = moments.centres.astype(objective.features.dtype)
        covariance = xp.zeros((column_count, column_count))
        for block in split_by_size(len(rows), objective.choose_block_rows(class_count)):
            weights = compute_curvature(objective, moments.parameters, rows[block], as_bound=True).diagonal
            weights /= moments.total_mass
            weights *= multiplicities[block]
            features = objective.features.take(rows[block], axis=0)
            sums = runner.multiply(weights.T, features)
            cross = runner.multiply(centres.T, sums - sums[:, -1:] * centres / 2)
            features *= xp.sqrt(weights.sum(axis=1, keepdims=True))
            covariance += runner.compute_gram_matrix(features) - cross - cross.T
        return covariance

    def _solve_centred(self, gradient: Array) -> Array:
        inverse, backend = self._inverse_factor, self._backend
        step, whitened = gradient.astype(inverse.dtype), backend.empty(gradient.shape, inverse.dtype)
        step = backend.matmul(backend.matmul(step, inverse.T, whitened), inverse, step) * self._class_scales
        step[:, -1:] = gradient[:, -1:] * self._inverse_diagonal[:, -1:]
        return step


class HessianPreconditioner(DiagonalPreconditioner):
    """The Hessian itself, from a sample of the rows. Under an l1 penalty, only of the nonzero parameters."""

    def __init__(self, moments: Moments, damping: float) -> None:
        super().__init__(moments, damping)
        objective, backend = moments.objective, self._backend
        self._indices = backend.xp.flatnonzero(objective.find_support(moments.parameters))
        column_count = moments.parameters.shape[1]
        columns = self._indices % column_count
        hessian = self._estimate_hessian(self._indices // column_count, columns)
        typical = moments.variances.take(columns) * (moments.total_mass / len(moments.masses))
        if objective.is_shift_invariant:
            # The gradient is orthogonal to this null space, so any curvature in it leaves the step the same.
            hessian += (columns[:, None] == columns) * (typical / len(moments.masses))
        self._hessian = hessian = backend.to_host(hessian)
        self._noise = moments.rounding * hessian.diagonal() + 1e-14 * backend.to_host(typical) + 1e-40
        np.fill_diagonal(hessian, hessian.diagonal() + backend.to_host(self._decay.take(columns)))
        self._factor, self._is_factored = factorize_matrix(hessian, self._noise), np.ones(len(hessian), bool)
        is_varying = backend.to_host(moments.is_varying.take(columns))
        self.is_accurate = is_negligible((self._noise + damping) * is_varying, self._factor)

    @staticmethod
    def estimate_cost(row_count: int, parameter_count: int) -> float:
        """The multiplications that the constructor takes, or ∞ if it would take too much memory."""
        if parameter_count > MAX_HESSIAN_PARAMETERS:
            return inf
        sample_count = min(row_count, count_hessian_rows(parameter_count))
        return (sample_count * (parameter_count + 200) + parameter_count**2) * parameter_count / 2

    def apply(self, gradient: Array, is_free: Array | None) -> Array:
        backend, indices = self._backend, self._indices
        step = gradient * self._inverse_diagonal
        if is_free is not None:
            step *= is_free
            is_factored = is_free.take(indices)
            indices, mask = indices[is_factored], backend.to_host(is_factored)
            if (mask != self._is_factored).any():
                self._factor = factorize_matrix(self._hessian[np.ix_(mask, mask)], self._noise[mask])
                self._is_factored = mask
        solution = scipy.linalg.lapack.dpotrs(
            self._factor, backend.to_host(gradient.take(indices)), lower=True
        )[0]
        step.put(indices, backend.to_device(solution))
        if self._moments.objective.is_shift_invariant:
            step -= step.sum(axis=0) / len(step)
        return step

    def _estimate_hessian(self, classes: Array, columns: Array) -> Array:
        """The loss's Hessian for the parameters at `classes`, which ascend, and `columns`."""
        moments, objective, xp = self._moments, self._moments.objective, self._backend.xp
        runner, size = objective.runner, len(classes)
        class_starts = np.flatnonzero(np.diff(self._backend.to_host(classes), prepend=-1)).tolist()
        rows, multiplicities = moments.sample_rows(count_hessian_rows(size))
        hessian = xp.zeros((size, size))
        for block in split_by_size(len(rows), HESSIAN_BLOCK_ROWS):
            runner.history.report_progress()
            diagonal, left, right = compute_curvature(objective, moments.parameters, rows[block])
            features = objective.features.take(rows[block], axis=0) * xp.sqrt(multiplicities[block])
            features = features.take(columns, axis=1)
            if left is None or right is None:
                products = xp.zeros((size, size))
            elif left is right:
                products = runner.compute_gram_matrix(features * left.take(classes, axis=1))
                products *= -2
            else:
                products = runner.multiply(
                    (features * -left.take(classes, axis=1)).T, features * right.take(classes, axis=1)
                )
                products = products + products.T
            features *= xp.sqrt(diagonal).take(classes, axis=1)
            for part in map(slice, class_starts, [*class_starts[1:], size]):
                products[part, part] = runner.multiply(features[:, part].T, features[:, part])
            hessian += products
        return hessian


def count_covariance_rows(column_count: int) -> int:
    return max(SAMPLES_PER_COLUMN * column_count, MIN_SAMPLES)


def count_hessian_rows(parameter_count: int) -> int:
    return max(SAMPLES_PER_PARAMETER * parameter_count, MIN_SAMPLES)


def is_negligible(perturbation: np.ndarray, factor: np.ndarray) -> bool:
    """Whether a diagonal `perturbation` is, in every direction, under half of the matrix that includes it.

    This takes power iterations for the top eigenvalue of their ratio, with the matrix's Cholesky `factor`.
    """
    root, vector, norm = np.sqrt(perturbation), np.cos(np.arange(len(factor)) ** 2.0), 0.0
    for _ in range(4):
        vector = root * scipy.linalg.lapack.dpotrs(factor, root * vector / (norm or 1), lower=True)[0]
        norm = float(np.linalg.norm(vector))
    return norm < 0.5


def factorize_matrix(matrix: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The lower Cholesky factor of a symmetric `matrix`, with enough of `noise` added to its diagonal."""
    diagonal = matrix.diagonal().copy()
    for exponent in range(16):
        np.fill_diagonal(matrix, diagonal + 10.0**exponent * noise)
        factor, failed_column = scipy.linalg.lapack.dpotrf(matrix.T, lower=True)
        if not failed_column:
            return factor
    return np.diag(np.sqrt(abs(diagonal) + noise))
