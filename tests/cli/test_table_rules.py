"""The rules for id columns, joins, score columns and missing labels."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special

from lossd import Linear
from tests.cli.test_dataset import ANIMALS, FRACTIONS, LABELS, OUT, SCORES, compute_expected_loss, make_table

IDS = np.arange(1000, 1084, 7)
NAMES = np.array(ANIMALS)[LABELS]
ORDER = np.random.default_rng(0).permutation(12)
EVAL = "eval s.csv s.csv:label"


@pytest.mark.parametrize("position", [0, 2, 4])
@pytest.mark.parametrize(
    "name", ["", "id", "Index", "image_id", "ImageId", "patientID", "file", "Unnamed: 0"]
)
def test_id_column_is_recognized_in_any_position(command, name, position):
    frame = make_table(ANIMALS, label=LABELS)
    frame.insert(position, name, IDS)
    frame.to_csv("s.csv", index=False)
    assert command.run_json(EVAL)["loss"] == compute_expected_loss()


@pytest.mark.parametrize("name", ["year", "humid", "heat_index", "COVID", "class"])
def test_any_other_numeric_column_is_a_feature(command, name):
    pd.DataFrame({name: np.arange(12), "rain": FRACTIONS, "label": NAMES}).to_csv("t.csv", index=False)
    line = f"fit t.csv t.csv:label {OUT}"
    assert command.run_json(line)["features"] == [name, "rain"]
    for option in (f"--id-column {name}", "--index"):
        assert command.run_json(f"{line} {option}")["features"] == ["rain"]


def test_counter_without_header_is_not_dropped(command):
    make_table(ANIMALS, label=LABELS).to_csv("s.csv", header=False)
    assert "Pass --no-index or --index" in command.run_invalid("eval s.csv s.csv:#5")
    assert command.run_json("eval s.csv s.csv:#5 --index")["loss"] == compute_expected_loss()
    result = command(f"fit s.csv s.csv:#5 {OUT}")
    assert "features  4" in result.out
    assert "unless you pass --index" in result.err


def test_options_are_obeyed_for_unambiguous_table(command):
    make_table(ANIMALS, label=LABELS).rename_axis("id").to_csv("s.csv")
    assert command.run_json(f"fit s.csv s.csv:label {OUT} --no-index")["features"] == ["id", *ANIMALS]
    assert "line 1, column" in command.run_invalid("eval s.csv:#2..#4 s.csv:#5 --no-header")
    assert "Allowed: a number such as -1,5" in command.run_invalid(f"{EVAL} --decimal comma")
    assert "no columns are named 'key'" in command.run_invalid(f"{EVAL} --id-column key")
    make_table(ANIMALS, label=LABELS).to_csv("s.csv", header=False, index=False)
    actual = command.run_json("eval s.csv:#1..#3 s.csv:#4 --header")
    assert actual["loss"] == compute_expected_loss(SCORES[1:], LABELS[1:])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(("name", "option"), [("id", ""), ("key", "--id-column key")])
def test_files_are_joined_on_id_column(command, name, option, suffix):
    make_table(ANIMALS, **{name: IDS}).to_csv("s.csv")
    labels = pd.DataFrame({"label": LABELS[ORDER], name: IDS[ORDER] * 1.0})
    getattr(labels, f"to_{suffix}")(f"y.{suffix}")
    line = f"eval s.csv y.{suffix}:label {option}"
    assert command.run_json(line)["loss"] == compute_expected_loss()
    assert command.run_json(f"{line} --pair-by position")["loss"] == compute_expected_loss(
        labels=LABELS[ORDER]
    )


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (IDS + 1, "y.csv:label: 12 of the ids in s.csv are missing: 1000, 1007, 1014"),
        (IDS[1:], "y.csv:label: 1 of the ids in s.csv are missing: 1000"),
        ([*IDS, 5], "s.csv: 1 of the ids in y.csv:label are missing: 5"),
        ([*IDS, 1007], "the id '1007' is repeated"),
    ],
)
def test_unmatched_ids_are_rejected(command, ids, message):
    make_table(ANIMALS, id=IDS).to_csv("s.csv", index=False)
    pd.DataFrame({"id": ids, "label": np.resize(LABELS, len(ids))}).to_csv("y.csv", index=False)
    assert message in command.run_invalid("eval s.csv y.csv:label")


def test_several_id_columns_form_one_key(command):
    frame = make_table(ANIMALS, patient_id=np.arange(12) // 3, scan_id=np.arange(12) % 3, label=LABELS)
    frame.drop(columns="label").to_csv("s.csv", index=False)
    frame.iloc[ORDER, 3:].to_csv("y.csv", index=False)
    assert command.run_json("eval s.csv y.csv")["loss"] == compute_expected_loss()


def test_text_and_empty_columns_are_skipped(command):
    images = [f"{number:06}.jpg" for number in IDS]
    make_table(ANIMALS, image=images, time="12:30", day="1.2.2024", label=LABELS, notes="").to_csv("s.csv")
    assert command.run_json(EVAL)["loss"] == compute_expected_loss()


@pytest.mark.parametrize("cell", ["5%", "$1,200.50", "3 kg", "NA"])
def test_column_of_malformed_numbers_is_not_skipped(command, cell):
    make_table(ANIMALS, size=cell, label=LABELS).to_csv("t.csv", index=False)
    assert f"line 2, column 4 is '{cell}'" in command.run_invalid(f"fit t.csv t.csv:label {OUT}")


@pytest.mark.parametrize("prefix", ["", "prob_"])
@pytest.mark.parametrize(
    "classes", [["EU", "NA", "id"], ["index", "nan", "target"], ["0", "NA", "1"]], ids=str
)
def test_label_may_name_class_like_id_or_missing_value(command, classes, prefix):
    make_table(classes).add_prefix(prefix).assign(label=np.array(classes)[LABELS]).to_csv(
        "s.csv", index=False
    )
    assert command.run_json(EVAL)["loss"] == compute_expected_loss()


def test_head_may_name_class_like_missing_value(command):
    make_table(list("abc"), label=np.array(["EU", "NA", "SA"])[LABELS]).to_csv("s.csv", index=False)
    message = command.run_invalid(f"fit s.csv s.csv:label {OUT}")
    assert "the label on line 2 is missing, because no class is named 'NA'" in message
    Linear(np.eye(3), class_names=["EU", "NA", "SA"]).save("h.safetensors")
    assert command.run_json(f"{EVAL} --head h.safetensors")["loss"] == compute_expected_loss()


@pytest.mark.parametrize("labels", [LABELS % 2, np.array(ANIMALS)[LABELS % 2]], ids=["numbers", "names"])
@pytest.mark.parametrize("pattern", ["prob_{}", "{}_score", "P({})", "logit.{}"])
def test_columns_named_alike_are_classes(command, pattern, labels):
    make_table([pattern.format(name) for name in ANIMALS], label=labels).to_csv("s.csv", index=False)
    assert command.run_json(EVAL)["loss"] == compute_expected_loss(labels=LABELS % 2)


def test_rounded_probabilities_are_classes(command):
    probabilities = scipy.special.softmax(SCORES, axis=1).round(2)
    make_table(ANIMALS, probabilities, label=0).to_csv("s.csv", index=False)
    assert command.run_json(f"{EVAL} --loss log")["loss"] == pytest.approx(
        -np.log(probabilities[:, 0]).mean()
    )


@pytest.mark.parametrize(
    ("columns", "labels", "options"),
    [
        (ANIMALS, LABELS, ""),
        (ANIMALS, NAMES, ""),
        (ANIMALS, LABELS + 1, "--convention matlab"),
        (ANIMALS, [255, *LABELS[1:]], "--ignore-index 255"),
        (["prob_ant", "prob_bee", "prob_cat"], NAMES, ""),
        (["cat", "car", "cab"], LABELS, ""),
    ],
)
def test_extra_score_column_is_named_in_error(command, columns, labels, options):
    make_table(columns, latency_ms=FRACTIONS, label=labels).to_csv("s.csv", index=False)
    message = command.run_invalid(f"{EVAL} {options}")
    assert "column 'latency_ms' may not be class scores" in message
    assert message.endswith(f"s.csv:{columns[0]}..latency_ms; without it, s.csv:{columns[0]}..{columns[2]}")


def test_head_and_validation_take_only_the_feature_columns(command):
    make_table(["a", "b", "c"], label=NAMES).to_csv("t.csv", index=False)
    make_table(["a", "b", "c"], label=NAMES, extra=FRACTIONS, size="5%").iloc[:, ::-1].to_csv("u.csv")
    fit = command.run_json(f"fit t.csv t.csv:label --validation u.csv u.csv:label {OUT}")
    assert fit["validation_loss"] == pytest.approx(fit["loss"])
    assert command.run_json("eval u.csv u.csv:label --head h.safetensors")["loss"] == pytest.approx(
        fit["loss"]
    )


@pytest.mark.parametrize("path", ["s.data", "s.dat", "scores", "s.data.gz"])
def test_aligned_columns_with_any_suffix(command, path):
    lines = [
        f"S{index:02}_X {row[0]:22} {row[1]:22}\t{row[2]:22}   {name}\n"
        for index, (row, name) in enumerate(zip(SCORES, NAMES, strict=True))
    ]
    content = "".join(lines).encode()
    Path(path).write_bytes(gzip.compress(content) if path.endswith(".gz") else content)
    fit = command.run_json(f"fit {path} {path}:#5 {OUT}")
    assert fit["classes"] == ANIMALS
    assert Linear.load("h.safetensors").weight.shape == (3, 3)


def test_parquet_round_trip(command):
    frame = make_table(ANIMALS, label=pd.Categorical(NAMES), day=pd.Timestamp(2024, 1, 2), blob=b"\xff")
    frame.set_index(IDS[ORDER]).to_parquet("s.parquet")
    actual = command.run_json("eval s.parquet s.parquet:label --losses e.parquet --dzdx g.parquet")
    assert actual["total"] / 12 == compute_expected_loss()
    assert pd.read_parquet("e.parquet")["loss"].mean() == compute_expected_loss()
    gradient = scipy.special.softmax(SCORES, axis=1) - np.eye(3)[LABELS]
    np.testing.assert_allclose(pd.read_parquet("g.parquet")[["dzdx_0", "dzdx_1", "dzdx_2"]], gradient)


@pytest.mark.parametrize("selector", ["", ":logits"])
def test_parquet_list_column_is_a_matrix(command, selector):
    pd.DataFrame({"logits": list(SCORES), "label": LABELS}).to_parquet("s.parquet")
    assert command.run_json(f"eval s.parquet{selector} s.parquet:label")["loss"] == compute_expected_loss()


@pytest.mark.parametrize(
    ("column", "message"), [("bee", "row 4, column 2 is empty"), ("label", "the label on row 4 is missing")]
)
def test_parquet_null_is_rejected(command, column, message):
    frame = make_table(ANIMALS, label=NAMES)
    frame.loc[3, column] = None
    frame.to_parquet("s.parquet")
    assert message in command.run_invalid("eval s.parquet s.parquet:label")


@pytest.mark.parametrize("labels", [LABELS, NAMES], ids=["numbers", "names"])
def test_regular_csv_takes_the_fast_path(labels):
    """Importing pandas would take a third of the time that it needs to read a million rows."""
    make_table(ANIMALS, id=IDS, label=labels).to_csv("s.csv")
    program = """
import atexit, logging, sys
from lossd_server.cli import main
logging.basicConfig()
logging.getLogger("lossd_server.io").setLevel("DEBUG")
atexit.register(lambda: print("pandas" in sys.modules))
main()
"""
    run = subprocess.run(
        [sys.executable, "-c", program, *EVAL.split()], capture_output=True, text=True, check=True
    )
    assert run.stdout.endswith("False\n")
    assert "row by row" not in run.stderr
