"""Reads `.npy`, `.npz` and `.safetensors` files. Pickles are never loaded."""

import numpy as np
from safetensors import safe_open

from lossd_server.io.array_spec import ArraySpec


def read_npy(spec: ArraySpec) -> np.ndarray:
    """Memory-maps the array, because it may be larger than memory."""
    if spec.name is not None:
        raise spec.build_error("a .npy file contains one unnamed array. Remove the :name selector")
    return np.lib.format.open_memmap(spec.path, mode="r")


def read_npz(spec: ArraySpec) -> np.ndarray:
    with spec.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return np.asarray(archive[spec.resolve_name(archive.files)])


def read_safetensors(spec: ArraySpec) -> np.ndarray:
    with safe_open(spec.path, framework="numpy") as file:
        return file.get_tensor(spec.resolve_name(file.keys()))
