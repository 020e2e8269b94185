"""Accepts shared-memory connections from clients on this host. A single-use ticket authenticates each."""

import asyncio
import errno
import logging
import mmap
import os
import secrets
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from cachetools import TTLCache

from lossd import Error
from lossd._protocol.shared_memory import (
    ACCEPTED,
    DEVICE_REGION_SIZE,
    F_SEAL_FUTURE_WRITE,
    F_SEAL_SHRINK,
    SECRET_BYTES,
    add_seals,
    get_seals,
    wait_until_readable,
)
from lossd.v1.service_pb2 import GetTicketResponse
from lossd_server.service.authentication import Caller
from lossd_server.service.dispatcher import Dispatcher
from lossd_server.service.shared_memory_stream import MappedRegions, SharedMemoryStream

logger = logging.getLogger(__name__)

TICKET_LIFETIME_SECONDS = 10.0
MAX_TICKETS = 4096
MAX_CONCURRENT_HANDSHAKES = 128


class _Ticket(NamedTuple):
    proof: bytes
    caller: Caller


class SharedMemoryListener:
    """Listens on the Unix socket `path`, or on an abstract socket if `path` is None."""

    def __init__(
        self, dispatcher: Dispatcher, path: Path | None, max_region_bytes: int, stall_timeout: float
    ) -> None:
        self._dispatcher, self._max_region_bytes, self._stall_timeout = (
            dispatcher,
            max_region_bytes,
            stall_timeout,
        )
        self._path = path and path.absolute()
        self._address = os.fsencode(self._path or f"\0lossd-{secrets.token_hex(16)}")
        self._tickets: TTLCache[bytes, _Ticket] = TTLCache(MAX_TICKETS, TICKET_LIFETIME_SECONDS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._handshake_semaphore = asyncio.Semaphore(MAX_CONCURRENT_HANDSHAKES)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._bind_socket()
        except OSError as error:
            self._listener.close()
            raise Error(f"cannot listen on {path} for shared memory: {error.strerror or error}") from error
        self._tasks.add(asyncio.create_task(self._accept_connections()))

    def issue_ticket(self, caller: Caller) -> GetTicketResponse:
        ticket, proof = secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(SECRET_BYTES)
        self._tickets[ticket] = _Ticket(proof, caller)
        backend = self._dispatcher.backend
        return GetTicketResponse(
            socket=self._address,
            ticket=ticket,
            proof=proof,
            largest_region=self._max_region_bytes,
            device_uuid=backend.device_uuid,
            max_device_region_bytes=backend.device_memory if backend.device_uuid else 0,
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()
        if self._path:
            self._path.unlink(missing_ok=True)

    def _bind_socket(self) -> None:
        if self._path and self._path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(self._address) == errno.ECONNREFUSED:
                    self._path.unlink()  # A killed server left this file.
        self._listener.bind(self._address)
        if self._path:
            self._path.chmod(0o666)  # Any user may connect; the ticket authenticates the client.
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    async def _accept_connections(self) -> None:
        while await self._handshake_semaphore.acquire():
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # The process is temporarily out of file descriptors.
                self._handshake_semaphore.release()
                await asyncio.sleep(0.1)
            else:
                self._tasks.add(task := asyncio.create_task(self._serve_connection(connection)))
                task.add_done_callback(self._tasks.discard)

    async def _serve_connection(self, connection: socket.socket) -> None:
        # A cancelled task would retain its traceback, which references the region.
        with connection, suppress(OSError, ValueError, asyncio.CancelledError):
            try:
                async with asyncio.timeout(self._stall_timeout):
                    ticket, regions = await self._perform_handshake(connection)
            except (OSError, ValueError) as error:
                logger.info("shared-memory handshake failed", extra={"details": repr(error)})
                return
            finally:
                self._handshake_semaphore.release()
            stream = SharedMemoryStream(regions, ticket.caller, self._stall_timeout)
            del regions  # The stream decides when they are unmapped.
            if self._dispatcher.add_stream(stream) is None:
                try:
                    connection.sendall(ACCEPTED)
                    await stream.serve_calls(connection, self._dispatcher)
                finally:
                    self._dispatcher.streams.discard(stream)

    async def _perform_handshake(self, connection: socket.socket) -> tuple[_Ticket, MappedRegions]:
        await wait_until_readable(connection)
        ticket = self._tickets.pop(connection.recv(SECRET_BYTES), None)
        if ticket is None:
            raise PermissionError("the ticket is unknown, used or expired")
        connection.sendall(ticket.proof)
        await wait_until_readable(connection)
        payload, descriptors, _, _ = socket.recv_fds(connection, 1 + DEVICE_REGION_SIZE.size, 2)
        if self._dispatcher.backend.uses_host_memory:
            return ticket, self._map_regions(payload, descriptors)
        # Pinning and mapping are too slow for the event loop. If cancelled, the descriptors still close.
        return ticket, await asyncio.shield(asyncio.to_thread(self._map_regions, payload, descriptors))

    def _map_regions(self, payload: bytes, descriptors: list[int]) -> MappedRegions:
        """Maps the memfd and any GPU memory that a client sent, and closes `descriptors`."""
        backend = self._dispatcher.backend
        with ExitStack() as cleanup:
            for descriptor in descriptors:
                cleanup.callback(os.close, descriptor)
            if (len(payload), len(descriptors)) not in ((1, 1), (1 + DEVICE_REGION_SIZE.size, 2)):
                raise ValueError(f"received {len(descriptors)} descriptors with {len(payload)} bytes")
            mapping, device_region = self._map_region(descriptors[0]), None
            if len(descriptors) == 2:
                (size,) = DEVICE_REGION_SIZE.unpack(payload[1:])
                max_size = backend.device_memory if backend.device_uuid else 0
                if not 0 < size <= max_size:
                    raise ValueError(f"the GPU region has {size} bytes, expected 1 to {max_size}")
                device_region = backend.map_device_region(descriptors[1], size)
            return MappedRegions(mapping, backend.register_host_region(mapping), device_region)

    def _map_region(self, descriptor: int) -> mmap.mmap:
        """Maps a region after verifying that its pages cannot be removed or charged to the server."""
        if not get_seals(descriptor) & F_SEAL_SHRINK:
            # Accessing a truncated region would raise SIGBUS.
            raise ValueError("the region lacks F_SEAL_SHRINK")
        if not 0 < (size := os.fstat(descriptor).st_size) <= self._max_region_bytes:
            raise ValueError(f"the region has {size} bytes, expected 1 to {self._max_region_bytes}")
        mapping = mmap.mmap(descriptor, size)
        # This seal also forbids punching holes.
        add_seals(descriptor, F_SEAL_FUTURE_WRITE)
        if os.fstat(descriptor).st_blocks * 512 < size:
            raise ValueError("the region is not fully allocated")
        return mapping
