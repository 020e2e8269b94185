"""Memory access in a kernel. Indices and sizes are in elements, and bounds are not checked."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from lossd._utils.arrays import BFLOAT16
from lossd_server.backends.cpu.codegen.control_flow import emit_if
from lossd_server.backends.cpu.codegen.simd import (
    BYTE_POINTER,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    LANE_COUNT,
    Value,
    Variable,
    emit_call,
    emit_max,
    get_builder,
    make_lane_mask,
    pack_lanes,
    unify_operands,
    where,
)

CACHE_LINE_BYTES = 64
_FLOAT_TYPES_BY_ITEMSIZE = {2: ir.IntType(16), 4: FLOAT, 8: DOUBLE}


def get_element_type(dtype: np.dtype) -> Any:
    """Returns the LLVM type that stores `dtype`. 16-bit floats are stored as integers."""
    return _FLOAT_TYPES_BY_ITEMSIZE[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def _decode_float16(bits: Value) -> Value:
    """Converts float16 `bits`, sign-extended to int32, to float32.

    Without F16C, LLVM's `fpext` calls a runtime library that Numba does not link.
    """
    # Multiplying by 2¹¹² changes the exponent bias from 15 to 127, and normalises subnormals.
    finite = ((bits << 13) & ~0x70000000).cast("bitcast", FLOAT) * 2.0**112
    non_finite = ((bits << 13) | 0x7F800000).cast("bitcast", FLOAT)
    return where((bits & 0x7C00) == 0x7C00, non_finite, finite)


class AtomicInt64Array:
    """An int64 array that threads may share. Its atomic operations are sequentially consistent."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def __getitem__(self, index: Any) -> Value:
        return Value(get_builder().load_atomic(self._get_pointer(index), "seq_cst", 8))

    def __setitem__(self, index: Any, value: Any) -> None:
        get_builder().store_atomic(*unify_operands(value), self._get_pointer(index), "seq_cst", 8)

    def store_non_atomic(self, index: Any, value: Any) -> None:
        """Initialises an element before the array is published to other threads."""
        get_builder().store(*unify_operands(value), self._get_pointer(index))

    def fetch_add(self, index: Any, increment: int) -> Value:
        """Adds `increment` to an element, and returns its previous value."""
        return Value(get_builder().atomic_rmw("add", self._get_pointer(index), INT64(increment), "seq_cst"))

    def compare_exchange(self, index: Any, expected: int, desired: Value) -> Value:
        """Stores `desired` if the element equals `expected`, and returns its previous value."""
        result = get_builder().cmpxchg(self._get_pointer(index), INT64(expected), desired.llvm, "seq_cst")
        return Value(get_builder().extract_value(result, 0))

    def _get_pointer(self, index: Any) -> Any:
        return get_builder().inttoptr((self.address + 8 * index).llvm, INT64.as_pointer())


class ArrayPointer:
    """A flat array of `dtype`. Loads convert to `compute_dtype`, and stores convert from it."""

    def __init__(self, address: Value, size: Value, dtype: np.dtype, compute_dtype: np.dtype) -> None:
        self.size = size
        self.dtype = dtype
        self._compute_dtype = compute_dtype
        self._element_type = get_element_type(dtype)
        self._pointer = get_builder().inttoptr(address.llvm, self._element_type.as_pointer())

    @property
    def is_present(self) -> Value:
        """False for an operand that was passed as None, which is unboxed as an empty array."""
        return self.size > 0

    def slice_from(self, offset: Value) -> "ArrayPointer":
        """Returns `self[offset:]`."""
        view = copy(self)
        view._pointer = self._get_pointer(offset)
        view.size = self.size - offset
        return view

    def copy_from(self, source: "ArrayPointer", count: Any) -> None:
        """Copies the first `count` elements of `source`, without conversion."""
        self._emit_memcpy(self._pointer, source._pointer, *unify_operands(count))

    def fill_zeros(self, count: Value) -> None:
        cgutils.memset(get_builder(), self._pointer, (count * self.dtype.itemsize).llvm, 0)

    def load_scalar(self, index: Any) -> Value:
        return self._to_compute_dtype(Value(get_builder().load(self._get_pointer(index))))

    def store_scalar(self, index: Any, value: Value) -> None:
        get_builder().store(self._to_storage_dtype(value).llvm, self._get_pointer(index))

    def gather(self, indices: Value) -> Value:
        """Returns `self[indices]`, for a vector of int64 indices."""
        scalars = [Value(get_builder().load(self._get_pointer(indices[lane]))) for lane in range(LANE_COUNT)]
        return self._to_compute_dtype(pack_lanes(scalars))

    def load_vector(self, index: Any, *, may_overrun: bool = False) -> Value:
        """Returns `self[index : index + LANE_COUNT]`.

        With `may_overrun`, no memory past the array's end is read, and those lanes are unspecified.
        """
        builder = get_builder()
        pointer = self._get_pointer(index)
        if may_overrun:
            remaining_count = self.size - index
            source = Variable(Value(pointer))
            with builder.if_then((remaining_count < LANE_COUNT).llvm, likely=False):
                stack_buffer = cgutils.alloca_once(builder, self._element_type, size=LANE_COUNT)
                self._emit_memcpy(stack_buffer, pointer, emit_max(remaining_count, 0).llvm)
                source.value = Value(stack_buffer)
            pointer = source.value.llvm
        return self._to_compute_dtype(Value(builder.load(self._to_vector_pointer(pointer), align=1)))

    def store_vector(self, index: Any, vector: Value, valid_lanes: Value | None = None) -> None:
        """Stores the first `valid_lanes` lanes of `vector` at `index`, or all lanes if that is None."""
        converted = self._to_storage_dtype(vector.broadcast()).llvm
        pointer = self._to_vector_pointer(self._get_pointer(index))
        if valid_lanes is None:
            get_builder().store(converted, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{LANE_COUNT}{self._element_type.intrinsic_name}.p0"
            alignment = INT32(1)
            emit_call(name, ir.VoidType(), converted, pointer, alignment, make_lane_mask(valid_lanes).llvm)

    def load_optional(self, load: Callable[["ArrayPointer"], Value], default: Value) -> Value:
        """Returns `load(self)` if the array is present, and otherwise `default`."""
        result = Variable(default)
        with emit_if(self.is_present):
            result.value = load(self)
        return result.value

    def prefetch_vector(self, index: Value) -> None:
        """Prefetches a vector into the L2 cache. `index` may be out of bounds."""
        is_write, locality, is_data = INT32(0), INT32(2), INT32(1)
        for offset in range(0, LANE_COUNT, CACHE_LINE_BYTES // self.dtype.itemsize):
            pointer = get_builder().bitcast(self._get_pointer(index + offset), BYTE_POINTER)
            emit_call("llvm.prefetch.p0", ir.VoidType(), pointer, is_write, locality, is_data)

    def _get_pointer(self, index: Any) -> Any:
        return get_builder().gep(self._pointer, unify_operands(index))

    def _to_vector_pointer(self, pointer: Any) -> Any:
        return get_builder().bitcast(pointer, ir.VectorType(self._element_type, LANE_COUNT).as_pointer())

    def _emit_memcpy(self, destination: Any, source: Any, count: Any) -> None:
        cgutils.raw_memcpy(get_builder(), destination, source, count, self.dtype.itemsize)

    def _to_compute_dtype(self, value: Value) -> Value:
        if self.dtype == BFLOAT16:
            value = (value.cast("zext", INT32) << 16).cast("bitcast", FLOAT)
        elif self.dtype == np.float16:
            value = _decode_float16(value.cast("sext", INT32))
        if value.is_float:
            instruction = "fpext" if self.dtype.itemsize < self._compute_dtype.itemsize else "fptrunc"
        else:
            instruction = "sitofp" if self.dtype.kind == "i" else "uitofp"
        return value.cast(instruction, get_element_type(self._compute_dtype))

    def _to_storage_dtype(self, value: Value) -> Value:
        if self.dtype == BFLOAT16:
            bits = value.cast("bitcast", INT32)
            rounded_to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            quiet_nan = 0x7FC0
            return where(value != value, quiet_nan, rounded_to_even).cast("trunc", self._element_type)
        if self.dtype.kind == "f":
            instruction = "fpext" if self.dtype.itemsize > self._compute_dtype.itemsize else "fptrunc"
            return value.cast(instruction, self._element_type)
        return value.cast("fptosi", INT32).cast("trunc", self._element_type)
