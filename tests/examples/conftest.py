import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path):
    """A function that runs an example script in `tmp_path`, and checks that no server outlives it."""

    def find_server_processes():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(tmp_path) and "lossd_server" in process.cmdline():
                    yield process

    def run_script(name, *arguments, launcher=(), address="", expected_exit_code=0, **environment):
        command = [sys.executable, *launcher, EXAMPLES_DIRECTORY / name, *map(str, arguments)]
        environment = {**os.environ, "LOSSD_ADDRESS": address, **environment}
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
        )
        assert process.returncode == expected_exit_code, process.stdout + process.stderr
        assert not list(find_server_processes())
        return process.stderr if expected_exit_code else process.stdout

    return run_script
