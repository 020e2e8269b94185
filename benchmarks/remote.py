"""A server on loopback against Triton Inference Server, and the server's memory use and startup time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

import numpy as np

import lossd
from benchmarks.data import make_random_batch
from benchmarks.remote_driver import TimedCall, serve_timing_requests
from benchmarks.timing import (
    ROUND_COUNT,
    format_milliseconds,
    format_shape,
    measure_memory_growth,
    print_table,
)
from tests.servers import run_server

PEER_PYTHON = os.environ.get("LOSSD_PEER_PYTHON", ".venv-peer/bin/python")
SMALL_SHAPE = 32, 10
LARGE_SHAPES = (256, 1000), (4096, 1000), (512, 50257)
ROUND_SECONDS = 0.4
CASES = [
    # (label, shape, shared_memory, thread_count)
    *[("TCP", shape, False, 1) for shape in (SMALL_SHAPE, *LARGE_SHAPES)],
    ("TCP, 16 callers", SMALL_SHAPE, False, 16),
    *[("shared memory", shape, True, 1) for shape in (SMALL_SHAPE, *LARGE_SHAPES)],
]


def prepare_call(address: str, scores: np.ndarray, labels: np.ndarray, shared_memory: bool) -> TimedCall:
    client = lossd.Client(address, shared_memory=shared_memory)

    def call() -> tuple[float, np.ndarray]:
        result = client.evaluate(scores, labels, gradient=True)
        return result.loss, result.dzdx

    return call


def request_timing(driver: subprocess.Popen, request: list[object]) -> float:
    print(json.dumps(request), file=driver.stdin, flush=True)
    return float(driver.stdout.readline())


def compare_with_triton() -> Iterator[list[str]]:
    with run_server() as server, ExitStack() as stack:
        commands = (
            [sys.executable, "-m", "benchmarks.remote", server.address],
            [PEER_PYTHON, "-m", "benchmarks.triton_peer"],
        )
        start_driver = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        drivers = [stack.enter_context(start_driver(command)) for command in commands]
        for label, shape, shared_memory, thread_count in CASES:
            request = [*shape, shared_memory, thread_count, ROUND_SECONDS]
            rounds = [[request_timing(driver, request) for driver in drivers] for _ in range(ROUND_COUNT)]
            lossd_seconds, triton_seconds = map(median, zip(*rounds, strict=True))
            yield [
                label,
                format_shape(shape),
                format_milliseconds(lossd_seconds),
                format_milliseconds(triton_seconds),
                f"{triton_seconds / lossd_seconds:.1f}×",
            ]


def measure_server_memory() -> Iterator[list[str]]:
    for shape in (4096, 1000), (512, 50257), (8192, 32000):
        scores, labels = make_random_batch("softmaxlog", shape)
        with run_server() as server, lossd.Client(server.address, shared_memory=False) as client:
            client.evaluate(scores[:2], labels[:2], gradient=True)
            with measure_memory_growth(server.process.pid) as growth:
                client.evaluate(scores, labels, gradient=True)
        payload_bytes = 2 * scores.nbytes + labels.nbytes
        yield [
            format_shape(shape),
            f"{payload_bytes / 2**20:.0f}",
            f"{growth.peak_bytes / 2**20:.0f}",
            f"{growth.peak_bytes / payload_bytes:.2f}×",
        ]


def measure_startup_seconds(cache_directory: str) -> float:
    start = time.perf_counter()
    with (
        run_server(env={"NUMBA_CACHE_DIR": cache_directory}) as server,
        lossd.Client(server.address) as client,
    ):
        client.evaluate(*make_random_batch("softmaxlog", SMALL_SHAPE), gradient=True)
        return time.perf_counter() - start


def main() -> None:
    if len(sys.argv) > 1:
        # `compare_with_triton` started this process as the driver for the server at that address.
        serve_timing_requests(partial(prepare_call, sys.argv[1]))
        return
    print_table(
        "Against Triton Inference Server, ms per call",
        ["transport", "shape", "lossd", "Triton", "speedup"],
        compare_with_triton(),
    )
    print_table(
        "Growth of the server's resident memory during one call",
        ["shape", "request and response, MiB", "growth, MiB", "ratio"],
        measure_server_memory(),
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        cells = [f"{measure_startup_seconds(cache_directory):.1f}" for _ in range(2)]
    print_table("From `lossd serve` to the first response, s", ["empty kernel cache", "warm cache"], [cells])


if __name__ == "__main__":
    main()
