"""Converts the arrays of other libraries to NumPy, and inspects their memory layout."""

import sys
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from lossd._errors import InvalidInput

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = (
    *map(np.dtype, ("float64", "float32", "float16")),
    BFLOAT16,
    *(np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (64, 32, 16, 8)),
    np.dtype("bool"),
)
_SUPPORTED_DTYPES = frozenset(DTYPES)


def as_array(name: str, value: Any) -> np.ndarray:
    """Converts the argument `name` to a host array with one of `DTYPES`, copying only if necessary."""
    try:
        array = value if type(value) is np.ndarray else _to_numpy(name, value)
    except InvalidInput:
        raise
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidInput(f"{name} cannot be read as an array of numbers: {error}", name) from error
    if array.dtype in _SUPPORTED_DTYPES:
        return array
    if array.dtype.kind in "fiu" and array.dtype.newbyteorder("=") in _SUPPORTED_DTYPES:
        return array.astype(array.dtype.newbyteorder("="))
    raise InvalidInput(
        f"{name} has dtype {array.dtype} (it is of type {type(value).__name__}). "
        f"Allowed: a dense array of {', '.join(map(str, DTYPES))}",
        name,
    )


def _to_numpy(name: str, value: Any) -> np.ndarray:
    # A library that has not been imported cannot have created `value`.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return value.get(order="A")
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        return _convert_pandas(name, value)
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ValueError(
            "its mask would be lost. Call .filled() with −inf for scores, or with ignore_index for labels"
        )
    return np.asarray(value)


def _convert_pandas(name: str, value: Any) -> np.ndarray:
    """Converts a DataFrame or a Series to the common dtype of its columns."""
    frame = value.to_frame(name if value.name is None else value.name) if value.ndim == 1 else value
    is_missing = frame.isna().to_numpy(bool)
    if is_missing.any():
        row, column = np.argwhere(is_missing)[0].tolist()
        raise InvalidInput(
            f"{name} has a missing value in column {frame.columns.tolist()[column]!r}, row {row}",
            name,
            (row, column)[: value.ndim],
        )
    dtypes = set()
    for column, (column_name, dtype) in enumerate(frame.dtypes.items()):
        if not isinstance(dtype, np.dtype) or dtype.kind == "O":
            # The values of a nullable, sparse, categorical or object column determine its NumPy dtype.
            dtype = np.asarray(frame.iloc[:, column].infer_objects()).dtype
        if dtype.kind not in "biuf" and dtype != BFLOAT16:
            raise InvalidInput(
                f"{name} has the column {column_name!r} of dtype {frame.dtypes.iloc[column]}. "
                "Allowed: numeric and boolean columns",
                name,
            )
        dtypes.add(dtype)
    return value.to_numpy(np.result_type(*dtypes) if dtypes else np.float64)


def get_axis_order(array: np.ndarray) -> tuple[int, ...]:
    """Returns the axes by decreasing stride. Transposing a dense array by them makes it C-contiguous."""
    return _sort_axes_by_stride(array.shape, array.strides, array.flags.c_contiguous)


@lru_cache(maxsize=256)
def _sort_axes_by_stride(
    shape: tuple[int, ...], strides: tuple[int, ...], is_c_contiguous: bool
) -> tuple[int, ...]:
    axes = range(len(shape))
    # An axis of length 1 can have a stride of 0 without being broadcast.
    is_broadcast = any(shape[axis] > 1 and strides[axis] == 0 for axis in axes)
    if is_c_contiguous or is_broadcast:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))


def view_with_axis_order(flat: np.ndarray, shape: tuple[int, ...], order: tuple[int, ...]) -> np.ndarray:
    """Returns a view of `flat` that has `shape`, and whose axes are stored in `order`."""
    memory_shape, inverse_order = _compute_transposition(shape, order)
    return flat.reshape(memory_shape).transpose(inverse_order)


@lru_cache(maxsize=256)
def _compute_transposition(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Returns `shape` permuted by `order`, and the inverse permutation."""
    return [shape[axis] for axis in order], [order.index(axis) for axis in range(len(order))]
