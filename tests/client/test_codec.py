"""The codec and the framing, compared with protobuf's generated code."""

import numpy as np
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from hypothesis import given
from hypothesis import strategies as st

from lossd import InvalidInput
from lossd._protocol import framing
from lossd._protocol.codec import (
    CHUNK_BYTES,
    MessageDecoder,
    MessageEncoder,
    encode_unary_message,
    parse_header,
)
from lossd._protocol.message import TensorMessage
from lossd._utils.arrays import DTYPES
from lossd._utils.buffer_pool import BufferPool
from lossd.v1 import evaluate_pb2, linear_pb2, service_pb2
from lossd.v1.evaluate_pb2 import EvaluateRequest, EvaluateStreamRequest


@st.composite
def arrays(draw):
    shape, dtype = draw(st.lists(st.integers(0, 5), max_size=4)), draw(st.sampled_from(DTYPES))
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    array = array.transpose(draw(st.permutations(range(len(shape)))))
    array = array[(*(slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape), ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


def serialize_in_axis_order(array, tensor):
    return array.transpose(list(tensor.axis_order or range(array.ndim))).tobytes()


@given(arrays(), arrays())
def test_generated_code_decodes_codec_output(scores, weight):
    message = TensorMessage(EvaluateRequest(loss="svm"), {"head_weight": weight, "scores": scores})
    encoder = MessageEncoder(message)
    unary = EvaluateRequest.FromString(encode_unary_message(message))
    assert (unary.loss, tuple(unary.scores.shape)) == ("svm", scores.shape)
    assert unary.scores.data == serialize_in_axis_order(scores, unary.scores)
    assert unary.head_weight.data == serialize_in_axis_order(weight, unary.head_weight)
    data = unary.scores.data + unary.head_weight.data
    unary.scores.data = unary.head_weight.data = b""

    first, *others = map(EvaluateStreamRequest.FromString, encoder.iterate_messages(combine=False))
    assert (first.header, b"".join(chunk_message.chunk for chunk_message in others)) == (unary, data)
    (combined,) = map(service_pb2.EvaluateSessionRequest.FromString, encoder.iterate_messages(combine=True))
    assert (combined.header, combined.chunk) == (unary, data)


@given(arrays(), arrays(), st.integers(1, 200), st.booleans())
def test_codec_decodes_generated_code_output(scores, labels, chunk_bytes, inline_scores):
    header = EvaluateRequest.FromString(
        encode_unary_message(TensorMessage(EvaluateRequest(), {"scores": scores, "labels": labels}))
    )
    data = b""
    for tensor in [header.labels] if inline_scores else [header.scores, header.labels]:
        data, tensor.data = data + tensor.data, b""
    first = framing.decode_fields(EvaluateStreamRequest(header=header).SerializeToString())
    decoder = MessageDecoder(parse_header(EvaluateRequest, first[framing.HEADER]), BufferPool())
    for start in range(0, len(data), chunk_bytes):
        message = EvaluateStreamRequest(chunk=data[start : start + chunk_bytes]).SerializeToString()
        decoder.feed_chunk(framing.decode_fields(message)[framing.CHUNK])
    for sent, received in zip((scores, labels), decoder.get_message().arrays.values(), strict=True):
        assert (received.dtype, received.shape, received.tobytes()) == (
            sent.dtype,
            sent.shape,
            sent.tobytes(),
        )


@pytest.mark.parametrize("shape", [(3, 700_000), (1500, 1000), (2, 3, 600_000)])
def test_large_strided_array_is_sent_in_full_chunks(shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)[..., ::2]
    _, *messages = MessageEncoder(TensorMessage(EvaluateRequest(), {"scores": array})).iterate_messages(
        combine=True
    )
    chunks = [EvaluateStreamRequest.FromString(message).chunk for message in messages]
    assert {len(chunk) for chunk in chunks[:-1]} == {CHUNK_BYTES}
    assert b"".join(chunks) == array.tobytes()


def test_column_major_array_is_sent_without_transposing():
    array = np.asfortranarray(np.arange(24.0).reshape(2, 3, 4))
    scores = EvaluateRequest.FromString(
        encode_unary_message(TensorMessage(EvaluateRequest(), {"scores": array}))
    ).scores
    assert (scores.axis_order, scores.data) == ([2, 1, 0], array.tobytes("F"))


def test_stream_messages_share_field_numbers():
    streams = [
        message
        for module in (evaluate_pb2, linear_pb2, service_pb2)
        for name, message in module.DESCRIPTOR.message_types_by_name.items()
        if "Stream" in name or "Session" in name
    ]
    assert len(streams) == 8
    for field in (field for message in streams for field in message.fields):
        assert field.number == getattr(framing, field.name.upper())


@pytest.mark.parametrize("message", [b"\x12", b"\x12\x05abc", b"\x7b", b"\x12\x00\x12\x00", b"\xff" * 30])
def test_malformed_message_is_rejected(message):
    with pytest.raises(InvalidInput, match="malformed"):
        framing.decode_fields(message)


@pytest.mark.parametrize(
    "unknown",
    [
        b"\x78\x96\x01",
        b"\x18\x01",
        b"\x10\x00",
        b"\x79" + bytes(8),
        b"\x7d" + bytes(4),
        b"\x7a\x01x\x7a\x01y",
        b"\x1a\x01x\x1a\x01y",
        b"\x7b\x12\x01x\x7c",
        b"\xf8\x7f\x01" * 1000,
    ],
    ids=["varint", "varint 3", "wrong wire type", "fixed64", "fixed32", "bytes", "bytes 3", "group", "many"],
)
def test_unknown_fields_are_ignored(unknown):
    chunk = EvaluateStreamRequest(chunk=b"data").SerializeToString()
    for message in unknown + chunk, chunk + unknown:
        fields = framing.decode_fields(message)
        assert fields[framing.CHUNK] == EvaluateStreamRequest.FromString(message).chunk == b"data"
        assert framing.HEADER not in fields


@given(arrays(), arrays())
def test_unary_message_has_each_tensor_field_once(scores, labels):
    message = encode_unary_message(TensorMessage(EvaluateRequest(), {"scores": scores, "labels": labels}))
    assert [field.field_number for field in UnknownFieldSet(Empty.FromString(message))] == [1, 2]
