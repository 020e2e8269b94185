"""Shares compute time among callers, by least attained service. It runs on the event loop, without locks.

Each caller has a virtual time, which advances by its share of the elapsed time while it computes. The
caller with the lowest goes first, as in start-time fair queueing (Goyal, Vin and Cheng, 1996).
"""

import asyncio
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from math import inf
from time import monotonic

from cachetools import LRUCache

MAX_LAG_SECONDS = 1.0
"""Bounds the priority that a caller accumulates while it is idle."""
MAX_CALLERS = 4096
CONTENTION_SECONDS = 0.02
"""How long after its latest call on the event loop a caller still counts as competing for it."""


class VirtualTimes:
    def __init__(self) -> None:
        self._time_by_caller: LRUCache[str, float] = LRUCache(MAX_CALLERS)
        self._max_time = 0.0

    def get_time(self, caller: str) -> float:
        return max(self._time_by_caller.get(caller, -inf), self._max_time - MAX_LAG_SECONDS)

    def add_time(self, caller: str, seconds: float) -> None:
        time = self._time_by_caller[caller] = self.get_time(caller) + seconds
        self._max_time = max(self._max_time, time)


class ThreadScheduler:
    """Grants the threads of `executor` to calls.

    Args:
        name: The prefix of the threads' names.
        thread_count: How many calls may compute at once.
        throttles: Limits a caller to one thread while a caller with a lower virtual time computes.
            Calls share the cores equally, so free threads would otherwise favour the most concurrent caller.
    """

    def __init__(self, name: str, thread_count: int, *, throttles: bool) -> None:
        self.executor = ThreadPoolExecutor(thread_count, name)
        self.waiting_count = 0
        self._thread_count, self._throttles = thread_count, throttles
        self._running: Counter[str] = Counter()
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}
        self._times, self._update_time = VirtualTimes(), monotonic()

    def request_thread(self, caller: str) -> asyncio.Future[None]:
        """Returns a future that is done once a thread is granted. `release_thread` must follow."""
        grant = asyncio.get_running_loop().create_future()
        self._queues.setdefault(caller, deque()).append(grant)
        self.waiting_count += 1
        self._advance_times()
        self._grant_threads()
        return grant

    def release_thread(self, caller: str, grant: asyncio.Future[None]) -> None:
        self._advance_times()
        if grant.done():
            self._running -= Counter([caller])
        else:
            self._dequeue_call(caller, grant)
        self._grant_threads()

    def _advance_times(self) -> None:
        start, self._update_time = self._update_time, monotonic()
        total = self._running.total()
        for caller, count in self._running.items():
            self._times.add_time(caller, (self._update_time - start) * count / total)

    def _grant_threads(self) -> None:
        running, get_time = self._running, self._times.get_time
        while self._queues and running.total() < self._thread_count:
            candidates = list(self._queues)
            if self._throttles and running:
                min_time = min(map(get_time, running))
                candidates = [
                    caller for caller in candidates if not running[caller] or get_time(caller) <= min_time
                ]
            if not candidates:
                return
            caller = min(candidates, key=lambda candidate: (running[candidate], get_time(candidate)))
            self._dequeue_call(caller, grant := self._queues[caller][0])
            running[caller] += 1
            grant.set_result(None)

    def _dequeue_call(self, caller: str, grant: asyncio.Future[None]) -> None:
        self._queues[caller].remove(grant)
        self.waiting_count -= 1
        if not self._queues[caller]:
            del self._queues[caller]


class EventLoopScheduler:
    """Shares the event loop among the calls that compute on it.

    The loop serves every ready stream in each iteration, which favours the most concurrent caller. So the
    callers that are ahead of a competing one pass a lock, one call at a time. The loop never idles for it.
    """

    def __init__(self) -> None:
        self.times = VirtualTimes()
        self._lock = asyncio.Lock()
        self._lagging_caller, self._lagging_until = "", -inf
        self.contended_until = -inf
        """`times` must be kept up to date until then. A lone caller skips that cost."""

    def must_yield(self, caller: str, now: float) -> bool:
        """Whether a call of `caller` must first await `yield_to_others`."""
        if caller != self._lagging_caller and now < self._lagging_until:
            self.contended_until = now + MAX_LAG_SECONDS
            if self.times.get_time(caller) > self.times.get_time(self._lagging_caller):
                return True
        self._lagging_caller, self._lagging_until = caller, now + CONTENTION_SECONDS
        return False

    async def yield_to_others(self) -> None:
        async with self._lock:
            await asyncio.sleep(0)
