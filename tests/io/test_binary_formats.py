"""Reading and writing NumPy, MATLAB and safetensors files."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse

from lossd import InvalidInput
from lossd._utils.arrays import BFLOAT16
from lossd_server.io.array_spec import ArraySpec
from lossd_server.io.loaded_array import ArrayRole, TableOptions
from lossd_server.io.reader import read_sample_arrays
from lossd_server.io.writer import SINGLE_ARRAY_SUFFIXES, open_outputs
from tests.io.matlab_files import save_mat_v73
from tests.optional import require_package

ARRAY = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
SAVERS = {
    "a.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
    "v7.mat": lambda path, arrays: scipy.io.savemat(path, arrays, do_compression=True),
    "v73.mat": save_mat_v73,
}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_array(text):
    return read_sample_arrays({"scores": ArraySpec.parse(text)}, TableOptions(), ArrayRole())["scores"].array


@pytest.mark.parametrize("path", SAVERS)
def test_selector_is_required_only_for_multiple_arrays(path):
    SAVERS[path](path, {"x": ARRAY})
    np.testing.assert_array_equal(read_array(path), ARRAY, strict=True)
    SAVERS[path](path, {"x": ARRAY, "c": np.array([[1.0, 2.0]])})
    np.testing.assert_array_equal(read_array(f"{path}:c"), np.array([[1.0, 2.0]]), strict=True)
    with pytest.raises(InvalidInput, match=f"Select one, as in {path}:"):
        read_array(path)
    with pytest.raises(InvalidInput, match=f"{path}:y: array not found"):
        read_array(f"{path}:y")


@pytest.mark.parametrize("path", ["v7.mat", "v73.mat"])
def test_matlab_structs_logicals_and_unsupported_classes(path):
    booleans = np.array([[True, False]])
    SAVERS[path](path, {"images": {"labels": booleans}, "z": np.array([[1j]]), "name": "cat"})
    np.testing.assert_array_equal(read_array(f"{path}:images.labels"), booleans, strict=True)
    for name, matlab_class in (("z", "complex"), ("name", "char")):
        with pytest.raises(InvalidInput, match=f"MATLAB {matlab_class} array"):
            read_array(f"{path}:{name}")


def test_sparse_matrix_is_densified():
    scipy.io.savemat("a.mat", {"x": scipy.sparse.csc_array(ARRAY[0, 0].astype(float))})
    np.testing.assert_array_equal(read_array("a.mat"), ARRAY[0, 0])


def test_hdf5_file_saved_by_matlab():
    require_package("h5py")
    path = Path(scipy.io.matlab.__file__).parent / "tests/data/testhdf5_7.4_GLNX86.mat"
    assert read_array(str(path)).shape == (1, 9)
    np.testing.assert_allclose(read_array(str(path))[0], np.linspace(0, 2 * np.pi, 9))


@pytest.mark.parametrize("array", [ARRAY, np.asfortranarray(ARRAY), ARRAY.astype(">f8"), ARRAY[:0]])
def test_npy_layouts(array):
    with Path("with: colon.NPY").open("wb") as file:
        np.save(file, array)
    np.testing.assert_array_equal(read_array("with: colon.NPY"), array)


def test_safetensors_bfloat16():
    safetensors.numpy.save_file({"x": ARRAY.astype(BFLOAT16)}, "a.safetensors")
    np.testing.assert_array_equal(read_array("a.safetensors"), ARRAY.astype(BFLOAT16), strict=True)


class UnpickleDetector:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_pickles_are_not_loaded():
    objects = np.array([UnpickleDetector()])
    np.save("a.npy", objects)
    np.savez("a.npz", x=objects)
    for path in ("b.npy", "b.npz", "b.pt"):
        Path(path).write_bytes(pickle.dumps(objects))
    for path in ("a.npy", "a.npz", "b.npy", "b.npz", "b.pt"):
        with pytest.raises(InvalidInput, match=path):
            read_array(path)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("path", [*SAVERS, "a.npy"])
@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.9])
def test_truncated_file_is_rejected(path, kept_fraction):
    SAVERS.get(path, lambda path, arrays: np.save(path, arrays["x"]))(path, {"x": ARRAY})
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(InvalidInput, match=f"{path}: "):
        read_array(path)


def write_array(path, array, inputs=()):
    with open_outputs({"out": Path(path)}, {"out": SINGLE_ARRAY_SUFFIXES}, inputs) as outputs:
        outputs["out"].write({"dzdx": array})


@pytest.mark.parametrize("suffix", SINGLE_ARRAY_SUFFIXES)
def test_written_array_round_trips(suffix):
    array = np.asfortranarray(np.random.default_rng(0).normal(size=(4, 3)))
    write_array(f"out{suffix}", array)
    np.testing.assert_allclose(read_array(f"out{suffix}"), array, rtol=1e-11)
    assert [path.name for path in Path().iterdir()] == [f"out{suffix}"]


def test_failed_write_preserves_existing_file():
    Path("out.csv").write_text("old")
    with pytest.raises(InvalidInput, match="CSV cannot store"):
        write_array("out.csv", ARRAY)
    with pytest.raises(InvalidInput, match="cannot overwrite an input"):
        write_array("out.csv", ARRAY[0, 0], [ArraySpec(Path("out.csv").resolve())])
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out.csv", "old")]


@pytest.mark.parametrize("path", ["v7.mat", "v73.mat"])
def test_struct_field_is_read_beside_unsupported_fields(path):
    cell = np.array([np.array([[1j]]), "cat"], dtype=object)
    fields = {"x": ARRAY, "z": np.array([[1 + 2j]]), "text": "cat", "cell": cell, "inner": {"z": 1j}}
    SAVERS[path](path, {"data": fields})
    np.testing.assert_array_equal(read_array(f"{path}:data.x"), ARRAY, strict=True)
    for name in ("z", "inner.z"):
        with pytest.raises(InvalidInput, match="MATLAB complex array"):
            read_array(f"{path}:data.{name}")


def test_only_matlab_v73_requires_h5py():
    for path in ("v7.mat", "v73.mat"):
        SAVERS[path](path, {"x": np.zeros((3, 2)), "c": np.ones(3)})
    program = "import sys; sys.modules['h5py'] = None; from lossd_server.cli import main; main()"

    def run_eval(path):
        arguments = ["eval", f"{path}:x", f"{path}:c", "--convention", "python", "--loss", "svm"]
        return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)

    assert run_eval("v7.mat").stdout.startswith("svm (mean)  1\n")
    (message,) = run_eval("v73.mat").stderr.splitlines()
    assert all(part in message for part in ("v73.mat:x", "requires h5py", "Python 3.14", "save -v7"))
