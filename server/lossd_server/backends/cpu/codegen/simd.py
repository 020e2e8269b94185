"""Symbolic scalars and SIMD vectors. Each operation on them emits LLVM IR into the current function.

Numba's auto-vectoriser fails on `exp`, on 16-bit floats and on sums that must keep their order. Here, every
operation on a vector emits a vector instruction, and none is reordered.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast

from llvmlite import ir
from numba.core import cgutils

from lossd_server.backends.partitioning import ceil_div

LANE_COUNT = 16
"""The lanes of a vector. LLVM splits a vector that is wider than the processor's registers."""
INT64, INT32, FLOAT, DOUBLE = ir.IntType(64), ir.IntType(32), ir.FloatType(), ir.DoubleType()
BYTE_POINTER = ir.IntType(8).as_pointer()

current_builder: ContextVar[Any] = ContextVar("current_builder")
"""The `IRBuilder` of the function that is being emitted."""
get_builder = current_builder.get


def _define_operator(
    float_instruction: str, integer_instruction: str, *, is_reflected: bool = False
) -> Callable[..., "Value"]:
    """Returns an operator method of `Value`. An instruction is "" if that kind of operand is unsupported."""

    def emit_operation(self: "Value", other: Any) -> "Value":
        left, right = unify_operands(other, self) if is_reflected else unify_operands(self, other)
        if self.is_float:
            # "contract" allows fused multiply-add. No other fast-math flag is set.
            return Value(getattr(get_builder(), float_instruction)(left, right, flags=("contract",)))
        return Value(getattr(get_builder(), integer_instruction)(left, right), self.compared_type)

    return emit_operation


def _define_comparison(symbol: str) -> Any:
    """Returns a comparison method of `Value`. As in IEEE 754, only `!=` is true for NaN."""

    def emit_comparison(self: "Value", other: Any) -> "Value":
        builder = get_builder()
        compare_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = compare_floats if self.is_float else builder.icmp_signed
        return Value(compare(symbol, *unify_operands(self, other)), self.element_type)

    return emit_comparison


class Value:
    """A scalar or a vector of floats, signed integers or booleans. Scalars and Python numbers broadcast."""

    def __init__(self, llvm: Any, compared_type: Any = None) -> None:
        self.llvm = llvm
        self.compared_type = compared_type
        """For a boolean, the type of the comparison's operands. `where` converts Python numbers to it."""
        self.lane_count: int | None = getattr(llvm.type, "count", None)
        self.element_type = llvm.type.element if self.lane_count else llvm.type
        self.is_float = not isinstance(self.element_type, ir.IntType)

    __add__ = _define_operator("fadd", "add")
    __radd__ = _define_operator("fadd", "add", is_reflected=True)
    __sub__ = _define_operator("fsub", "sub")
    __rsub__ = _define_operator("fsub", "sub", is_reflected=True)
    __mul__ = _define_operator("fmul", "mul")
    __rmul__ = _define_operator("fmul", "mul", is_reflected=True)
    __truediv__ = _define_operator("fdiv", "")
    __rtruediv__ = _define_operator("fdiv", "", is_reflected=True)
    __floordiv__ = _define_operator("", "sdiv")
    __rfloordiv__ = _define_operator("", "sdiv", is_reflected=True)
    __mod__ = _define_operator("", "srem")
    __and__, __or__ = _define_operator("", "and_"), _define_operator("", "or_")
    __lshift__, __rshift__ = _define_operator("", "shl"), _define_operator("", "ashr")
    __lt__, __le__ = _define_comparison("<"), _define_comparison("<=")
    __gt__, __ge__ = _define_comparison(">"), _define_comparison(">=")
    __eq__, __ne__ = _define_comparison("=="), _define_comparison("!=")

    def __neg__(self) -> "Value":
        return Value(get_builder().fneg(self.llvm)) if self.is_float else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a symbolic Value has no truth value: use `where` instead of `if`")

    def __getitem__(self, lane: int) -> "Value":
        return Value(get_builder().extract_element(self.llvm, INT32(lane)))

    def cast(self, instruction: str, element_type: Any) -> "Value":
        """Converts each lane with an LLVM cast `instruction`, such as "fpext" or "bitcast"."""
        if element_type == self.element_type:
            return self
        result_type = ir.VectorType(element_type, self.lane_count) if self.lane_count else element_type
        return Value(getattr(get_builder(), instruction)(self.llvm, result_type))

    def to_double(self) -> "Value":
        return self.cast("fpext", DOUBLE)

    def broadcast(self) -> "Value":
        """Copies a scalar to every lane. A vector is returned unchanged."""
        return self if self.lane_count else shuffle_lanes(pack_lanes([self]), None, [0] * LANE_COUNT)


class Variable:
    """A stack slot, for a value that a loop or a branch assigns."""

    def __init__(self, initial_value: Value) -> None:
        self._pointer = cgutils.alloca_once(get_builder(), initial_value.llvm.type)
        self.value = initial_value

    @property
    def value(self) -> Value:
        return Value(get_builder().load(self._pointer))

    @value.setter
    def value(self, new_value: Value) -> None:
        get_builder().store(new_value.llvm, self._pointer)


def make_constant(element_type: Any, number: float) -> Value:
    is_integer = isinstance(element_type, ir.IntType)
    return Value(ir.Constant(element_type, int(number) if is_integer else float(number)))


def make_lane_indices(element_type: Any) -> Value:
    """Returns the vector 0, 1, ..., LANE_COUNT − 1."""
    return pack_lanes([make_constant(element_type, lane) for lane in range(LANE_COUNT)])


def unify_operands(*operands: Any, default_type: Any = INT64, as_vectors: bool = False) -> list[Any]:
    """Converts `Value`s and Python numbers to LLVM values of one type: that of the first `Value`, if any."""
    element_type = next((value.element_type for value in operands if isinstance(value, Value)), default_type)
    values = [value if isinstance(value, Value) else make_constant(element_type, value) for value in operands]
    if as_vectors or any(value.lane_count for value in values):
        values = [value.broadcast() for value in values]
    return [value.llvm for value in values]


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    """The equivalent of `numpy.where`."""
    choices = unify_operands(
        if_true, if_false, default_type=condition.compared_type, as_vectors=bool(condition.lane_count)
    )
    return Value(get_builder().select(condition.llvm, *choices))


def emit_max(left: Value, right: Any) -> Value:
    """Returns `left` if either operand is NaN, which makes it a single instruction."""
    return where(left < right, right, left)


def emit_min(left: Value, right: Any) -> Value:
    """Returns `left` if either operand is NaN, which makes it a single instruction."""
    return where(left > right, right, left)


emit_ceil_div = cast(Callable[[Value, Value | int], Value], ceil_div)


def emit_call(function_name: str, return_type: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a C function. `arguments` and the result are LLVM values."""
    builder = get_builder()
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, function_name), arguments)


def pack_lanes(scalars: Sequence[Value]) -> Value:
    """Returns a vector with `scalars` in its first lanes, and 0 in the others."""
    vector = ir.Constant(ir.VectorType(scalars[0].element_type, LANE_COUNT), None)
    for lane, scalar in enumerate(scalars):
        vector = get_builder().insert_element(vector, scalar.llvm, INT32(lane))
    return Value(vector)


def shuffle_lanes(first: Value, second: Value | None, indices: Sequence[int]) -> Value:
    """Selects the lanes `indices` from the concatenation of `first` and `second`."""
    mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
    return Value(get_builder().shuffle_vector(first.llvm, (first if second is None else second).llvm, mask))


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Horizontal tree reduction to a scalar: each step combines the lower and upper halves."""
    half = LANE_COUNT // 2
    while half:
        lower_half = shuffle_lanes(vector, None, range(half))
        upper_half = shuffle_lanes(vector, None, range(half, 2 * half))
        vector = combine(lower_half, upper_half)
        half //= 2
    return vector[0]


def transpose_vectors(rows: Sequence[Value]) -> list[Value]:
    """Transposes a 16×16 matrix in four butterfly stages of shuffles that are native on AVX and NEON.

    Two interleaving stages transpose each 4×4 block. The other two swap off-diagonal blocks of 4 and 8.
    """
    rows = list(rows)
    # The pattern of x86's unpcklps.
    interleave_low = [
        group + offset for group in range(0, LANE_COUNT, 4) for offset in (0, LANE_COUNT, 1, LANE_COUNT + 1)
    ]
    stages = (2, interleave_low), (1, interleave_low), (4, _get_block_swap(4)), (8, _get_block_swap(8))
    for distance, low_indices in stages:
        high_indices = [index + max(distance, 2) for index in low_indices]
        for row in range(LANE_COUNT):
            if not row & distance:
                first, second = rows[row], rows[row + distance]
                rows[row] = shuffle_lanes(first, second, low_indices)
                rows[row + distance] = shuffle_lanes(first, second, high_indices)
    return rows


def _get_block_swap(block_size: int) -> list[int]:
    """Returns shuffle indices that alternate the even-numbered blocks of two vectors."""
    return [lane - block_size + LANE_COUNT if lane & block_size else lane for lane in range(LANE_COUNT)]


def make_lane_mask(valid_lanes: Value) -> Value:
    """Returns a boolean vector that is true in the first `valid_lanes` lanes."""
    return make_lane_indices(INT32) < valid_lanes.cast("trunc", INT32)


def mask_tail(vector: Value, valid_lanes: Value | None, fill_value: float) -> Value:
    """Replaces the lanes after the first `valid_lanes` with `fill_value`. None means that all are valid."""
    return vector if valid_lanes is None else where(make_lane_mask(valid_lanes), vector, fill_value)
