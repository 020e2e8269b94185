"""Locking that is safe against KeyboardInterrupt."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast


def synchronized[F: Callable[..., Any]](method: F) -> F:
    """Decorator that holds `self._lock` while `method` runs. Only positional arguments are passed on.

    On CPython 3.14, a signal handler can run between `lock.__enter__()` and the body of a `with`
    statement. If it raises, the lock is never released.
    """

    @wraps(method)
    def call_with_lock(self: Any, *args: Any) -> Any:
        lock = self._lock
        acquired: list[bool] = []
        try:
            # One C call acquires the lock and records that, so no signal handler can run in between.
            acquired.extend(map(lock.acquire, (True,)))
            return method(self, *args)
        finally:
            if acquired:
                lock.release()

    return cast(F, call_with_lock)
