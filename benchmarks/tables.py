"""Times `lossd eval` on CSV files beside `pandas.read_csv`. Both are whole processes, with their start-up."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.timing import print_table, run_benchmark
from lossd_server.io.table.writer import write_table

# The rows, the classes, and whether the table has ids and class names.
CASES = [(10**5, 10, False), (10**6, 10, False), (10**6, 10, True), (10**6, 3, False)]


def write_scores(path: Path, row_count: int, class_count: int, has_text: bool) -> None:
    rng = np.random.default_rng(0)
    names = [f"class{index}" for index in range(class_count)]
    columns = [(name, rng.normal(size=row_count).astype(np.float32)) for name in names]
    labels = rng.integers(class_count, size=row_count)
    if has_text:
        columns.insert(0, ("file", pa.array([f"{index:07}.jpg" for index in range(row_count)])))
    columns.append(("label", pa.array(names).take(labels) if has_text else labels))
    with path.open("wb") as file:
        write_table(file, ".csv", [columns])


def measure_cases(path: Path) -> Iterator[list[object]]:
    # An installed package has its bytecode cached, as pandas does.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    run_process = partial(subprocess.run, check=True, capture_output=True, env=environment)
    commands = {
        "lossd": [sys.executable, "-m", "lossd_server", "eval", path, f"{path}:label", "--device", "cpu"],
        "pandas": [sys.executable, "-c", f"import pandas; pandas.read_csv({str(path)!r})"],
    }
    for row_count, class_count, has_text in CASES:
        write_scores(path, row_count, class_count, has_text)
        seconds = run_benchmark(
            {name: partial(run_process, command) for name, command in commands.items()}, round_count=3
        )
        case = f"{row_count}×{class_count}" + (", ids and names" if has_text else "")
        ratio = seconds["lossd"] / seconds["pandas"]
        yield [
            case,
            path.stat().st_size >> 20,
            *(f"{value:.2f}" for value in seconds.values()),
            f"{ratio:.2f}×",
        ]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        columns = ["scores", "MiB", "`lossd eval`, s", "`pandas.read_csv`, s", "time ratio"]
        print_table("Tables", columns, measure_cases(Path(directory) / "scores.csv"))


if __name__ == "__main__":
    main()
