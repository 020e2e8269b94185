"""The GPU kernels of losses that reduce over the classes, in Triton's language.

A tile holds BLOCK_POSITIONS × BLOCK_CLASSES scores, and a per-position value has shape (BLOCK_POSITIONS, 1).
Rows longer than a tile use the online softmax of Milakov and Gimelshein ("Online normalizer calculation for
softmax", 2018), generalised to any formula by its `rescale_terms`. No program waits for another.
"""

from math import inf
from typing import Any, NamedTuple

import triton.language as tl

from lossd_server.backends.cuda.kernels import (
    LossOperands,
    align_down,
    create_row,
    is_non_null,
    load_gradient_scale,
    load_labels,
    load_or_one,
    store_losses,
)
from lossd_server.losses.formula import ClassElement, RowState, Values
from lossd_server.losses.weighting import multiply_no_nan

# Bound by `compiler.specialize_kernel`: the formula, ...
TRANSFORM_SCORE: Any = None
COMPUTE_MAX_OPERAND: Any = None
COMPUTE_TERMS: Any = None
COMPUTE_LOSS: Any = None
COMPUTE_ENTROPY: Any = None
COMPUTE_GRADIENT: Any = None
RESCALE_TERMS: Any = None
IS_SUM: Any = None
TERM_COUNT: Any = None
HAS_SOFT_LABELS: Any = None
COMPUTE_DTYPE: Any = None
# ... and the tiling.
BLOCK_POSITIONS: Any = None
BLOCK_CLASSES: Any = None
VECTOR_WIDTH: Any = None
PIPELINE_STAGES: Any = None
IS_UNALIGNED_ROWS: Any = None
IS_COLUMNS: Any = None
IS_PLANES: Any = None


class PositionBlock(NamedTuple):
    """A program's positions, as 1-d tensors: Triton repeats a 2-d load for each element of a vector."""

    position: Values
    mask: Values
    """Which of them exist."""
    start: Values
    """The offset of each position's first class in the scores."""
    label: Values


class Tile(NamedTuple):
    """Some classes of a block of positions."""

    class_index: Values
    offset: Values
    mask: Values
    """Which elements are classes of their position."""
    load_mask: Values
    """`mask`, widened to whole vectors."""
    store_mask: Values
    """`mask`, narrowed to whole vectors."""


def evaluate_short_rows(operands: LossOperands) -> None:
    """For rows that fit in one tile, which is read once and stays in registers."""
    block_index = tl.program_id(0).to(tl.int64)
    block = locate_block(operands, block_index)
    tile = locate_tile(operands, block, 0)
    element = load_elements(operands, block, tile, "evict_first")
    row = load_row(operands, block)
    if COMPUTE_MAX_OPERAND is not None:
        row = replace_row_max(row, reduce_max_operand(tile.mask, element, row))
    terms = reduce_terms(COMPUTE_TERMS(element, row), tile.mask)
    loss = remove_class_axis(COMPUTE_LOSS(terms, row))
    if COMPUTE_GRADIENT is not None:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if is_non_null(operands.gradient):
            scale = load_gradient_scale(operands, block.position, block.mask, block.label, loss)[:, None]
            # The gradient may overwrite scores that another thread has yet to read.
            tl.debug_barrier()
            store_gradient(operands, tile, element, terms, row, scale)
            store_edge_gradient(operands, block, terms, row, scale)
    store_losses(operands, block_index, block.position, block.mask, block.label, loss)
    store_entropy(operands, block, terms, row)


def evaluate_long_rows(operands: LossOperands) -> None:
    """For rows of several tiles: one pass reduces them, and a second pass writes the gradient."""
    block_index = tl.program_id(0).to(tl.int64)
    block = locate_block(operands, block_index)
    tile_count = count_tiles(operands)
    row, terms = reduce_tiles(operands, block, 0, tile_count)
    finish_tiles(operands, block_index, block, row, terms, 0, tile_count)


def reduce_segments(operands: LossOperands) -> None:
    """The first of two launches for a few very long rows: each program reduces a segment into `scratch`."""
    block_index, segment, first_tile, end_tile = locate_segment(operands)
    block = locate_block(operands, block_index)
    row, terms = reduce_tiles(operands, block, first_tile, end_tile)
    partial = locate_partial(operands, block, segment)
    tl.store(partial, remove_class_axis(row.target_score), block.mask)
    tl.store(partial + 1, remove_class_axis(row.row_max), block.mask)
    for index in tl.static_range(TERM_COUNT):
        tl.store(partial + 2 + index, remove_class_axis(terms[index]), block.mask)


def finish_segments(operands: LossOperands) -> None:
    """The second launch: each program merges all segments in order, and writes its own segment's gradient."""
    block_index, _, first_tile, end_tile = locate_segment(operands)
    block = locate_block(operands, block_index)
    # Not from the scores, which another program may be overwriting.
    target_score = tl.load(locate_partial(operands, block, 0), block.mask, 0)[:, None]
    row_max, terms = create_accumulators()
    for segment in tl.range(count_segments(operands), loop_unroll_factor=4):
        partial = locate_partial(operands, block, segment)
        segment_terms = ()
        for index in tl.static_range(TERM_COUNT):
            segment_terms += (tl.load(partial + 2 + index, block.mask, 0)[:, None],)  # type: ignore[assignment]
        if COMPUTE_MAX_OPERAND is not None:
            segment_max = tl.load(partial + 1, block.mask, 0)[:, None]
            new_max = tl.maximum(row_max, segment_max)
            segment_terms = RESCALE_TERMS(segment_terms, segment_max, get_reference_max(new_max))
            terms = combine_terms(RESCALE_TERMS(terms, row_max, get_reference_max(new_max)), segment_terms)
            row_max = new_max
        else:
            terms = combine_terms(terms, segment_terms)
    row = create_row(operands, block.label[:, None], target_score, row_max)
    finish_tiles(operands, block_index, block, row, terms, first_tile, end_tile)


def reduce_tiles(
    operands: LossOperands, block: PositionBlock, first_tile: Values, end_tile: Values
) -> tuple[RowState, Values]:
    """The running maximum and the reduced terms of a range of tiles."""
    row = load_row(operands, block)
    row_max, terms = create_accumulators()
    for tile_index in tl.range(first_tile, end_tile, num_stages=PIPELINE_STAGES):
        tile = locate_tile(operands, block, tile_index)
        element = load_elements(operands, block, tile, "")
        # Masking takes a third of the instructions, and only the ends of a row need it.
        is_full = (tile_index + 1) * BLOCK_CLASSES <= operands.class_count
        if is_full & (tile_index >= (1 if IS_UNALIGNED_ROWS else 0)):
            row_max, terms = accumulate_tile(element, tl.full([1, 1], 1, tl.int1), row, row_max, terms)
        else:
            row_max, terms = accumulate_tile(element, tile.mask, row, row_max, terms)
    return replace_row_max(row, row_max), terms


def accumulate_tile(
    element: ClassElement, mask: Values, row: RowState, row_max: Values, terms: Values
) -> tuple[Values, Values]:
    """One step of the online reduction. Returns the new running maximum and terms."""
    if COMPUTE_MAX_OPERAND is not None:
        new_max = tl.maximum(row_max, reduce_max_operand(mask, element, row))
        row = replace_row_max(row, get_reference_max(new_max))
        terms = RESCALE_TERMS(terms, row_max, row.row_max)
        row_max = new_max
    return row_max, combine_terms(terms, reduce_terms(COMPUTE_TERMS(element, row), mask))


def finish_tiles(
    operands: LossOperands,
    block_index: Values,
    block: PositionBlock,
    row: RowState,
    terms: Values,
    first_tile: Values,
    end_tile: Values,
) -> None:
    """Writes the gradient of a range of tiles and, if the range starts the row, its loss."""
    loss = remove_class_axis(COMPUTE_LOSS(terms, row))
    if COMPUTE_GRADIENT is not None:  # noqa: SIM102
        if is_non_null(operands.gradient):
            scale = load_gradient_scale(operands, block.position, block.mask, block.label, loss)[:, None]
            tl.debug_barrier()
            # In reverse, because the tiles that were read last are the most likely to be cached.
            for step in tl.range(end_tile - first_tile, num_stages=PIPELINE_STAGES):
                tile = locate_tile(operands, block, end_tile - 1 - step)
                element = load_elements(operands, block, tile, "evict_first")
                store_gradient(operands, tile, element, terms, row, scale)
            if first_tile == 0:
                store_edge_gradient(operands, block, terms, row, scale)
    if first_tile == 0:
        store_losses(operands, block_index, block.position, block.mask, block.label, loss)
        store_entropy(operands, block, terms, row)


def store_entropy(operands: LossOperands, block: PositionBlock, terms: Values, row: RowState) -> None:
    if COMPUTE_ENTROPY is not None:
        tl.store(
            operands.entropy + block.position, remove_class_axis(COMPUTE_ENTROPY(terms, row)), block.mask
        )


def create_accumulators() -> tuple[Values, Values]:
    """The running maximum and the reduced terms of no classes."""
    terms = ()
    for _ in tl.static_range(TERM_COUNT):
        terms += (tl.full([BLOCK_POSITIONS, 1], 0.0 if IS_SUM else -inf, COMPUTE_DTYPE),)  # type: ignore[assignment]
    return tl.full([BLOCK_POSITIONS, 1], -inf, COMPUTE_DTYPE), terms


def get_reference_max(row_max: Values) -> Values:
    """The maximum that partial sums are relative to. All classes so far may be masked in a valid row."""
    return tl.where(row_max == -inf, 0.0, row_max) if IS_SUM else row_max


def remove_class_axis(values: Values) -> Values:
    return tl.sum(values, 1)


def replace_row_max(row: RowState, row_max: Values) -> RowState:
    return RowState(
        row.label, row.target_score, row_max, row.hyperparameter, row.softcap, row.temperature, row.z_loss
    )


def reduce_max_operand(mask: Values, element: ClassElement, row: RowState) -> Values:
    return tl.max(tl.where(mask, COMPUTE_MAX_OPERAND(element, row), -inf), 1, keep_dims=True)


def reduce_terms(terms: Values, mask: Values) -> Values:
    if IS_SUM:
        reduced = [tl.sum(tl.where(mask, term, 0.0).to(COMPUTE_DTYPE), 1, keep_dims=True) for term in terms]
    else:
        reduced = [tl.max(tl.where(mask, term, -inf).to(COMPUTE_DTYPE), 1, keep_dims=True) for term in terms]
    return reduced


def combine_terms(left: Values, right: Values) -> Values:
    combined = ()
    for index in tl.static_range(TERM_COUNT):
        term = left[index] + right[index] if IS_SUM else tl.maximum(left[index], right[index])
        combined += (term,)  # type: ignore[assignment]
    return combined


def count_tiles(operands: LossOperands) -> Values:
    padding = VECTOR_WIDTH - 1 if IS_UNALIGNED_ROWS else 0
    return tl.cdiv(operands.class_count.to(tl.int32) + padding, BLOCK_CLASSES)


def count_segments(operands: LossOperands) -> Values:
    return tl.cdiv(count_tiles(operands), operands.tiles_per_segment.to(tl.int32))


def locate_segment(operands: LossOperands) -> tuple[Values, Values, Values, Values]:
    """This program's block index, segment index and range of tiles."""
    segment_count, tiles_per_segment = count_segments(operands), operands.tiles_per_segment.to(tl.int32)
    segment = tl.program_id(0) % segment_count
    end_tile = tl.minimum((segment + 1) * tiles_per_segment, count_tiles(operands))
    return (tl.program_id(0) // segment_count).to(tl.int64), segment, segment * tiles_per_segment, end_tile


def locate_partial(operands: LossOperands, block: PositionBlock, segment: Values) -> Values:
    """`scratch` has shape (positions, segments, 2 + TERM_COUNT): target score, maximum, terms."""
    return operands.scratch + (block.position * count_segments(operands) + segment) * (2 + TERM_COUNT)


def locate_block(operands: LossOperands, block_index: Values) -> PositionBlock:
    lane = tl.arange(0, BLOCK_POSITIONS)
    if IS_PLANES:
        inner = align_down(operands.inner)
        blocks_per_plane = tl.cdiv(inner, BLOCK_POSITIONS)
        outer_index = block_index // blocks_per_plane
        inner_index = block_index % blocks_per_plane * BLOCK_POSITIONS + lane
        position, mask = outer_index * inner + inner_index, inner_index < inner
        start = outer_index * align_down(operands.row_stride) + inner_index
    elif IS_COLUMNS:
        inner, position = align_down(operands.inner), block_index * BLOCK_POSITIONS + lane
        mask = position < align_down(operands.position_count)
        start = position // inner * align_down(operands.row_stride) + position % inner
    else:
        position = block_index * BLOCK_POSITIONS + lane
        mask = position < operands.position_count
        start = position * (operands.row_stride if IS_UNALIGNED_ROWS else align_down(operands.row_stride))
    return PositionBlock(position, mask, start, load_labels(operands, position, mask))


def locate_tile(operands: LossOperands, block: PositionBlock, tile_index: Values) -> Tile:
    start, has_position = block.start[:, None], block.mask[:, None]
    lane = tile_index * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[None, :]
    class_count = operands.class_count.to(tl.int32)
    if IS_UNALIGNED_ROWS:
        # The first tile starts at the vector boundary before the row.
        row_begin = (start % VECTOR_WIDTH).to(tl.int32)
        row_end = tl.where(has_position, row_begin + class_count, 0)
        class_index = lane - row_begin
        mask = class_index.to(tl.uint32) < class_count.to(tl.uint32)
        load_mask = lane < align_down(row_end + VECTOR_WIDTH - 1)
        store_mask = (lane >= align_down(row_begin + VECTOR_WIDTH - 1)) & (lane < align_down(row_end))
        tile = Tile(class_index, align_down(start) + lane, mask, load_mask, store_mask)
    elif IS_COLUMNS:
        mask = has_position & (lane < class_count)
        tile = Tile(lane, start + lane * align_down(operands.inner), lane < class_count, mask, mask)
    else:
        mask = has_position & (lane < align_down(class_count))
        tile = Tile(lane, start + lane, mask, mask, mask)
    return tile


def load_row(operands: LossOperands, block: PositionBlock) -> RowState:
    """The row's state, with a placeholder for `row_max`."""
    offset = block.start + block.label.to(tl.int32) * operands.inner
    target_score = convert_scores(operands, tl.load(operands.scores + offset, block.label >= 0, 0))[:, None]
    return create_row(operands, block.label[:, None], target_score, target_score)


def convert_scores(operands: LossOperands, stored_scores: Values) -> Values:
    scores = stored_scores.to(COMPUTE_DTYPE)
    if TRANSFORM_SCORE is not None:
        softcap, temperature = operands.softcap.to(COMPUTE_DTYPE), operands.temperature.to(COMPUTE_DTYPE)
        scores = TRANSFORM_SCORE(scores, softcap, temperature)
    return scores


def load_elements(operands: LossOperands, block: PositionBlock, tile: Tile, eviction: str) -> ClassElement:
    score = tl.load(operands.scores + tile.offset, tile.load_mask, eviction_policy=eviction)
    if HAS_SOFT_LABELS:
        target = tl.load(operands.soft_labels + tile.offset, tile.load_mask, eviction_policy=eviction)
    else:
        target = tl.where(tile.class_index == block.label.to(tl.int32)[:, None], 1.0, 0.0)
    is_class = (tile.class_index >= 0) & (tile.class_index < operands.class_count.to(tl.int32))
    weight = load_or_one(operands.class_weights, tile.class_index, is_class)
    class_index = tile.class_index.to(COMPUTE_DTYPE)
    return ClassElement(convert_scores(operands, score), class_index, target.to(COMPUTE_DTYPE), weight)


def store_gradient(
    operands: LossOperands, tile: Tile, element: ClassElement, terms: Values, row: RowState, scale: Values
) -> None:
    derivative = COMPUTE_GRADIENT(COMPUTE_TERMS(element, row), terms, element, row)
    gradient = multiply_no_nan(scale, derivative)
    tl.store(operands.gradient + tile.offset, gradient, tile.store_mask, eviction_policy="evict_first")


def store_edge_gradient(
    operands: LossOperands, block: PositionBlock, terms: Values, row: RowState, scale: Values
) -> None:
    """Writes the first and last classes of an unaligned row, which share a vector with another row."""
    if IS_UNALIGNED_ROWS:
        start, has_position = block.start[:, None], block.mask[:, None]
        lane, class_count = tl.arange(0, 2 * VECTOR_WIDTH)[None, :], operands.class_count.to(tl.int32)
        class_index = tl.where(lane < VECTOR_WIDTH, lane, class_count - 2 * VECTOR_WIDTH + lane)
        offset = start + class_index
        is_edge = (align_down(offset) < start) | (offset >= align_down(start + class_count))
        mask = has_position & is_edge
        tile = Tile(class_index, offset, mask, mask, mask)
        element = load_elements(operands, block, tile, "")
        tl.debug_barrier()
        store_gradient(operands, tile, element, terms, row, scale)
