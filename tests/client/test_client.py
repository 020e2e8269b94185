"""The public names, argument conversion and pickling of the clients."""

import copy
import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import lossd
from lossd._utils.arrays import as_array
from lossd_server import LocalClient
from tests.optional import require_package

SCORES, LABELS = np.array([[3.0, 0.0, 1.0], [0.5, 2.0, -1.0]]), np.array([1, 1])
SCALAR_OPTIONS = [
    *("loss", "reduction", "gradient", "predictions", "head_gradient", "metrics", "timeout", "convention"),
    *(
        "normalizer",
        "class_axis",
        "ignore_index",
        "label_smoothing",
        "top_k",
        "threshold",
        "margin",
        "l1",
        "l2",
    ),
]


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)


@pytest.mark.parametrize(("framework", "name"), [("torch", "RemoteLoss"), ("jax", "remote_loss")])
def test_framework_module_is_imported_on_first_access(framework, name):
    require_package(framework)
    script = f"""
import sys, lossd
print(sorted({{"torch", "jax", "numba", "pandas", "safetensors", "rich", "lossd_server"}} & set(sys.modules)))
print(lossd.{framework}.{name}.__name__, hasattr(lossd, "tensorflow"))
"""
    assert run_python(script).stdout.split() == ["[]", name, "False"]


@pytest.mark.parametrize("name", lossd.__all__)
def test_public_class_is_pickled_under_package_name(name):
    _, reference, _ = next(pickletools.genops(pickle.dumps(getattr(lossd, name), protocol=0)))
    assert reference == f"lossd {name}"


@pytest.mark.parametrize("copy_client", [copy.deepcopy, lambda client: pickle.loads(pickle.dumps(client))])
def test_client_can_be_copied_after_use(client, copy_client):
    head = lossd.Linear(np.eye(3))
    expected = client.evaluate(SCORES, LABELS, head=head).loss
    with copy_client(client) as copied:
        assert (type(copied), copied.address) == (type(client), client.address)
        assert copied.evaluate(SCORES, LABELS, head=head).loss == pytest.approx(expected)


def test_local_client_rejects_device_of_wrong_type():
    with pytest.raises(lossd.InvalidInput) as error:
        LocalClient(0)
    assert error.value.argument == "device"


def test_last_transport_reports_latest_evaluation(server, local):
    assert local.last_transport == "local"
    with lossd.Client(server.address, shared_memory=False) as client:
        assert client.last_transport is None
        client.evaluate(SCORES, LABELS)
        assert client.last_transport == "grpc"


def test_matlab_convention_equals_vl_nnloss(client):
    x, c = SCORES.T[None, None], LABELS + 1
    result = client.evaluate(x, c, dzdy=2, convention="matlab", predictions=True)
    assert result.loss == client.vl_nnloss(x, c)
    np.testing.assert_array_equal(result.dzdx, client.vl_nnloss(x, c, 2), strict=True)
    assert result.predictions.ravel().tolist() == [1, 2]
    assert client.evaluate(SCORES, LABELS, convention="python").loss == client.evaluate(SCORES, LABELS).loss


@pytest.mark.parametrize("name", SCALAR_OPTIONS)
@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_array_for_scalar_option_is_rejected(local, library, name):
    for size in (0, 2) if name != "metrics" else (2,):
        with pytest.raises(lossd.InvalidInput) as error:
            local.evaluate(SCORES, LABELS, **{name: require_package(library).ones(size)})
        assert error.value.argument == name


@pytest.mark.parametrize("name", ["epochs", "learning_rate", "seed", "progress", "validation", "init"])
def test_tensor_for_fit_option_is_rejected(local, name):
    with pytest.raises(lossd.InvalidInput) as error:
        local.fit(SCORES, LABELS, **{name: require_package("torch").ones(2)})
    assert error.value.argument == name


@pytest.mark.parametrize("timeout", [0, -1, np.inf, np.nan, 10**400, "1"], ids=lambda value: f"{value!r:.8}")
def test_invalid_timeout_is_rejected(local, timeout):
    with pytest.raises(lossd.InvalidInput) as error:
        local.evaluate(SCORES, LABELS, timeout=timeout)
    assert error.value.argument == "timeout"


@pytest.mark.parametrize(
    "convert_frame",
    [
        pd.get_dummies,
        lambda frame: pd.get_dummies(frame, sparse=True),
        lambda frame: pd.get_dummies(frame).convert_dtypes(),
        lambda frame: pd.get_dummies(frame).astype(object),
        lambda frame: pd.get_dummies(frame).astype({"count": "category"}),
    ],
    ids=["dummies", "sparse", "nullable", "object", "categorical"],
)
def test_frame_of_mixed_dtypes_is_accepted(local, convert_frame):
    frame = convert_frame(pd.DataFrame({"size": [0.5, 2.25], "count": [3, 4], "color": ["blue", "red"]}))
    expected = local.evaluate([[0.5, 3, 1, 0], [2.25, 4, 0, 1]], LABELS, gradient=True)
    actual = local.evaluate(frame, pd.Series(LABELS, dtype="Int64"), gradient=True)
    np.testing.assert_allclose(actual.dzdx, expected.dzdx, strict=True)


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [(("Float32", "boolean"), np.float32), (("boolean", bool), bool), (("Int64", "uint8"), np.int64)],
)
def test_frame_is_converted_to_common_dtype(dtypes, expected):
    frame = pd.DataFrame({index: pd.Series([1, 0]).astype(dtype) for index, dtype in enumerate(dtypes)})
    np.testing.assert_array_equal(
        as_array("scores", frame), np.array([[1, 1], [0, 0]], expected), strict=True
    )


@pytest.mark.parametrize("dtype", ["float64", "Float64", "Int64", "boolean", "category", object])
def test_missing_value_is_rejected_with_column_name(local, dtype):
    column = pd.Series([1, None], dtype=dtype, name="age")
    with pytest.raises(lossd.InvalidInput, match="missing value in column 'age', row 1") as error:
        local.evaluate(pd.DataFrame({"size": [1, 2], "age": column}), LABELS)
    assert (error.value.argument, error.value.index) == ("scores", (1, 1))
    with pytest.raises(lossd.InvalidInput, match="missing value in column 'age', row 1") as error:
        local.evaluate(SCORES, column)
    assert (error.value.argument, error.value.index) == ("labels", (1,))


@pytest.mark.parametrize("dtype", ["str", "category", object, "datetime64[s]"])
def test_non_numeric_column_is_rejected_with_its_name(local, dtype):
    frame = pd.DataFrame({"size": [1, 2], "year": pd.Series(["2020", "2021"], dtype=dtype)})
    with pytest.raises(lossd.InvalidInput, match="column 'year'") as error:
        local.evaluate(frame, LABELS)
    assert error.value.argument == "scores"


@pytest.mark.parametrize(
    ("scores", "class_weights", "argument"),
    [
        (SCORES, [1, 2, 4], "class_weights"),
        (SCORES, None, "class_weights"),
        (SCORES[:, :2], [1, 2], "class_count"),
    ],
)
def test_results_with_different_classes_cannot_be_added(client, scores, class_weights, argument):
    result = client.evaluate(SCORES, LABELS, class_weights=[1, 2, 3])
    total = result + client.evaluate(SCORES, LABELS, class_weights=np.float32([1, 2, 3]))
    assert (total.count, total.class_count) == (4, 3)
    with pytest.raises(lossd.InvalidInput, match="cannot add") as error:
        total + client.evaluate(scores, LABELS, class_weights=class_weights)
    assert error.value.argument == argument


def test_progress_is_shown_without_rich(local, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rich", None)
    local.fit(SCORES, [0, 1], epochs=2, progress=True)
    assert capsys.readouterr().err.endswith("\rfit 100%\n")


def test_missing_safetensors_error_has_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ModuleNotFoundError, match="pip install safetensors"):
        lossd.Linear(SCORES).save(tmp_path / "head")
