"""The RPCs of lossd.v1.LossService. The handlers exchange raw bytes, which the codec reads without copies."""

import asyncio
from collections.abc import Iterable
from functools import partial
from math import inf
from time import monotonic
from typing import Any

import grpc

from lossd import InvalidInput
from lossd._protocol.codec import MessageDecoder, MessageEncoder, encode_unary_message
from lossd._protocol.framing import ADMITTED, HEADER, Fields, encode_field
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd._protocol.rpcs import GET_TICKET, RPCS, SERVICE
from lossd._protocol.status import FAILURE_METADATA_KEY
from lossd.v1.service_pb2 import Failure, GetTicketResponse
from lossd_server.service.authentication import Caller
from lossd_server.service.dispatcher import SHUTDOWN_REASON, Dispatcher
from lossd_server.service.metrics import CallStatistics, Metrics
from lossd_server.service.shared_memory_transport import SharedMemoryListener
from lossd_server.service.stream import ServerStream
from lossd_server.service.stream_reset import reset_stream

MAX_UNARY_RESPONSE_BYTES = 64 << 20


class GrpcStream(ServerStream):
    transport = "grpc"
    is_writing = False
    """Whether gRPC holds a message that it has not sent yet."""

    def __init__(self, context: Any, method: Method, caller: Caller, stall_timeout: float) -> None:
        super().__init__(method, caller, stall_timeout)
        self._context = context

    async def serve_calls(self, dispatcher: Dispatcher, deadline: float) -> Failure | None:
        return await dispatcher.handle_call(self, await self.read_message() or b"", deadline)

    async def read_message(self) -> bytes | None:
        message = await self._context.read()
        return None if message is grpc.aio.EOF else message  # type: ignore[attr-defined]

    async def write_message(self, message: bytes) -> None:
        self.is_writing = True
        try:
            await self._context.write(message)
        except grpc.aio.InternalError:
            raise ConnectionError from None
        self.is_writing = False


class SessionRpcStream(GrpcStream):
    """Carries a sequence of calls."""

    async def serve_calls(self, dispatcher: Dispatcher, deadline: float) -> Failure | None:
        while (first_message := await self.read_message()) is not None:
            if failure := await dispatcher.handle_call(self, first_message, deadline):
                return failure
            del first_message  # An idle session must not retain it.
            self.stall_deadline = monotonic() + self.stall_timeout
        return None

    async def receive_chunks(self, decoder: MessageDecoder) -> None:
        await self.send_messages([encode_field(ADMITTED, b"")])
        await super().receive_chunks(decoder)


class ChunkedRpcStream(GrpcStream):
    """Carries one call as a header and chunks."""

    waits_for_admission = False

    def expects_message(self, decoder: MessageDecoder) -> bool:
        """Reads to the end of the stream, so that excess chunks are rejected."""
        return True

    def encode_response(self, response: TensorMessage) -> Iterable[bytes]:
        return MessageEncoder(response).iterate_messages(combine=False)


class UnaryRpcStream(GrpcStream):
    """Carries one call as one message in each direction."""

    def decode_first_message(self, message: bytes) -> Fields:
        return {HEADER: memoryview(message)}

    def expects_message(self, decoder: MessageDecoder) -> bool:
        return False

    def encode_response(self, response: TensorMessage) -> Iterable[bytes]:
        size = sum(array.nbytes for array in response.arrays.values())
        if size > MAX_UNARY_RESPONSE_BYTES:
            raise InvalidInput(
                f"the response has {size} bytes, but a unary response is limited to "
                f"{MAX_UNARY_RESPONSE_BYTES}. Use EvaluateStream"
            )
        return [encode_unary_message(response)]


class LossServicer:
    """Implements the RPC handlers on top of a `Dispatcher`."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        metrics: Metrics,
        shared_memory: SharedMemoryListener | None,
        stall_timeout: float,
    ) -> None:
        self._dispatcher, self._metrics = dispatcher, metrics
        self._identify_caller = dispatcher.authenticator.identify_caller
        self._shared_memory, self._stall_timeout = shared_memory, stall_timeout

    def build_handler(self) -> grpc.GenericRpcHandler:
        # In HTTP/2 a unary call is a stream of one message. Serving it as a stream detects stalled clients.
        streaming_rpcs = [
            ("Evaluate", UnaryRpcStream, Method.EVALUATE),
            ("EvaluateStream", ChunkedRpcStream, Method.EVALUATE),
            (RPCS[Method.EVALUATE].name, SessionRpcStream, Method.EVALUATE),
            (RPCS[Method.FIT].name, ChunkedRpcStream, Method.FIT),
            (RPCS[Method.CHECK_GRADIENT].name, ChunkedRpcStream, Method.CHECK_GRADIENT),
        ]
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(partial(self._serve_stream, stream_type, method))
            for name, stream_type, method in streaming_rpcs
        }
        handlers[RPCS[Method.INFO].name] = grpc.unary_unary_rpc_method_handler(self._get_info)
        handlers[GET_TICKET.name] = grpc.unary_unary_rpc_method_handler(self._get_ticket)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def reject_unauthenticated(self, requests: Any, context: Any) -> None:
        details = "this server requires a valid token in the metadata 'authorization: Bearer TOKEN'"
        statistics = CallStatistics("", GrpcStream.transport, Caller("", "", context.peer()), monotonic())
        self._metrics.record_call(statistics, "UNAUTHENTICATED", details)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, details)

    async def _serve_stream(
        self, stream_type: type[GrpcStream], method: Method, requests: Any, context: Any
    ) -> None:
        stream = stream_type(context, method, self._identify_caller(context), self._stall_timeout)
        try:
            if (failure := self._dispatcher.add_stream(stream)) is None:
                timeout = context.time_remaining()
                deadline = inf if timeout is None else monotonic() + timeout
                failure = await stream.serve_calls(self._dispatcher, deadline)
        except asyncio.CancelledError:
            if stream.abort_reason is None or (stream.is_writing and reset_stream(stream.task)):
                raise
            failure = Failure(code=stream.abort_code, details=stream.abort_reason)
        finally:
            self._dispatcher.streams.discard(stream)
        if failure:
            context.set_code(grpc.StatusCode[failure.code])
            context.set_details(failure.details)
            failure.ClearField("details")  # A second copy could exceed gRPC's metadata limit.
            context.set_trailing_metadata([(FAILURE_METADATA_KEY, failure.SerializeToString())])

    async def _get_info(self, request: bytes, context: Any) -> bytes:
        return self._dispatcher.get_info().SerializeToString()

    async def _get_ticket(self, request: bytes, context: Any) -> bytes:
        if self._dispatcher.is_draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, SHUTDOWN_REASON)
        if self._shared_memory is None:
            return GetTicketResponse().SerializeToString()
        ticket = self._shared_memory.issue_ticket(self._identify_caller(context))
        return ticket.SerializeToString()
