"""Evaluates shards of a dataset in Ray tasks, on two replicas, and sums the results.

python examples/ray_evaluation.py
"""

import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
from digits_dataset import load_digit_splits
from server_utils import run_server

import lossd

SHARD_COUNT = 7


def evaluate_shard(
    client: lossd.Client, head: lossd.Linear, pixels: np.ndarray, labels: np.ndarray
) -> lossd.Result:
    """The Ray task. Clients, heads and results are picklable. The head is uploaded on a cache miss."""
    return client.evaluate(pixels, labels, head=head, metrics=["classerror", "topkerror"])


@contextmanager
def run_local_ray() -> Iterator[ModuleType]:
    """Runs Ray with two workers, on loopback only. On a cluster, call `ray.init()` instead."""
    with TemporaryDirectory() as home_directory:
        # Without this file, Ray queries cloud metadata services even if usage statistics are disabled.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home_directory, USERPROFILE=home_directory)
        # The second variable binds Ray to loopback on every OS, and is read on import.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray

        with ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20):
            yield ray


def print_result(name: str, result: lossd.Result) -> None:
    error = result.metrics["classerror"]
    print(f"{name}: {result.count} digits, loss {result.loss:.6f}, top-1 error {error:.2%}")


def main() -> None:
    train_set, test_set = load_digit_splits()
    shards = zip(*(np.array_split(array, SHARD_COUNT) for array in test_set), strict=True)
    with (
        run_server() as first_address,
        run_server() as second_address,
        run_local_ray() as ray,
        lossd.Client(first_address) as first_client,
        lossd.Client(second_address) as second_client,
    ):
        head, task = first_client.fit(*train_set, l2=1e-4).head, ray.remote(evaluate_shard)
        clients = cycle([first_client, second_client])
        results = ray.get([task.remote(next(clients), head, *shard) for shard in shards])
        unsharded_result = evaluate_shard(first_client, head, *test_set)
    for index, result in enumerate(results):
        print_result(f"shard {index} on replica {index % 2}", result)
    print_result("sum(results)", sum(results))
    print_result("single call", unsharded_result)
    assert isclose(sum(results).loss, unsharded_result.loss, rel_tol=1e-5)


if __name__ == "__main__":
    main()
