"""Adapters for the arrays of PyTorch, CuPy and JAX, none of which is imported before it is passed."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from math import prod
from typing import Any

import numpy as np

from lossd._utils.arrays import BFLOAT16, DTYPES, as_array, view_with_axis_order
from lossd._utils.device_arrays import ArrayLibrary, DeviceArray, Shape

DLPACK_CUDA = 2
"""`kDLCUDA` in dlpack.h."""


def _sort_axes_by_stride(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def wrap_in_tensor(array: np.ndarray) -> Any:
    """A PyTorch tensor with the strides of `array`. They share memory if that is writable and aligned."""
    torch = sys.modules["torch"]
    if not (array.flags.writeable and array.flags.aligned):
        array = array.copy(order="K")
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class TorchLibrary(ArrayLibrary):
    shares_allocator = True

    def __init__(self) -> None:
        import torch

        self._torch: Any = torch
        self._torch_dtypes = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
        self._numpy_dtypes = {torch_dtype: dtype for dtype, torch_dtype in self._torch_dtypes.items()}

    def wrap_array(self, value: Any) -> DeviceArray | None:
        torch = self._torch
        # A subclass such as DTensor has no storage of its own.
        if not value.is_cuda or type(value) not in (torch.Tensor, torch.nn.Parameter) or torch.version.hip:
            return None
        dtype = self._numpy_dtypes.get(value.dtype)
        if dtype is None or value.layout != torch.strided or value.is_nested or value.is_neg():
            return None
        index = value.get_device()
        stream = torch.cuda.current_stream(index).cuda_stream
        return DeviceArray(self, value.detach(), dtype, tuple(value.shape), index, stream)

    def capture_stream(self, device_index: int) -> AbstractContextManager[Any]:
        return self._torch.cuda.stream(self._torch.cuda.current_stream(device_index))

    def from_host(self, array: np.ndarray, template: Any) -> Any:
        return wrap_in_tensor(array).to(template.device)

    def from_dlpack(self, array: Any) -> Any:
        return self._torch.from_dlpack(array)

    def copy_array(self, value: Any) -> Any:
        return value.clone()

    def make_dense(self, value: Any) -> tuple[Any, Shape]:
        if not value.is_contiguous():
            order = _sort_axes_by_stride(value.stride())
            if value.permute(order).is_contiguous():
                return value, order
        return value.contiguous(), tuple(range(value.ndim))

    def create_empty(self, shape: Shape, dtype: np.dtype, axis_order: Shape, template: Any) -> Any:
        return self._torch.empty_permuted(
            shape, axis_order, dtype=self._torch_dtypes[dtype], device=template.device
        )

    def get_address(self, value: Any) -> int:
        return value.data_ptr()

    def allocate_bytes(self, size: int, device_index: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=device_index)

    def view_bytes(self, buffer: Any, offset: int, dtype: np.dtype, shape: Shape, strides: Shape) -> Any:
        # Not through DLPack: `record_stream` works only on storage that PyTorch knows to be its own.
        itemsize = dtype.itemsize
        tensor = buffer.new_empty(0, dtype=self._torch_dtypes[dtype])
        return tensor.set_(
            buffer.untyped_storage(), offset // itemsize, shape, [step // itemsize for step in strides]
        )

    def to_dlpack(self, value: Any) -> Any:
        return self._torch.utils.dlpack.to_dlpack(value)


class CupyLibrary(ArrayLibrary):
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def wrap_array(self, value: Any) -> DeviceArray | None:
        if value.dtype not in DTYPES:
            return None
        index = value.data.device_id
        return DeviceArray(
            self, value, value.dtype, value.shape, index, self._cupy.cuda.get_current_stream(index).ptr
        )

    def capture_stream(self, device_index: int) -> AbstractContextManager[Any]:
        stream = self._cupy.cuda.get_current_stream(device_index)

        @contextmanager
        def use_stream() -> Iterator[None]:
            with self._cupy.cuda.Device(device_index), stream:
                yield

        return use_stream()

    def from_host(self, array: np.ndarray, template: Any) -> Any:
        with template.device:
            return self._cupy.array(array, blocking=True)

    def from_dlpack(self, array: Any) -> Any:
        return array

    def copy_array(self, value: Any) -> Any:
        with value.device:
            return value.copy("K")

    def make_dense(self, value: Any) -> tuple[Any, Shape]:
        order = tuple(range(value.ndim)) if value.flags.c_contiguous else _sort_axes_by_stride(value.strides)
        if value.transpose(order).flags.c_contiguous:
            return value, order
        with value.device:
            return value.copy("C"), tuple(range(value.ndim))

    def create_empty(self, shape: Shape, dtype: np.dtype, axis_order: Shape, template: Any) -> Any:
        with template.device:
            return view_with_axis_order(self._cupy.empty(prod(shape), dtype), shape, axis_order)

    def get_address(self, value: Any) -> int:
        return value.data.ptr


class JaxLibrary(ArrayLibrary):
    def __init__(self) -> None:
        import jax

        self._jax: Any = jax

    def wrap_array(self, value: Any) -> DeviceArray | None:
        if isinstance(value, self._jax.core.Tracer) or value.is_deleted() or value.dtype not in DTYPES:
            return None
        device, *others = value.devices()
        if others or device.platform != "gpu" or value.sharding.memory_kind != "device":
            return None
        device_type, index = value.__dlpack_device__()
        return (
            DeviceArray(self, value, value.dtype, value.shape, index, None)
            if device_type == DLPACK_CUDA
            else None
        )

    def from_host(self, array: np.ndarray, template: Any) -> Any:
        device, *others = template.devices()
        return self._jax.device_put(array, None if others else device)

    def from_dlpack(self, array: Any) -> Any:
        return self._jax.dlpack.from_dlpack(array)

    def copy_array(self, value: Any) -> Any:
        # A JAX array is immutable, but the caller may donate it.
        return value.copy()

    def make_dense(self, value: Any) -> tuple[Any, Shape]:
        """Always row-major, so that the results are too: `create_empty` cannot choose an order."""
        from jax.experimental.layout import Format, Layout

        row_major = tuple(range(value.ndim))
        if value.format.layout.major_to_minor != row_major:
            value = self._jax.device_put(value, Format(Layout(row_major), value.sharding))
        return value, row_major

    def canonicalize_dtype(self, value: Any) -> Any:
        return value.astype(self._jax.dtypes.canonicalize_dtype(value.dtype))

    def create_empty(self, shape: Shape, dtype: np.dtype, axis_order: Shape, template: Any) -> Any:
        # By default JAX would narrow a 64-bit dtype, and the bytes that are copied in would not fit.
        with self._jax.enable_x64(True):
            return self._jax.numpy.empty(shape, dtype, device=template.device)

    def get_address(self, value: Any) -> int:
        return value.block_until_ready().unsafe_buffer_pointer()


def find_library(value: Any) -> ArrayLibrary | None:
    """The library that made `value`, or None if that is not PyTorch, CuPy or JAX."""
    array_type: Any = type(value)
    return _find_library_of_type(array_type)


@cache
def _find_library_of_type(array_type: type) -> ArrayLibrary | None:
    # A library that was never imported cannot have made the array.
    torch, cupy, jax = map(sys.modules.get, ("torch", "cupy", "jax"))
    if torch and issubclass(array_type, torch.Tensor):
        return TorchLibrary()
    if cupy and issubclass(array_type, cupy.ndarray):
        return CupyLibrary()
    if jax and issubclass(array_type, jax.Array):
        return JaxLibrary()
    return None


def wrap_argument(name: str, value: Any) -> Any:
    """The argument `name` as a `DeviceArray` if it is in GPU memory, else as a NumPy array."""
    if type(value) is not np.ndarray:
        if isinstance(value, DeviceArray):
            return value
        if (library := find_library(value)) and (array := library.wrap_array(value)):
            return array
    return as_array(name, value)
