"""Tiles that read the scores in place, for positions with many classes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from lossd_server.backends.cpu.codegen.control_flow import emit_range, emit_vector_range
from lossd_server.backends.cpu.codegen.memory import ArrayPointer
from lossd_server.backends.cpu.codegen.simd import (
    INT32,
    INT64,
    LANE_COUNT,
    Value,
    Variable,
    emit_max,
    emit_min,
    make_constant,
    make_lane_indices,
    mask_tail,
    pack_lanes,
    reduce_lanes,
)
from lossd_server.backends.cpu.tiles.base import LossOperands, Tile, convert_label_to_index


class DirectTile(Tile):
    """A tile whose vectors are contiguous in the operands. A work unit is an item."""

    @abstractmethod
    def _get_offset(self, class_index: Value) -> Value:
        """Returns the offset of a vector in an (outer, D, inner) array."""

    def load_scores(self, class_index: Value, valid_lanes: Value | None) -> Value:
        offset = self._get_offset(class_index)
        return self.operands.scores.load_vector(offset, may_overrun=valid_lanes is not None)

    def load_soft_labels(self, class_index: Value, valid_lanes: Value | None) -> Value:
        offset = self._get_offset(class_index)
        return self.operands.soft_labels.load_vector(offset, may_overrun=valid_lanes is not None)


class RowTile(DirectTile):
    """One position of (outer, D, 1) scores. Lanes hold consecutive classes; per-row values are scalars."""

    def __init__(self, operands: LossOperands, position: Value) -> None:
        self.operands, self.position = operands, position
        self.row_offset = position * operands.class_count

    @staticmethod
    def plan_units(outer: int, class_count: int, inner: int) -> tuple[int, int, int]:
        return outer, class_count, 1

    @staticmethod
    def get_scratch_size(class_count: int, block_positions: int, has_soft_labels: bool) -> int:
        return 0

    @classmethod
    def iterate_tiles(cls, operands: LossOperands, start: Value, stop: Value) -> Iterator[Tile]:
        for position in emit_range(start, stop):
            yield cls(operands, position)

    def load_values(self, array: ArrayPointer) -> Value:
        return array.load_scalar(self.position)

    def load_values_or_ones(self, array: ArrayPointer) -> Value:
        return array.load_optional(self.load_values, make_constant(self.operands.compute_type, 1))

    def store_values(self, array: ArrayPointer, values: Value) -> None:
        array.store_scalar(self.position, values)

    def mask_duplicates(self, values: Value) -> Value:
        return pack_lanes([values])

    def iterate_classes(self, start: Any, stop: Value) -> Iterator[tuple[Value, Value | None]]:
        return emit_vector_range(start, stop)

    def get_class_indices(self, class_index: Value) -> Value:
        return self._to_float(class_index) + make_lane_indices(self.operands.compute_type)

    def load_target_score(self, label: Value) -> Value:
        return self.operands.scores.load_scalar(self._get_offset(convert_label_to_index(label)))

    def load_class_weights(self, class_index: Value, valid_lanes: Value | None) -> Value:
        return self.operands.class_weights.load_vector(class_index, may_overrun=valid_lanes is not None)

    def reduce_classes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return reduce_lanes(vector, combine)

    def get_saved_offset(self, class_index: Value) -> Value:
        return class_index

    def store_gradient(self, class_index: Value, gradient: Value, valid_lanes: Value | None) -> None:
        self.operands.gradient.store_vector(self._get_offset(class_index), gradient, valid_lanes)

    def prefetch_next_tile(self, class_index: Value) -> None:
        self.operands.scores.prefetch_vector(self.row_offset + self.operands.class_count + class_index)

    def _get_offset(self, class_index: Value) -> Value:
        return self.row_offset + class_index


class InterleavedTile(DirectTile):
    """Up to `LANE_COUNT` consecutive positions of one item, for a short inner axis.

    A vector is a row-major (classes_per_vector, position_count) matrix, and any remaining lanes are unused.
    Scratch memory holds two vectors for `reduce_classes`.
    """

    def __init__(self, operands: LossOperands, item: Value, column: Value) -> None:
        self.operands = operands
        self.first_position = item * operands.inner + column
        self.tile_offset = item * operands.class_count * operands.inner + column
        self.position_count = emit_min(operands.inner - column, LANE_COUNT)
        self.classes_per_vector = emit_max(LANE_COUNT // operands.inner, 1)
        # lane // position_count by fixed-point multiplication, as SIMD has no integer division.
        reciprocal = (256 // self.position_count + 1).cast("trunc", INT32)
        self.lane_classes = ((make_lane_indices(INT32) * reciprocal) >> 8).cast("sext", INT64)
        self.lane_positions = make_lane_indices(INT64) - self.lane_classes * self.position_count

    @staticmethod
    def plan_units(outer: int, class_count: int, inner: int) -> tuple[int, int, int]:
        return outer, class_count * inner, min(inner, LANE_COUNT)

    @staticmethod
    def get_scratch_size(class_count: int, block_positions: int, has_soft_labels: bool) -> int:
        return 2 * LANE_COUNT

    @classmethod
    def iterate_tiles(cls, operands: LossOperands, start: Value, stop: Value) -> Iterator[Tile]:
        for item in emit_range(start, stop):
            for column in emit_range(0, operands.inner, LANE_COUNT):
                yield cls(operands, item, column)

    def load_values(self, array: ArrayPointer) -> Value:
        return array.gather(self.first_position + self.lane_positions)

    def store_values(self, array: ArrayPointer, values: Value) -> None:
        array.store_vector(self.first_position, values, self.position_count)

    def mask_duplicates(self, values: Value) -> Value:
        return mask_tail(values, self.position_count, 0)

    def iterate_classes(self, start: Any, stop: Value) -> Iterator[tuple[Value, Value | None]]:
        tail_start = start + (stop - start - 1) // self.classes_per_vector * self.classes_per_vector
        for class_index in emit_range(start, tail_start, self.classes_per_vector):
            yield class_index, None
        yield tail_start, (stop - tail_start) * self.position_count

    def get_class_indices(self, class_index: Value) -> Value:
        return self._to_float(class_index) + self._to_float(self.lane_classes)

    def load_target_score(self, label: Value) -> Value:
        offsets = self._get_offset(convert_label_to_index(label)) + self.lane_positions
        return self.operands.scores.gather(offsets)

    def load_class_weights(self, class_index: Value, valid_lanes: Value | None) -> Value:
        class_indices = emit_min(class_index + self.lane_classes, self.operands.class_count - 1)
        return self.operands.class_weights.gather(class_indices)

    def reduce_classes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        # `position_count` is unknown at compile time, so lanes are shifted through memory.
        scratch, result = self.operands.scratch, Variable(vector)
        scratch.store_vector(0, vector)
        for row in emit_range(1, self.classes_per_vector):
            result.value = combine(result.value, scratch.load_vector(row * self.position_count))
        scratch.store_vector(0, result.value)
        return scratch.gather(self.lane_positions)

    def get_saved_offset(self, class_index: Value) -> Value:
        return class_index * self.position_count

    def store_gradient(self, class_index: Value, gradient: Value, valid_lanes: Value | None) -> None:
        if valid_lanes is None:
            valid_lanes = self.classes_per_vector * self.position_count
        self.operands.gradient.store_vector(self._get_offset(class_index), gradient, valid_lanes)

    def prefetch_next_tile(self, class_index: Value) -> None:
        offset = self._get_offset(class_index) + self.operands.class_count * self.operands.inner
        self.operands.scores.prefetch_vector(offset)

    def _get_offset(self, class_index: Value) -> Value:
        return self.tile_offset + class_index * self.operands.inner
