"""Ambiguous files give the result of the clean file, or an error that names the required option."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import scipy.special

from tests.io.matlab_files import save_mat_v73
from tests.servers import run_server

RNG = np.random.default_rng(0)
LABELS = np.arange(1, 13) % 3
SCORES = RNG.normal(size=(12, 3))
FRACTIONS = RNG.random(12)
NUMBERED, ANIMALS = ["p0", "p1", "p2"], ["ant", "bee", "cat"]
OUT = "--epochs 3 --out h.safetensors"


def compute_expected_loss(scores=SCORES, labels=LABELS):
    return pytest.approx(-scipy.special.log_softmax(scores, axis=1)[np.arange(len(labels)), labels].mean())


def make_table(columns, scores=SCORES, **extra_columns):
    return pd.DataFrame(scores, columns=columns).assign(**extra_columns)


@pytest.mark.parametrize("row_count", [3, 12])
@pytest.mark.parametrize(
    ("name", "values"),
    [("epoch", 12), *((name, FRACTIONS) for name in ("loss", "weight", "time"))],
)
def test_metadata_column_next_to_numbered_scores_is_rejected(command, name, values, row_count):
    make_table(NUMBERED, label=LABELS, **{name: values}).set_index(name)[:row_count].to_csv("s.csv")
    message = command.run_invalid("eval s.csv s.csv:label")
    assert f"column '{name}' may not be class scores" in message
    assert message.endswith("s.csv:p0..p2")


def test_boolean_column_next_to_scores_is_skipped(command):
    make_table(NUMBERED, label=LABELS, correct=LABELS > 0).to_csv("s.csv", index=False)
    assert command.run_json("eval s.csv s.csv:label")["loss"] == compute_expected_loss()
    assert "skipped column 'correct'" in command("eval s.csv s.csv:label").err


@pytest.mark.parametrize(
    ("columns", "extra_columns"),
    [(NUMBERED, {"other": FRACTIONS}), (ANIMALS, {"loss": FRACTIONS}), (ANIMALS, {"run": 7})],
)
def test_ambiguous_column_is_rejected(command, columns, extra_columns):
    make_table(columns, label=LABELS, **extra_columns).to_csv("s.csv", index=False)
    selector = command.run_invalid("eval s.csv s.csv:label").split()[-1]
    assert command.run_json(f"eval {selector} s.csv:label")["loss"] == compute_expected_loss()


@pytest.mark.parametrize("inserted_column", ["label", "w", "file"])
@pytest.mark.parametrize("last", ["cat", "a,b", "a..b", "a b", "c" * 50])
def test_suggested_selectors_read_expected_columns(command, inserted_column, last):
    frame = make_table(["ant", "bee", last], loss=FRACTIONS, label=LABELS, w=1.0, file="a.png")
    frame.insert(1, inserted_column, frame.pop(inserted_column))
    frame.to_csv("s.csv", index=False)
    line = "eval {} s.csv:label --instance-weights s.csv:w"
    *_, with_column, _, _, without_column = command(line.format("s.csv")).err.split()
    assert command.run_json(line.format(without_column))["loss"] == compute_expected_loss()
    assert command.run_json(line.format(with_column[:-1]))["loss"] == compute_expected_loss(
        np.column_stack([SCORES, FRACTIONS])
    )


def test_extra_column_next_to_probabilities_is_rejected(command):
    probabilities = make_table(ANIMALS, scipy.special.softmax(SCORES, axis=1), label=LABELS)
    probabilities.insert(1, "brightness", FRACTIONS)
    probabilities.to_csv("s.csv", index=False)
    selector = command.run_invalid("eval s.csv s.csv:label --loss log").split()[-1]
    assert command.run_json(f"eval {selector} s.csv:label --loss log")["loss"] == compute_expected_loss()


def test_column_matching_no_frequent_label_is_rejected(command):
    frame = make_table(ANIMALS, label=np.array(ANIMALS)[LABELS], brightness=FRACTIONS)
    pd.concat([frame] * 3).to_csv("s.csv", index=False)
    selector = command.run_invalid("eval s.csv s.csv:label").split()[-1]
    assert command.run_json(f"eval {selector} s.csv:label")["loss"] == compute_expected_loss()


@pytest.mark.parametrize(("row_count", "class_count"), [(12, 2), (36, 1)])
def test_absent_last_class_requires_selector(command, row_count, class_count):
    scores, labels = np.tile(SCORES, (3, 1))[:row_count], np.arange(row_count) % class_count
    make_table(ANIMALS, scores, label=np.array(ANIMALS)[labels]).to_csv("s.csv", index=False)
    assert "'cat' may not be class scores" in command.run_invalid("eval s.csv s.csv:label")
    assert command.run_json("eval s.csv:ant..cat s.csv:label")["loss"] == compute_expected_loss(
        scores, labels
    )


@pytest.mark.parametrize("labels", [LABELS, np.array(ANIMALS)[LABELS]], ids=["numbers", "names"])
@pytest.mark.parametrize("codes", [LABELS, 10 - 2.5 * LABELS], ids=["copied", "recoded"])
def test_feature_that_duplicates_labels_is_rejected(command, labels, codes):
    make_table(list("abc"), kind=codes, species=labels).to_csv("t.csv", index=False)
    selector = command.run_invalid(f"fit t.csv t.csv:species {OUT}").split()[-1]
    assert command.run_json(f"fit {selector} t.csv:species {OUT}")["features"] == list("abc")
    assert command.run_json(f"fit t.csv:a..kind t.csv:species {OUT}")["features"] == [*"abc", "kind"]


def test_partly_predictive_feature_is_accepted(command):
    make_table(list("abc"), wings=LABELS > 0, legs=6, species=LABELS).to_csv("t.csv", index=False)
    assert len(command.run_json(f"fit t.csv t.csv:species {OUT}")["features"]) == 5


@pytest.mark.parametrize("columns", [["win", "draw", "loss"], ["type1", "type2", "healthy"]])
def test_labels_or_probabilities_identify_class_column(command, columns):
    make_table(columns, label=np.array(columns)[LABELS]).to_csv("s.csv")
    assert command.run_json("eval s.csv s.csv:label")["loss"] == compute_expected_loss()
    make_table(columns, scipy.special.softmax(SCORES, axis=1), label=LABELS).to_csv("s.csv")
    assert command.run_json("eval s.csv s.csv:label --loss log")["loss"] == compute_expected_loss()


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("line", [f"fit t.csv t.csv {OUT}", f"fit t.csv u.csv {OUT}", "eval t.csv t.csv"])
def test_same_table_as_scores_and_labels_is_rejected(command, line, header):
    for path in ("t.csv", "u.csv"):
        make_table(list("abc"), abs(SCORES), species=LABELS).to_csv(path, index=False, header=header)
    assert command.run_invalid(line).endswith(".csv:species" if header else ".csv:#4")
    assert not Path("h.safetensors").exists()


def test_label_column_duplicated_in_features_is_skipped(command):
    flowers = make_table(list("abc"), species=LABELS)
    flowers.to_csv("t.csv", index=False)
    flowers.species.to_csv("y.csv", index=False)
    assert command.run_json(f"fit t.csv y.csv {OUT}") == command.run_json(f"fit t.csv t.csv:species {OUT}")
    assert "3 (a, b, c)" in command("eval t.csv y.csv --head h.safetensors").out


@pytest.mark.parametrize("labels", [LABELS, LABELS % 2], ids=["all", "without the top class"])
@pytest.mark.parametrize("prefix", ["", "class_"])
@pytest.mark.parametrize("classes", [[1, 2, 3], [-1, 0, 1], [3, 5, 8], [8, 3, 5], [1.0, 2.0, 3.0]], ids=str)
def test_header_numbers_are_class_labels(command, classes, prefix, labels):
    make_table(classes).add_prefix(prefix).to_csv("s.csv")
    np.save("y.npy", np.array(classes)[labels])
    assert command.run_json("eval s.csv y.npy --predictions p.npy")["loss"] == compute_expected_loss(
        labels=labels
    )
    np.testing.assert_array_equal(np.load("p.npy"), np.array(classes)[SCORES.argmax(axis=1)])


def test_ignore_index_refers_to_file_labels(command):
    make_table([1, 2, 3]).to_csv("s.csv")
    np.save("y.npy", LABELS + 1)
    kept = LABELS != 1
    assert command.run_json("eval s.csv y.npy --ignore-index 2")["loss"] == compute_expected_loss(
        SCORES[kept], LABELS[kept]
    )


def test_zero_based_labels_with_numbered_columns(command):
    np.save("y.npy", LABELS)
    make_table(["V1", "V2", "V3"]).to_csv("s.csv")
    assert command.run_json("eval s.csv y.npy")["loss"] == compute_expected_loss()
    make_table([3, 5, 8]).to_csv("s.csv")
    assert command.run_invalid("eval s.csv y.npy").endswith("--convention python")
    assert command.run_json("eval s.csv y.npy --convention python")["loss"] == compute_expected_loss()


@pytest.mark.parametrize("labels", ["v7.mat:c", "v7.mat:sparse", "v7.mat:set.c", "v73.mat:c", "c.csv"])
@pytest.mark.parametrize(
    "line", ["eval x.npy {} --loss binaryerror", f"fit x.npy {{}} --loss logistic {OUT}"]
)
def test_boolean_labels_are_rejected_in_matlab_convention(command, labels, line):
    booleans = SCORES > 1
    np.save("x.npy", SCORES)
    np.save("c.npy", booleans.astype(int))
    sparse = scipy.sparse.csc_array(booleans)
    scipy.io.savemat("v7.mat", {"c": booleans, "sparse": sparse, "set": {"c": sparse}})
    if labels.startswith("v73"):
        save_mat_v73("v73.mat", {"c": booleans})
    pd.DataFrame(booleans).to_csv("c.csv", header=False, index=False)
    assert "the labels are boolean" in command.run_invalid(f"{line.format(labels)} --convention matlab")
    assert command.run_json(f"{line.format(labels)} --convention python") == command.run_json(
        line.format("c.npy")
    )


def test_boolean_one_hot_labels(command):
    make_table(ANIMALS).to_csv("s.csv")
    pd.get_dummies(np.array(ANIMALS)[LABELS]).to_csv("y.csv")
    assert command.run_json("eval s.csv y.csv")["loss"] == compute_expected_loss()


def test_head_stores_one_based_class_labels(command):
    for name, array in {"x": SCORES, "y": LABELS + 1, "low": LABELS % 2 + 1, "from0": LABELS % 2}.items():
        np.save(name, array)
    fit = "fit x.npy y.npy --convention matlab --epochs 3 --out"
    assert command.run_json(f"{fit} h.safetensors")["classes"] == ["1", "2", "3"]
    for line in (
        "eval x.npy {} --head h.safetensors",
        "fit x.npy {} --init h.safetensors --out g.safetensors",
    ):
        assert command.run_json(line.format("low.npy")) == command.run_json(
            line.format("from0.npy --convention python")
        )
        assert "Allowed: 1, 2, 3" in command.run_invalid(line.format("from0.npy"))
    command.run_json(f"{fit} h.mat")
    assert "h.mat: a .mat file requires --convention" in command.run_invalid(
        "eval x.npy low.npy --head h.mat"
    )
    assert "Allowed: .safetensors, .mat" in command.run_invalid(f"{fit} h.npz")


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "names", [ANIMALS, ["+", "-", "~"], ["+", "-", "0"], ["1", "2", "3+"], ["1", "none", "2"]], ids=str
)
def test_string_labels_from_pandas_series(command, names, header, index):
    np.save("x.npy", SCORES)
    np.save("y.npy", np.argsort(np.argsort(names))[LABELS])
    pd.Series(np.array(names)[LABELS]).to_csv("y.csv", index=index, header=header)
    fit = command.run_json(f"fit x.npy y.csv {OUT}")
    assert fit["classes"] == sorted(names)
    assert fit["loss"] == command.run_json(f"fit x.npy y.npy {OUT}")["loss"]
    make_table(names).to_csv("s.csv")
    assert command.run_json("eval s.csv y.csv")["loss"] == compute_expected_loss()


def test_numeric_labels_match_partly_numeric_class_names(command):
    make_table(list("abc"), rooms=np.array(["1", "2", "3+"])[LABELS]).to_csv("t.csv", index=False)
    make_table(list("abc"), rooms=LABELS % 2 + 1).to_csv("u.csv", index=False)
    np.savez("u.npz", x=SCORES, y=LABELS % 2)
    fit = command.run_json(f"fit t.csv t.csv:rooms --validation u.csv u.csv:rooms {OUT}")
    expected = command.run_json("eval u.npz:x u.npz:y --head h.safetensors --convention python")
    assert command.run_json("eval u.csv u.csv:rooms --head h.safetensors") == expected
    assert fit["validation_loss"] == pytest.approx(expected["loss"])


@pytest.mark.parametrize("cell", ["1x", "-", "?", "NA", "label"])
def test_malformed_number_is_not_parsed_as_class_name(command, cell):
    np.save("x.npy", SCORES)
    pd.Series([*LABELS[:5], cell, *LABELS[6:]], name="label").to_csv("y.csv", index=False)
    assert f"line 7, column 1 is '{cell}'" in command.run_invalid(f"fit x.npy y.csv {OUT}")


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("row_count", [2, 12])
@pytest.mark.parametrize("classes", [[False, True], [True, False]], ids=str)
def test_boolean_class_names(command, classes, row_count, index):
    scores, labels = SCORES[:row_count, :2], LABELS[:row_count] % 2
    both = make_table(classes, scores, label=np.array(classes)[labels])
    both.to_csv("both.csv", index=index)
    both.iloc[:, :2].to_csv("s.csv", index=index)
    both.label.to_csv("y.csv", index=index)
    for files in ("s.csv y.csv", "both.csv both.csv:label"):
        assert command.run_json(f"eval {files}")["loss"] == compute_expected_loss(scores, labels)


def test_authentication_error_names_token_options(command, monkeypatch):
    monkeypatch.delenv("LOSSD_TOKEN", raising=False)
    Path("tokens").write_text("a-token-for-this-test\n")
    make_table(NUMBERED, label=LABELS).to_csv("s.csv")
    with run_server("--token-file", Path("tokens").resolve()) as server:
        for line in ("info", "info --token wrong", "eval s.csv s.csv:label", f"fit s.csv s.csv:label {OUT}"):
            assert "$LOSSD_TOKEN or with --token" in command.run_invalid(f"{line} --server {server.address}")
        assert command.run_json(f"info --token a-token-for-this-test --server {server.address}")["losses"]


def test_matlab_predictions_are_written_as_csv_column(command):
    scipy.io.savemat("b.mat", {"x": SCORES.T[None, None], "c": LABELS + 1})
    command.run_json("eval b.mat:x b.mat:c --convention matlab --predictions p.csv")
    np.testing.assert_array_equal(np.loadtxt("p.csv"), SCORES.argmax(axis=1) + 1)
