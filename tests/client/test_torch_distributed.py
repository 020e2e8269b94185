"""`RemoteLoss` with DTensors and FSDP2, on two ranks."""

import socket
import subprocess
import sys

import pytest

from tests.optional import require_package
from tests.servers import build_environment


@pytest.mark.slow
def test_distributed_cases_pass_on_two_ranks(server, tmp_path):
    require_package("torch")
    command = [sys.executable, "-m", "tests.client.torch_rank_cases", (tmp_path / "store").as_uri()]
    variables = {"LOSSD_ADDRESS": server.address, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    ranks = [subprocess.Popen([*command, str(rank)], env=build_environment(variables)) for rank in (0, 1)]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
