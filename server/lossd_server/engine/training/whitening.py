"""Estimates a low-rank whitening transform of the features, on the host, from a sample of the rows."""

from typing import NamedTuple

import numpy as np

from lossd_server.backends.base import Backend
from lossd_server.engine.training.dataset import FeatureScaling, TrainingDataset

MAX_SAMPLE_ROWS = 4096
MAX_SAMPLE_VALUES = 1 << 24
MAX_EIGENVECTORS = 256
MAX_OUTLIERS = 32
NOISE_ULPS = 100
"""Variation below this many units in the last place is treated as rounding noise, and not amplified."""


class Whitening(NamedTuple):
    """The second moments of the scaled features: exact along `basis`, and isotropic elsewhere."""

    scaling: FeatureScaling
    basis: np.ndarray
    """The top eigenvectors, (F + 1, K)."""
    variances: np.ndarray
    """Their eigenvalues, regularisation included."""
    residual_variance: float
    """The eigenvalue that is assumed for every other direction."""
    data_variances: np.ndarray
    """`variances` without the regularisation."""
    residual_data_variance: float
    """The sum of the same over all other directions."""

    def compute_inverse(self, damping: float) -> tuple[np.ndarray, float, float]:
        """The inverse under `damping`, which is (I − basis · diag(shrinkage) · basisᵀ) / minimum.

        Returns:
            The shrinkage, the minimum, and the mean squared norm of a row under that inverse.
        """
        minimum, variances = self.residual_variance + damping, self.variances + damping
        leverage = float((self.data_variances / variances).sum()) + self.residual_data_variance / minimum
        return 1 - minimum / variances, minimum, leverage


def count_sample_rows(row_count: int, feature_count: int) -> int:
    return min(row_count, MAX_SAMPLE_ROWS, max(MAX_SAMPLE_VALUES // feature_count, 2))


def compute_whitening(
    dataset: TrainingDataset,
    batch_size: int,
    l2_curvature: float,
    variance_offset: float,
    random: np.random.Generator,
) -> Whitening:
    """The preconditioner of a fit.

    Args:
        dataset: The training rows.
        batch_size: The number of rows in a step.
        l2_curvature: Added to the variance of each unscaled column.
        variance_offset: At 0, columns are scaled by their standard deviation; if large, by their range.
        random: Draws the sample.
    """
    sample, centre, max_deviation = _draw_sample(dataset, batch_size, random)
    dtype, columns = sample.dtype, sample[:, :-1]
    noise = NOISE_ULPS * float(np.finfo(dtype).eps)
    variance = _compute_mean_squares(columns)
    # A value that few rows have must not cause a large step in the batch that contains it.
    regularizer = (1 / batch_size - variance).clip(0) + np.square(noise * centre / max_deviation)
    regularizer = np.hypot(np.sqrt(regularizer), np.sqrt(l2_curvature) / max_deviation)
    deviation = np.hypot(np.sqrt(variance + variance_offset), regularizer)
    columns *= (1 / deviation).astype(dtype)
    scale = np.append(1 / (deviation * max_deviation), 1).astype(dtype)
    diagonal = np.append(np.square(regularizer / deviation), 0).astype(dtype)

    variances, basis = _compute_top_eigenpairs(sample, diagonal, random, dataset.batch.backend.host_backend)
    residual = max(float(variances[0]), noise * float(variances[-1]))
    is_significant = variances > 1.5 * residual
    variances, basis = variances[is_significant].astype(np.float64), basis[:, is_significant]
    # Rounding must not give a constant column a weight.
    basis[:-1][dataset.column_minima == dataset.column_maxima] = 0
    data_variances = (variances - diagonal @ np.square(basis)).clip(0)
    total_variance = 1 + (variance / deviation / deviation).sum()
    residual_data = float((total_variance - data_variances.sum()).clip(0, residual * len(basis)))
    scaling = FeatureScaling(np.append(centre, 0).astype(dtype), scale)
    return Whitening(scaling, basis, variances, residual, data_variances, residual_data)


def _draw_sample(
    dataset: TrainingDataset, batch_size: int, random: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Rows as (features − centre) / max_deviation with a column of ones, then `centre` and `max_deviation`.

    Dividing by each column's maximum deviation keeps every square finite.
    """
    active_rows, dtype = dataset.active_rows, dataset.batch.compute_dtype
    minima, maxima = dataset.column_minima, dataset.column_maxima
    row_count = count_sample_rows(len(active_rows), len(minima))
    buffer = np.ones((row_count + MAX_OUTLIERS, len(minima) + 1), dtype)
    sample = buffer[:row_count, :-1]
    sample[...] = dataset.read_features(np.sort(random.choice(active_rows, row_count, replace=False)))
    centre = sample.mean(axis=0, dtype=np.float64).clip(minima, maxima).astype(dtype)
    max_deviation = np.maximum(maxima - centre, centre - minima)
    max_deviation = np.where(
        max_deviation > 0, max_deviation.clip(np.finfo(dtype).tiny ** 0.75), 1 + np.abs(centre)
    )
    sample -= centre
    sample *= (1 / max_deviation).astype(dtype)

    # An outlier row is added with the weight that it has in its batch. It then slows one direction, where it
    # would otherwise slow every column in which it is extreme.
    largest_square = np.square(np.maximum(sample.max(axis=0), -sample.min(axis=0)))
    variance = np.where(minima < maxima, _compute_mean_squares(sample) - largest_square / row_count, np.inf)
    columns = [
        int(column) for column in variance.argsort()[:MAX_OUTLIERS] if variance[column] < 1e-3 / batch_size
    ]
    outliers = sorted(
        {
            active_rows[abs(dataset.read_features(active_rows, column) - centre[column]).argmax()]
            for column in columns
        }
    )
    end = row_count + len(outliers)
    buffer[row_count:end, :-1] = (dataset.read_features(np.array(outliers, int)) - centre) / max_deviation
    buffer[row_count:] *= (row_count / batch_size) ** 0.5
    return buffer[:end], centre, max_deviation


def _compute_mean_squares(columns: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", columns, columns).astype(np.float64) / len(columns)


def _compute_top_eigenpairs(
    sample: np.ndarray, diagonal: np.ndarray, random: np.random.Generator, host: Backend
) -> tuple[np.ndarray, np.ndarray]:
    """The top eigenvalues, ascending, and eigenvectors of the sample's second moments plus `diagonal`.

    This is the randomised range finder of Halko, Martinsson and Tropp (2011), with a Rayleigh-Ritz step.
    """
    row_count, column_count = sample.shape

    def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return host.matmul(left, right, np.empty((len(left), right.shape[1]), sample.dtype))

    def apply_moments(vectors: np.ndarray) -> np.ndarray:
        return (
            multiply_matrices(sample.T, multiply_matrices(sample, vectors)) / row_count
            + diagonal[:, None] * vectors
        )

    rank = min(column_count, MAX_EIGENVECTORS, row_count + 1)
    if rank == column_count:
        subspace = np.eye(column_count, dtype=sample.dtype)
    else:
        subspace = np.linalg.qr(apply_moments(random.standard_normal((column_count, rank), sample.dtype)))[0]
    eigenvalues, rotation = np.linalg.eigh(multiply_matrices(subspace.T, apply_moments(subspace)))
    return eigenvalues, multiply_matrices(subspace, rotation)
