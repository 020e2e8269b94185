"""Admission control: decides when a call may allocate its memory. It runs on the event loop, without locks.

The queue is round-robin over callers and FIFO for each caller. Large calls cannot use a reserve that is kept
for small calls. A call may overtake the queue if that does not delay the first queued call (backfilling), or
if it is short and the first call has to wait for a long one in any case.
"""

import asyncio
from bisect import insort
from collections import Counter
from dataclasses import dataclass
from itertools import count
from time import monotonic

from lossd import InvalidInput, Overloaded
from lossd_server.service.byte_size import format_byte_size

MAX_RESERVE_BYTES = 64 << 20
MIN_QUEUE_CAPACITY_BYTES = 4 << 20
LONG_CALL_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class MemoryReservation:
    """The memory of one call, requested or granted."""

    host_bytes: int
    device_bytes: int
    caller: str
    buffered_bytes: int
    """The data that the client has sent or may send, which stays in memory while the call is queued."""
    is_long: bool = False
    """Whether the call is expected to take long. Any call counts as long after `LONG_CALL_SECONDS`."""
    start_time: float = 0.0
    sequence_number: int = 0
    queue_round: int = 0
    """The queue is served in rounds of one call per caller."""
    is_small: bool = False
    granted_future: asyncio.Future[None] | None = None
    """Set only if the call was queued."""


class MemoryBudget:
    """Accounts for host or device memory, in bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reserve = min(limit // 8, MAX_RESERVE_BYTES)
        self.used = 0
        self._used_by_large_calls = 0

    def get_limit(self, is_small: bool) -> int:
        return self.limit if is_small else self.limit - self.reserve

    def has_capacity(self, size: int, is_small: bool) -> bool:
        if self.used + size > self.limit:
            return False
        # A single large call may use the reserve.
        if is_small or not self._used_by_large_calls:
            return True
        return self._used_by_large_calls + size <= self.get_limit(is_small)

    def add_usage(self, size: int, is_small: bool) -> None:
        self.used += size
        if not is_small:
            self._used_by_large_calls += size


class AdmissionController:
    """Grants or queues memory reservations. `queue_limit` counts calls; the other limits are bytes."""

    def __init__(self, host_limit: int, device_limit: int, queue_limit: int) -> None:
        self.host, self.device = MemoryBudget(host_limit), MemoryBudget(device_limit)
        self.waiting: list[MemoryReservation] = []
        self.running: set[MemoryReservation] = set()
        self._queue_limit = queue_limit
        self._queue_capacity_bytes = max(host_limit // 16, MIN_QUEUE_CAPACITY_BYTES)
        self._sequence_numbers = count()

    def check_limits(self, host_bytes: int, device_bytes: int) -> None:
        """Raises `InvalidInput` for a call that exceeds a limit even on an idle server."""
        if host_bytes <= self.host.limit and device_bytes <= self.device.limit:
            return
        for size, budget, name in (
            (host_bytes, self.host, "memory"),
            (device_bytes, self.device, "GPU memory"),
        ):
            if size > budget.limit:
                raise InvalidInput(
                    f"the call needs {format_byte_size(size)} of {name}, but the server's memory limit is "
                    f"{format_byte_size(budget.limit)}. Send fewer rows or a smaller head, "
                    "or raise --memory-limit"
                )

    def reserve_memory(self, reservation: MemoryReservation) -> None:
        """Grants `reservation`, or queues it and sets its `granted_future`. `release_memory` must follow."""
        reservation.sequence_number = next(self._sequence_numbers)
        reservation.is_small = (
            reservation.host_bytes <= self.host.reserve // 2
            and reservation.device_bytes <= self.device.reserve // 2
        )
        if self._can_start(reservation):
            self._grant_memory(reservation)
            return
        reservation.granted_future = asyncio.get_running_loop().create_future()
        # New callers join after the current round, so that a series of them cannot starve later rounds.
        predecessors = self.waiting[:1] + [
            queued for queued in self.waiting if queued.caller == reservation.caller
        ]
        reservation.queue_round = predecessors[-1].queue_round + 1 if predecessors else 0
        insort(self.waiting, reservation, key=lambda queued: queued.queue_round)
        while (
            len(self.waiting) > self._queue_limit
            or sum(queued.buffered_bytes for queued in self.waiting) > self._queue_capacity_bytes
        ):
            self._reject_queued_call()

    def release_memory(self, reservation: MemoryReservation) -> None:
        """Releases or dequeues `reservation`, and starts the queued calls that now fit."""
        if reservation in self.running:
            self.running.remove(reservation)
            self.host.add_usage(-reservation.host_bytes, reservation.is_small)
            if reservation.device_bytes:
                self.device.add_usage(-reservation.device_bytes, reservation.is_small)
        elif reservation in self.waiting:
            self.waiting.remove(reservation)
        if self.waiting:
            self.start_queued_calls()

    def start_queued_calls(self) -> None:
        for queued in self.waiting.copy():
            if queued.granted_future and not queued.granted_future.done() and self._can_start(queued):
                self.waiting.remove(queued)
                self._grant_memory(queued)
                queued.granted_future.set_result(None)

    def _can_start(self, reservation: MemoryReservation) -> bool:
        is_small = reservation.is_small
        if not (
            self.host.has_capacity(reservation.host_bytes, is_small)
            and self.device.has_capacity(reservation.device_bytes, is_small)
        ):
            return False
        if not self.waiting or (first := self.waiting[0]) is reservation:
            return True
        # Once its predecessors have ended, the first queued call must fit together with all that overtook it.
        concurrent = [first, reservation]
        concurrent += [call for call in self.running if call.sequence_number > first.sequence_number]
        host_bytes = sum(call.host_bytes for call in concurrent)
        device_bytes = sum(call.device_bytes for call in concurrent)
        if host_bytes <= self.host.get_limit(is_small) and device_bytes <= self.device.get_limit(is_small):
            return True
        return not reservation.is_long and self._waits_for_long_calls(first)

    def _waits_for_long_calls(self, queued: MemoryReservation) -> bool:
        """Whether `queued` cannot start until a long call ends. Only its finitely many predecessors count."""
        max_start_time = monotonic() - LONG_CALL_SECONDS
        calls = [queued] + [
            call
            for call in self.running
            if call.sequence_number < queued.sequence_number
            and (call.is_long or call.start_time < max_start_time)
        ]
        return (
            sum(call.host_bytes for call in calls) > self.host.limit
            or sum(call.device_bytes for call in calls) > self.device.limit
        )

    def _grant_memory(self, reservation: MemoryReservation) -> None:
        reservation.start_time = monotonic()
        self.running.add(reservation)
        self.host.add_usage(reservation.host_bytes, reservation.is_small)
        if reservation.device_bytes:
            self.device.add_usage(reservation.device_bytes, reservation.is_small)

    def _reject_queued_call(self) -> None:
        """Rejects the newest call of the caller that has the most queued calls."""
        call_counts = Counter(queued.caller for queued in self.waiting)
        rejected = max(self.waiting, key=lambda queued: (call_counts[queued.caller], queued.sequence_number))
        self.waiting.remove(rejected)
        if rejected.granted_future and not rejected.granted_future.done():
            error = Overloaded(f"the queue is full, with {len(self.waiting)} calls waiting")
            rejected.granted_future.set_exception(error)
