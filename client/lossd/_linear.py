"""`Linear`: the immutable weights of a linear classifier, with their digest and file format."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np

from lossd._errors import InvalidInput
from lossd._protocol.validation import check_head_shapes
from lossd._utils.arrays import as_array
from lossd._utils.atomic_write import write_atomically


class Linear:
    """An immutable copy of a linear head: scores = features · weightᵀ + bias.

    It is sent to each server once; later calls send only its digest. The names are not part of the
    digest, and do not affect equality.

    Args:
        weight: An array of shape (D, F), as in `torch.nn.Linear`.
        bias: An array of shape (D,), or None.
        class_names: D names, or None. They are converted to strings. A head with one row may have two: those
            of the negative and the positive class.
        feature_names: F names, or None. They select the columns of a pandas frame of features.

    Raises:
        InvalidInput: An array has an invalid shape or dtype, or the number of names does not match it.

    Example:
        >>> head = lossd.Linear([[1.0, 0.0], [0.0, 1.0]], class_names=["cat", "dog"])
        >>> result = client.evaluate([[0.0, 2.0]], [1], head=head, predictions=True)
        >>> head.class_names[result.predictions[0]]
        'dog'
    """

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        class_names: Iterable[Any] | None = None,
        feature_names: Iterable[Any] | None = None,
    ) -> None:
        self._weight = _copy_read_only(as_array("weight", weight))
        self._bias = None if bias is None else _copy_read_only(as_array("bias", bias))
        check_head_shapes("the head", self._weight.shape, None if self._bias is None else self._bias.shape)
        class_count, feature_count = self._weight.shape
        # The keys are those of the safetensors metadata.
        self._names = {
            "classes": _validate_names("class_names", class_names, {class_count, max(class_count, 2)}),
            "features": _validate_names("feature_names", feature_names, {feature_count}),
        }

    @property
    def weight(self) -> np.ndarray:
        """A read-only array of shape (D, F)."""
        return self._weight.view()

    @property
    def bias(self) -> np.ndarray | None:
        """A read-only array of shape (D,), or None."""
        return None if self._bias is None else self._bias.view()

    @property
    def class_names(self) -> list[str] | None:
        """The name of each row of `weight`, or None."""
        return list(self._names["classes"]) or None

    @property
    def feature_names(self) -> list[str] | None:
        """The name of each column of `weight`, or None."""
        return list(self._names["features"]) or None

    @cached_property
    def digest(self) -> bytes:
        """The SHA-256 of the dtypes, shapes and values: the head's key in every server's cache."""
        digest = hashlib.sha256()
        for array in self._get_tensors().values():
            digest.update(f"{array.dtype.name} {' '.join(map(str, array.shape))}\n".encode())
            digest.update(array.view(np.uint8).data)
        return digest.digest()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the head and its names to a safetensors file that `torch.nn.Linear` can load.

        Args:
            path: The file to write. An existing file is replaced atomically and keeps its permissions.

        Raises:
            OSError: The file cannot be written.
            ModuleNotFoundError: safetensors is not installed.

        Example:
            >>> lossd.Linear([[1.0], [2.0]], class_names=["cat", "dog"]).save("head.safetensors")
            >>> lossd.Linear.load("head.safetensors").class_names
            ['cat', 'dog']
        """
        metadata = {key: json.dumps(names) for key, names in self._names.items() if names}
        content = _import_safetensors().numpy.save(self._get_tensors(), metadata or None)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a head from a safetensors file. `save` has an example.

        Args:
            path: A file with the tensor `weight` and, optionally, `bias`.

        Returns:
            The head, with the class and feature names that the file holds.

        Raises:
            InvalidInput: The file is not in that format.
            OSError: The file cannot be read.
            ModuleNotFoundError: safetensors is not installed.
        """
        safetensors = _import_safetensors()
        try:
            with safetensors.safe_open(path, "numpy") as file:
                keys = sorted(file.keys())
                if keys not in (["weight"], ["bias", "weight"]):
                    raise ValueError(f"it has the tensors {keys!s:.200}, expected weight and optionally bias")
                head = cls(**{key: file.get_tensor(key) for key in keys})
                metadata = file.metadata() or {}
        except (safetensors.SafetensorError, TypeError, ValueError) as error:
            raise InvalidInput(f"{path} is not a linear head in safetensors: {error}", "path") from error
        # The counts are not checked: `lossd fit --classes` can write fewer names than rows.
        head._names = {key: _parse_names(metadata.get(key, "[]")) for key in head._names}
        return head

    def _get_tensors(self) -> dict[str, np.ndarray]:
        if self._bias is None:
            return {"weight": self._weight}
        return {"weight": self._weight, "bias": self._bias}

    def __eq__(self, other: object) -> bool:
        return self.digest == other.digest if isinstance(other, Linear) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled arrays are writable, so they go through the constructor.
        return type(self), (self._weight, self._bias), {"_names": self._names}

    def __repr__(self) -> str:
        class_count, feature_count = self._weight.shape
        return (
            f"Linear(classes={class_count}, features={feature_count}, "
            f"bias={self._bias is not None}, dtype={self._weight.dtype})"
        )


type HeadLike = Linear | tuple[Any, Any]
"""A `Linear`, which servers cache, or a tuple `(weight, bias)`, which is sent with each call."""


def get_head_arrays(
    argument: str, head: HeadLike, convert_array: Callable[[str, Any], Any] = as_array
) -> dict[str, Any]:
    """Returns the arrays of `head`, without copying, as `{argument}_weight` and `{argument}_bias`."""
    if isinstance(head, Linear):
        head = head.weight, head.bias
    if not (isinstance(head, tuple) and len(head) == 2 and head[0] is not None):
        raise InvalidInput(
            f"{argument} is of type {type(head).__name__}, from {type(head).__module__}. "
            "Allowed: a lossd.Linear, or a tuple (weight, bias)",
            argument,
        )
    fields = {f"{argument}_weight": head[0], f"{argument}_bias": head[1]}
    return {name: convert_array(name, array) for name, array in fields.items() if array is not None}


def select_feature_columns(argument: str, features: Any, head: HeadLike) -> Any:
    """The columns that `head` names, in its order, of a pandas frame or row, or an Arrow or Polars table."""
    is_pandas, is_table = (
        hasattr(features, "iloc"),
        hasattr(features, "select") and hasattr(features, "columns"),
    )
    if not ((is_pandas or is_table) and isinstance(head, Linear) and (names := head.feature_names)):
        return features
    axis = features.axes[-1] if is_pandas else getattr(features, "column_names", features.columns)
    if (columns := list(map(str, axis))) == names:
        return features
    counts, head_counts = Counter(columns), Counter(names)
    if list(axis) == list(range(len(columns))) and not counts.keys() >= head_counts.keys():
        return features  # Its columns have no names.
    for name in names:
        if counts[name] != 1 or head_counts[name] != 1:
            raise InvalidInput(
                f"{argument} has {counts[name]} columns named {name!r:.80}, and the head has "
                f"{head_counts[name]}. Allowed: one each. Pass an array to match the columns by position",
                argument,
            )
    if not is_pandas:
        return features.select(names)
    index_by_name = {name: index for index, name in enumerate(columns)}
    return features.take([index_by_name[name] for name in names], axis=features.ndim - 1)


def _copy_read_only(array: np.ndarray) -> np.ndarray:
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return copy


def _validate_names(argument: str, names: Iterable[Any] | None, allowed_counts: set[int]) -> tuple[str, ...]:
    if names is None:
        return ()
    # A set has no order to match the weight's.
    if isinstance(names, str | bytes | set | frozenset) or not np.iterable(names):
        raise InvalidInput(f"{argument} is {names!r:.80}. Allowed: a sequence of names, or None", argument)
    strings = tuple(map(str, names))
    if len(strings) not in allowed_counts:
        raise InvalidInput(f"{argument} has {len(strings)} names, expected {min(allowed_counts)}", argument)
    return strings


def _parse_names(text: str) -> tuple[str, ...]:
    """Parses a JSON list. Any other value is another program's metadata under the same key."""
    try:
        names = json.loads(text)
    except ValueError:
        return ()
    return tuple(map(str, names)) if isinstance(names, list) else ()


def _import_safetensors() -> ModuleType:
    try:
        import safetensors.numpy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Linear.save and Linear.load require safetensors: pip install safetensors", name="safetensors"
        ) from error
    return safetensors
