"""Without a GPU: tiles cover their rows, and segments cover their tiles."""

import pytest

from lossd_server.backends.cuda.tiling import MAX_TILES_PER_SEGMENT, choose_tiles_per_segment, choose_tiling


@pytest.mark.parametrize("inner", [1, 3, 16, 1000])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_tiles_cover_a_row_wherever_it_starts(inner, is_aligned):
    for class_count in ((1 << power) + step for power in range(4, 25) for step in range(-9, 10)):
        tiling = choose_tiling(class_count, inner, class_count * inner, 2, is_aligned)
        width = tiling.vector_width
        max_lead = max(row * class_count % width for row in range(width)) if inner == 1 else 0
        assert tiling.count_tiles(class_count) * tiling.block_classes >= max_lead + class_count


def test_rows_are_segmented_only_if_they_are_few_or_very_long():
    assert choose_tiles_per_segment(16, block_count=4096) == 16
    assert choose_tiles_per_segment(2048, block_count=2) == 16
    assert choose_tiles_per_segment(100_000, block_count=4096) == MAX_TILES_PER_SEGMENT
