"""`LocalClient` against the faster of PyTorch eager and `torch.compile`, with equal thread counts.

`python -m benchmarks.local [LOSS ...]`
"""

import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from benchmarks import pytorch
from benchmarks.data import BFLOAT16, ERROR_RATES, make_random_batch
from benchmarks.timing import format_milliseconds, format_shape, print_table, run_benchmark, summarize_ratios
from lossd_server import LocalClient
from lossd_server.backends.cpu.thread_pool import get_thread_count

SHAPES = (256, 1000), (4096, 1000), (512, 50257), (65536, 10), (8, 21, 256, 256)
DEFAULT_LOSSES = "softmaxlog", "svm", "mshinge", "log", "classerror", "logistic", "hinge"
"""One loss from each family."""


def time_case(client: LocalClient, loss: str, shape: tuple[int, ...], dtype: np.dtype) -> dict[str, float]:
    scores, labels = make_random_batch(loss, shape, dtype)
    x, c = pytorch.to_tensor(scores), pytorch.to_tensor(labels)
    baseline, gradient = pytorch.get_mean_loss(loss, x), loss not in ERROR_RATES
    run_eager = pytorch.add_backward_pass(baseline, gradient)
    run_compiled = pytorch.add_backward_pass(pytorch.compile_loss(baseline), gradient)

    def run_lossd():
        return client.evaluate(scores, labels, loss=loss, gradient=gradient)

    result = run_lossd()
    pytorch.assert_matches_pytorch(result.loss, result.dzdx, run_compiled(x, c))
    del result
    return run_benchmark(
        {"lossd": run_lossd, "eager": lambda: run_eager(x, c), "compiled": lambda: run_compiled(x, c)}
    )


def generate_rows(
    client: LocalClient, losses: Sequence[str], speedups: dict[str, list[float]]
) -> Iterator[list[str]]:
    """Yields one table row per loss and dtype, and records each case's speedup in `speedups`."""
    for loss in losses:
        for dtype in (np.dtype("float32"), BFLOAT16):
            cells = []
            for shape in SHAPES:
                seconds = time_case(client, loss, shape, dtype)
                speedup = min(seconds["eager"], seconds["compiled"]) / seconds["lossd"]
                speedups.setdefault(loss, []).append(speedup)
                cells.append(f"{format_milliseconds(seconds['lossd'])} ({speedup:.1f}×)")
            yield [loss, dtype.name, *cells]


def compare_with_copy(client: LocalClient, shape: tuple[int, ...]) -> None:
    scores, labels = make_random_batch("softmaxlog", shape)
    destination = scores.copy()
    implementations = {
        "softmaxlog": lambda: client.evaluate(scores, labels, gradient=True),
        "copy to a new array": scores.copy,
        "copy to a reused array": lambda: np.copyto(destination, scores),
    }
    seconds = run_benchmark(implementations, seconds=1)
    title = f"Against a copy of {format_shape(shape)} scores, ms"
    print_table(title, list(seconds), [map(format_milliseconds, seconds.values())])


def main() -> None:
    torch.set_num_threads(get_thread_count())
    client, speedups = LocalClient("cpu"), {}
    print_table(
        "In process: ms, and speedup over PyTorch",
        ["loss", "dtype", *map(format_shape, SHAPES)],
        generate_rows(client, sys.argv[1:] or DEFAULT_LOSSES, speedups),
    )
    print(f"\nAll losses: {summarize_ratios([value for values in speedups.values() for value in values])}")
    if "softmaxlog" in speedups:
        print(f"softmaxlog: {summarize_ratios(speedups['softmaxlog'])}")
    compare_with_copy(client, (512, 50257))


if __name__ == "__main__":
    main()
