"""The per-class report, the plots and the shards."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics

from lossd import Linear
from lossd_server.cli import slices

RNG = np.random.default_rng(0)
LABELS = np.sort(RNG.integers(3, size=60))
SCORES = RNG.normal(size=(60, 3)) + np.eye(3)[LABELS]
NAMES = np.array(["ant", "bee", "cat"])
TABLE = pd.DataFrame(SCORES, columns=NAMES).assign(label=NAMES[LABELS])
ALL_METRICS = "--metrics accuracy,precision,recall,f1,iou,confusion,ece,brier,auroc,average_precision"
PANEL_TITLES = "Confusion matrix", "Reliability diagram", "ROC curves", "Precision-recall curves"


@pytest.fixture(autouse=True)
def _input_files(_working_directory):
    TABLE.to_csv("s.csv", index=False)
    for index, rows in enumerate(np.split(np.arange(60), [5, 5, 30])):
        TABLE.iloc[rows].to_csv(f"part-{index}.csv", index=False)
        TABLE.iloc[rows].to_parquet(f"part-{index}.parquet")
        np.save(f"scores-{index}.npy", SCORES[rows])
        np.save(f"{index}-labels.npy", LABELS[rows])


def test_report_names_the_classes(command):
    Path("t.csv").write_text("p_cat,p_emu,p_猫,label\n1,0,0,cat\n1,0,0,猫\n0,0,1,猫\n", "utf-8")
    _, report, confusion = command("eval t.csv t.csv:label --metrics precision,recall,confusion").out.split(
        "\n\n"
    )
    assert report.splitlines() == [
        "class  precision  recall  support",
        "cat       0.5000  1.0000        1",
        "猫        1.0000  0.5000        2",
    ]
    assert confusion.splitlines() == [
        "label \\ prediction  cat  emu  猫",
        "cat                   1    0   0",
        "emu                   0    0   0",
        "猫                    1    0   1",
    ]


def test_json_agrees_with_scikit_learn(command):
    actual, predictions = command.run_json(f"eval s.csv s.csv:label {ALL_METRICS}"), SCORES.argmax(axis=1)
    assert actual["classes"] == list(NAMES)
    assert actual["support"] == np.bincount(LABELS).tolist()
    assert actual["confusion_matrix"] == metrics.confusion_matrix(LABELS, predictions).tolist()
    assert actual["per_class"]["f1"] == pytest.approx(metrics.f1_score(LABELS, predictions, average=None))
    auroc = metrics.roc_auc_score(LABELS, softmax(SCORES, axis=1), multi_class="ovr")
    assert actual["metrics"]["auroc"] == pytest.approx(auroc, abs=1e-3)


def test_large_confusion_matrix_is_summarized(command):
    np.save("s.npy", np.eye(100)[[7, 7, 9, 5]])
    np.save("l.npy", [3, 3, 4, 5])
    lines = command("eval s.npy l.npy --metrics confusion").out.split("\n\n")[-1].splitlines()
    assert [line.split() for line in lines[1:]] == [["3", "7", "2"], ["4", "9", "1"]]


@pytest.mark.parametrize("order", "CF")
def test_attributes_are_not_split_across_slices(command, monkeypatch, order):
    np.save("s.npy", np.array(SCORES, order=order))
    np.save("l.npy", np.eye(3)[LABELS])
    monkeypatch.setattr(slices, "SLICE_BYTES", 100)
    actual = command.run_json("eval s.npy l.npy --loss logistic --metrics f1")
    assert actual["per_class"]["f1"] == pytest.approx(
        metrics.f1_score(np.eye(3)[LABELS], SCORES > 0, average=None)
    )


@pytest.mark.parametrize(
    "files",
    ["part-*.csv part-*.csv:label", "part-?.parquet part-?.parquet:label", "scores-*.npy *-labels.npy"],
)
def test_shards_add_up_to_whole_file(command, files):
    """The labels are sorted, so no single shard shows that the columns are the classes."""
    options = f"{ALL_METRICS} --normalizer 7 --class-weights 1,2,3"
    actual, expected = (command.run_json(f"eval {line} {options}") for line in (files, "s.csv s.csv:label"))
    assert actual["loss"] == pytest.approx(expected["loss"])
    assert actual["metrics"] == pytest.approx(expected["metrics"])
    assert actual["confusion_matrix"] == expected["confusion_matrix"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("part-0.csv part-2.csv part-3.csv", "quote two patterns"),
        ("scores-*.npy [012]-labels.npy", "these shards have no counterpart: scores-3.npy"),
        ("scores-*.npy 0-labels.npy", "0-labels.npy: another argument has a wildcard"),
        ("gone-*.npy *-labels.npy", "no file matches"),
        ("scores-*.npy *-labels.npy --dzdx g.npy", "require one shard, got 4"),
        ("part-[02].csv part-[02].csv:label", "'cat' may not be class scores"),
        ("*s.csv *s.csv:label", "but those of the first shard are 3 (cat, bee, ant)"),
    ],
)
def test_invalid_shards_are_rejected(command, line, message):
    TABLE.iloc[:, ::-1].to_csv("reversed_s.csv", index=False)
    assert message in command.run_invalid(f"eval {line}")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_peak_memory_is_independent_of_shard_count():
    np.savez("shard.npz", x=RNG.normal(size=(200_000, 10)), y=RNG.integers(10, size=200_000))

    def measure_peak_bytes(shard_count):
        for index in range(shard_count):
            Path(f"{shard_count}-{index}.npz").symlink_to("shard.npz")
        program = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
        program += "from lossd_server.cli import main; main()"
        arguments = f"eval {shard_count}-*.npz:x {shard_count}-*.npz:y --metrics f1,confusion,ece".split()
        words = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True).split()
        assert int(words[words.index("count") + 1]) == 200_000 * shard_count
        return int(words[words.index("VmHWM:") + 1]) << 10

    assert measure_peak_bytes(40) - measure_peak_bytes(4) < 100 << 20  # The shards hold 600 MiB more.


def test_plot_has_four_panels(command):
    TABLE.rename(columns={"bee": "$b^$"}).replace({"label": {"bee": "$b^$"}}).to_csv("s.csv")
    command.run_json("eval s.csv s.csv:label --plot p.svg")
    assert all(text in Path("p.svg").read_text() for text in (*PANEL_TITLES, "$b^$ (0."))


def test_plot_of_attributes_has_curves(command):
    pd.get_dummies(TABLE.label).to_csv("y.csv")
    assert command.run_json("eval s.csv y.csv --loss logistic --plot p.svg")["classes"] == list(NAMES)
    assert [title in Path("p.svg").read_text() for title in PANEL_TITLES] == [False, False, True, True]


def test_fit_reports_metrics_of_validation_data(command):
    line = f"fit s.csv s.csv:label --validation part-3.csv part-3.csv:label --out h.safetensors {ALL_METRICS}"
    actual = command.run_json(f"{line} --epochs 3 --plot p.svg")["validation"]
    expected = command.run_json(f"eval part-3.csv part-3.csv:label --head h.safetensors {ALL_METRICS}")
    assert actual == {
        key: expected[key] for key in ("metrics", "classes", "per_class", "support", "confusion_matrix")
    }
    assert all(title in Path("p.svg").read_text() for title in ("epoch", *PANEL_TITLES))
    assert all(text in command(f"{line} --epochs 3").out for text in ("validation f1", "label \\ prediction"))


def test_binary_fit_reports_positive_class(command):
    TABLE[LABELS > 0].to_csv("t.csv")
    line = "fit t.csv t.csv:label --validation t.csv t.csv:label --loss logistic --metrics auroc --epochs 3"
    assert command.run_json(f"{line} --out h.safetensors")["validation"]["classes"] == ["cat"]
    assert Linear.load("h.safetensors").class_names == ["bee", "cat"]


@pytest.mark.parametrize(
    ("options", "message"),
    [("--metrics f1", "requires --validation"), ("--validation s.csv s.csv:label --metrics f11", "'f1'?")],
)
def test_invalid_fit_metric_is_rejected(command, options, message):
    assert message in command.run_invalid(f"fit s.csv s.csv:label --out h.safetensors {options}")
