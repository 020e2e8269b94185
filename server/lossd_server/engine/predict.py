"""Predicts classes, log-probabilities, entropy and probabilities from scores or a head, without labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from lossd import InvalidInput
from lossd._protocol.message import TensorMessage
from lossd._utils.arrays import get_axis_order, view_with_axis_order
from lossd.v1 import evaluate_pb2
from lossd_server.backends.base import (
    FLOATS,
    INT8,
    INT32,
    INT64,
    MAX_SELECTION_PASSES,
    Array,
    Backend,
    LossPass,
    get_compute_dtype,
    get_gradient_dtype,
    get_kernel_dtype,
)
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import round_up, split_by_size
from lossd_server.engine.batch.conventions import Shape
from lossd_server.engine.batch.layout import Layout, build_layout
from lossd_server.engine.batch.options import LossOptions, build_inapplicable_error
from lossd_server.engine.batch.validation import get_required, raise_first_invalid
from lossd_server.engine.linear.blocks import choose_block_rows
from lossd_server.engine.linear.blockwise import choose_operand_dtype, compute_scores
from lossd_server.engine.linear.head import Head, build_head_layout, get_weight_dtype, to_dense_device_array
from lossd_server.engine.memory_estimation import (
    MAX_NON_BLOCKING_SCORES,
    MemoryEstimate,
    TensorSpecs,
    combine_estimates,
    estimate_block_bytes,
    estimate_weight_bytes,
    sum_tensor_bytes,
)
from lossd_server.engine.probabilities import compute_log_normalizers, gather_scores
from lossd_server.losses.binary import compute_logistic
from lossd_server.losses.registry import LOSSES

_PREDICT_FIELDS = {
    *("predict", "scores", "indices", "class_axis", "temperature", "softcap", "entropy", "matmul_precision"),
    *("head_weight", "head_bias", "head_digest", "keep_head"),
}
_LOSS_NAMES = "softmaxlog", "logistic"
# A layout has a class axis only for a categorical loss, and allows one class only for a target-only one.
_LAYOUT_LOSS = replace(LOSSES["mhinge"], name="predict")


@dataclass(frozen=True)
class PredictConfig:
    """The validated options of a prediction."""

    top_k: int | None
    probabilities: bool
    is_sigmoid: bool


def derive_predict_options(options: LossOptions) -> LossOptions:
    return replace(options, loss=_LAYOUT_LOSS)


def parse_predict_config(message: Any) -> PredictConfig:
    """The options of an `EvaluateRequest` that has `predict`."""
    fields, predict = {field.name: value for field, value in message.ListFields()}, message.predict
    for name in sorted(fields.keys() - _PREDICT_FIELDS):
        raise InvalidInput(f"{name} is set beside predict, which does not use it", name)
    loss_name = predict.loss.lower() if predict.HasField("loss") else "softmaxlog"
    if loss_name not in _LOSS_NAMES:
        raise InvalidInput(
            f"loss is {predict.loss!r:.80}. Allowed for predict: softmaxlog, or logistic for sigmoids",
            "loss",
        )
    for name in ("temperature", "softcap", "entropy"):
        if loss_name == "logistic" and name in fields:
            raise build_inapplicable_error(name, fields[name], "loss='softmaxlog', got 'logistic'")
    top_k = predict.top_k if predict.HasField("top_k") else None
    return PredictConfig(top_k, predict.probabilities, loss_name == "logistic")


def predict_from_scores(
    config: PredictConfig,
    options: LossOptions,
    arrays: Mapping[str, Array],
    backend: Backend,
    context: CallContext,
) -> TensorMessage:
    """The response to a request without a head. Blocks of rows stay in the cache between the passes."""
    input_scores = get_required(arrays, "scores")
    layout = build_layout(input_scores.shape, get_axis_order(input_scores), options)
    predictor = _Predictor(config, layout, arrays, backend, context)
    scores = layout.reshape_to_3d(input_scores, get_kernel_dtype(input_scores.dtype), backend)
    for items in split_by_size(len(scores), _count_block_items(layout.shape, backend)):
        output = None if predictor.probabilities is None else predictor.probabilities[items]
        predictor.predict_block(backend.to_device(scores[items]), items, output)
    return predictor.build_response()


def predict_from_head(
    config: PredictConfig,
    options: LossOptions,
    arrays: Mapping[str, Array],
    head: Head,
    backend: Backend,
    context: CallContext,
) -> TensorMessage:
    """The response to a request with a head. Only one block of scores exists at a time."""
    features, (class_count, feature_count) = get_required(arrays, "scores"), head.weight.shape
    layout = build_head_layout(options, features.shape, head.weight.shape, ())
    predictor, precision = _Predictor(config, layout, arrays, backend, context), options.matmul_precision
    weight_dtype = get_weight_dtype(features.dtype, head.weight.dtype, backend)
    head = head.to_backend(backend, choose_operand_dtype(features.dtype, weight_dtype, precision, backend))
    rows, dtype = features.reshape(-1, feature_count), get_compute_dtype(features.dtype)
    block_rows = choose_block_rows(len(rows), class_count + feature_count, dtype, backend)
    row_stride = class_count if config.is_sigmoid else round_up(class_count, backend.row_alignment)
    buffer = backend.empty((block_rows, row_stride), dtype)[:, :class_count]
    for block in split_by_size(len(rows), block_rows):
        block_features = to_dense_device_array(backend, rows[block], head.weight.dtype)
        scores = compute_scores(
            block_features, head, buffer[: len(block_features)], backend.matmul, precision
        )[:, :, None]
        predictor.predict_block(scores, block, scores if config.probabilities else None)
        if predictor.probabilities is not None:
            backend.copy(scores, predictor.probabilities[block])
    return predictor.build_response()


def estimate_predict_memory(
    config: PredictConfig, options: LossOptions, tensors: TensorSpecs, weight: Any, backend: Backend
) -> MemoryEstimate:
    """`weight` is None, the spec of an inline weight, or the array of a cached one."""
    scores = get_required(tensors, "scores")
    dtype, host_bytes = get_compute_dtype(scores.dtype), 0
    if weight is None:
        layout = build_layout(scores.shape, scores.axis_order, options)
        block_items = min(_count_block_items(layout.shape, backend), layout.shape[0])
        block_scores = block_items * prod(layout.shape[1:])
        device_bytes = backend.estimate_scratch_bytes(
            layout.shape[1], block_scores, 1 + bool(options.modifiers)
        )
        host_bytes = 0 if scores.dtype in FLOATS else 8 * prod(scores.shape)
    else:
        layout = build_head_layout(options, scores.shape, weight.shape, ())
        block_items = choose_block_rows(layout.shape[0], sum(weight.shape), dtype, backend)
        device_bytes, host_bytes = estimate_weight_bytes(options, tensors, weight, backend)
        device_bytes += estimate_block_bytes(options, layout.shape[0], weight.shape, dtype, backend)
    (_, class_count, inner), count = layout.shape, _count_selected_classes(config, layout, tensors)
    # The temporaries of a selected class, and of a score if the scores are sorted or have sigmoid labels.
    score_bytes = 5 * 8 if count > MAX_SELECTION_PASSES else config.is_sigmoid
    device_bytes += block_items * inner * (8 * dtype.itemsize * (count + 1) + score_bytes * class_count)
    position_bytes = (
        count * (12 + dtype.itemsize) + dtype.itemsize + config.probabilities * class_count * dtype.itemsize
    )
    shared_bytes = sum_tensor_bytes(tensors) + layout.position_count * position_bytes
    estimate = combine_estimates(backend, shared_bytes, device_bytes, host_bytes)
    is_short = weight is None and 2 * count * prod(scores.shape) <= MAX_NON_BLOCKING_SCORES
    return estimate._replace(non_blocking=is_short and backend.uses_host_memory)


class _Predictor:
    """Holds the results, with the positions in memory order, and fills them one block at a time."""

    def __init__(
        self,
        config: PredictConfig,
        layout: Layout,
        arrays: Mapping[str, Array],
        backend: Backend,
        context: CallContext,
    ) -> None:
        self._config, self._layout, self._backend, self._context = config, layout, backend, context
        self._options, self._has_given_indices = layout.convention.options, "indices" in arrays
        (outer, _, inner), dtype = layout.shape, get_compute_dtype(arrays["scores"].dtype)
        shape = outer, inner, _count_selected_classes(config, layout, arrays)
        self._indices, self._log_probabilities = backend.empty(shape, INT64), backend.empty(shape, dtype)
        self._entropy = backend.empty((outer, inner), dtype) if self._options.entropy else None
        self.probabilities = None
        if config.probabilities:
            self.probabilities = backend.empty(layout.shape, get_gradient_dtype(arrays["scores"].dtype))
        if self._has_given_indices:
            self._copy_indices(arrays["indices"])

    @np.errstate(all="ignore")
    def predict_block(self, scores: Array, items: slice, probabilities: Array | None) -> None:
        """Predicts for the (outer, D, inner) `scores` of `items`. `probabilities` may alias them."""
        backend, context, constants = self._backend, self._context, self._options.constants
        context.raise_if_cancelled()
        indices = self._indices[items].swapaxes(1, 2)
        ranked = backend.select_top_k(scores, 1 if self._has_given_indices else indices.shape[1], context)
        if not self._has_given_indices:
            indices[...] = ranked
        selected = gather_scores(scores, indices, constants, backend)
        if self._config.is_sigmoid:
            log_probabilities = 0 - compute_logistic(selected, selected.dtype.type(1), None)[0]
            if probabilities is not None:
                # The sigmoid is the gradient of the logistic loss of a negative.
                labels, output = backend.xp.zeros(scores.size, INT8), probabilities.reshape(-1, 1, 1)
                sigmoid = LossPass(LOSSES["logistic"].formula, 0.0, labels, gradient=output)
                backend.enqueue_passes(scores.reshape(output.shape), [sigmoid], context)
        else:
            top_scores = (
                gather_scores(scores, ranked, constants, backend)
                if self._has_given_indices
                else selected[:, :1]
            )
            entropy = None if self._entropy is None else self._entropy[items].reshape(-1)
            argmax = backend.make_dense(ranked[:, 0], INT32).reshape(-1)
            log_normalizers = compute_log_normalizers(
                scores, argmax, constants, backend, context, entropy, probabilities
            )
            log_probabilities = (selected - top_scores) - log_normalizers
        self._log_probabilities[items] = log_probabilities.swapaxes(1, 2)

    def build_response(self) -> TensorMessage:
        arrays = {
            "indices": self._view_by_position(self._indices),
            "log_probabilities": self._view_by_position(self._log_probabilities),
        }
        if self._entropy is not None:
            arrays["entropy"] = self._layout.restore_positions(self._entropy)
        if self.probabilities is not None:
            arrays["probabilities"] = self._layout.restore_shape(self.probabilities)
        return TensorMessage(evaluate_pb2.EvaluateResponse(), arrays)

    def _view_by_position(self, array: Array) -> Array:
        """An (outer, inner, K) array as a view of shape (..., K)."""
        convention, order, count = self._layout.convention, self._layout.axis_order, array.shape[-1]
        aligned = view_with_axis_order(array, (*convention.position_shape, count), (*order, len(order)))
        return aligned.squeeze(convention.class_axis)

    def _copy_indices(self, indices: Array) -> None:
        """Validates the copy, since a client in shared memory could still modify the original."""
        if indices.dtype.kind not in "iu":
            raise InvalidInput(f"indices has dtype {indices.dtype}. Allowed: integers", "indices")
        copy, class_count = self._view_by_position(self._indices), self._layout.shape[1]
        copy[...] = self._backend.to_device(indices)
        if (is_invalid := (copy < 0) | (copy >= class_count)).any():
            raise_first_invalid("indices", indices, is_invalid, f"0 to {class_count - 1}")


def _count_selected_classes(config: PredictConfig, layout: Layout, tensors: Mapping[str, Any]) -> int:
    """K. `tensors` are arrays or their specs."""
    positions, class_count = layout.convention.result_shape, layout.shape[1]
    if class_count == 1 and not config.is_sigmoid:
        raise InvalidInput(
            "a softmax requires 2 classes or more, got 1. For one logit, pass loss='logistic'", "scores"
        )
    if "indices" in tensors:
        if config.top_k is not None:
            raise InvalidInput("top_k and indices are both given. Allowed: one of them", "top_k")
        shape = tensors["indices"].shape
        if not shape or shape[:-1] != positions:
            expected = ", ".join(map(str, (*positions, "K")))
            raise InvalidInput(
                f"indices has shape {shape}. Allowed: ({expected}), for K classes of each position", "indices"
            )
        return shape[-1]
    if config.top_k is not None and not 1 <= config.top_k <= class_count:
        raise InvalidInput(
            f"top_k is {config.top_k}. Allowed: 1 to the number of classes, {class_count}", "top_k"
        )
    return config.top_k or 1


def _count_block_items(shape: Shape, backend: Backend) -> int:
    return max(backend.target_block_bytes // (4 * prod(shape[1:])), 1)
