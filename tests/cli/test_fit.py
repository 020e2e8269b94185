from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io

from lossd import Linear
from lossd_server.engine.training import minimizer

LABELS = np.arange(1, 61) % 3
FEATURES = np.random.default_rng(0).normal(size=(60, 4)) + 3 * np.eye(4)[LABELS]
NAMES = np.array(["ant", "bee", "cat"])
FIT = "fit x.npy y.npy --out h.safetensors"


@pytest.fixture(autouse=True)
def _input_files(_working_directory):
    np.save("x.npy", FEATURES)
    np.save("y.npy", LABELS)


def test_head_equals_client_fit(command, local):
    options = {"epochs": 4, "batch_size": 16, "learning_rate": 0.05, "momentum": 0.5, "seed": 3, "l2": 0.01}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    actual = command.run_json(f"{FIT} --loss svm --validation x.npy y.npy --class-weights 1,2,3 {flags}")
    fit = local.fit(
        FEATURES, LABELS, loss="svm", validation=(FEATURES, LABELS), class_weights=[1, 2, 3], **options
    )
    assert Linear.load("h.safetensors") == fit.head
    assert actual["history"] == [epoch._asdict() for epoch in fit.history]
    evaluation = command.run_json(
        "eval x.npy y.npy --head h.safetensors --loss svm --l2 0.01 --class-weights 1,2,3"
    )
    assert evaluation["loss"] == pytest.approx(actual["loss"])


@pytest.mark.parametrize("files", ["y.npy --validation x.npy z.npy", "z.npy --validation x.npy y.npy"])
def test_ignore_index_applies_to_class_labels_and_to_indices(command, files):
    Linear(np.zeros((3, 4)), np.zeros(3), class_names=["V1", "V2", "V3"]).save("init.safetensors")
    is_ignored = np.arange(60) < 5
    np.save("y.npy", np.where(is_ignored, 255, LABELS + 1).astype(np.uint8))
    np.save("z.npy", np.where(is_ignored, 255, LABELS).astype(np.uint8))
    actual = command.run_json(
        f"fit x.npy {files} --out h.safetensors --init init.safetensors --ignore-index 255"
    )
    assert actual["validation_loss"] == pytest.approx(actual["loss"])


def test_head_stores_class_and_feature_names(command):
    table = pd.DataFrame(FEATURES, columns=list("abcd")).assign(kind=NAMES[LABELS])
    table.to_csv("train.csv")
    output = command("fit train.csv train.csv:kind --out h.safetensors --l2 0.01").out
    assert "3 (ant, bee, cat)" in output
    assert "4 (a, b, c, d)" in output
    head = Linear.load("h.safetensors")
    assert (head.class_names, head.feature_names) == (list(NAMES), list("abcd"))
    table[LABELS > 0].iloc[:, ::-1].to_csv("test.csv", index=False)
    np.savez("test.npz", x=FEATURES[LABELS > 0], y=LABELS[LABELS > 0])
    named = command.run_json("eval test.csv test.csv:kind --head h.safetensors")
    assert named["loss"] == pytest.approx(
        command.run_json("eval test.npz:x test.npz:y --head h.safetensors")["loss"]
    )
    table.rename(columns={"d": "e"}).to_csv("test.csv")
    assert "the head's features are a, b, c, d" in command.run_invalid(
        "eval test.csv test.csv:kind --head h.safetensors"
    )
    assert "Allowed: .safetensors" in command.run_invalid("fit train.csv train.csv:kind --out h.npz")


def test_attributes_are_aligned_by_column_name(command):
    table = pd.DataFrame(np.eye(3, dtype=int)[LABELS], columns=NAMES)
    table.to_csv("y.csv", index=False)
    fit = command.run_json("fit x.npy y.csv --loss logistic --epochs 5 --out h.safetensors")
    table.iloc[:, ::-1].to_csv("y.csv", index=False)
    actual = command.run_json("eval x.npy y.csv --loss logistic --head h.safetensors")
    assert actual["loss"] == pytest.approx(fit["loss"])


def test_matlab_labels_are_one_based(command, local):
    scipy.io.savemat("a.mat", {"x": FEATURES, "c": LABELS + 1.0})
    fit = command.run_json("fit a.mat:x a.mat:c --convention matlab --epochs 3 --out h.mat")
    assert scipy.io.loadmat("h.mat")["weight"] == pytest.approx(
        local.fit(FEATURES, LABELS, epochs=3).head.weight
    )
    actual = command.run_json("eval a.mat:x a.mat:c --convention matlab --head h.mat")
    assert actual["loss"] == pytest.approx(60 * fit["loss"])


def test_init_resumes_training(command):
    flags = "--epochs 1 --learning-rate 0.01"
    first = command.run_json(f"{FIT} {flags}")
    assert (
        command.run_json(f"fit x.npy y.npy --init h.safetensors --out h2.npz {flags}")["loss"] < first["loss"]
    )


def test_plot_has_validation_curves(command):
    command.run_json(f"{FIT} --epochs 3 --validation x.npy y.npy --plot curves.svg")
    assert Path("curves.svg").read_text().count("validation") == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x.npy bad.npy", "bad.npy: "),
        ("x.npy y.npy --validation x.npy bad.npy", "bad.npy: "),
        ("x.npy y.npy --validation bad.npy y.npy", "bad.npy: "),
        ("bad.npy y.npy", "bad.npy: "),
        ("x.npy y.npy --loss classerror", "classerror"),
        ("x.npy y.npy --plot curves.doc", "Allowed: .png, .svg, .pdf"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_head(command, line, message):
    np.save("bad.npy", LABELS - 0.5)
    assert message in command.run_invalid(f"fit {line} --out h.safetensors")
    assert not list(Path().glob("*.safetensors"))


def test_remote_fit_equals_local_fit(command, server):
    assert command.run_json(f"{FIT} --epochs 3 --server {server.address}") == command.run_json(
        f"{FIT} --epochs 3"
    )


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_overwritten_outputs_keep_their_mode(command, mode):
    paths = [Path(name) for name in ("h.safetensors", "c.svg", "g.npy", "p.csv", "e.mat", "w.NPZ")]
    for path in paths:
        path.touch()
        path.chmod(mode)
    command.run_json(f"{FIT} --epochs 1 --plot c.svg")
    outputs = "--dzdx g.npy --predictions p.csv --losses e.mat --head-gradient w.NPZ"
    command.run_json(f"eval x.npy y.npy --head h.safetensors {outputs}")
    assert {path.stat().st_mode & 0o777 for path in paths} == {mode}
    assert all(path.stat().st_size for path in paths)


def test_binary_head_stores_both_class_names(command):
    pd.Series(NAMES[LABELS % 2], name="label").to_csv("y.csv", index=False)
    fit = command.run_json("fit x.npy y.csv --loss logistic --epochs 2 --out h.safetensors")
    head = Linear.load("h.safetensors")
    assert (len(head.weight), head.class_names) == (1, ["ant", "bee"])
    result = command.run_json("eval x.npy y.csv --loss logistic --head h.safetensors")
    assert result["loss"] == pytest.approx(fit["loss"])


@pytest.mark.filterwarnings("error::lossd.ConvergenceWarning")
def test_convergence_is_reported(command, monkeypatch):
    assert command.run_json(f"{FIT} --l2 0.01")["converged"] is True
    assert command.run_json(f"{FIT} --epochs 1")["converged"] is None
    monkeypatch.setattr(minimizer, "MAX_ITERATIONS", 1)
    result = command(f"{FIT} --l2 1e-6")
    assert not result.failed
    assert "converged  no" in result.out
    assert "the fit did not converge" in result.err
