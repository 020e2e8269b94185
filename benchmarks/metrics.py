"""`predict` beside PyTorch, and the classification metrics beside TorchMetrics and scikit-learn."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import lossd
from benchmarks.timing import format_milliseconds, format_shape, print_table, run_benchmark
from lossd_server import LocalClient

PREDICT_SHAPES = (4096, 1000), (512, 50257)
FEATURE_COUNT, TOP_K = 768, 5
METRIC_CASES = [
    ((8, 21, 512, 512), ("iou", "f1", "confusion")),
    ((50000, 1000), ("accuracy", "ece")),
    ((50000, 1000), ("accuracy", "ece", "auroc")),
]


class MetricsBenchmark:
    """Runs on `device`, with the arrays already there."""

    def __init__(self, client: LocalClient, device: str) -> None:
        self.client, self.device = client, device
        torch.manual_seed(0)

    def time_calls(self, calls: dict[str, Callable[[], object]], round_count: int = 5) -> dict[str, float]:
        def run_and_wait(call: Callable[[], object]) -> None:
            call()
            if self.device != "cpu":
                torch.cuda.synchronize()

        return run_benchmark(
            {name: partial(run_and_wait, call) for name, call in calls.items()}, round_count=round_count
        )

    def measure_predict(self, shape: tuple[int, int]) -> list[str]:
        features = torch.randn(shape[0], FEATURE_COUNT, device=self.device)
        weight = torch.randn(shape[1], FEATURE_COUNT, device=self.device) / FEATURE_COUNT**0.5
        scores, output = features @ weight.T, np.empty(shape, np.float32)
        is_cpu = self.device == "cpu"
        predict = partial(self.client.predict, top_k=TOP_K, result_device="input")
        calls = {
            "lossd": partial(predict, scores),
            "PyTorch": lambda: scores.log_softmax(1).topk(TOP_K),
            "head": partial(predict, features, head=lossd.Linear(weight) if is_cpu else (weight, None)),
            "PyTorch head": lambda: (features @ weight.T).log_softmax(1).topk(TOP_K),
        }
        expected = calls["PyTorch"]().values
        for name in ("lossd", "head"):
            torch.testing.assert_close(calls[name]().log_probabilities, expected, rtol=1e-4, atol=1e-4)
        seconds = self.time_calls(calls)
        # Timed apart, because OpenBLAS's own threads keep spinning after a product.
        product = (
            partial(np.matmul, features.numpy(), weight.numpy().T, output)
            if is_cpu
            else lambda: features @ weight.T
        )
        product_seconds = self.time_calls({"product": product})["product"]
        return [
            format_shape(shape),
            format_milliseconds(seconds["lossd"]),
            f"{seconds['PyTorch'] / seconds['lossd']:.1f}×",
            format_milliseconds(seconds["head"]),
            f"{seconds['PyTorch head'] / seconds['head']:.1f}×",
            f"{seconds['head'] / product_seconds:.2f}×",
        ]

    def measure_metrics(self, shape: tuple[int, ...], names: Sequence[str]) -> list[str]:
        labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=self.device)
        scores = torch.randn(shape, device=self.device)
        scores.scatter_add_(1, labels[:, None], torch.full_like(scores[:, :1], 3))
        calls = {
            "lossd": partial(self.client.evaluate, scores, labels, metrics=names),
            "loss": partial(self.client.evaluate, scores, labels),
            "TorchMetrics": partial(run_torchmetrics, scores, labels, names),
        }
        actual = calls["lossd"]().metrics
        for name, value in calls["TorchMetrics"]().items():
            assert name == "confusion" or abs(actual[name] - value.item()) < 1e-3, name
        if self.device == "cpu" and "auroc" not in names:
            calls["scikit-learn"] = partial(run_sklearn, scores, labels, names)
        seconds = self.time_calls(calls, round_count=3)
        peer = min(seconds.keys() - {"lossd", "loss"}, key=seconds.get)
        return [
            format_shape(shape),
            ", ".join(names),
            format_milliseconds(seconds["lossd"]),
            f"{seconds[peer] / seconds['lossd']:.1f}× {peer}",
            f"{seconds['lossd'] / seconds['loss']:.1f}×",
        ]

    def print_tables(self) -> None:
        columns = (
            "logits",
            "from logits, ms",
            "speedup",
            "with a head, ms",
            "speedup",
            "relative to the product",
        )
        print_table(
            f"predict, top {TOP_K}, beside PyTorch", columns, map(self.measure_predict, PREDICT_SHAPES)
        )
        columns = (
            "logits",
            "loss and metrics",
            "ms",
            "speedup over the faster peer",
            "relative to the loss alone",
        )
        rows: Iterator[list[str]] = (self.measure_metrics(*case) for case in METRIC_CASES)
        print_table("Classification metrics", columns, rows)


def run_torchmetrics(scores: torch.Tensor, labels: torch.Tensor, names: Sequence[str]) -> dict[str, Any]:
    from torchmetrics.functional import classification

    functional.cross_entropy(scores, labels)
    functions = {
        "f1": "f1_score",
        "iou": "jaccard_index",
        "confusion": "confusion_matrix",
        "ece": "calibration_error",
    }
    predictions, values = scores.argmax(1), {}
    for name in names:
        function = getattr(classification, f"multiclass_{functions.get(name, name)}")
        options = {"average": "micro"} if name == "accuracy" else {}
        inputs = scores if name in ("ece", "auroc") else predictions
        values[name] = function(inputs, labels, scores.shape[1], validate_args=False, **options)
    return values


def run_sklearn(scores: torch.Tensor, labels: torch.Tensor, names: Sequence[str]) -> None:
    """PyTorch computes the loss and the softmax, since scikit-learn's are slower."""
    from sklearn import calibration, metrics

    functional.cross_entropy(scores, labels)
    arguments = labels.numpy().ravel(), scores.numpy().argmax(1).ravel()
    if "ece" in names:
        metrics.accuracy_score(*arguments)
        calibration.calibration_curve(
            arguments[0] == arguments[1], scores.softmax(1).amax(1).numpy(), n_bins=15
        )
    else:
        metrics.jaccard_score(*arguments, average="macro")
        metrics.f1_score(*arguments, average="macro")
        metrics.confusion_matrix(*arguments)


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    MetricsBenchmark(LocalClient(device), device).print_tables()
