"""Reads and writes a linear head in a `.safetensors`, `.npz` or `.mat` file."""

import numpy as np
from safetensors import safe_open

from lossd import InvalidInput, Linear
from lossd_server.io.array_spec import ArraySpec, MissingArrayError
from lossd_server.io.reader import read_array
from lossd_server.io.writer import MULTI_ARRAY_SUFFIXES, OutputFile


def write_head(output: OutputFile, head: Linear) -> None:
    """Only a `.safetensors` file stores the names."""
    if output.spec.suffix == ".safetensors":
        with output.spec.wrap_errors("write the file"):
            head.save(output.temporary_path)
    else:
        output.write({"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias}))


def read_head(spec: ArraySpec) -> Linear:
    """Reads `weight` and an optional `bias`. `FILE:fc` selects `fc.weight` and `fc.bias` of a checkpoint."""
    if spec.suffix not in MULTI_ARRAY_SUFFIXES:
        raise spec.build_error(f"unsupported format for a head. Allowed: {', '.join(MULTI_ARRAY_SUFFIXES)}")
    weight = _read_parameter(spec, "weight")
    if _is_linear_file(spec):
        return Linear.load(spec.path)
    try:
        bias = _read_parameter(spec, "bias").ravel()
    except MissingArrayError:
        bias = None
    try:
        return Linear(weight, bias)
    except InvalidInput as error:
        raise spec.build_error(str(error)) from error


def _read_parameter(spec: ArraySpec, name: str) -> np.ndarray:
    return read_array(ArraySpec(spec.path, f"{spec.name}.{name}" if spec.name else name))


def _is_linear_file(spec: ArraySpec) -> bool:
    """Whether the file has the layout of `Linear.save`, and so may store class and feature names."""
    if spec.suffix != ".safetensors":
        return False
    with safe_open(spec.path, framework="numpy") as file:
        ranks = {key: len(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return ranks in ({"weight": 2}, {"weight": 2, "bias": 1})
