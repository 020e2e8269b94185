"""Matrix products on the thread pool. Each thread runs single-threaded BLAS on one slice.

The slices depend only on the shapes and the thread count. Callers must be inside `limit_blas_threads`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lossd_server.backends.base import Array, Backend
from lossd_server.backends.cpu import thread_pool
from lossd_server.backends.cpu.blas import limit_per_thread_blas
from lossd_server.backends.partitioning import ceil_div, split_by_count, split_by_size

MIN_MULTIPLICATIONS_PER_THREAD = 1 << 22
"""Fewer multiplications finish in the time that it takes to wake a thread."""
MIN_SLICE_LENGTH = 32
"""BLAS spends more time packing a narrower matrix than multiplying it."""
MAX_SLICE_LENGTH = 4096
"""Longer slices are no faster, and make BLAS touch more of its packing buffers."""


def split_for_threads(length: int, multiplications_per_item: int) -> list[slice]:
    """Splits `range(length)` into one slice for each thread that the work justifies."""
    slice_count = min(
        length * multiplications_per_item // MIN_MULTIPLICATIONS_PER_THREAD,
        length // MIN_SLICE_LENGTH,
        thread_pool.get_thread_count(),
    )
    return list(split_by_count(length, max(slice_count, 1)))


def map_parallel[T](function: Callable[[slice], T], slices: Sequence[slice]) -> list[T]:
    """Applies `function` to each of `slices` on the thread pool, and returns the results in order."""
    if len(slices) == 1:
        return [function(slices[0])]

    def call_with_thread_settings(part: slice) -> T:
        with limit_per_thread_blas(), np.errstate(all="ignore"):
            return function(part)

    return thread_pool.worker_pool.map_items(call_with_thread_settings, slices)


def compute_matmul(left: Array, right: Array, out: Array, backend: Backend) -> Array:
    """Computes `out = left @ right` for shapes (M, K) and (K, N), and returns `out`.

    The longest of M, N and K is split, which minimises repacking. Split-K adds partial products in order.
    """
    (row_count, inner_length), column_count = left.shape, right.shape[1]
    split_length = max(row_count, inner_length, column_count)
    slices = split_for_threads(split_length, row_count * inner_length * column_count // split_length)
    if len(slices) == 1:
        return np.matmul(left, right, out=out)
    if split_length != inner_length:
        slices_per_thread = ceil_div(split_length, len(slices) * MAX_SLICE_LENGTH)
        slices = list(split_by_count(split_length, len(slices) * slices_per_thread))

    def compute_partial_product(inner: slice) -> Array:
        output_buffer = backend.empty(out.shape, out.dtype) if inner.start else out
        return np.matmul(left[:, inner], right[inner], out=output_buffer)

    if split_length == row_count:
        map_parallel(lambda rows: np.matmul(left[rows], right, out=out[rows]), slices)
    elif split_length == column_count:
        map_parallel(lambda columns: np.matmul(left, right[:, columns], out=out[:, columns]), slices)
    else:
        for partial_product in map_parallel(compute_partial_product, slices)[1:]:
            out += partial_product
    return out


def accumulate_matmul(left: Array, right: Array, out: Array, backend: Backend) -> Array:
    """Computes `out += left @ right` in blocks of rows, without a full-size temporary, and returns `out`."""
    max_block_rows = max(backend.target_block_bytes // (8 * out.shape[1]), 1)

    def accumulate_rows(rows: slice) -> None:
        out_rows, left_rows = out[rows], left[rows]
        scratch = backend.empty(out_rows[:max_block_rows].shape, out.dtype)
        for block in split_by_size(len(out_rows), max_block_rows):
            product = scratch[: block.stop - block.start]
            out_rows[block] += compute_matmul(left_rows[block], right, product, backend)

    map_parallel(accumulate_rows, split_for_threads(len(out), right.size))
    return out
