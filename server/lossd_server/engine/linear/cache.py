"""Keeps heads between calls, keyed by the digest of their content. It is the server's only state."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lossd import Linear
from lossd._errors import MissingHead
from lossd_server.backends.base import Backend
from lossd_server.engine.linear.head import Head, get_weight_dtype

DEFAULT_MAX_IDLE_BYTES = 2 << 30
"""Applies where no service sets a limit."""
ENTRY_OVERHEAD_BYTES = 2048
"""Charged to each entry beyond its arrays, so that the number of tiny heads is bounded too."""


@dataclass(slots=True)
class _Entry:
    head: Head
    byte_count: int
    user_count: int = 0


class HeadCache:
    """An LRU cache of idle heads. A head in use is pinned, and charged to the calls that use it."""

    def __init__(self, backend: Backend) -> None:
        self.total_bytes = 0
        """Of all heads, idle or in use."""
        self._backend = backend
        self._max_idle_bytes = DEFAULT_MAX_IDLE_BYTES
        self._idle_bytes = 0
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get_head(self, digest: bytes) -> Head:
        """Raises `MissingHead` if there is none."""
        with self._lock:
            return self._get_entry(digest).head

    @contextmanager
    def pin_head(self, digest: bytes, new_head: Head | None = None) -> Iterator[Head]:
        """Yields the head with this digest. If there is none yet, `new_head` is inserted."""
        with self._lock:
            if new_head is not None and digest not in self._entries:
                self._evict(self._max_idle_bytes)
                entry = self._entries[digest] = _Entry(new_head, new_head.nbytes + ENTRY_OVERHEAD_BYTES)
                self.total_bytes += entry.byte_count
                self._idle_bytes += entry.byte_count
            entry = self._get_entry(digest)
            if entry.user_count == 0:
                self._idle_bytes -= entry.byte_count
            entry.user_count += 1
        try:
            try:
                yield entry.head
            finally:
                # Once it is idle, another thread may free the head under this stream's pending kernels.
                self._backend.synchronize()
        finally:
            with self._lock:
                entry.user_count -= 1
                if entry.user_count == 0:
                    self._idle_bytes += entry.byte_count

    def copy_and_hash_head(self, head: Head) -> tuple[bytes, Head]:
        """The digest of a request's head, and a device copy that its sender cannot modify."""
        backend = self._backend
        snapshot = Linear(*(array if array is None else backend.to_host(array) for array in head))
        dtype = get_weight_dtype(snapshot.weight.dtype, snapshot.weight.dtype, backend)
        copy = Head(snapshot.weight, snapshot.bias).to_backend(backend, dtype)
        # Other calls' streams would not wait for the upload.
        backend.synchronize()
        return snapshot.digest, copy

    def set_limit(self, max_idle_bytes: int) -> int:
        """Limits the idle heads from now on, and returns their size."""
        with self._lock:
            self._max_idle_bytes = max_idle_bytes
            self._evict(max_idle_bytes)
            return self._idle_bytes

    def clear(self) -> None:
        with self._lock:
            self._evict(0)

    def _get_entry(self, digest: bytes) -> _Entry:
        if digest not in self._entries:
            raise MissingHead(
                f"this server has no head with the digest {digest[:32].hex()}. Repeat the request with "
                "head_weight, head_bias and keep_head, or with the same fields of the teacher"
            )
        self._entries.move_to_end(digest)
        return self._entries[digest]

    def _evict(self, max_idle_bytes: int) -> None:
        while self._idle_bytes > max(max_idle_bytes, 0):
            oldest = next(digest for digest, entry in self._entries.items() if entry.user_count == 0)
            byte_count = self._entries.pop(oldest).byte_count
            self.total_bytes -= byte_count
            self._idle_bytes -= byte_count
