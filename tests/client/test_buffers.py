"""The buffer pool of the client and the server."""

import signal
import sys
import weakref
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from lossd._utils import buffer_pool, locking
from lossd._utils.buffer_pool import BufferPool

SIZE = 1 << 20


def make_tracked_pool():
    """Returns a pool and a function that counts its live buffers."""
    blocks = []

    def allocate(size):
        blocks.append(weakref.ref(block := np.empty(size, np.uint8)))
        return block

    return BufferPool(allocate=allocate), lambda: sum(block() is not None for block in blocks)


def test_buffer_is_reused_only_after_last_view_is_deleted():
    pool, count_live_buffers = make_tracked_pool()
    view = pool.acquire_buffer(SIZE).view(np.float32)[::2]
    assert not np.may_share_memory(view, pool.acquire_buffer(SIZE))
    del view
    leases = pool.acquire_buffer(SIZE), pool.acquire_buffer(SIZE - 100)
    assert count_live_buffers() == len(leases)


def test_idle_buffers_respect_limit_and_expire(monkeypatch):
    pool, count_live_buffers = make_tracked_pool()
    leases = [pool.acquire_buffer(SIZE) for _ in range(4)]
    pool.set_idle_limit(2 * SIZE)
    leases.clear()
    pool.evict_idle_buffers()
    assert count_live_buffers() == 2
    monkeypatch.setattr(buffer_pool, "MAX_IDLE_SECONDS", -1)
    pool.evict_idle_buffers()
    assert count_live_buffers() == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_after_any_call_leaves_the_pool_unlocked():
    def interrupt(frame, event, argument):
        if event == "c_return" and frame.f_code.co_filename in (buffer_pool.__file__, locking.__file__):
            returned.append(argument)
            if len(returned) == interrupt_index:
                raise KeyboardInterrupt

    for interrupt_index in count(1):
        pool, returned = BufferPool(), []
        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            pool.acquire_buffer(SIZE)
        sys.setprofile(None)
        assert not pool._lock.locked()
        if len(returned) < interrupt_index:
            break
    assert interrupt_index > 10


def test_real_signal_leaves_pool_unlocked():
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(2000):
            pool = BufferPool()
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 2e-5 + attempt * 1e-8)
                for _ in range(10_000):
                    pool.evict_idle_buffers()
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert not pool._lock.locked()
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
