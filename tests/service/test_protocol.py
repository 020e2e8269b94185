"""The gRPC protocol, as used by a client with only generated code."""

import base64
import json
import os
import shutil
import subprocess
from copy import copy
from functools import partial

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given, settings
from hypothesis import strategies as st

import lossd
from lossd._protocol import framing
from lossd.v1.evaluate_pb2 import EvaluateRequest, EvaluateResponse
from lossd.v1.linear_pb2 import FitRequest
from lossd.v1.service_pb2 import EvaluateSessionRequest, EvaluateSessionResponse
from lossd.v1.tensor_pb2 import DTYPE_FLOAT32, DTYPE_INT64, Tensor
from tests.service.callers import (
    Upload,
    assert_evaluate_succeeds,
    build_header,
    get_rpc_path,
    make_batch,
    make_sized_batch,
    split_into_chunks,
)


def evaluate(channel, request):
    return EvaluateResponse.FromString(
        channel.unary_unary(get_rpc_path("Evaluate"))(request.SerializeToString())
    )


def test_unary_call_matches_local_result(channel, local):
    response = evaluate(channel, build_header(*make_batch(), inline=True, gradient=True))
    expected = local.evaluate(*make_batch(), gradient=True)
    assert (response.loss, response.dzdx.data) == (expected.loss, expected.dzdx.tobytes())


@pytest.mark.parametrize(("data", "chunk_bytes"), [(make_batch(), 7), (make_sized_batch(5), 3_000_001)])
def test_chunks_may_be_split_at_any_offset(channel, local, data, chunk_bytes):
    upload = Upload(channel, build_header(*data, gradient=True)).send(
        b"", *split_into_chunks(*data, size=chunk_bytes)
    )
    header, dzdx = upload.read_response()
    expected = local.evaluate(*data, gradient=True)
    assert (header.loss, dzdx) == (expected.loss, expected.dzdx.tobytes())


def test_session_responds_in_request_order(channel, local):
    first, second = make_batch(seed=1), make_batch(seed=2)
    requests = [
        EvaluateSessionRequest(header=build_header(*first), chunk=split_into_chunks(*first)[0]),
        EvaluateSessionRequest(header=build_header(*second)),
        EvaluateSessionRequest(chunk=split_into_chunks(*second)[0]),
    ]
    session = channel.stream_stream(
        get_rpc_path("EvaluateSession"),
        EvaluateSessionRequest.SerializeToString,
        EvaluateSessionResponse.FromString,
    )
    one, admitted, two = session(iter(requests))
    assert admitted.HasField("admitted")
    assert [one.header.loss, two.header.loss] == [local.evaluate(*data).loss for data in (first, second)]


@pytest.mark.parametrize("size", [0, 1535, 1537])
@pytest.mark.parametrize("chunk_bytes", [1536, 2000])
def test_wrong_total_chunk_size_is_rejected(channel, size, chunk_bytes):
    upload = Upload(channel, build_header(*make_batch())).send(
        *split_into_chunks(np.zeros(size, np.uint8), size=chunk_bytes)
    )
    code, details = upload.half_close().read_failure()
    assert code == "INVALID_ARGUMENT"
    assert f"received {size} bytes of tensor data, expected 1536" in details
    assert "scores: float32, shape (32, 10); labels: int64, shape (32,)" in details


def test_oversized_header_is_rejected_before_any_data(channel):
    header = build_header(*make_batch())
    header.scores.shape[:] = 1 << 28, 1 << 10
    code, details = Upload(channel, header).read_failure()
    assert code == "INVALID_ARGUMENT"
    assert "(1 TiB)" in details
    assert "(64 MiB)" in details


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": 0}, "scores has dtype 0"),
        ({"dtype": 99}, "scores has dtype 99"),
        ({"shape": [-2, -2]}, "scores has shape (-2, -2)"),
        ({"shape": [0, 1 << 62, 1 << 62], "data": b""}, "scores has shape (0, "),
        ({"shape": [1] * 100}, "scores has 100 axes"),
        ({"axis_order": [1, 1]}, "scores has axis_order (1, 1)"),
        ({"data": bytes(15)}, "scores has 15 bytes of data, expected 16 (float32, shape (2, 2))"),
        ({"data": b""}, "received 0 bytes of tensor data, expected 16 (scores"),
        ({"region_offset": 0}, "scores has region_offset 0"),
    ],
)
def test_invalid_tensor_is_named_in_error(channel, change, message):
    scores = Tensor(**{"dtype": DTYPE_FLOAT32, "shape": [2, 2], "data": bytes(16)} | change)
    with pytest.raises(grpc.RpcError) as raised:
        evaluate(
            channel,
            EvaluateRequest(scores=scores, labels=Tensor(dtype=DTYPE_INT64, shape=[2], data=bytes(16))),
        )
    assert raised.value.code().name == "INVALID_ARGUMENT"
    assert message in raised.value.details()


@pytest.mark.parametrize(
    ("size", "compression", "code"),
    [(5 << 20, None, "RESOURCE_EXHAUSTED"), (1 << 20, grpc.Compression.Gzip, "UNIMPLEMENTED")],
)
def test_oversized_and_compressed_messages_are_rejected(channel, size, compression, code):
    call = channel.unary_unary(get_rpc_path("Evaluate")).future(bytes(size), compression=compression)
    assert call.code().name == code


def test_long_error_message_is_delivered(limited_server):
    with lossd.Client(limited_server.address, shared_memory=False) as client:
        with pytest.raises(lossd.InvalidInput, match="unknown"):
            client.evaluate(*make_batch(), loss="\N{SNOWMAN}" * 10_000)
        with pytest.raises(lossd.InvalidInput, match="the serialized options have"):
            client.evaluate(*make_batch(), loss="x" * 5_000_000)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 2, 2, 3, -1, 1 << 40]), max_size=4))
    dtype = draw(st.integers(0, 14))
    size = np.prod(shape, dtype=object) * [1, 8, 4, 2, 2, 8, 4, 2, 1, 8, 4, 2, 1, 1, 1][dtype]
    size = int(size) if 0 <= size < 1000 else 3
    data = draw(st.just(bytes(size)) | st.binary(min_size=size, max_size=size))
    return Tensor(
        dtype=dtype, shape=shape, data=data, axis_order=draw(st.just([]) | st.permutations(range(len(shape))))
    )


INTEGERS = st.sampled_from([-(2**63), -1, 0, 1, 2, 3, 2**31, 2**63 - 1])
STRATEGY_BY_FIELD_TYPE = {
    FieldDescriptor.TYPE_STRING: st.text(max_size=5) | st.sampled_from(["none", "sum"]),
    FieldDescriptor.TYPE_BYTES: st.binary(),
    FieldDescriptor.TYPE_BOOL: st.booleans(),
    FieldDescriptor.TYPE_DOUBLE: st.floats(),
    FieldDescriptor.TYPE_ENUM: st.integers(0, 3),
    FieldDescriptor.TYPE_SINT64: INTEGERS,
    FieldDescriptor.TYPE_UINT64: INTEGERS.map(abs),
}


@st.composite
def mutated_requests(draw, valid):
    """A valid request with a few of its fields replaced."""
    request = copy(valid)
    for field in draw(st.lists(st.sampled_from(list(request.DESCRIPTOR.fields)), max_size=3)):
        if field.message_type is Tensor.DESCRIPTOR:
            getattr(request, field.name).CopyFrom(draw(tensors()))
        elif field.message_type:
            getattr(request, field.name).MergeFromString(draw(mutated_requests(getattr(request, field.name))))
        elif field.name == "metrics":
            request.metrics.extend(draw(st.lists(st.text(max_size=5))))
        else:
            setattr(request, field.name, draw(STRATEGY_BY_FIELD_TYPE[field.type]))
    return request.SerializeToString()


def test_malformed_requests_are_rejected_and_server_survives(limited_server, channel):
    def stream_cases(names, valid):
        header, random_bytes = (
            mutated_requests(valid).map(partial(framing.encode_field, framing.HEADER)),
            st.binary(max_size=40),
        )
        return st.tuples(
            st.sampled_from(names), st.tuples(header) | st.lists(header | random_bytes, max_size=3)
        )

    valid = build_header(*make_batch(2, 2), inline=True, gradient=True)
    cases = st.one_of(
        st.tuples(st.just("Evaluate"), st.tuples(mutated_requests(valid) | st.binary(max_size=40))),
        stream_cases(["EvaluateStream", "EvaluateSession", "CheckGradientStream"], valid),
        stream_cases(["FitStream"], FitRequest(features=valid.scores, labels=valid.labels, epochs=2)),
    )
    codes = set()

    @settings(max_examples=int(os.environ.get("LOSSD_TEST_EXAMPLES", 300)))
    @given(cases)
    def send(case):
        call = channel.stream_stream(get_rpc_path(case[0]))(iter(case[1]), timeout=120)
        try:
            list(call)
        except grpc.RpcError:
            assert call.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), call.details()
        codes.add(call.code().name)

    send()
    assert {"OK", "INVALID_ARGUMENT"} <= codes
    with lossd.Client(limited_server.address) as client:
        assert_evaluate_succeeds(client)


def test_grpcurl_lists_the_service_and_gets_a_loss(limited_server):
    if not (shutil.which("grpcurl") or os.environ.get("LOSSD_TEST_EVERYTHING")):
        pytest.skip("grpcurl is not installed; .ci/run installs it")

    def run_grpcurl(*options, target):
        return subprocess.check_output(
            ["grpcurl", "-plaintext", *options, limited_server.address, target], text=True
        )

    def encode_tensor(array):
        data = base64.b64encode(array.tobytes()).decode()
        return {"dtype": f"DTYPE_{array.dtype.name.upper()}", "shape": array.shape, "data": data}

    assert {"lossd.v1.LossService", "grpc.health.v1.Health"} <= set(run_grpcurl(target="list").split())
    request = {"scores": encode_tensor(np.array([[3.2, 5.1, -1.7]])), "labels": encode_tensor(np.array([0]))}
    response = run_grpcurl("-d", json.dumps(request), target="lossd.v1.LossService/Evaluate")
    assert json.loads(response)["loss"] == pytest.approx(2.0404, abs=1e-4)


@pytest.mark.slow
def test_tensor_above_protobuf_size_limit_is_streamed(server):
    rows, classes = 3 << 10, 1 << 18
    scores = np.broadcast_to(np.zeros(classes, np.float32), (rows, classes))
    with lossd.Client(server.address, shared_memory=False) as client:
        if client.info().limits["memory"] < 4 << 30:
            pytest.skip("this machine has too little memory")
        result = client.evaluate(scores, np.arange(rows), gradient=True, reduction="sum")
    assert result.loss == pytest.approx(rows * np.log(classes))
    assert (result.dzdx.argmin(axis=1) == np.arange(rows)).all()
