"""Tables as pandas and R save them give the result of the clean arrays, or an error."""

import numpy as np
import pandas as pd
import pytest

from lossd import Linear

SCORES = pd.DataFrame(4 * np.eye(3), columns=["cat", "dog", "frog"])
LABELS = pd.DataFrame({"label": ["cat", "dog", "frog"]})
EXPECTED_LOSS = pytest.approx(np.log(1 + 2 * np.exp(-4)))


@pytest.mark.parametrize(
    ("text", "selector"),
    [
        (",label\n0,cat\n1,dog\n2,frog\n", ":label"),
        (",species\n0,cat\n1,dog\n2,frog\n", ""),
        (",species\n0,cat\n1,dog\n2,frog\n", ":species --header"),
        ('"","x"\n"1","cat"\n"2","dog"\n"3","frog"\n', ":x"),
        (",file,label\n0,a.png,cat\n1,b.png,dog\n2,c.png,frog\n", ":label"),
    ],
)
def test_header_is_found_above_an_index_and_text(command, tmp_path, text, selector):
    SCORES.to_csv("s.csv", index=False)
    (tmp_path / "l.csv").write_text(text)
    assert command.run_json(f"eval s.csv l.csv{selector}")["loss"] == EXPECTED_LOSS


def test_parquet_files_are_paired_by_their_index(command):
    SCORES.iloc[[2, 0, 1]].to_parquet("s.parquet")
    LABELS.iloc[[0, 2, 1]].to_parquet("shuffled.parquet")
    LABELS.to_parquet("range.parquet")
    assert command.run_json("eval s.parquet shuffled.parquet:label")["loss"] == EXPECTED_LOSS
    assert "--pair-by" in command.run_invalid("eval s.parquet range.parquet")
    assert command.run_json("eval s.parquet range.parquet --pair-by name")["loss"] == EXPECTED_LOSS
    assert command("predict s.parquet:cat..frog").out.replace('"', "").split()[:2] == [
        "id,prediction",
        "2,frog",
    ]


def test_unique_text_in_any_column_pairs_the_rows(command):
    SCORES.assign(sample=list("abc")).to_csv("s.csv", index=False)
    LABELS.assign(weight=1, sample=list("abc")).iloc[::-1].to_csv("l.csv", index=False)
    assert command.run_json("eval s.csv l.csv:label")["loss"] == EXPECTED_LOSS


def test_shards_cannot_count_their_labels_differently(command):
    table = SCORES.set_axis(["V1", "V2", "V3"], axis=1).assign(label=range(3))
    table.to_csv("v-0.csv", index=False)
    table[1:].to_csv("v-1.csv", index=False)
    assert "--convention python" in command.run_invalid("eval v-*.csv v-*.csv:label")
    assert command.run_json("eval v-*.csv v-*.csv:label --convention python")["loss"] == EXPECTED_LOSS


def test_column_with_the_prefix_of_numbered_classes_is_not_a_class(command):
    table = SCORES.set_axis([f"logit_{index}" for index in range(3)], axis=1)
    table.assign(logit_max=4.0, label=range(3)).to_csv("s.csv", index=False)
    assert "column 'logit_max' may not be" in command.run_invalid("eval s.csv s.csv:label")


@pytest.mark.parametrize("loss", ["softmaxlog", "logistic"])
def test_boolean_labels_keep_their_spelling(command, loss):
    pd.DataFrame({"x": [-2.0, -1.0, 1.0, 2.0], "y": [False, False, True, True]}).to_csv("t.csv", index=False)
    command.run_json(f"fit t.csv t.csv:y --out h.safetensors --l2 0.01 --loss {loss}")
    assert Linear.load("h.safetensors").class_names == ["False", "True"]
    assert (
        command("predict t.csv --head h.safetensors").out.replace('"', "").split()[1:]
        == ["False"] * 2 + ["True"] * 2
    )
    assert command.run_json(f"eval t.csv t.csv:y --head h.safetensors --loss {loss} --metrics accuracy")[
        "metrics"
    ] == {"accuracy": 1}
