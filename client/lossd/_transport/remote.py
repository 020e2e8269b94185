"""The transport of `Client`: selects shared memory or gRPC, and retries until the deadline."""

import asyncio
import sys
import threading
import weakref
from inspect import currentframe
from random import SystemRandom
from time import monotonic
from traceback import walk_stack
from typing import Any, Self

from lossd._errors import DeadlineExceeded, Error, InvalidInput, MissingHead, Overloaded, Unavailable
from lossd._protocol.address import Address
from lossd._protocol.credentials import Endpoint
from lossd._protocol.message import TensorMessage, copy_message_to_host
from lossd._protocol.method import Method
from lossd._protocol.rpcs import RPCS
from lossd._requests import PreparedCall
from lossd._transport.background import run_inline
from lossd._transport.deadline import Deadline
from lossd._transport.grpc_channel import GrpcChannel
from lossd._transport.grpc_core import CLOSE_TIMEOUT_SECONDS
from lossd._transport.message_stream import StaleConnectionError
from lossd._transport.replicas import ReplicaSet
from lossd._transport.shared_memory import SharedMemoryPool
from lossd._transport.tls_diagnosis import DIAGNOSIS_TIMEOUT_SECONDS, find_tls_mismatch, was_closed_by_server
from lossd._utils.device_arrays import DeviceArray
from lossd._utils.fork import register_fork_handlers
from lossd._utils.locking import synchronized

CONNECT_TIMEOUT_SECONDS = 3.0
"""How long a client that has never connected retries. It is short because the address may be wrong."""
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.01, 1.0
MAX_BACKGROUND_CALLS = 64
"""Further calls of a client wait, within their timeouts, so that they use no sockets and regions."""

# Independent of `random`: workers with equal seeds must not retry in sync, or consume seeded values.
_jitter = SystemRandom()
_transports: "weakref.WeakSet[RemoteTransport]" = weakref.WeakSet()
_inherited_connections: list[object] = []
"""The parent's connections, which a forked child must neither use nor close."""


class _Connection:
    """gRPC channels and a shared-memory pool. It is closed once it is detached and has no active call."""

    def __init__(self, endpoint: Endpoint, shared_memory: bool) -> None:
        self.replicas = ReplicaSet(endpoint)
        self.shared_memory = SharedMemoryPool(endpoint, self.replicas) if shared_memory else None
        self.active_calls: set[Deadline] = set()

    def close(self) -> list[threading.Thread]:
        """Returns the threads that finish closing the channels."""
        if self.shared_memory:
            self.shared_memory.close()
        return self.replicas.close()


class RemoteTransport:
    """Sends calls to `endpoint`. It connects on first use, and is thread-safe, fork-safe and picklable.

    Attributes:
        last_transport: "device_memory", "shared_memory" or "grpc" for the latest successful `evaluate` call.
    """

    def __init__(self, endpoint: Endpoint, timeout: float, shared_memory: bool) -> None:
        self.endpoint = endpoint
        self.last_transport: str | None = None
        self._timeout = timeout
        self._use_shared_memory = shared_memory
        self._has_connected = False
        self._connection: _Connection | None = None
        self._lock = threading.Lock()
        self._background_slots = asyncio.Semaphore(MAX_BACKGROUND_CALLS)
        self._closed_by: Address | None = None
        """The replica that closed the connection of the latest failed call."""
        _transports.add(self)

    def create_deadline(
        self, call: PreparedCall[Any], loop: asyncio.AbstractEventLoop | None = None
    ) -> Deadline:
        """Starts the timeout of `call`, which will run on `loop` or else block a thread."""
        deadline = Deadline(call.timeout or self._timeout, loop)
        if call.future is not None:
            call.add_cancel_callback(deadline.cancel)
        return deadline

    def send_request(self, call: PreparedCall[Any], deadline: Deadline | None = None) -> TensorMessage:
        """Sends `call` on this thread and returns the response."""
        with (deadline := deadline or self.create_deadline(call)):
            return run_inline(self._send_with_retries(call, deadline))

    async def send_in_background(self, call: PreparedCall[Any], deadline: Deadline) -> TensorMessage:
        """Like `send_request`, on `deadline.loop`."""
        slots = self._background_slots
        with deadline:
            if not await (deadline.wait_for(slots.acquire()) if slots.locked() else slots.acquire()):
                raise self._build_timeout_error(deadline)
            try:
                return await self._send_with_retries(call, deadline)
            finally:
                slots.release()

    def close(self) -> None:
        """Closes the connection once its active calls have ended. A later call opens a new one."""
        if connection := self._detach_connection():
            for thread in connection.close():
                if thread.is_alive():
                    thread.join(CLOSE_TIMEOUT_SECONDS)

    def scale_gradient(self, gradient: DeviceArray, scales: DeviceArray) -> bool:
        return False

    def copy_without_secrets(self) -> Self:
        """Returns an unconnected copy that reads the token and the private key from the environment."""
        return type(self)(self.endpoint.remove_secrets(), self._timeout, self._use_shared_memory)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle is how a worker gets its credentials, but a checkpoint must not hold them.
        is_checkpoint = any(
            frame.f_globals.get("__name__") == "torch.serialization"
            for frame, _ in walk_stack(currentframe())
        )
        endpoint = self.endpoint.remove_secrets() if is_checkpoint else self.endpoint
        return type(self), (endpoint, self._timeout, self._use_shared_memory)

    def __del__(self) -> None:
        if self._connection and not sys.is_finalizing():
            self._connection.replicas.close()

    async def _send_with_retries(self, call: PreparedCall[Any], deadline: Deadline) -> TensorMessage:
        """Retries with exponential backoff and jitter while the server is unavailable or overloaded."""
        connect_deadline = deadline.expires_at - deadline.timeout + CONNECT_TIMEOUT_SECONDS
        backoff_seconds = MIN_BACKOFF_SECONDS
        error_type: type[Unavailable | Overloaded] | None = None
        cause = ""
        while (start_time := monotonic()) < deadline.expires_at and not deadline.is_cancelled:
            try:
                return await self._send_once(call, deadline, connect_deadline)
            except InvalidInput as error:
                raise call.explain_rejection(error) from None
            except (Unavailable, Overloaded, DeadlineExceeded) as error:
                if isinstance(error, DeadlineExceeded) or deadline.remaining_seconds <= 0:
                    # If the last attempt had only just started, report the error of the previous one.
                    if monotonic() > start_time + MAX_BACKOFF_SECONDS:
                        error_type = None
                    break
                if isinstance(error, StaleConnectionError):
                    continue
                error_type = Overloaded if isinstance(error, Overloaded) else Unavailable
                cause = str(error)
            await deadline.sleep(_jitter.uniform(backoff_seconds / 2, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
            if not self._has_connected and monotonic() > connect_deadline:
                break
        if error_type is None:
            raise self._build_timeout_error(deadline, cause)
        if error_type is Unavailable and not (call.future and call.future.done()):
            if "Connection refused" in cause:
                cause = await self._find_hidden_cause(deadline.loop) or cause
            if address := self._closed_by:
                mismatch = await deadline.run_blocking(find_tls_mismatch, self.endpoint, address)
                cause = mismatch or cause
        raise error_type(f"the server at {self.endpoint} is {error_type.__name__.lower()}: {cause}")

    async def _find_hidden_cause(self, loop: asyncio.AbstractEventLoop | None) -> str | None:
        """For localhost, gRPC may report only that ::1 refuses, though 127.0.0.1 fails otherwise."""
        name, *others = self.endpoint.addresses
        if others or name.ip is not None or not name.is_loopback:
            return None
        channel = GrpcChannel(self.endpoint.restore_secrets(), Address("127.0.0.1", name.port))
        try:
            await channel.call_unary(RPCS[Method.INFO], Deadline(DIAGNOSIS_TIMEOUT_SECONDS, loop))
        except Unavailable as error:
            self._closed_by = channel.address if was_closed_by_server(self.endpoint, error) else None
            return str(error)
        except Error:
            pass
        finally:
            channel.close()
        return None

    def _build_timeout_error(self, deadline: Deadline, cause: str = "") -> DeadlineExceeded | Unavailable:
        if self._has_connected:
            history = f". An earlier attempt failed: {cause}" if cause else ""
            return DeadlineExceeded(
                f"no response from {self.endpoint} within {deadline.timeout:g} s{history}"
            )
        return Unavailable(f"the server at {self.endpoint} is unavailable: it does not respond")

    async def _send_once(
        self, call: PreparedCall[Any], deadline: Deadline, connect_deadline: float
    ) -> TensorMessage:
        """Sends `call` to one replica. Resends it there with the head if that replica lacks it."""
        # If `close` intervenes here, the attempt fails and the next one reconnects.
        connection = self._connection or self._open_connection()
        channel = connection.replicas.only_channel
        try:
            connection.active_calls.add(deadline)
            channel = channel or await connection.replicas.select_channel(deadline)
            if not self._has_connected:
                # Probe with a short timeout. An unresponsive host would block the call until its deadline.
                timeout = max(connect_deadline - monotonic(), 0) + MAX_BACKOFF_SECONDS
                await channel.call_unary(RPCS[Method.INFO], deadline, timeout)
                self._has_connected = True
            try:
                return await self._route_request(connection, channel, call, call.request, deadline)
            except MissingHead:
                if call.on_missing_head is None:
                    raise
            return await self._route_request(connection, channel, call, call.on_missing_head(), deadline)
        except Unavailable as error:
            if deadline.remaining_seconds > 0:
                is_closed = was_closed_by_server(self.endpoint, error)
                self._closed_by = channel.address if channel and is_closed else None
            raise
        finally:
            connection.active_calls.discard(deadline)
            if connection is not self._connection and not connection.active_calls:
                connection.close()

    async def _route_request(
        self,
        connection: _Connection,
        channel: GrpcChannel,
        call: PreparedCall[Any],
        request: TensorMessage,
        deadline: Deadline,
    ) -> TensorMessage:
        pool, is_evaluate = connection.shared_memory, call.method is Method.EVALUATE
        if call.has_device_arrays:
            if pool and is_evaluate and (response := await pool.send_device_request(call, request, deadline)):
                self.last_transport = "device_memory"
                return response
            request = copy_message_to_host(request)
        if pool and is_evaluate and (response := await pool.send_request(call, request, deadline)):
            self.last_transport = "shared_memory"
            return response
        response = await channel.send_request(call, request, deadline)
        if is_evaluate:
            self.last_transport = "grpc"
        elif pool and call.method is Method.INFO:
            if reason := await pool.find_unavailable_reason(deadline):
                response.header.notes.append(f"shared memory is unavailable to this client: {reason}")
            if reason := pool.device_unavailable_reason:
                response.header.notes.append(f"this client copies GPU arrays through the host: {reason}")
        return response

    @synchronized
    def _open_connection(self) -> _Connection:
        if self._connection is None:
            self._connection = _Connection(self.endpoint.restore_secrets(), self._use_shared_memory)
        return self._connection

    @synchronized
    def _detach_connection(self) -> _Connection | None:
        """Stops using the current connection, and returns it if the caller must close it."""
        connection, self._connection = self._connection, None
        return connection if connection and not connection.active_calls else None


def _reset_after_fork() -> None:
    for transport in _transports:
        _inherited_connections.append(transport._connection)
        transport._connection, transport._lock = None, threading.Lock()
        transport._background_slots = asyncio.Semaphore(MAX_BACKGROUND_CALLS)


register_fork_handlers(after_in_child=_reset_after_fork)
