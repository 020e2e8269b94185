"""Interprets shapes and labels in Python's or MATLAB's convention. No other module knows the difference."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, lru_cache
from math import prod

import numpy as np

from lossd import InvalidInput
from lossd.v1.evaluate_pb2 import CONVENTION_MATLAB
from lossd_server.backends.base import FLOATS, INT8, INT32, Array, LabelEncoding
from lossd_server.engine.batch.options import (
    DEFAULT_IGNORE_INDEX,
    MAX_CLASSES,
    LossOptions,
    build_inapplicable_error,
    format_loss_names,
)
from lossd_server.losses.weighting import encode_class_label, encode_soft_label

type Shape = tuple[int, ...]


def can_broadcast(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` at equal rank."""
    return len(shape) == len(target) and all(
        size in (1, full) for size, full in zip(shape, target, strict=True)
    )


def remove_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def collapse_axis(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _resolve_class_axis(shape: Shape, options: LossOptions) -> int:
    rank = len(shape)
    axis = min(1, rank - 1) if options.class_axis is None else options.class_axis
    if not -rank <= axis < rank:
        raise InvalidInput(
            f"class_axis is {axis}. Allowed for scores of shape {shape}: {-rank} to {rank - 1}", "class_axis"
        )
    return axis % rank


class Convention(ABC):
    """The positions of scores of one shape, and the rules for their labels and weights.

    An array is *aligned* if it has the rank of `position_shape`, with length 1 on each axis that it shares.

    Attributes:
        shape: The scores' shape at full rank.
        class_axis: None for an attribute loss, in which every score is a position.
        position_shape: `shape` with length 1 on the class axis.
        encoding: The encoding of hard labels.
    """

    first_class: int
    absent_label: float
    scores_name: str
    labels_name: str
    dzdy_implies_gradient: bool

    def __init__(self, shape: Shape, class_axis: int | None, options: LossOptions) -> None:
        self.shape, self.class_axis, self.options = shape, class_axis, options
        self.class_count = 1 if class_axis is None else shape[class_axis]
        self.position_shape = shape if class_axis is None else collapse_axis(shape, class_axis)
        ignore = float(options.ignore_index)
        if class_axis is None:
            constants = self.absent_label, 1.0, 1 - self.absent_label, ignore
            self.encoding = LabelEncoding(encode_class_label, constants, INT8)
        else:
            self._check_class_count()
            first = float(self.first_class)
            constants = first, first + self.class_count - 1, 1.0, ignore
            self.encoding = LabelEncoding(encode_class_label, constants, INT32)

    @property
    @abstractmethod
    def result_shape(self) -> Shape:
        """The shape in which the caller gets one value for each position."""

    @abstractmethod
    def align_labels(self, labels: Array) -> Array:
        """Aligned labels, or soft labels of the scores' shape."""

    @abstractmethod
    def align_values(self, name: str, values: Array) -> Array:
        """The argument `name`, which holds weights or upstream gradients, aligned."""

    @abstractmethod
    def describe_labels(self, encoding: LabelEncoding) -> str:
        """The labels that `encoding` accepts, for an error message."""

    @abstractmethod
    def check_soft_label_options(self, labels_kind: str) -> None:
        """Raises unless the losses and options accept class probabilities, given as `labels_kind`."""

    @abstractmethod
    def find_attribute_axis(self) -> int | None:
        """The axis whose attributes are the classes of a metric, or None if there is one attribute."""

    @abstractmethod
    def _get_attribute_axes(self) -> set[int]:
        """The axes on which a vector with one value for each attribute may lie."""

    def align_pos_weight_shape(self, actual: Shape) -> Shape:
        """`pos_weight` broadcasts as in NumPy, except that a vector lies on the attribute axis."""
        rank = len(self.shape)
        candidates = [(1,) * (rank - len(actual)) + actual]
        if prod(actual) == 1:
            candidates = [(1,) * rank]
        elif len(actual) == 1 and rank:
            candidates = [
                (1,) * axis + actual + (1,) * (rank - axis - 1) for axis in self._get_attribute_axes()
            ]
        shapes = sorted(shape for shape in candidates if can_broadcast(shape, self.shape))
        if len(shapes) == 1:
            return shapes[0]
        allowed = "a scalar, one weight for each attribute, or a shape that broadcasts to it"
        if shapes:
            allowed = f"{shapes[0]} or {shapes[1]}, since a vector fits two axes"
        raise InvalidInput(
            f"pos_weight has shape {actual}. Allowed for scores of shape {self.shape}: {allowed}",
            "pos_weight",
        )

    def select_arguments(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        """The arrays that count as passed."""
        return arrays

    def accepts_soft_attributes(self, labels_dtype: np.dtype) -> bool:
        """Whether an attribute label of this dtype may be a fraction."""
        return False

    def check_ignored_labels(self, labels_dtype: np.dtype) -> None:
        """Called if any label is ignored. Raises if the caller cannot have meant that."""
        return

    def _describe_class_labels(self, ignored: str) -> str:
        last_class = self.first_class + self.class_count - 1
        return f"whole numbers from {self.first_class} to {last_class}, or {ignored}"

    def _check_class_count(self) -> None:
        actual = (
            f"scores of shape {self.shape} have {self.class_count} on axis {self.class_axis}, the class axis"
        )
        if not 1 <= self.class_count <= MAX_CLASSES:
            raise InvalidInput(f"{actual}. Allowed: 1 to {MAX_CLASSES} classes", self.scores_name)
        for loss in self.options.losses:
            if self.class_count == 1 and loss.compares_classes:
                raise InvalidInput(
                    f"{loss.name} compares 2 classes or more, but {actual}. For one score a position, use an "
                    f"attribute loss: {format_loss_names(lambda loss: not loss.categorical)}",
                    self.scores_name,
                )


class PythonConvention(Convention):
    first_class = 0
    absent_label = 0.0
    scores_name = "scores"
    labels_name = "labels"
    dzdy_implies_gradient = False

    def __init__(self, shape: Shape, options: LossOptions) -> None:
        axis, rank = None, len(shape)
        if options.loss.categorical:
            if rank == 0:
                raise InvalidInput(
                    f"scores is a scalar, but {options.loss.name} needs a shape such as (N, D)", "scores"
                )
            axis = _resolve_class_axis(shape, options)
        super().__init__(shape, axis, options)

    @cached_property
    def result_shape(self) -> Shape:
        return self.shape if self.class_axis is None else remove_axis(self.shape, self.class_axis)

    def align_labels(self, labels: Array) -> Array:
        actual, expected = labels.shape, self.result_shape
        if actual == expected or actual == self.position_shape:
            return labels.reshape(self.position_shape)
        if self.class_axis is None:
            raise InvalidInput(
                f"labels has shape {actual}. Allowed for {self.options.loss.name}, which takes one label for "
                f"each score: {self.shape}",
                "labels",
            )
        if actual == self.shape:
            self._check_soft_labels(labels)
            return labels
        if actual == expected[:1]:
            return self._align_per_item(labels)
        message = f"labels has shape {actual}. Allowed for scores of shape {self.shape} with classes on axis "
        message += f"{self.class_axis}: {expected}" + (f" or {expected[:1]}" if len(expected) > 1 else "")
        for axis in reversed(range(len(self.shape))):
            if actual in (remove_axis(self.shape, axis), collapse_axis(self.shape, axis)):
                raise InvalidInput(f"{message}. These labels fit class_axis={axis}", "labels")
        raise InvalidInput(message, "labels")

    def align_values(self, name: str, values: Array) -> Array:
        actual, expected = values.shape, self.result_shape
        if actual == () or can_broadcast(actual, self.position_shape):
            return values.reshape(actual or (1,) * len(self.position_shape))
        if can_broadcast(actual, expected):
            return self._insert_class_axis(values, actual)
        if actual == expected[:1]:
            return self._align_per_item(values)
        raise InvalidInput(
            f"{name} has shape {actual}. Allowed: a scalar, {expected[:1]} for each item, or {expected} "
            "for each position, with 1 on any axis that shares a value",
            name,
        )

    def describe_labels(self, encoding: LabelEncoding) -> str:
        ignored = f"ignore_index ({self.options.ignore_index})"
        if self.class_axis is not None:
            return self._describe_class_labels(ignored)
        advice = "Write absent as 0; if -1 marks a missing label, pass ignore_index=-1"
        if encoding.function is encode_soft_label:
            return f"0 (absent) to 1 (present), or {ignored}. {advice}"
        soft_losses = format_loss_names(lambda loss: loss.soft_formula and not loss.categorical)
        return f"1 (present), 0 (absent), or {ignored}. {advice}. Soft labels are only for: {soft_losses}"

    def accepts_soft_attributes(self, labels_dtype: np.dtype) -> bool:
        return (
            self.class_axis is None
            and labels_dtype in FLOATS
            and not self.options.statistics
            and all(loss.soft_formula for loss in self.options.losses)
        )

    def _check_soft_labels(self, labels: Array) -> None:
        if labels.dtype not in FLOATS:
            raise InvalidInput(
                f"labels has the scores' shape {self.shape} and dtype {labels.dtype}. Allowed: class indices "
                f"of shape {self.result_shape}, or floats if they are soft or one-hot labels",
                "labels",
            )
        self.check_soft_label_options(f"the scores' shape {labels.shape}")

    def check_soft_label_options(self, labels_kind: str) -> None:
        if self.options.ignore_index != DEFAULT_IGNORE_INDEX:
            requirement = "class indices, got soft labels. Give a position an instance weight of 0 to skip it"
            raise build_inapplicable_error("ignore_index", self.options.ignore_index, requirement)
        names = [loss.name for loss in self.options.losses if not (loss.soft_formula and loss.categorical)]
        if names := [*names, *self.options.statistics]:
            allowed = format_loss_names(lambda loss: loss.soft_formula and loss.categorical)
            raise InvalidInput(
                f"labels has {labels_kind}, but {names[0]} takes no soft labels. They are for: {allowed}",
                "labels",
            )

    def find_attribute_axis(self) -> int | None:
        if self.options.class_axis is None and len(self.shape) < 2:
            return None
        return _resolve_class_axis(self.shape, self.options)

    def _get_attribute_axes(self) -> set[int]:
        # Classes lie on axis 1, but PyTorch and a head put attributes last.
        last_axis = len(self.shape) - 1
        return {last_axis} if self.options.class_axis == -1 else {min(1, last_axis), last_axis}

    def _align_per_item(self, values: Array) -> Array:
        return self._insert_class_axis(values, values.shape + (1,) * (len(self.result_shape) - 1))

    def _insert_class_axis(self, values: Array, shape: Shape) -> Array:
        axis = self.class_axis
        return values.reshape(shape if axis is None else (*shape[:axis], 1, *shape[axis:]))


class MatlabConvention(Convention):
    first_class = 1
    absent_label = -1.0
    scores_name = "x"
    labels_name = "c"
    dzdy_implies_gradient = True

    def __init__(self, shape: Shape, options: LossOptions) -> None:
        super().__init__(self._pad_to_4d("x", shape), 2 if options.loss.categorical else None, options)

    @property
    def result_shape(self) -> Shape:
        return self.position_shape

    def select_arguments(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        """MATLAB passes `[]` for an argument that it leaves out."""
        return {name: array for name, array in arrays.items() if array.size or name == "labels"}

    def align_labels(self, labels: Array) -> Array:
        actual, image_count = self._pad_to_4d("c", labels.shape), self.shape[3]
        if actual == self.position_shape:
            return labels.reshape(actual)
        allows_vector = self.position_shape[2] == 1
        if allows_vector and labels.size == image_count and (image_count in actual or image_count == 1):
            return labels.reshape(1, 1, 1, image_count)
        raise InvalidInput(
            f"c has shape {labels.shape}. Allowed for {self.options.loss.name} on x of shape {self.shape}: "
            f"{self.position_shape}" + (f", or a vector of {image_count} labels" if allows_vector else ""),
            "c",
        )

    def align_values(self, name: str, values: Array) -> Array:
        actual = self._pad_to_4d(name, values.shape)
        if not can_broadcast(actual, self.position_shape):
            raise InvalidInput(
                f"{name} has shape {values.shape}. Allowed: {self.position_shape}, with 1 on any axis that "
                "shares a value",
                name,
            )
        return values.reshape(actual)

    def describe_labels(self, encoding: LabelEncoding) -> str:
        if self.class_axis is None:
            return "+1 (present), -1 (absent), or 0 to skip the position"
        return self._describe_class_labels("0 to skip the position")

    def check_ignored_labels(self, labels_dtype: np.dtype) -> None:
        if labels_dtype.kind == "b" and self.class_axis is None:
            raise InvalidInput(
                "c is logical, and false would skip its position. Allowed: +1 (present), -1 (absent) or 0 to "
                "skip. If false means absent, pass 2*c - 1",
                "c",
            )

    def check_soft_label_options(self, labels_kind: str) -> None:
        raise InvalidInput(f"labels has {labels_kind}, which requires Python's convention", "labels")

    def find_attribute_axis(self) -> int | None:
        return 2

    def _get_attribute_axes(self) -> set[int]:
        return {2}

    @staticmethod
    def _pad_to_4d(name: str, shape: Shape) -> Shape:
        if prod(shape[4:]) != 1:
            raise InvalidInput(f"{name} has shape {shape}. Allowed: at most four axes, H×W×D×N", name)
        return (*shape, 1, 1, 1, 1)[:4]


@lru_cache(maxsize=256)
def build_convention(shape: Shape, options: LossOptions) -> Convention:
    convention_type = MatlabConvention if options.convention == CONVENTION_MATLAB else PythonConvention
    return convention_type(shape, options)
