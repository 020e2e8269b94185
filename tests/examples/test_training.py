"""The examples that train or evaluate on handwritten digits."""

import re
import socket
import sys

import pytest

from tests.optional import require_package


def parse_numbers(pattern, output):
    return [float(value) for value in re.findall(pattern, output)]


def test_demo_trains_over_shared_memory(run_example):
    output = run_example("digits.py")
    expected_transport = "shared memory" if sys.platform == "linux" else "gRPC"
    assert f"Transport: {expected_transport}\n" in output
    losses = parse_numbers(r"epoch .* loss (\S+)", output)
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 10
    top_1_error, top_5_error = parse_numbers(r"top-[15] error (\S+)%", output.splitlines()[-1])
    assert top_5_error < top_1_error < 4


@pytest.mark.slow
def test_ddp_matches_one_process(run_example, tmp_path):
    require_package("torch")
    # Rendezvous uses files, because torchrun's TCP store would listen on every interface.
    torchrun = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agent"]
    loopback_variables = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    output = run_example(
        "ddp.py", "--init-method", (tmp_path / "ranks").as_uri(), launcher=torchrun, **loopback_variables
    )
    (rank_0_count,), (rank_1_count,) = (
        parse_numbers(rf"step 60: rank {rank} has (\d+)", output) for rank in (0, 1)
    )
    assert rank_0_count < rank_1_count
    assert parse_numbers(r"one process within (\S+)", output)[0] < 1e-5


@pytest.mark.slow
def test_sum_of_ray_shards_matches_single_call(run_example):
    require_package("ray")
    output = run_example("ray_evaluation.py")
    *shards, summed, unsharded = parse_numbers(r"(\d+) digits", output)
    assert (len(shards), sum(shards), summed, unsharded) == (7, 450, 450, 450)
    for pattern in (r"loss (\S+),", r"error (\S+)%"):
        *shards, summed, unsharded = parse_numbers(pattern, output)
        assert min(shards) < summed < max(shards)
        assert summed == pytest.approx(unsharded, abs=2e-6)


@pytest.mark.slow
def test_segmentation_learns_every_class_and_its_shards_add_up(run_example):
    require_package("torch")
    output = run_example("segmentation.py")
    assert parse_numbers(r"(\d+) more ignored", output)[0] > 0
    assert min(parse_numbers(r"\d (\d\.\d\d),", output)) > 0.5
    assert parse_numbers(r"iou (\S+)", output)[-1] > 0.75
    for name in "accuracy", "auroc", "ece", "iou":
        *shards, summed, unsharded = parse_numbers(rf"{name} ([\d.]+)", output)
        assert len(set(shards)) == 4
        assert summed == pytest.approx(unsharded, abs=2e-5)
