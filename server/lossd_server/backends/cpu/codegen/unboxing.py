"""A Numba type that unboxes an array of any rank, strides and dtype to its address and size.

None is unboxed as an empty array. Numba's own array type has a fixed rank and no 16-bit floats, and it
allocates memory for each argument of each call.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from lossd_server.backends.cpu.codegen.control_flow import emit_if, emit_range
from lossd_server.backends.cpu.codegen.simd import (
    INT32,
    INT64,
    Value,
    Variable,
    current_builder,
    get_builder,
    make_constant,
)

_PY_OBJECT_HEAD = ir.ArrayType(ir.IntType(8), object.__basicsize__)
_PY_ARRAY_OBJECT = ir.LiteralStructType([_PY_OBJECT_HEAD, INT64, INT32, INT64.as_pointer()])
"""The first fields of NumPy's `PyArrayObject`: the object header, `data`, `nd` and `dimensions`."""


class RawArrayType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("lossd.array")


RAW_ARRAY = RawArrayType()


@register_model(RawArrayType)
class _RawArrayModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, model_manager: Any, numba_type: RawArrayType) -> None:
        super().__init__(model_manager, numba_type, [("address", types.int64), ("size", types.int64)])


@unbox(RawArrayType)
def _unbox_array(numba_type: RawArrayType, array: Any, context: Any) -> NativeValue:
    builder = context.builder
    current_builder.set(builder)
    address, size = Variable(make_constant(INT64, 0)), Variable(make_constant(INT64, 0))
    with emit_if(Value(builder.icmp_unsigned("!=", array, context.pyapi.borrow_none()))):
        fields = builder.bitcast(array, _PY_ARRAY_OBJECT.as_pointer())
        data, rank, shape = (builder.load(cgutils.gep(builder, fields, 0, index)) for index in (1, 2, 3))
        address.value, size.value = Value(data), make_constant(INT64, 1)
        for axis in emit_range(0, Value(rank).cast("sext", INT64)):
            size.value *= Value(builder.load(builder.gep(shape, [axis.llvm])))
    return NativeValue(cgutils.pack_struct(builder, [address.value.llvm, size.value.llvm]))


def get_address_and_size(raw_array: Any) -> tuple[Value, Value]:
    """Returns the fields of an LLVM value of type `RAW_ARRAY`."""
    return Value(get_builder().extract_value(raw_array, 0)), Value(get_builder().extract_value(raw_array, 1))
