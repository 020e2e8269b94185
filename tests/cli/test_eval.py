import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.io

from lossd import InvalidInput
from tests.io.matlab_files import save_mat_v73

SCORES = np.array([[3.2, 5.1, -1.7], [1.3, 4.9, 2.0], [2.2, 2.5, -3.1], [0.0, 0.0, 0.0]])
LABELS = np.array([0, 1, 2, 1])
SVM = np.array([2.9, 0, 12.9, 2])
SVM_GRADIENT = np.array([[-1, 1, 0], [0, 0, 0], [1, 1, -2], [1, -2, 1]])


@pytest.fixture(autouse=True)
def _input_files(_working_directory):
    np.save("s.npy", SCORES)
    np.save("l.npy", LABELS)
    np.savetxt("s.csv", SCORES, "%s", ",", header="cat,car,frog", comments="")
    np.savetxt("l.csv", LABELS, "%d")


def test_table_output(command):
    assert command("eval s.npy l.npy --loss svm --metrics classerror").out == (
        "svm (mean)  4.45\nclasserror  0.75\ntotal       17.8\nweight      4\ncount       4\nignored     0\n"
        "classes     3\n"
    )


def test_json_has_released_result_keys(command, local):
    options = {"label_smoothing": 0.1, "ignore_index": 2, "top_k": 2, "normalizer": 7}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    Path("w.csv").write_text("weight\n1\n0.5\n1\n2\n")
    actual = command.run_json(
        f"eval s.csv l.csv {flags} --metrics classerror,topkerror --metric svm "
        "--class-weights 1,2,3 --instance-weights w.csv"
    )
    options |= {"class_weights": [1.0, 2, 3], "instance_weights": [1, 0.5, 1, 2]}
    expected = local.evaluate(SCORES, LABELS, metrics=["classerror", "topkerror", "svm"], **options)
    keys = "loss total weight count ignored metrics loss_name reduction metric_weight dzdx predictions"
    keys += " penalty dzdw dzdb loss_options"
    assert list(actual.items()) == [(key, getattr(expected, key)) for key in keys.split()]


def test_json_encodes_nan_as_string(command):
    np.save("s.npy", SCORES * np.nan)
    assert command.run_json("eval s.npy l.npy")["loss"] == "NaN"


def test_arrays_are_written_to_files(command):
    actual = command.run_json(
        "eval s.npy l.npy --loss svm --dzdx g.npy --dzdy 2 --predictions p.csv --losses e.npz"
    )
    assert (actual["loss"], actual["total"]) == (None, pytest.approx(17.8))
    np.testing.assert_array_equal(np.load("g.npy"), 2 * SVM_GRADIENT)
    assert Path("p.csv").read_text() == "1\n1\n1\n0\n"
    with np.load("e.npz") as saved:
        assert saved["loss"] == pytest.approx(SVM)
    assert command.run_json("eval s.npy l.npy --loss svm --reduction none")["loss"] == pytest.approx(SVM)


@pytest.mark.parametrize(
    "weights", ["name,weight\nfrog,3\ncat,1\ncar,2\n", "weight,name\n3,frog\n1,cat\n2,car\n"]
)
def test_string_labels_are_matched_with_header(command, weights):
    Path("l.csv").write_text("cat\nCar\nfrog\ncar\n")
    Path("k.csv").write_text(weights)
    actual = command.run_json("eval s.csv l.csv --loss svm --class-weights k.csv")
    assert actual["total"] == pytest.approx(SVM @ [1, 2, 3, 2])


def test_numbered_columns_and_class_weights_are_sorted(command):
    np.savetxt("s.csv", SCORES[:, [2, 0, 1]], "%s", ",", header="p2,p0,p1", comments="")
    Path("k.csv").write_text("label,weight\n1,2.0\n2,3.0\n0,1.0\n")
    actual = command.run_json(
        "eval s.csv l.csv --loss svm --reduction sum --class-weights k.csv --dzdx g.npy"
    )
    assert actual["total"] == pytest.approx(SVM @ [1, 2, 3, 2])
    np.testing.assert_array_equal(np.load("g.npy"), SVM_GRADIENT[:, [2, 0, 1]] * [[1], [2], [3], [2]])


@pytest.mark.parametrize("save", [scipy.io.savemat, save_mat_v73])
@pytest.mark.parametrize("labels", [LABELS[None] + 1.0, LABELS[:, None] + 1.0], ids=["row", "column"])
@pytest.mark.parametrize(
    "reshape_scores", [lambda x: x.T[None, None], np.transpose, np.asarray], ids=["4d", "DN", "ND"]
)
def test_matlab_convention_is_one_based_and_sums(command, save, labels, reshape_scores):
    save("a.mat", {"x": reshape_scores(SCORES), "c": labels, "w": np.array([[1.0, 1, 1, 2]])})
    line = "eval a.mat:x a.mat:c --convention matlab --loss svm --dzdx g.mat --predictions p.npy"
    assert command.run_json(f"{line} --instance-weights a.mat:w")["loss"] == pytest.approx(19.8)
    assert command.run_json(line)["loss"] == pytest.approx(17.8)
    np.testing.assert_array_equal(scipy.io.loadmat("g.mat")["dzdx"], reshape_scores(SVM_GRADIENT))
    assert np.load("p.npy").ravel().tolist() == [2, 2, 2, 1]


def test_mat_file_requires_convention(command):
    scipy.io.savemat("a.mat", {"x": SCORES, "c": LABELS})
    assert "a.mat:x: a .mat file requires --convention" in command.run_invalid("eval a.mat:x a.mat:c")
    assert command.run_json("eval a.mat:x a.mat:c --convention python --loss svm")["loss"] == pytest.approx(
        4.45
    )


@pytest.mark.parametrize("label_shape", [(1, 3), (3, 1)])
def test_square_matlab_matrix_requires_class_axis(command, label_shape):
    scipy.io.savemat("a.mat", {"x": SCORES[:3].T, "c": LABELS[:3].reshape(label_shape) + 1})
    line = "eval a.mat:x a.mat:c --convention matlab --loss svm"
    assert "--class-axis" in command.run_invalid(line)
    assert command.run_json(f"{line} --class-axis 0")["loss"] == pytest.approx(15.8)
    assert command.run_json(f"{line} --class-axis 1")["loss"] == pytest.approx(0 + 1.2 + 8.5)


@pytest.mark.parametrize(
    ("labels", "flags", "loss"), [("1\n0\n0\n", "", 3.5 / 3), ("1,-1,0\n", "--convention matlab", 0.5)]
)
def test_multilabel_loss_accepts_score_vector(command, labels, flags, loss):
    np.save("s.npy", [0.5, -3, 2])
    Path("l.csv").write_text(labels)
    assert command.run_json(f"eval s.npy l.csv --loss hinge {flags}")["loss"] == pytest.approx(loss)


def test_head_is_read_from_checkpoint(command, local):
    weight, bias = np.random.default_rng(0).normal(size=(5, 3)), np.arange(5.0)
    safetensors.numpy.save_file({"fc.weight": weight, "fc.bias": bias, "x": SCORES}, "m.safetensors")
    actual = command.run_json("eval s.npy l.npy --head m.safetensors:fc --l2 0.1 --head-gradient g.npz")
    expected = local.evaluate(SCORES, LABELS, head=(weight, bias), l2=0.1, head_gradient=True)
    assert (actual["loss"], actual["penalty"]) == (expected.loss, expected.penalty)
    with np.load("g.npz") as saved:
        np.testing.assert_array_equal(saved["dzdw"], expected.dzdw)
        np.testing.assert_array_equal(saved["dzdb"], expected.dzdb)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gone.npy l.npy", "gone.npy: cannot read the file: No such file"),
        (". l.npy", ".: cannot read the file: Is a directory"),
        ("s.npy high.npy", "high.npy: "),
        ("s.npy short.npy", "short.npy: "),
        ("s.npy names.csv", "names.csv: the labels are strings"),
        ("s.csv names.csv", "names.csv: labels[2] is dog. Allowed: cat, car, frog"),
        ("s.npy l.npy --loss log", "s.npy: "),
        ("s.npy l.npy --loss softmax", "'softmaxlog'?"),
        ("s.npy l.npy --loss cross_entropy", "'softmaxlog'?"),
        ("s.npy l.npy --top-k 2", "top_k"),
        ("s.npy l.npy --dzdy 2", "--dzdy requires --dzdx"),
        ("s.npy l.npy --class-axis 5", "--class-axis is 5"),
        ("s.npy l.npy --losses e.npy --reduction sum", "requires --reduction none, got sum"),
        ("s.npy l.npy --convention matlab --ignore-index 1", "requires --convention python"),
        ("s.npy l.npy --instance-weights short.npy", "short.npy: "),
        ("s.npy l.npy --head s.npy", "s.npy: unsupported format for a head"),
        ("s.npy l.npy --dzdx s.npy", "s.npy: cannot overwrite an input"),
        ("s.npy l.npy --dzdx gone/g.npy", "gone/g.npy: cannot write the file"),
        ("s.npy l.npy --dzdx g.pkl", "g.pkl: unsupported format for this output"),
        ("s.npy high.npy --dzdx g.npy", "high.npy: "),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_file(command, line, message):
    np.save("high.npy", LABELS + 1)
    np.save("short.npy", LABELS[:3])
    Path("names.csv").write_text("cat\ncar\ndog\ncat\n")
    before = set(Path().iterdir())
    assert message in command.run_invalid(f"eval {line}")
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("line", ["--help", "eval --help", "fit --help"])
def test_help_imports_no_heavy_packages(line):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lossd_server", *line.split()],
        capture_output=True,
        text=True,
    )
    loaded = {import_line.split("|")[-1].strip() for import_line in run.stderr.splitlines()}
    assert "Usage" in run.stdout
    assert "typer" in loaded
    assert not loaded & {"numpy", "grpc", "numba", "pandas", "scipy", "h5py", "matplotlib"}


def test_remote_result_equals_local_result(command, server):
    line = "eval s.npy l.npy --metrics classerror --dzdx"
    assert command.run_json(f"{line} remote.npy --server {server.address}") == command.run_json(
        f"{line} local.npy"
    )
    np.testing.assert_array_equal(np.load("remote.npy"), np.load("local.npy"))
    assert server.get_metric("lossd_calls_total") > 0
    message = command.run_invalid(f"eval s.csv:cat,car l.npy --server {server.address}")
    assert message.startswith("lossd: l.npy: ")
    assert "[2]" in message


@pytest.mark.parametrize(
    ("scores", "labels", "options", "path"),
    [
        (SCORES, LABELS + 1, {}, "l.npy"),
        (SCORES, LABELS[:3], {}, "l.npy"),
        (SCORES, LABELS, {"loss": "log"}, "s.npy"),
        (SCORES[:, :1], LABELS, {}, "s.npy"),
        (SCORES.T[None, None], (LABELS + 2).reshape(1, 1, 1, 4), {"convention": "matlab"}, "l.npy"),
    ],
)
def test_client_error_is_prefixed_with_file_of_its_argument(command, local, scores, labels, options, path):
    np.save("s.npy", scores)
    np.save("l.npy", labels)
    with pytest.raises(InvalidInput) as error:
        local.evaluate(scores, labels, **options)
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    assert command.run_invalid(f"eval s.npy l.npy {flags}") == f"lossd: {path}: {error.value}"


def test_square_table_with_label_column_has_one_row_per_sample(command):
    np.savetxt("t.csv", np.c_[SCORES, LABELS + 1][:3], "%s", ",", header="cat,car,frog,label", comments="")
    assert command.run_json("eval t.csv t.csv:label --convention matlab --loss svm")["loss"] == pytest.approx(
        15.8
    )


@pytest.mark.parametrize("label", [-1, 1.5, 4, np.nan])
def test_invalid_matlab_label_is_reported_unconverted(command, label):
    np.save("l.npy", [1.0, 0, label, 3])
    message = command.run_invalid("eval s.npy l.npy --convention matlab")
    assert f"l.npy: labels[2] is {float(label)}. Allowed: integers from 1 to 3" in message


def test_console_samples_of_manual(command):
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text("utf-8")
    samples = re.findall(r"^\$ (cat|lossd) (.*)\n((?:(?![$`]).*\n)*)", page, re.MULTILINE)
    assert len(samples) > 2
    for program, line, output in samples:
        if program == "cat":
            Path(line).write_text(output)
        else:
            assert command(line).out == output
