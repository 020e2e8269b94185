"""Tiles with one position in each lane, whose scores are first staged (packed) in scratch memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lossd_server.backends.cpu.codegen.control_flow import (
    emit_if,
    emit_if_else,
    emit_range,
    emit_vector_range,
)
from lossd_server.backends.cpu.codegen.memory import ArrayPointer
from lossd_server.backends.cpu.codegen.simd import (
    INT64,
    LANE_COUNT,
    Value,
    Variable,
    emit_ceil_div,
    emit_min,
    make_lane_indices,
    mask_tail,
    transpose_vectors,
    where,
)
from lossd_server.backends.cpu.tiles.base import (
    ContiguousPositions,
    LossOperands,
    Tile,
    convert_label_to_index,
)
from lossd_server.backends.partitioning import ceil_div, round_up
from lossd_server.losses.weighting import IGNORED_LABEL

L1_BLOCK_SCORES = 1 << 12
"""A staged block of this size stays in the L1 cache."""
MAX_BLOCK_SCORES = 1 << 20
"""A staged block is larger only if a single tile is."""
BUFFER_PADDING = LANE_COUNT * LANE_COUNT
"""A transposed square may extend past the end of a block."""
MAX_SELECT_CLASSES = 2 * LANE_COUNT
"""Up to this many classes, a compare-and-select loop finds the target scores faster than a gather."""


class StagingBuffers(NamedTuple):
    """The parts of a thread's scratch memory."""

    scores: ArrayPointer
    """For one block. The gradient overwrites them, and is then copied out."""
    soft_labels: ArrayPointer
    """For one block, if the kernel has soft labels."""


def _get_buffers(operands: LossOperands) -> StagingBuffers:
    buffer_size = operands.block_positions * operands.class_count + BUFFER_PADDING
    return StagingBuffers(operands.scratch, operands.scratch.slice_from(buffer_size))


def _get_staged_inputs(operands: LossOperands) -> list[tuple[ArrayPointer, ArrayPointer]]:
    """Returns each operand that must be staged, with its buffer."""
    buffers = _get_buffers(operands)
    inputs = [(operands.scores, buffers.scores)]
    if operands.soft_labels is not None:
        inputs.append((operands.soft_labels, buffers.soft_labels))
    return inputs


class StagedTile(Tile):
    """`LANE_COUNT` positions of a staged block, which holds one full vector for each of their classes."""

    def __init__(self, operands: LossOperands, first_vector: Value, class_stride: Any) -> None:
        self.operands, self.class_stride = operands, class_stride
        self.buffers = _get_buffers(operands)
        self.buffer_offset = first_vector * LANE_COUNT

    @staticmethod
    def get_scratch_size(class_count: int, block_positions: int, has_soft_labels: bool) -> int:
        buffer_count = 2 if has_soft_labels else 1
        return buffer_count * (block_positions * class_count + BUFFER_PADDING)

    def iterate_classes(self, start: Any, stop: Value) -> Iterator[tuple[Value, Value | None]]:
        for class_index in emit_range(start, stop):
            yield class_index, None

    def get_class_indices(self, class_index: Value) -> Value:
        return self._to_float(class_index).broadcast()

    def load_target_score(self, label: Value) -> Value:
        target_score = Variable(label)
        for uses_gather in emit_if_else(self.operands.class_count > MAX_SELECT_CLASSES):
            if uses_gather:
                offsets = self._get_offset(convert_label_to_index(label)) + make_lane_indices(INT64)
                target_score.value = self.buffers.scores.gather(offsets)
            else:
                for class_index in emit_range(0, self.operands.class_count):
                    is_target = self.get_class_indices(class_index) == label
                    score = self.load_scores(class_index, None)
                    target_score.value = where(is_target, score, target_score.value)
        return target_score.value

    def load_scores(self, class_index: Value, valid_lanes: Value | None) -> Value:
        return self.buffers.scores.load_vector(self._get_offset(class_index))

    def load_soft_labels(self, class_index: Value, valid_lanes: Value | None) -> Value:
        return self.buffers.soft_labels.load_vector(self._get_offset(class_index))

    def load_class_weights(self, class_index: Value, valid_lanes: Value | None) -> Value:
        return self.operands.class_weights.load_scalar(class_index)

    def reduce_classes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return vector

    def get_saved_offset(self, class_index: Value) -> Value:
        return class_index * LANE_COUNT

    def store_gradient(self, class_index: Value, gradient: Value, valid_lanes: Value | None) -> None:
        self.buffers.scores.store_vector(self._get_offset(class_index), gradient)

    def _get_offset(self, class_index: Value) -> Value:
        return self.buffer_offset + class_index * self.class_stride


class ColumnTile(ContiguousPositions, StagedTile):
    """Consecutive positions on a long inner axis.

    A work unit is a (D, block_positions) block of one item, staged as (tiles, D, LANE_COUNT).
    """

    def __init__(
        self, operands: LossOperands, position: Value, valid_lanes: Value, offset: Value, tile_index: Value
    ) -> None:
        ContiguousPositions.__init__(self, operands, position, valid_lanes)
        StagedTile.__init__(self, operands, tile_index * operands.class_count, LANE_COUNT)
        self.source_offset = offset

    @staticmethod
    def plan_units(outer: int, class_count: int, inner: int) -> tuple[int, int, int]:
        tile_size = class_count * LANE_COUNT
        cached_tile_count = min(4 * L1_BLOCK_SCORES // tile_size, 64)
        # Eight tiles read several consecutive cache lines of each class.
        min_tile_count = max(min(8, MAX_BLOCK_SCORES // tile_size), 1)
        tile_count = max(cached_tile_count, min_tile_count)
        block_positions = min(tile_count * LANE_COUNT, round_up(inner, LANE_COUNT))
        return outer * ceil_div(inner, block_positions), block_positions * class_count, block_positions

    @classmethod
    def iterate_tiles(cls, operands: LossOperands, start: Value, stop: Value) -> Iterator[Tile]:
        class_count, inner, block_positions = operands.class_count, operands.inner, operands.block_positions

        def iterate_vectors(block_offset: Value, column_count: Value) -> Iterator[tuple[Value, Value, Any]]:
            """Yields each vector's offset in the operand, its offset in the buffer, and its valid lanes."""
            for class_index in emit_range(0, class_count):
                for column, valid_lanes in emit_vector_range(0, column_count):
                    offset = block_offset + class_index * inner + column
                    yield offset, column * class_count + class_index * LANE_COUNT, valid_lanes

        blocks_per_item = emit_ceil_div(inner, block_positions)
        for unit in emit_range(start, stop):
            item, first_column = unit // blocks_per_item, unit % blocks_per_item * block_positions
            block_offset = item * class_count * inner + first_column
            column_count = emit_min(block_positions, inner - first_column)
            for source, buffer in _get_staged_inputs(operands):
                for offset, buffer_offset, valid_lanes in iterate_vectors(block_offset, column_count):
                    vector = source.load_vector(offset, may_overrun=valid_lanes is not None)
                    buffer.store_vector(buffer_offset, vector)
            for column in emit_range(0, column_count, LANE_COUNT):
                valid_lanes = emit_min(column_count - column, LANE_COUNT)
                position = item * inner + first_column + column
                yield cls(operands, position, valid_lanes, block_offset + column, column // LANE_COUNT)
            with emit_if(operands.gradient.is_present):
                for offset, buffer_offset, valid_lanes in iterate_vectors(block_offset, column_count):
                    vector = _get_buffers(operands).scores.load_vector(buffer_offset)
                    operands.gradient.store_vector(offset, vector, valid_lanes)

    def prefetch_next_tile(self, class_index: Value) -> None:
        offset = self.source_offset + class_index * self.operands.inner
        self.operands.scores.prefetch_vector(offset + self.operands.block_positions)

    def store_gradient(self, class_index: Value, gradient: Value, valid_lanes: Value | None) -> None:
        self.operands.gradient.prefetch_vector(self.source_offset + class_index * self.operands.inner)
        super().store_gradient(class_index, gradient, valid_lanes)


class TransposedTile(StagedTile):
    """The same column of `LANE_COUNT` consecutive small items.

    A work unit is a block of items, staged as (items / LANE_COUNT, D, inner, LANE_COUNT) by transposing
    squares of LANE_COUNT × LANE_COUNT scores in registers.
    """

    def __init__(
        self, operands: LossOperands, item: Value, valid_lanes: Value, column: Value, first_vector: Value
    ) -> None:
        super().__init__(operands, first_vector + column, operands.inner * LANE_COUNT)
        self.valid_lanes, self.column = valid_lanes, column
        self.lane_items = item + emit_min(make_lane_indices(INT64), valid_lanes - 1)
        self.contiguous_positions = ContiguousPositions(operands, item, valid_lanes)
        """These positions, if `inner` is 1."""

    @staticmethod
    def plan_units(outer: int, class_count: int, inner: int) -> tuple[int, int, int]:
        block_items = LANE_COUNT * max(1, L1_BLOCK_SCORES // (class_count * inner * LANE_COUNT))
        return ceil_div(outer, block_items), block_items * class_count * inner, block_items * inner

    @classmethod
    def iterate_tiles(cls, operands: LossOperands, start: Value, stop: Value) -> Iterator[Tile]:
        item_size = operands.class_count * operands.inner
        block_items = operands.block_positions // operands.inner
        outer = operands.scores.size // item_size
        for unit in emit_range(start, stop):
            first_item = unit * block_items
            item_count = emit_min(block_items, outer - first_item)
            for source, buffer in _get_staged_inputs(operands):
                _emit_transpose_in(source, buffer, first_item, item_count, item_size)
            for item in emit_range(0, item_count, LANE_COUNT):
                for column in emit_range(0, operands.inner):
                    valid_lanes = emit_min(item_count - item, LANE_COUNT)
                    first_vector = item * item_size // LANE_COUNT
                    yield cls(operands, first_item + item, valid_lanes, column, first_vector)
            with emit_if(operands.gradient.is_present):
                buffer = _get_buffers(operands).scores
                _emit_transpose_out(buffer, operands.gradient, first_item, item_count, item_size)

    def load_values(self, array: ArrayPointer) -> Value:
        values = Variable(self.contiguous_positions.load_values(array))
        with emit_if(self.operands.inner > 1):
            values.value = array.gather(self.lane_items * self.operands.inner + self.column)
        return values.value

    def store_values(self, array: ArrayPointer, values: Value) -> None:
        with emit_if(self.operands.inner == 1):
            self.contiguous_positions.store_values(array, values)
        with emit_if(self.operands.inner > 1):
            # Invalid lanes alias the last item, so its valid lane must be stored after them.
            for lane in reversed(range(LANE_COUNT)):
                array.store_scalar(self.lane_items[lane] * self.operands.inner + self.column, values[lane])

    def load_labels(self) -> Value:
        return mask_tail(super().load_labels(), self.valid_lanes, IGNORED_LABEL)


def _emit_transpose_in(
    source: ArrayPointer, buffer: ArrayPointer, first_item: Value, item_count: Value, item_size: Value
) -> None:
    """Stages `item_count` items of `source`, which is (outer, item_size), in `buffer`."""
    for item in emit_range(0, item_count, LANE_COUNT):
        for index in emit_range(0, item_size, LANE_COUNT):
            square_offset = (first_item + item) * item_size + index
            for may_overrun in emit_if_else(
                square_offset + item_size * LANE_COUNT + LANE_COUNT > source.size
            ):
                offsets = [square_offset + item_size * row for row in range(LANE_COUNT)]
                square = [source.load_vector(offset, may_overrun=may_overrun) for offset in offsets]
                for row, vector in enumerate(transpose_vectors(square)):
                    buffer.store_vector(item * item_size + (index + row) * LANE_COUNT, vector)


def _emit_transpose_out(
    buffer: ArrayPointer, destination: ArrayPointer, first_item: Value, item_count: Value, item_size: Value
) -> None:
    """The inverse of `_emit_transpose_in`. It does not write outside the block."""
    last_index = (item_size - 1) & -LANE_COUNT
    for item in emit_range(0, item_count, LANE_COUNT):
        # Backwards, because an item's last vector spills into the next item, which is overwritten later.
        for reverse_index in emit_range(0, item_size, LANE_COUNT):
            index = last_index - reverse_index
            offsets = [item * item_size + (index + row) * LANE_COUNT for row in range(LANE_COUNT)]
            square = transpose_vectors([buffer.load_vector(offset) for offset in offsets])
            square_offset = item * item_size + index
            square_end = square_offset + item_size * (LANE_COUNT - 1) + LANE_COUNT
            for may_overrun in emit_if_else(square_end > item_count * item_size):
                for row, vector in enumerate(square):
                    offset = square_offset + item_size * row
                    valid_lanes = item_count * item_size - offset if may_overrun else None
                    destination.store_vector(first_item * item_size + offset, vector, valid_lanes)
