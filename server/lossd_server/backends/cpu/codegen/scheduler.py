"""Fork-join scheduling of a kernel's tasks, in LLVM IR, because dispatching in Python outlasts most calls.

The calling thread publishes a job in `job_slots` and executes its tasks. Active workers poll `job_slots`
and claim tasks with an atomic counter. Tasks depend on the shape alone, and their totals are added in task
order, so the result does not depend on which threads took part.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from lossd_server.backends.cpu.codegen.control_flow import emit_if, emit_range, emit_while
from lossd_server.backends.cpu.codegen.memory import CACHE_LINE_BYTES, AtomicInt64Array
from lossd_server.backends.cpu.codegen.simd import (
    BYTE_POINTER,
    DOUBLE,
    INT32,
    INT64,
    Value,
    Variable,
    current_builder,
    emit_call,
    emit_ceil_div,
    emit_max,
    emit_min,
    get_builder,
    make_constant,
    where,
)

MIN_TASK_ELEMENTS, MAX_TASK_ELEMENTS = 1 << 12, 1 << 15
"""Bounds on a task's cost. The maximum is exceeded if one work unit or `MAX_TASK_COUNT` requires it."""
TARGET_TASK_COUNT, MAX_TASK_COUNT = 12, 1024
SLOT_COUNT = 32
"""The maximum number of published jobs. A caller that finds no free slot executes all its tasks itself."""
JOB_SLOTS_LENGTH = 2 * SLOT_COUNT
"""`job_slots[i]` is a job's address, and `job_slots[SLOT_COUNT + i]` counts the workers that access it."""
SLOT_FREE, SLOT_CLOSED = 0, 1
"""Values of a slot other than an address. A closed slot admits no more workers, but is not yet reusable."""
MAX_IDLE_POLLS = 128
"""A worker returns to Python after this many consecutive polls that find no job."""

# A job is an int64 array on its caller's stack. These are the indices of its fields.
JOB_FIELDS = range(6)
FUNCTION, ARGUMENTS, TOTALS, CLAIMED_COUNT, WORKER_CLAIMED_COUNT, IS_OUT_OF_MEMORY = JOB_FIELDS
_JOB_FUNCTION_TYPE = ir.FunctionType(ir.VoidType(), [INT64, ir.IntType(1)])
"""`void execute_tasks(job_address, is_worker)`."""


class LaunchArguments(NamedTuple):
    """The arguments of a kernel. Python passes them as one tuple, with the operands flattened."""

    job_slots: AtomicInt64Array
    cancel_flag: AtomicInt64Array
    """No task starts once its first element is nonzero."""
    unit_count: Value
    """The number of work units. A task is a range of them."""
    unit_cost: Value
    """The cost of a work unit, as the number of float32 scores that take as long."""
    scratch_bytes: Value
    """For each thread."""
    operands: list[Any]


type RawTaskEmitter = Callable[[list[Any], Value, Value, Value], list[Value]]
"""`(operands, scratch_address, start, stop)`: emits a range of work units, and returns their totals."""
type ArgumentUnpacker = Callable[[Any], LaunchArguments]


def emit_job(
    emit_task: RawTaskEmitter, total_count: int, arguments: Any, unpack_arguments: ArgumentUnpacker
) -> tuple[list[Value], Value]:
    """Emits the caller's side: it publishes a job, executes tasks, and waits for the workers.

    Returns:
        The `total_count` sums over all tasks, and whether an allocation failed.
    """
    builder = get_builder()
    function = _emit_job_function(emit_task, total_count, arguments.type, unpack_arguments)
    launch = unpack_arguments(arguments)
    job_slots = launch.job_slots
    _, task_count = _emit_task_partition(launch)
    task_totals = cgutils.alloca_once(builder, DOUBLE, size=max(total_count, 1) * MAX_TASK_COUNT)
    job = AtomicInt64Array(_get_address(cgutils.alloca_once(builder, INT64, size=len(JOB_FIELDS))))
    addresses = map(_get_address, (function, cgutils.alloca_once_value(builder, arguments), task_totals))
    for field, value in zip(JOB_FIELDS, (*addresses, 0, 0, 0), strict=True):
        job.store_non_atomic(field, value)

    # A job with a single task is not published.
    slot = Variable(where(task_count > 1, 0, SLOT_COUNT))
    for _ in emit_while(
        lambda: slot.value < SLOT_COUNT,
        lambda: job_slots.compare_exchange(slot.value, SLOT_FREE, job.address) != SLOT_FREE,
    ):
        slot.value += 1
    builder.call(function, [job.address.llvm, cgutils.false_bit])
    with emit_if(slot.value < SLOT_COUNT):
        job_slots[slot.value] = SLOT_CLOSED
        for _ in emit_while(lambda: job_slots[SLOT_COUNT + slot.value] > 0):
            _emit_yield()
        job_slots[slot.value] = SLOT_FREE

    totals = [Variable(make_constant(DOUBLE, 0)) for _ in range(total_count)]
    for task_index in emit_range(0, task_count):
        for column, total in enumerate(totals):
            index = task_index * total_count + column
            total.value += Value(builder.load(builder.gep(task_totals, [index.llvm])))
    return [total.value for total in totals], job[IS_OUT_OF_MEMORY] != 0


def emit_worker_loop(job_slots: AtomicInt64Array) -> None:
    """Emits the worker's side: it executes tasks of any published job, until `MAX_IDLE_POLLS` is reached."""
    builder = get_builder()
    idle_poll_count = Variable(make_constant(INT64, 0))
    for _ in emit_while(lambda: idle_poll_count.value < MAX_IDLE_POLLS):
        for slot in emit_range(0, SLOT_COUNT):
            with emit_if(job_slots[slot] > SLOT_CLOSED):
                # This reference keeps the caller from returning, so the address is read again after it.
                job_slots.fetch_add(SLOT_COUNT + slot, 1)
                job = AtomicInt64Array(job_slots[slot])
                with emit_if(job.address > SLOT_CLOSED):
                    function = builder.inttoptr(job[FUNCTION].llvm, _JOB_FUNCTION_TYPE.as_pointer())
                    builder.call(function, [job.address.llvm, cgutils.true_bit])
                    job_slots[slot] = SLOT_CLOSED
                job_slots.fetch_add(SLOT_COUNT + slot, -1)
                idle_poll_count.value = make_constant(INT64, 0)
        idle_poll_count.value += 1
        _emit_yield()


def _emit_job_function(
    emit_task: RawTaskEmitter, total_count: int, arguments_type: Any, unpack_arguments: ArgumentUnpacker
) -> Any:
    """Emits and returns the function that claims and executes a job's tasks until none remains."""
    function = ir.Function(get_builder().module, _JOB_FUNCTION_TYPE, "execute_tasks")
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    builder_token = current_builder.set(builder)
    job, is_worker = AtomicInt64Array(Value(function.args[0])), Value(function.args[1], INT64)
    arguments_pointer = builder.inttoptr(job[ARGUMENTS].llvm, arguments_type.as_pointer())
    launch = unpack_arguments(builder.load(arguments_pointer))
    task_totals = builder.inttoptr(job[TOTALS].llvm, DOUBLE.as_pointer())
    units_per_task, task_count = _emit_task_partition(launch)

    scratch = emit_call("PyMem_RawMalloc", BYTE_POINTER, (launch.scratch_bytes + CACHE_LINE_BYTES).llvm)
    with emit_if(_get_address(scratch) == 0):
        job[IS_OUT_OF_MEMORY] = 1
    executed_count = Variable(make_constant(INT64, 0))
    for _ in emit_while(
        lambda: (launch.cancel_flag[0] | job[IS_OUT_OF_MEMORY]) == 0,
        lambda: job.fetch_add(CLAIMED_COUNT, 1) < task_count,
    ):
        # The caller counts up and workers count down, so consecutive kernels reuse each core's cache.
        task_index = Variable(executed_count.value)
        executed_count.value += 1
        with emit_if(is_worker):
            task_index.value = task_count - 1 - job.fetch_add(WORKER_CLAIMED_COUNT, 1)
        start = task_index.value * units_per_task
        aligned_scratch = (_get_address(scratch) + (CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES
        stop = emit_min(start + units_per_task, launch.unit_count)
        totals = emit_task(launch.operands, aligned_scratch, start, stop)
        for column, total in zip(range(total_count), totals, strict=True):
            index = task_index.value * total_count + column
            builder.store(total.llvm, builder.gep(task_totals, [index.llvm]))
    emit_call("PyMem_RawFree", ir.VoidType(), scratch)
    builder.ret_void()
    current_builder.reset(builder_token)
    return function


def _emit_task_partition(launch: LaunchArguments) -> tuple[Value, Value]:
    """Returns the number of work units in a task, and the number of tasks."""
    task_cost = launch.unit_count * launch.unit_cost // TARGET_TASK_COUNT
    task_cost = emit_min(emit_max(task_cost, MIN_TASK_ELEMENTS), MAX_TASK_ELEMENTS)
    units_per_task = emit_max(
        emit_ceil_div(task_cost, launch.unit_cost), emit_ceil_div(launch.unit_count, MAX_TASK_COUNT)
    )
    return units_per_task, emit_ceil_div(launch.unit_count, units_per_task)


def _get_address(pointer: Any) -> Value:
    return Value(get_builder().ptrtoint(pointer, INT64))


def _emit_yield() -> None:
    emit_call("SwitchToThread" if os.name == "nt" else "sched_yield", INT32)
