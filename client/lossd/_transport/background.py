"""Runs the transport's coroutines, either on the calling thread or on a shared event loop.

The transport is written once, as coroutines. Those of a synchronous call block instead of suspending, so
the call never changes thread. Background calls share one event loop, so they cost no thread each.
"""

import asyncio
import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any

from lossd._utils.fork import register_fork_handlers

_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process id. A forked child must neither use nor close its parent's loop."""
_tasks: set[asyncio.Task[Any]] = set()
"""An event loop references its tasks only weakly."""
_exit_deadlines: dict[object, float] = {}
"""The coroutines that the process finishes before it exits, as an executor finishes its work."""
register_fork_handlers(after_in_child=_exit_deadlines.clear)


def run_inline[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Returns the result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the coroutine of a synchronous call was suspended")


def get_background_loop() -> asyncio.AbstractEventLoop:
    return _loops.get(pid := os.getpid()) or _start_loop(pid)


def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    # Not `new_event_loop`, whose result an application may replace by one that does not survive a fork.
    loop = asyncio.SelectorEventLoop()
    # Two threads may both get here, and `setdefault` is atomic.
    if _loops.setdefault(pid, loop) is loop:
        threading.Thread(target=loop.run_forever, name="lossd-background", daemon=True).start()
    else:
        loop.close()
    return _loops[pid]


def start_task[T](
    coroutine: Coroutine[Any, Any, T],
    on_done: Callable[[asyncio.Task[T]], object] | None = None,
    *,
    exit_deadline: float | None = None,
) -> None:
    """Runs `coroutine` on the background loop, and then `on_done`. Thread-safe.

    With `exit_deadline`, a `time.monotonic` value, the interpreter's exit waits for both until then.
    """
    loop = get_background_loop()
    if exit_deadline is not None:
        _exit_deadlines[coroutine] = exit_deadline

    def finish_task(task: asyncio.Task[T]) -> None:
        try:
            if on_done:
                on_done(task)
        finally:
            _tasks.discard(task)
            _exit_deadlines.pop(coroutine, None)

    def create_task() -> None:
        _tasks.add(task := loop.create_task(coroutine))
        task.add_done_callback(finish_task)

    loop.call_soon_threadsafe(create_task)


async def run_in_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but also works after the main thread has ended and executors have closed."""
    try:
        future = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    except RuntimeError:
        return function(*arguments)
    return await future


@atexit.register
def _wait_for_tasks() -> None:
    if isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt):
        return
    while time.monotonic() < max(_exit_deadlines.copy().values(), default=0):
        time.sleep(0.005)
