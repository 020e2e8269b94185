"""Splits the work of a head into blocks of rows by shape alone, so that results do not depend on the load."""

from collections.abc import Iterator

import numpy as np

from lossd_server.backends.base import Array, Backend, LossPass
from lossd_server.backends.partitioning import ceil_div, split_by_size


def compute_max_block_rows(row_length: int, dtype: np.dtype, backend: Backend) -> int:
    """The limit on the rows in a block, if a row has `row_length` features and scores."""
    row_bytes = row_length * dtype.itemsize
    preferred_rows = max(backend.target_block_bytes // row_bytes, backend.min_block_rows)
    return max(min(preferred_rows, backend.max_block_bytes // row_bytes), 1)


def choose_block_rows(row_count: int, row_length: int, dtype: np.dtype, backend: Backend) -> int:
    """The rows in each of the fewest equal blocks within that limit."""
    max_rows = compute_max_block_rows(row_length, dtype, backend)
    return ceil_div(row_count, ceil_div(row_count, max_rows)) if row_count else 1


def choose_chunk_rows(column_count: int, backend: Backend) -> int:
    """The number of rows of a matrix to process at once, if that needs float64 temporaries."""
    return max(backend.target_block_bytes // (8 * column_count), 1)


def split_rows(matrix: Array, backend: Backend) -> Iterator[slice]:
    return split_by_size(len(matrix), choose_chunk_rows(matrix.shape[1], backend))


def find_ignored_rows(loss_pass: LossPass, positions_per_row: int) -> Array:
    """A mask of the rows of features in which every position is ignored or has weight 0."""
    is_ignored = loss_pass.encoded_labels < 0
    if loss_pass.weights is not None:
        is_ignored |= loss_pass.weights == 0
    return is_ignored if positions_per_row == 1 else is_ignored.reshape(-1, positions_per_row).all(axis=1)
