"""Arguments in GPU memory, and the interface through which lossd uses the library that made them."""

import logging
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from lossd._utils.arrays import as_array

type Shape = tuple[int, ...]

logger = logging.getLogger("lossd")

disabled_path_notes: list[str] = []
"""Why this process copies some GPU arrays through the host. `info()` reports them."""


@dataclass(slots=True)
class DeviceArray:
    """An argument in the memory of a CUDA device."""

    library: "ArrayLibrary"
    value: Any
    """The library's own array."""
    dtype: np.dtype
    shape: Shape
    device_index: int
    stream: int | None
    """The handle of the stream on which the caller orders its work, or None if the library hides it."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class ArrayLibrary(ABC):
    """Adapts one library's arrays. A library whose results are written to given buffers creates none."""

    shares_allocator = False
    """Whether a call's workspace comes from `allocate_bytes`, so that it competes with no other cache."""

    @abstractmethod
    def wrap_array(self, value: Any) -> DeviceArray | None:
        """None unless `value` is strided, of a known dtype and on one CUDA device."""

    @abstractmethod
    def make_dense(self, value: Any) -> tuple[Any, Shape]:
        """`value` without gaps, copied only if it has any, and its axes from slowest to fastest."""

    @abstractmethod
    def get_address(self, value: Any) -> int:
        """The address of the first element. Without a stream, this waits until `value` is computed."""

    def to_dlpack(self, value: Any) -> Any:
        """A DLPack producer, which orders its consumer's stream, or a capsule if the stream is known."""
        return value

    def to_host(self, name: str, array: DeviceArray) -> np.ndarray:
        return as_array(name, array.value)

    def capture_stream(self, device_index: int) -> AbstractContextManager[Any]:
        """A context that makes this thread's current stream current on another thread."""
        return nullcontext()

    def canonicalize_dtype(self, value: Any) -> Any:
        """`value` in the dtype that `from_host` would give it."""
        return value

    def from_host(self, array: np.ndarray, template: Any) -> Any:
        """`array` in this library, on the device of `template`."""
        raise NotImplementedError

    def from_dlpack(self, array: Any) -> Any:
        """A CuPy array in this library, without a copy."""
        raise NotImplementedError

    def copy_array(self, value: Any) -> Any:
        """A copy that later changes of `value` do not affect."""
        raise NotImplementedError

    def create_empty(self, shape: Shape, dtype: np.dtype, axis_order: Shape, template: Any) -> Any:
        """A dense uninitialised array on the device of `template`."""
        raise NotImplementedError

    def allocate_bytes(self, size: int, device_index: int) -> Any:
        raise NotImplementedError

    def view_bytes(self, buffer: Any, offset: int, dtype: np.dtype, shape: Shape, strides: Shape) -> Any:
        """An array on memory from `allocate_bytes`. `offset` and `strides` are in bytes."""
        raise NotImplementedError


def copy_to_host(name: str, array: DeviceArray | np.ndarray) -> np.ndarray:
    """The argument `name` as a NumPy array."""
    return array.library.to_host(name, array) if isinstance(array, DeviceArray) else array


def report_disabled_path(name: str, error: Exception) -> None:
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    logger.warning("%s is disabled, so they are copied through the host: %s", name, cause)
    disabled_path_notes.append(f"{name} is disabled, so they are copied through the host: {cause:.300}")
