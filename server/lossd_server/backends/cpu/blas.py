"""Limits BLAS to one thread, so that the thread pool can run products in parallel instead.

BLAS's own threads would spin beside the kernels' workers, ignore a container's CPU quota, and serialise
concurrent callers.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from lossd._utils.fork import register_fork_handlers


class _BlasLibraries(NamedTuple):
    """The loaded BLAS libraries, by the scope of their thread limit."""

    process_wide: ThreadpoolController
    """OpenBLAS with pthreads, as in NumPy's wheels."""
    per_thread: ThreadpoolController


def _find_libraries() -> _BlasLibraries:
    # SciPy brings its own BLAS, and is imported by the first fit.
    return _scan_libraries("scipy.linalg.lapack" in sys.modules)


@cache
def _scan_libraries(has_scipy: bool) -> _BlasLibraries:
    blas = ThreadpoolController().select(user_api="blas")
    other_layers = {library.get("threading_layer") for library in blas.info()} - {"pthreads"}
    return _BlasLibraries(
        blas.select(threading_layer=["pthreads"]), blas.select(threading_layer=list(other_layers))
    )


class _ProcessWideLimit:
    """A reference-counted limit: the first caller sets it, and the last restores the original."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._caller_count = 0
        self._original_limits: dict[str, int] = {}

    def __enter__(self) -> None:
        with self._lock:
            if not self._caller_count:
                libraries = _find_libraries().process_wide.info()
                self._original_limits = {library["prefix"]: library["num_threads"] for library in libraries}
                self._set_limits(1)
            self._caller_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._caller_count -= 1
            if not self._caller_count:
                self._set_limits(self._original_limits)

    @staticmethod
    def _set_limits(limits: int | dict[str, int]) -> None:
        controller = _find_libraries().process_wide
        controller.limit(limits=limits)
        # threadpoolctl now ignores limits from other threads, until this thread exits a `with` block.
        with controller.limit():
            pass


_process_wide_limit = _ProcessWideLimit()
register_fork_handlers(after_in_child=_process_wide_limit.reset)
register_fork_handlers(after_in_child=_scan_libraries.cache_clear)


def limit_per_thread_blas() -> AbstractContextManager[Any]:
    """Limits the libraries that have a setting for each thread. A worker thread must enter this itself."""
    return _find_libraries().per_thread.limit(limits=1)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limits all BLAS libraries to one thread. Any number of threads may be in this context at once."""
    with _process_wide_limit, limit_per_thread_blas():
        yield
