"""Evaluates a request's loss, metrics and predictions on its scores."""

from collections.abc import Mapping, Sequence
from math import inf, isnan
from typing import Any

from lossd import InvalidInput
from lossd._protocol.message import TensorMessage
from lossd._utils.arrays import get_axis_order
from lossd._utils.reductions import compute_mean
from lossd.v1 import evaluate_pb2
from lossd_server.backends.base import (
    INT64,
    Array,
    Backend,
    LossPass,
    Total,
    get_address,
    get_gradient_dtype,
    get_kernel_dtype,
    is_dense,
)
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import split_by_size
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.batch.builder import build_batch, get_deferred_weight_sum, resolve_deferred
from lossd_server.engine.batch.layout import build_layout, build_row_layout
from lossd_server.engine.batch.options import LossOptions
from lossd_server.engine.batch.validation import get_required, raise_if_invalid_input
from lossd_server.engine.block_labels import choose_label_block_rows, has_block_labels
from lossd_server.engine.metrics.counter import add_statistics, count_statistics
from lossd_server.losses.formula import Categorical
from lossd_server.losses.modifiers import modify_formula, select_transform
from lossd_server.losses.ranking import ARGMAX
from lossd_server.losses.registry import Loss
from lossd_server.losses.softmax import SOFTMAX_LOG

UNSUMMED_PASSES = "predictions", "entropy"
"""Their totals have no meaning."""


def evaluate_scores(
    options: LossOptions,
    arrays: Mapping[str, Array],
    backend: Backend,
    context: CallContext,
    *,
    defer: bool = True,
) -> TensorMessage:
    """The response to a request without a head. `dzdx` is where the scores are, other arrays on the device.

    Args:
        options: The request's options.
        arrays: The request's arrays by field name.
        backend: Its session must be open.
        context: The call's context.
        defer: Lets an asynchronous backend validate after the kernels, with one synchronisation in all.
    """
    input_scores = get_required(arrays, "scores")
    if has_block_labels(arrays):
        layout, defer = build_row_layout(input_scores.shape, options), False
    else:
        layout = build_layout(input_scores.shape, get_axis_order(input_scores), options)
    defer = defer and backend.is_asynchronous and not options.statistics and _can_defer(arrays, context)
    batch = build_batch(layout, arrays, input_scores.dtype, backend, context, defer=defer)
    passes = build_loss_passes(batch)
    scores = layout.transpose_to_memory_order(input_scores)
    if batch.block_labels is not None:
        scores = layout.reshape_to_3d(input_scores, get_kernel_dtype(scores.dtype), backend)
    # This comes first, because the gradient may overwrite the scores.
    statistics = count_statistics(batch, input_scores, context) if options.statistics else None
    gradient = _select_gradient_buffer(batch, scores, context) if batch.requires_gradient else None
    if options.loss.differentiable:
        passes["loss"].gradient = gradient

    totals: Any = [0.0] * len(passes)
    if scores.size and batch.block_labels is not None:
        totals = _run_in_blocks(batch, scores, [*passes.values()], context)
    elif scores.size:
        totals = backend.run_on_view(scores, layout, [*passes.values()], context)
    if backend.is_asynchronous:
        totals = resolve_deferred(batch, totals) if defer else backend.read_totals(totals)
        if totals is None:
            return evaluate_scores(options, arrays, backend, context, defer=False)
        context.raise_if_cancelled()
    if isnan(sum(totals)):
        for (name, loss_pass), total in reversed([*zip(passes.items(), totals, strict=True)]):
            if isnan(total) and name not in UNSUMMED_PASSES:
                raise_if_invalid_input(batch, get_pass_loss(options, name), loss_pass, input_scores)

    response = build_response(batch, passes, totals)
    if statistics:
        add_statistics(response, statistics)
    if gradient is not None:
        if not options.loss.differentiable:
            gradient.fill(0)
        response.arrays["dzdx"] = layout.restore_shape(gradient, input_scores.shape)
    return response


def build_loss_passes(batch: Batch) -> dict[str, LossPass]:
    """The passes by name: each metric, `UNSUMMED_PASSES`, and last "loss", which may overwrite the scores."""
    options, backend, labels = batch.options, batch.backend, batch.encoded_labels
    passes = {}
    for metric in options.metrics:
        formula = (batch.has_soft_labels and metric.soft_formula) or metric.formula
        hyperparameter = 0.0 if metric.option == "label_smoothing" else options.get_hyperparameter(metric)
        passes[metric.name] = LossPass(
            formula, hyperparameter, labels, batch.instance_weights.values, batch.soft_labels
        )
    if options.predictions:
        # Ignored positions get a prediction too.
        valid_labels = labels if batch.valid_count == labels.size else backend.xp.zeros_like(labels)
        predictions = backend.empty(labels.shape, batch.compute_dtype)
        passes["predictions"] = LossPass(ARGMAX, 0.0, valid_labels, losses=predictions)
    if options.entropy and not options.loss.applies_softmax:
        passes["entropy"] = LossPass(SOFTMAX_LOG, 0.0, labels)

    loss, weights = options.loss, batch.loss_weights
    loss_pass = passes["loss"] = LossPass(
        loss.soft_formula
        if loss.soft_formula and (options.label_smoothing or batch.has_soft_labels)
        else loss.formula,
        options.loss_hyperparameter,
        labels,
        weights.values,
        batch.soft_labels,
        batch.class_weights,
        backend.empty(labels.shape, batch.compute_dtype) if options.reduction == "none" else None,
        dzdy=batch.dzdy,
    )
    if batch.deferred is not None and options.reduction == "mean" and options.normalizer is None:
        loss_pass.factor, loss_pass.divisor = batch.scalar_dzdy, get_deferred_weight_sum(batch)
    else:
        loss_pass.factor = batch.scalar_dzdy * compute_mean(weights.scale, batch.denominator)
    if options.modifiers or options.entropy or batch.block_labels is not None:
        _apply_modifiers(batch, passes)
    return passes


def _apply_modifiers(batch: Batch, passes: Mapping[str, LossPass]) -> None:
    """Metrics see the same transformed scores as the loss, but have no z-loss."""
    options, backend = batch.options, batch.backend
    entropy_pass = passes.get("entropy", passes["loss"]) if options.entropy else None
    if entropy_pass is not None:
        entropy_pass.entropy = backend.empty(batch.encoded_labels.shape, batch.compute_dtype)
    losses = {loss.name: loss for loss in options.metrics} | {"loss": options.loss}
    for name, loss_pass in passes.items():
        loss = losses.get(name)
        if loss_pass is entropy_pass or (loss and loss.applies_softmax):
            assert isinstance(loss_pass.formula, Categorical)
            loss_pass.constants = options.constants
            loss_pass.formula = modify_formula(
                loss_pass.formula,
                select_transform(options.constants),
                entropy=loss_pass is entropy_pass,
                z_loss=name == "loss" and options.constants.z_loss > 0,
                has_soft_labels=batch.has_soft_labels,
                has_logarithmic_labels=batch.block_labels is not None and batch.block_labels.is_logarithmic,
            )
        elif loss and loss.name == "binaryfocal" and "alpha" in options.modifiers:
            loss_pass.class_weights = backend.xp.full(1, options.modifiers["alpha"], batch.compute_dtype)


def get_pass_loss(options: LossOptions, name: str) -> Loss:
    """The loss that the pass `name` of `build_loss_passes` computes."""
    return (
        options.loss if name == "loss" else next(metric for metric in options.metrics if metric.name == name)
    )


def build_response(batch: Batch, passes: Mapping[str, LossPass], totals: Sequence[float]) -> TensorMessage:
    """The response without its gradients, from the total of each pass."""
    options, layout = batch.options, batch.layout
    instance_weights, loss_weights = batch.instance_weights, batch.loss_weights
    header: Any = evaluate_pb2.EvaluateResponse()
    header.loss_name, header.reduction = options.loss.name, options.reduction
    header.total = total = totals[-1] * loss_weights.scale
    if total == inf and batch.requires_gradient and options.loss.requires_soft_labels:
        raise InvalidInput(
            f"{options.loss.name} is infinite and has no gradient, because labels gives probability 0 to "
            "a class that the scores do not mask. Mask that class with -inf, or use loss='kl'",
            "labels",
        )
    header.weight, header.metric_weight = loss_weights.total, instance_weights.total
    header.count, header.ignored = batch.valid_count, layout.position_count - batch.valid_count
    if options.non_default_options:
        header.loss_options = options.non_default_options
    if options.loss.categorical:
        header.class_count = layout.convention.class_count
    if batch.class_weights_digest:
        header.class_weights_digest = batch.class_weights_digest
    if options.metrics:
        for metric, metric_total in zip(options.metrics, totals, strict=False):
            header.metrics[metric.name] = compute_mean(
                metric_total * instance_weights.scale, instance_weights.total
            )

    arrays = {}
    if (losses := passes["loss"].losses) is None:
        header.loss = compute_mean(total, batch.denominator)
    else:
        if loss_weights.scale != 1:
            losses *= loss_weights.scale
        arrays["losses"] = layout.restore_positions(losses)
    if options.predictions:
        predictions = batch.backend.make_dense(passes["predictions"].losses, INT64)
        if layout.convention.first_class:
            predictions += layout.convention.first_class
        arrays["predictions"] = layout.restore_positions(predictions)
    if options.entropy:
        arrays["entropy"] = layout.restore_positions(passes.get("entropy", passes["loss"]).entropy)
    return TensorMessage(header, arrays)


def _run_in_blocks(
    batch: Batch, scores: Array, passes: Sequence[LossPass], context: CallContext
) -> list[Total]:
    """Runs `passes` on dense (N, D, 1) `scores`, computing `batch.block_labels` for each block of rows."""
    assert batch.block_labels is not None
    backend, (row_count, class_count, _) = batch.backend, scores.shape
    block_rows = choose_label_block_rows(
        class_count, batch.block_labels.feature_count, batch.compute_dtype, backend
    )
    totals = []
    for rows in split_by_size(row_count, block_rows):
        totals += backend.enqueue_passes(
            scores[rows], batch.select_rows(passes, rows, 1, class_count), context
        )
        context.raise_if_cancelled()
    totals = backend.read_totals(totals)
    return [sum(totals[index :: len(passes)]) for index in range(len(passes))]


def _can_defer(arrays: Mapping[str, Array], context: CallContext) -> bool:
    # Weights that need rescaling take a second evaluation, for which the scores must be intact.
    return not (context.owns_scores and ("instance_weights" in arrays or "class_weights" in arrays))


def _select_gradient_buffer(batch: Batch, scores: Array, context: CallContext) -> Array:
    """Memory for the gradient: the transport's buffer, or else the scores' own, or else a new array."""
    backend, dtype, shape = batch.backend, get_gradient_dtype(scores.dtype), batch.layout.shape
    # The error for an invalid probability has to find it after the kernel has run.
    can_overwrite = context.owns_scores and dtype == scores.dtype and not batch.options.reads_probabilities
    buffer, byte_count = context.dzdx_buffer, scores.size * dtype.itemsize
    if buffer is not None and type(buffer) is type(scores) and buffer.size >= byte_count:
        gradient = buffer[:byte_count].view(dtype).reshape(shape)
        # A transport's buffer holds dense scores, so it overlaps them only if their byte ranges do.
        offset = get_address(scores) - get_address(gradient)
        if not -scores.nbytes < offset < byte_count or (offset == 0 and can_overwrite):
            return gradient
    elif can_overwrite and is_dense(scores, dtype) and getattr(scores.flags, "writeable", True):
        return scores.reshape(shape)
    return backend.empty_like(scores, dtype).reshape(shape)
