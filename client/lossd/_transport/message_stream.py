"""The message sequence of one call, on a gRPC stream or on the shared-memory socket."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from lossd._errors import InvalidInput, Unavailable
from lossd._protocol.codec import MAX_HEADER_BYTES, MessageDecoder, MessageEncoder, parse_header
from lossd._protocol.framing import ADMITTED, CHUNK, FAILURE, HEADER, PROGRESS, decode_fields
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd._protocol.rpcs import RPCS
from lossd._protocol.status import decode_error
from lossd._requests import PreparedCall
from lossd._transport.deadline import Deadline
from lossd._utils.buffer_pool import BufferPool
from lossd.v1.service_pb2 import Failure

_response_buffers = BufferPool()


class StaleConnectionError(Unavailable):
    """The server had closed a reused stream. The call can be retried without backoff."""


class ClientStream(ABC):
    """A bidirectional message stream to a server. It carries one call at a time."""

    call_count = 0
    is_reusable = True

    @abstractmethod
    def send_message(self, message: bytes) -> None:
        """Sends the first message of a session's call. The server sends nothing until it has read it."""

    def send_messages(self, messages: Iterable[bytes], *, end_stream: bool = False) -> None:
        """Sends `messages` while `receive_message` waits. Only gRPC has requests of several messages."""
        raise NotImplementedError

    @abstractmethod
    async def receive_message(self) -> bytes:
        """Returns the next message, or raises the error with which the stream ended."""

    @abstractmethod
    def abort(self) -> None:
        """Cancels the current call and ends the stream. Thread-safe."""

    async def send_request(
        self,
        call: PreparedCall[Any],
        request: MessageEncoder,
        deadline: Deadline,
        region: np.ndarray | None = None,
    ) -> TensorMessage:
        """Sends `request` and returns the response, whose arrays may be views of `region`."""
        if len(request.header) > MAX_HEADER_BYTES:
            raise InvalidInput(
                f"the serialized options have {len(request.header)} bytes, "
                f"expected at most {MAX_HEADER_BYTES}"
            )
        self.is_reusable = False
        deadline.set_interrupt(self.abort)
        try:
            is_session = call.method is Method.EVALUATE
            messages = request.iterate_messages(combine=is_session)
            if is_session:
                # Hold any chunks until admission, so that a queued call uses no server memory.
                self.send_message(next(messages))
            else:
                self.send_messages(messages, end_stream=True)
            return await self._receive_response(call, messages, deadline, region)
        except Unavailable as error:
            self.is_reusable = False
            if self.call_count:
                raise StaleConnectionError(*error.args) from None
            raise
        finally:
            deadline.set_interrupt(None)
            if deadline.is_cancelled:
                self.is_reusable = False
            self.call_count += 1

    async def _receive_response(
        self,
        call: PreparedCall[Any],
        pending_chunks: Iterable[bytes],
        deadline: Deadline,
        region: np.ndarray | None,
    ) -> TensorMessage:
        rpc = RPCS[call.method]
        while HEADER not in (fields := decode_fields(await self.receive_message())):
            if ADMITTED in fields:
                self.send_messages(pending_chunks)
            elif FAILURE in fields:
                self.is_reusable = True
                raise decode_error(Failure.FromString(bytes(fields[FAILURE])))
            elif PROGRESS in fields and call.on_progress:
                await deadline.run_blocking(
                    call.on_progress, rpc.progress.FromString(bytes(fields[PROGRESS]))
                )
                if call.timeout is None:
                    deadline.reset_timer()

        decoder = MessageDecoder(parse_header(rpc.response, fields[HEADER]), _response_buffers, region)
        while True:
            if CHUNK in fields:
                decoder.feed_chunk(fields[CHUNK])
            if not decoder.remaining_bytes:
                self.is_reusable = True
                return decoder.get_message()
            fields = decode_fields(await self.receive_message())
