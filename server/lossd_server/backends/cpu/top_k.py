"""Top-k selection from contiguous rows, `LANE_COUNT` ranks at a time, in two passes over a cached row.

The first pass takes each lane's maximum. The k-th highest of these is a lower bound on the k-th highest
score, and few scores reach it. The second pass inserts those into a sorted vector.
"""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from lossd_server.backends import base
from lossd_server.backends.cpu.codegen.compiler import Kernel, compile_kernel
from lossd_server.backends.cpu.codegen.control_flow import (
    emit_if_else,
    emit_range,
    emit_vector_range,
    emit_while,
)
from lossd_server.backends.cpu.codegen.elementary import bind_simd_primitives
from lossd_server.backends.cpu.codegen.memory import ArrayPointer, get_element_type
from lossd_server.backends.cpu.codegen.simd import (
    INT32,
    LANE_COUNT,
    Value,
    Variable,
    emit_max,
    emit_min,
    get_builder,
    make_constant,
    make_lane_indices,
    mask_tail,
    shuffle_lanes,
    where,
)
from lossd_server.backends.cpu.loops import PREFETCH_DISTANCE
from lossd_server.losses.classification import is_ranked_after_label
from lossd_server.losses.formula import ClassElement, RowState
from lossd_server.losses.ranking import replace_nan_score


def compile_top_k_kernel(score_dtype: np.dtype) -> Kernel:
    """Operands: scores (N, D), the output int32 indices (N, k), D and k. Unit: a row."""
    compute_dtype = base.get_compute_dtype(score_dtype)

    def emit_task(operands: list[Any], scratch: ArrayPointer, start: Value, stop: Value) -> list[Value]:
        scores, indices, class_count, count = operands
        for position in emit_range(start, stop):
            row_scores, row_indices = (
                scores.slice_from(position * class_count),
                indices.slice_from(position * count),
            )
            _emit_row(row_scores, row_indices, class_count, count, get_element_type(compute_dtype))
        return []

    return compile_kernel("top_k", emit_task, (score_dtype, base.INT32, int, int), compute_dtype, 0)


class _SortedVector:
    """The highest scores so far, in descending order, and their classes. NaN marks an empty lane."""

    def __init__(self, float_type: Any) -> None:
        self.scores = Variable(make_constant(float_type, nan).broadcast())
        self.classes = Variable(make_constant(float_type, 0).broadcast())
        self._infinity = make_constant(float_type, inf).broadcast()

    def insert(self, score: Value, class_index: Value) -> None:
        """Inserts after any equal score, without a branch."""

        def shift_lanes(vector: Value) -> Value:
            return shuffle_lanes(vector, self._infinity, [LANE_COUNT, *range(LANE_COUNT - 1)])

        stays, predecessor_stays = self.scores.value >= score, shift_lanes(self.scores.value) >= score
        for variable, value in (self.scores, score), (self.classes, class_index):
            moved = where(predecessor_stays, value, shift_lanes(variable.value))
            variable.value = where(stays, variable.value, moved)


def _emit_row(
    scores: ArrayPointer, indices: ArrayPointer, class_count: Value, count: Value, float_type: Any
) -> None:
    last_class, last_score = Variable(make_constant(float_type, -1)), Variable(make_constant(float_type, inf))
    for first_rank in emit_range(0, count, LANE_COUNT):
        rank_count = emit_min(count - first_rank, LANE_COUNT)
        for has_ranked_classes in emit_if_else(first_rank > 0):
            last_ranked = RowState(last_class.value, last_score.value, last_score.value, None)
            best = _emit_round(
                scores, class_count, rank_count, last_ranked if has_ranked_classes else None, float_type
            )
            indices.store_vector(first_rank, best.classes.value, rank_count)
            last_class.value = best.classes.value[LANE_COUNT - 1]
            last_score.value = best.scores.value[LANE_COUNT - 1]


def _emit_round(
    scores: ArrayPointer, class_count: Value, rank_count: Value, last_ranked: RowState | None, float_type: Any
) -> _SortedVector:
    """Selects the `rank_count` best of the classes that rank after `last_ranked`."""

    def iterate_candidates() -> Iterator[tuple[Value, Value, Value]]:
        """Yields each vector's offset, its classes, and its scores, with NaN for those already ranked."""
        for offset, valid_lanes in emit_vector_range(0, class_count):
            classes = offset.cast("sitofp", float_type) + make_lane_indices(float_type)
            element = ClassElement(
                scores.load_vector(offset, may_overrun=valid_lanes is not None), classes, None, None
            )
            vector = bind_simd_primitives(replace_nan_score)(element, last_ranked)
            if last_ranked is not None:
                vector = where(bind_simd_primitives(is_ranked_after_label)(element, last_ranked), vector, nan)
            yield offset, classes, mask_tail(vector, valid_lanes, nan)

    maxima, sorted_maxima = Variable(make_constant(float_type, -inf).broadcast()), _SortedVector(float_type)
    for offset, _, vector in iterate_candidates():
        scores.prefetch_vector(offset + PREFETCH_DISTANCE)
        maxima.value = emit_max(maxima.value, vector)
    for lane in range(LANE_COUNT):
        sorted_maxima.insert(maxima.value[lane], make_constant(float_type, 0))
    threshold, best = _get_lane(sorted_maxima.scores.value, rank_count - 1), _SortedVector(float_type)
    for _, classes, vector in iterate_candidates():
        for set_lane in _iterate_set_lanes(vector >= threshold):
            best.insert(_get_lane(vector, set_lane), _get_lane(classes, set_lane))
    return best


def _get_lane(vector: Value, lane: Value) -> Value:
    return Value(get_builder().extract_element(vector.llvm, lane.llvm))


def _iterate_set_lanes(mask: Value) -> Iterator[Value]:
    """Emits a loop over the true lanes of a boolean vector, in ascending order."""
    builder = get_builder()
    bits = Variable(Value(builder.bitcast(mask.llvm, ir.IntType(LANE_COUNT))).cast("zext", INT32))
    for _ in emit_while(lambda: bits.value != 0):
        yield Value(builder.cttz(bits.value.llvm, cgutils.true_bit))
        bits.value &= bits.value - 1
