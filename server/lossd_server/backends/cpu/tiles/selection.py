"""Selects the fastest tiling for scores of shape (outer, D, inner)."""

from functools import lru_cache

from lossd_server.backends.cpu.codegen.simd import LANE_COUNT
from lossd_server.backends.cpu.tiles.base import Tile, get_saved_buffer_size
from lossd_server.backends.cpu.tiles.direct import InterleavedTile, RowTile
from lossd_server.backends.cpu.tiles.staged import ColumnTile, TransposedTile

MIN_ROW_TILE_CLASSES = 3 * LANE_COUNT
"""For shorter rows, the horizontal reductions cost more than a transposition."""
MIN_INTERLEAVED_TILE_SCORES = 40 * LANE_COUNT
"""The same threshold for an `InterleavedTile`."""
MIN_COLUMN_TILE_INNER = 4 * LANE_COUNT
"""With a shorter inner axis, consecutive classes are so close in memory that staging gains nothing."""


def select_tile_class(class_count: int, inner: int) -> type[Tile]:
    if inner == 1:
        return RowTile if class_count >= MIN_ROW_TILE_CLASSES else TransposedTile
    if inner < LANE_COUNT:
        return InterleavedTile if class_count * inner >= MIN_INTERLEAVED_TILE_SCORES else TransposedTile
    if inner < MIN_COLUMN_TILE_INNER and class_count * LANE_COUNT >= MIN_INTERLEAVED_TILE_SCORES:
        return InterleavedTile
    return ColumnTile


@lru_cache(maxsize=256)
def plan_tiles(
    outer: int, class_count: int, inner: int, has_soft_labels: bool, saved_count: int = 1
) -> tuple[type[Tile], int, int, int, int]:
    """Returns the tile class, the three results of its `plan_units`, and its scratch size in elements.

    `saved_count` is the number of buffers of `Tile.save_vector`.
    """
    tile_class = select_tile_class(class_count, inner)
    unit_count, unit_size, block_positions = tile_class.plan_units(outer, class_count, inner)
    scratch_size = tile_class.get_scratch_size(class_count, block_positions, has_soft_labels)
    scratch_size += saved_count * get_saved_buffer_size(class_count, min(block_positions, LANE_COUNT))
    return tile_class, unit_count, unit_size, block_positions, scratch_size
