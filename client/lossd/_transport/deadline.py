"""Client-side deadlines. A read from a long-lived stream has no timeout, so a thread interrupts it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from lossd._transport.background import run_in_thread
from lossd._utils.fork import cache_per_process
from lossd._utils.locking import synchronized

MAX_TIMEOUT_SECONDS = 365 * 86400
"""Longer timeouts overflow some timers."""


class Deadline:
    """The deadline of one call. Inside a `with` block, expiry or `cancel` runs the interrupt callback.

    Attributes:
        loop: The event loop of a background call, or None if the call blocks its thread.
    """

    __slots__ = ("_interrupt", "_lock", "_watchdog", "expires_at", "is_cancelled", "loop", "timeout")

    def __init__(self, timeout: float, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.timeout, self.loop = timeout, loop
        self.expires_at = monotonic() + timeout
        self.is_cancelled = False
        self._interrupt: Callable[[], object] | None = None
        self._watchdog = _get_watchdog()
        self._lock = self._watchdog._lock

    @property
    def remaining_seconds(self) -> float:
        return 0.0 if self.is_cancelled else min(self.expires_at - monotonic(), MAX_TIMEOUT_SECONDS)

    def reset_timer(self) -> None:
        self.expires_at = monotonic() + self.timeout

    def set_interrupt(self, interrupt: Callable[[], object] | None, /) -> None:
        """Sets the callback that ends the current wait. The previous callback is not called afterwards."""
        self._interrupt = interrupt
        if self.is_cancelled:
            self.cancel()  # This also waits for another thread's `cancel`.

    @synchronized
    def cancel(self) -> None:
        self.is_cancelled = True
        if self._interrupt:
            self._interrupt()

    async def sleep(self, seconds: float) -> None:
        """Like `time.sleep`, but returns early if the deadline expires or is cancelled."""
        if self.loop:
            await self.wait_for(asyncio.sleep(seconds))
        else:
            interrupted = threading.Event()
            self.set_interrupt(interrupted.set)
            interrupted.wait(seconds)

    async def wait_for[T](self, coroutine: Coroutine[Any, Any, T]) -> T | None:
        """In a background call, returns the result of `coroutine`, or None if the deadline interrupts it."""
        assert self.loop
        task = self.loop.create_task(coroutine)
        self.set_interrupt(partial(self.loop.call_soon_threadsafe, task.cancel))
        with suppress(asyncio.CancelledError):
            return await task
        return None

    async def run_blocking[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, on a worker thread if it would otherwise block the event loop."""
        return await run_in_thread(function, *arguments) if self.loop else function(*arguments)

    def __enter__(self) -> None:
        watchdog = self._watchdog
        watchdog.deadlines.add(self)
        # Rare, because calls with equal timeouts expire in the order in which they started.
        if self.expires_at < watchdog.wake_time:
            watchdog.wake_thread()

    def __exit__(self, *exception: object) -> None:
        self._watchdog.deadlines.discard(self)


class _Watchdog:
    """A thread that cancels expired deadlines."""

    def __init__(self) -> None:
        self.deadlines: set[Deadline] = set()
        self._lock = threading.RLock()
        self._condition = threading.Condition(self._lock)
        self.wake_time = inf
        threading.Thread(target=self._run_loop, name="lossd-watchdog", daemon=True).start()

    @synchronized
    def wake_thread(self) -> None:
        self._condition.notify()

    @synchronized
    def _run_loop(self) -> None:
        while True:
            self.wake_time = self._cancel_expired()
            self._condition.wait(min(self.wake_time - monotonic(), 3600))

    def _cancel_expired(self) -> float:
        """Cancels the expired deadlines and returns the time of the next check."""
        now = monotonic()
        wake_time = self.wake_time if self.wake_time > now else inf
        self.wake_time = inf  # A deadline that is added during the scan causes another.
        for deadline in self.deadlines.copy():
            if deadline.expires_at <= now:
                self.deadlines.discard(deadline)
                deadline.cancel()
            else:
                wake_time = min(wake_time, deadline.expires_at)
        return wake_time


_get_watchdog = cache_per_process(_Watchdog)
