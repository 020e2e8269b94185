"""Streams on gRPC's core, through `cygrpc`, the binding beneath grpcio's public API.

The public API spends a thread on each open stream and passes each message through three threads, which costs
more than a small loss. Here a synchronous call sends and receives on its own thread, and one thread serves
all background calls of a channel. `cygrpc` is private: tests/client/test_grpc_core.py guards its use.
"""

import asyncio
import gc
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from lossd._errors import Error, Unavailable
from lossd._protocol.status import FAILURE_METADATA_KEY, decode_error
from lossd._transport.message_stream import ClientStream
from lossd._utils.fork import register_fork_handlers, wait_for_native_threads
from lossd._utils.locking import synchronized
from lossd.v1.service_pb2 import Failure

FORK_TIMEOUT_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 1.0

grpc_users: set[object] = set()
"""The streams and threads that may be inside gRPC. A fork waits for them."""

# The bits of a batch's tag.
_SEND, _RECEIVE, _STATUS, _FLUSH = 1, 2, 4, 8
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
_STATES = {state.value[0]: state for state in grpc.ChannelConnectivity}


class _UninterruptibleCondition(threading.Condition):
    """Runs no bytecode around a batch, where a KeyboardInterrupt would lose its event or leak the lock."""

    __enter__ = property(attrgetter("_lock.__enter__"))  # type: ignore[assignment]
    __exit__ = property(attrgetter("_lock.__exit__"))  # type: ignore[assignment]
    notify_all = object  # type: ignore[assignment]  # Does nothing: only `close` waits, and it polls.

    def wait(self, timeout: float | None = None) -> bool:
        return super().wait(0.002)


class CoreChannel:
    """A channel to `target`. It connects on first use, and must be closed."""

    def __init__(self, target: str, options: dict[str, Any], credentials: Any) -> None:
        _keep_grpc_initialized()
        self._channel = cygrpc.Channel(
            target.encode(), tuple(options.items()), credentials and credentials._credentials
        )
        for attribute in gc.get_referents(*gc.get_referents(self._channel)):
            if type(attribute) is threading.Condition:
                attribute.__class__ = _UninterruptibleCondition
        self._lock = threading.Lock()
        self._pending_batch_count = 0

    def poll_state(self) -> grpc.ChannelConnectivity:
        """Returns the state of the connection, and starts to connect if there is none."""
        try:
            return _STATES[self._channel.check_connectivity_state(True)]
        except ValueError:
            return grpc.ChannelConnectivity.SHUTDOWN

    def start_call(self, path: str, metadata: Any, timeout: float | None, deliver: Any) -> Any:
        """Starts an RPC. The channel's thread passes its events to `deliver`, unless that is None."""
        handshake = (
            cygrpc.SendInitialMetadataOperation(metadata, 0),
            cygrpc.ReceiveInitialMetadataOperation(0),
        )
        batches = (handshake, (0, deliver)), ((cygrpc.ReceiveStatusOnClientOperation(0),), (_STATUS, deliver))
        start = self._channel.integrated_call if deliver else self._channel.segregated_call
        deadline = None if timeout is None else time.time() + timeout
        flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        try:
            call = start(flags, path.encode(), None, deadline, metadata, None, batches)
        except ValueError:
            raise Unavailable("the connection was closed") from None
        if deliver:
            self.expect_events(len(batches))
        return call

    def expect_events(self, count: int) -> None:
        """Makes the channel's thread deliver `count` more events."""
        if self._add_pending_batches(count) == count:
            start_grpc_thread(self._deliver_events)

    def close(self) -> None:
        """Cancels all RPCs and waits until their events have been consumed."""
        self._channel.close(cygrpc.StatusCode.unavailable, "the connection was closed")

    @synchronized
    def _add_pending_batches(self, count: int) -> int:
        self._pending_batch_count += count
        return self._pending_batch_count

    def _deliver_events(self) -> None:
        while True:
            event = self._channel.next_call_event()
            if event.completion_type != cygrpc.CompletionType.queue_timeout:
                event.tag[1](event)
                if not self._add_pending_batches(-1):
                    return


class GrpcStream(ClientStream):
    """One RPC. With a `loop`, it must be used on that loop, and otherwise it blocks. It must be closed."""

    def __init__(
        self,
        channel: CoreChannel,
        path: str,
        metadata: Any,
        loop: asyncio.AbstractEventLoop | None,
        timeout: float | None = None,
    ) -> None:
        self.start_time = time.monotonic()
        self._channel, self._loop = channel, loop
        self._deliver: Any = None
        if loop:
            events: asyncio.Queue[Any] = asyncio.Queue()
            self._events = events
            self._deliver = lambda event: loop.call_soon_threadsafe(events.put_nowait, event)
        self._call = channel.start_call(path, metadata, timeout, self._deliver)
        self._request: bytes | None = None
        self._send_operations: Iterator[Any] = iter(())
        self._pending_bits = 0
        self._status: Any = None
        if not loop:
            grpc_users.add(self)

    def send_message(self, message: bytes) -> None:
        self._request = message

    def send_messages(self, messages: Iterable[bytes], *, end_stream: bool = False) -> None:
        self._send_operations = chain(
            (cygrpc.SendMessageOperation(message, 0) for message in messages),
            [cygrpc.SendCloseFromClientOperation(0)] if end_stream else [],
        )

    async def receive_message(self) -> bytes:
        has_ended = False
        # The status OK may overtake the last message.
        while self._status is None or self._status.code() == cygrpc.StatusCode.ok:
            if not has_ended:
                self._start_operations()
            if self._status is not None and not self._pending_bits & _RECEIVE:
                break
            event = await self._events.get() if self._loop else self._call.next_event()
            bits = event.tag[0]
            self._pending_bits &= ~bits
            if bits & _STATUS:
                (self._status,) = event.batch_operations
            elif bits & _RECEIVE:
                if (message := event.batch_operations[-1].message()) is not None:
                    return message
                has_ended = True
        raise self._build_error()

    def abort(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "the client cancelled the call")

    def close(self, *, half_close: bool = False) -> None:
        """Ends the RPC without waiting for the server. With `half_close`, an idle session ends with OK."""
        self._request, self._send_operations = None, iter(())
        if not self.is_reusable:
            self.abort()
        elif half_close:
            self._start_batch(0, cygrpc.SendCloseFromClientOperation(0))
        if self._loop:
            if self.is_reusable:
                self._loop.call_soon_threadsafe(self._loop.call_later, CLOSE_TIMEOUT_SECONDS, self.abort)
        elif not self._consume_events():
            start_grpc_thread(self._wait_until_ended)

    def _start_operations(self) -> None:
        """gRPC permits one pending operation in each direction."""
        if not self._pending_bits & _SEND:
            if self._request is not None:
                # One batch has one event, so the thread wakes once.
                request, self._request = cygrpc.SendMessageOperation(self._request, 0), None
                self._start_batch(_SEND | _RECEIVE, request, cygrpc.ReceiveMessageOperation(0))
            elif operation := next(self._send_operations, None):
                self._start_batch(_SEND, operation)
        if not self._pending_bits & _RECEIVE and self._request is None:
            self._start_batch(_RECEIVE, cygrpc.ReceiveMessageOperation(0))

    def _start_batch(self, bits: int, *operations: Any) -> bool:
        """Returns False if the RPC has ended and all its events have been consumed."""
        if not self._call.operate(operations, (bits, self._deliver)):
            return False
        self._pending_bits |= bits
        if self._loop:
            self._channel.expect_events(1)
        return True

    def _consume_events(self) -> bool:
        """Consumes the completed events without blocking. Returns whether the RPC has been freed."""
        # An empty batch completes at once. Unlike a count of events, this is right after a KeyboardInterrupt.
        if self._start_batch(_FLUSH):
            while self._call.next_event().tag[0] != _FLUSH:
                pass
            return False
        grpc_users.discard(self)
        return True

    def _wait_until_ended(self) -> None:
        abort_time, interval = time.monotonic() + CLOSE_TIMEOUT_SECONDS, 1e-4
        while not self._consume_events():
            time.sleep(interval := min(2 * interval, 0.1))
            if time.monotonic() > abort_time:
                self.abort()

    def _build_error(self) -> Error:
        status = self._status
        if status.code() == cygrpc.StatusCode.ok:
            return Unavailable("the server ended the stream without a response")
        failure = Failure.FromString(dict(status.trailing_metadata() or ()).get(FAILURE_METADATA_KEY, b""))
        failure.code, failure.details = _CODE_NAMES.get(status.code(), "UNKNOWN"), status.details() or ""
        return decode_error(failure)


def start_grpc_thread(function: Callable[[], object]) -> threading.Thread:
    """Runs `function` on a daemon thread, for which a fork waits."""

    def run_function() -> None:
        try:
            function()
        finally:
            grpc_users.discard(thread)

    grpc_users.add(thread := threading.Thread(target=run_function, name="lossd-grpc", daemon=True))
    with suppress(RuntimeError):  # The interpreter is exiting.
        thread.start()
    return thread


@cache
def _keep_grpc_initialized() -> grpc.Channel:
    """Holds a channel that never connects. A fork during gRPC's background shutdown would deadlock."""
    # gRPC restarts its poller thread in every forked child, and aborts if the thread's first epoll_wait
    # finds its descriptor closed, as subprocess does after `preexec_fn` (grpc/grpc#43055). Closing the
    # descriptor is harmless once the thread is blocked in that call.
    register_fork_handlers(after_in_child=lambda: wait_for_native_threads(FORK_TIMEOUT_SECONDS))
    return grpc.insecure_channel("ipv4:127.0.0.1:1")
