"""Copies arrays between host and device, in chunks that overlap one another and the kernels."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import cupy
import numpy as np
from cupy.cuda import runtime

from lossd._utils.buffer_pool import MIN_POOLED_BYTES, BufferPool
from lossd_server.backends.base import Array
from lossd_server.backends.cuda.device import Device, StreamScope
from lossd_server.backends.partitioning import split_by_size

MAX_COPY_THREADS = 16
"""One thread copies pageable memory at a fifth of the link's rate or less."""
TRANSFER_CHUNK_BYTES = 16 << 20


class TransferManager:
    def __init__(
        self, device: Device, thread_count: int | None = None, chunk_bytes: int = TRANSFER_CHUNK_BYTES
    ) -> None:
        self.thread_count = thread_count or min(max(os.cpu_count() or 1, 4), MAX_COPY_THREADS)
        self.chunk_bytes = chunk_bytes
        self.transferred_bytes = Counter({"host_to_device": 0, "device_to_host": 0})
        self._device = device
        self._staging = BufferPool(self.thread_count * chunk_bytes, device.allocate_pinned)
        self._threads = ThreadPoolExecutor(self.thread_count, "lossd-copy")
        self._thread_state = threading.local()
        self._counter_lock = threading.Lock()

    def map_chunks[T](self, function: Callable[[slice], T], length: int, chunk_length: int) -> list[T]:
        """Applies `function` to each chunk of `range(length)`, on several threads and streams at once."""
        chunks = list(split_by_size(length, chunk_length))
        if len(chunks) < 2 or hasattr(self._thread_state, "is_copy_thread"):
            return [function(chunk) for chunk in chunks]

        def run_on_copy_thread(chunk: slice) -> T:
            self._thread_state.is_copy_thread = True
            with StreamScope(self._device):
                return function(chunk)

        cupy.cuda.get_current_stream().synchronize()
        results: list[T] = []
        running: deque[Future[T]] = deque()
        try:
            # The queue is kept short, so that concurrent calls share the threads fairly.
            for chunk in chunks:
                if len(running) >= 2 * self.thread_count:
                    results.append(running.popleft().result())
                running.append(self._threads.submit(run_on_copy_thread, chunk))
            return results + [future.result() for future in running]
        finally:
            wait(running)

    def upload(self, host_array: np.ndarray) -> Array:
        """A device copy of a C-contiguous array. `host_array` may be reused on return."""
        device_array = cupy.empty(host_array.shape, host_array.dtype)
        self._copy(host_array, device_array, is_upload=True)
        return device_array

    def download(self, device_array: Array, host_array: np.ndarray) -> None:
        """Copies between two C-contiguous arrays, and waits for the copy."""
        self._copy(host_array, device_array, is_upload=False)

    def _copy(self, host_array: np.ndarray, device_array: Array, *, is_upload: bool) -> None:
        if not host_array.nbytes:
            return
        with self._counter_lock:
            self.transferred_bytes["host_to_device" if is_upload else "device_to_host"] += host_array.nbytes

        def copy_directly(memory: np.ndarray, offset: int, *, is_pinned: bool = True) -> None:
            stream, pointer = cupy.cuda.get_current_stream(), device_array.data + offset
            copy = pointer.copy_from_host_async if is_upload else pointer.copy_to_host_async
            copy(memory.ctypes.data, memory.nbytes, stream)
            # The driver has staged pageable memory by the time that an upload call returns.
            if is_pinned or not is_upload:
                stream.synchronize()

        def copy_through_staging(byte_range: slice) -> None:
            chunk = host_array.reshape(-1).view(np.uint8)[byte_range]
            staging = self._staging.acquire_buffer(self.chunk_bytes)[: chunk.size]
            if is_upload:
                staging[:] = chunk
            copy_directly(staging, byte_range.start)
            if not is_upload:
                chunk[:] = staging

        is_pinned = bool(runtime.pointerGetAttributes(host_array.ctypes.data).type)
        if is_pinned or host_array.nbytes < MIN_POOLED_BYTES:
            copy_directly(host_array, 0, is_pinned=is_pinned)
        else:
            self.map_chunks(copy_through_staging, host_array.nbytes, self.chunk_bytes)
