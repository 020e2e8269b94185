"""Estimates a call's peak memory from its header, before anything is allocated."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lossd._protocol.tensors import TensorSpec
from lossd_server.backends.base import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    Backend,
    get_compute_dtype,
    get_gradient_dtype,
)
from lossd_server.backends.partitioning import round_up
from lossd_server.engine.batch.conventions import Convention, Shape, build_convention
from lossd_server.engine.batch.layout import build_layout
from lossd_server.engine.batch.options import LossOptions
from lossd_server.engine.batch.validation import get_required
from lossd_server.engine.block_labels import (
    choose_label_block_rows,
    get_teacher_weight_dtype,
    has_block_labels,
)
from lossd_server.engine.linear.blocks import choose_block_rows, choose_chunk_rows, compute_max_block_rows
from lossd_server.engine.linear.head import build_head_layout, get_weight_dtype
from lossd_server.engine.metrics.limits import estimate_statistics_bytes

type TensorSpecs = Mapping[str, TensorSpec]

MAX_NON_BLOCKING_SCORES = 1 << 18
"""Up to this many scores, a CPU finishes a call faster than it hands it to a thread."""


class MemoryEstimate(NamedTuple):
    """Peak bytes, request and response included, if the call owns its scores."""

    host: int
    device: int
    non_blocking: bool = False
    """Whether the call is short enough to run on an event loop."""


def estimate_evaluate_memory(options: LossOptions, tensors: TensorSpecs, backend: Backend) -> MemoryEstimate:
    scores = get_required(tensors, "scores")
    convention = build_convention(scores.shape, options)
    score_count, gradient_dtype = prod(scores.shape), get_gradient_dtype(scores.dtype)
    shared_bytes = sum_tensor_bytes(tensors) + _estimate_batch_bytes(tensors, convention)

    # Kernels read floats only, and the gradient overwrites the scores or their copy where it can.
    is_converted = scores.dtype not in FLOATS
    label_bytes = 0
    if has_block_labels(tensors):
        label_bytes = _estimate_block_label_bytes(tensors, convention, None, backend)
        # The scores are copied unless their classes are contiguous.
        if scores.order or convention.class_axis != len(scores.shape) - 1:
            shared_bytes += scores.nbytes
    statistics_bytes = 0
    if options.statistics:
        layout = build_layout(scores.shape, scores.axis_order, options)
        statistics_bytes = estimate_statistics_bytes(layout, None, scores.dtype.itemsize, backend)
        shared_bytes += statistics_bytes + is_converted * score_count * FLOAT64.itemsize
    can_overwrite = gradient_dtype == scores.dtype or (is_converted and options.loss.differentiable)
    has_own_gradient = (options.gradient or "dzdy" in tensors) and (
        options.reads_probabilities or not can_overwrite
    )
    copy_bytes = score_count * gradient_dtype.itemsize
    host_bytes = shared_bytes + (is_converted + has_own_gradient) * copy_bytes
    host_bytes += backend.estimate_scratch_bytes(
        convention.class_count, score_count, _count_saved_values(options)
    )
    if backend.uses_host_memory:
        is_short = score_count * len(options.losses) + statistics_bytes <= MAX_NON_BLOCKING_SCORES
        return MemoryEstimate(host_bytes + label_bytes, 0, is_short and not has_block_labels(tensors))
    if scores.device_region_offset is not None:
        # The client's region holds the scores, so the host needs no copy of their size.
        host_bytes = shared_bytes - scores.nbytes
    return MemoryEstimate(host_bytes, shared_bytes + label_bytes + (1 + is_converted) * copy_bytes)


def estimate_head_memory(
    options: LossOptions, tensors: TensorSpecs, weight: Any, requested: tuple[bool, bool], backend: Backend
) -> MemoryEstimate:
    """For `evaluate_head`. `weight` is the spec of an inline weight, or the array of a cached one."""
    features, labels = get_required(tensors, "scores"), get_required(tensors, "labels")
    layout = build_head_layout(options, features.shape, weight.shape, labels.shape)
    compute_dtype, (class_count, feature_count) = get_compute_dtype(features.dtype), weight.shape
    parameter_count = class_count * (feature_count + 1)

    device_bytes, host_bytes = estimate_weight_bytes(options, tensors, weight, backend)
    device_bytes += estimate_block_bytes(
        options, prod(features.shape[:-1]), weight.shape, compute_dtype, backend
    )

    if has_block_labels(tensors):
        block_rows = compute_max_block_rows(class_count + feature_count, compute_dtype, backend)
        device_bytes += _estimate_block_label_bytes(tensors, layout.convention, block_rows, backend)

    shared_bytes = sum_tensor_bytes(tensors) + _estimate_batch_bytes(tensors, layout.convention)
    shared_bytes += 8 * prod(features.shape[:-1])  # The indices of the rows that are not ignored.
    if options.statistics:
        shared_bytes += estimate_statistics_bytes(layout, class_count, compute_dtype.itemsize, backend)
    requires_dzdx, requires_dzdw = requested
    if requires_dzdx:
        shared_bytes += prod(features.shape) * get_gradient_dtype(features.dtype).itemsize
    if requires_dzdw:
        shared_bytes += parameter_count * compute_dtype.itemsize
    return combine_estimates(backend, shared_bytes, device_bytes, host_bytes)


def estimate_weight_bytes(
    options: LossOptions, tensors: TensorSpecs, weight: Any, backend: Backend
) -> tuple[int, int]:
    """The copies of a head and of its features, on the device and on the host."""
    features, parameter_count = tensors["scores"], weight.shape[0] * (weight.shape[1] + 1)
    compute_dtype = get_compute_dtype(features.dtype)
    is_inline = "head_weight" in tensors
    is_cached = not is_inline or "keep_head" in options.head_options
    stored_dtype = get_weight_dtype(weight.dtype, weight.dtype, backend) if is_cached else weight.dtype
    device_bytes = parameter_count * stored_dtype.itemsize if is_cached else 0
    is_reordered = not is_cached and bool(weight.order)
    # With a 16-bit float or a lower precision, a GPU may hold the weight in a second dtype.
    may_convert_again = backend.tensor_core_dtypes and (
        features.dtype == np.float16 or options.matmul_precision == "medium"
    )
    for is_copied in (
        is_reordered or get_weight_dtype(features.dtype, stored_dtype, backend) != stored_dtype,
        may_convert_again,
    ):
        device_bytes += parameter_count * compute_dtype.itemsize if is_copied else 0

    host_bytes = features.nbytes if features.order else 0
    # Only on a CPU can the snapshot that is hashed be the very array that is cached.
    if is_inline and is_cached and not (backend.uses_host_memory and stored_dtype == weight.dtype):
        host_bytes += weight.nbytes
    return device_bytes, host_bytes


def estimate_check_memory(
    options: LossOptions, tensors: TensorSpecs, weight: Any, backend: Backend
) -> MemoryEstimate:
    """The analytic gradient in float64, plus the host copies on which differences are taken."""
    scores = get_required(tensors, "scores")
    exact_scores = scores._replace(dtype=FLOAT64, nbytes=prod(scores.shape) * FLOAT64.itemsize)
    exact_tensors, options = {**tensors, "scores": exact_scores}, replace(options, gradient=True)
    if weight is None:
        analytic = estimate_evaluate_memory(options, exact_tensors, backend)
        copy_bytes = 4 * exact_scores.nbytes
    else:
        analytic = estimate_head_memory(options, exact_tensors, weight, (True, True), backend)
        block_rows = choose_block_rows(
            prod(scores.shape[:-1]), sum(weight.shape), FLOAT64, backend.host_backend
        )
        copy_bytes = FLOAT64.itemsize * (2 * prod(weight.shape) + 14 * block_rows * weight.shape[0])
    return MemoryEstimate(analytic.host + scores.nbytes + copy_bytes, 2 * analytic.device)


def sum_tensor_bytes(tensors: TensorSpecs) -> int:
    return sum(spec.nbytes for spec in tensors.values())


def _estimate_batch_bytes(tensors: TensorSpecs, convention: Convention) -> int:
    """The bytes of a batch and its per-position results, beyond the request."""
    options, scores, labels = convention.options, tensors["scores"], get_required(tensors, "labels")
    position_count, float_bytes = prod(convention.position_shape), get_compute_dtype(scores.dtype).itemsize

    position_bytes = 4 if options.loss.categorical else 1
    if options.loss.categorical or labels.order != scores.order:
        position_bytes += labels.dtype.itemsize
    if options.predictions:
        position_bytes += 12
    float_arrays = [
        not options.loss.categorical and labels.dtype in FLOATS,
        "instance_weights" in tensors,
        *["class_weights" in tensors] * 3,
        options.reduction == "none",
        options.reduction == "none" and "dzdy" in tensors,
        options.loss.formula.uses_only_target_score,
        options.predictions,
        options.entropy,
    ]
    byte_count = position_count * (position_bytes + float_bytes * sum(float_arrays))
    if has_block_labels(tensors):
        byte_count += _estimate_block_label_input_bytes(tensors, convention)
    elif convention.class_count > 1 and prod(labels.shape) > position_count:
        byte_count += float_bytes * prod(convention.shape)
    if "class_weights" in tensors:
        # The table, the digest's float32 copy, and two float64 temporaries of rescaling.
        byte_count += (float_bytes + 20) * prod(tensors["class_weights"].shape)
    if "pos_weight" in tensors and not options.loss.categorical:
        # A head's scores are row-major.
        order = (options.class_axis is None and scores.order) or range(len(convention.shape))
        layout = build_layout(convention.shape, tuple(order), options)
        cycle_shape = layout.get_cycle_shape(convention.align_pos_weight_shape(tensors["pos_weight"].shape))
        # The cycle, a block's part of it, and a kernel's padded copy.
        byte_count += 3 * float_bytes * prod(cycle_shape)
    return byte_count


def _estimate_block_label_input_bytes(tensors: TensorSpecs, convention: Convention) -> int:
    """The copies that validation makes of sparse labels, or that caching makes of a teacher."""
    labels = tensors["labels"]
    if "teacher_weight" not in tensors:
        # Dense and encoded indices, converted probabilities, and a block's offsets and values.
        return 48 * max(prod(labels.shape), prod(tensors["label_indices"].shape))
    byte_count = labels.nbytes if labels.order else 0
    if "keep_teacher" in convention.options.teacher_options:
        weight_shape = tensors["teacher_weight"].shape
        byte_count += tensors["teacher_weight"].nbytes + 16 * weight_shape[0]
        if tensors["teacher_weight"].dtype not in (FLOAT32, FLOAT64):
            byte_count += prod(weight_shape) * get_compute_dtype(tensors["teacher_weight"].dtype).itemsize
    return byte_count


def _estimate_block_label_bytes(
    tensors: TensorSpecs, convention: Convention, block_rows: int | None, backend: Backend
) -> int:
    """A block of soft labels, and a teacher's converted weight. `block_rows` is None without a head."""
    compute_dtype, weight = get_compute_dtype(tensors["scores"].dtype), tensors.get("teacher_weight")
    class_count, feature_count = convention.class_count, 0 if weight is None else weight.shape[1]
    block_rows = block_rows or choose_label_block_rows(class_count, feature_count, compute_dtype, backend)
    row_length = round_up(class_count, backend.row_alignment) + 2 * feature_count + 4
    value_count = min(block_rows, prod(convention.position_shape)) * row_length + class_count
    if weight is not None:
        dtype = get_teacher_weight_dtype(tensors["labels"].dtype, weight.dtype, compute_dtype, backend)
        if dtype != weight.dtype or getattr(weight, "order", None):
            value_count += prod(weight.shape)
    return value_count * compute_dtype.itemsize


def _count_saved_values(options: LossOptions) -> int:
    """Bounds `Categorical.saved_value_count` for the passes of a call."""
    return 1 + bool(options.modifiers or options.teacher_options) + options.requires_soft_labels


def estimate_block_bytes(
    options: LossOptions, row_count: int, weight_shape: Shape, compute_dtype: np.dtype, backend: Backend
) -> int:
    """A block's scores, three forms of its features, and the temporaries of a chunk of the weights."""
    class_count, feature_count = weight_shape
    # Not `choose_block_rows`: without its ignored rows, a batch may have fewer and larger blocks.
    block_rows = min(row_count, compute_max_block_rows(class_count + feature_count, compute_dtype, backend))
    row_length = round_up(class_count, backend.row_alignment)
    byte_count = (block_rows * (row_length + 3 * feature_count) + 2 * class_count) * compute_dtype.itemsize
    if backend.tensor_core_dtypes or class_count < 64:
        byte_count += 2 * block_rows * row_length
    byte_count += min(choose_chunk_rows(feature_count, backend), class_count) * feature_count * 16
    # Only categorical kernels use scratch memory.
    if options.loss.categorical:
        byte_count += backend.estimate_scratch_bytes(
            class_count, block_rows * class_count, _count_saved_values(options), is_rows=True
        )
    return byte_count


def combine_estimates(
    backend: Backend, shared_bytes: int, device_bytes: int, host_bytes: int
) -> MemoryEstimate:
    """From the bytes that are needed on both sides, on the device alone, and on the host alone."""
    if backend.uses_host_memory:
        return MemoryEstimate(shared_bytes + device_bytes + host_bytes, 0)
    return MemoryEstimate(shared_bytes + host_bytes, shared_bytes + device_bytes)
