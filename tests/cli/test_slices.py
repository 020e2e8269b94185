"""Evaluating a file in slices gives the result of evaluating it in one call."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lossd import Linear
from lossd_server.cli import shard_evaluation, slices
from lossd_server.io import memory_map

MATLAB = "--convention matlab"
HEAD = "--head head.safetensors --head-gradient head.npz"
# The shapes of the scores, the labels and the weights, and the options.
CALLS = [
    ((40, 3), (40,), (40,), "--metrics classerror --predictions p.npy --class-weights 1,2,0"),
    ((40, 3), (40,), (40,), "--label-smoothing 0.2 --class-weights 0,0,1 --dzdy 3 --ignore-index 1"),
    ((40, 3), (40,), (), "--normalizer 7"),
    ((40, 3), (40,), (40,), "--losses e.npy --dzdy w.npy"),
    ((40, 3), (40, 3), (40,), "--reduction sum"),
    ((3, 40), (40,), (40,), "--class-axis 0 --metrics topkerror --top-k 2"),
    ((2, 3, 5, 9), (2, 5, 9), (1, 5, 9), "--predictions p.npy"),
    ((2, 3, 5, 9), (2,), (2,), "--losses e.npy"),
    ((20, 7), (20, 7), (1, 7), "--loss logistic --metrics binaryerror"),
    ((5, 4, 3, 6), (5, 4, 1, 6), (5, 4), f"{MATLAB} --dzdy 2 --predictions p.npy"),
    ((5, 4, 3, 6), (1, 6), (), f"{MATLAB} --reduction mean --dzdy 2"),
    ((9, 8, 3), (9, 8), (), f"{MATLAB} --losses e.npy"),
    ((3, 40), (1, 40), (40,), f"{MATLAB} --predictions p.npy"),
    ((40, 4), (40,), (40,), f"{HEAD} --l2 0.1 --l1 0.2 --dzdy 2"),
    ((3, 20, 4), (3, 20), (3,), f"{HEAD} --predictions p.npy"),
    ((40, 4), (40, 3), (40,), f"{HEAD} --loss logistic --losses e.npy"),
]


@pytest.fixture
def use_small_slices(monkeypatch):
    def use_small_slices():
        monkeypatch.setattr(slices, "SLICE_BYTES", 200)
        monkeypatch.setattr(memory_map, "MAX_MAPPED_BYTES", 100)
        calls = []

        def record_call(*arguments):
            calls.append(slices.SlicedCall(*arguments))
            return calls[-1]

        monkeypatch.setattr(shard_evaluation, "SlicedCall", record_call)
        return calls

    return use_small_slices


def pop_outputs():
    arrays = {path.name: np.load(path) for path in Path().glob("[gpe].npy")}
    for path in Path().glob("*.npz"):
        with np.load(path) as archive:
            arrays |= archive
    for path in (*Path().glob("[gpe].npy"), *Path().glob("*.npz")):
        path.unlink()
    return arrays


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("scores", "labels", "weights", "flags"), CALLS)
def test_sliced_result_equals_unsliced_result(
    command, use_small_slices, order, scores, labels, weights, flags
):
    rng = np.random.default_rng(0)
    is_soft = labels == scores or "logistic" in flags
    np.save("s.npy", np.array(rng.normal(size=scores), order=order))
    np.save("l.npy", rng.integers(2, size=labels) * 1.0 if is_soft else rng.integers(3, size=labels))
    np.save("w.npy", rng.random(weights))
    Linear(rng.normal(size=(3, 4)), rng.normal(size=3)).save("head.safetensors")
    line = f"eval s.npy l.npy --instance-weights w.npy --dzdx g.npy {flags}"
    unsliced, unsliced_arrays = command.run_json(line), pop_outputs()
    calls = use_small_slices()
    sliced, sliced_arrays = command.run_json(line), pop_outputs()
    assert len(calls[0].indices) > 1
    assert sliced.pop("metrics") == pytest.approx(unsliced.pop("metrics"))
    assert sliced == pytest.approx(unsliced)
    assert sliced_arrays.keys() == unsliced_arrays.keys() >= {"g.npy"}
    for name, array in unsliced_arrays.items():
        assert (sliced_arrays[name].shape, sliced_arrays[name].dtype) == (array.shape, array.dtype)
        np.testing.assert_allclose(sliced_arrays[name], array, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "index", "message"),
    [
        ("l", (30, 2), "labels[30, 2] is -7"),
        ("w", (30,), "instance_weights[30] is -7"),
        ("s", (30, 0, 2), "scores[30, 0, 2] is -7"),
    ],
)
def test_error_reports_index_in_file(command, use_small_slices, name, index, message):
    arrays = {"s": np.full((40, 3, 4), 0.5), "l": np.zeros((40, 4)), "w": np.ones(40)}
    arrays[name][index] = -7
    for stem, array in arrays.items():
        np.save(stem, array)
    use_small_slices()
    assert f"{name}.npy: {message}" in command.run_invalid(
        "eval s.npy l.npy --loss log --instance-weights w.npy"
    )


def test_remote_sliced_result_equals_unsliced_result(command, use_small_slices, server):
    np.save("s.npy", np.random.default_rng(0).normal(size=(6, 3, 5)))
    np.save("l.npy", np.arange(6) % 3)
    unsliced = command.run_json("eval s.npy l.npy --dzdx unsliced.npy")
    use_small_slices()
    sliced = command.run_json(f"eval s.npy l.npy --dzdx sliced.npy --server {server.address}")
    assert sliced["loss"] == pytest.approx(unsliced["loss"])
    np.testing.assert_allclose(np.load("sliced.npy"), np.load("unsliced.npy"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("fortran", [False, True])
def test_peak_memory_is_independent_of_file_size(fortran):
    def measure_peak_bytes(rows):
        np.lib.format.open_memmap("s.npy", "w+", np.float32, (rows, 1024), fortran).flush()
        np.save("l.npy", np.zeros(rows, int))
        program = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
        program += "from lossd_server.cli import main; main()"
        line = [sys.executable, "-c", program, "eval", "s.npy", "l.npy", "--dzdx", "g.npy"]
        words = subprocess.check_output(line, text=True).split()
        assert float(words[2]) == pytest.approx(np.log(1024))
        assert np.load("g.npy", "r")[-1, 1] == pytest.approx(1 / 1024 / rows)
        Path("g.npy").unlink()
        return int(words[words.index("VmHWM:") + 1]) << 10

    assert (
        measure_peak_bytes(1 << 18) - measure_peak_bytes(1 << 15) < 200 << 20
    )  # Files of 1 GiB and 128 MiB.


def test_remote_error_reports_index_in_file(command, use_small_slices, server):
    np.save("s.npy", np.zeros((1, 1, 3, 40)))
    np.save("l.npy", np.where(np.arange(40) == 33, 9, 1))
    use_small_slices()
    message = command.run_invalid(f"eval s.npy l.npy {MATLAB} --server {server.address}")
    assert message.startswith("lossd: l.npy: c[0, 0, 0, 33] is 9; in the slice")


@pytest.mark.parametrize(("label_shape", "weight_shape"), [((39,), (40,)), ((1,), (40,)), ((40,), (40, 2))])
def test_shape_error_is_independent_of_slicing(command, use_small_slices, label_shape, weight_shape):
    np.save("s.npy", np.zeros((40, 3)))
    np.save("l.npy", np.zeros(label_shape, int))
    np.save("w.npy", np.ones(weight_shape))
    line = "eval s.npy l.npy --instance-weights w.npy"
    expected = command.run_invalid(line)
    use_small_slices()
    assert command.run_invalid(line) == expected
