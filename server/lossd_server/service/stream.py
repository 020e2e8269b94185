"""The server's side of a message stream, independent of the transport."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import Any

import numpy as np

from lossd import InvalidInput
from lossd._protocol.codec import CHUNK_BYTES, MessageDecoder, MessageEncoder, ParsedHeader
from lossd._protocol.framing import CHUNK, HEADER, Fields, decode_fields
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd_server.service.authentication import Caller


class ServerStream(ABC):
    """Messages to and from one client. The task that creates the stream serves it.

    Attributes:
        transport: The `transport` label of the metrics.
        region: The client's shared memory, if any.
        device_region: The client's shared GPU memory as a byte array, if any.
        idle_since: When the last call ended. Infinite during a call.
        stall_deadline: When the client counts as stalled. Infinite unless the server is waiting for it.
    """

    transport: str
    region: np.ndarray | None = None
    device_region: Any = None
    waits_for_admission = True
    """Whether the client holds its chunks back until the call's memory is reserved."""

    def __init__(self, method: Method, caller: Caller, stall_timeout: float) -> None:
        self.method, self.caller = method, caller
        self.task: Any = asyncio.current_task()
        self.stall_timeout = stall_timeout
        self.idle_since = monotonic()
        self.stall_deadline = self.idle_since + stall_timeout
        self.abort_reason: str | None = None
        self.abort_code = "CANCELLED"

    @abstractmethod
    async def read_message(self) -> bytes | None:
        """Returns the next message, or None at the end of the stream."""

    @abstractmethod
    async def write_message(self, message: bytes) -> None: ...

    def abort_stream(self, reason: str, code: str = "UNAVAILABLE") -> None:
        if self.abort_reason is None:
            self.abort_reason, self.abort_code = reason, code
            self.task.cancel()

    def decode_first_message(self, message: bytes) -> Fields:
        """Returns the header of a call, and the first chunk if the message has one."""
        if HEADER not in (fields := decode_fields(message)):
            raise InvalidInput("the first message of a call has no header")
        return fields

    async def receive_chunks(self, decoder: MessageDecoder) -> None:
        """Reads the rest of a request. Each `CHUNK_BYTES` must arrive within `stall_timeout`."""
        checkpoint_bytes = inf
        while self.expects_message(decoder):
            if decoder.remaining_bytes <= checkpoint_bytes - CHUNK_BYTES:
                checkpoint_bytes = decoder.remaining_bytes
                self.stall_deadline = monotonic() + self.stall_timeout
            if (message := await self.read_message()) is None:
                if decoder.remaining_bytes:
                    # gRPC reports the end of a cancelled stream shortly before it cancels this task.
                    await asyncio.sleep(0.05)
                break
            if HEADER in (fields := decode_fields(message)):
                raise InvalidInput(
                    f"received a second header, expected {decoder.remaining_bytes} more bytes of chunks"
                )
            if CHUNK in fields:
                decoder.feed_chunk(fields[CHUNK])
        self.stall_deadline = inf

    def expects_message(self, decoder: MessageDecoder) -> bool:
        return decoder.remaining_bytes > 0

    def get_gradient_buffer(self, parsed: ParsedHeader) -> np.ndarray | None:
        """Returns a byte buffer from which this transport can return `dzdx` without a copy."""
        return None

    def encode_response(self, response: TensorMessage) -> Iterable[bytes]:
        """Returns the messages of `response`. It is called on the thread that computed the response."""
        return MessageEncoder(response).iterate_messages(combine=True)

    async def send_messages(self, messages: Iterable[bytes]) -> None:
        for message in messages:
            self.stall_deadline = monotonic() + self.stall_timeout
            await self.write_message(message)
        self.stall_deadline = inf
