import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy.special import entr, expit, softmax

from lossd import Linear
from lossd_server.cli import prediction

RNG = np.random.default_rng(0)
FEATURES, WEIGHT, BIAS = RNG.normal(size=(20, 2)), RNG.normal(size=(3, 2)), RNG.normal(size=3)
SCORES = FEATURES @ WEIGHT.T + BIAS
PROBABILITIES = softmax(SCORES, axis=1)
NAMES = np.array(["ant", "bee", "cat"])
IDS = [f"{number:03}" for number in range(20)]
PREDICT = "predict x.csv --head h.safetensors"


@pytest.fixture(autouse=True, params=[1 << 20, 200], ids=["whole", "sliced"])
def _input_files(_working_directory, monkeypatch, request):
    monkeypatch.setattr(prediction, "SLICE_BYTES", request.param)
    table = {"b": FEATURES[:, 1], "extra": 1.5, "image_id": IDS, "a": FEATURES[:, 0], "label": "ant"}
    pd.DataFrame(table).to_csv("x.csv")
    Linear(WEIGHT, BIAS, NAMES, ["a", "b"]).save("h.safetensors")


@pytest.fixture
def predict_table(command):
    def predict_table(line):
        result = command(line)
        assert not result.failed, result.err
        return pd.read_csv(io.StringIO(result.out), dtype={"image_id": str})

    return predict_table


def test_csv_has_ids_and_class_names(command):
    assert not command(f"{PREDICT} --out p.csv").failed
    rows = [f"{image_id},{name}\n" for image_id, name in zip(IDS, NAMES[SCORES.argmax(axis=1)], strict=True)]
    assert Path("p.csv").read_text() == "".join(["image_id,prediction\n", *rows]) == command(PREDICT).out


def test_top_k_entropy_and_probabilities(command, predict_table):
    line = f"{PREDICT} --top-k 2 --entropy --probabilities"
    table = predict_table(line)
    assert " ".join(table) == (
        "image_id prediction probability prediction_2 probability_2 entropy prob_ant prob_bee prob_cat"
    )
    np.testing.assert_array_equal(table[["prediction", "prediction_2"]], NAMES[(-SCORES).argsort()[:, :2]])
    np.testing.assert_allclose(table[["probability", "probability_2"]], np.sort(PROBABILITIES)[:, :0:-1])
    np.testing.assert_allclose(table.entropy, entr(PROBABILITIES).sum(axis=1))
    np.testing.assert_allclose(table.filter(like="prob_"), PROBABILITIES)
    assert not command(f"{line} --out p.parquet").failed
    pd.testing.assert_frame_equal(pd.read_parquet("p.parquet"), table)


def test_probabilities_can_be_evaluated(command):
    command(f"{PREDICT} --probabilities --out p.csv")
    actual = command.run_json("eval p.csv x.csv:label --loss log")
    assert actual["loss"] == pytest.approx(-np.log(PROBABILITIES[:, 0]).mean())


def test_formulas_stay_text(command):
    names, ids = ["=1+1", "@SUM(A1,A2)", "-1"], ['=HYPERLINK("x")', "+a", "-2", *IDS[3:]]
    Linear(WEIGHT, BIAS, names).save("h.safetensors")
    pd.DataFrame({"=id": ids, "a": FEATURES[:, 0], "b": FEATURES[:, 1]}).to_csv("x.csv", index=False)
    command(f"{PREDICT} --id-column =id --top-k 3 --probabilities --out p.csv")
    header, *rows = csv.reader(Path("p.csv").read_text().splitlines())
    assert [header[0], *(row[0] for row in rows[:3])] == ["'=id", '\'=HYPERLINK("x")', "'+a", "-2"]
    assert set(rows[0][1:7:2]) == {"'=1+1", "'@SUM(A1,A2)", "-1"}
    line = "eval x.csv p.csv:prediction --head h.safetensors --id-column =id --metrics classerror"
    assert command.run_json(line)["metrics"] == {"classerror": 0}


@pytest.mark.parametrize("flag", ["", "--loss logistic"])
def test_binary_head_predicts_both_classes(predict_table, flag):
    Linear(WEIGHT[:1], BIAS[:1], ["no", "yes"], ["a", "b"]).save("h.safetensors")
    table = predict_table(f"{PREDICT} --probabilities {flag}")
    np.testing.assert_array_equal(table.prediction, np.where(SCORES[:, 0] > 0, "yes", "no"))
    np.testing.assert_allclose(table[["prob_no", "prob_yes"]], expit(SCORES[:, :1] * [-1, 1]))


def test_logistic_probabilities_are_independent(predict_table):
    table = predict_table(f"{PREDICT} --probabilities --loss logistic")
    np.testing.assert_allclose(table.filter(like="prob_"), expit(SCORES))


@pytest.mark.parametrize(
    ("columns", "classes"), [(np.char.add("logit_", NAMES), NAMES), (["p2", "p0", "p1"], [2, 0, 1])]
)
def test_header_of_scores_names_the_classes(predict_table, columns, classes):
    pd.DataFrame(SCORES, columns=columns).to_csv("s.csv")
    table = predict_table("predict s.csv --probabilities --temperature 2")
    assert table.id.tolist() == list(range(20))
    np.testing.assert_array_equal(table.prediction, np.array(classes)[SCORES.argmax(axis=1)])
    np.testing.assert_allclose(table[f"prob_{classes[0]}"], softmax(SCORES / 2, axis=1)[:, 0])


def test_dense_scores_give_arrays(command):
    scores = RNG.normal(size=(4, 3, 5, 2))
    np.save("s.npy", scores)
    command("predict s.npy --probabilities --out p.npy")
    np.testing.assert_allclose(np.load("p.npy"), softmax(scores, axis=1))
    command("predict s.npy --top-k 2 --entropy --out p.npz")
    with np.load("p.npz") as arrays:
        np.testing.assert_array_equal(arrays["indices"], np.moveaxis(-scores, 1, -1).argsort()[..., :2])
        np.testing.assert_allclose(arrays["entropy"], entr(softmax(scores, axis=1)).sum(axis=1))
    assert "a table cannot store" in command.run_invalid("predict s.npy --out p.csv")


def test_matlab_classes_are_one_based(predict_table):
    scipy.io.savemat("s.mat", {"x": SCORES.T})
    table = predict_table("predict s.mat --convention matlab --class-axis 0")
    np.testing.assert_array_equal(table.prediction, SCORES.argmax(axis=1) + 1)


def test_remote_prediction_equals_local_prediction(command, server):
    assert command(f"{PREDICT} --top-k 2 --server {server.address}") == command(f"{PREDICT} --top-k 2")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nan.npy --head h.safetensors --out p.csv", "nan.npy: the sample at index 17 has no prediction"),
        ("s.csv --head h.safetensors --out p.csv", "these columns are missing: a, b"),
        ("s.csv --out p.csv", "column 'cat' may not be class scores"),
        ("s.csv:ant..cat --top-k 0 --out p.csv", "top_k"),
        ("s.csv:ant..cat --entropy --out p.npy", "holds one array"),
        ("s.csv:ant..cat --out s.csv", "cannot overwrite an input"),
        ("s.csv:ant..cat --out p.xlsx", "unsupported format"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_file(command, line, message):
    np.save("nan.npy", np.where(np.arange(20)[:, None] == 17, np.nan, FEATURES))
    pd.DataFrame(SCORES, columns=NAMES).to_csv("s.csv")
    before = set(Path().iterdir())
    assert message in command.run_invalid(f"predict {line}")
    assert set(Path().iterdir()) == before
