"""`fit` against scikit-learn's fastest solver, and its time and memory at ten times the rows.

lossd runs until its own convergence test passes. Each of scikit-learn's solvers is given the fewest
iterations that bring it within 0.1% of the minimum, which a user could not know in advance.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import ceil, inf
from multiprocessing import get_context

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from benchmarks.timing import format_milliseconds, measure_memory_growth, print_table, run_benchmark
from lossd_server import LocalClient

L2 = 1e-4
TOLERANCE = 1e-3
MAX_SPEEDUP = 10
"""A solver is stopped once it has taken this many times as long as lossd, or as long as a faster solver."""
MAX_NEWTON_PARAMETERS = 2048
"""Above this, one iteration of newton-cholesky takes longer than a whole run of another solver."""

type Dataset = tuple[np.ndarray, np.ndarray]


def load_digit_pixels(maximum: float) -> Dataset:
    pixels, labels = load_digits(return_X_y=True)
    return pixels * (maximum / 16), labels


def make_low_rank_dataset(row_count: int, feature_count: int, class_count: int) -> Dataset:
    """A signal of rank 10 plus unit noise, in float64."""
    rng = np.random.default_rng(0)
    latents = rng.standard_normal((row_count, 10))
    features = latents @ rng.standard_normal((10, feature_count))
    features += rng.standard_normal(features.shape)
    scores = latents @ rng.standard_normal((10, class_count)) + rng.gumbel(size=(row_count, class_count))
    return features, scores.argmax(axis=1)


def make_embedding_dataset(row_count: int, feature_count: int, class_count: int) -> Dataset:
    """Features like those of a network's last layer: float32, rectified, with a decaying spectrum."""
    rng = np.random.default_rng(0)
    sample_normal = partial(rng.standard_normal, dtype=np.float32)
    labels = rng.integers(class_count, size=row_count)
    latents = 0.4 * sample_normal((class_count, 128))[labels] + sample_normal((row_count, 128))
    latents /= np.arange(1, 129, dtype=np.float32) ** 0.5
    features = latents @ sample_normal((128, feature_count)) + 0.3 * sample_normal((row_count, feature_count))
    return np.maximum(features, 0), labels


DATASETS: dict[str, Callable[[], Dataset]] = {
    "digits, 0 to 1": partial(load_digit_pixels, 1),
    "digits, 0 to 16": partial(load_digit_pixels, 16),
    "wide, low rank": partial(make_low_rank_dataset, 200, 5000, 2),
    "wide, embeddings": partial(make_embedding_dataset, 400, 4096, 10),
    "tall, embeddings": partial(make_embedding_dataset, 10_000, 256, 30),
    "tall, many classes": partial(make_embedding_dataset, 10_000, 32, 1000),
    "tall, many rows": partial(make_low_rank_dataset, 1_000_000, 20, 10),
}


def time_solver(
    solver: str, dataset: Dataset, is_accurate: Callable[..., bool], max_seconds: float
) -> tuple[float, int | None]:
    """The seconds and the iterations of the shortest accurate run, or a lower bound and None."""
    # With two classes, scikit-learn fits the difference of lossd's two rows of weights.
    inverse_strength = 1 / ((1 if dataset[1].max() == 1 else 2) * L2 * len(dataset[1]))
    model = LogisticRegression(C=inverse_strength, solver=solver, tol=1e-12, random_state=0)
    # Later iterations of newton-cg take far longer than the first.
    max_growth = 1.5 if solver == "newton-cg" else 4
    failed_count, best_run, seconds = 0, None, 0.0
    while best_run is None or best_run[1] - failed_count > max(best_run[1] // 8, 1):
        if best_run:
            count = (failed_count + best_run[1]) // 2
        else:
            count = ceil(failed_count * min(1.1 * max_seconds / seconds, max_growth)) if failed_count else 1
        start = time.perf_counter()
        model.set_params(max_iter=count).fit(*dataset)
        seconds = time.perf_counter() - start
        if is_accurate(model.coef_, model.intercept_):
            best_run = seconds, count
        elif best_run is None and model.n_iter_.max() < count:
            return inf, None
        elif best_run is None and seconds > max_seconds:
            return seconds, None
        else:
            failed_count = count
    fit = partial(model.set_params(max_iter=best_run[1]).fit, *dataset)
    return (run_benchmark({solver: fit})[solver] if best_run[0] < 0.2 else best_run[0]), best_run[1]


def compare_solvers(name: str) -> list[str]:
    client, (features, labels) = LocalClient("cpu"), DATASETS[name]()
    run_fit = partial(client.fit, features, labels, l2=L2, progress=False)
    fit = run_fit()
    seconds = run_benchmark({"lossd": run_fit}, round_count=3)["lossd"]
    minimum = client.fit(features, labels, l2=L2, init=fit.head, progress=False).history[-1].loss
    max_objective = minimum + max(TOLERANCE * minimum, 1e-6)

    def is_accurate(weight: np.ndarray, bias: np.ndarray) -> bool:
        head = (weight, bias) if len(bias) > 1 else (np.r_[-weight, weight] / 2, np.r_[-bias, bias] / 2)
        return client.evaluate(features, labels, head=head, l2=L2).loss <= max_objective

    assert fit.converged
    assert is_accurate(fit.head.weight, fit.head.bias)
    solvers = ["lbfgs", "newton-cg", "sag", "saga"]
    solvers += ["newton-cholesky"] if fit.head.weight.size <= MAX_NEWTON_PARAMETERS else []
    solvers += ["liblinear"] if len(fit.head.weight) == 2 else []
    runs: dict[str, tuple[float, int | None]] = {}
    for solver in solvers:
        max_seconds = max(MAX_SPEEDUP * seconds, 1)
        max_seconds = min([max_seconds, *(run[0] for run in runs.values())])
        runs[solver] = time_solver(solver, (features, labels), is_accurate, max_seconds)
    solver = min(runs, key=lambda solver: runs[solver][0])
    peer_seconds, iteration_count = runs[solver]
    return [
        name,
        "×".join(map(str, (*features.shape, len(fit.head.weight)))),
        f"{format_milliseconds(seconds)} ({len(fit.history)})",
        f"{solver}: {format_milliseconds(peer_seconds)} ({iteration_count or 'not reached'})",
        f"{'' if iteration_count else '> '}{peer_seconds / seconds:.1f}×",
    ]


def measure_fit(row_count: int) -> tuple[float, int]:
    """The seconds of a fit, and its peak memory growth in bytes."""
    client, (features, labels) = LocalClient("cpu"), make_low_rank_dataset(row_count, 50, 10)
    client.fit(features[:2000], labels[:2000], l2=L2, progress=False)
    run_fit = partial(client.fit, features, labels, l2=L2, progress=False)
    with measure_memory_growth(os.getpid()) as growth:
        run_fit()
    return run_benchmark({"lossd": run_fit}, round_count=3)["lossd"], growth.peak_bytes


def measure_growth(row_count: int) -> list[str]:
    """Runs `measure_fit` in a new process, so that it reuses no pooled buffer."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        seconds, byte_count = pool.submit(measure_fit, row_count).result()
    return [f"{row_count:,}", format_milliseconds(seconds), f"{byte_count / 2**20:.0f}"]


def main() -> None:
    """An argument selects the datasets whose names start with it, or "growth"."""
    warnings.filterwarnings("ignore", module="sklearn|scipy")
    prefix = "".join(sys.argv[1:])
    columns = ["data", "N×F×D", "lossd: ms (iterations)", "fastest solver: ms (iterations)", "speedup"]
    if names := [name for name in DATASETS if name.startswith(prefix)]:
        print_table(f"fit with l2={L2}, to within 0.1% of the minimum", columns, map(compare_solvers, names))
    if "growth".startswith(prefix):
        columns = ["rows", "ms", "extra MiB"]
        print_table("fit on 50 features and 10 classes", columns, map(measure_growth, (100_000, 1_000_000)))


if __name__ == "__main__":
    main()
