"""A gRPC channel to one server, which reuses `EvaluateSession` streams between calls."""

import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from time import monotonic, sleep
from typing import Any

import grpc
import numpy as np

from lossd._protocol.address import Address
from lossd._protocol.codec import CHUNK_BYTES, MessageEncoder
from lossd._protocol.credentials import Endpoint
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd._protocol.rpcs import KEEPALIVE_MS, RPCS, SERVICE, TRANSFER_OPTIONS, Rpc
from lossd._requests import PreparedCall
from lossd._transport.deadline import Deadline
from lossd._transport.grpc_core import (
    FORK_TIMEOUT_SECONDS,
    CoreChannel,
    GrpcStream,
    grpc_users,
    start_grpc_thread,
)
from lossd._utils.fork import register_fork_handlers
from lossd._utils.locking import synchronized

MAX_SESSION_SECONDS = 1.0
"""A session is bound to one server, so it is reopened at this interval to let load balancers move it."""

_CHANNEL_OPTIONS = TRANSFER_OPTIONS | {
    "grpc.service_config_disable_resolution": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # gRPC does not retry requests above 256 KiB.
    "grpc.enable_retries": 0,
    # A forked child must not reuse its parent's connection.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.max_receive_message_length": -1,
    "grpc.keepalive_time_ms": KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.ping_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.max_pings_without_data": 0,
}

_channels: "weakref.WeakSet[GrpcChannel]" = weakref.WeakSet()
_fork_lock = threading.Lock()
"""Prevents new calls from starting during a fork."""
_is_forking = threading.Event()


class GrpcChannel:
    """Sends calls to the replica of `endpoint` at `address`, without retries. Thread-safe.

    Attributes:
        active_streams: Those that carry a call.
        request_time: When the latest call started.
        response_time: When the latest call succeeded.
    """

    _lock = _fork_lock

    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        self.address = address
        self.active_streams: set[GrpcStream] = set()
        self.request_time = self.response_time = monotonic()
        self._metadata = (("authorization", f"Bearer {endpoint.token}"),) if endpoint.token else ()
        self._channel = _open_channel(endpoint, address)
        self.poll_state = self._channel.poll_state
        self._idle_sessions: tuple[deque[GrpcStream], deque[GrpcStream]] = deque(), deque()
        """Those of synchronous calls, and those of background calls."""
        self._is_closed = False
        _channels.add(self)

    async def call_unary(
        self, rpc: Rpc, deadline: Deadline, timeout: float | None = None, service: str = SERVICE
    ) -> Any:
        """Sends an empty request and returns the parsed response. `timeout` shortens the deadline."""
        await _wait_for_fork(deadline)
        timeout = deadline.remaining_seconds if timeout is None else min(timeout, deadline.remaining_seconds)
        stream = self._acquire_stream(f"/{service}/{rpc.name}", deadline, timeout)
        try:
            stream.is_reusable = False
            deadline.set_interrupt(stream.abort)
            stream.send_messages([b""], end_stream=True)
            message = await stream.receive_message()
            stream.is_reusable, self.response_time = True, monotonic()
            return rpc.response.FromString(message)
        finally:
            deadline.set_interrupt(None)
            self.active_streams.discard(stream)
            stream.close()

    async def send_request(
        self, call: PreparedCall[Any], request: TensorMessage, deadline: Deadline
    ) -> TensorMessage:
        if call.method is Method.INFO:
            return TensorMessage(await self.call_unary(RPCS[call.method], deadline), {})
        if deadline.loop:
            await _wait_for_fork(deadline)
        sessions = self._idle_sessions[deadline.loop is not None] if call.method is Method.EVALUATE else None
        stream = self._acquire_stream(f"/{SERVICE}/{RPCS[call.method].name}", deadline, None, sessions)
        try:
            response = await stream.send_request(call, MessageEncoder(request), deadline)
            self.response_time = monotonic()
            return response
        finally:
            self.active_streams.discard(stream)
            if sessions is not None and stream.is_reusable:
                sessions.append(stream)
                if self._is_closed:
                    self.abort_idle_sessions()
            else:
                stream.close(half_close=sessions is not None)

    def abort_idle_sessions(self) -> None:
        for sessions in self._idle_sessions:
            with suppress(IndexError):
                while stream := sessions.pop():
                    stream.is_reusable = False
                    stream.close()

    def close(self) -> threading.Thread:
        """Fails the active calls. The returned thread ends once gRPC has finished its pending writes."""
        self._is_closed = True
        self.abort_idle_sessions()
        return start_grpc_thread(self._channel.close)

    @synchronized
    def _acquire_stream(
        self, path: str, deadline: Deadline, timeout: float | None, sessions: deque[GrpcStream] | None = None
    ) -> GrpcStream:
        now = self.request_time = monotonic()
        try:
            while (stream := (sessions or deque()).popleft()).start_time < now - MAX_SESSION_SECONDS:
                stream.close(half_close=True)
        except IndexError:
            stream = GrpcStream(self._channel, path, self._metadata, deadline.loop, timeout)
        self.active_streams.add(stream)
        return stream


def uses_proxy(endpoint: Endpoint) -> bool:
    # Ignore http_proxy, which would route calls within a cluster through a web proxy.
    return "grpc_proxy" in os.environ and not endpoint.addresses[0].is_loopback


@cache
def _raise_malloc_thresholds() -> None:
    """Keeps glibc from returning each message's buffers to the system. Page faults double a call's time.

    Freeing a mapped block raises its dynamic thresholds (mallopt(3)), as any large NumPy temporary would.
    """
    np.empty(16 * CHUNK_BYTES, np.uint8)


def _open_channel(endpoint: Endpoint, address: Address) -> CoreChannel:
    _raise_malloc_thresholds()
    first_address = endpoint.addresses[0]
    scheme = "dns:///" if address.ip is None or uses_proxy(endpoint) else f"ipv{address.ip.version}:"
    options: dict[str, Any] = _CHANNEL_OPTIONS | {
        "grpc.enable_http_proxy": int(uses_proxy(endpoint)),
        "grpc.default_authority": str(first_address),
    }
    credentials = None
    if tls := endpoint.tls:
        # gRPC sends this name as SNI, which must have no port (RFC 6066).
        options["grpc.ssl_target_name_override"] = tls.server_name or first_address.host
        options["grpc.default_authority"] = tls.server_name or str(first_address)
        pems: Any = tls.ca, tls.key, tls.cert
        credentials = grpc.ssl_channel_credentials(*pems)
    return CoreChannel(f"{scheme}{address}", options, credentials)


async def _wait_for_fork(deadline: Deadline) -> None:
    """Keeps the event loop from blocking on `_fork_lock`, since the fork waits for the loop's calls."""
    while _is_forking.is_set():
        await deadline.sleep(0.001)


def _drain_rpcs_before_fork() -> None:
    """gRPC skips its fork handlers if a thread is inside it."""
    _fork_lock.acquire()
    _is_forking.set()
    deadline = monotonic() + FORK_TIMEOUT_SECONDS
    while grpc_users and monotonic() < deadline:
        for channel in list(_channels):
            channel.abort_idle_sessions()
        sleep(0.001)


def _resume_after_fork() -> None:
    _is_forking.clear()
    _fork_lock.release()


def _reset_after_fork() -> None:
    _channels.clear()
    grpc_users.clear()
    _resume_after_fork()


register_fork_handlers(
    before=_drain_rpcs_before_fork, after_in_parent=_resume_after_fork, after_in_child=_reset_after_fork
)
