"""`lossd fit` derives its classes from the labels, and reports doubtful ones."""

import numpy as np
import pandas as pd
import pytest

from lossd import Linear

LABELS = np.arange(20) % 2
FEATURES = np.random.default_rng(0).normal(size=(20, 2)) + LABELS[:, None]
FIT = "fit x.npy y.csv --epochs 3 --out h.safetensors"


def save_dataset(labels):
    np.save("x.npy", FEATURES)
    pd.Series(labels, name="label").to_csv("y.csv", index=False)


@pytest.mark.parametrize("loss", ["softmaxlog", "logistic"])
@pytest.mark.parametrize("classes", [[-1, 1], [-1.0, 0.0], [5, 10**12]], ids=str)
def test_integers_that_cannot_be_indices_are_names(command, classes, loss):
    save_dataset(LABELS)
    expected = command.run_json(f"{FIT} --loss {loss}")["loss"]
    save_dataset(np.array(classes)[LABELS])
    assert command.run_json(f"{FIT} --loss {loss}")["loss"] == expected
    assert Linear.load("h.safetensors").class_names == [str(int(label)) for label in classes]
    actual = command.run_json(f"eval x.npy y.csv --head h.safetensors --loss {loss}")
    assert actual["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("label", [-1, 255])
def test_ignored_label_is_not_a_class(command, label):
    save_dataset([label, *LABELS[1:]])
    assert command(f"{FIT} --ignore-index {label}").err == ""
    head = Linear.load("h.safetensors")
    assert (len(head.weight), head.class_names) == (2, None)


@pytest.mark.parametrize("label", [np.nan, np.inf, 0.5, 1e300])
def test_invalid_label_is_rejected(command, label):
    np.save("x.npy", FEATURES)
    np.save("y.npy", [label, *LABELS[1:]])
    assert "y.npy: " in command.run_invalid(FIT.replace("y.csv", "y.npy"))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, "--convention matlab"),
        (LABELS, "--convention matlab --loss logistic"),
        (LABELS, "--ignore-index 0"),
        (LABELS, f"--instance-weights {','.join(map(str, LABELS))}"),
        (["cat"] * 20, ""),
        ([3] * 20, "--classes 5"),
    ],
)
def test_single_class_is_rejected(command, labels, options):
    save_dataset(labels)
    assert "y.csv: only one class remains" in command.run_invalid(f"{FIT} {options}")


@pytest.mark.parametrize(
    ("labels", "options", "warning"),
    [
        (LABELS + 1, "", "no rows: 0. If the labels count from 1, pass --convention matlab"),
        (2 * LABELS + 1, "--convention matlab", "no rows: 2"),
        (LABELS, "--classes 4", "no rows: 2, 3"),
        (np.array(["cat", "dog"])[LABELS], "--classes 3", "no rows: "),
        (np.array(["Cat", "cat"])[LABELS], "", "'Cat' and 'cat' differ only in letter case"),
        (np.array(["caf\u00e9", "cafe\u0301"])[LABELS], "", r"'cafe\u0301' and 'caf\xe9' differ only"),
    ],
)
def test_doubtful_classes_are_reported(command, labels, options, warning):
    save_dataset(labels)
    result = command(f"{FIT} {options}")
    assert not result.failed
    assert warning in result.err
