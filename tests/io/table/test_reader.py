"""Every table dialect gives the clean file's values, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossd import InvalidInput
from lossd_server.io.array_spec import ArraySpec
from lossd_server.io.loaded_array import ArrayRole, TableOptions
from lossd_server.io.reader import read_sample_arrays

SCORES = [[3.2, 5.1, -1.7], [1.3, 4.9, 2.0], [2.2, 2.5, -3.1], [0.5, -0.25, 1234.5]]
LABELS = [0, 1, 2, 1]
ROWS = "3.2,5.1,-1.7\n1.3,4.9,2\n2.2,2.5,-3.1\n0.5,-0.25,1234.5\n"
NAMED = "cat,car,frog\n" + ROWS
GERMAN = NAMED.replace(",", ";").replace(".", ",")


def prepend_column(cells, text=NAMED):
    return "".join(f"{cell},{line}\n" for cell, line in zip(cells, text.splitlines(), strict=True))


@pytest.fixture
def read_tables(tmp_path):
    def read_tables(
        scores=ROWS, labels="0\n1\n2\n1\n", names=("", ""), has_class_columns=True, **table_options
    ):
        specs = {}
        for argument, text, name in zip(("scores", "labels"), (scores, labels), names, strict=True):
            path = tmp_path / ("scores.csv" if text is None else f"{argument}.csv")
            if text is not None:
                path.write_bytes(text.encode() if isinstance(text, str) else text)
            specs[argument] = ArraySpec(path, name or None)
        loaded = read_sample_arrays(
            specs, TableOptions(**table_options), ArrayRole(has_class_columns=has_class_columns)
        )
        return loaded["scores"].array.tolist(), loaded["labels"].array.ravel().tolist()

    return read_tables


SCORE_DIALECTS = {
    "plain": ROWS,
    "header": NAMED,
    "byte order mark": "\ufeff" + ROWS,
    "utf-16": NAMED.replace(",", "\t").encode("utf-16"),
    "windows-1252": NAMED.replace("cat", "café").encode("cp1252"),
    "crlf": NAMED.replace("\n", "\r\n"),
    "cr": NAMED.replace("\n", "\r"),
    "blank lines": "\n" + NAMED.replace("\n", "\n  \n") + ",,\n,,\n",
    "title": "Scores of run 12\n\n" + NAMED,
    "padded title without a header": "Scores of run 12,,\n,,\n" + ROWS,
    "title with commas": "Scores, epoch 12\n" + NAMED,
    "metadata with a number": "Epoch,12,\n" + NAMED,
    "comments": "# Exported: 2024-01-02\n# 4 rows\n" + ROWS,
    "separator line": "sep=;\n" + GERMAN,
    "semicolons": NAMED.replace(",", ";"),
    "tabs": NAMED.replace(",", "\t"),
    "bars": NAMED.replace(",", "|"),
    "numpy.savetxt": "# " + NAMED.replace(",", " "),
    "save -ascii": "   " + ROWS.replace(",", "   ").replace("\n", " \n   "),
    "spaces after commas": NAMED.replace(",", ", "),
    "quotes after spaces": "cat, car, frog, text\n" + ROWS.replace("\n", ', "so, so"\n'),
    "trailing separator": NAMED.replace("\n", ",\n"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": NAMED.replace("1234.5", '"1,234.5"'),
    "typeset minus": NAMED.replace("-", "−"),
    "pandas": pd.DataFrame(SCORES).to_csv(),
    "pandas without index": pd.DataFrame(SCORES).to_csv(index=False),
    "pandas with a sampled index": pd.DataFrame(SCORES, index=[7, 3, 90, 4]).to_csv(),
    "pandas with two index levels": pd.DataFrame(SCORES, index=[[0, 0, 1, 1], [0, 1, 0, 1]]).to_csv(),
    "pandas saved twice": prepend_column(["", 0, 1, 2, 3], prepend_column(["Unnamed: 0", 0, 1, 2, 3])),
    "pandas with labels": pd.DataFrame(SCORES).assign(label=LABELS).to_csv(index=False),
    "numbers for names": pd.DataFrame(SCORES, columns=[3, 5, 8]).to_csv(index=False),
    "R": '"cat" "car" "frog"\n' + prepend_column(['"1"', '"2"', '"3"', '"4"'], ROWS).replace(",", " "),
    "ids": prepend_column(["image_id", 17, 4, 99, 23]),
    "file names": prepend_column(["file", "a.png", "b.png", "c.png", "d.png"]),
    "dates": prepend_column(["day", *["2024-01-02"] * 4]),
    "text on two lines": prepend_column(["text", '"good,\n\n1,2,3"', "bad", "so so", "fine"]),
    "units": NAMED.replace("frog\n", "frog\nlogit,logit,logit\n"),
    "groups": "Scores,,\n" + NAMED,
}


@pytest.mark.parametrize("text", SCORE_DIALECTS.values(), ids=SCORE_DIALECTS)
def test_score_table_dialects(read_tables, text):
    assert read_tables(text) == (SCORES, LABELS)


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2,1\n",
        "label\n0\n1\n2\n1\n",
        "Run 3\n\ny\n0\n1\n2\n1",
        "0.0\n1.0\n2.0\n1.0\n",
        "id;label\n1;0,0\n2;1,0\n3;2,0\n4;1,0\n",
        "file,label\na.png,0\nb.png,1\nc.png,2\nd.png,1\n",
        "predicted,label,remark\n1,0,odd\n1,1,\n1,2,\n0,1,\n",
        pd.Series(LABELS).to_csv(),
        pd.Series(LABELS).to_csv(index=False),
        pd.Series(LABELS).to_csv(header=False),
    ],
)
def test_label_table_dialects(read_tables, text):
    assert read_tables(labels=text) == (SCORES, LABELS)


@pytest.mark.parametrize("top", ["", "label\n", "animal\n", "Run 3\n\nlabel\n"])
def test_string_labels(read_tables, top):
    assert read_tables(NAMED, top + "cat\nsports car\nfrog\ncat\n")[1] == ["cat", "sports car", "frog", "cat"]


def test_booleans_and_infinities(read_tables):
    assert read_tables("-inf,Inf\n1e-3,2E2\n", "True,FALSE\nfalse,TRUE\n") == (
        [[-np.inf, np.inf], [0.001, 200]],
        [1, 0, 0, 1],
    )
    assert np.isnan(read_tables(ROWS.replace("3.2", "NaN"))[0][0][0])


def test_column_selectors(read_tables):
    table = prepend_column(["truth", *LABELS])
    assert read_tables(table, None, ("", "truth")) == (SCORES, LABELS)
    assert read_tables(table, None, ("cat..frog", "TRUTH")) == (SCORES, LABELS)
    assert read_tables(table, None, ("frog,cat", "truth"))[0][0] == [-1.7, 3.2]
    assert read_tables(prepend_column(LABELS, ROWS), None, ("", "#1")) == (SCORES, LABELS)


def test_single_column_with_decimal_commas(read_tables):
    assert read_tables("score\n0,5\n-0,25\n1\n2,5\n", has_class_columns=False)[0] == [
        [0.5],
        [-0.25],
        [1],
        [2.5],
    ]


def test_integer_labels_with_decimal_commas_are_ambiguous(read_tables):
    files = "a,b\n5,1\n1,2\n2,3\n", "label\n0,0\n1,0\n2,0\n"
    with pytest.raises(InvalidInput, match="may be one number or two"):
        read_tables(*files)
    assert read_tables(*files, decimal=",")[1] == [0, 1, 2]
    assert read_tables(files[0], files[1].replace(",0", ",00"))[1] == [0, 1, 2]


def test_rows_are_aligned_by_name(read_tables):
    scores = prepend_column(["file", "a.png", "b.png", "c.png", "d.png"])
    labels = "file,label\nc.png,2\na.png,0\nd.png,1\nb.png,1\n"
    assert read_tables(scores, labels) == read_tables(scores, labels, ("", "label")) == (SCORES, LABELS)


def test_conflicting_row_names_are_rejected(read_tables):
    with pytest.raises(InvalidInput, match=r"labels.csv: 1 of the ids in .*scores.csv are missing: d"):
        read_tables(prepend_column(["file", *"abcd"]), "file,label\nb,0\na,1\nc,2\ne,1\n")


def test_class_may_be_named_target(read_tables):
    assert read_tables(NAMED.replace("cat", "target")) == (SCORES, LABELS)


@pytest.mark.parametrize("cell", ["", "about 0.5", "5x"])
def test_malformed_first_row_is_not_parsed_as_header(read_tables, cell):
    with pytest.raises(InvalidInput, match="line 2, column 1 is"):
        read_tables(f"x,label\n{cell},cat\n0.5,dog\n1.5,cat\n", None, ("", "label"))


def test_attribute_columns_are_aligned_by_name(read_tables):
    assert read_tables("a,b\n0.5,1.5\n2.5,3.5\n", "B,A\n1,0\n1,0\n")[1] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("files", "message", "resolutions"),
    [
        (
            {"scores": "a;b\n1.234;2\n3;4\n", "labels": "y\n1\n1\n"},
            "'1.234' on line 2 may be a fraction or thousands",
            [({"decimal": "."}, [1.234, 2]), ({"decimal": ","}, [1234, 2])],
        ),
        (
            {"scores": "1,5\n2,5\n", "labels": "y\n1\n1\n", "has_class_columns": False},
            "may be one number or two",
            [({"decimal": "."}, [1, 5]), ({"decimal": ","}, [1.5])],
        ),
        (
            {"scores": "0,1,2\n5,3,1\n5,2,2\n", "labels": "0\n1\n2\n"},
            "first row may be data, or a header",
            [({"header": False}, [0, 1, 2]), ({"header": True}, [5, 3, 1])],
        ),
        (
            {"scores": "1,7,2\n2,3,1\n3,2,2\n", "labels": "1\n1\n1\n"},
            "may be data or an index",
            [({"index": False}, [1, 7, 2]), ({"index": True}, [7, 2])],
        ),
    ],
)
def test_ambiguous_table_requires_option(read_tables, files, message, resolutions):
    with pytest.raises(InvalidInput, match=message):
        read_tables(**files)
    for table_options, first_row in resolutions:
        assert read_tables(**files, **table_options)[0][0] == first_row


def test_shuffled_index_with_range_index_requires_pair_by(read_tables):
    files = pd.DataFrame(SCORES).to_csv(), pd.Series(LABELS, index=[2, 0, 3, 1]).to_csv()
    with pytest.raises(InvalidInput, match="--pair-by"):
        read_tables(*files)
    assert read_tables(*files, pair_by="position")[1] == LABELS
    assert read_tables(*files, pair_by="name")[1] == [1, 1, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("cat,car,frog\n", "no numeric rows"),
        (b"PK\3\4\0\0", "not text"),
        (NAMED.replace("4.9", ""), "line 3, column 2 is empty"),
        (prepend_column(["file", *"abcd"]).replace("a,3.2,5.1,-1.7", "a,,,x"), "line 2, column 2 is empty"),
        (NAMED.replace("3.2", "n/a"), "line 2, column 1 is 'n/a'"),
        (ROWS.replace("3.2", "#DIV/0!"), "line 1, column 1 is '#DIV/0!'"),
        (ROWS.replace("5.1", ""), "line 1, column 2 is empty"),
        ("\n\n" + ROWS.replace("2.5", "2.5x"), "line 5, column 2 is '2.5x'"),
        (ROWS.replace("\n", ",ok\n").replace("2,ok", '2,"ok'), "a quote on line 2 is never closed"),
        (NAMED.replace("5.1,-1.7", ","), "line 2, column 2 is empty"),
        (ROWS.replace("4.9,", ""), "line 2 has 2 cells"),
        (ROWS.replace("4.9,", "4,9,"), "line 2 has 4 cells"),
        (ROWS.replace("4.9", '"4,9"'), "line 2, column 2 is '4,9'"),
        (GERMAN.replace("4,9", "4.9"), "line 3, column 2 is '4.9'"),
        (prepend_column(["file", *"abcd"]) + "Total,7.2,12.25,1231.7\n", "line 6 is a summary"),
    ],
)
def test_error_names_cause_and_location(read_tables, text, message):
    with pytest.raises(InvalidInput, match=f"scores.csv: .*{message}"):
        read_tables(text)


def test_missing_string_label_is_rejected(read_tables):
    with pytest.raises(InvalidInput, match="the label on line 3 is missing"):
        read_tables(labels="label\ncat\nNA\nfrog\ncat\n")


@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(3, 130),
    columns=st.integers(2, 5),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", ",,"]),
    header=st.booleans(),
    index=st.booleans(),
)
def test_pandas_csv_round_trips(tmp_path_factory, seed, rows, columns, dialect, header, index):
    random = np.random.default_rng(seed)
    scores = random.normal(size=(rows, columns)) * 10.0 ** random.integers(-8, 8)
    arrays = {"scores": scores, "labels": random.integers(columns, size=(rows, 1))}
    specs = {name: ArraySpec(tmp_path_factory.getbasetemp() / f"{name}.csv") for name in arrays}
    for name, array in arrays.items():
        frame = pd.DataFrame(array)
        frame.to_csv(specs[name].path, sep=dialect[0], decimal=dialect[1], header=header, index=index)
    options = TableOptions(index=True if index and not header else None)
    for name, loaded in read_sample_arrays(specs, options, ArrayRole(has_class_columns=True)).items():
        np.testing.assert_allclose(loaded.array, arrays[name], rtol=1e-11)


def test_multi_line_cells_may_span_parser_blocks(read_tables):
    rows = ["0.5,1.5,0,ok\n"] * 200 + ['0.5,1.5,1,"' + "\n9.5,9.5,0,x" * 1000 + '"\n'] * 200
    _, labels = read_tables("".join(["p0,p1,label,text\n", *rows]), None, ("", "label"))
    assert labels == [0] * 200 + [1] * 200
