"""Sends `evaluate` calls to a server on the same host through a pool of shared-memory connections."""

import logging
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from lossd._errors import Error
from lossd._protocol.codec import MessageEncoder
from lossd._protocol.credentials import Endpoint
from lossd._protocol.message import TensorMessage
from lossd._protocol.rpcs import GET_TICKET
from lossd._protocol.shared_memory import (
    assign_offsets,
    compute_gradient_bytes,
    find_unsupported_reason,
    write_array,
)
from lossd._requests import PreparedCall
from lossd._transport.deadline import Deadline
from lossd._transport.device_memory import DeviceTransfer
from lossd._transport.replicas import ReplicaSet
from lossd._transport.shared_memory_connection import Region, SharedMemoryConnection
from lossd._utils.buffer_pool import MIN_POOLED_BYTES, BufferPool, round_up
from lossd._utils.device_arrays import DeviceArray
from lossd._utils.fork import register_fork_handlers
from lossd._utils.locking import synchronized

if TYPE_CHECKING:
    from lossd._utils.cuda_driver import DeviceRegion

logger = logging.getLogger("lossd")

MIN_REGION_BYTES = 64 << 10
MIN_DEVICE_REGION_BYTES = 2 << 20
"""CUDA's allocation granularity."""
MAX_LEASED_REGIONS = 16
"""The regions that results may reference. Each uses file descriptors, so further results are copied."""
MAX_IDLE_REGIONS, MAX_IDLE_BYTES, MAX_IDLE_SECONDS = 32, 1 << 30, 60.0
MAX_EVENT_LOOP_COPY_BYTES = 4 << 20
HANDSHAKE_TIMEOUT_SECONDS = 2.0
RETRY_INTERVAL_SECONDS = 30.0
"""How long calls use gRPC after a failed handshake."""

_result_buffers = BufferPool()
_pools: "weakref.WeakSet[SharedMemoryPool]" = weakref.WeakSet()


class SharedMemoryPool:
    """Reuses connections between calls. A large result is a view of its region and leases it."""

    def __init__(self, endpoint: Endpoint, replicas: ReplicaSet) -> None:
        self._endpoint, self._replicas = endpoint, replicas
        self._idle: list[SharedMemoryConnection] = []
        self._leased: dict[SharedMemoryConnection, Region] = {}
        # The garbage collector appends to this, possibly on a thread that holds the lock.
        self._released: deque[SharedMemoryConnection] = deque()
        self._lock = threading.Lock()
        self._retry_time = 0.0
        self._unavailable_reason: str | None = None
        self._device_retry_times: dict[int, float] = {}
        self.device_unavailable_reason: str | None = None
        """Why the latest attempt to share GPU memory failed, if it did."""
        self._is_closed = False
        _pools.add(self)

    async def send_device_request(
        self, call: PreparedCall[Any], request: TensorMessage, deadline: Deadline
    ) -> TensorMessage | None:
        """Sends a request with scores on a GPU. Returns None if its arrays must be copied to the host."""
        scores = request.arrays.get("scores")
        if not (isinstance(scores, DeviceArray) and scores.size):
            return None
        if monotonic() < self._device_retry_times.get(scores.device_index, 0):
            return None
        try:
            transfer = DeviceTransfer(request, call.output_arrays or {})
        except (ImportError, OSError) as error:
            reason = f"CUDA's driver API is unavailable ({error}). It needs: pip install cuda-bindings"
            self._record_device_failure(scores.device_index, reason, is_expected=False)
            return None
        return await self.send_request(
            call, TensorMessage(request.header, transfer.host_arrays), deadline, transfer
        )

    async def send_request(
        self,
        call: PreparedCall[Any],
        request: TensorMessage,
        deadline: Deadline,
        transfer: DeviceTransfer | None = None,
    ) -> TensorMessage | None:
        """Returns the response, or None if the call must use gRPC. `transfer` holds the arrays on a GPU."""
        if not (self._idle or self._released or monotonic() >= self._retry_time):
            return None
        offsets, end = assign_offsets(request.arrays)
        size = max(round_up(end) + compute_gradient_bytes(request), MIN_REGION_BYTES)
        connection = self._pop_idle_connection(size, transfer) or await self._open_connection(
            size, deadline, transfer
        )
        if connection is None:
            return None
        # NumPy makes an array over a buffer the base of all its views, so `region` outlives every result.
        region = np.frombuffer(connection.region.mapping, np.uint8)
        is_leased = False
        try:
            for name, offset in offsets.items():
                if deadline.loop and end > MAX_EVENT_LOOP_COPY_BYTES:
                    await deadline.run_blocking(write_array, region, offset, request.arrays[name])
                else:
                    write_array(region, offset, request.arrays[name])
            if transfer and connection.device_region:
                request = TensorMessage(transfer.write_request(connection.device_region), request.arrays)
            connection.loop = deadline.loop
            response = await connection.send_request(call, MessageEncoder(request, offsets), deadline, region)
            may_lease = len(self._leased) < MAX_LEASED_REGIONS
            for name, array in response.arrays.items():
                if array.base is region:
                    if array.nbytes < MIN_POOLED_BYTES:
                        response.arrays[name] = array.copy("K")
                    elif may_lease and array.nbytes >= len(region) // 4:
                        is_leased = True
                    else:
                        response.arrays[name] = _result_buffers.copy(array)
            if transfer and connection.device_region:
                transfer.read_response(response, connection.device_region)
            return response
        finally:
            if is_leased:
                self._leased[connection] = connection.region
                weakref.finalize(region, self._end_lease, connection).atexit = False
            else:
                self._release_connection(connection)

    async def find_unavailable_reason(self, deadline: Deadline) -> str | None:
        """Returns why calls cannot use shared memory, or None. Attempts a handshake if none is open."""
        if not (self._idle or self._released or self._leased):
            with suppress(Error):  # A server that is shutting down issues no tickets.
                if connection := await self._open_connection(MIN_REGION_BYTES, deadline):
                    self._release_connection(connection)
        return self._unavailable_reason

    @synchronized
    def close(self) -> None:
        """Closes the sockets. A region stays mapped in this process while a result references it."""
        self._is_closed = True
        for connection in (*self._idle, *self._leased.copy(), *self._released.copy()):
            connection.close()
        self._idle.clear()
        self._released.clear()

    def detach_leased_regions(self) -> None:
        """Makes the regions of live results copy-on-write for a fork, and removes them from the pool."""
        for connection in self._leased.copy():
            # `pop` is atomic, so either this method or `_end_lease` gets the connection, never both.
            if region := self._leased.pop(connection, None):
                connection.close()
                region.remap_copy_on_write()

    @synchronized
    def _pop_idle_connection(
        self, size: int, transfer: DeviceTransfer | None
    ) -> SharedMemoryConnection | None:
        self._evict_idle_connections()
        for connection in reversed(self._idle):
            if size <= connection.size <= 2 * size and _fits_device_region(connection, transfer):
                self._idle.remove(connection)
                return connection
        return None

    async def _open_connection(
        self, size: int, deadline: Deadline, transfer: DeviceTransfer | None = None
    ) -> SharedMemoryConnection | None:
        if monotonic() < self._retry_time:
            return None
        if len(self._endpoint.addresses) > 1:
            self._record_failure("it would bypass load balancing over the addresses", is_expected=True)
            return None
        if reason := find_unsupported_reason():
            self._record_failure(reason, is_expected=sys.platform != "linux")
            return None
        channel = await self._replicas.select_channel(deadline)
        ticket = await channel.call_unary(GET_TICKET, deadline)
        if not ticket.socket:
            self._record_failure("the server does not offer it", is_expected=True)
            return None
        if size > ticket.largest_region:
            return None
        device_region = transfer and self._allocate_device_region(ticket, transfer)
        if transfer and not device_region:
            return None
        capacity = min(_round_up_capacity(size), ticket.largest_region)
        timeout = min(HANDSHAKE_TIMEOUT_SECONDS, max(deadline.remaining_seconds, 0.001))
        try:
            connection = await deadline.run_blocking(
                SharedMemoryConnection, ticket, capacity, timeout, device_region or None
            )
        except (ConnectionRefusedError, FileNotFoundError):
            reason = (
                "the server's Unix socket is unreachable. The server is on another host, "
                "or in another container without --shared-memory-socket"
            )
            self._record_failure(reason, is_expected=True)
        except OSError as error:
            reason = f"the handshake failed: {error}"
            if transfer:
                self._record_device_failure(transfer.context.device_index, reason, is_expected=False)
            else:
                self._record_failure(reason, is_expected=False)
        else:
            if transfer:
                self.device_unavailable_reason = None
            self._unavailable_reason = None
            return connection
        return None

    def _allocate_device_region(self, ticket: Any, transfer: DeviceTransfer) -> "DeviceRegion | None":
        from lossd._utils.cuda_driver import DeviceRegion

        index = transfer.context.device_index
        if ticket.device_uuid != transfer.context.uuid:
            self._record_device_failure(index, f"the server does not share cuda:{index}", is_expected=True)
            return None
        capacity = _round_up_capacity(max(transfer.region_bytes, MIN_DEVICE_REGION_BYTES))
        try:
            if capacity > ticket.max_device_region_bytes:
                raise OSError(
                    f"{capacity} bytes exceed the server's limit of {ticket.max_device_region_bytes}"
                )
            return DeviceRegion.allocate(transfer.context, capacity)
        except OSError as error:
            self._record_device_failure(index, f"a region cannot be allocated: {error}", is_expected=False)
            return None

    def _record_device_failure(self, device_index: int, reason: str, *, is_expected: bool) -> None:
        self._device_retry_times[device_index] = monotonic() + RETRY_INTERVAL_SECONDS
        if reason != self.device_unavailable_reason:
            level = logging.INFO if is_expected else logging.WARNING
            logger.log(level, "calls to %s copy GPU arrays through the host: %s", self._endpoint, reason)
        self.device_unavailable_reason = reason

    def _record_failure(self, reason: str, *, is_expected: bool) -> None:
        self._retry_time = monotonic() + RETRY_INTERVAL_SECONDS
        if reason != self._unavailable_reason:
            level = logging.INFO if is_expected else logging.WARNING
            logger.log(level, "calls to %s use gRPC instead of shared memory: %s", self._endpoint, reason)
        self._unavailable_reason = reason

    def _end_lease(self, connection: SharedMemoryConnection) -> None:
        if self._leased.pop(connection, None):
            self._release_connection(connection)

    def _release_connection(self, connection: SharedMemoryConnection) -> None:
        if self._is_closed or not connection.is_reusable:
            connection.close()
        else:
            connection.release_time = monotonic()
            self._released.append(connection)

    def _evict_idle_connections(self) -> None:
        idle = self._idle
        while self._released:
            idle.append(self._released.popleft())
        # Keep two regions of any size: a loop that holds its previous result alternates between two.
        while len(idle) > 2 and (
            len(idle) > MAX_IDLE_REGIONS
            or idle[0].release_time < monotonic() - MAX_IDLE_SECONDS
            or sum(connection.size + connection.device_size for connection in idle) > MAX_IDLE_BYTES
        ):
            idle.pop(0).close()


def _round_up_capacity(size: int) -> int:
    """Rounds up by at most 1/8, so that batches of similar size share regions."""
    return round_up(size, 1 << (size.bit_length() - 4))


def _fits_device_region(connection: SharedMemoryConnection, transfer: DeviceTransfer | None) -> bool:
    region = connection.device_region
    if transfer is None or region is None:
        return transfer is None and region is None
    size = max(transfer.region_bytes, MIN_DEVICE_REGION_BYTES)
    return region.context is transfer.context and size <= region.size <= 2 * size


def _detach_leased_regions() -> None:
    for pool in list(_pools):
        pool.detach_leased_regions()


# Another thread may receive a result between the `before` handler and the fork.
register_fork_handlers(
    before=_detach_leased_regions,
    after_in_parent=_detach_leased_regions,
    after_in_child=_detach_leased_regions,
)
