"""Relates the axes of labels and weights to those of the scores, so that all can be sliced together."""

from dataclasses import dataclass
from math import prod
from typing import Any, Self

from lossd import InvalidInput

type Shape = tuple[int, ...]


def can_broadcast(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` at equal rank."""
    return len(shape) == len(target) and all(
        size in (1, target_size) for size, target_size in zip(shape, target, strict=True)
    )


@dataclass(frozen=True)
class ScoreLayout:
    """The shape of the scores of one `evaluate` call. Through a head, these are the head's outputs.

    A shape is *aligned* if it has the rank of `shape`, with length 1 on each broadcast axis.

    Attributes:
        shape: The scores' shape. In MATLAB's convention it is padded to H×W×D×N.
        class_axis: A non-negative axis, or None for a multi-label loss.
        attribute_axis: `class_axis`, or the axis of the attributes, or None if there is one attribute.
        is_matlab: Whether the call uses MATLAB's convention.
    """

    shape: Shape
    class_axis: int | None
    attribute_axis: int | None
    is_matlab: bool = False

    @classmethod
    def from_call(
        cls, shape: Shape, label_shape: Shape, options: dict[str, Any], is_categorical: bool
    ) -> Self:
        """Derives the layout from the shapes of the first two arguments of `evaluate`, and its options."""
        if options.get("convention") == "matlab":
            if prod(shape[4:]) != 1:
                raise InvalidInput(f"got shape {shape}, expected at most four axes, H×W×D×N", "scores")
            return cls(_pad_to_4d(shape), 2 if is_categorical else None, 2, is_matlab=True)
        if (head := options.get("head")) is not None:
            sample_shape, class_count = shape[:-1], len(head.weight)
            if is_categorical:
                return cls((*sample_shape, class_count), len(sample_shape), len(sample_shape))
            # The labels of a single attribute need no class axis.
            if class_count > 1 or label_shape != sample_shape:
                return cls((*sample_shape, class_count), None, len(sample_shape))
            return cls(sample_shape, None, None)
        if not is_categorical and len(shape) < 2:
            return cls(shape, None, None)
        if not shape:
            raise InvalidInput("got a scalar, expected scores with a class axis, such as (N, D)", "scores")
        rank = len(shape)
        axis = options.get("class_axis", min(1, rank - 1))
        if not -rank <= axis < rank:
            raise InvalidInput(
                f"--class-axis is {axis}. Allowed for scores of shape {shape}: {-rank} to {rank - 1}",
                "class_axis",
            )
        return cls(shape, axis % rank if is_categorical else None, axis % rank)

    @property
    def class_count(self) -> int:
        return 1 if self.attribute_axis is None else self.shape[self.attribute_axis]

    @property
    def position_shape(self) -> Shape:
        """`shape` with length 1 on the class axis."""
        return tuple(1 if axis == self.class_axis else size for axis, size in enumerate(self.shape))

    @property
    def result_shape(self) -> Shape:
        """The shape of the predictions and of the unreduced losses."""
        if self.is_matlab:
            return self.position_shape
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.class_axis)

    def align_labels(self, shape: Shape) -> Shape | None:
        """Returns the aligned shape of labels, or None if `shape` does not match the scores."""
        if self.is_matlab:
            if _pad_to_4d(shape) == self.position_shape:
                return self.position_shape
            is_per_image = prod(shape) == max(shape, default=1) == self.shape[3]
            return (1, 1, 1, self.shape[3]) if is_per_image and self.position_shape[2] == 1 else None
        if shape in (self.result_shape, self.position_shape):
            return self.position_shape
        if self.class_axis is None:
            return None
        return shape if shape == self.shape else self._align_per_sample(shape)

    def align_label_vectors(self, shape: Shape) -> Shape | None:
        """For sparse labels and a teacher's features, which are aligned only if the classes come last."""
        return shape if shape[:-1] == self.shape[:-1] and self.class_axis == len(shape) - 1 else None

    def align_weights(self, shape: Shape) -> Shape | None:
        """Returns the aligned shape of instance weights or `dzdy`, or None if `shape` does not match."""
        if self.is_matlab:
            shape = _pad_to_4d(shape)
            return shape if can_broadcast(shape, self.position_shape) else None
        if not shape:
            return (1,) * len(self.shape)
        if can_broadcast(shape, self.position_shape):
            return shape
        if can_broadcast(shape, self.result_shape):
            return self._insert_class_axis(shape)
        return self._align_per_sample(shape)

    def _align_per_sample(self, shape: Shape) -> Shape | None:
        if shape != self.result_shape[:1]:
            return None
        return self._insert_class_axis(shape + (1,) * (len(self.result_shape) - 1))

    def _insert_class_axis(self, shape: Shape) -> Shape:
        axis = self.class_axis
        return shape if axis is None else (*shape[:axis], 1, *shape[axis:])


def _pad_to_4d(shape: Shape) -> Shape:
    """Adds or removes trailing axes of length 1. A shape with more than four other axes is unchanged."""
    return (*shape, 1, 1, 1, 1)[:4] if prod(shape[4:]) == 1 else shape
