"""The interface between the loops and a tiling.

Scores have shape (outer, D, inner). An item is one (D, inner) matrix, and a position is one of its columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lossd_server.backends.cpu.codegen.memory import ArrayPointer
from lossd_server.backends.cpu.codegen.simd import (
    INT32,
    INT64,
    LANE_COUNT,
    Value,
    emit_max,
    emit_min,
    make_constant,
    mask_tail,
)
from lossd_server.losses.weighting import IGNORED_LABEL


class LossOperands(NamedTuple):
    """The operands of a loss kernel. See `LossPass`. An optional array is tested with `is_present`."""

    scores: ArrayPointer
    """(outer, D, inner)."""
    soft_labels: Any
    """(outer, D, inner), or None at compile time."""
    gradient: ArrayPointer
    """An optional output, (outer, D, inner). It may alias `scores`."""
    encoded_labels: ArrayPointer
    """(outer, inner)."""
    weights: ArrayPointer
    """Optional, (outer, inner)."""
    dzdy: ArrayPointer
    """Optional, (outer, inner)."""
    losses: ArrayPointer
    """An optional output, (outer, inner)."""
    class_weights: Any
    """(D,), or None at compile time. For a pointwise formula, a cycle and then one more vector of it."""
    entropy: ArrayPointer
    """An output, (outer, inner), if the formula has `compute_entropy`."""
    hyperparameter: Value
    gradient_factor: Value
    softcap: Value
    temperature: Value
    z_loss: Value
    class_count: Any = None
    inner: Any = None
    block_positions: Any = None
    """The number of positions that are held in scratch memory at a time."""
    scratch: Any = None

    @property
    def compute_type(self) -> Any:
        """The LLVM type of the compute dtype."""
        return self.hyperparameter.element_type


def get_saved_buffer_size(class_count: Any, tile_positions: Any) -> Any:
    """The size of a buffer of `Tile.save_vector`, for integers or symbolic values."""
    return class_count * tile_positions + LANE_COUNT


def convert_label_to_index(label: Value) -> Value:
    """Converts an encoded label from float to int64. An ignored label becomes 0, which is in bounds."""
    return emit_max(label, 0).cast("fptosi", INT32).cast("sext", INT64)


class PositionGroup(ABC):
    """The positions that one iteration of a loop processes."""

    operands: LossOperands

    @abstractmethod
    def load_values(self, array: ArrayPointer) -> Value:
        """Loads these positions from an (outer, inner) array."""

    @abstractmethod
    def store_values(self, array: ArrayPointer, values: Value) -> None:
        """Stores these positions in an (outer, inner) array."""

    def load_labels(self) -> Value:
        return self.load_values(self.operands.encoded_labels)

    def load_values_or_ones(self, array: ArrayPointer) -> Value:
        return array.load_optional(self.load_values, make_constant(self.operands.compute_type, 1).broadcast())

    def mask_duplicates(self, values: Value) -> Value:
        """Returns a vector in which each position's value occurs once, so that its lanes can be summed."""
        return values


class ContiguousPositions(PositionGroup):
    """Consecutive positions, one in each lane. The lanes after `valid_lanes` have ignored labels."""

    def __init__(self, operands: LossOperands, first_position: Value, valid_lanes: Value | None) -> None:
        self.operands, self.first_position, self.valid_lanes = operands, first_position, valid_lanes

    def load_values(self, array: ArrayPointer) -> Value:
        return array.load_vector(self.first_position, may_overrun=self.valid_lanes is not None)

    def store_values(self, array: ArrayPointer, values: Value) -> None:
        array.store_vector(self.first_position, values, self.valid_lanes)

    def load_labels(self) -> Value:
        return mask_tail(super().load_labels(), self.valid_lanes, IGNORED_LABEL)


class Tile(PositionGroup):
    """A group of positions with all their classes, which a loop traverses one vector at a time.

    The arguments `class_index` and `valid_lanes` identify a vector, as `iterate_classes` yields them.
    """

    @staticmethod
    @abstractmethod
    def plan_units(outer: int, class_count: int, inner: int) -> tuple[int, int, int]:
        """Returns the number of work units, the number of scores in each, and `block_positions`."""

    @staticmethod
    @abstractmethod
    def get_scratch_size(class_count: int, block_positions: int, has_soft_labels: bool) -> int:
        """Returns the number of elements of the compute dtype that a thread needs, without saved vectors."""

    @classmethod
    @abstractmethod
    def iterate_tiles(cls, operands: LossOperands, start: Value, stop: Value) -> Iterator["Tile"]:
        """Emits a loop over the tiles of the work units `start` to `stop`."""

    @abstractmethod
    def iterate_classes(self, start: Any, stop: Value) -> Iterator[tuple[Value, Value | None]]:
        """Emits a loop that yields each vector's first class, and its valid lanes if it is a tail."""

    @abstractmethod
    def get_class_indices(self, class_index: Value) -> Value:
        """Returns the class of each lane, as a float."""

    @abstractmethod
    def load_target_score(self, label: Value) -> Value: ...

    @abstractmethod
    def load_scores(self, class_index: Value, valid_lanes: Value | None) -> Value: ...

    @abstractmethod
    def load_soft_labels(self, class_index: Value, valid_lanes: Value | None) -> Value: ...

    @abstractmethod
    def load_class_weights(self, class_index: Value, valid_lanes: Value | None) -> Value: ...

    @abstractmethod
    def reduce_classes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the lanes of an accumulator that belong to the same position."""

    @abstractmethod
    def get_saved_offset(self, class_index: Value) -> Value:
        """Returns the offset of a vector in a buffer of `save_vector`."""

    def save_vector(self, buffer_index: int, class_index: Value, vector: Value) -> None:
        """Stores a vector for a later pass, in one of the buffers that follow the tile's scratch memory."""
        self._get_saved_buffer(buffer_index).store_vector(self.get_saved_offset(class_index), vector)

    def load_saved_vector(self, buffer_index: int, class_index: Value) -> Value:
        return self._get_saved_buffer(buffer_index).load_vector(self.get_saved_offset(class_index))

    @abstractmethod
    def store_gradient(self, class_index: Value, gradient: Value, valid_lanes: Value | None) -> None: ...

    def prefetch_next_tile(self, class_index: Value) -> None:
        """Overlaps memory access with the computation of the terms. By default, it does nothing."""

    def _get_saved_buffer(self, buffer_index: int) -> ArrayPointer:
        operands = self.operands
        class_count, block_positions = operands.class_count, operands.block_positions
        start = self.get_scratch_size(class_count, block_positions, operands.soft_labels is not None)
        size = get_saved_buffer_size(class_count, emit_min(block_positions, LANE_COUNT))
        return operands.scratch.slice_from(start + buffer_index * size)

    def _to_float(self, index: Value) -> Value:
        return index.cast("trunc", INT32).cast("sitofp", self.operands.compute_type)
