"""The GPU kernels that take one value for each position, and what they share with `row_kernels`.

They are Triton functions. `compiler.specialize_kernel` binds the upper-case names to `tl.constexpr` values
and to the functions of a formula.
"""

from typing import Any, NamedTuple

import triton.language as tl

from lossd_server.losses.formula import ClassElement, RowState, Values
from lossd_server.losses.weighting import (
    IGNORED_LABEL,
    INVALID_LABEL,
    compute_gradient_scale,
    mask_ignored_weight,
    multiply_no_nan,
)

FUNCTION: Any = None
WEIGHTED_FUNCTION: Any = None
COMPUTE_LOSS: Any = None
COMPUTE_GRADIENT: Any = None
COMPUTE_DTYPE: Any = None
BLOCK_POSITIONS: Any = None
VECTOR_WIDTH: Any = None


class LossOperands(NamedTuple):
    """The arguments of a loss kernel. An absent array is a null pointer."""

    scores: Any
    """(outer, D, inner)."""
    soft_labels: Any
    """(outer, D, inner)."""
    gradient: Any
    """(outer, D, inner). It may alias `scores`."""
    labels: Any
    """(positions,), encoded."""
    weights: Any
    """(positions,)."""
    dzdy: Any
    """(positions,)."""
    losses: Any
    """(positions,)."""
    class_weights: Any
    """(D,), or for an attribute loss a cycle of length `class_count`."""
    entropy: Any
    """(positions,)."""
    scratch: Any
    """Passes values from the first to the second of two launches."""
    totals: Any
    """(blocks,). Receives the total of each block of positions."""
    divisor: Any
    """(1,). Divides `factor`."""
    hyperparameter: Any
    factor: Any
    softcap: Any
    temperature: Any
    z_loss: Any
    position_count: Any
    class_count: Any
    inner: Any
    row_stride: Any
    """The number of elements between two outer indices of `scores` and `gradient`."""
    tiles_per_segment: Any


class EncodeOperands(NamedTuple):
    """The arguments of `encode_labels`. The constants are those of `LabelEncoding`."""

    labels: Any
    encoded_labels: Any
    weights: Any
    statistics: Any
    """(3, blocks). Receives each block's `LabelStatistics`."""
    first: Any
    last: Any
    spacing: Any
    ignore: Any
    position_count: Any


class SumOperands(NamedTuple):
    """The arguments of `sum_rows`."""

    summands: Any
    """(rows, length)."""
    sums: Any
    """(rows, parts)."""
    length: Any
    part_count: Any


class ScaleOperands(NamedTuple):
    """The arguments of `scale_gradient`."""

    gradient: Any
    """(scale_count * elements_per_scale,)."""
    scales: Any
    """(scale_count,)."""
    elements_per_scale: Any
    programs_per_scale: Any


def align_down(value: Values) -> Values:
    """Triton vectorises an access only if offsets and mask bounds are provably multiples of the width."""
    return value // VECTOR_WIDTH * VECTOR_WIDTH


def is_non_null(pointer: Values) -> Values:
    return pointer.to(tl.int64) != 0


def load_or_one(pointer: Values, index: Values, mask: Values) -> Values:
    """Loads from an optional array of multipliers."""
    return tl.load(pointer + index, mask & is_non_null(pointer), 1).to(COMPUTE_DTYPE)


def load_labels(operands: LossOperands, position: Values, mask: Values) -> Values:
    return tl.where(mask, tl.load(operands.labels + position, mask).to(COMPUTE_DTYPE), IGNORED_LABEL)


def load_weights(operands: LossOperands, position: Values, mask: Values, label: Values) -> Values:
    return mask_ignored_weight(label, load_or_one(operands.weights, position, mask))


def create_row(operands: LossOperands, label: Values, target_score: Values, row_max: Values) -> RowState:
    return RowState(
        label,
        target_score,
        row_max,
        operands.hyperparameter.to(COMPUTE_DTYPE),
        operands.softcap.to(COMPUTE_DTYPE),
        operands.temperature.to(COMPUTE_DTYPE),
        operands.z_loss.to(COMPUTE_DTYPE),
    )


def store_losses(
    operands: LossOperands, block: Values, position: Values, mask: Values, label: Values, loss: Values
) -> None:
    """Stores the weighted losses of a block of positions, and their sum."""
    weighted_loss = multiply_no_nan(load_weights(operands, position, mask, label), loss)
    tl.store(operands.losses + position, weighted_loss, mask & is_non_null(operands.losses))
    tl.store(operands.totals + block, tl.sum(weighted_loss.to(tl.float64)))


def load_gradient_scale(
    operands: LossOperands, position: Values, mask: Values, label: Values, loss: Values
) -> Values:
    """The multiplier of each position's derivatives."""
    divisor = tl.load(operands.divisor, is_non_null(operands.divisor), 1)
    factor = tl.where(divisor == 0, 0.0, operands.factor / divisor).to(COMPUTE_DTYPE)
    dzdy = load_or_one(operands.dzdy, position, mask) * factor
    return compute_gradient_scale(loss, load_weights(operands, position, mask, label), dzdy)


def locate_flat_block() -> tuple[Values, Values]:
    """This program's block index and its positions."""
    block = tl.program_id(0).to(tl.int64)
    return block, block * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS)


def encode_labels(operands: EncodeOperands) -> None:
    """Applies FUNCTION to each label, and sums each block's statistics."""
    block, position = locate_flat_block()
    # Triton vectorises only loads whose mask is constant, so full blocks get their own branch.
    if (block + 1) * BLOCK_POSITIONS <= operands.position_count:
        encode_block(operands, block, position, tl.full([BLOCK_POSITIONS], 1, tl.int1))
    else:
        encode_block(operands, block, position, position < operands.position_count)


def encode_block(operands: EncodeOperands, block: Values, position: Values, mask: Values) -> None:
    label = tl.load(operands.labels + position, mask).to(COMPUTE_DTYPE)
    first, last = operands.first.to(COMPUTE_DTYPE), operands.last.to(COMPUTE_DTYPE)
    spacing, ignore = operands.spacing.to(COMPUTE_DTYPE), operands.ignore.to(COMPUTE_DTYPE)
    encoded = tl.where(mask, FUNCTION(label, first, last, spacing, ignore), IGNORED_LABEL)
    tl.store(operands.encoded_labels + position, encoded, mask)
    weight = mask_ignored_weight(encoded, load_or_one(operands.weights, position, mask))
    block_count = tl.num_programs(0).to(tl.int64)
    tl.store(operands.statistics + block, tl.sum((encoded >= 0).to(tl.int32)))
    tl.store(operands.statistics + block_count + block, tl.sum((encoded == INVALID_LABEL).to(tl.int32)))
    tl.store(operands.statistics + 2 * block_count + block, tl.sum(weight.to(tl.float64)))


def evaluate_pointwise(operands: LossOperands) -> None:
    """Applies the attribute loss FUNCTION to each score."""
    block, position = locate_flat_block()
    if (block + 1) * BLOCK_POSITIONS <= operands.position_count:
        evaluate_pointwise_block(operands, block, position, tl.full([BLOCK_POSITIONS], 1, tl.int1))
    else:
        evaluate_pointwise_block(operands, block, position, position < operands.position_count)


def evaluate_pointwise_block(operands: LossOperands, block: Values, position: Values, mask: Values) -> None:
    label = load_labels(operands, position, mask)
    score = tl.load(operands.scores + position, mask).to(COMPUTE_DTYPE)
    hyperparameter = operands.hyperparameter.to(COMPUTE_DTYPE)
    if WEIGHTED_FUNCTION is None:
        loss, derivative = FUNCTION(score, label, hyperparameter)
    else:
        loss, derivative = WEIGHTED_FUNCTION(score, label, hyperparameter, load_weight_cycle(operands, block))
    if is_non_null(operands.gradient):
        scale = load_gradient_scale(operands, position, mask, label, loss)
        tl.store(operands.gradient + position, multiply_no_nan(scale, derivative), mask)
    store_losses(operands, block, position, mask, label, loss)


def load_weight_cycle(operands: LossOperands, block: Values) -> Values:
    """The class weight of each position of a block. Only a scalar takes the slow 64-bit remainder."""
    period = operands.class_count
    offset = tl.arange(0, BLOCK_POSITIONS) % tl.minimum(period, BLOCK_POSITIONS).to(tl.int32)
    index = block * BLOCK_POSITIONS % period + offset
    return tl.load(operands.class_weights + tl.where(index < period, index, index - period))


def locate_targets(operands: LossOperands, position: Values, label: Values) -> Values:
    """The offset of each position's target class in the scores."""
    start = position // operands.inner * operands.row_stride + position % operands.inner
    return start + label.to(tl.int64) * operands.inner


def gather_targets(operands: LossOperands) -> None:
    """Evaluates a loss that reads only the target score. Leaves its gradient in `scratch`, (positions,)."""
    block, position = locate_flat_block()
    mask = position < operands.position_count
    label = load_labels(operands, position, mask)
    score = tl.load(operands.scores + locate_targets(operands, position, label), label >= 0, 0).to(
        COMPUTE_DTYPE
    )
    row = create_row(operands, label, score, score)
    loss = COMPUTE_LOSS((), row)
    if is_non_null(operands.scratch):
        derivative = COMPUTE_GRADIENT((), (), ClassElement(score, label, 1.0, 1.0), row)
        scale = load_gradient_scale(operands, position, mask, label, loss)
        tl.store(operands.scratch + position, multiply_no_nan(scale, derivative), mask)
    store_losses(operands, block, position, mask, label, loss)


def scatter_targets(operands: LossOperands) -> None:
    """Writes what `gather_targets` left in `scratch` to a gradient of zeros."""
    _, position = locate_flat_block()
    label = load_labels(operands, position, position < operands.position_count)
    derivative = tl.load(operands.scratch + position, label >= 0)
    tl.store(operands.gradient + locate_targets(operands, position, label), derivative, label >= 0)


def sum_rows(operands: SumOperands) -> None:
    """Each program sums every `part_count`-th block of one row, in a fixed order."""
    program = tl.program_id(0).to(tl.int64)
    row, part = program // operands.part_count, program % operands.part_count
    sums = tl.zeros([BLOCK_POSITIONS], tl.float64)
    for start in range(part * BLOCK_POSITIONS, operands.length, operands.part_count * BLOCK_POSITIONS):
        index = start + tl.arange(0, BLOCK_POSITIONS)
        sums += tl.load(operands.summands + row * operands.length + index, index < operands.length, 0)
    tl.store(operands.sums + program, tl.sum(sums))


def scale_gradient(operands: ScaleOperands) -> None:
    """Multiplies a gradient in place, where 0 stays 0. A scale of 1 costs no memory traffic."""
    program = tl.program_id(0).to(tl.int64)
    group, part = program // operands.programs_per_scale, program % operands.programs_per_scale
    scale = tl.load(operands.scales + group).to(COMPUTE_DTYPE)
    if scale != 1:
        length, step = align_down(operands.elements_per_scale), operands.programs_per_scale * BLOCK_POSITIONS
        for start in range(part * BLOCK_POSITIONS, length, step):
            index = start + tl.arange(0, BLOCK_POSITIONS)
            pointer = operands.gradient + group * length + index
            value = tl.load(pointer, index < length).to(COMPUTE_DTYPE)
            tl.store(pointer, multiply_no_nan(value, scale), index < length)
