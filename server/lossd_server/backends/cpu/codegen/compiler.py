"""Compiles a task emitter into a Numba function that releases the GIL and is cached on disk."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from lossd_server import losses
from lossd_server.backends import cpu, partitioning
from lossd_server.backends.cpu.codegen.control_flow import emit_if
from lossd_server.backends.cpu.codegen.disk_cache import enable_disk_cache
from lossd_server.backends.cpu.codegen.memory import ArrayPointer, AtomicInt64Array, get_element_type
from lossd_server.backends.cpu.codegen.scheduler import LaunchArguments, emit_job, emit_worker_loop
from lossd_server.backends.cpu.codegen.simd import INT64, Value, current_builder, get_builder, make_constant
from lossd_server.backends.cpu.codegen.unboxing import RAW_ARRAY, get_address_and_size
from lossd_server.losses.formula import rebind_globals

type TaskEmitter = Callable[[list[Any], ArrayPointer, Value, Value], list[Value]]
"""`(operands, scratch, start, stop)`: emits the work units `start` to `stop`, and returns their totals."""
type Kernel = Callable[[tuple[Any, ...]], tuple[float, ...]]

_LAUNCH_TYPES = AtomicInt64Array, AtomicInt64Array, int, int, int
"""The types of the fields of `LaunchArguments` that precede the operands."""

_kernel_body: Any = None
"""A placeholder, which `_compile_function` rebinds to an intrinsic."""


def _call_kernel_body(arguments: Any) -> Any:
    return _kernel_body(arguments)


def compile_kernel(
    name: str,
    emit_task: TaskEmitter,
    operand_types: tuple[Any, ...],
    compute_dtype: np.dtype,
    total_count: int,
) -> Kernel:
    """Compiles a parallel loop over work units, or loads it from the disk cache.

    Args:
        name: Identifies `emit_task` in the cache, together with `operand_types` and `compute_dtype`.
        emit_task: Emits the body of the loop.
        operand_types: For each operand: `float`, `int`, `AtomicInt64Array`, an array's dtype, or None if
            it is unused.
        compute_dtype: The dtype to which float operands and array elements are converted.
        total_count: The number of float64 totals that `emit_task` returns.

    Returns:
        A function of one flat tuple, laid out as `LaunchArguments`, that returns the totals of all tasks.
        It checks neither dtypes nor bounds, and raises `MemoryError` if it cannot allocate scratch memory.
    """
    argument_types = *_LAUNCH_TYPES, *operand_types

    def unpack_arguments(arguments: Any) -> LaunchArguments:
        values = [
            _wrap_argument(get_builder().extract_value(arguments, index), argument_type, compute_dtype)
            for index, argument_type in enumerate(argument_types)
        ]
        return LaunchArguments._make([*values[: len(_LAUNCH_TYPES)], values[len(_LAUNCH_TYPES) :]])

    def emit_with_scratch(operands: list[Any], address: Value, start: Value, stop: Value) -> list[Value]:
        scratch = ArrayPointer(address, make_constant(INT64, 0), compute_dtype, compute_dtype)
        return emit_task(operands, scratch, start, stop)

    def emit_body(context: Any, arguments: Any) -> list[Value]:
        totals, is_out_of_memory = emit_job(emit_with_scratch, total_count, arguments, unpack_arguments)
        with emit_if(is_out_of_memory):
            message = "cannot allocate the kernel's scratch memory"
            context.call_conv.return_user_exc(get_builder(), MemoryError, (message,))
        return totals

    return _compile_function(f"{name}{operand_types}{compute_dtype}", emit_body, argument_types, total_count)


def compile_worker_loop() -> Kernel:
    """Compiles the polling loop of a worker thread. Its argument is `(job_slots,)`."""

    def emit_body(context: Any, arguments: Any) -> list[Value]:
        address, _ = get_address_and_size(get_builder().extract_value(arguments, 0))
        emit_worker_loop(AtomicInt64Array(address))
        return []

    return _compile_function("worker_loop", emit_body, (AtomicInt64Array,), 0)


def _wrap_argument(llvm_value: Any, argument_type: Any, compute_dtype: np.dtype) -> Any:
    """Returns an unboxed argument as a `Value`, an `AtomicInt64Array`, an `ArrayPointer` or None."""
    if argument_type is None:
        return None
    if argument_type is int:
        return Value(llvm_value)
    if argument_type is float:
        return Value(llvm_value).cast("fptrunc", get_element_type(compute_dtype))
    address, size = get_address_and_size(llvm_value)
    if argument_type is AtomicInt64Array:
        return AtomicInt64Array(address)
    return ArrayPointer(address, size, argument_type, compute_dtype)


def _compile_function(
    name: str, emit_body: Callable[[Any, Any], list[Value]], argument_types: tuple[Any, ...], total_count: int
) -> Kernel:
    """Returns the native entry point, which skips the type inference of Numba's dispatcher on each call."""
    return_type = types.Tuple([types.float64] * total_count)

    @intrinsic
    def kernel_body(typing_context: Any, tuple_type: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            current_builder.set(builder)
            totals = emit_body(context, arguments[0])
            return context.make_tuple(builder, return_type, [total.llvm for total in totals])

        return return_type(tuple_type), generate_code

    function = rebind_globals(_call_kernel_body, {"_kernel_body": kernel_body})
    # Numba's cache identifies a function by its name, and does not detect edits to other files.
    function.__qualname__ = "kernel_" + hashlib.sha256(f"{name}{_read_sources()}".encode()).hexdigest()[:24]
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    enable_disk_cache(dispatcher)
    scalar_types = {int: types.int64, float: types.float64}
    numba_types = [scalar_types.get(argument_type, RAW_ARRAY) for argument_type in argument_types]
    return dispatcher.compile((types.Tuple(numba_types),))


@cache
def _read_sources() -> str:
    """Returns the text of all modules that generated code depends on."""
    paths = [Path(partitioning.__file__)]
    for package in (losses, cpu):
        paths += sorted(Path(package.__path__[0]).rglob("*.py"))
    return "".join(path.read_text("utf-8") for path in paths)
