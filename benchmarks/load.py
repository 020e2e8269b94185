"""One server under concurrent load, over TCP: `python -m benchmarks.load [overload] [latency] [soak]`."""

import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from statistics import median

import grpc
import numpy as np
import psutil

import lossd
from benchmarks.data import assert_correct_cross_entropy, make_random_batch
from benchmarks.timing import format_milliseconds, print_table
from tests.servers import run_server, wait_until

type Batch = tuple[np.ndarray, np.ndarray]
type TableRow = tuple[str, str, str]

MIB = 1 << 20
MEMORY_LIMIT_BYTES, OVERLOAD_CALLER_COUNT = 256 * MIB, 32
LATENCY_SECONDS = 13
SOAK_CALL_COUNT, SOAK_CALLER_COUNT = 100_000, 4
SMALL_SHAPE, LARGE_SHAPE = (32, 10), (25_000, 1000)


def make_batch(shape: tuple[int, int]) -> Batch:
    return make_random_batch("softmaxlog", shape)


def make_batch_of_size(byte_count: int) -> Batch:
    return make_batch((byte_count // 4096, 1024))


def connect_over_tcp(address: str) -> lossd.Client:
    return lossd.Client(address, shared_memory=False)


def evaluate_and_verify(client: lossd.Client, batch: Batch) -> lossd.Result:
    result = client.evaluate(*batch, gradient=True)
    assert_correct_cross_entropy(result.loss, result.dzdx, *batch)
    return result


def create_process_pool(process_count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"))


def measure_overload() -> Iterator[TableRow]:
    batch = make_batch_of_size(10 * MEMORY_LIMIT_BYTES // OVERLOAD_CALLER_COUNT)
    with (
        run_server("--memory-limit", MEMORY_LIMIT_BYTES) as server,
        ThreadPoolExecutor(OVERLOAD_CALLER_COUNT) as pool,
    ):
        process = psutil.Process(server.process.pid)
        evaluate_and_verify(connect_over_tcp(server.address), make_batch_of_size(MIB))
        idle_bytes = peak_bytes = process.memory_info().rss
        expected = evaluate_and_verify(connect_over_tcp(server.address), batch)

        def returns_expected_result() -> bool:
            with connect_over_tcp(server.address) as client:
                result = client.evaluate(*batch, gradient=True)
            return result.loss == expected.loss and np.array_equal(result.dzdx, expected.dzdx)

        futures = [pool.submit(returns_expected_result) for _ in range(OVERLOAD_CALLER_COUNT)]
        while wait(futures, 0.002).not_done:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
    correct_count = sum(not future.exception() and future.result() for future in futures)
    scenario = f"{OVERLOAD_CALLER_COUNT} callers send 10× the memory limit"
    growth_ratio = (peak_bytes - idle_bytes) / MEMORY_LIMIT_BYTES
    yield f"{scenario}: correct results", str(correct_count), str(OVERLOAD_CALLER_COUNT)
    yield "the same: peak resident memory above idle", f"{growth_ratio:.2f}× the limit", "≤ 1.25×"


def send_large_requests(address: str, deadline: float) -> int:
    """Sends 100 MB requests until `time.time()` reaches `deadline`, and returns their count."""
    client, batch, call_count = connect_over_tcp(address), make_batch(LARGE_SHAPE), 0
    while time.time() < deadline:
        client.evaluate(*batch, gradient=True)
        call_count += 1
    return call_count


def measure_latency() -> Iterator[TableRow]:
    channel_options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with (
        run_server() as server,
        create_process_pool(2) as pool,
        grpc.insecure_channel(server.address, channel_options) as channel,
    ):
        client, batch = connect_over_tcp(server.address), make_batch(SMALL_SHAPE)
        evaluate_and_verify(client, make_batch(LARGE_SHAPE))
        evaluate_and_verify(client, batch)
        check_health = channel.unary_unary("/grpc.health.v1.Health/Check")
        deadline = time.time() + LATENCY_SECONDS
        senders = [pool.submit(send_large_requests, server.address, deadline) for _ in range(2)]
        wait_until(lambda: server.get_metric("lossd_calls_running") == 2)
        latencies, health_codes = [], Counter[str]()
        while time.time() < deadline:
            start = time.perf_counter()
            client.evaluate(*batch, gradient=True)
            latencies.append(time.perf_counter() - start)
            health_codes[check_health.future(b"", timeout=1).code().name] += 1
            time.sleep(0.002)
        large_call_count = sum(sender.result() for sender in senders)
    scenario = f"small calls during {large_call_count} calls of 100 MB from two callers"
    median_ms, p99_ms = map(format_milliseconds, (median(latencies), np.quantile(latencies, 0.99)))
    yield f"{scenario}: median, p99", f"{median_ms}, {p99_ms} ms", "p99 ≤ 50 ms"
    yield (
        "the same: health checks answered within 1 s",
        f"{health_codes['OK']} of {health_codes.total()}",
        "all",
    )


def send_mixed_requests(address: str, call_count: int, seed: int) -> None:
    """Sends mostly small requests, and some that are large, use a head, are invalid, cancelled or expired."""
    small_batch = make_batch(SMALL_SHAPE)
    medium_batch, large_batch = make_batch_of_size(MIB // 2), make_batch_of_size(4 * MIB)
    head = lossd.Linear(make_batch((10, 10))[0])
    rng = np.random.default_rng(seed)
    with connect_over_tcp(address) as client:

        def send_invalid_labels() -> None:
            scores, labels = small_batch
            with suppress(lossd.InvalidInput):
                client.evaluate(scores, labels + 10)

        def submit_and_cancel() -> None:
            future = client.submit(*large_batch, gradient=True)
            time.sleep(rng.uniform(0, 0.01))
            future.cancel()

        def send_with_short_timeout() -> None:
            with suppress(lossd.DeadlineExceeded):
                client.evaluate(*large_batch, gradient=True, timeout=rng.uniform(0.001, 0.01))

        probability_by_call = {
            lambda: client.evaluate(*small_batch, gradient=True): 0.80,
            lambda: client.evaluate(*small_batch, loss="svm", metrics=["classerror"]): 0.10,
            lambda: client.evaluate(*small_batch, head=head, head_gradient=True): 0.04,
            lambda: client.evaluate(*medium_batch, gradient=True): 0.03,
            send_invalid_labels: 0.01,
            submit_and_cancel: 0.01,
            send_with_short_timeout: 0.01,
        }
        evaluate_and_verify(client, small_batch)
        for call in rng.choice(list(probability_by_call), call_count, p=list(probability_by_call.values())):
            call()
        evaluate_and_verify(client, large_batch)


def measure_soak() -> Iterator[TableRow]:
    calls_per_task = SOAK_CALL_COUNT // 4 // SOAK_CALLER_COUNT
    with run_server() as server, create_process_pool(SOAK_CALLER_COUNT) as pool:
        process, samples = psutil.Process(server.process.pid), []
        for quarter in range(4):
            seeds = range(quarter * SOAK_CALLER_COUNT, (quarter + 1) * SOAK_CALLER_COUNT)
            futures = [
                pool.submit(send_mixed_requests, server.address, calls_per_task, seed) for seed in seeds
            ]
            for future in futures:
                future.result()
            wait_until(lambda: server.get_metric("lossd_memory_in_use_bytes") == 0)
            time.sleep(0.2)
            samples.append((process.memory_info().rss // MIB, process.num_threads(), process.num_fds()))
        cancelled_count = server.get_metric("lossd_errors_total", code="CANCELLED")
    scenario = f"{SOAK_CALL_COUNT:,} mixed calls, {cancelled_count:.0f} cancelled, after each quarter"
    for index, resource_name in enumerate(("resident MiB", "threads", "file descriptors")):
        yield f"{scenario}: {resource_name}", ", ".join(str(sample[index]) for sample in samples), "constant"


def main() -> None:
    scenarios = {"overload": measure_overload, "latency": measure_latency, "soak": measure_soak}
    rows = (row for name in sys.argv[1:] or scenarios for row in scenarios[name]())
    print_table("A shared server", ("load", "measured", "target"), rows)


if __name__ == "__main__":
    main()
