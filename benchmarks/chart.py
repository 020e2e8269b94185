"""Plots docs/performance.png from the tables in docs/performance.md."""

import re
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

PAGE_PATH = Path("docs/performance.md")


def parse_speedups() -> dict[str, list[float]]:
    """Returns the speedups in the page's tables, keyed by the chart's row label."""
    speedups = defaultdict(list)
    for line in PAGE_PATH.read_text("utf-8").splitlines():
        if match := re.match(r"\| (\w+) \| (float32|bfloat16) \|", line):
            speedups[f"{match[1]} vs. PyTorch"] += map(float, re.findall(r"\(([\d.]+)×\)", line))
        elif match := re.fullmatch(r"\| (TCP|shared memory)[^|]*\| \d+×\d+ \|.* ([\d.]+)× \|", line):
            speedups[f"{match[1]} vs. Triton Server"].append(float(match[2]))
    return speedups


def main() -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, speedups in reversed(parse_speedups().items()):
        colors = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
        axes.scatter(speedups, [label] * len(speedups), c=colors, alpha=0.7, zorder=2)
    ticks = 1, 2, 5, 10, 20, 50, 100
    axes.set(xscale="log", xlabel="speedup; each point is one shape and dtype")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.3)
    figure.savefig(PAGE_PATH.with_suffix(".png"), dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    main()
