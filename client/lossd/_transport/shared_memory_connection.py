"""A shared-memory region and the Unix socket that registered it with the server.

Tensors are stored in the region and session messages are sent on the socket. Closing the socket cancels
the current call and makes the server unmap the region.
"""

import asyncio
import ctypes
import mmap
import os
import select
import socket
import weakref
from contextlib import ExitStack, suppress
from hmac import compare_digest
from time import monotonic
from typing import TYPE_CHECKING

from lossd._errors import Unavailable
from lossd._protocol import shared_memory
from lossd._protocol.shared_memory import (
    ACCEPTED,
    F_SEAL_GROW,
    F_SEAL_SHRINK,
    LENGTH_PREFIX,
    MAX_SPIN_SECONDS,
    SECRET_BYTES,
    pop_message,
    wait_until_readable,
)
from lossd._transport.message_stream import ClientStream
from lossd._utils.fork import register_fork_handlers
from lossd.v1.service_pb2 import GetTicketResponse

if TYPE_CHECKING:
    from lossd._utils.cuda_driver import DeviceRegion

RECEIVE_BYTES = 64 << 10
_MAP_FIXED = 0x10
"""From <sys/mman.h>. The `mmap` module does not export it."""

_connections: "weakref.WeakSet[SharedMemoryConnection]" = weakref.WeakSet()


class Region:
    """A mapped memfd that is fully allocated and sealed against resizing."""

    def __init__(self, size: int) -> None:
        self.descriptor = shared_memory.create_memfd()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.posix_fallocate(self.descriptor, 0, size)
        shared_memory.add_seals(self.descriptor, F_SEAL_SHRINK | F_SEAL_GROW)
        self.mapping = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def remap_copy_on_write(self) -> None:
        """Makes this process's later writes private. The address and the contents do not change."""
        remap = shared_memory.load_libc()["mmap"]
        remap.restype = ctypes.c_void_p
        remap.argtypes = (
            ctypes.c_void_p,
            ctypes.c_size_t,
            ctypes.c_int,
            ctypes.c_int,
            ctypes.c_int,
            ctypes.c_long,
        )
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if remap(address, len(self.mapping), protection, flags, self.descriptor, 0) != address:
            raise shared_memory.build_libc_error("mmap")


class SharedMemoryConnection(ClientStream):
    """Performs the handshake of docs/protocol.md for a region of `size` bytes, or raises `OSError`.

    The server maps `device_region` too, if there is one.
    """

    release_time = 0.0
    loop: asyncio.AbstractEventLoop | None = None
    """Set for a background call, which must not block it."""

    def __init__(
        self,
        ticket: GetTicketResponse,
        size: int,
        timeout: float,
        device_region: "DeviceRegion | None" = None,
    ) -> None:
        self.size, self.device_region = size, device_region
        self._socket = socket.socket(socket.AF_UNIX)
        self._received = bytearray()
        self._poller, self._should_spin = select.poll(), False
        self._poller.register(self._socket, select.POLLIN)
        self.close = weakref.finalize(self, self._socket.close)
        self.close.atexit = False
        _connections.add(self)
        try:
            self._socket.settimeout(timeout)
            self._socket.connect(ticket.socket)
            self._socket.sendall(ticket.ticket, socket.MSG_NOSIGNAL)
            if not compare_digest(self._socket.recv(SECRET_BYTES), ticket.proof):
                raise ConnectionError("the listener on the socket did not send the server's proof")
            self.region = Region(size)
            self._send_descriptors()
            if self._socket.recv(1) != ACCEPTED:
                raise ConnectionError("the server rejected the region; its log has the reason")
            self._socket.settimeout(None)
        except BaseException:
            self.close()
            raise

    @property
    def device_size(self) -> int:
        return self.device_region.size if self.device_region else 0

    def _send_descriptors(self) -> None:
        payload, descriptors = ACCEPTED, [self.region.descriptor]
        with ExitStack() as cleanup:
            if self.device_region:
                payload += shared_memory.DEVICE_REGION_SIZE.pack(self.device_region.size)
                descriptors.append(self.device_region.export_descriptor())
                cleanup.callback(os.close, descriptors[-1])
            socket.send_fds(self._socket, [payload], descriptors, socket.MSG_NOSIGNAL)

    def send_message(self, message: bytes) -> None:
        # This does not block: the socket's buffer is empty, and larger than a header.
        try:  # noqa: SIM105
            self._socket.sendall(LENGTH_PREFIX.pack(len(message)) + message, socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass  # `receive_message` reports it.

    async def receive_message(self) -> bytes:
        while not self._received or (message := pop_message(self._received)) is None:
            spin_deadline = monotonic() + MAX_SPIN_SECONDS
            if self.loop:
                await wait_until_readable(self._socket)
            elif self._should_spin:
                while not self._poller.poll(0) and monotonic() < spin_deadline:
                    os.sched_yield()
            try:
                data = self._socket.recv(RECEIVE_BYTES)
            except ConnectionError:
                data = b""
            if not data:
                raise Unavailable("the server closed the connection")
            self._received += data
            self._should_spin = monotonic() < spin_deadline
        return message

    def abort(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def detach_after_fork(self) -> None:
        """Releases a child's copies of the region and the socket."""
        vars(self).pop("region", None)
        if self.close.detach():
            os.close(self._socket.detach())


def _detach_connections() -> None:
    for connection in list(_connections):
        connection.detach_after_fork()


register_fork_handlers(after_in_child=_detach_connections)
