"""Access to arrays with arbitrary strides: a cache-blocked copy, and gather and scatter at target classes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import isqrt, nan, prod
from typing import Any, NamedTuple

import numpy as np

from lossd_server.backends.cpu.codegen.control_flow import emit_if, emit_range
from lossd_server.backends.cpu.codegen.elementary import floor
from lossd_server.backends.cpu.codegen.memory import ArrayPointer, AtomicInt64Array
from lossd_server.backends.cpu.codegen.simd import (
    DOUBLE,
    INT64,
    Value,
    Variable,
    emit_ceil_div,
    emit_max,
    emit_min,
    make_constant,
    make_lane_indices,
)
from lossd_server.backends.cpu.tiles.base import convert_label_to_index
from lossd_server.backends.partitioning import ceil_div

COPY_TILE_BYTES = 1 << 13
INLINE_COPY_BYTES = 1, 2, 4, 8, 16, 32, 64
"""Constant sizes for which LLVM replaces a call to `memcpy` with one or two moves."""


class CopyAxis(NamedTuple):
    """A row of a copy's table: ints in Python, and `Value`s in the kernel. Strides are in bytes."""

    length: Any
    source_stride: Any
    destination_stride: Any
    tile_length: Any = 1


def _coalesce_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns (length, stride) from the last axis to the first, merging axes that one stride traverses."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == prod(axes[-1]):
            inner_length, inner_stride = axes.pop()
            axes.append((length * inner_length, inner_stride))
        elif length > 1:
            axes.append((length, stride))
    return axes


@lru_cache(maxsize=256)
def plan_copy(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int, np.ndarray]:
    """Tiles a copy from a strided array to a C-contiguous one, as a cache-blocked transposition does.

    A run is a sequence of bytes that is contiguous in both arrays. A tile is a matrix of runs. It spans the
    fastest axis of the destination and that of the source, so it uses whole cache lines of both.

    Returns:
        The number of tiles, the number of runs in a tile, and an int64 table of shape (1 + axis_count, 4).
        Its first row is (run_bytes, axis_count, 0, 0), and each other row is a `CopyAxis`.
    """
    source_axes = _coalesce_axes(shape, strides)
    run_bytes = itemsize
    if source_axes and source_axes[0][1] == itemsize:
        run_bytes *= source_axes.pop(0)[0]
    while len(source_axes) < 2:
        source_axes.append((1, 0))
    axes, destination_stride = [], run_bytes
    for length, source_stride in source_axes:
        axes.append(CopyAxis(length, source_stride, destination_stride))
        destination_stride *= length
    column_axis = axes.pop(0)
    row_axis = min(axes, key=lambda axis: abs(axis.source_stride))
    axes.remove(row_axis)

    max_runs = max(COPY_TILE_BYTES // run_bytes, 1)
    is_transposition = abs(row_axis.source_stride) < abs(column_axis.source_stride)
    min_rows = isqrt(max_runs) if is_transposition else 1
    row_count = min(row_axis.length, max(max_runs // column_axis.length, min_rows))
    column_count = min(column_axis.length, max_runs // row_count)
    axes = [column_axis._replace(tile_length=column_count), row_axis._replace(tile_length=row_count), *axes]
    tile_count = prod(ceil_div(axis.length, axis.tile_length) for axis in axes)
    return tile_count, row_count * column_count, np.array([(run_bytes, len(axes), 0, 0), *axes], np.int64)


def emit_copy(
    source: ArrayPointer, destination: ArrayPointer, table: AtomicInt64Array, start: Value, stop: Value
) -> None:
    """Copies the tiles `start` to `stop` between two byte arrays. `table` is from `plan_copy`."""

    def load_axis(axis_index: Any) -> CopyAxis:
        return CopyAxis(*(table[4 * (axis_index + 1) + field] for field in range(4)))

    def seek_along_axis(axis_index: Any) -> Value:
        """Adds the tile's coordinate on one axis to both offsets, and returns its extent on that axis."""
        axis = load_axis(axis_index)
        tile_count = emit_ceil_div(axis.length, axis.tile_length)
        coordinate = quotient.value % tile_count * axis.tile_length
        quotient.value //= tile_count
        source_offset.value += coordinate * axis.source_stride
        destination_offset.value += coordinate * axis.destination_stride
        return emit_min(axis.tile_length, axis.length - coordinate)

    run_bytes, zero = table[0], make_constant(INT64, 0)
    for tile_index in emit_range(start, stop):
        quotient, source_offset, destination_offset = Variable(tile_index), Variable(zero), Variable(zero)
        column_count, row_count = seek_along_axis(0), seek_along_axis(1)
        for axis_index in emit_range(2, table[1]):
            seek_along_axis(axis_index)
        column_axis, row_axis = load_axis(0), load_axis(1)
        for moves in _emit_run_size_cases(run_bytes):
            for row in emit_range(0, row_count):
                source_row = source.slice_from(source_offset.value + row * row_axis.source_stride)
                row_offset = destination_offset.value + row * row_axis.destination_stride
                destination_row = destination.slice_from(row_offset)
                for column in emit_range(0, column_count):
                    for offset, byte_count in moves:
                        run = source_row.slice_from(column * column_axis.source_stride + offset)
                        destination_row.slice_from(column * run_bytes + offset).copy_from(run, byte_count)


def _emit_run_size_cases(run_bytes: Value) -> Iterator[list[tuple[Any, Any]]]:
    """Emits a branch for each range of `run_bytes`, and yields the (offset, size) moves that copy a run."""
    for size in INLINE_COPY_BYTES:
        with emit_if(run_bytes == size):
            yield [(0, size)]
        with emit_if((run_bytes > size) & (run_bytes < 2 * size)):
            yield [(0, size), (run_bytes - size, size)]  # These overlap.
    with emit_if(run_bytes >= 2 * INLINE_COPY_BYTES[-1]):
        yield [(0, run_bytes)]


@lru_cache(maxsize=256)
def plan_gather(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, class_axis: int
) -> np.ndarray:
    """Returns an int64 table of shape (1 + axis_count, 2) that describes strided scores.

    Its first row is (class_stride, axis_count). The others are the (length, stride) of the position axes,
    fastest first. Strides are in elements.
    """
    position_shape, element_strides = list(shape), [stride // itemsize for stride in strides]
    position_shape[class_axis] = 1
    axes = _coalesce_axes(position_shape, element_strides) or [(1, 0)]
    return np.array([(element_strides[class_axis], len(axes)), *axes], np.int64)


def emit_target_offsets(
    table: AtomicInt64Array, first_position: Value, last_position: Value, label: Value
) -> Value:
    """Returns the offsets of the target scores for a vector of positions, clamped to `last_position`.

    `table` is from `plan_gather`. Positions are unravelled in float64, as SIMD has no integer division.
    """

    def to_double(index: Value) -> Value:
        return index.cast("sitofp", DOUBLE)

    positions = to_double(first_position) + make_lane_indices(DOUBLE)
    remainder = Variable(emit_min(positions, to_double(last_position)))
    offset = Variable(emit_max(label, 0).to_double() * to_double(table[0]))
    for axis in emit_range(1, table[1]):
        length = to_double(table[2 * axis])
        # Adding 0.5 keeps the rounding error of the reciprocal from changing the quotient.
        quotient = floor((remainder.value + 0.5) * (1 / length))
        offset.value += (remainder.value - quotient * length) * to_double(table[2 * axis + 1])
        remainder.value = quotient
    slowest_stride = to_double(table[2 * table[1] + 1])
    return (offset.value + remainder.value * slowest_stride).cast("fptosi", INT64)


class ScatterOperands(NamedTuple):
    gradient: ArrayPointer
    """The output, (outer, D, inner). It must be filled with zeros."""
    derivatives: ArrayPointer
    """(outer, inner)."""
    encoded_labels: ArrayPointer
    """(outer, inner)."""
    class_count: Value
    inner: Value


def emit_scatter(operands: ScatterOperands, start: Value, stop: Value) -> None:
    """Stores each position's derivative at its target class, or at all its classes if it is NaN."""
    gradient, derivatives, encoded_labels, class_count, inner = operands
    item_offset, column = Variable(start // inner * class_count * inner), Variable(start % inner)
    for position in emit_range(start, stop):
        row = gradient.slice_from(item_offset.value + column.value)
        derivative = derivatives.load_scalar(position)
        row.store_scalar(convert_label_to_index(encoded_labels.load_scalar(position)) * inner, derivative)
        with emit_if(derivative != derivative):
            for class_index in emit_range(0, class_count):
                row.store_scalar(class_index * inner, make_constant(derivative.element_type, nan))
        column.value += 1
        with emit_if(column.value == inner):
            item_offset.value += class_count * inner
            column.value = make_constant(INT64, 0)
