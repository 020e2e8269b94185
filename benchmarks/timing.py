"""Measures time and memory, and prints the results as Markdown."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

ROUND_COUNT = 5
COOLDOWN_SECONDS = 0.004
"""Lets one implementation's worker threads stop spinning before the next implementation starts."""


def time_calls(call: Callable[[], object], deadline: float) -> list[float]:
    """Calls `call` at least once, until `time.perf_counter()` reaches `deadline`. Returns the durations."""
    durations: list[float] = []
    while not durations or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def run_benchmark(
    implementations: Mapping[str, Callable[[], object]], seconds: float = 0.2, round_count: int = ROUND_COUNT
) -> dict[str, float]:
    """Returns each implementation's median seconds per call.

    Implementations alternate in `round_count` rounds, so that background load affects them equally.
    Each runs for about `seconds` in total, after one warm-up call.
    """
    round_medians: dict[str, list[float]] = {name: [] for name in implementations}
    for call in implementations.values():
        call()
    for _ in range(round_count):
        for name, call in implementations.items():
            time.sleep(COOLDOWN_SECONDS)
            round_medians[name].append(median(time_calls(call, time.perf_counter() + seconds / round_count)))
    return {name: median(medians) for name, medians in round_medians.items()}


@dataclass
class MemoryGrowth:
    peak_bytes: int = 0


@contextmanager
def measure_memory_growth(pid: int) -> Iterator[MemoryGrowth]:
    """On exit, sets `peak_bytes` to the peak increase in the process's resident memory. Linux only."""

    def read_status_bytes(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets VmHWM.
    growth, initial_bytes = MemoryGrowth(), read_status_bytes("VmRSS")
    yield growth
    growth.peak_bytes = read_status_bytes("VmHWM") - initial_bytes


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def summarize_ratios(ratios: Sequence[float]) -> str:
    return f"geometric mean {geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×, of {len(ratios)} cases"


def print_table(title: str, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints a Markdown table, flushing each row as it is generated."""
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
