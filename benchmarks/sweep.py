"""Compares randomly sampled losses, dtypes, layouts, options, shapes and interfaces with PyTorch."""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from math import inf, prod
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import pytorch
from benchmarks.data import BFLOAT16, ERROR_RATES, MULTI_LABEL_LOSSES, SOFT_LABEL_LOSSES, make_random_batch
from benchmarks.interfaces import Interfaces, open_interfaces
from benchmarks.timing import format_milliseconds, format_shape, print_table, run_benchmark
from lossd_server.backends.cpu.thread_pool import get_thread_count

DTYPES = np.dtype("float64"), np.dtype("float32"), np.dtype("float16"), BFLOAT16
LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "channels last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "transposed": lambda x: x.swapaxes(0, 1).copy().swapaxes(0, 1),
    "sliced": lambda x: np.concatenate([x, x[..., :3]], axis=-1)[..., : x.shape[-1]],
}
SIZE_BUCKETS = {"under 10⁴": 1e4, "10⁴ to 10⁶": 1e6, "over 10⁶": inf}
"""The exclusive upper bound of each bucket's score count."""


class Case(NamedTuple):
    loss: str
    dtype: np.dtype
    layout: str
    variant: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.loss}, {self.dtype}, {self.layout}, {self.variant}, {format_shape(self.shape)}"


def sample_case(rng: random.Random) -> Case:
    loss = rng.choice(list(pytorch.UNREDUCED_LOSSES))
    variants = ["plain", "weights", "ignored labels", "metrics", "unreduced", "no gradient"]
    if loss not in MULTI_LABEL_LOSSES:
        variants.append("predictions")
    if loss in SOFT_LABEL_LOSSES:
        variants.append("soft labels")
    if loss == "softmaxlog":
        variants.append("smoothing")
    score_count = 10 ** rng.uniform(2.5, 7.4)
    class_count = round(2 * min(125_000, score_count / 2) ** rng.random())
    position_count = score_count / class_count
    spatial_shape = [round(position_count ** rng.uniform(0.1, 0.5)) for _ in range(rng.choice([0, 0, 1, 2]))]
    shape = (max(round(position_count / prod(spatial_shape)), 1), class_count, *spatial_shape)
    return Case(loss, rng.choice(DTYPES), rng.choice(list(LAYOUTS)), rng.choice(variants), shape)


def build_arguments(case: Case) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Returns the scores, labels and options for `evaluate`."""
    rng, is_multi_label = np.random.default_rng(1), case.loss in MULTI_LABEL_LOSSES
    scores, labels = make_random_batch(case.loss, case.shape, case.dtype)
    gradient = case.loss not in ERROR_RATES and case.variant != "no gradient"
    options: dict[str, Any] = {"loss": case.loss, "gradient": gradient}
    match case.variant:
        case "weights":
            options["instance_weights"] = rng.random(labels.shape, np.float32)
        case "ignored labels":
            labels.flat[1::5] = -100
        case "soft labels":
            divisor = 1 if is_multi_label else case.shape[1] / 2
            labels = (rng.random(case.shape) / divisor).astype(case.dtype)
        case "smoothing":
            options["label_smoothing"] = 0.1
        case "metrics":
            options["metrics"] = ["hinge" if is_multi_label else "classerror"]
        case "predictions":
            options["predictions"] = True
        case "unreduced":
            options["reduction"] = "none"
    apply_layout = LAYOUTS[case.layout]
    if labels.ndim == scores.ndim:
        labels = apply_layout(labels)
    return apply_layout(scores), labels, options


def build_baseline(case: Case, scores: Tensor, options: dict[str, Any]) -> pytorch.LossFunction:
    """Returns a PyTorch function that does the same work as `evaluate` with `options`."""
    unreduced_loss = pytorch.UNREDUCED_LOSSES[case.loss]
    mean_loss = pytorch.get_mean_loss(case.loss, scores)

    def compute_loss_with_ignored_labels(x: Tensor, c: Tensor) -> Tensor:
        return (unreduced_loss(x, c.clamp(min=0)) * (c >= 0)).sum(dtype=torch.float32) / (c >= 0).sum()

    def compute_loss_and_metric(x: Tensor, c: Tensor) -> Tensor:
        pytorch.UNREDUCED_LOSSES[options["metrics"][0]](x.detach(), c).mean()
        return mean_loss(x, c)

    def compute_loss_and_predictions(x: Tensor, c: Tensor) -> Tensor:
        x.argmax(1)
        return mean_loss(x, c)

    match case.variant:
        case "weights":
            weights = pytorch.to_tensor(options["instance_weights"])
            return lambda x, c: (unreduced_loss(x, c) * weights).sum() / weights.sum()
        case "ignored labels" if case.loss != "softmaxlog":
            return compute_loss_with_ignored_labels
        case "smoothing":
            return partial(functional.cross_entropy, label_smoothing=options["label_smoothing"])
        case "metrics":
            return compute_loss_and_metric
        case "predictions":
            return compute_loss_and_predictions
        case "unreduced":
            return unreduced_loss
    return mean_loss


def verify_calls(case: Case, calls: dict[str, Callable], expected: tuple[Any, Any]) -> None:
    # 16-bit scores contain ties, which PyTorch breaks differently for these two losses.
    if case.dtype.itemsize == 2 and case.loss in ("topkerror", "mshinge"):
        return
    for name, call in calls.items():
        loss, dzdx = call()
        # The frameworks' float16 gradients underflow.
        is_gradient_comparable = not (name in ("torch", "jax") and case.dtype == np.float16)
        pytorch.assert_matches_pytorch(loss, dzdx if is_gradient_comparable else None, expected)


def time_case(case: Case, interfaces: Interfaces, second_interface: str, compiled: bool) -> dict[str, float]:
    """Returns the seconds per call of `LocalClient`, of `second_interface` if supported, and of PyTorch."""
    scores, labels, options = build_arguments(case)
    x, c = pytorch.to_tensor(scores), pytorch.to_tensor(labels)
    baseline = build_baseline(case, x, options)
    calls = {
        name: call
        for name in ("local", second_interface)
        if (call := interfaces.prepare_call(name, scores, labels, **options))
    }
    # PyTorch overflows and underflows in 16 bits, so the reference is computed in float64.
    run_eager = pytorch.add_backward_pass(baseline, options["gradient"])
    verify_calls(case, calls, run_eager(x.double(), c.double() if c.is_floating_point() else c))
    baseline_calls = {"eager": partial(run_eager, x, c)}
    if compiled:
        run_compiled = pytorch.add_backward_pass(pytorch.compile_loss(baseline), options["gradient"])
        baseline_calls["compiled"] = partial(run_compiled, x, c)
    seconds = run_benchmark(calls | baseline_calls, seconds=0.06, round_count=3)
    baseline_seconds = min(seconds.pop(name) for name in baseline_calls)
    return seconds | {"PyTorch": baseline_seconds}


def format_speedups(speedups: list[float]) -> str:
    return f"{geometric_mean(speedups):.2g}×, {min(speedups):.2g}×, {len(speedups)}" if speedups else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--cases", type=int, default=240)
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile, which is slow")
    arguments = parser.parse_args()

    torch.set_num_threads(get_thread_count())
    rng, speedups, local_results = random.Random(arguments.seed), defaultdict(list), []
    with open_interfaces() as interfaces:
        for _ in range(arguments.cases):
            case = sample_case(rng)
            timings = time_case(case, interfaces, rng.choice(Interfaces.NAMES[1:]), arguments.compiled)
            baseline_seconds = timings.pop("PyTorch")
            bucket = next(name for name, bound in SIZE_BUCKETS.items() if prod(case.shape) < bound)
            for name, seconds in timings.items():
                speedups[name, bucket].append(baseline_seconds / seconds)
            if prod(case.shape) > 1e4:
                cells = [
                    str(case),
                    format_milliseconds(timings["local"]),
                    format_milliseconds(baseline_seconds),
                ]
                local_results.append((baseline_seconds / timings["local"], cells))

    print_table(
        f"Speedup over in-process PyTorch, seed {arguments.seed}: geometric mean, lowest, case count",
        ["interface", *SIZE_BUCKETS],
        [
            [name, *(format_speedups(speedups[name, bucket]) for bucket in SIZE_BUCKETS)]
            for name in Interfaces.NAMES
        ],
    )
    print_table(
        "The lowest speedups of `LocalClient` above 10⁴ scores",
        ["case", "lossd, ms", "PyTorch, ms", "speedup"],
        [[*cells, f"{speedup:.2f}×"] for speedup, cells in sorted(local_results)[:12]],
    )
    mean_speedup = geometric_mean(speedup for speedup, _ in local_results)
    print(f"\nGeometric mean {mean_speedup:.1f}× over {len(local_results)} cases")


if __name__ == "__main__":
    main()
