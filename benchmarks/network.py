"""Large calls over TCP against echo servers, and through links with a limited rate and a delay."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np
import pyarrow as pa
import uvloop
from pyarrow import flight

import lossd
from benchmarks.data import assert_correct_cross_entropy, make_random_batch
from benchmarks.timing import format_milliseconds, print_table, run_benchmark
from lossd._protocol.codec import CHUNK_BYTES
from lossd._protocol.rpcs import TRANSFER_OPTIONS
from lossd_server.service.process import configure_process
from tests.proxy import run_proxy
from tests.servers import run_server

LARGE_SHAPE, SMALL_SHAPE = (25_000, 1000), (32, 10)
LINK_BYTES_PER_SECOND = 125e6
ROUND_TRIP_SECONDS = 0.001, 0.02
GRPC_OPTIONS = [*TRANSFER_OPTIONS.items(), ("grpc.enable_http_proxy", 0)]


class FlightEcho(flight.FlightServerBase):
    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        # Like a loss, it responds once it has the whole request.
        table = reader.read_all()
        writer.begin(table.schema)
        writer.write_table(table)


async def serve_grpc_echo() -> None:
    """Returns each group of messages after its last, which is shorter than a chunk."""

    async def echo_messages(requests: AsyncIterator[bytes], context: Any) -> None:
        messages = []
        async for message in requests:
            messages.append(message)
            if len(message) < CHUNK_BYTES:
                while messages:
                    await context.write(messages.pop(0))

    handlers = {"Call": grpc.stream_stream_rpc_method_handler(echo_messages)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Echo", handlers)], options=GRPC_OPTIONS
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)


def serve_role(role: str, *arguments: str) -> None:
    """Prints the address of a server, and runs it until stdin closes."""
    configure_process()
    if role == "grpc":
        uvloop.run(serve_grpc_echo())
        return
    with ExitStack() as stack:
        if role == "flight":
            address = f"127.0.0.1:{stack.enter_context(FlightEcho('grpc://127.0.0.1:0')).port}"
        else:
            address = stack.enter_context(run_proxy(arguments[0], *map(float, arguments[1:]))).address
        print(address, flush=True)
        sys.stdin.read()


@contextmanager
def start_role(*arguments: object) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.network", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def echo_with_flight(client: flight.FlightClient, scores: np.ndarray) -> pa.Table:
    table = pa.table({"scores": scores.ravel()})
    writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b""))
    with writer:
        writer.begin(table.schema)
        writer.write_table(table, max_chunksize=CHUNK_BYTES // scores.itemsize)
        writer.done_writing()
        return reader.read_all()


def echo_with_grpc(requests: SimpleQueue, responses: Iterator[bytes], chunks: list[bytes]) -> int:
    """The chunks are prepared and the responses dropped, so gRPC makes the only copies."""
    for chunk in chunks:
        requests.put(chunk)
    return sum(len(next(responses)) for _ in chunks)


def compare_with_echo_servers(client: lossd.Client) -> Iterator[list[str]]:
    with (
        start_role("flight") as flight_address,
        start_role("grpc") as grpc_address,
        flight.connect(
            f"grpc://{flight_address}", generic_options=[("grpc.enable_http_proxy", 0)]
        ) as flight_client,
        grpc.insecure_channel(grpc_address, GRPC_OPTIONS) as channel,
    ):
        requests: SimpleQueue = SimpleQueue()
        responses = channel.stream_stream("/Echo/Call")(iter(requests.get, None))
        for shape in SMALL_SHAPE, LARGE_SHAPE:
            scores, labels = make_random_batch("softmaxlog", shape)
            data = scores.tobytes()
            chunks = [data[start : start + CHUNK_BYTES] for start in range(0, len(data) + 1, CHUNK_BYTES)]
            calls = {
                "lossd": partial(client.evaluate, scores, labels, gradient=True),
                "flight": partial(echo_with_flight, flight_client, scores),
                "grpc": partial(echo_with_grpc, requests, responses, chunks),
            }
            result = calls["lossd"]()
            assert_correct_cross_entropy(result.loss, result.dzdx, scores, labels)
            assert np.array_equal(calls["flight"]()["scores"], scores.ravel())
            assert calls["grpc"]() == scores.nbytes
            del result
            seconds = run_benchmark(calls, seconds=2)
            yield [
                str(scores.nbytes),
                *map(format_milliseconds, seconds.values()),
                f"{2 * scores.nbytes / seconds['lossd'] / 1e6:.0f}",
                *(f"{seconds[peer] / seconds['lossd']:.2f}×" for peer in ("flight", "grpc")),
            ]
        requests.put(None)


def measure_link_utilization(address: str) -> Iterator[list[str]]:
    scores, labels = make_random_batch("softmaxlog", LARGE_SHAPE)
    for round_trip_seconds in ROUND_TRIP_SECONDS:
        with (
            start_role("proxy", address, LINK_BYTES_PER_SECOND, round_trip_seconds) as proxy_address,
            lossd.Client(proxy_address, shared_memory=False) as client,
        ):
            call = partial(client.evaluate, scores, labels, gradient=True)
            seconds = run_benchmark({"lossd": call}, seconds=0, round_count=3)["lossd"]
        # The request and the response use the link in turn.
        rate = (2 * scores.nbytes + labels.nbytes) / seconds
        yield [f"{round_trip_seconds * 1e3:g}", f"{rate / 1e6:.0f}", f"{rate / LINK_BYTES_PER_SECOND:.0%}"]


def main() -> None:
    if len(sys.argv) > 1:
        serve_role(*sys.argv[1:])
        return
    with run_server() as server, lossd.Client(server.address, shared_memory=False) as client:
        print_table(
            "A loss and its gradient against echo servers on loopback, ms per call",
            [
                "bytes each way",
                "lossd",
                "Flight",
                "grpcio",
                "lossd, MB/s",
                "against Flight",
                "against grpcio",
            ],
            compare_with_echo_servers(client),
        )
        print_table(
            f"A 100 MB call through a link of {LINK_BYTES_PER_SECOND / 1e6:.0f} MB/s",
            ["round trip, ms", "MB/s", "of the link's rate"],
            measure_link_utilization(server.address),
        )


if __name__ == "__main__":
    main()
