"""Builds a `Batch` from the arrays of a request.

Validation reads sums and extrema of the labels and weights, and on a GPU each read waits for the device. A
*deferred* batch assumes ordinary, valid values instead, so that the loss kernels can be enqueued at once;
`resolve_deferred` then verifies the assumption in the same read as the loss.
"""

import zlib
from collections.abc import Mapping, Sequence
from math import frexp

import numpy as np

from lossd import InvalidInput
from lossd_server.backends.base import (
    FLOAT32,
    INT32,
    Array,
    Backend,
    LabelEncoding,
    LabelStatistics,
    Total,
    get_compute_dtype,
    sum_partials,
)
from lossd_server.backends.context import CallContext
from lossd_server.engine.batch.batch import Batch, Weights
from lossd_server.engine.batch.layout import Layout
from lossd_server.engine.batch.validation import check_non_negative, get_required, raise_invalid_label
from lossd_server.engine.block_labels import build_block_labels, build_infinite_loss_error, has_block_labels
from lossd_server.losses.weighting import encode_soft_label

MIN_UNSCALED_WEIGHT, MAX_UNSCALED_WEIGHT = 1e-9, 1e9
"""Weights whose maximum lies outside this range are rescaled, so that float32 can multiply them."""


def build_batch(
    layout: Layout,
    arrays: Mapping[str, Array],
    scores_dtype: np.dtype,
    backend: Backend,
    context: CallContext,
    *,
    defer: bool = False,
) -> Batch:
    """Validates and encodes the labels and weights.

    Args:
        layout: That of the scores, which need not exist yet.
        arrays: The request's arrays by field name.
        scores_dtype: Sets the precision.
        backend: Holds the batch's arrays.
        context: Polled for cancellation.
        defer: Reads nothing from the device. Requires an asynchronous backend.
    """
    convention = layout.convention
    options, arrays = convention.options, convention.select_arguments(arrays)
    labels = get_required(arrays, "labels")
    aligned_labels = None if has_block_labels(arrays) else convention.align_labels(labels)
    requires_gradient = options.gradient or (convention.dzdy_implies_gradient and "dzdy" in arrays)
    weights = Weights()
    batch = Batch(
        options,
        layout,
        backend,
        get_compute_dtype(scores_dtype),
        labels.dtype,
        None,
        weights,
        weights,
        requires_gradient,
    )
    if defer:
        batch.deferred = {}

    if "instance_weights" in arrays:
        _add_instance_weights(batch, arrays["instance_weights"])
    if aligned_labels is None:
        batch.block_labels = build_block_labels(batch, arrays, context)
        _count_all_positions(batch, context)
    elif convention.class_count > 1 and aligned_labels.shape == convention.shape:
        _add_soft_labels(batch, aligned_labels, scores_dtype, context)
    elif options.requires_soft_labels:
        raise build_infinite_loss_error("class indices")
    else:
        _add_labels(batch, labels, layout.flatten_positions(aligned_labels, labels.dtype, backend), context)
    if "class_weights" in arrays:
        _add_class_weights(batch, arrays["class_weights"])
    if "pos_weight" in arrays:
        _add_pos_weight(batch, arrays["pos_weight"])
    if "dzdy" in arrays:
        _add_dzdy(batch, arrays["dzdy"])
    if options.normalizer == 0 and batch.loss_weights.total:
        raise InvalidInput(
            "normalizer is 0. Allowed: a finite number above 0, unless no position is counted", "normalizer"
        )
    return batch


def get_deferred_weight_sum(batch: Batch) -> Array:
    """The total of `loss_weights` without its scale, as one float64 on the device."""
    assert batch.deferred is not None
    return (
        batch.deferred["loss_weight_sum"]
        if "loss_weight_sum" in batch.deferred
        else batch.deferred["statistics"][2:]
    )


def resolve_deferred(batch: Batch, totals: Sequence[Total]) -> list[float] | None:
    """Completes a deferred batch and reads `totals`, with one synchronisation.

    Returns:
        The totals, or None if the batch was not ordinary and valid. It must then be built again, undeferred.
    """
    assert batch.deferred is not None
    values = batch.backend.read_arrays([*batch.deferred.values(), *totals])
    resolved = dict(zip(batch.deferred, values, strict=False))
    batch.deferred = None
    statistics = LabelStatistics(*resolved["statistics"].tolist())
    if statistics.invalid_count:
        return None
    if statistics.valid_count < batch.layout.position_count:
        batch.layout.convention.check_ignored_labels(batch.labels_dtype)
    for name in ("instance_weights", "class_weights"):
        if name in resolved and not _is_unscaled(resolved[name].min(), resolved[name].max()):
            return None
    _apply_statistics(batch, statistics)
    if "loss_weight_sum" in resolved:
        batch.loss_weights.total = batch.loss_weights.scale * resolved["loss_weight_sum"].item()
    elif batch.loss_weights is not batch.instance_weights:
        batch.loss_weights.total = batch.instance_weights.total
    if "class_weights" in resolved:
        batch.class_weights_digest = _compute_digest(resolved["class_weights"], 1.0)
    if batch.options.normalizer == 0 and batch.loss_weights.total:
        return None
    return [sum_partials(total) for total in values[len(resolved) :]]


def _add_labels(batch: Batch, labels: Array, flat_labels: Array, context: CallContext) -> None:
    """Encoding copies the labels, so a client in shared memory cannot change them after validation."""
    backend, convention, weights = batch.backend, batch.layout.convention, batch.instance_weights.values
    encoding = convention.encoding
    if batch.deferred is not None:
        if convention.accepts_soft_attributes(labels.dtype):
            # Only a read could show that all are 0 or 1. A 16-bit label is stored exactly in its own dtype.
            dtype = labels.dtype if labels.itemsize == 2 else batch.compute_dtype
            batch.has_soft_labels = True
            encoding = LabelEncoding(encode_soft_label, encoding.constants, dtype)
        batch.encoded_labels, batch.deferred["statistics"] = backend.enqueue_encode(
            flat_labels, encoding, weights
        )
        return
    batch.encoded_labels, statistics = backend.encode_labels(flat_labels, encoding, weights, context)
    if statistics.valid_count < flat_labels.size:
        convention.check_ignored_labels(labels.dtype)
        if statistics.invalid_count and convention.accepts_soft_attributes(labels.dtype):
            batch.has_soft_labels = True
            encoding = LabelEncoding(encode_soft_label, encoding.constants, batch.compute_dtype)
            batch.encoded_labels, statistics = backend.encode_labels(flat_labels, encoding, weights, context)
        if statistics.invalid_count:
            raise_invalid_label(labels, encoding, convention, backend)
    _apply_statistics(batch, statistics)


def _add_soft_labels(batch: Batch, labels: Array, scores_dtype: np.dtype, context: CallContext) -> None:
    backend, layout = batch.backend, batch.layout
    dtype = scores_dtype if scores_dtype == labels.dtype else batch.compute_dtype
    batch.soft_labels = layout.reshape_to_3d(backend.to_device(labels), dtype, backend)
    _count_all_positions(batch, context)


def _count_all_positions(batch: Batch, context: CallContext) -> None:
    """With soft labels every position counts, as if its label were the first class."""
    batch.has_soft_labels = True
    first_classes = batch.backend.xp.zeros(batch.layout.position_count, INT32)
    _add_labels(batch, first_classes, first_classes, context)


def _apply_statistics(batch: Batch, statistics: LabelStatistics) -> None:
    batch.valid_count = int(statistics.valid_count)
    batch.instance_weights.total = batch.instance_weights.scale * statistics.weight


def _is_unscaled(minimum: float, maximum: float) -> bool:
    return minimum >= 0 and (maximum == 0 or MIN_UNSCALED_WEIGHT < maximum < MAX_UNSCALED_WEIGHT)


def _rescale_weights(name: str, values: Array) -> tuple[Array, float]:
    """Validates weights, and splits them into values of moderate size and a power of 2."""
    maximum = check_non_negative(name, values)
    if _is_unscaled(0, maximum):
        return values, 1.0
    scale = 2.0 ** (frexp(maximum)[1] - 1)
    return values.astype(np.float64) / scale, scale


def _add_instance_weights(batch: Batch, values: Array) -> None:
    backend, layout, weights = batch.backend, batch.layout, batch.instance_weights
    aligned_shape = layout.convention.align_values("instance_weights", values).shape
    can_read = batch.deferred is None or isinstance(values, np.ndarray)
    if values.size == 1 and can_read and (scale := check_non_negative("instance_weights", values)):
        weights.scale = scale
        return
    values = backend.to_device(values)
    if batch.deferred is None:
        values, weights.scale = _rescale_weights("instance_weights", values)
    elif values.size:
        exact = values.astype(get_compute_dtype(values.dtype), copy=False)
        batch.deferred["instance_weights"] = backend.xp.stack([exact.min(), exact.max()])
    dtype = FLOAT32 if values.dtype == FLOAT32 else batch.compute_dtype
    weights.values = layout.flatten_positions(values.reshape(aligned_shape), dtype, backend)


def _add_class_weights(batch: Batch, values: Array) -> None:
    backend, convention, instance_weights = batch.backend, batch.layout.convention, batch.instance_weights
    if convention.class_axis is None:
        raise InvalidInput(
            f"class_weights requires a categorical loss, but {batch.options.loss.name} is an attribute loss. "
            "Use instance_weights, such as of shape (1, D)",
            "class_weights",
        )
    if batch.options.loss.requires_soft_labels:
        raise InvalidInput(
            f"class_weights is not defined for {batch.options.loss.name}. Use instance_weights",
            "class_weights",
        )
    if values.shape != (convention.class_count,):
        raise InvalidInput(
            f"class_weights has shape {values.shape}. Allowed: ({convention.class_count},)", "class_weights"
        )
    scale = 1.0
    if batch.deferred is None:
        values, scale = _rescale_weights("class_weights", values)
        batch.class_weights_digest = _compute_digest(backend.to_host(values), scale)
    else:
        batch.deferred["class_weights"] = backend.make_dense(values, get_compute_dtype(values.dtype))
    # The encodings of ignored and invalid labels, −1 and −2, select the zeros at the end.
    table = backend.xp.zeros(convention.class_count + 2, batch.compute_dtype)
    backend.copy(backend.to_device(values), table[:-2])
    batch.loss_weights = Weights(
        instance_weights.values, scale * instance_weights.scale, instance_weights.total
    )
    if batch.has_soft_labels or batch.options.label_smoothing:
        batch.class_weights = table[:-2]
    if batch.has_soft_labels:
        return

    combined = table.take(batch.encoded_labels, out=backend.empty(batch.encoded_labels.shape, table.dtype))
    if instance_weights.values is not None:
        combined *= instance_weights.values
    if batch.class_weights is None:
        batch.loss_weights.values = combined
    weight_sum = combined.sum(dtype=np.float64, keepdims=True)
    if batch.deferred is None:
        batch.loss_weights.total = batch.loss_weights.scale * weight_sum.item()
    else:
        batch.deferred["loss_weight_sum"] = weight_sum


def _add_pos_weight(batch: Batch, values: Array) -> None:
    backend, layout, loss_name = batch.backend, batch.layout, batch.options.loss.name
    if loss_name != "logistic":
        raise InvalidInput(
            f"pos_weight has no effect: it requires loss='logistic', got {loss_name!r}", "pos_weight"
        )
    aligned = values.reshape(layout.convention.align_pos_weight_shape(values.shape))
    if check_non_negative("pos_weight", values) > float(np.finfo(batch.compute_dtype).max):
        raise InvalidInput(f"pos_weight overflows {batch.compute_dtype}, the dtype of the loss", "pos_weight")
    batch.class_weights_digest = _compute_digest(backend.to_host(values), 1.0)
    cycle = np.broadcast_to(backend.to_device(aligned), layout.get_cycle_shape(aligned.shape))
    batch.class_weights = backend.make_dense(cycle.transpose(layout.axis_order), batch.compute_dtype).ravel()


def _compute_digest(class_weights: np.ndarray, scale: float) -> bytes:
    """A checksum of the weights rounded to float32, so that one vector in two precisions has one digest."""
    return zlib.crc32(np.ascontiguousarray(class_weights, FLOAT32).data, frexp(scale)[1]).to_bytes(4)


def _add_dzdy(batch: Batch, dzdy: Array) -> None:
    layout = batch.layout
    if not batch.requires_gradient:
        raise InvalidInput("dzdy has no effect: it requires gradient=True", "dzdy")
    if dzdy.size != 1 and batch.options.reduction != "none":
        raise InvalidInput(
            f"dzdy has shape {dzdy.shape}. Allowed: a scalar, or one for each position with reduction 'none'",
            "dzdy",
        )
    if dzdy.size == 1 and (batch.deferred is None or isinstance(dzdy, np.ndarray)):
        batch.scalar_dzdy = float(dzdy.item())
    else:
        aligned = layout.convention.align_values("dzdy", dzdy.reshape(()) if dzdy.size == 1 else dzdy)
        batch.dzdy = layout.flatten_positions(aligned, batch.compute_dtype, batch.backend)
