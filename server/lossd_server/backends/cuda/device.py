"""One GPU's context, streams and memory."""

import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver

from lossd import Overloaded
from lossd._utils.cuda_driver import DriverError, call_driver, get_primary_context
from lossd._utils.device_arrays import DeviceArray
from lossd_server.backends.base import Array

POOL_FRACTION = 0.9
"""Of the memory that is free at start-up, the fraction that the pool may ever hold."""
IDLE_FRACTION = 0.1
"""The fraction that it may keep between calls. Other processes and allocators may need the rest."""
READ_BUFFER_BYTES = 256 << 10


class CallerMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Memory from the allocator of the caller's library."""

    buffer: Any
    """The library's array of bytes."""


class _ExternalStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.context = get_primary_context(index)
        self.pool = cupy.cuda.MemoryPool()
        with self.context:
            device = cupy.cuda.Device(index)
            self.name: str = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
            self.capability = int(device.compute_capability)
            self.initial_free_bytes: int = device.mem_info[0]
            self.pool.set_limit(int(POOL_FRACTION * self.initial_free_bytes))
        self.max_idle_bytes = int(IDLE_FRACTION * self.initial_free_bytes)
        # The pool keeps freed memory for the stream that allocated it, so streams are reused.
        self.idle_streams: deque[Any] = deque()
        self._read_buffers: deque[np.ndarray] = deque()
        self._is_trim_pending = threading.Event()

    def allocate_pinned(self, size: int) -> np.ndarray:
        """`size` bytes of page-locked host memory. Slow: never call it on an event loop."""
        try:
            with self.context:
                address = call_driver(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_PORTABLE)
        except DriverError as error:
            raise Overloaded(f"cannot pin {size} bytes of host memory: {error}") from error
        memory = (ctypes.c_uint8 * size).from_address(int(address))
        self.context.release_with(memory, partial(driver.cuMemFreeHost, address))
        return np.frombuffer(memory, np.uint8)

    def read_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        """See `Backend.read_arrays`."""
        try:
            buffer = self._read_buffers.pop()
        except IndexError:
            buffer = self.allocate_pinned(READ_BUFFER_BYTES)
        stream, address = cupy.cuda.get_current_stream(), buffer.ctypes.data
        results, offsets, end = list(arrays), {}, 0
        for index, array in enumerate(arrays):
            if isinstance(array, cupy.ndarray):
                if end + array.nbytes > READ_BUFFER_BYTES:
                    results[index] = array.get()
                    continue
                array.data.copy_to_host_async(address + end, array.nbytes, stream)
                offsets[index] = end
                end += array.nbytes + -array.nbytes % 8
        stream.synchronize()
        for index, offset in offsets.items():
            results[index] = np.ndarray(arrays[index].shape, arrays[index].dtype, buffer, offset).copy()
        self._read_buffers.append(buffer)
        return results

    def trim_pool(self, max_idle_bytes: int) -> None:
        """Frees the idle blocks in the background if they exceed `max_idle_bytes`. Needs the context."""
        if not self._is_trim_pending.is_set() and self.pool.free_bytes() > max_idle_bytes:
            self._is_trim_pending.set()
            self.context.release_later(self._free_idle_blocks)

    def _free_idle_blocks(self) -> None:
        self._is_trim_pending.clear()
        self.pool.free_all_blocks()


class StreamScope:
    """Makes a device, a stream and an allocator current on this thread.

    With a `caller_array` whose library has a current stream, work is enqueued there, in order with the
    caller's own. Otherwise the scope has a stream to itself, and waits for it on exit.
    """

    __slots__ = ("_allocator_scope", "_caller_array", "_device", "_owns_stream", "_stream")

    def __init__(self, device: Device, caller_array: DeviceArray | None = None) -> None:
        self._device, self._caller_array = device, caller_array
        self._owns_stream = caller_array is None or caller_array.stream is None

    def __enter__(self) -> None:
        device, caller_array = self._device, self._caller_array
        device.context.__enter__()
        try:
            self._stream = self._acquire_stream()
        except BaseException:
            device.context.__exit__()
            raise
        self._stream.__enter__()
        allocate = device.pool.malloc
        if caller_array is not None and caller_array.library.shares_allocator:
            allocate = self._allocate_from_caller
        elif caller_array is not None and isinstance(caller_array.value, cupy.ndarray):
            allocate = cupy.cuda.get_allocator()
        self._allocator_scope = cupy.cuda.using_allocator(allocate)
        self._allocator_scope.__enter__()

    def __exit__(self, error_type: type[BaseException] | None, *exception: object) -> None:
        device = self._device
        try:
            self._allocator_scope.__exit__(None, None, None)
            self._stream.__exit__()
            # After an error, enqueued work may still read the caller's host memory.
            if self._owns_stream or error_type:
                self._stream.synchronize()
            if self._owns_stream:
                device.idle_streams.append(self._stream)
                device.trim_pool(device.max_idle_bytes)
        finally:
            device.context.__exit__()

    def _acquire_stream(self) -> Any:
        if self._caller_array is not None and (handle := self._caller_array.stream) is not None:
            return (
                cupy.cuda.Stream.from_external(_ExternalStream(handle)) if handle else cupy.cuda.Stream.null
            )
        try:
            return self._device.idle_streams.pop()
        except IndexError:
            return cupy.cuda.Stream(non_blocking=True)

    def _allocate_from_caller(self, size: int) -> Any:
        assert self._caller_array is not None
        library, index = self._caller_array.library, self._device.index
        buffer = library.allocate_bytes(size, index)
        memory = CallerMemory(library.get_address(buffer), size, None, index)
        memory.buffer = buffer
        return cupy.cuda.MemoryPointer(memory, 0)


def view_device_memory(address: int, size: int, owner: object, device_index: int) -> Array:
    """A CuPy array of bytes on memory that `owner` keeps alive."""
    memory = cupy.cuda.UnownedMemory(address, size, owner, device_index)
    return cupy.ndarray((size,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))
