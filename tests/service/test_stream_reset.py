"""Guards the private grpcio behavior on which `stream_reset` depends."""

import asyncio

import grpc

from lossd_server.service.stream_reset import enable_stream_reset, reset_stream
from tests.service.callers import DEDICATED_CHANNEL_OPTIONS


def test_grpcio_handler_has_the_expected_parent_task():
    async def run_server():
        enable_stream_reset()
        was_reset = asyncio.get_running_loop().create_future()

        async def handle_rpc(requests, context):
            await context.read()
            was_reset.set_result(reset_stream(asyncio.current_task()))
            raise asyncio.CancelledError

        handlers = {"Call": grpc.stream_stream_rpc_method_handler(handle_rpc)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", DEDICATED_CHANNEL_OPTIONS) as channel:
                await (call := channel.stream_stream("/Test/Call")(timeout=60)).write(b"")
                result = await asyncio.wait_for(was_reset, 60)
                call.cancel()
                return result
        finally:
            await server.stop(0)

    assert asyncio.run(run_server()), f"grpcio {grpc.__version__} changed the task that starts RPC handlers"
