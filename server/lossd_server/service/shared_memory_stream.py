"""A session whose tensors are in a client's shared-memory region and whose messages use a Unix socket.

The client can modify the region at any time. The engine copies everything that it uses as an index or
caches, so such a client can only corrupt its own response.
"""

import asyncio
import mmap
import os
import socket
from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from lossd._protocol.codec import MAX_HEADER_BYTES, MessageDecoder, MessageEncoder, ParsedHeader
from lossd._protocol.framing import FAILURE, encode_field
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd._protocol.shared_memory import (
    LENGTH_PREFIX,
    MAX_SPIN_SECONDS,
    assign_offsets,
    pop_message,
    write_array,
)
from lossd._utils.buffer_pool import CACHE_LINE_BYTES
from lossd_server.backends.base import Array
from lossd_server.service.authentication import Caller
from lossd_server.service.device_region import find_gradient_offset
from lossd_server.service.dispatcher import Dispatcher
from lossd_server.service.stream import ServerStream

_receive_buffer = memoryview(bytearray(MAX_HEADER_BYTES))
"""Shared by all streams, since the event loop reads one socket at a time."""


class MappedRegions(NamedTuple):
    mapping: mmap.mmap
    host: np.ndarray
    """The bytes of `mapping`."""
    device: Array | None


class SharedMemoryStream(ServerStream, asyncio.BufferedProtocol):
    transport = "shared_memory"
    region: np.ndarray

    def __init__(self, regions: MappedRegions, caller: Caller, stall_timeout: float) -> None:
        super().__init__(Method.EVALUATE, caller, stall_timeout)
        self.region, self.device_region = regions.host, regions.device
        self.stall_deadline = inf
        self._mapping = regions.mapping
        self._received = bytearray()
        self._region_address = regions.host.ctypes.data
        self._loop = asyncio.get_running_loop()
        self._socket_event = self._loop.create_future()
        """Cheaper than an `asyncio.Event`."""
        self._is_write_paused = False
        self._socket_transport: Any = None

    async def serve_calls(self, connection: socket.socket, dispatcher: Dispatcher) -> None:
        self._socket_transport, _ = await self._loop.connect_accepted_socket(lambda: self, connection)
        self._socket_transport.set_write_buffer_limits(0)
        idle_regions = dispatcher.evictor.idle_regions
        should_spin = False
        try:
            while True:
                spin_deadline = monotonic() + MAX_SPIN_SECONDS
                while should_spin and not self._received and monotonic() < spin_deadline:
                    os.sched_yield()
                    await asyncio.sleep(0)
                first_message = await self.read_message()
                should_spin = monotonic() < spin_deadline
                idle_regions.pop(self._mapping, None)
                if failure := await dispatcher.handle_call(self, first_message):
                    message = failure.SerializeToString()
                    await self.send_messages([encode_field(FAILURE, message)])
                idle_regions[self._mapping] = None
                if self._received:
                    # Yield, or a client that pipelines its calls would monopolize the event loop.
                    await asyncio.sleep(0)
        finally:
            idle_regions.pop(self._mapping, None)
            self._socket_transport.abort()
            # The region is unmapped with its last view, which a cancelled call's thread may still hold.
            del self._mapping, self.region, self.device_region

    async def read_message(self) -> bytes:
        while not self._received or (message := pop_message(self._received)) is None:
            self._socket_event = self._loop.create_future()
            await self._socket_event
        return message

    async def write_message(self, message: bytes) -> None:
        self._socket_transport.write(LENGTH_PREFIX.pack(len(message)) + message)
        while self._is_write_paused:
            self._socket_event = self._loop.create_future()
            await self._socket_event

    def expects_message(self, decoder: MessageDecoder) -> bool:
        return False

    def get_gradient_buffer(self, parsed: ParsedHeader) -> np.ndarray | None:
        tensors = [
            (tensor, tensor.region_offset) for tensor in parsed.tensors if tensor.region_offset is not None
        ]
        return self.region[find_gradient_offset(tensors, CACHE_LINE_BYTES) :]

    def encode_response(self, response: TensorMessage) -> Iterable[bytes]:
        """Writes the arrays that fit into the region. The others are sent as chunks."""
        region, arrays = self.region, dict(response.arrays)
        offsets, start = {}, 0
        if "dzdx" in arrays and np.may_share_memory(arrays["dzdx"], region):
            dzdx = arrays.pop("dzdx")
            offsets["dzdx"] = dzdx.ctypes.data - self._region_address
            start = offsets["dzdx"] + dzdx.nbytes
        if arrays:
            for name, offset in assign_offsets(arrays, start, len(region))[0].items():
                write_array(region, offset, arrays[name])
                offsets[name] = offset
        return MessageEncoder(response, offsets).iterate_messages(combine=True)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _receive_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += _receive_buffer[:nbytes]
        if not self._socket_event.done():
            self._socket_event.set_result(None)
        if len(self._received) > 2 * MAX_HEADER_BYTES:
            self._socket_transport.abort()

    def pause_writing(self) -> None:
        self._is_write_paused = True

    def resume_writing(self) -> None:
        self._is_write_paused = False
        if not self._socket_event.done():
            self._socket_event.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.task.cancel()
