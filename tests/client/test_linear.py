"""`lossd.Linear` and its file format."""

import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lossd
from lossd._utils.arrays import BFLOAT16
from tests.optional import require_package

WEIGHT, BIAS = np.float32([[1, -2, 0.5], [0, 4, -0.25]]), np.float32([0.125, -1])
RELEASED_HEAD_PATH = Path(__file__).with_name("head.safetensors")


def test_released_head_loads_with_same_digest():
    head = lossd.Linear.load(RELEASED_HEAD_PATH)
    np.testing.assert_array_equal(head.weight, WEIGHT, strict=True)
    np.testing.assert_array_equal(head.bias, BIAS, strict=True)
    digest_input = b"float32 2 3\n" + WEIGHT.tobytes() + b"float32 2\n" + BIAS.tobytes()
    assert head.digest == hashlib.sha256(digest_input).digest()


def test_head_from_released_command_loads_with_its_names():
    head = lossd.Linear.load(RELEASED_HEAD_PATH.with_name("named_head.safetensors"))
    assert (head.class_names, head.feature_names) == (["cat", "été"], ["länge", "b"])
    np.testing.assert_allclose(head.weight, 0.57921450754081 * np.array([[1, -1], [-1, 1]]), 1e-14)
    assert head.bias.tolist() == [-2.6628699183974487e-13, -2.66243857400993e-13]


@pytest.mark.parametrize("dtype", [*map(np.dtype, ("float64", "float32", "float16")), BFLOAT16], ids=str)
@pytest.mark.parametrize("bias", [BIAS, None], ids=["bias", "no bias"])
def test_save_and_pickle_preserve_head(tmp_path, dtype, bias):
    head = lossd.Linear(np.asfortranarray(WEIGHT.astype(dtype)), bias)
    head.save(tmp_path / "head")
    for copy in (lossd.Linear.load(tmp_path / "head"), pickle.loads(pickle.dumps(head))):
        assert (copy, copy.weight.dtype) == (head, dtype)
        np.testing.assert_array_equal(copy.weight.astype(np.float32), WEIGHT)
    assert [path.name for path in tmp_path.iterdir()] == ["head"]


def test_pytorch_reads_and_writes_the_same_file(tmp_path):
    torch, safetensors_torch = require_package("torch"), require_package("safetensors.torch")
    layer = torch.nn.Linear(3, 2)
    layer.load_state_dict(safetensors_torch.load_file(RELEASED_HEAD_PATH))
    safetensors_torch.save_file(layer.state_dict(), tmp_path / "layer")
    assert lossd.Linear.load(tmp_path / "layer") == lossd.Linear(layer.weight, layer.bias)
    assert lossd.Linear.load(tmp_path / "layer") == lossd.Linear(WEIGHT, BIAS)


def test_head_is_immutable():
    weight = WEIGHT.copy()
    head = lossd.Linear(weight)
    weight[0, 0] = 9
    assert head == lossd.Linear(WEIGHT)
    with pytest.raises(ValueError, match="read-only"):
        head.weight[0, 0] = 9
    with pytest.raises(AttributeError):
        head.weight = weight


def test_digest_covers_shape_dtype_and_bias():
    zeros = np.zeros((2, 3), np.float32)
    variants = [(zeros,), (zeros.T,), (zeros.astype(np.int32),), (zeros, zeros[:, 0]), (zeros + 1,)]
    assert len({lossd.Linear(*arrays).digest for arrays in variants}) == len(variants)


@pytest.mark.parametrize(
    "content",
    [b"", RELEASED_HEAD_PATH.read_bytes()[:-3], safetensors.numpy.save({"fc.weight": WEIGHT})],
    ids=len,
)
def test_load_error_names_invalid_file(tmp_path, content):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(lossd.InvalidInput, match="other is not a linear head"):
        lossd.Linear.load(tmp_path / "other")


def test_failed_save_names_path_and_removes_temporary_file(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(IsADirectoryError, match="directory"):
        lossd.Linear(WEIGHT).save(tmp_path / "directory")
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]


def test_names_are_saved_as_json_metadata_and_excluded_from_digest(tmp_path):
    head = lossd.Linear(WEIGHT, BIAS, ["cat", "été"], np.arange(3))
    head.save(tmp_path / "head")
    with safetensors.safe_open(tmp_path / "head", "numpy") as file:
        metadata = {key: json.loads(text) for key, text in file.metadata().items()}
    assert metadata == {"classes": ["cat", "été"], "features": ["0", "1", "2"]}
    head.class_names.clear()
    for copy in (head, lossd.Linear.load(tmp_path / "head"), pickle.loads(pickle.dumps(head))):
        assert (copy.class_names, copy.feature_names) == (["cat", "été"], ["0", "1", "2"])
        assert copy.digest == lossd.Linear(WEIGHT, BIAS).digest


@pytest.mark.parametrize(
    ("text", "expected"), [('["a", "b"]', ["a", "b"]), ('["a"]', ["a"]), ("2", None), ("a, b", None)]
)
def test_load_then_save_preserves_names(tmp_path, text, expected):
    path = tmp_path / "head"
    safetensors.numpy.save_file({"weight": WEIGHT}, path, {"classes": text})
    lossd.Linear.load(path).save(path)
    head = lossd.Linear.load(path)
    assert (head.class_names, head.feature_names) == (expected, None)


@pytest.mark.parametrize("argument", ["class_names", "feature_names"])
@pytest.mark.parametrize("names", [["a"], list("abcd"), "ab", 2, {"a", "b"}])
def test_invalid_names_are_rejected(argument, names):
    with pytest.raises(lossd.InvalidInput) as error:
        lossd.Linear(WEIGHT, **{argument: names})
    assert error.value.argument == argument


def test_save_preserves_file_mode(tmp_path):
    (tmp_path / "head").touch(0o600)
    lossd.Linear(WEIGHT).save(tmp_path / "head")
    assert (tmp_path / "head").stat().st_mode & 0o777 == 0o600


def test_head_with_one_row_may_name_both_classes():
    assert lossd.Linear([[1.0]], class_names=["cat", "dog"]).class_names == ["cat", "dog"]
