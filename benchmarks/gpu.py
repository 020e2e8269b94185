"""lossd on a GPU beside PyTorch, Liger-Kernel (if installed) and the hardware's limits.

The tables come in order of importance. Arguments select some by name, as in `python -m benchmarks.gpu head`.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import lossd
from benchmarks import focal, gpu_tuning, pytorch
from benchmarks.data import BFLOAT16, ERROR_RATES, MULTI_LABEL_LOSSES, PROBABILITY_LOSSES
from benchmarks.language_models import (
    COMBINED_OPTIONS,
    compute_cross_entropy,
    compute_teacher_kl,
    score_tokens,
)
from benchmarks.metrics import MetricsBenchmark
from benchmarks.timing import format_milliseconds, format_shape, print_table, run_benchmark
from lossd.torch import RemoteLoss
from lossd_server import LocalClient
from lossd_server.backends import open_backend
from tests.servers import run_server

type Row = list[str]

LOGIT_SHAPES = (4096, 32000), (4096, 50257), (8192, 128256)
LANGUAGE_MODEL_SHAPE = 8192, 4096, 131072
HAS_LIGER = find_spec("liger_kernel") is not None


def make_device_batch(
    loss: str, shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    scores = torch.empty(shape, dtype=dtype, device="cuda")
    scores = scores.uniform_(0.02, 0.98) if loss in PROBABILITY_LOSSES else scores.normal_(0, 2)
    if loss in MULTI_LABEL_LOSSES:
        return scores, torch.empty_like(scores).bernoulli_()
    return scores, torch.randint(shape[1], (shape[0], *shape[2:]), device="cuda")


def time_synchronized(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Wall-clock seconds from an idle device to an idle device."""

    def run_and_wait(call: Callable[[], object]) -> None:
        call()
        torch.cuda.synchronize()

    return run_benchmark({name: partial(run_and_wait, call) for name, call in calls.items()}, seconds=0.15)


def compute_gradients(
    criterion: Callable[..., torch.Tensor], labels: torch.Tensor, *inputs: torch.Tensor
) -> Any:
    loss = criterion(inputs[0], labels)
    return loss.detach(), *torch.autograd.grad(loss, inputs)


def format_comparison(seconds: Mapping[str, float], name: str) -> str:
    """A peer's milliseconds, and how many times lossd's that is."""
    if name not in seconds:
        return "not installed"
    return f"{format_milliseconds(seconds[name])} ({seconds[name] / seconds['lossd']:.2f}×)"


def measure_extra_bytes(call: Callable[[], Any]) -> int:
    """The peak of PyTorch's allocator, which lossd's workspace comes from, beyond inputs and gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, *gradients = call()
    return torch.cuda.max_memory_allocated() - before - sum(gradient.nbytes for gradient in gradients)


def benchmark_logits(client: LocalClient) -> None:
    def generate_rows() -> Iterator[Row]:
        for shape in LOGIT_SHAPES:
            scores, labels = make_device_batch("softmaxlog", shape, torch.bfloat16)
            criteria = {
                "lossd": RemoteLoss(client),
                "eager": functional.cross_entropy,
                "compiled": pytorch.compile_loss(functional.cross_entropy),
            }
            scores.requires_grad_()
            calls = {
                name: partial(compute_gradients, each, labels, scores) for name, each in criteria.items()
            }
            pytorch.assert_matches_pytorch(*calls["lossd"](), calls["eager"]())
            if HAS_LIGER:
                from liger_kernel.transformers import LigerCrossEntropyLoss

                # Liger overwrites its input.
                calls["liger"] = partial(
                    compute_gradients,
                    LigerCrossEntropyLoss(),
                    labels,
                    scores.detach().clone().requires_grad_(),
                )
            seconds = time_synchronized(calls)
            peers = [format_comparison(seconds, name) for name in ("eager", "compiled", "liger")]
            yield [format_shape(shape), format_milliseconds(seconds["lossd"]), *peers]

    columns = "bfloat16 logits", "lossd, ms", "PyTorch eager", "PyTorch compiled", "Liger"
    print_table("RemoteLoss in process, forward and backward", columns, generate_rows())


def benchmark_head(client: LocalClient) -> None:
    def measure_head(row_count: int, feature_count: int, class_count: int, is_trainable: bool) -> Row:
        features = torch.randn(
            row_count, feature_count, device="cuda", dtype=torch.bfloat16, requires_grad=True
        )
        weight = torch.randn(class_count, feature_count, device="cuda", dtype=torch.bfloat16).mul_(0.02)
        labels = torch.randint(class_count, (row_count,), device="cuda")
        inputs = (features, weight.requires_grad_()) if is_trainable else (features,)
        criteria = {
            "lossd": RemoteLoss(client, head=(weight, None)),
            "eager": lambda x, y: functional.cross_entropy(functional.linear(x, weight).float(), y),
        }
        if HAS_LIGER:
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            criteria["liger"] = partial(LigerFusedLinearCrossEntropyLoss(), weight)
        calls = {name: partial(compute_gradients, each, labels, *inputs) for name, each in criteria.items()}
        pytorch.assert_matches_pytorch(*calls["lossd"]()[:2], calls["eager"]()[:2])
        extra_bytes = [measure_extra_bytes(calls[name]) for name in ("lossd", "eager")]

        @torch.no_grad()
        def multiply_only() -> None:
            scores = features @ weight.T
            torch.mm(scores, weight)
            if is_trainable:
                torch.mm(scores.T, features)

        seconds = time_synchronized(calls | {"products": multiply_only})
        return [
            format_shape((row_count, feature_count, class_count)),
            "trainable" if is_trainable else "frozen",
            format_milliseconds(seconds["lossd"]),
            *[format_comparison(seconds, name) for name in ("products", "eager", "liger")],
            f"{extra_bytes[0] / 1e9:.2f} of {extra_bytes[1] / 1e9:.2f}",
        ]

    shapes = (4096, 4096, 128256), (4096, 768, 50257)
    rows = (measure_head(*shape, is_trainable) for shape in shapes for is_trainable in (True, False))
    columns = (
        "N×F×D",
        "head",
        "lossd, ms",
        "cuBLAS products alone",
        "PyTorch eager",
        "Liger",
        "extra GB, of eager's",
    )
    print_table("A bfloat16 head, forward and backward", columns, rows)


def benchmark_language_model(client: LocalClient) -> None:
    row_count, feature_count, class_count = LANGUAGE_MODEL_SHAPE
    features, teacher_features = torch.randn(2, row_count, feature_count, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(class_count, feature_count, device="cuda", dtype=torch.bfloat16).mul_(0.02)
    labels = torch.randint(class_count, (row_count,), device="cuda")
    teacher = lossd.Teacher(teacher_features, (weight, None))
    evaluate = partial(client.evaluate, features, head=(weight, None), result_device="input")

    def measure_case(name: str, call: Callable[[], Any], peer: Callable[[], Any], product_count: int) -> Row:
        pytorch.assert_matches_pytorch(call().loss, None, (peer(), None))
        seconds = time_synchronized({"lossd": call, "eager": peer, "product": lambda: features @ weight.T})
        product_seconds = product_count * seconds["product"]
        return [
            name,
            *map(format_milliseconds, (seconds["lossd"], product_seconds)),
            f"{seconds['lossd'] / product_seconds:.2f}×",
            format_comparison(seconds, "eager"),
        ]

    cases = [
        (
            "log-probabilities and entropy",
            partial(evaluate, labels, reduction="none", entropy=True),
            lambda: score_tokens(features, weight, labels)[0],
            1,
        ),
        (
            "Teacher, kl",
            partial(evaluate, teacher, loss="kl"),
            lambda: compute_teacher_kl((features @ weight.T).float(), (teacher_features @ weight.T).float()),
            2,
        ),
    ]
    columns = "case", "lossd, ms", "cuBLAS products alone", "time of the products", "PyTorch eager"
    print_table(
        f"A bfloat16 head of {format_shape(LANGUAGE_MODEL_SHAPE)}, forward",
        columns,
        (measure_case(*case) for case in cases),
    )


def benchmark_options(client: LocalClient) -> None:
    def measure_case(loss: str, shape: tuple[int, ...], options: dict[str, Any]) -> Row:
        scores, labels = make_device_batch(loss, shape, torch.float32)
        peer = partial(compute_cross_entropy, **options) if options else pytorch.get_mean_loss(loss, scores)
        calls = {
            "lossd": partial(
                client.evaluate, scores, labels, loss=loss, gradient=True, result_device="input", **options
            ),
            "eager": partial(pytorch.add_backward_pass(peer, gradient=True), scores, labels),
            "compiled": partial(
                pytorch.add_backward_pass(pytorch.compile_loss(peer), gradient=True), scores, labels
            ),
        }
        result = calls["lossd"]()
        pytorch.assert_matches_pytorch(result.loss, result.dzdx, calls["compiled"]())
        seconds = time_synchronized(calls)
        peers = [format_comparison(seconds, name) for name in ("eager", "compiled")]
        return [
            " + ".join([loss, *options]),
            format_shape(shape),
            format_milliseconds(seconds["lossd"]),
            *peers,
        ]

    cases = [(loss, shape, {}) for loss in focal.LOSS_NAMES for shape in focal.SHAPES]
    cases.append(("softmaxlog", (4096, 50257), COMBINED_OPTIONS))
    columns = "case", "float32 scores", "lossd, ms", "PyTorch eager", "PyTorch compiled"
    print_table(
        "Focal losses and softmax options, with gradient", columns, (measure_case(*case) for case in cases)
    )


def benchmark_server(client: LocalClient) -> None:
    def measure_shape(remote: lossd.Client, shape: tuple[int, int]) -> Row:
        scores, labels = make_device_batch("softmaxlog", shape, torch.bfloat16)
        copy = torch.empty_like(scores)
        scores.requires_grad_()
        clients = {"local": client, "remote": remote}
        calls = {
            name: partial(compute_gradients, RemoteLoss(each), labels, scores)
            for name, each in clients.items()
        }
        pytorch.assert_matches_pytorch(*calls["remote"](), calls["local"]())
        seconds = time_synchronized(calls | {"copy": lambda: copy.copy_(scores.detach())})
        overhead = seconds["remote"] - seconds["local"] - 2 * seconds["copy"]
        times = seconds["remote"], seconds["local"], 2 * seconds["copy"], overhead
        return [format_shape(shape), str(remote.last_transport), *map(format_milliseconds, times)]

    with run_server("--device", "cuda") as server, lossd.Client(server.address) as remote:
        columns = "bfloat16 logits", "transport", "server, ms", "in process", "two copies", "remainder"
        print_table(
            "Through a server on the same GPU",
            columns,
            (measure_shape(remote, each) for each in LOGIT_SHAPES),
        )


def benchmark_kernel(backend: Any) -> None:
    def measure_share(shape: tuple[int, int, int], dtype: np.dtype) -> str:
        [share] = gpu_tuning.measure_copy_shares(
            backend, shape, dtype, gpu_tuning.list_tilings(shape, dtype)[:1]
        )
        return f"{share:.0%}"

    dtypes = BFLOAT16, np.dtype("float32")
    rows = (
        [format_shape(shape), *(measure_share(shape, dtype) for dtype in dtypes)]
        for shape in gpu_tuning.SHAPES
    )
    print_table(
        "The softmaxlog kernel, as a share of a copy's speed", ("outer×D×inner", "bfloat16", "float32"), rows
    )


def benchmark_losses(client: LocalClient) -> None:
    def measure_ratio(loss: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
        scores, labels = make_device_batch(loss, shape, dtype)
        gradient = loss not in ERROR_RATES
        peer = pytorch.add_backward_pass(pytorch.get_mean_loss(loss, scores), gradient)
        evaluate = partial(
            client.evaluate, scores, labels, loss=loss, gradient=gradient, result_device="input"
        )
        result, exact_labels = evaluate(), labels.float() if labels.is_floating_point() else labels
        pytorch.assert_matches_pytorch(result.loss, result.dzdx, peer(scores.float(), exact_labels))
        seconds = time_synchronized({"lossd": evaluate, "eager": partial(peer, scores, labels)})
        return f"{seconds['eager'] / seconds['lossd']:.1f}×"

    shapes = (2048, 1000), (65536, 1000), (2048, 50257), (16, 21, 512, 512)
    cases = [(shape, dtype) for shape in shapes for dtype in (torch.bfloat16, torch.float32)]
    columns = (
        "loss",
        *(f"{format_shape(shape)} {str(dtype).removeprefix('torch.')}" for shape, dtype in cases),
    )
    rows = ([loss, *(measure_ratio(loss, *case) for case in cases)] for loss in pytorch.UNREDUCED_LOSSES)
    print_table("Each loss, times as fast as PyTorch eager", columns, rows)


def benchmark_overhead(client: LocalClient) -> None:
    scores, labels = make_device_batch("softmaxlog", (32, 10), torch.float32)
    peer = pytorch.add_backward_pass(functional.cross_entropy, gradient=True)
    seconds = run_benchmark(
        {
            "lossd": partial(client.evaluate, scores, labels, gradient=True, result_device="input"),
            "eager": partial(peer, scores, labels),
        }
    )
    row = [format_milliseconds(seconds["lossd"]), format_comparison(seconds, "eager")]
    print_table("The fixed cost of a call with gradient, on 32×10", ("lossd, ms", "PyTorch eager"), [row])


def benchmark_host(client: LocalClient) -> None:
    def measure_shape(shape: tuple[int, ...]) -> Row:
        device_scores, device_labels = make_device_batch("softmaxlog", shape, torch.float32)
        scores, labels = device_scores.cpu(), device_labels.cpu()
        pinned = scores.pin_memory()
        peer = pytorch.add_backward_pass(functional.cross_entropy, gradient=True)
        result = client.evaluate(scores, labels, gradient=True)
        pytorch.assert_matches_pytorch(result.loss, result.dzdx, peer(device_scores, device_labels))
        del result
        seconds = time_synchronized(
            {
                "lossd": partial(client.evaluate, scores, labels, gradient=True),
                "pinned": partial(client.evaluate, pinned, labels, gradient=True),
                "link": partial(device_scores.copy_, pinned),
                "eager": lambda: peer(scores.cuda(), labels.cuda())[1].cpu(),
            }
        )
        cells = [
            f"{format_milliseconds(seconds[name])} ({seconds['link'] / seconds[name]:.0%})"
            for name in ("lossd", "pinned")
        ]
        return [
            format_shape(shape),
            *cells,
            format_milliseconds(seconds["link"]),
            format_comparison(seconds, "eager"),
        ]

    columns = "float32", "pageable, ms (of the link's rate)", "pinned", "one upload", "PyTorch eager"
    print_table(
        "Host scores in, host gradient out", columns, map(measure_shape, [(4096, 50257), (65536, 1000)])
    )


def main() -> None:
    backend = open_backend("cuda")
    client = LocalClient(backend)
    print(backend.notes, f"PyTorch {torch.__version__}")
    tables = {
        "logits": partial(benchmark_logits, client),
        "head": partial(benchmark_head, client),
        "language_model": partial(benchmark_language_model, client),
        "options": partial(benchmark_options, client),
        "metrics": MetricsBenchmark(client, "cuda").print_tables,
        "server": partial(benchmark_server, client),
        "kernel": partial(benchmark_kernel, backend),
        "overhead": partial(benchmark_overhead, client),
        "host": partial(benchmark_host, client),
        "losses": partial(benchmark_losses, client),
    }
    failed_names = []
    for name in sys.argv[1:] or tables:
        try:
            tables[name]()
        except Exception:  # Time on a GPU is scarce, so the other tables still run.
            traceback.print_exc()
            failed_names.append(name)
        torch.cuda.empty_cache()
    if failed_names:
        sys.exit(f"failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
