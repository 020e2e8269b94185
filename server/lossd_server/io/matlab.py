"""Reads `.mat` files. Each array has the shape that MATLAB's `size` returns."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from lossd import InvalidInput
from lossd_server.io.array_spec import ArraySpec

HDF5_VERSION = 2
DTYPES = {"double": "float64", "single": "float32", "logical": "bool"}
DTYPES |= {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}


def read_mat(spec: ArraySpec) -> np.ndarray:
    """Reads a variable, or a struct field such as `images.labels`."""
    with spec.wrap_errors("read the file as MATLAB v7 or v7.3"), spec.path.open("rb") as file:
        version, _ = scipy.io.matlab.matfile_version(file)
    return _read_hdf5(spec) if version == HDF5_VERSION else _read_v5(spec)


def _build_type_error(spec: ArraySpec, matlab_class: str) -> InvalidInput:
    return spec.build_error(
        f"got a MATLAB {matlab_class} array, expected real numbers or logicals. "
        "grp2idx converts class names to indices"
    )


def _read_v5(spec: ArraySpec) -> np.ndarray:
    def load_arrays(variable: str | None, *, mat_dtype: bool = True) -> dict[str, Any]:
        # MATLAB stores integral doubles as small integers; mat_dtype restores their class.
        loaded = scipy.io.loadmat(spec.path, mat_dtype=mat_dtype, variable_names=variable and [variable])
        return dict(
            leaf for name in loaded if name[:2] != "__" for leaf in _flatten_struct(name, loaded[name])
        )

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        arrays = load_arrays(spec.name and spec.name.partition(".")[0]) or load_arrays(None)
        name = spec.resolve_name(arrays)
        # mat_dtype discards imaginary parts, and its warning does not name the field.
        has_complex_field = any(
            warning.category is np.exceptions.ComplexWarning for warning in caught_warnings
        )
        if has_complex_field and np.iscomplexobj(load_arrays(name.partition(".")[0], mat_dtype=False)[name]):
            raise _build_type_error(spec, "complex")
    value = arrays[name]
    if scipy.sparse.issparse(value):  # mat_dtype leaves a sparse logical as bytes.
        is_logical = value.dtype == np.uint8 and value.data.max(initial=0) <= 1
        return value.toarray().astype(bool if is_logical else value.dtype, copy=False)
    value = np.asarray(value)
    if value.dtype.kind not in "fiub":
        class_by_kind = {"U": "char", "O": "cell", "c": "complex"}
        raise _build_type_error(spec, class_by_kind.get(value.dtype.kind, "struct or object"))
    return value


def _flatten_struct(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is np.ndarray and value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _flatten_struct(f"{name}.{field}", value[field].item())
    else:
        yield name, value


def _read_hdf5(spec: ArraySpec) -> np.ndarray:
    try:
        import h5py
    except ModuleNotFoundError as error:
        raise spec.build_error(
            "a MATLAB v7.3 file requires h5py, which is not installed (it has no build for Python 3.15). "
            "Run pip install h5py on Python 3.14, or save the file in MATLAB with save -v7"
        ) from error
    with h5py.File(spec.path, "r") as file:
        nodes = dict(_flatten_group("", file))
        node = nodes[spec.resolve_name(nodes)]
        matlab_class = _get_matlab_class(node)
        if matlab_class not in DTYPES:
            raise _build_type_error(spec, matlab_class)
        if node.attrs.get("MATLAB_empty"):  # The dataset of an empty array stores its shape.
            return np.zeros(node[()].tolist(), DTYPES[matlab_class])
        # HDF5 is row-major, so MATLAB stores the axes reversed.
        value = _read_sparse(node) if "MATLAB_sparse" in node.attrs else node[()].T
    if value.dtype.names:
        raise _build_type_error(spec, "complex")
    return value.astype(DTYPES[matlab_class], copy=False)


def _get_matlab_class(node: Any) -> str:
    return np.asarray(node.attrs.get("MATLAB_class", "classless")).astype(str).item()


def _flatten_group(prefix: str, group: Any) -> Iterator[tuple[str, Any]]:
    for name, node in group.items():
        if isinstance(node, Mapping) and _get_matlab_class(node) == "struct":
            yield from _flatten_group(f"{prefix}{name}.", node)
        elif not name.startswith("#"):
            yield prefix + name, node


def _read_sparse(group: Any) -> np.ndarray:
    column_offsets = group["jc"][()]
    shape = (int(group.attrs["MATLAB_sparse"]), len(column_offsets) - 1)
    if "data" not in group:
        return np.zeros(shape)
    matrix = scipy.sparse.csc_array((group["data"][()], group["ir"][()], column_offsets), shape)
    matrix.check_format()
    return matrix.toarray()
