"""The training-framework wrappers against a local PyTorch loss, and against `Client.evaluate`."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import chain

import jax
import numpy as np
import torch

import lossd
from benchmarks.data import make_random_batch
from benchmarks.timing import format_milliseconds, format_shape, print_table, run_benchmark
from lossd.jax import remote_loss
from lossd.torch import RemoteLoss
from lossd_server import LocalClient
from tests.servers import run_server

SHAPES = (256, 1000), (4096, 1000), (512, 50257)

type Step = Callable[[], tuple[object, object]]
"""Returns the mean cross-entropy and its gradient."""


def prepare_torch_step(criterion: Callable, scores: np.ndarray, labels: np.ndarray) -> Step:
    logits, targets = torch.from_numpy(scores).requires_grad_(), torch.from_numpy(labels)

    def run_step() -> tuple[object, object]:
        loss = criterion(logits, targets)
        loss.backward()
        gradient, logits.grad = logits.grad, None
        return loss.detach(), gradient

    return run_step


def prepare_jax_step(value_and_grad: Callable, scores: np.ndarray, labels: np.ndarray) -> Step:
    arrays = jax.device_put((scores, labels))
    return lambda: jax.block_until_ready(value_and_grad(*arrays))


def prepare_client_step(
    evaluate: Callable[..., lossd.Result], scores: np.ndarray, labels: np.ndarray
) -> Step:
    def run_step() -> tuple[object, object]:
        result = evaluate(scores, labels, gradient=True)
        return result.loss, result.dzdx

    return run_step


def verify_and_time_steps(steps: dict[str, Step]) -> list[float]:
    """Checks that all steps return the same values, and returns each step's seconds per call."""
    reference_step, *other_steps = steps.values()
    expected_values = reference_step()
    for step in other_steps:
        for actual, expected in zip(step(), expected_values, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-10)
    return list(run_benchmark(steps, seconds=0.5).values())


def compare_with_local_loss(client: lossd.Client) -> Iterator[list[str]]:
    criteria = {"local": torch.nn.functional.cross_entropy, "remote": RemoteLoss(client)}
    for shape in SHAPES:
        batch = make_random_batch("softmaxlog", shape)
        steps = {name: prepare_torch_step(criterion, *batch) for name, criterion in criteria.items()}
        local_seconds, remote_seconds = verify_and_time_steps(steps)
        yield [
            format_shape(shape),
            format_milliseconds(local_seconds),
            format_milliseconds(remote_seconds),
            f"{local_seconds / remote_seconds:.2f}×",
        ]


def compare_with_client(address: str, shared_memory: bool) -> Iterator[list[str]]:
    transport = "shared memory" if shared_memory else "TCP"
    async_client = lossd.AsyncClient(address, shared_memory=shared_memory)
    with lossd.Client(address, shared_memory=shared_memory) as client, asyncio.Runner() as runner:
        loop, value_and_grad = runner.get_loop(), jax.value_and_grad(remote_loss(client))

        def evaluate_on_event_loop(*batch: np.ndarray, **options: object) -> lossd.Result:
            return loop.run_until_complete(async_client.evaluate(*batch, **options))

        for shape in SHAPES:
            batch = make_random_batch("softmaxlog", shape)
            steps = {
                "Client": prepare_client_step(client.evaluate, *batch),
                "RemoteLoss": prepare_torch_step(RemoteLoss(client), *batch),
                "remote_loss": prepare_jax_step(value_and_grad, *batch),
                "remote_loss, jit": prepare_jax_step(jax.jit(value_and_grad), *batch),
                "AsyncClient": prepare_client_step(evaluate_on_event_loop, *batch),
            }
            client_seconds, *wrapper_seconds = verify_and_time_steps(steps)
            ratios = [f"{seconds / client_seconds:.2f}×" for seconds in wrapper_seconds]
            yield [format_shape(shape), transport, format_milliseconds(client_seconds), *ratios]
        runner.run(async_client.close())


def compare_in_process() -> Iterator[list[str]]:
    """Without a transport, the wrapper's fixed cost is the largest part of a small call."""
    client = LocalClient("cpu")
    for shape in (32, 10), *SHAPES:
        batch = make_random_batch("softmaxlog", shape)
        compiled_criterion = torch.compile(RemoteLoss(client), fullgraph=True, dynamic=False)
        steps = {
            "F.cross_entropy": prepare_torch_step(torch.nn.functional.cross_entropy, *batch),
            "LocalClient": prepare_client_step(client.evaluate, *batch),
            "RemoteLoss": prepare_torch_step(RemoteLoss(client), *batch),
            "RemoteLoss, compiled": prepare_torch_step(compiled_criterion, *batch),
        }
        yield [format_shape(shape), *map(format_milliseconds, verify_and_time_steps(steps))]


def main() -> None:
    print_table(
        "In process, forward and backward, float32, ms",
        ["shape", "F.cross_entropy", "LocalClient", "RemoteLoss", "RemoteLoss, compiled"],
        compare_in_process(),
    )
    with run_server() as server, lossd.Client(server.address) as client:
        print_table(
            "RemoteLoss on the server's host, forward and backward, float32",
            ["shape", "F.cross_entropy, ms", "RemoteLoss, ms", "speedup"],
            compare_with_local_loss(client),
        )
        print_table(
            "Time for loss and gradient, relative to Client.evaluate",
            [
                "shape",
                "transport",
                "Client, ms",
                "RemoteLoss",
                "remote_loss",
                "remote_loss, jit",
                "AsyncClient",
            ],
            chain(compare_with_client(server.address, True), compare_with_client(server.address, False)),
        )


if __name__ == "__main__":
    main()
