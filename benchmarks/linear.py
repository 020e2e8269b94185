"""A language model's head over TCP and in process."""

import os
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np

import lossd
from benchmarks.timing import format_milliseconds, measure_memory_growth, print_table, run_benchmark
from lossd_server import LocalClient
from tests.servers import run_server

TOKEN_COUNT, FEATURE_COUNT, VOCABULARY_SIZE = 2048, 768, 50257
ROUND_COUNT = 3


def make_language_model_batch() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns features, labels and the head's weight."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((VOCABULARY_SIZE, FEATURE_COUNT), np.float32)
    weight /= FEATURE_COUNT**0.5
    features = rng.standard_normal((TOKEN_COUNT, FEATURE_COUNT), np.float32)
    return features, rng.integers(VOCABULARY_SIZE, size=TOKEN_COUNT), weight


def assert_outputs_agree(reference_output: tuple, *other_outputs: tuple) -> None:
    for output in other_outputs:
        for actual, expected in zip(reference_output, output, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@contextmanager
def run_counting_proxy(address: str) -> Iterator[tuple[str, list[int]]]:
    """Yields the address of a TCP proxy for `address`, and the sizes of the chunks that it forwards."""
    host, port = address.split(":")
    chunk_sizes = []

    def forward_bytes(source: socket.socket, destination: socket.socket) -> None:
        with suppress(OSError):
            while chunk := source.recv(1 << 20):
                chunk_sizes.append(len(chunk))
                destination.sendall(chunk)
            destination.shutdown(socket.SHUT_WR)

    def handle_connection(client_socket: socket.socket, *_: object) -> None:
        with socket.create_connection((host, int(port))) as server_socket:
            threading.Thread(target=forward_bytes, args=(server_socket, client_socket), daemon=True).start()
            forward_bytes(client_socket, server_socket)

    with socketserver.ThreadingTCPServer((host, 0), handle_connection) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"{host}:{proxy.server_address[1]}", chunk_sizes
        proxy.shutdown()


def benchmark_remote_head() -> Iterator[list[str]]:
    features, labels, weight = make_language_model_batch()
    head = lossd.Linear(weight)

    def send_features(client: lossd.Client) -> tuple:
        result = client.evaluate(features, labels, head=head, gradient=True)
        return result.loss, result.dzdx

    def send_scores(client: lossd.Client) -> tuple:
        result = client.evaluate(features @ weight.T, labels, gradient=True)
        return result.loss, result.dzdx @ weight

    reference_name = "head on the server"
    methods = {reference_name: send_features, "scores computed by the worker": send_scores}
    transferred_bytes, outputs = {}, []
    with run_server() as server, lossd.Client(server.address, shared_memory=False) as client:
        send_features(client)  # Uploads the head.
        for name, method in methods.items():
            with (
                run_counting_proxy(server.address) as (proxy_address, chunk_sizes),
                lossd.Client(proxy_address, shared_memory=False) as proxied_client,
            ):
                outputs.append(method(proxied_client))
                transferred_bytes[name] = sum(chunk_sizes)
        assert_outputs_agree(*outputs)
        calls = {name: partial(method, client) for name, method in methods.items()}
        seconds = run_benchmark(calls, round_count=ROUND_COUNT)
    for name in methods:
        yield [
            name,
            f"{transferred_bytes[name] / 1e6:.1f}",
            f"{transferred_bytes[name] / transferred_bytes[reference_name]:.1f}×",
            format_milliseconds(seconds[name]),
            f"{seconds[name] / seconds[reference_name]:.2f}×",
        ]


def build_head_implementations() -> dict[str, Callable[[], tuple]]:
    """Each implementation returns (loss, dzdx, dzdw)."""
    # Imported here so that PyTorch is not loaded during `benchmark_remote_head`.
    import torch
    from torch.nn import functional

    features, labels, weight = make_language_model_batch()
    client, head = LocalClient("cpu"), lossd.Linear(weight)
    parameters = torch.from_numpy(features).requires_grad_(), torch.from_numpy(weight).requires_grad_()

    def run_lossd() -> tuple:
        result = client.evaluate(features, labels, head=head, gradient=True, head_gradient=True)
        return result.loss, result.dzdx, result.dzdw

    def run_pytorch(criterion: Callable) -> tuple:
        loss = criterion(*parameters, torch.from_numpy(labels))
        return loss.item(), *(gradient.numpy() for gradient in torch.autograd.grad(loss, parameters))

    def compute_eager_loss(features: Any, weight: Any, labels: Any) -> Any:
        return functional.cross_entropy(functional.linear(features, weight), labels)

    chunked_loss = partial(functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    # Cache the head before timing, since PyTorch also starts with its weight in memory.
    client.evaluate(features[:1], labels[:1], head=head, gradient=True)
    return {
        "lossd": run_lossd,
        "PyTorch eager": partial(run_pytorch, compute_eager_loss),
        "PyTorch compiled": partial(run_pytorch, torch.compile(compute_eager_loss)),
        "F.linear_cross_entropy, chunked": partial(run_pytorch, chunked_loss),
    }


def build_matmul_baseline() -> Callable[[], None]:
    """The forward and two backward matrix products alone, by NumPy's BLAS, into preallocated outputs."""
    features, _, weight = make_language_model_batch()
    scores, dzdx, dzdw = np.empty((TOKEN_COUNT, VOCABULARY_SIZE), np.float32), features.copy(), weight.copy()

    def run_matmuls() -> None:
        np.matmul(features, weight.T, out=scores)
        np.matmul(scores, weight, out=dzdx)
        np.matmul(scores.T, features, out=dzdw)

    return run_matmuls


def measure_first_call_bytes(name: str) -> int:
    """Returns the peak growth in resident memory during an implementation's first call."""
    call = build_head_implementations()[name]
    with measure_memory_growth(os.getpid()) as growth:
        call()
    return growth.peak_bytes


def benchmark_local_head() -> Iterator[list[str]]:
    extra_bytes = {}
    for name in ("lossd", "PyTorch eager"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            extra_bytes[name] = pool.submit(measure_first_call_bytes, name).result()
    calls = build_head_implementations()
    assert_outputs_agree(*(call() for call in calls.values()))
    timings = run_benchmark(
        calls | {"the three matrix products alone": build_matmul_baseline()}, round_count=2
    )
    for name, seconds in timings.items():
        extra_megabytes = f"{extra_bytes[name] / 1e6:.0f}" if name in extra_bytes else ""
        yield [name, format_milliseconds(seconds), f"{seconds / timings['lossd']:.2f}×", extra_megabytes]


def main() -> None:
    shape = f"{TOKEN_COUNT} tokens, F = {FEATURE_COUNT}, D = {VOCABULARY_SIZE}, float32"
    columns = ["method", "MB transferred", "relative", "ms", "relative"]
    print_table(f"A head over TCP: {shape}, loss and dzdx", columns, benchmark_remote_head())
    columns = ["implementation", "ms", "relative", "extra MB"]
    print_table(f"A head in process: {shape}, loss, dzdx and dzdw", columns, benchmark_local_head())


if __name__ == "__main__":
    main()
