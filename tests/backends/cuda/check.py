"""`make gpu-check`: runs each stage within a time budget, even after one fails, and writes a report."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

BUDGET_SECONDS = 470
REPORT_PATH = Path(os.environ.get("LOSSD_GPU_REPORT", "build/gpu-check.md"))

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Most of the time goes into compiling kernels, which pytest-xdist spreads over the cores.
PARALLEL_PYTEST = [*PYTEST, "-n", str(min(os.cpu_count() or 1, 12))] if find_spec("xdist") else PYTEST
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
MODULE = [sys.executable, "-u", "-m"]
SELF_TEST = (
    "from lossd_server import LocalClient; notes = LocalClient('cuda').info().notes; "
    "print(notes); raise SystemExit(len(notes) > 1)"
)
DEVICE_TESTS = [
    f"tests/backends/cuda/test_{name}.py"
    for name in ("device", "device_arrays", "device_memory", "wrapper_options", "kernels")
]


class Stage(NamedTuple):
    name: str
    command: list[str]
    timeout_seconds: float
    targets: str = "cuda"


STAGES = [
    Stage("Self-test", [sys.executable, "-c", SELF_TEST], 45),
    Stage(
        "Device, arrays and server", [*PARALLEL_PYTEST, *DEVICE_TESTS, "tests/client/test_torch_cuda.py"], 90
    ),
    Stage("Benchmark", [*MODULE, "benchmarks.gpu"], 170),
    Stage(
        "Conformance, heads and fits",
        [*PARALLEL_PYTEST, "tests/conformance", "tests/engine"],
        110,
        "cuda cupy",
    ),
    Stage("Tuning", [*MODULE, "benchmarks.gpu_tuning"], 70),
    Stage("Under compute-sanitizer", [*SANITIZER, *PYTEST, DEVICE_TESTS[-1], "tests/conformance"], 120),
]


def run_stage(stage, timeout_seconds):
    """Returns the outcome and the output."""
    search_path = ["client", "server", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search_path),
        "LOSSD_TEST_ROUTES": stage.targets,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    try:
        process = subprocess.run(
            stage.command,
            env=environment,
            timeout=timeout_seconds,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except subprocess.TimeoutExpired as error:
        return "timed out", error.stdout or b""
    except OSError as error:
        return "did not start", str(error).encode()
    return "failed" if process.returncode else "passed", process.stdout


def main():
    deadline, outcomes = time.monotonic() + BUDGET_SECONDS, []
    REPORT_PATH.parent.mkdir(parents=True, exist_ok=True)
    with REPORT_PATH.open("w", encoding="utf-8") as report:
        for stage in STAGES:
            start = time.monotonic()
            outcome, output = run_stage(stage, max(min(stage.timeout_seconds, deadline - start), 1))
            outcomes.append(outcome)
            heading = f"{stage.name}: {outcome} in {time.monotonic() - start:.0f} s"
            print(heading, flush=True)
            print(f"## {heading}\n\n```\n{output.decode(errors='replace')}```\n", file=report, flush=True)
    print(f"The report is in {REPORT_PATH}")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
