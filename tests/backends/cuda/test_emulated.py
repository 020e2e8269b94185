"""Without a GPU: the CUDA backend's own code passes its tests on an emulation of CuPy and the driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.optional import require_package

DIRECTORY = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "tests"),
    [
        (
            "cuda",
            [
                DIRECTORY / f"test_{name}.py"
                for name in ("device", "device_arrays", "device_memory", "wrapper_options")
            ],
        ),
        (
            "cupy",
            [
                "tests/conformance",
                *(f"tests/engine/test_{name}.py" for name in ("head", "gradient_check", "solver")),
            ],
        ),
    ],
    ids=["device", "conformance"],
)
def test_suite_passes_on_the_emulator(target, tests):
    require_package("triton")
    root = DIRECTORY.parents[2]
    search_path = os.pathsep.join(map(str, [DIRECTORY / "emulator", root / "client", root / "server", root]))
    environment = os.environ | {"PYTHONPATH": search_path, "LOSSD_TEST_ROUTES": target}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not slow", *tests], env=environment, check=True
    )
