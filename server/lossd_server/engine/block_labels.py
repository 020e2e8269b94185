"""Soft labels that are computed one block of rows at a time: sparse labels, and a teacher's softmax.

The kernels read a block as they read dense soft labels. It requires a layout with the class axis last.
"""

from collections.abc import Collection, Mapping
from math import nan

import numpy as np

from lossd import InvalidInput
from lossd_server.backends.base import INT32, Array, Backend, LabelEncoding, LossPass, get_compute_dtype
from lossd_server.backends.context import CallContext
from lossd_server.engine.batch.batch import Batch, BlockLabels
from lossd_server.engine.batch.conventions import Convention, Shape
from lossd_server.engine.batch.validation import check_non_negative, raise_first_invalid
from lossd_server.engine.linear.blocks import compute_max_block_rows
from lossd_server.engine.linear.blockwise import compute_scores
from lossd_server.engine.linear.head import Head, get_weight_dtype, to_dense_device_array
from lossd_server.losses.modifiers import build_log_softmax, select_transform
from lossd_server.losses.weighting import encode_class_label


def has_block_labels(tensor_names: Collection[str]) -> bool:
    """A cached teacher's arrays must be among the tensors."""
    return "label_indices" in tensor_names or "teacher_weight" in tensor_names


def build_block_labels(batch: Batch, arrays: Mapping[str, Array], context: CallContext) -> BlockLabels:
    """Validates `labels`, which holds a teacher's features or the probabilities of `label_indices`."""
    if "teacher_weight" not in arrays:
        return SparseBlockLabels(batch, arrays["label_indices"], arrays["labels"], context)
    head = Head(arrays["teacher_weight"], arrays.get("teacher_bias"))
    return TeacherBlockLabels(batch, arrays["labels"], head, context)


def choose_label_block_rows(
    class_count: int, teacher_feature_count: int, dtype: np.dtype, backend: Backend
) -> int:
    """The rows in a block if the scores are given. `teacher_feature_count` is 0 for sparse labels."""
    if teacher_feature_count:
        row_count = compute_max_block_rows(class_count + teacher_feature_count, dtype, backend)
    else:
        row_count = max(backend.target_block_bytes // (class_count * dtype.itemsize), 1)
    # Each block of the scores then starts on a vector boundary.
    return row_count // backend.row_alignment * backend.row_alignment or row_count


def get_teacher_weight_dtype(
    features_dtype: np.dtype, weight_dtype: np.dtype, compute_dtype: np.dtype, backend: Backend
) -> np.dtype:
    """The teacher's scores have the student's compute dtype."""
    dtype = get_weight_dtype(features_dtype, weight_dtype, backend)
    return dtype if get_compute_dtype(dtype) == compute_dtype else compute_dtype


class SparseBlockLabels:
    """Scatters each block's probabilities into zeros."""

    is_logarithmic = False
    feature_count = 0

    def __init__(self, batch: Batch, indices: Array, probabilities: Array, context: CallContext) -> None:
        backend, convention = batch.backend, batch.layout.convention
        convention.check_soft_label_options("the type SparseLabels")
        if batch.options.requires_soft_labels:
            raise build_infinite_loss_error("the type SparseLabels")
        _check_rows("SparseLabels.indices", indices.shape, "K", convention)
        if probabilities.shape != indices.shape:
            raise InvalidInput(
                f"SparseLabels.probabilities has shape {probabilities.shape}. "
                f"Allowed: that of its indices, {indices.shape}",
                "labels",
            )
        check_non_negative("labels", probabilities)
        shape = batch.layout.position_count, indices.shape[-1]
        self._indices = _encode_indices(indices, convention.class_count, backend, context).reshape(shape)
        self._probabilities = to_dense_device_array(backend, probabilities, batch.compute_dtype).reshape(
            shape
        )
        self._backend, self._class_count = backend, convention.class_count
        self._buffer: Array = None
        self._nonzero_offsets: Array = None

    def compute_block(self, rows: slice | Array, row_stride: int) -> Array:
        backend, indices = self._backend, self._indices[rows]
        size = len(indices) * row_stride
        if self._buffer is None or self._buffer.size < size:
            self._buffer = backend.empty((size,), self._probabilities.dtype)
            self._buffer.fill(0)
        else:
            self._buffer[self._nonzero_offsets] = 0
        self._nonzero_offsets = (backend.xp.arange(0, size, row_stride)[:, None] + indices).ravel()
        np.add.at(self._buffer, self._nonzero_offsets, self._probabilities[rows].ravel())
        return self._buffer[:size].reshape(-1, row_stride)[:, : self._class_count, None]


class TeacherBlockLabels:
    """Multiplies each block's features by the teacher's head, and takes the log-softmax in place."""

    is_logarithmic = True

    def __init__(self, batch: Batch, features: Array, head: Head, context: CallContext) -> None:
        backend, convention, options = batch.backend, batch.layout.convention, batch.options
        convention.check_soft_label_options("the type Teacher")
        class_count, self.feature_count = head.weight.shape
        if class_count != convention.class_count:
            raise InvalidInput(
                f"the teacher's weight has shape {head.weight.shape}. Allowed for scores of shape "
                f"{convention.shape} with classes on axis {convention.class_axis}: "
                f"({convention.class_count}, F)",
                "labels",
            )
        _check_rows("Teacher.features", features.shape, self.feature_count, convention)
        dtype = get_teacher_weight_dtype(features.dtype, head.weight.dtype, batch.compute_dtype, backend)
        self._head = head.to_backend(backend, dtype)
        self._features = backend.to_device(features).reshape(-1, self.feature_count)
        self._backend, self._options, self._context = backend, options, context
        self._buffer: Array = None

    def compute_block(self, rows: slice | Array, row_stride: int) -> Array:
        backend, weight, constants = self._backend, self._head.weight, self._options.teacher_constants
        features = backend.make_dense(self._features[rows], weight.dtype)
        size = len(features) * row_stride
        if self._buffer is None or self._buffer.size < size:
            self._buffer = backend.empty((size,), get_compute_dtype(weight.dtype))
        scores = self._buffer[:size].reshape(-1, row_stride)[:, : len(weight)]
        compute_scores(features, self._head, scores, backend.matmul, self._options.matmul_precision)
        block, labels = scores[:, :, None], backend.xp.zeros(len(features), INT32)
        formula = build_log_softmax(select_transform(constants))
        log_softmax = LossPass(formula, 0.0, labels, gradient=block, constants=constants)
        backend.enqueue_passes(block, [log_softmax], self._context)
        return block


def build_infinite_loss_error(labels_kind: str) -> InvalidInput:
    return InvalidInput(
        f"labels has {labels_kind}, for which reversekl is infinite: some classes have probability 0. "
        "Allowed: floats of the scores' shape, or a Teacher",
        "labels",
    )


def _check_rows(name: str, shape: Shape, row_length: int | str, convention: Convention) -> None:
    """Requires one row for each position. A `row_length` of "K" stands for any length."""
    if not shape or shape[:-1] != convention.result_shape or row_length not in ("K", shape[-1]):
        expected = ", ".join(map(str, (*convention.result_shape, row_length)))
        raise InvalidInput(
            f"{name} has shape {shape}. Allowed for scores of shape {convention.shape} with classes on axis "
            f"{convention.class_axis}: ({expected})",
            "labels",
        )


def _encode_indices(indices: Array, class_count: int, backend: Backend, context: CallContext) -> Array:
    """A validated flat copy, which a client in shared memory cannot change."""
    # No index equals NaN, so none is ignored.
    encoding = LabelEncoding(encode_class_label, (0.0, class_count - 1.0, 1.0, nan), INT32)
    flat_indices = to_dense_device_array(backend, indices, indices.dtype).ravel()
    encoded, statistics = backend.encode_labels(flat_indices, encoding, None, context)
    if statistics.invalid_count:
        allowed = f"whole numbers from 0 to {class_count - 1} in SparseLabels.indices"
        raise_first_invalid("labels", backend.to_host(indices), backend.to_host(encoded) < 0, allowed)
    return encoded
