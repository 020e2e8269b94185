"""Chooses the tile size and the launch grid for a shape. `benchmarks/gpu_tuning.py` times others."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from lossd_server.backends.partitioning import ceil_div

VECTOR_WIDTH = 8
"""The number of 16-bit scores in a 16-byte load."""
SHORT_TILE_ELEMENTS = 2048
"""The size of a tile that holds several short rows."""
MAX_SINGLE_TILE_ELEMENTS = 8192
MAX_CACHED_ROW_BYTES = 104 << 10
"""Two such rows for each multiprocessor fill half of an H100's L2 cache."""
MAX_TILE_POSITIONS = 256
"""Each position has its own values in registers, so very short rows get a smaller tile."""
MIN_COLUMN_POSITIONS = 32
MIN_PLANE_POSITIONS = 512
"""The minimum `inner` for `TileLayout.PLANES`."""
ELEMENTS_PER_WARP = 1024
MIN_PROGRAM_COUNT = 256
"""Long rows are split into segments until there are this many programs, about two per multiprocessor."""
MAX_TILES_PER_SEGMENT = 1024
"""Bounds the rounding error of the sequential sum over a segment's tiles."""


class TileLayout(IntEnum):
    """How a tile maps to (outer, D, inner) scores."""

    ROWS = 0
    """`inner` is 1, so the classes of a position are contiguous."""
    UNALIGNED_ROWS = 1
    """The same, but rows do not start and end on vector boundaries."""
    COLUMNS = 2
    """Positions are contiguous, and a tile may span several outer indices."""
    PLANES = 3
    """Positions are contiguous, and a tile lies within one outer index."""


class Tiling(NamedTuple):
    """The compile-time shape of a kernel. All sizes are powers of 2."""

    block_positions: int
    block_classes: int = 1
    warp_count: int = 4
    layout: TileLayout = TileLayout.ROWS
    vector_width: int = 1
    pipeline_stages: int = 1
    """How many tiles of a row are loaded at once."""

    def count_tiles(self, class_count: int) -> int:
        """The number of tiles that cover a row, wherever it starts."""
        padding = self.vector_width - 1 if self.layout == TileLayout.UNALIGNED_ROWS else 0
        return ceil_div(class_count + padding, self.block_classes)

    def count_blocks(self, outer: int, inner: int) -> int:
        """The number of blocks of positions."""
        if self.layout == TileLayout.PLANES:
            return outer * ceil_div(inner, self.block_positions)
        return ceil_div(outer * inner, self.block_positions)


FLAT_TILING = Tiling(SHORT_TILE_ELEMENTS)
"""For kernels that read and write contiguous positions."""
GATHER_TILING = Tiling(256)
"""For kernels that access one score of each position."""


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


@lru_cache(maxsize=1024)
def choose_tiling(class_count: int, inner: int, row_stride: int, itemsize: int, is_aligned: bool) -> Tiling:
    """The tiling for categorical scores.

    Args:
        class_count: D.
        inner: The number of positions between two classes.
        row_stride: The number of elements between two outer indices.
        itemsize: The size of a score in bytes.
        is_aligned: Whether all arrays of the scores' shape start on a 64-byte boundary.
    """
    if inner > 1:
        vector_width = VECTOR_WIDTH if is_aligned and inner % VECTOR_WIDTH == 0 else 1
        return _choose_column_tiling(class_count, inner, itemsize)._replace(vector_width=vector_width)

    layout, vector_width, padded_count = TileLayout.ROWS, 1, class_count
    if is_aligned and class_count % VECTOR_WIDTH == row_stride % VECTOR_WIDTH == 0:
        vector_width = VECTOR_WIDTH
    elif is_aligned and class_count > 8 * VECTOR_WIDTH:
        layout, vector_width = TileLayout.UNALIGNED_ROWS, VECTOR_WIDTH
        padded_count += VECTOR_WIDTH - 1
    return _choose_row_tiling(padded_count, itemsize)._replace(layout=layout, vector_width=vector_width)


def _choose_row_tiling(class_count: int, itemsize: int) -> Tiling:
    block_classes = next_power_of_2(class_count)
    if block_classes <= MAX_SINGLE_TILE_ELEMENTS:
        block_positions = max(min(SHORT_TILE_ELEMENTS // block_classes, MAX_TILE_POSITIONS), 1)
        return Tiling(block_positions, block_classes, max(4, block_classes // ELEMENTS_PER_WARP))
    # The second pass finds a row in the L2 cache only if few are in flight, so longer rows get larger tiles.
    block_classes = 8192 if class_count * itemsize <= MAX_CACHED_ROW_BYTES else 16384
    stages = 3 if itemsize == 2 else 2
    return Tiling(1, block_classes, block_classes // ELEMENTS_PER_WARP, pipeline_stages=stages)


def _choose_column_tiling(class_count: int, inner: int, itemsize: int) -> Tiling:
    if inner >= MIN_PLANE_POSITIONS and class_count <= 256:
        # Each thread holds all classes of its positions, so no reduction crosses threads.
        return Tiling(1024 // min(itemsize, 4), min(next_power_of_2(class_count), 8), 2, TileLayout.PLANES)
    block_classes = min(next_power_of_2(class_count), 128)
    block_positions = min(max(SHORT_TILE_ELEMENTS // block_classes, MIN_COLUMN_POSITIONS), MAX_TILE_POSITIONS)
    return Tiling(block_positions, block_classes, 4, TileLayout.COLUMNS)


def choose_tiles_per_segment(tile_count: int, block_count: int) -> int:
    """How many of a row's `tile_count` tiles one program takes, if there are `block_count` blocks of rows."""
    segment_count = max(MIN_PROGRAM_COUNT // block_count, 1)
    # A segment of fewer tiles saves less time than the second launch costs.
    return min(max(ceil_div(tile_count, segment_count), 8), MAX_TILES_PER_SEGMENT)
