"""The CPU kernels. Each function compiles one variant, for a formula and dtypes but for any shape.

Each docstring gives the kernel's operands, its work unit and its totals. `compile_kernel` describes the call.
"""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np

from lossd_server.backends.base import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    get_compute_dtype,
    get_exact_float_dtype,
    get_gradient_dtype,
)
from lossd_server.backends.cpu import loops, strided
from lossd_server.backends.cpu.codegen.compiler import Kernel, compile_kernel
from lossd_server.backends.cpu.codegen.control_flow import emit_if, emit_range
from lossd_server.backends.cpu.codegen.memory import ArrayPointer, AtomicInt64Array
from lossd_server.backends.cpu.codegen.simd import DOUBLE, Value, emit_min, make_constant
from lossd_server.backends.cpu.tiles.base import LossOperands, Tile, convert_label_to_index
from lossd_server.losses.formula import Categorical, Formula, SoftmaxConstants

ZERO_FILL_UNIT_BYTES = 4096


def compile_encode_kernel(
    encode_label: Callable[..., Any], label_dtype: np.dtype, encoded_dtype: np.dtype, weight_dtype: np.dtype
) -> Kernel:
    """Operands: `EncodeOperands`. Unit: a vector of labels. Totals: `LabelStatistics`."""

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        return loops.emit_encode_loop(encode_label, loops.EncodeOperands(*operands), start, stop)

    operand_types = label_dtype, encoded_dtype, weight_dtype, float, float, float, float
    compute_dtype = FLOAT64 if weight_dtype == FLOAT64 else get_exact_float_dtype(label_dtype)
    return compile_kernel(encode_label.__name__, emit_task, operand_types, compute_dtype, 3)


def compile_loss_kernel(
    formula: Formula, tile_class: type[Tile] | None, score_dtype: np.dtype, *variant: Any
) -> Kernel:
    """Operands: `LossOperands`. Unit: as `tile_class` plans, or a vector of scores. Total: the loss.

    `variant` holds the remaining arguments of `_get_operand_types`.
    """

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        loss_operands = LossOperands._make([*operands, scratch])
        if isinstance(formula, Categorical):
            assert tile_class
            return loops.emit_categorical_loop(formula, tile_class, loss_operands, start, stop)
        return loops.emit_pointwise_loop(formula, loss_operands, start, stop)

    name = f"{formula.name} {tile_class}"
    operand_types = *_get_operand_types(score_dtype, *variant), int, int, int
    return compile_kernel(name, emit_task, operand_types, get_compute_dtype(score_dtype), 1)


def compile_target_only_kernel(formula: Categorical, score_dtype: np.dtype, weight_dtype: np.dtype) -> Kernel:
    """Operands: `LossOperands`, then `plan_gather`'s table. Unit: a vector of positions. Total: the loss."""

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        *loss_operands, table = operands
        return loops.emit_target_only_loop(formula, LossOperands(*loss_operands), table, start, stop)

    operand_types = *_get_operand_types(score_dtype, weight_dtype, INT32, None, False), AtomicInt64Array
    return compile_kernel(formula.name, emit_task, operand_types, get_compute_dtype(score_dtype), 1)


def compile_scatter_kernel(gradient_dtype: np.dtype) -> Kernel:
    """Operands: `ScatterOperands`. Unit: a position."""

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        strided.emit_scatter(strided.ScatterOperands(*operands), start, stop)
        return []

    operand_types = gradient_dtype, gradient_dtype, INT32, int, int
    return compile_kernel("scatter", emit_task, operand_types, get_compute_dtype(gradient_dtype), 0)


def compile_count_kernel(prediction_dtype: np.dtype, weight_dtype: np.dtype) -> Kernel:
    """Operands: the arrays of `Backend.count_pairs`, then D. There is one unit, since threads would race."""

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        labels, predictions, weights, counts, class_count = operands
        for position in emit_range(0, labels.size):
            label = labels.load_scalar(position)
            with emit_if(label >= 0):
                cell = convert_label_to_index(label) * class_count + convert_label_to_index(
                    predictions.load_scalar(position)
                )
                weight = weights.load_optional(
                    methodcaller("load_scalar", position), make_constant(DOUBLE, 1)
                )
                counts.store_scalar(cell, counts.load_scalar(cell) + weight)
        return []

    return compile_kernel(
        "count", emit_task, (INT32, prediction_dtype, weight_dtype, FLOAT64, int), FLOAT64, 0
    )


def compile_zero_fill_kernel() -> Kernel:
    """Operands: a contiguous array and its size in bytes. Unit: `ZERO_FILL_UNIT_BYTES` bytes."""

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        array, byte_count = operands
        offset = start * ZERO_FILL_UNIT_BYTES
        array.slice_from(offset).fill_zeros(emit_min(stop * ZERO_FILL_UNIT_BYTES, byte_count) - offset)
        return []

    return compile_kernel("zero_fill", emit_task, (INT8, int), FLOAT32, 0)


def compile_copy_kernel() -> Kernel:
    """Operands: a strided source, a C-contiguous destination and `plan_copy`'s table. Unit: a tile."""

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        source, destination, table = operands
        strided.emit_copy(source, destination, table, start, stop)
        return []

    return compile_kernel("copy", emit_task, (INT8, INT8, AtomicInt64Array), FLOAT32, 0)


def _get_operand_types(
    score_dtype: np.dtype,
    weight_dtype: np.dtype,
    encoded_dtype: np.dtype,
    soft_label_dtype: np.dtype | None,
    has_class_weights: bool,
) -> tuple[Any, ...]:
    """Returns the types of the required fields of `LossOperands`, in order."""
    compute_dtype = get_compute_dtype(score_dtype)
    return (
        score_dtype,
        soft_label_dtype,
        get_gradient_dtype(score_dtype),
        encoded_dtype,
        weight_dtype,
        compute_dtype,
        compute_dtype,
        compute_dtype if has_class_weights else None,
        compute_dtype,
        float,
        float,
        *[float] * len(SoftmaxConstants._fields),
    )
