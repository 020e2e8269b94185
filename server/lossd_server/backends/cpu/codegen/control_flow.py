"""Loops and branches in a kernel. Python runs a loop's body once, to emit it; the kernel repeats it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from numba.core import cgutils

from lossd_server.backends.cpu.codegen.simd import INT64, LANE_COUNT, Value, get_builder, unify_operands


def emit_range(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """Emits `for index in range(start, stop, step)`, and yields the index."""
    with cgutils.for_range_slice(get_builder(), *unify_operands(start, stop, step), INT64) as (index, _):
        yield Value(index)


def emit_vector_range(start: Any, stop: Value) -> Iterator[tuple[Value, Value | None]]:
    """Emits a loop over full vectors, and then a tail if the length is not a multiple of `LANE_COUNT`.

    Yields:
        The vector's first index, and its valid lanes: None in the loop, and their number in the tail.
    """
    tail_length = (stop - start) & (LANE_COUNT - 1)
    for index in emit_range(start, stop - tail_length, LANE_COUNT):
        yield index, None
    with emit_if(tail_length > 0):
        yield stop - tail_length, tail_length


def emit_while(*conditions: Callable[[], Value]) -> Iterator[None]:
    """Emits `while conditions[0]() and conditions[1]() ...`, with short-circuit evaluation."""
    builder = get_builder()
    header_block, exit_block = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(header_block)
    builder.position_at_end(header_block)
    for emit_condition in conditions:
        true_block = builder.append_basic_block()
        builder.cbranch(emit_condition().llvm, true_block, exit_block)
        builder.position_at_end(true_block)
    yield
    builder.branch(header_block)
    builder.position_at_end(exit_block)


def emit_if(condition: Value) -> AbstractContextManager[Any]:
    """Emits `if condition` around the body of a `with` statement."""
    return get_builder().if_then(condition.llvm)


def emit_if_else(condition: Value) -> Iterator[bool]:
    """Emits the body twice, specialised for True and for False. The True branch is marked unlikely."""
    with get_builder().if_else(condition.llvm, likely=False) as branches:
        for is_true, branch in zip((True, False), branches, strict=True):
            with branch:
                yield is_true
