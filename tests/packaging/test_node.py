"""A Node.js client calls the server using only the .proto files."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.optional import require_program
from tests.servers import build_environment, run_server

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_node_client_evaluates_unary_and_streamed_calls(tmp_path):
    npm = require_program("npm")
    for directory in ("examples/node", "protos"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("node_modules"))
    example_directory, token_path = tmp_path / "examples/node", tmp_path / "tokens"
    subprocess.run([npm, "install", "--no-audit", "--ignore-scripts"], cwd=example_directory, check=True)
    token_path.write_text("a-token-for-the-node-example\n")
    with run_server("--token-file", token_path) as server:
        variables = build_environment(
            {"LOSSD_ADDRESS": server.address, "LOSSD_TOKEN": token_path.read_text().strip()}
        )
        output = json.loads(
            subprocess.check_output(["node", "client.js"], cwd=example_directory, env=variables)
        )
    assert output["unary"] == {
        "loss": pytest.approx(15.8),
        "shape": [3, 3],
        "dzdx": [-1, 1, 0, 0, 0, 0, 1, 1, -2],
    }
    assert output["streamed"] == {
        "loss": pytest.approx(math.log(1000)),
        "shape": [4096, 1000],
        "first": pytest.approx((1 / 1000 - 1) / 4096),
        "last": pytest.approx(1 / 1000 / 4096),
    }
