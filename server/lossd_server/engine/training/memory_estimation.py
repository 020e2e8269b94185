"""Estimates a fit's peak memory from its header."""

from math import prod

import numpy as np

from lossd_server.backends.base import FLOAT64, Backend, get_compute_dtype
from lossd_server.backends.partitioning import ceil_div
from lossd_server.engine.linear.blocks import choose_block_rows
from lossd_server.engine.memory_estimation import (
    MemoryEstimate,
    TensorSpecs,
    combine_estimates,
    estimate_block_bytes,
    sum_tensor_bytes,
)
from lossd_server.engine.training.config import MAX_STEPS, FitConfig
from lossd_server.engine.training.dataset import split_rows_for_threads
from lossd_server.engine.training.design import MAX_GRAM_ROWS, SAMPLE_ROWS, can_reduce_features
from lossd_server.engine.training.lbfgs import MEMORY_LENGTH, count_held_parameters
from lossd_server.engine.training.minimizer import MAX_ITERATIONS
from lossd_server.engine.training.objective import estimate_row_cost
from lossd_server.engine.training.preconditioners import (
    HESSIAN_BLOCK_ROWS,
    MAX_COVARIANCE_COLUMNS,
    MAX_HESSIAN_PARAMETERS,
)
from lossd_server.engine.training.solver import MIN_WARM_START_STRIDE, choose_widest_dtype
from lossd_server.engine.training.whitening import MAX_EIGENVECTORS, count_sample_rows

SOLVER_PARAMETER_COPIES = 2 * MEMORY_LENGTH + 20
"""The memory of L-BFGS, and the iterates, directions and moments, all in float64."""


def estimate_fit_memory(config: FitConfig, tensors: TensorSpecs, backend: Backend) -> MemoryEstimate:
    class_count, column_count = config.max_class_count, config.feature_count + 1
    compute_dtype = get_compute_dtype(tensors["features"].dtype)
    parameter_bytes = class_count * column_count * compute_dtype.itemsize
    features = [spec for name, spec in tensors.items() if name.endswith("features")]
    row_count = sum(spec.shape[0] for spec in features)
    label_count = sum(prod(spec.shape) for name, spec in tensors.items() if name.endswith("labels"))
    shared_bytes = sum_tensor_bytes(tensors) + sum(spec.nbytes for spec in features if spec.order)
    # A row has three indices. A label is converted once, and has an encoding and two weights.
    shared_bytes += 24 * row_count + (8 + 3 * compute_dtype.itemsize) * label_count

    thread_count = len(split_rows_for_threads(row_count, (class_count, column_count), backend))
    block_bytes = estimate_block_bytes(
        config.options,
        ceil_div(row_count, thread_count),
        (class_count, config.feature_count),
        compute_dtype,
        backend,
    )
    device_bytes = thread_count * (block_bytes + 2 * parameter_bytes) + 8 * parameter_bytes

    host_bytes = 16 * class_count * column_count + 2 * parameter_bytes
    if config.uses_sgd:
        sample_rows = count_sample_rows(config.row_count, config.feature_count)
        whitening_rows = 2 * sample_rows + 10 * min(MAX_EIGENVECTORS, sample_rows + 1)
        host_bytes += whitening_rows * column_count * compute_dtype.itemsize
        host_bytes += 64 * (config.epoch_count or MAX_STEPS)
        return combine_estimates(backend, shared_bytes, device_bytes + parameter_bytes, host_bytes)

    # The solver reads the training rows from its design matrix.
    device_bytes = device_bytes if "validation_features" in tensors else 0
    device_bytes += _estimate_solver_bytes(config, compute_dtype, backend) + 24 * label_count
    host_bytes += 64 * MAX_ITERATIONS + 32 * min(config.row_count, SAMPLE_ROWS) * column_count
    return combine_estimates(backend, shared_bytes + _estimate_matrix_bytes(config), device_bytes, host_bytes)


def _estimate_solver_bytes(config: FitConfig, compute_dtype: np.dtype, backend: Backend) -> int:
    """The design matrix, the parameters, and each thread's block of rows."""
    row_count, class_count, column_count = config.row_count, config.max_class_count, config.feature_count + 1
    parameter_count, value_count = class_count * column_count, row_count * column_count
    byte_count = value_count * choose_widest_dtype(compute_dtype, value_count).itemsize
    # A sample of the rows is copied for a warm start, and sampling takes five numbers for each row.
    byte_count += byte_count // MIN_WARM_START_STRIDE + 48 * row_count
    if can_reduce_features(min(row_count, MAX_GRAM_ROWS - 1), config.feature_count, config.penalty):
        byte_count += 16 * min(row_count, MAX_GRAM_ROWS, column_count) * column_count
    if config.penalty.l1:
        byte_count += 8 * count_held_parameters(parameter_count) * parameter_count
    row_length = class_count + column_count
    thread_count = len(backend.split_for_threads(row_count, estimate_row_cost(class_count, column_count)))
    block_rows = choose_block_rows(ceil_div(row_count, thread_count), row_length, FLOAT64, backend)
    block_bytes = 8 * block_rows * (5 * class_count + 2 * column_count) + 24 * parameter_count
    block_bytes += backend.estimate_scratch_bytes(class_count, block_rows * class_count)
    return byte_count + thread_count * block_bytes + 8 * SOLVER_PARAMETER_COPIES * parameter_count


def _estimate_matrix_bytes(config: FitConfig) -> int:
    """The square matrices of a preconditioner or a row space, and the rows that they are summed from."""
    column_count = config.feature_count + 1
    size = min(config.max_class_count * column_count, MAX_HESSIAN_PARAMETERS)
    size = max(size, min(config.row_count, column_count, max(MAX_GRAM_ROWS, MAX_COVARIANCE_COLUMNS)))
    return 8 * size * (5 * size + 3 * min(config.row_count, HESSIAN_BLOCK_ROWS))
