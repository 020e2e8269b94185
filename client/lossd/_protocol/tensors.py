"""Maps NumPy dtypes to protobuf `DType` values, and validates `Tensor` messages."""

from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lossd._errors import InvalidInput
from lossd._utils.arrays import DTYPES, view_with_axis_order
from lossd.v1 import tensor_pb2

WIRE_DTYPES: dict[np.dtype, Any] = {
    dtype: tensor_pb2.DType.Value(f"DTYPE_{dtype.name.upper()}") for dtype in DTYPES
}
NUMPY_DTYPES = {number: dtype for dtype, number in WIRE_DTYPES.items()}
MAX_AXES = 30
"""The engine adds axes, and some array libraries support only 32."""
MAX_ELEMENTS = 1 << 56


@cache
def get_tensor_fields(descriptor: Any) -> dict[str, int]:
    """Returns the numbers of a message type's `Tensor` fields by name, in streaming order."""
    fields = sorted(descriptor.fields, key=lambda field: field.number)
    return {
        field.name: field.number for field in fields if field.message_type is tensor_pb2.Tensor.DESCRIPTOR
    }


class TensorSpec(NamedTuple):
    """A validated `Tensor` message."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """Empty for row-major."""
    nbytes: int
    data: bytes
    region_offset: int | None
    device_region_offset: int | None

    def check_range(self, field: str, offset: int, region_bytes: int | None) -> None:
        """Raises unless the tensor fits at `offset`, the value of `field`. None means there is no region."""
        if region_bytes is None or offset % self.dtype.itemsize or offset + self.nbytes > region_bytes:
            memory = "shared GPU memory" if field == "device_region_offset" else "shared memory"
            raise InvalidInput(
                f"{self.name} has {field} {offset} and {self.nbytes} bytes, expected an aligned "
                f"range within this connection's {region_bytes or 0} bytes of {memory}",
                self.name,
            )

    @property
    def axis_order(self) -> tuple[int, ...]:
        """`order`, spelled out also for a row-major tensor."""
        return self.order or tuple(range(len(self.shape)))

    def view_buffer(self, buffer: np.ndarray) -> np.ndarray:
        """Returns a view of the bytes in `buffer` with this tensor's dtype, shape and axis order."""
        flat = buffer.view(self.dtype)
        return view_with_axis_order(flat, self.shape, self.order) if self.order else flat.reshape(self.shape)


def parse_tensor_spec(name: str, tensor: tensor_pb2.Tensor) -> TensorSpec:
    """Validates the `Tensor` in the field `name`."""
    if (dtype := NUMPY_DTYPES.get(tensor.dtype)) is None:
        supported = ", ".join(map(tensor_pb2.DType.Name, NUMPY_DTYPES))
        raise InvalidInput(f"{name} has dtype {tensor.dtype}, expected one of {supported}", name)
    if (axis_count := max(len(tensor.shape), len(tensor.axis_order))) > MAX_AXES:
        raise InvalidInput(f"{name} has {axis_count} axes, expected at most {MAX_AXES}", name)
    shape, order, data = tuple(tensor.shape[:]), tuple(tensor.axis_order[:]), tensor.data
    if min(shape, default=0) < 0 or prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InvalidInput(
            f"{name} has shape {shape}, expected non-negative lengths with a product of at most 2^56", name
        )
    if order and sorted(order) != list(range(len(shape))):
        raise InvalidInput(
            f"{name} has axis_order {order}, expected none or a permutation of {len(shape)} axes", name
        )
    nbytes = prod(shape) * dtype.itemsize
    if data and len(data) != nbytes:
        raise InvalidInput(
            f"{name} has {len(data)} bytes of data, expected {nbytes} ({dtype}, shape {shape})", name
        )
    region_offset = tensor.region_offset if tensor.HasField("region_offset") else None
    device_offset = tensor.device_region_offset if tensor.HasField("device_region_offset") else None
    if device_offset is not None and (data or region_offset is not None):
        raise InvalidInput(
            f"{name} has device_region_offset beside data or region_offset, expected one", name
        )
    return TensorSpec(name, dtype, shape, order, nbytes, data, region_offset, device_offset)
