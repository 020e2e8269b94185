"""Converts between a `TensorMessage` and serialized messages, for requests and responses of every method."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from lossd._errors import InvalidInput
from lossd._protocol.framing import CHUNK, HEADER, encode_field, encode_field_prefix
from lossd._protocol.message import TensorMessage
from lossd._protocol.tensors import WIRE_DTYPES, TensorSpec, get_tensor_fields, parse_tensor_spec
from lossd._utils.arrays import get_axis_order, view_with_axis_order
from lossd._utils.buffer_pool import MIN_POOLED_BYTES, BufferPool
from lossd.v1.tensor_pb2 import Tensor

CHUNK_BYTES = 1 << 20
MAX_HEADER_BYTES = 1 << 16
MAX_CACHED_HEADER_BYTES = 512
MAX_MESSAGE_BYTES = 4 << 20
"""gRPC's default, so that no client has to raise its limit."""


class MessageEncoder:
    """Serializes a `TensorMessage` as a stream: a header, then the tensors' data in chunks.

    Attributes:
        header: The serialized header, whose tensors have no `data`.
        streamed_bytes: The size of the chunks, which omit the arrays that have `region_offsets`.
    """

    __slots__ = ("_streamed_arrays", "header", "streamed_bytes")

    def __init__(self, message: TensorMessage, region_offsets: Mapping[str, int] = {}) -> None:
        header, arrays = message
        # The tensor fields are appended to the serialized header, which leaves `header` unmodified.
        segments = [header.SerializeToString()]
        self._streamed_arrays: list[np.ndarray] = []
        self.streamed_bytes = 0
        for name, number in _sort_tensor_fields(header.DESCRIPTOR, *arrays):
            if (array := arrays[name]) is not None:
                order = () if array.flags.c_contiguous else get_axis_order(array)
                offset = region_offsets.get(name)
                segments.append(_encode_tensor_field(number, array.dtype, array.shape, order, offset))
                if offset is None and array.size:
                    self._streamed_arrays.append(array.transpose(order) if order else array)
                    self.streamed_bytes += array.nbytes
        self.header = b"".join(segments)

    def iterate_messages(self, *, combine: bool) -> Iterator[bytes]:
        """Yields the header, then the chunks. With `combine`, a single chunk is in the header's message."""
        header, size = self.header, self.streamed_bytes
        segments: list[Any] = [encode_field_prefix(HEADER, len(header)), header]
        if size and not (combine and size <= CHUNK_BYTES):
            chunks = _iterate_chunks(chain.from_iterable(map(_iterate_segments, self._streamed_arrays)))
            return chain([b"".join(segments)], chunks)
        if size:
            segments += encode_field_prefix(CHUNK, size), *map(np.ascontiguousarray, self._streamed_arrays)
        return iter([b"".join(segments)])


@lru_cache(maxsize=256)
def _sort_tensor_fields(descriptor: Any, *names: str) -> list[tuple[str, int]]:
    """Returns those of `names` that are tensor fields, with their numbers, in streaming order."""
    return [(name, number) for name, number in get_tensor_fields(descriptor).items() if name in names]


def encode_unary_message(message: TensorMessage) -> bytes:
    """Serializes `message` with inline tensor data. No field is repeated, as some decoders do not merge."""
    header, arrays = message
    segments = [header.SerializeToString()]
    for name, number in get_tensor_fields(header.DESCRIPTOR).items():
        if (array := arrays.get(name)) is not None:
            order = get_axis_order(array)
            prefix = _encode_tensor_spec(array.dtype, array.shape, order, None)
            prefix += encode_field_prefix(Tensor.DATA_FIELD_NUMBER, array.nbytes)
            segments += encode_field_prefix(number, len(prefix) + array.nbytes), prefix
            segments += _iterate_segments(array.transpose(order))
    return b"".join(segments)


def _encode_tensor_spec(
    dtype: np.dtype, shape: tuple[int, ...], order: tuple[int, ...], region_offset: int | None
) -> bytes:
    order = () if order == tuple(sorted(order)) else order
    tensor = Tensor(dtype=WIRE_DTYPES[dtype], shape=shape, axis_order=order, region_offset=region_offset)
    return tensor.SerializeToString()


@lru_cache(maxsize=1024)
def _encode_tensor_field(number: int, *spec: Any) -> bytes:
    return encode_field(number, _encode_tensor_spec(*spec))


def _iterate_segments(array: np.ndarray) -> Iterator[memoryview]:
    """Yields the bytes of `array` in row-major order. A strided array is copied one chunk at a time."""
    if array.flags.c_contiguous or array.nbytes <= CHUNK_BYTES:
        yield array.ravel().view(np.uint8).data
    elif rows_per_chunk := CHUNK_BYTES * len(array) // array.nbytes:
        for start in range(0, len(array), rows_per_chunk):
            yield from _iterate_segments(array[start : start + rows_per_chunk])
    else:
        for row in array:
            yield from _iterate_segments(row)


def _iterate_chunks(segments: Iterable[memoryview]) -> Iterator[bytes]:
    """Regroups `segments` into chunk messages of `CHUNK_BYTES`, except for the last."""
    pending, pending_bytes = [], 0
    for segment in segments:
        while segment:
            prefix = segment[: CHUNK_BYTES - pending_bytes]
            segment = segment[len(prefix) :]
            pending.append(prefix)
            pending_bytes += len(prefix)
            if pending_bytes == CHUNK_BYTES:
                yield b"".join((encode_field_prefix(CHUNK, pending_bytes), *pending))
                pending, pending_bytes = [], 0
    if pending_bytes:
        yield b"".join((encode_field_prefix(CHUNK, pending_bytes), *pending))


class ParsedHeader(NamedTuple):
    """A received header and its validated tensors. `streamed_bytes` of `total_bytes` follow as chunks.

    `tensors` travel through host memory, and `device_tensors` lie in a region of GPU memory.
    """

    header: Any
    tensors: Sequence[TensorSpec]
    total_bytes: int
    streamed_bytes: int
    device_tensors: Sequence[TensorSpec]


@lru_cache(maxsize=256)
def _parse_serialized_tensor(name: str, serialized: bytes) -> TensorSpec:
    return parse_tensor_spec(name, Tensor.FromString(serialized))


def parse_header(message_type: Any, serialized: bytes | memoryview) -> ParsedHeader:
    try:
        header = message_type.FromString(bytes(serialized))
    except DecodeError as error:
        raise InvalidInput(f"the message is not a valid {message_type.DESCRIPTOR.full_name}") from error
    tensors, device_tensors, total_bytes, streamed_bytes = [], [], 0, 0
    for name in filter(header.HasField, get_tensor_fields(message_type.DESCRIPTOR)):
        field = getattr(header, name)
        if len(serialized) <= MAX_CACHED_HEADER_BYTES:
            # The losses of a training loop's responses differ, but their tensors repeat.
            tensor = _parse_serialized_tensor(name, field.SerializeToString())
        else:
            tensor = parse_tensor_spec(name, field)
        if tensor.device_region_offset is not None:
            device_tensors.append(tensor)
            continue
        tensors.append(tensor)
        total_bytes += tensor.nbytes
        if not tensor.data and tensor.region_offset is None:
            streamed_bytes += tensor.nbytes
    return ParsedHeader(header, tensors, total_bytes, streamed_bytes, device_tensors)


class MessageDecoder:
    """Assembles a `TensorMessage` from chunks. Its arrays are uninitialized until `remaining_bytes` is 0."""

    __slots__ = ("_message", "_parsed", "_unfilled_buffers", "remaining_bytes")

    def __init__(self, parsed: ParsedHeader, buffers: BufferPool, region: np.ndarray | None = None) -> None:
        self._parsed = parsed
        arrays: dict[str, np.ndarray] = {}
        self._message = TensorMessage(parsed.header, arrays)
        self._unfilled_buffers: deque[memoryview] = deque()
        self.remaining_bytes = parsed.streamed_bytes
        for tensor in parsed.tensors:
            name, dtype, shape, order, size, data, offset, _ = tensor
            buffer = region
            if offset is not None:
                tensor.check_range("region_offset", offset, None if region is None else len(region))
            else:
                buffer = np.empty(size, np.uint8) if size < MIN_POOLED_BYTES else buffers.acquire_buffer(size)
                if data:
                    buffer.data[:] = data
                elif size:
                    self._unfilled_buffers.append(buffer.data)
            array = np.ndarray(shape, dtype, buffer, offset or 0)
            arrays[name] = view_with_axis_order(array, shape, order) if order else array

    def feed_chunk(self, chunk: memoryview) -> None:
        if len(chunk) > self.remaining_bytes:
            raise self._build_size_mismatch_error(len(chunk))
        self.remaining_bytes -= len(chunk)
        while chunk:
            buffer = self._unfilled_buffers.popleft()
            size = min(len(buffer), len(chunk))
            buffer[:size] = chunk[:size]
            chunk = chunk[size:]
            if size < len(buffer):
                self._unfilled_buffers.appendleft(buffer[size:])

    def get_message(self) -> TensorMessage:
        """Returns the complete message, or raises `InvalidInput` if chunks are missing."""
        if self.remaining_bytes:
            raise self._build_size_mismatch_error(0)
        return self._message

    def release_buffers(self) -> None:
        """Drops the arrays immediately, even if a traceback still references this decoder."""
        self._unfilled_buffers.clear()
        self._message.arrays.clear()

    def _build_size_mismatch_error(self, last_chunk_bytes: int) -> InvalidInput:
        expected = self._parsed.streamed_bytes
        received = expected - self.remaining_bytes + last_chunk_bytes
        tensors = "; ".join(
            f"{tensor.name}: {tensor.dtype}, shape {tensor.shape}"
            for tensor in self._parsed.tensors
            if not tensor.data and tensor.region_offset is None
        )
        return InvalidInput(
            f"received {received} bytes of tensor data, expected {expected} ({tensors or 'no chunks'})"
        )
