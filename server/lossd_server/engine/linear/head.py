"""A linear head, and the shapes and options that a request may combine with one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from lossd import InvalidInput
from lossd._protocol.validation import check_head_shapes
from lossd.v1.evaluate_pb2 import CONVENTION_MATLAB
from lossd_server.backends.base import Array, Backend, get_compute_dtype
from lossd_server.engine.batch.conventions import Shape
from lossd_server.engine.batch.layout import Layout, build_layout
from lossd_server.engine.batch.options import LossOptions


class Head(NamedTuple):
    """The field names are those of `FitResponse`."""

    weight: Array
    """(D, F)."""
    bias: Array | None
    """(D,)."""

    def to_backend(self, backend: Backend, dtype: np.dtype) -> Self:
        """This head on the device, with a weight of `dtype` and a bias of its compute dtype."""
        weight = backend.to_device(self.weight)
        # cuBLAS reads a transposed weight in place.
        if backend.uses_host_memory or weight.dtype != dtype or not weight.flags.f_contiguous:
            weight = backend.make_dense(weight, dtype)
        bias = (
            None if self.bias is None else to_dense_device_array(backend, self.bias, get_compute_dtype(dtype))
        )
        return type(self)(weight, bias)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)


def to_dense_device_array(backend: Backend, array: Array, dtype: np.dtype) -> Array:
    """`array` as a dense device array of `dtype`."""
    return backend.make_dense(backend.to_device(array), dtype)


def get_weight_dtype(features_dtype: np.dtype, weight_dtype: np.dtype, backend: Backend) -> np.dtype:
    """The dtype in which `backend` holds a weight for such features, with no loss of precision."""
    if features_dtype == weight_dtype and weight_dtype in backend.tensor_core_dtypes:
        return weight_dtype
    return get_compute_dtype(features_dtype)


def get_inline_head(name: str, tensors: Mapping[str, Any]) -> Head | None:
    """The head in the fields `name`_weight and `name`_bias of `tensors`, which are arrays or their specs."""
    weight, bias = tensors.get(f"{name}_weight"), tensors.get(f"{name}_bias")
    if weight is None:
        if bias is not None:
            raise InvalidInput(
                f"{name}_bias is given without {name}_weight. Allowed: a weight, or both", name
            )
        return None
    check_head_shapes(name, weight.shape, None if bias is None else bias.shape)
    return Head(weight, bias)


def derive_head_options(options: LossOptions) -> LossOptions:
    """The options for the scores that a head computes."""
    if options.convention == CONVENTION_MATLAB:
        raise InvalidInput(
            "convention is CONVENTION_MATLAB. Allowed with a head: CONVENTION_PYTHON", "convention"
        )
    return replace(
        options, class_axis=-1, gradient=options.gradient or "head_gradient" in options.head_options
    )


def build_head_layout(options: LossOptions, features: Shape, weight: Shape, labels: Shape) -> Layout:
    """The row-major layout of the scores, from the shapes of the features, the weight and the labels."""
    class_count, feature_count = weight
    if features[-1:] != (feature_count,):
        raise InvalidInput(
            f"features has shape {features}. Allowed for a head's weight of shape {weight}: "
            f"(..., {feature_count})",
            "scores",
        )
    shape = (*features[:-1], class_count)
    # A single attribute's labels need no axis of their own.
    if class_count == 1 and not options.loss.categorical and labels == features[:-1]:
        shape = labels
    return build_layout(shape, tuple(range(len(shape))), options)
