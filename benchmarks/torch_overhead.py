"""`RemoteLoss` against that of another checkout: python -m benchmarks.torch_overhead DIRECTORY

The two import packages of the same name, so each runs in its own process, and the processes alternate.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.timing import format_milliseconds, print_table, run_benchmark
from lossd.torch import RemoteLoss
from lossd_server import LocalClient

ROOT = Path(__file__).parents[1]
SHAPES = (32, 10), (256, 1000)
PROCESS_COUNT = 3


def time_steps() -> dict[str, float]:
    """Returns the seconds for a forward and a backward pass, by case."""
    criterion, seconds = RemoteLoss(LocalClient("cpu")), {}
    for row_count, class_count in SHAPES:
        scores = torch.randn(row_count, class_count, requires_grad=True)
        labels = torch.randint(class_count, (row_count,))

        def run_step(scale: int, scores: torch.Tensor = scores, labels: torch.Tensor = labels) -> None:
            loss = criterion(scores, labels)
            (loss if scale == 1 else loss * scale).backward()
            scores.grad = None

        steps = {f"{row_count}×{class_count}, scale {scale}": partial(run_step, scale) for scale in (1, 2)}
        seconds |= run_benchmark(steps, seconds=0.5)
    return seconds


def time_checkout(directory: Path) -> dict[str, float]:
    search_path = os.pathsep.join(map(str, [directory / "client", directory / "server", ROOT]))
    command = [sys.executable, "-m", "benchmarks.torch_overhead"]
    return json.loads(
        subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": search_path})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "baseline", type=Path, nargs="?", help="without it, prints this process's times as JSON"
    )
    if (baseline := parser.parse_args().baseline) is None:
        print(json.dumps(time_steps()))
        return
    if not (baseline / "client/lossd").is_dir():
        parser.error(f"{baseline} is not a checkout of lossd")
    runs = [(time_checkout(baseline.resolve()), time_checkout(ROOT)) for _ in range(PROCESS_COUNT)]
    rows = []
    for case in runs[0][0]:
        before, after = (median(run[index][case] for run in runs) for index in (0, 1))
        rows.append([case, format_milliseconds(before), format_milliseconds(after), f"{before / after:.2f}×"])
    print_table(
        "RemoteLoss(LocalClient), forward and backward", ["case", "baseline, ms", "ms", "speedup"], rows
    )


if __name__ == "__main__":
    main()
