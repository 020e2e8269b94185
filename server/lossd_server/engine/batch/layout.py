"""Views scores of any rank and memory order as (outer, D, inner), without a copy."""

from functools import lru_cache
from itertools import takewhile
from math import prod

import numpy as np

from lossd._utils.arrays import view_with_axis_order
from lossd_server.backends.base import Array, Backend
from lossd_server.engine.batch.conventions import Convention, Shape, build_convention
from lossd_server.engine.batch.options import LossOptions


class Layout:
    """Numbers the positions in the order in which their scores lie in memory.

    Attributes:
        axis_order: The axes at full rank, from slowest to fastest.
        class_axis: The index of the class axis in `axis_order`, or the rank for an attribute loss.
        shape: (outer, D, inner).
    """

    def __init__(self, convention: Convention, axis_order: Shape) -> None:
        shape, rank = convention.shape, len(convention.shape)
        self.convention = convention
        # MATLAB's convention adds or drops trailing axes of length 1.
        self.axis_order = tuple(axis for axis in (*axis_order, *range(len(axis_order), rank)) if axis < rank)
        self.class_axis = (
            rank if convention.class_axis is None else self.axis_order.index(convention.class_axis)
        )
        self.position_count = prod(convention.position_shape)
        inner = prod(shape[axis] for axis in self.axis_order[self.class_axis + 1 :]) or 1
        self.shape = self.position_count // inner, convention.class_count, inner
        self._is_row_major = axis_order == tuple(range(rank))

    def transpose_to_memory_order(self, scores: Array) -> Array:
        if self._is_row_major:
            return scores
        return scores.reshape(self.convention.shape).transpose(self.axis_order)

    def reshape_to_3d(self, scores: Array, dtype: np.dtype, backend: Backend) -> Array:
        """An array of the scores' shape as a dense (outer, D, inner) array of `dtype`."""
        return backend.make_dense(self.transpose_to_memory_order(scores), dtype).reshape(self.shape)

    def restore_shape(self, array_3d: Array, shape: Shape | None = None) -> Array:
        """The inverse of `reshape_to_3d`. `shape` may differ from the convention's in axes of length 1."""
        if not self._is_row_major:
            array_3d = view_with_axis_order(array_3d, self.convention.shape, self.axis_order)
        return array_3d.reshape(self.convention.shape if shape is None else shape)

    def flatten_positions(self, aligned: Array, dtype: np.dtype, backend: Backend) -> Array:
        """An aligned array as a flat device array with one value for each position."""
        aligned = backend.to_device(aligned)
        if aligned.size != self.position_count or not self.position_count:
            aligned = np.broadcast_to(aligned, self.convention.position_shape)
        return backend.make_dense(
            aligned if self._is_row_major else aligned.transpose(self.axis_order), dtype
        ).ravel()

    def get_cycle_shape(self, aligned_shape: Shape) -> Shape:
        """The smallest aligned shape whose values repeat cyclically over the flat positions."""
        shared_axes = set(takewhile(lambda axis: aligned_shape[axis] == 1, self.axis_order))
        return tuple(1 if axis in shared_axes else size for axis, size in enumerate(self.convention.shape))

    def restore_positions(self, flat: Array) -> Array:
        """One value for each position, in the shape in which the caller gets them."""
        aligned = view_with_axis_order(flat, self.convention.position_shape, self.axis_order)
        return aligned.reshape(self.convention.result_shape)


@lru_cache(maxsize=256)
def build_layout(shape: Shape, axis_order: Shape, options: LossOptions) -> Layout:
    return Layout(build_convention(shape, options), axis_order)


def build_row_layout(shape: Shape, options: LossOptions) -> Layout:
    """The layout with the class axis last, in which each position is a row."""
    convention = build_convention(shape, options)
    axis_order = sorted(range(len(convention.shape)), key=lambda axis: axis == convention.class_axis)
    return build_layout(shape, tuple(axis_order), options)
