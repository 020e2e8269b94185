"""The options and losses for language models on a CPU, against PyTorch with equal thread counts.

`python -m benchmarks.language_models [options | distillation | head] ...`
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import lossd
from benchmarks import pytorch
from benchmarks.data import make_random_batch
from benchmarks.timing import (
    format_milliseconds,
    format_shape,
    measure_memory_growth,
    print_table,
    run_benchmark,
)
from lossd_server import LocalClient
from lossd_server.backends.cpu.thread_pool import get_thread_count

SCORES_SHAPE = 512, 50257
HEAD_SHAPE = 2048, 768, 50257
SPARSE_ENTRY_COUNT = 64
SOFTCAP, TEMPERATURE, Z_LOSS = 30.0, 2.0, 1e-4
COMBINED_OPTIONS = {"entropy": True, "softcap": SOFTCAP, "z_loss": Z_LOSS}


class Case(NamedTuple):
    labels: Any
    options: dict[str, Any]
    compute_peer: Callable[..., Any]
    """Maps the scores and the labels to the mean loss, or to that and the entropies."""
    peer_labels: Any


def compute_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    softcap: float = 0,
    temperature: float = 0,
    z_loss: float = 0,
    entropy: bool = False,
) -> Any:
    """PyTorch's equivalent of `softmaxlog` with these options."""
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if temperature:
        logits = logits / temperature
    log_probabilities = logits.log_softmax(-1)
    loss = functional.nll_loss(log_probabilities, labels)
    if z_loss:
        loss = loss + z_loss * logits.logsumexp(-1).square().mean()
    return (loss, compute_entropy(log_probabilities.detach())) if entropy else loss


def compute_entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def compute_kl(logits: Tensor, probabilities: Tensor) -> Tensor:
    return functional.kl_div(logits.log_softmax(-1), probabilities, reduction="batchmean")


def compute_reverse_kl(logits: Tensor, probabilities: Tensor) -> Tensor:
    return functional.kl_div(
        probabilities.log(), logits.log_softmax(-1), reduction="batchmean", log_target=True
    )


def compute_sparse_kl(logits: Tensor, labels: tuple[Tensor, Tensor]) -> Tensor:
    return functional.kl_div(logits.log_softmax(-1).gather(-1, labels[0]), labels[1], reduction="batchmean")


def compute_teacher_kl(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return functional.kl_div(
        logits.log_softmax(-1), teacher_logits.log_softmax(-1), reduction="batchmean", log_target=True
    )


def score_tokens(features: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's negative log-probability and entropy."""
    log_probabilities = functional.linear(features, weight).float().log_softmax(-1)
    return functional.nll_loss(log_probabilities, labels, reduction="none"), compute_entropy(
        log_probabilities
    )


def compare_cases(
    client: LocalClient, title: str, scores: np.ndarray, labels: np.ndarray, cases: Mapping[str, Case]
) -> None:
    def prepare_peer(compute_peer: Callable[..., Any], peer_labels: Any) -> Callable[[], Any]:
        return partial(
            pytorch.add_backward_pass(compute_peer, gradient=True), torch.from_numpy(scores), peer_labels
        )

    def measure_case(name: str, case: Case) -> list[str]:
        calls = {
            "lossd": partial(client.evaluate, scores, case.labels, gradient=True, **case.options),
            "plain": partial(client.evaluate, scores, labels, gradient=True),
            "eager": prepare_peer(case.compute_peer, case.peer_labels),
            "compiled": prepare_peer(pytorch.compile_loss(case.compute_peer), case.peer_labels),
        }
        result = calls["lossd"]()
        pytorch.assert_matches_pytorch(result.loss, result.dzdx, calls["compiled"]())
        del result
        seconds = run_benchmark(calls, seconds=0.3, round_count=3)
        times = (format_milliseconds(seconds[each]) for each in ("lossd", "eager", "compiled"))
        speedup = min(seconds["eager"], seconds["compiled"]) / seconds["lossd"]
        return [name, *times, f"{speedup:.1f}×", f"{seconds['lossd'] / seconds['plain']:.2f}×"]

    columns = "case", "lossd, ms", "PyTorch eager", "compiled", "speedup", "time of plain softmaxlog"
    rows = (measure_case(*item) for item in cases.items())
    print_table(f"{title}: {format_shape(scores.shape)} float32 with gradient", columns, rows)


def benchmark_options(client: LocalClient) -> None:
    scores, labels = make_random_batch("softmaxlog", SCORES_SHAPE)
    option_sets = [{name: value} for name, value in (COMBINED_OPTIONS | {"temperature": TEMPERATURE}).items()]
    cases = {
        " + ".join(options): Case(
            labels, options, partial(compute_cross_entropy, **options), torch.from_numpy(labels)
        )
        for options in (*option_sets, COMBINED_OPTIONS)
    }
    compare_cases(client, "Options of softmaxlog", scores, labels, cases)


def benchmark_distillation(client: LocalClient) -> None:
    scores, labels = make_random_batch("softmaxlog", SCORES_SHAPE)
    probabilities = torch.from_numpy(make_random_batch("softmaxlog", SCORES_SHAPE, seed=1)[0]).softmax(-1)
    values, indices = probabilities.topk(SPARSE_ENTRY_COUNT)
    sparse_labels = lossd.SparseLabels(indices.numpy(), values.numpy())
    cases = {
        "kl": Case(probabilities.numpy(), {"loss": "kl"}, compute_kl, probabilities),
        "reversekl": Case(probabilities.numpy(), {"loss": "reversekl"}, compute_reverse_kl, probabilities),
        "kl, SparseLabels": Case(sparse_labels, {"loss": "kl"}, compute_sparse_kl, (indices, values)),
    }
    compare_cases(client, "Distillation", scores, labels, cases)


def benchmark_head(client: LocalClient) -> None:
    row_count, feature_count, class_count = HEAD_SHAPE
    torch.manual_seed(0)
    features, teacher_features = torch.randn(2, row_count, feature_count)
    weight, teacher_weight = 0.05 * torch.randn(2, class_count, feature_count)
    labels, head = torch.randint(class_count, (row_count,)), lossd.Linear(weight)
    teacher = lossd.Teacher(teacher_features, lossd.Linear(teacher_weight))
    logits = torch.zeros(row_count, class_count)

    def distill_in_pytorch() -> tuple[float, Tensor]:
        leaf = features.detach().requires_grad_()
        loss = compute_teacher_kl(leaf @ weight.T, teacher_features @ teacher_weight.T)
        return loss.item(), torch.autograd.grad(loss, leaf)[0]

    cases = {
        "log-probabilities and entropy": (
            partial(client.evaluate, features, labels, head=head, reduction="none", entropy=True),
            lambda: (score_tokens(features, weight, labels)[0], None),
            [(features, weight.T, logits)],
        ),
        "Teacher, kl with gradient": (
            partial(client.evaluate, features, teacher, head=head, loss="kl", gradient=True),
            distill_in_pytorch,
            [
                (features, weight.T, logits),
                (teacher_features, teacher_weight.T, logits),
                (logits, weight, features.clone()),
            ],
        ),
    }

    def multiply_in_numpy(products: list[tuple[Tensor, ...]]) -> None:
        for left, right, out in products:
            np.matmul(left.numpy(), right.numpy(), out=out.numpy())

    def multiply_in_pytorch(products: list[tuple[Tensor, ...]]) -> None:
        for left, right, out in products:
            torch.mm(left, right, out=out)

    def generate_rows() -> Iterator[list[str]]:
        for name, (evaluate, run_peer, products) in cases.items():
            # This caches the heads and loads the kernels. Idle buffers would hide the call's own memory.
            evaluate()
            client._transport.engine.backend.buffers.clear()
            with measure_memory_growth(os.getpid()) as growth:
                result = evaluate()
            with measure_memory_growth(os.getpid()) as peer_growth:
                pytorch.assert_matches_pytorch(result.loss, result.dzdx, run_peer())
            calls = {
                "lossd": evaluate,
                "numpy": partial(multiply_in_numpy, products),
                "pytorch": partial(multiply_in_pytorch, products),
            }
            seconds = run_benchmark(calls, round_count=3)
            product_seconds = min(seconds["numpy"], seconds["pytorch"])
            yield [
                name,
                format_milliseconds(seconds["lossd"]),
                format_milliseconds(product_seconds),
                f"{seconds['lossd'] / product_seconds:.2f}×",
                f"{growth.peak_bytes / 1e6:.0f} of {peer_growth.peak_bytes / 1e6:.0f}",
            ]

    columns = (
        "case",
        "lossd, ms",
        "products alone, in the faster BLAS",
        "time of the products",
        "extra MB, of PyTorch eager's",
    )
    print_table(f"With a float32 head: {format_shape(HEAD_SHAPE)}", columns, generate_rows())


def main() -> None:
    torch.set_num_threads(get_thread_count())
    client = LocalClient("cpu")
    tables = {"options": benchmark_options, "distillation": benchmark_distillation, "head": benchmark_head}
    for name in sys.argv[1:] or tables:
        tables[name](client)


if __name__ == "__main__":
    main()
