"""Tells a stalled client from a slow link.

gRPC delivers only whole messages, and many streams that share a slow link complete none for a long time.
The kernel's byte counters show that their connection still makes progress.
"""

import socket
import struct
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from time import monotonic
from urllib.parse import unquote

from lossd._protocol.address import Address
from lossd._protocol.codec import MAX_MESSAGE_BYTES
from lossd_server.service.stream import ServerStream

MIN_CONNECTION_BYTES = 16 << 10
"""What a connection must transfer within the stall timeout to count as progressing."""
_TCP_INFO = struct.Struct("120xQQ")
"""`tcpi_bytes_acked` and `tcpi_bytes_received` in `struct tcp_info` of <linux/tcp.h>."""


@dataclass(slots=True)
class _Wait:
    """A stream's wait for one message. The byte counts are those of its connection."""

    deadline: float
    checkpoint_bytes: int
    max_bytes: int
    """By this count, every stream of the connection could have transferred a message."""


class StallDetector:
    def __init__(self, streams: Collection[ServerStream], stall_timeout: float) -> None:
        self._streams, self._timeout = streams, stall_timeout
        self._waits: dict[ServerStream, _Wait] = {}
        self._sample_time = 0.0

    def abort_stalled_streams(self) -> None:
        now = monotonic()
        if now > self._sample_time + self._timeout / 8:
            self._sample_time = now
            self._extend_deadlines(now)
            for stream in self._streams:
                if stream.stall_deadline < now:
                    stream.abort_stream(
                        f"the client stalled: its stream made no progress for {self._timeout:g} s"
                    )

    def _extend_deadlines(self, now: float) -> None:
        """Restarts the timeout of each waiting stream whose connection has progressed."""
        waiting = [stream for stream in self._streams if stream.stall_deadline < inf]
        self._waits = {stream: self._waits[stream] for stream in waiting if stream in self._waits}
        if not any(stream.stall_deadline < now + self._timeout * 3 / 4 for stream in waiting):
            return
        bytes_by_peer = read_transferred_bytes()
        stream_counts = Counter(stream.caller.peer for stream in self._streams)
        for stream in waiting:
            peer, wait = stream.caller.peer, self._waits.get(stream)
            byte_count = bytes_by_peer.get(unquote(peer).partition(":")[2], 0)
            if wait is None or wait.deadline != stream.stall_deadline:
                max_bytes = byte_count + stream_counts[peer] * MAX_MESSAGE_BYTES
                wait = _Wait(stream.stall_deadline, byte_count, max_bytes)
            elif wait.checkpoint_bytes + MIN_CONNECTION_BYTES <= byte_count <= wait.max_bytes:
                wait.checkpoint_bytes = byte_count
                wait.deadline = stream.stall_deadline = now + self._timeout
            self._waits[stream] = wait


def read_transferred_bytes() -> dict[str, int]:
    """Returns the bytes sent and received on each TCP connection of this process, by the peer's address."""
    bytes_by_peer = {}
    for path in Path("/proc/self/fd").iterdir() if sys.platform == "linux" else ():
        # Some sockets are not connected TCP sockets, and gRPC may close one at any time.
        with suppress(OSError, struct.error):
            if path.is_socket():
                with socket.fromfd(int(path.name), socket.AF_INET6, socket.SOCK_STREAM) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                    host, port, *_ = connection.getpeername()
                bytes_by_peer[str(Address(host.removeprefix("::ffff:"), port))] = sum(_TCP_INFO.unpack(info))
    return bytes_by_peer
