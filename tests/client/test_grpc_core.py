"""Guards the behavior of grpcio's private `cygrpc` module on which `grpc_core` depends."""

import grpc
import pytest

import lossd
from lossd._protocol.framing import HEADER, decode_fields
from lossd._transport.background import run_inline
from lossd._transport.grpc_core import CoreChannel, GrpcStream, grpc_users
from lossd.v1.service_pb2 import EvaluateSessionRequest
from tests.servers import wait_until
from tests.service.callers import build_header, get_rpc_path, make_batch, run_script


def test_segregated_call_exchanges_messages_and_is_freed(server):
    channel = CoreChannel(f"ipv4:{server.address}", {"grpc.enable_http_proxy": 0}, None)
    wait_until(lambda: channel.poll_state() is grpc.ChannelConnectivity.READY)
    stream = GrpcStream(channel, get_rpc_path("EvaluateSession"), (), None)
    request = EvaluateSessionRequest(header=build_header(*make_batch(), inline=True))
    for _ in range(2):
        stream.send_message(request.SerializeToString())
        assert HEADER in decode_fields(run_inline(stream.receive_message()))
    stream.close(half_close=True)
    wait_until(lambda: stream not in grpc_users)
    channel.close()
    assert channel.poll_state() is grpc.ChannelConnectivity.SHUTDOWN
    with pytest.raises(lossd.Unavailable, match="closed"):
        GrpcStream(channel, get_rpc_path("EvaluateSession"), (), None)


def test_client_survives_keyboard_interrupts(server):
    script = """
import signal
from lossd._transport.grpc_core import grpc_users
signal.signal(signal.SIGALRM, signal.default_int_handler)
client = lossd.Client(shared_memory=False)
assert_evaluate_succeeds(client)
for _ in range(3):
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        client.fit(*make_batch(4000, 8), **ENDLESS_FIT_OPTIONS)
    assert_evaluate_succeeds(client)
client.close()
wait_until(lambda: not grpc_users, 20)
"""
    run_script(script, LOSSD_ADDRESS=server.address)
