"""How time and memory scale through each interface when the batch is ten times larger."""

import os
import resource
import subprocess
import sys

from benchmarks.data import make_random_batch
from benchmarks.interfaces import Interfaces, open_interfaces
from benchmarks.timing import format_milliseconds, measure_memory_growth, print_table, run_benchmark

ROW_COUNT, CLASS_COUNT = 16_000, 1000
"""The smaller batch. It already exceeds the CPU caches, so that cache hits do not distort the ratio."""


def measure_interface(name: str, row_count: int) -> tuple[float, int]:
    """Returns the seconds per call, and the peak memory growth in bytes of all processes involved."""
    scores, labels = make_random_batch("softmaxlog", (row_count, CLASS_COUNT))
    with open_interfaces() as interfaces:
        warm_up = interfaces.prepare_call(name, scores[:20], labels[:20], loss="softmaxlog", gradient=True)
        warm_up()
        call = interfaces.prepare_call(name, scores, labels, loss="softmaxlog", gradient=True)
        with (
            measure_memory_growth(os.getpid()) as client_growth,
            measure_memory_growth(interfaces.server.process.pid) as server_growth,
        ):
            call()
        total_bytes = client_growth.peak_bytes + server_growth.peak_bytes
        if name == "command":
            total_bytes += 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        return run_benchmark({name: call}, seconds=1)[name], total_bytes


def measure_in_subprocess(name: str, row_count: int) -> list[float]:
    """Runs `measure_interface` in a new process, so that it reuses no pooled buffer."""
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.growth", name, str(row_count)])
    return [float(value) for value in output.split()]


def build_row(name: str) -> list[str]:
    small_seconds, small_bytes = measure_in_subprocess(name, ROW_COUNT)
    large_seconds, large_bytes = measure_in_subprocess(name, 10 * ROW_COUNT)
    return [
        name,
        format_milliseconds(small_seconds),
        f"{large_seconds / small_seconds:.1f}×",
        f"{small_bytes / 2**20:.0f}",
        f"{large_bytes / small_bytes:.1f}×",
    ]


def main() -> None:
    if len(sys.argv) > 1:
        print(*measure_interface(sys.argv[1], int(sys.argv[2])))
        return
    columns = "interface", f"ms at {ROW_COUNT}×{CLASS_COUNT}", "at 10× the rows", "MiB", "at 10× the rows"
    print_table("Scaling with batch size", columns, map(build_row, Interfaces.NAMES))


if __name__ == "__main__":
    main()
