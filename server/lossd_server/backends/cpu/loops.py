"""The loops that apply formulas to SIMD values. Each emits one task: the work units `start` to `stop`."""

from collections.abc import Callable, Iterator
from math import inf
from operator import add
from typing import Any, NamedTuple

from lossd_server.backends.cpu.codegen.control_flow import emit_if, emit_range, emit_vector_range
from lossd_server.backends.cpu.codegen.elementary import bind_simd_primitives
from lossd_server.backends.cpu.codegen.memory import ArrayPointer, AtomicInt64Array
from lossd_server.backends.cpu.codegen.simd import (
    DOUBLE,
    LANE_COUNT,
    Value,
    Variable,
    emit_max,
    emit_min,
    make_constant,
    mask_tail,
    reduce_lanes,
    where,
)
from lossd_server.backends.cpu.strided import emit_target_offsets
from lossd_server.backends.cpu.tiles.base import ContiguousPositions, LossOperands, PositionGroup, Tile
from lossd_server.losses import weighting
from lossd_server.losses.formula import Categorical, ClassElement, Pointwise, RowState

PREFETCH_DISTANCE = 1024
"""In elements of a flat array."""
SUMMATION_BLOCK_CLASSES = 1024
"""Classes are summed in blocks of this size, which limits the rounding error of a long float32 sum."""

multiply_no_nan = bind_simd_primitives(weighting.multiply_no_nan)
mask_ignored_weight = bind_simd_primitives(weighting.mask_ignored_weight)
compute_gradient_scale = bind_simd_primitives(weighting.compute_gradient_scale)


class EncodeOperands(NamedTuple):
    """Three arrays of shape (positions,), followed by the constants of a `LabelEncoding`."""

    labels: ArrayPointer
    encoded_labels: ArrayPointer
    """The output."""
    weights: ArrayPointer
    """Optional."""
    min_label: Value
    max_label: Value
    label_step: Value
    ignore_index: Value


def emit_encode_loop(
    encode_label: Callable[..., Any], operands: EncodeOperands, start: Value, stop: Value
) -> list[Value]:
    """Encodes labels, and returns the fields of `LabelStatistics`."""
    labels, encoded_labels, weights, *constants = operands
    valid_count = _make_accumulator(operands.min_label.element_type)
    invalid_count = _make_accumulator(operands.min_label.element_type)
    weight_sum = _make_accumulator(DOUBLE)
    for index, valid_lanes in _iterate_vectors(labels, start, stop):
        labels.prefetch_vector(index + PREFETCH_DISTANCE)
        label = labels.load_vector(index, may_overrun=valid_lanes is not None)
        encoded = bind_simd_primitives(encode_label)(label, *constants)
        encoded_labels.store_vector(index, encoded, valid_lanes)
        encoded = mask_tail(encoded, valid_lanes, weighting.IGNORED_LABEL)
        valid_count.value += mask_ignored_weight(encoded, 1.0)
        invalid_count.value += where(encoded == weighting.INVALID_LABEL, 1.0, 0.0)
        with emit_if(weights.is_present):
            weight = weights.load_vector(index, may_overrun=valid_lanes is not None)
            weight_sum.value += mask_ignored_weight(encoded, weight).to_double()
    valid_total = reduce_lanes(valid_count.value, add).to_double()
    invalid_total = reduce_lanes(invalid_count.value, add).to_double()
    weight_total = where(weights.is_present, reduce_lanes(weight_sum.value, add), valid_total)
    return [valid_total, invalid_total, weight_total]


def emit_pointwise_loop(formula: Pointwise, operands: LossOperands, start: Value, stop: Value) -> list[Value]:
    """Computes an elementwise loss and its gradient in one pass over the flattened scores."""
    total, cycle = _make_accumulator(DOUBLE), operands.class_weights
    if cycle is not None:
        period = cycle.size - LANE_COUNT
        phase = Variable(start * LANE_COUNT % period)
    for index, valid_lanes in _iterate_vectors(operands.scores, start, stop):
        positions = ContiguousPositions(operands, index, valid_lanes)
        operands.scores.prefetch_vector(index + PREFETCH_DISTANCE)
        label, score = positions.load_labels(), positions.load_values(operands.scores)
        arguments = score, label, operands.hyperparameter
        if cycle is None:
            loss, derivative = bind_simd_primitives(formula.function)(*arguments)
        else:
            assert formula.weighted_function
            class_weight, next_phase = cycle.load_vector(phase.value), phase.value + LANE_COUNT
            phase.value = where(next_phase < period, next_phase, next_phase - period)
            loss, derivative = bind_simd_primitives(formula.weighted_function)(*arguments, class_weight)
        weight = _accumulate_weighted_loss(positions, label, loss, total)
        with emit_if(operands.gradient.is_present):
            scale = _emit_gradient_scale(positions, loss, weight)
            positions.store_values(operands.gradient, multiply_no_nan(scale, derivative))
    return [reduce_lanes(total.value, add)]


def emit_target_only_loop(
    formula: Categorical, operands: LossOperands, table: AtomicInt64Array, start: Value, stop: Value
) -> list[Value]:
    """Gathers one score for each position from strided scores, which `table` describes.

    Here, `operands.gradient` has shape (positions,), and receives the derivative for the target class.
    """
    assert formula.compute_gradient
    total, one = _make_accumulator(DOUBLE), make_constant(operands.compute_type, 1)
    last_position = emit_min(stop * LANE_COUNT, operands.encoded_labels.size) - 1
    for index, valid_lanes in _iterate_vectors(operands.encoded_labels, start, stop):
        positions = ContiguousPositions(operands, index, valid_lanes)
        label = positions.load_labels()
        target_score = operands.scores.gather(emit_target_offsets(table, index, last_position, label))
        row = RowState(label, target_score, target_score, operands.hyperparameter)
        loss = bind_simd_primitives(formula.compute_loss)((), row)
        weight = _accumulate_weighted_loss(positions, label, loss, total)
        with emit_if(operands.gradient.is_present):
            element = ClassElement(target_score, label, one, one)
            derivative = bind_simd_primitives(formula.compute_gradient)((), (), element, row)
            scale = _emit_gradient_scale(positions, loss, weight)
            positions.store_values(operands.gradient, multiply_no_nan(scale, derivative))
    return [reduce_lanes(total.value, add)]


def emit_categorical_loop(
    formula: Categorical, tile_class: type[Tile], operands: LossOperands, start: Value, stop: Value
) -> list[Value]:
    """Makes up to three passes over each tile while it is in the cache: maximum, reduction and gradient.

    For `softmaxlog`, this is the three-pass safe softmax. The second pass saves each exponential for the
    third, whereas online softmax would compute it twice.
    """
    total = _make_accumulator(DOUBLE)
    for tile in tile_class.iterate_tiles(operands, start, stop):
        label = tile.load_labels()
        target_score = _transform_scores(formula, operands, tile.load_target_score(label))
        constants = operands.hyperparameter, operands.softcap, operands.temperature, operands.z_loss
        row = RowState(label, target_score, target_score, *constants)
        if formula.compute_max_operand:
            row = row._replace(row_max=_emit_row_max(formula, tile, row))
        reduced_terms = _emit_reduction(formula, tile, row)
        loss = bind_simd_primitives(formula.compute_loss)(reduced_terms, row)
        weight = _accumulate_weighted_loss(tile, label, loss, total)
        if formula.compute_entropy:
            entropy = bind_simd_primitives(formula.compute_entropy)(reduced_terms, row)
            tile.store_values(operands.entropy, entropy)
        if formula.compute_gradient:
            compute_gradient = bind_simd_primitives(formula.compute_gradient)
            with emit_if(operands.gradient.is_present):
                scale = _emit_gradient_scale(tile, loss, weight)
                for class_index, valid_lanes in tile.iterate_classes(0, operands.class_count):
                    terms = [
                        tile.load_saved_vector(index, class_index)
                        for index in range(formula.saved_term_count)
                    ]
                    element = _reload_element(formula, tile, class_index, valid_lanes, row)
                    derivative = compute_gradient(terms, reduced_terms, element, row)
                    tile.store_gradient(class_index, multiply_no_nan(scale, derivative), valid_lanes)
    return [reduce_lanes(total.value, add)]


def _make_accumulator(element_type: Any, initial_value: float = 0) -> Variable:
    return Variable(make_constant(element_type, initial_value).broadcast())


def _iterate_vectors(array: ArrayPointer, start: Value, stop: Value) -> Iterator[tuple[Value, Value | None]]:
    """Emits a loop over the vectors `start` to `stop` of a flat array. See `emit_vector_range`."""
    return emit_vector_range(start * LANE_COUNT, emit_min(stop * LANE_COUNT, array.size))


def _accumulate_weighted_loss(positions: PositionGroup, label: Value, loss: Value, total: Variable) -> Value:
    """Adds the weighted loss to `total`, stores it in `losses` if that is present, and returns the weight."""
    operands = positions.operands
    weight = mask_ignored_weight(label, positions.load_values_or_ones(operands.weights))
    weighted_loss = multiply_no_nan(weight, loss)
    total.value += positions.mask_duplicates(weighted_loss).to_double()
    with emit_if(operands.losses.is_present):
        positions.store_values(operands.losses, weighted_loss)
    return weight


def _emit_gradient_scale(positions: PositionGroup, loss: Value, weight: Value) -> Value:
    dzdy = positions.load_values_or_ones(positions.operands.dzdy)
    return compute_gradient_scale(loss, weight, dzdy * positions.operands.gradient_factor)


def _load_element(tile: Tile, class_index: Value, valid_lanes: Value | None, row: RowState) -> ClassElement:
    class_indices = tile.get_class_indices(class_index)
    if tile.operands.soft_labels is None:
        target = where(class_indices == row.label, 1.0, 0.0)
    else:
        target = tile.load_soft_labels(class_index, valid_lanes)
    score = tile.load_scores(class_index, valid_lanes)
    if tile.operands.class_weights is None:
        class_weight = make_constant(tile.operands.compute_type, 1)
    else:
        class_weight = tile.load_class_weights(class_index, valid_lanes)
    return ClassElement(score, class_indices, target, class_weight)


def _transform_scores(formula: Categorical, operands: LossOperands, scores: Value) -> Value:
    if formula.transform_score is None:
        return scores
    return bind_simd_primitives(formula.transform_score)(scores, operands.softcap, operands.temperature)


def _reload_element(
    formula: Categorical, tile: Tile, class_index: Value, valid_lanes: Value | None, row: RowState
) -> ClassElement:
    """`_load_element`, with the transformed score that `_emit_row_max` has saved."""
    element = _load_element(tile, class_index, valid_lanes, row)
    if formula.transform_score is None:
        return element
    return element._replace(score=tile.load_saved_vector(formula.saved_term_count, class_index))


def _emit_row_max(formula: Categorical, tile: Tile, row: RowState) -> Value:
    """Also transforms the scores, once, and saves them."""
    assert formula.compute_max_operand
    row_max = _make_accumulator(tile.operands.compute_type, -inf)
    for class_index, valid_lanes in tile.iterate_classes(0, tile.operands.class_count):
        element = _load_element(tile, class_index, valid_lanes, row)
        if formula.transform_score:
            element = element._replace(score=_transform_scores(formula, tile.operands, element.score))
            tile.save_vector(formula.saved_term_count, class_index, element.score)
        operand = bind_simd_primitives(formula.compute_max_operand)(element, row)
        row_max.value = emit_max(row_max.value, mask_tail(operand, valid_lanes, -inf))
    return tile.reduce_classes(row_max.value, emit_max)


def _emit_reduction(formula: Categorical, tile: Tile, row: RowState) -> tuple[Value, ...]:
    """Reduces each term over the classes by blocked summation, and saves those that the gradient reads."""
    assert formula.compute_terms
    combine, identity = (add, 0.0) if formula.reduce_op == "sum" else (emit_max, -inf)
    compute_type, class_count = tile.operands.compute_type, tile.operands.class_count
    totals = [_make_accumulator(compute_type, identity) for _ in range(formula.term_count)]
    for block_start in emit_range(0, class_count, SUMMATION_BLOCK_CLASSES):
        block_totals = [_make_accumulator(compute_type, identity) for _ in range(formula.term_count)]
        block_stop = emit_min(block_start + SUMMATION_BLOCK_CLASSES, class_count)
        for class_index, valid_lanes in tile.iterate_classes(block_start, block_stop):
            tile.prefetch_next_tile(class_index)
            element = _reload_element(formula, tile, class_index, valid_lanes, row)
            terms = bind_simd_primitives(formula.compute_terms)(element, row)
            if formula.compute_gradient:
                for index, term in enumerate(terms[: formula.saved_term_count]):
                    tile.save_vector(index, class_index, term)
            for block_total, term in zip(block_totals, terms, strict=True):
                block_total.value = combine(block_total.value, mask_tail(term, valid_lanes, identity))
        for total, block_total in zip(totals, block_totals, strict=True):
            total.value = combine(total.value, block_total.value)
    return tuple(tile.reduce_classes(total.value, combine) for total in totals)
