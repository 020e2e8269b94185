"""Runs each call: parses the header, reserves memory, receives the tensors, executes and responds."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

from lossd import Error, Overloaded, Unavailable
from lossd._protocol.codec import CHUNK_BYTES, MessageDecoder
from lossd._protocol.framing import CHUNK, HEADER, PROGRESS, encode_field
from lossd._protocol.method import Method
from lossd._protocol.rpcs import RPCS
from lossd._protocol.status import encode_error
from lossd._utils.buffer_pool import MIN_POOLED_BYTES
from lossd.v1.linear_pb2 import FitProgress
from lossd.v1.service_pb2 import Failure, GetInfoResponse
from lossd_server.backends.context import CallContext, WouldBlock
from lossd_server.engine.engine import Engine
from lossd_server.service.admission import AdmissionController, MemoryReservation
from lossd_server.service.authentication import Authenticator
from lossd_server.service.cache_eviction import CacheEvictor
from lossd_server.service.compute_scheduler import EventLoopScheduler, ThreadScheduler
from lossd_server.service.device_region import DeviceRegionCall
from lossd_server.service.metrics import CallStatistics, Metrics, add_gauge
from lossd_server.service.stream import ServerStream

logger = logging.getLogger(__name__)

MAX_STREAMS = 1024
SHUTDOWN_REASON = "the server is shutting down"
TOO_MANY_STREAMS_REASON = "the server has too many open streams"
REVOKED_REASON = "the token has been revoked"
QUEUED_PROGRESS_INTERVAL_SECONDS = 0.5
_QUEUED_PROGRESS = encode_field(PROGRESS, FitProgress(queued=True).SerializeToString())


@dataclass(slots=True)
class _ActiveCall:
    """The resources of a call, which `_release_call` frees."""

    stream: ServerStream
    statistics: CallStatistics
    reservation: MemoryReservation | None = None
    decoder: MessageDecoder | None = None
    thread_grant: tuple[ThreadScheduler, asyncio.Future[None]] | None = None
    worker_future: Future[Any] | None = None
    trims_caches: bool = False


class Dispatcher:
    """Serves the calls of all transports on the event loop, and offloads slow ones to thread pools."""

    def __init__(
        self, engine: Engine, admission: AdmissionController, metrics: Metrics, authenticator: Authenticator
    ) -> None:
        self.backend, self.authenticator = engine.backend, authenticator
        self.streams: set[ServerStream] = set()
        self.evictor = CacheEvictor(engine, admission)
        self.is_draining = False
        self.notes: list[str] = []
        """Appended to the engine's notes in `GetInfo`."""
        self._engine, self._admission, self._metrics = engine, admission, metrics
        # Separate pools, so that fits and large calls cannot occupy the threads of small calls.
        self._small_call_threads = ThreadScheduler("lossd-small", 32, throttles=True)
        self._large_call_threads = ThreadScheduler("lossd-large", 8, throttles=True)
        self._long_call_threads = ThreadScheduler("lossd-long", 8, throttles=False)
        self._event_loop_scheduler = EventLoopScheduler()
        self._window_bytes = engine.limits["stream_window"]
        count_waiting = self._count_calls_waiting_for_thread
        add_gauge("calls_waiting_for_thread", "Queued calls that have their memory.", count_waiting)
        add_gauge("calls_waiting", "Queued calls.", lambda: len(admission.waiting) + count_waiting())
        add_gauge(
            "calls_running",
            "Calls that transfer or compute.",
            lambda: len(admission.running) - count_waiting(),
        )

    @property
    def has_active_calls(self) -> bool:
        return any(stream.idle_since == inf for stream in self.streams)

    def add_stream(self, stream: ServerStream) -> Failure | None:
        """Registers `stream`, or returns why not. At `MAX_STREAMS`, it aborts the longest idle one."""
        # The token may have been revoked since it was checked, as during a shared-memory handshake.
        if (caller := self.authenticator.refresh_caller(stream.caller)) is None:
            return Failure(code="UNAUTHENTICATED", details=REVOKED_REASON)
        if len(self.streams) >= MAX_STREAMS:
            longest_idle = min(self.streams, key=lambda candidate: candidate.idle_since)
            if longest_idle.idle_since == inf:
                return Failure(code="RESOURCE_EXHAUSTED", details=TOO_MANY_STREAMS_REASON)
            longest_idle.abort_stream(TOO_MANY_STREAMS_REASON)
            self.streams.remove(longest_idle)
        stream.caller = caller
        self.streams.add(stream)
        return None

    def refresh_callers(self) -> None:
        """Applies a new token file to the open streams."""
        for stream in self.streams:
            if caller := self.authenticator.refresh_caller(stream.caller):
                stream.caller = caller
            else:
                stream.abort_stream(REVOKED_REASON, "UNAUTHENTICATED")

    def _count_calls_waiting_for_thread(self) -> int:
        schedulers = self._small_call_threads, self._large_call_threads, self._long_call_threads
        return sum(scheduler.waiting_count for scheduler in schedulers)

    def get_info(self) -> GetInfoResponse:
        info = self._engine.get_info()
        info.notes.extend(self.notes)
        return info

    async def handle_call(
        self, stream: ServerStream, first_message: bytes, deadline: float = inf
    ) -> Failure | None:
        """Serves one call. Returns None on success, or the failure that the transport must report."""
        statistics = CallStatistics(stream.method, stream.transport, stream.caller, monotonic())
        call = _ActiveCall(stream, statistics)
        stream.idle_since = stream.stall_deadline = inf
        try:
            await self._run_call(call, first_message, deadline)
        except asyncio.CancelledError:
            self._metrics.record_call(statistics, stream.abort_code, stream.abort_reason or "")
            raise
        except Exception as error:
            failure = self._build_failure(error)
            traceback.clear_frames(error.__traceback__)
            self._metrics.record_call(statistics, failure.code, failure.details)
            return failure
        else:
            self._metrics.record_call(statistics)
            return None
        finally:
            stream.idle_since = monotonic()
            self._release_call(call)

    async def _run_call(self, call: _ActiveCall, first_message: bytes, deadline: float) -> None:
        stream, statistics = call.stream, call.statistics
        if self.is_draining:
            raise Unavailable(SHUTDOWN_REASON)
        fields = stream.decode_first_message(first_message)
        request = self._engine.parse_request(stream.method, bytes(fields[HEADER]))
        parsed = request.header
        admission = self._admission
        if parsed.total_bytes > admission.host.limit:  # Report this before an invalid shape.
            admission.check_limits(parsed.total_bytes, 0)
        estimate = request.estimate_memory()
        admission.check_limits(estimate.host, estimate.device)
        statistics.loss = request.options.loss.name

        host_bytes, buffered_bytes, caller_key = estimate.host, len(first_message), statistics.caller.key
        if stream.region is None:
            # gRPC buffers one window and about one message.
            window_bytes = min(parsed.streamed_bytes, self._window_bytes)
            host_bytes += window_bytes + max(2 * len(first_message), min(parsed.total_bytes, CHUNK_BYTES))
            if not stream.waits_for_admission:
                buffered_bytes += max(window_bytes - CHUNK_BYTES, 0)
        reservation = call.reservation = MemoryReservation(
            min(host_bytes, admission.host.limit),
            estimate.device,
            caller_key,
            buffered_bytes,
            stream.method is not Method.EVALUATE,
        )
        admission.reserve_memory(reservation)
        if reservation.granted_future:
            await self._wait_in_queue(call, reservation.granted_future)

        # Acquire the buffers before trimming the caches, which could evict the ones that fit this call.
        backend = self.backend
        if backend.uses_host_memory or parsed.total_bytes < MIN_POOLED_BYTES or stream.region is not None:
            decoder = call.decoder = MessageDecoder(parsed, backend.buffers, stream.region)
        else:
            # A GPU's buffers are pinned, which takes too long for the event loop.
            decoder = call.decoder = await asyncio.to_thread(MessageDecoder, parsed, backend.buffers)
        call.trims_caches = not (estimate.non_blocking and reservation.is_small)
        if call.trims_caches:
            self.evictor.trim_caches()
        if CHUNK in fields:
            decoder.feed_chunk(fields[CHUNK])
        if stream.expects_message(decoder):
            await stream.receive_chunks(decoder)
        arrays = decoder.get_message().arrays
        statistics.received_bytes = parsed.total_bytes

        context = CallContext(
            owns_scores=True,
            dzdx_buffer=stream.get_gradient_buffer(parsed),
            non_blocking=estimate.non_blocking,
            deadline=deadline,
        )

        if parsed.device_tensors:
            device_call = DeviceRegionCall(stream.device_region, parsed, backend)
            arrays.update(device_call.arrays)
            context.dzdx_buffer, context.export_results = (
                device_call.gradient_buffer,
                device_call.export_results,
            )

        def compute_response() -> Iterable[bytes]:
            statistics.compute_start_time = monotonic()
            try:
                response = request.execute(arrays, context)
            finally:
                statistics.stop_compute_timer()
            for array in response.arrays.values():
                statistics.sent_bytes += array.nbytes
            return stream.encode_response(response)

        messages = None
        if context.non_blocking:
            scheduler = self._event_loop_scheduler
            if scheduler.must_yield(caller_key, statistics.start_time):
                await scheduler.yield_to_others()
            try:
                messages = compute_response()
            except WouldBlock:
                context.non_blocking = False
            finally:
                if statistics.start_time < scheduler.contended_until:
                    scheduler.times.add_time(caller_key, statistics.compute_seconds)
        if messages is None:
            messages = await self._run_in_thread(call, context, compute_response)
        await stream.send_messages(messages)

    async def _wait_in_queue(self, call: _ActiveCall, grant: asyncio.Future[None]) -> None:
        """Waits for `grant` without cancelling it. A fit reports meanwhile that it is queued."""
        start_time, is_fit = monotonic(), call.stream.method is Method.FIT
        try:
            while not grant.done():
                if is_fit:
                    await call.stream.send_messages([_QUEUED_PROGRESS])
                await asyncio.wait([grant], timeout=QUEUED_PROGRESS_INTERVAL_SECONDS if is_fit else None)
            grant.result()
        finally:
            call.statistics.queue_seconds += monotonic() - start_time

    async def _run_in_thread(
        self, call: _ActiveCall, context: CallContext, compute_response: Callable[[], Iterable[bytes]]
    ) -> Iterable[bytes]:
        """Runs `compute_response` in a thread pool, and forwards its progress messages to the client."""
        assert call.reservation
        loop, has_update = asyncio.get_running_loop(), asyncio.Event()
        progress_queue: deque[Any] = deque()

        def notify_loop(_: object = None) -> None:
            loop.call_soon_threadsafe(has_update.set)

        def report_progress(progress: Any) -> None:
            progress_queue.append(progress)
            notify_loop()

        if RPCS[call.stream.method].progress:
            context.report = report_progress
        if call.reservation.is_long:
            scheduler = self._long_call_threads
        else:
            scheduler = self._small_call_threads if call.reservation.is_small else self._large_call_threads
        grant = scheduler.request_thread(call.reservation.caller)
        call.thread_grant = scheduler, grant
        await self._wait_in_queue(call, grant)
        future = call.worker_future = scheduler.executor.submit(compute_response)
        future.add_done_callback(notify_loop)
        try:
            while not future.done() or progress_queue:
                if progress_queue:
                    progress = progress_queue.popleft().SerializeToString()
                    await call.stream.send_messages([encode_field(PROGRESS, progress)])
                else:
                    await has_update.wait()
                    has_update.clear()
        except BaseException:
            context.cancel()
            future.cancel()
            raise
        return future.result()

    def _release_call(self, call: _ActiveCall) -> None:
        if (future := call.worker_future) is not None:
            if not future.done():
                # The thread of a cancelled call uses its memory until it next checks for cancellation.
                loop = asyncio.get_running_loop()
                future.add_done_callback(lambda _: loop.call_soon_threadsafe(self._release_call, call))
                return
            if not future.cancelled() and (error := future.exception()):
                traceback.clear_frames(error.__traceback__)
            call.worker_future = None
        if call.thread_grant:
            scheduler, grant = call.thread_grant
            scheduler.release_thread(call.statistics.caller.key, grant)
        if call.trims_caches:
            self.evictor.trim_caches(ending=call.reservation)
        if call.decoder:
            call.decoder.release_buffers()
        if call.reservation:
            self._admission.release_memory(call.reservation)

    def _build_failure(self, error: Exception) -> Failure:
        if isinstance(error, ConnectionError):
            return Failure(code="CANCELLED", details="the client disconnected")
        if self.backend.is_device_lost:
            return encode_error(Unavailable(f"the server's device has failed: {error}"))
        if isinstance(error, MemoryError):
            return encode_error(Overloaded("the server's host is out of memory"))
        if isinstance(error, Error):
            return encode_error(error)
        logger.exception("internal error while handling a call")
        return encode_error(Error(f"{type(error).__name__} in the server. Its log has the traceback"))
