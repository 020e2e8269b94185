"""Lets a compiled JAX function pass XLA's own GPU buffers to a call, and receive its results in them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from lossd._utils.device_arrays import ArrayLibrary, DeviceArray, Shape, report_disabled_path

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class XlaBufferLibrary(ArrayLibrary):
    """The buffers of one `buffer_callback`, which are dense, row-major and ordered on XLA's stream."""

    def __init__(self, context: Any, buffer: Any) -> None:
        from lossd._utils import cuda_driver

        self._driver = cuda_driver
        self._stream, self._device_index = get_stream(context), buffer.__dlpack_device__()[1]

    def wrap_array(self, value: Any) -> DeviceArray:
        return DeviceArray(
            self, value, np.dtype(value.dtype), tuple(value.shape), self._device_index, self._stream
        )

    def to_dlpack(self, value: Any) -> Any:
        return value.__dlpack__()

    def make_dense(self, value: Any) -> tuple[Any, Shape]:
        return value, tuple(range(len(value.shape)))

    def get_address(self, value: Any) -> int:
        # `data` is the first field of a DLManagedTensor, and XLA's byte offset is 0.
        capsule = value.__dlpack__()
        return ctypes.c_void_p.from_address(_get_capsule_pointer(capsule, b"dltensor")).value or 0

    def to_host(self, name: str, array: DeviceArray) -> np.ndarray:
        host_array = np.empty(array.shape, array.dtype)
        self._copy_bytes(host_array.ctypes.data, self.get_address(array.value), array.nbytes)
        return host_array

    def write_from_host(self, buffer: Any, values: Any) -> None:
        host_array = np.asarray(values, buffer.dtype, order="C").reshape(buffer.shape)
        self._copy_bytes(self.get_address(buffer), host_array.ctypes.data, host_array.nbytes)

    def _copy_bytes(self, destination: int, source: int, byte_count: int) -> None:
        if byte_count:
            with self._driver.get_primary_context(self._device_index):
                self._driver.copy_on_device(destination, source, byte_count, self._stream)
                self._driver.synchronize_stream(self._stream)


def get_stream(context: Any) -> int:
    return context.stream


@cache
def are_device_buffers_usable() -> bool:
    """Whether a value survives a round trip through a callback on the default backend. Reports why not."""

    def double_values(context: Any, output: Any, buffer: Any) -> None:
        library = XlaBufferLibrary(context, buffer)
        library.write_from_host(output, 2 * library.to_host("buffer", library.wrap_array(buffer)))

    def check_round_trip() -> None:
        values = np.arange(6, dtype=jax.numpy.bfloat16).reshape(2, 3)
        function = buffer_callback(double_values, jax.ShapeDtypeStruct(values.shape, values.dtype))
        np.testing.assert_array_equal(np.asarray(jax.jit(function)(values)), 2 * values)

    try:
        # Another thread is outside the caller's trace.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(check_round_trip).result()
    except Exception as error:  # XLA, the driver and a wrong result share no narrower base class.
        report_disabled_path("passing GPU buffers from compiled JAX functions", error)
        return False
    return True
