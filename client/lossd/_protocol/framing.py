"""Encodes and decodes the top-level fields of stream messages without protobuf's copies of the payloads."""

from functools import cache, lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from lossd._errors import InvalidInput

HEADER, CHUNK, PROGRESS, ADMITTED, FAILURE = _FIELD_NUMBERS = range(1, 6)
"""Field numbers, which are the same in every stream message type."""

type Fields = dict[int, memoryview]

_LENGTH_DELIMITED = 2
_FIELD_NUMBER_BY_TAG = {number << 3 | _LENGTH_DELIMITED: number for number in _FIELD_NUMBERS}


@lru_cache(maxsize=1024)
def encode_field_prefix(number: int, length: int) -> bytes:
    """Returns the tag and the length that precede the payload of a length-delimited field."""
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(length)


def encode_field(number: int, payload: bytes) -> bytes:
    return encode_field_prefix(number, len(payload)) + payload


def decode_fields(message: bytes) -> Fields:
    """Returns views of the payloads of a stream message, by field number. Unknown fields are ignored."""
    fields: Fields = {}
    view, offset = memoryview(message), 0
    try:
        while offset < len(message):
            number = _FIELD_NUMBER_BY_TAG.get(message[offset])
            if number is None or number in fields:
                break
            length, offset = message[offset + 1], offset + 2
            if length > 0x7F:
                length, offset = _decode_varint(message, offset - 1)
            fields[number] = view[offset : offset + length]
            offset += length
    except IndexError:  # The length is truncated.
        pass
    return fields if offset == len(message) else _decode_with_protobuf(message)


def _decode_with_protobuf(message: bytes) -> Fields:
    """Handles unknown fields of every wire type, and malformed messages."""
    try:
        fields = _build_envelope_type().FromString(message).ListFields()
    except DecodeError as error:
        raise InvalidInput(f"a stream message of {len(message)} bytes is malformed protobuf") from error
    if any(field.number in (HEADER, CHUNK) and len(payloads) > 1 for field, payloads in fields):
        raise InvalidInput("a stream message is malformed: it has more than one header or chunk")
    return {field.number: memoryview(payloads[-1]) for field, payloads in fields}


@cache
def _build_envelope_type() -> Any:
    """Builds a message type that parses each field of any stream message as `repeated bytes`."""
    file = descriptor_pb2.FileDescriptorProto(name="envelope.proto")
    envelope = file.message_type.add(name="Envelope")
    for number in _FIELD_NUMBERS:
        envelope.field.add(name=f"field_{number}", number=number, type="TYPE_BYTES", label="LABEL_REPEATED")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Envelope"))


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _decode_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Returns the value and the offset after it."""
    value = shift = 0
    while (byte := message[offset]) > 0x7F and shift < 63:
        value |= (byte & 0x7F) << shift
        shift += 7
        offset += 1
    return value | byte << shift, offset + 1
