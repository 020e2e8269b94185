"""Passes over the rows of a matrix, in blocks and on threads, that report progress and can be cancelled."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lossd_server.backends.base import Array, Backend
from lossd_server.backends.partitioning import split_by_count, split_by_size
from lossd_server.engine.training.history import History

MAX_BLOCK_MULTIPLICATIONS = 1 << 33
"""A CPU core takes a fraction of a second for these, so a cancellation is noticed in that time."""


@dataclass(frozen=True)
class BlockRunner:
    backend: Backend
    history: History

    def sum_blocks(
        self,
        function: Callable[[slice], Sequence[Any]],
        row_count: int,
        block_rows: int,
        row_cost: int,
        max_thread_count: int = sys.maxsize,
    ) -> list[Any]:
        """The sums of the results of `function` over all blocks, in an order that depends on shapes alone.

        Args:
            function: Returns new arrays or numbers for a slice of the rows.
            row_count: The number of rows, at least 1.
            block_rows: The maximum length of a slice.
            row_cost: The multiplications for each row, which decide the number of threads.
            max_thread_count: Limits that number.
        """

        def sum_part(part: slice) -> list[Any]:
            totals: list[Any] = []
            for block in split_by_size(part.stop - part.start, block_rows):
                # Progress is reported from one thread only.
                if part.start == 0:
                    self.history.report_progress()
                else:
                    self.history.context.raise_if_cancelled()
                _accumulate(totals, function(slice(part.start + block.start, part.start + block.stop)))
            return totals

        thread_count = min(len(self.backend.split_for_threads(row_count, row_cost)), max_thread_count)
        totals, *others = self.backend.map_parallel(sum_part, list(split_by_count(row_count, thread_count)))
        for terms in others:
            _accumulate(totals, terms)
        return totals

    def multiply(self, left: Array, right: Array, precision: str = "highest") -> Array:
        """left · right in a new array, on the calling thread."""
        out = self.backend.empty((len(left), right.shape[1]), left.dtype)
        return self.backend.matmul_serial(left, right, out, precision=precision)

    def compute_gram_matrix(self, matrix: Array) -> Array:
        """matrixᵀ · matrix. NumPy recognises that form, and computes only one triangle."""
        row_count, size = len(matrix), matrix.shape[1] ** 2
        block_rows = max(MAX_BLOCK_MULTIPLICATIONS // size, 1)
        # Each thread holds partial products, which together must not outgrow `matrix`.
        max_thread_count = max(row_count // (2 * matrix.shape[1]), 2)
        return self.sum_blocks(
            lambda rows: [self.multiply(matrix[rows].T, matrix[rows])],
            row_count,
            block_rows,
            size // 2,
            max_thread_count,
        )[0]


def _accumulate(totals: list[Any], terms: Sequence[Any]) -> None:
    if not totals:
        totals.extend(terms)
        return
    for index, term in enumerate(terms):
        totals[index] += term
