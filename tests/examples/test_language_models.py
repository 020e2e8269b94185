"""The examples that train a public language model."""

import re
import socket
import textwrap

import pytest

from tests.optional import require_package
from tests.servers import run_server

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def write_text(tmp_path):
    """Writes paragraphs of different lengths, so that the micro-batches have different token counts."""
    require_package("transformers")
    words = textwrap.TextWrapper.__doc__.split()
    paragraphs = [" ".join(words[start:end]) for start, end in [(0, 4), (4, 24), (24, 32), (32, 48)]]
    (tmp_path / "text.txt").write_text("\n\n".join(paragraphs), encoding="utf-8")


def test_trainer_loss_curve_matches_stock_model(run_example):
    require_package("accelerate")
    with run_server() as server:
        output = run_example(
            "hugging_face_trainer.py", "text.txt", "--steps=4", "--check", address=server.address
        )
        assert server.get_metric("lossd_calls_total", method="Evaluate") == 8
    actual, expected = ([*map(float, line.split())] for line in re.findall(r"\w+ losses: (.*)", output))
    assert len(actual) == 4
    assert actual == pytest.approx(expected, rel=1e-4)
    assert actual[-1] < actual[0]


def test_distillation_workers_share_one_teacher(run_example):
    options = ["--steps=3", "--check"]
    with run_server() as server:
        output = run_example(
            "distillation.py",
            "text.txt",
            *options,
            address=server.address,
            GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
        )
        # Each head is sent once, for both workers and all steps.
        assert server.get_metric("lossd_received_bytes_total") == pytest.approx(
            4 * 50257 * (768 + 1024), rel=0.01
        )
    rows = sorted(re.findall(r"step (\d), worker (\d): KL (\S+), by PyTorch (\S+)", output))
    actual, expected = ([float(row[column]) for row in rows] for column in (2, 3))
    assert len(actual) == 6
    assert actual == pytest.approx(expected, rel=1e-3)
    # Step 3 repeats the samples of step 1.
    assert actual[4] < actual[0]
    assert actual[5] < actual[1]
