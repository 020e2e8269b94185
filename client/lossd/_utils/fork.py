"""Fork handling for locks, threads and connections, none of which a child process can inherit."""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import monotonic, sleep


def register_fork_handlers(**handlers: Callable[[], object]) -> None:
    """Passes `before`, `after_in_parent` and `after_in_child` to `os.register_at_fork`, if fork exists."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def cache_per_process[T](factory: Callable[[], T]) -> Callable[[], T]:
    """Decorator that caches the result of `factory`. A forked child calls `factory` again."""
    get_instance = cache(factory)
    register_fork_handlers(after_in_child=get_instance.cache_clear)
    return get_instance


def wait_for_native_threads(timeout: float) -> None:
    """Waits until every thread that Python did not start is blocked. Has no effect without /proc."""
    deadline = monotonic() + timeout
    previous_states = None
    while monotonic() < deadline:
        states = _read_native_thread_states()
        # The threads are read one by one, so only two equal snapshots prove that none woke another.
        if states == previous_states and all(state == "S" for state, _ in states.values()):
            return
        previous_states = states
        sleep(0.0002)


def _read_native_thread_states() -> dict[str, tuple[str, str]]:
    """Returns the scheduler state and the number of voluntary context switches, by thread id."""
    python_thread_ids = {str(thread.native_id) for thread in threading.enumerate()}
    python_thread_ids.add(str(threading.get_native_id()))
    states = {}
    for directory in Path("/proc/self/task").glob("*"):
        if directory.name not in python_thread_ids:
            with suppress(OSError):  # The thread has exited.
                status = dict(
                    re.findall(r"^(\w+):\s+(\w+)", (directory / "status").read_text(), re.MULTILINE)
                )
                states[directory.name] = status["State"], status.get("voluntary_ctxt_switches", "")
    return states
