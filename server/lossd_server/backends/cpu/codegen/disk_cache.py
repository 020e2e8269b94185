"""Numba's disk cache, with checksums. A corrupt entry or a failed write costs only a compilation."""

import hashlib
import logging
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

log = logging.getLogger(__name__)

write_error: Exception | None = None
"""The last reason why a kernel could not be cached as configured. The backend reports it."""


class _ChecksumSerializer(CompileResultCacheImpl):  # type: ignore[misc]
    """Numba does not verify the machine code that it loads, so a corrupt entry could crash the process."""

    def reduce(self, compile_result: Any) -> tuple[bytes, bytes]:
        payload = dumps(super().reduce(compile_result))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, payload = entry
        if hashlib.sha256(payload).digest() != checksum:
            raise ValueError("SHA-256 checksum mismatch")
        return super().rebuild(target_context, pickle.loads(payload))


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Unpickling a corrupt file can raise any exception, and `save_overload` unpickles the index too."""

    _impl_class = _ChecksumSerializer

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The base method refreshes the whole context, which takes 0.3 s. Cached code needs only the runtime.
        rtsys.initialize(target_context)
        try:
            return self._load_overload(signature, target_context)
        except Exception as error:
            log.warning("recompiling a kernel, as its entry in %s is unreadable: %r", self.cache_path, error)
            with suppress(OSError):  # `save_overload` will fail too, and record the error.
                self.flush()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        global write_error
        try:
            super().save_overload(signature, compile_result)
        except Exception as error:
            write_error = OSError(f"cannot write to {self.cache_path}: {error}")


def enable_disk_cache(dispatcher: Any) -> None:
    """Replaces `dispatcher.enable_caching()`. Sets `write_error` if the cache directory is not writable."""
    global write_error
    try:
        dispatcher._cache = _KernelCache(dispatcher.py_func)
    except RuntimeError:
        write_error = OSError("no cache directory is writable. Set NUMBA_CACHE_DIR to one that is")
        return
    directory = Path(dispatcher._cache.cache_path)
    if numba.config.CACHE_DIR and not directory.is_relative_to(numba.config.CACHE_DIR):
        write_error = OSError(f"NUMBA_CACHE_DIR={numba.config.CACHE_DIR} is not writable; using {directory}")
