"""Reuses large buffers, because the page faults of a new buffer cost more than computing a loss on it."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from math import prod
from time import monotonic

import numpy as np

from lossd._utils.arrays import get_axis_order, view_with_axis_order
from lossd._utils.fork import register_fork_handlers
from lossd._utils.locking import synchronized

MIN_POOLED_BYTES = 128 << 10
MAX_IDLE_SECONDS = 30.0
CACHE_LINE_BYTES = 64

_pools: "weakref.WeakSet[BufferPool]" = weakref.WeakSet()
_leased_buffers: dict[int, tuple[object, np.ndarray]] = {}
"""Each buffer in use and the weak reference whose callback releases it, keyed by that reference's id."""


def round_up(value: int, multiple: int = CACHE_LINE_BYTES) -> int:
    """Returns the smallest multiple of `multiple` that is at least `value`."""
    return (value + multiple - 1) // multiple * multiple


def allocate_host_block(size: int) -> np.ndarray:
    """Allocates `size` bytes that are aligned to a cache line."""
    block = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    address = block.ctypes.data
    start = round_up(address) - address
    return block[start : start + size]


class BufferPool:
    """Leases buffers as arrays. A buffer returns to the pool when the last view of its array is deleted.

    A leased array contains the previous user's data, so overwrite all of it before exposing it.
    """

    def __init__(
        self, idle_limit: int = 1 << 30, allocate: Callable[[int], np.ndarray] = allocate_host_block
    ) -> None:
        self.idle_limit = idle_limit
        self._allocate = allocate
        self._idle_buffers: list[tuple[np.ndarray, float]] = []
        """Buffers and their release times, oldest first."""
        self._idle_bytes = 0
        self._released_buffers: deque[np.ndarray] = deque()
        self._lock = threading.Lock()
        _pools.add(self)

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Like `np.empty`, but uses a pooled buffer for arrays of at least `MIN_POOLED_BYTES`."""
        size = prod(shape) * dtype.itemsize
        if size < MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        return self.acquire_buffer(size).view(dtype).reshape(shape)

    def copy(self, array: np.ndarray) -> np.ndarray:
        """Returns a dense copy with the same axis order in memory."""
        flat = self.empty((array.size,), array.dtype)
        copy = view_with_axis_order(flat, array.shape, get_axis_order(array))
        copy[...] = array
        return copy

    def acquire_buffer(self, size: int) -> np.ndarray:
        """Returns `size` bytes of a pooled buffer, even if `size` is below `MIN_POOLED_BYTES`."""
        # Round up by at most 1/16, or to 4 KiB, so that batches of similar size share buffers.
        capacity = round_up(size, 1 << max(size.bit_length() - 5, 12))
        buffer = self._pop_idle_buffer(capacity)
        if buffer is None:
            buffer = self._allocate(capacity)
        # NumPy makes an array over a memoryview the base of all its views, so it outlives them.
        lease = np.frombuffer(buffer.data, np.uint8, size)
        reference = weakref.ref(lease, self._release_buffer)
        _leased_buffers[id(reference)] = reference, buffer
        return lease

    @synchronized
    def clear(self) -> None:
        """Frees all idle buffers."""
        self._released_buffers.clear()
        self._idle_buffers.clear()
        self._idle_bytes = 0

    @synchronized
    def set_idle_limit(self, idle_limit: int) -> None:
        """Sets the maximum total size in bytes of the idle buffers."""
        self.idle_limit = idle_limit
        self._update_idle_buffers()

    @synchronized
    def evict_idle_buffers(self) -> None:
        """Frees the buffers that exceed `MAX_IDLE_SECONDS` or `idle_limit`, as every use of the pool does."""
        self._update_idle_buffers()

    @synchronized
    def _pop_idle_buffer(self, capacity: int) -> np.ndarray | None:
        self._update_idle_buffers()
        for index in reversed(range(len(self._idle_buffers))):
            if len(self._idle_buffers[index][0]) == capacity:
                self._idle_bytes -= capacity
                return self._idle_buffers.pop(index)[0]
        return None

    def _release_buffer(self, reference: object) -> None:
        # The garbage collector may call this on a thread that holds the lock.
        self._released_buffers.append(_leased_buffers.pop(id(reference))[1])
        if not self._lock.locked():
            self.evict_idle_buffers()

    def _update_idle_buffers(self) -> None:
        now, idle = monotonic(), self._idle_buffers
        while self._released_buffers:
            buffer = self._released_buffers.popleft()
            if len(buffer) <= self.idle_limit:
                idle.append((buffer, now))
                self._idle_bytes += len(buffer)
        while idle and (self._idle_bytes > self.idle_limit or idle[0][1] < now - MAX_IDLE_SECONDS):
            self._idle_bytes -= len(idle.pop(0)[0])


def _reset_locks() -> None:
    for pool in _pools:
        pool._lock = threading.Lock()


register_fork_handlers(after_in_child=_reset_locks)
