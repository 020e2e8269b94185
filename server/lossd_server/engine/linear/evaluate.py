"""Evaluates a request whose scores come from a head."""

from collections.abc import Mapping
from functools import partial
from math import isnan

import numpy as np

from lossd._protocol.message import TensorMessage
from lossd_server.backends.base import Array, Backend, LossPass, Total, get_gradient_dtype
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import split_by_size
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.batch.builder import build_batch
from lossd_server.engine.batch.options import LossOptions
from lossd_server.engine.batch.validation import (
    check_soft_labels,
    describe_probabilities,
    find_invalid_probabilities,
    get_required,
    raise_invalid_value,
)
from lossd_server.engine.evaluate import UNSUMMED_PASSES, build_loss_passes, build_response, get_pass_loss
from lossd_server.engine.linear.blocks import choose_block_rows, find_ignored_rows
from lossd_server.engine.linear.blockwise import (
    BlockEvaluator,
    Gradients,
    choose_operand_dtype,
    compute_scores,
    count_positions_per_row,
    view_as_3d,
)
from lossd_server.engine.linear.head import Head, build_head_layout, get_weight_dtype, to_dense_device_array
from lossd_server.engine.linear.penalty import Penalty
from lossd_server.engine.metrics.counter import StatisticsCounter, add_statistics

MAX_PENDING_TOTALS = 64
"""A GPU is waited for after this many, so that a cancelled call leaves little work enqueued."""


@np.errstate(all="ignore")
def evaluate_head(
    options: LossOptions,
    penalty: Penalty,
    arrays: Mapping[str, Array],
    head: Head,
    requested: tuple[bool, bool],
    backend: Backend,
    context: CallContext,
) -> TensorMessage:
    """The response, with its arrays on the device.

    Args:
        options: From `derive_head_options`.
        penalty: Added to the loss and to `dzdw`.
        arrays: The request's arrays by field name. "scores" holds the features.
        head: On the host or the device.
        requested: Whether to compute the gradients of the features, and of the head.
        backend: Its session must be open.
        context: The call's context.
    """
    features = get_required(arrays, "scores")
    batch = build_head_batch(options, arrays, features, head.weight.shape, backend, context)
    head = head.to_backend(backend, get_weight_dtype(features.dtype, head.weight.dtype, backend))
    feature_rows = features.reshape(-1, features.shape[-1])

    requires_dzdx, requires_dzdw = requested
    gradients = Gradients(
        backend.empty(feature_rows.shape, get_gradient_dtype(features.dtype)) if requires_dzdx else None,
        backend.empty(head.weight.shape, batch.compute_dtype) if requires_dzdw else None,
        backend.empty(head.bias.shape, batch.compute_dtype)
        if requires_dzdw and head.bias is not None
        else None,
    )
    response = _evaluate_in_blocks(batch, feature_rows, head, gradients, context)

    if any(penalty):
        response.header.penalty = penalty.compute_value(head.weight, backend)
        response.header.loss += response.header.penalty
        if gradients.dzdw is not None:
            penalty.add_gradient(gradients.dzdw, head.weight, batch.scalar_dzdy, backend)
    response.arrays.update({name: array for name, array in gradients._asdict().items() if array is not None})
    if gradients.dzdx is not None:
        response.arrays["dzdx"] = gradients.dzdx.reshape(features.shape)
    return response


def build_head_batch(
    options: LossOptions,
    arrays: Mapping[str, Array],
    features: Array,
    weight_shape: tuple[int, ...],
    backend: Backend,
    context: CallContext,
) -> Batch:
    """The batch for the scores of a head. It is not deferred: the labels decide the products' sizes."""
    layout = build_head_layout(options, features.shape, weight_shape, get_required(arrays, "labels").shape)
    return build_batch(layout, arrays, features.dtype, backend, context)


def _evaluate_in_blocks(
    batch: Batch, features: Array, head: Head, gradients: Gradients, context: CallContext
) -> TensorMessage:
    """The response for (N, F) `features`, without the gradients, which are written to `gradients`."""
    backend, options, (class_count, feature_count) = batch.backend, batch.options, head.weight.shape
    operand_dtype = choose_operand_dtype(features.dtype, head.weight.dtype, options.matmul_precision, backend)
    if operand_dtype != head.weight.dtype:
        head = head.to_backend(backend, operand_dtype)
    passes = build_loss_passes(batch)
    loss_pass, positions_per_row = passes["loss"], count_positions_per_row(batch, class_count)

    active_rows, is_ignored = _find_active_rows(batch, loss_pass, positions_per_row)
    row_count = len(features) if active_rows is None else len(active_rows)
    outputs = [array for array in gradients if array is not None]
    has_backward = bool(outputs and row_count) and options.loss.differentiable
    if not has_backward:
        for array in outputs:
            array.fill(0)
    if active_rows is not None:
        for array in (gradients.dzdx, loss_pass.losses):
            if array is not None:
                array.fill(0)
        features = backend.to_device(features)

    block_rows = choose_block_rows(row_count, class_count + feature_count, batch.compute_dtype, backend)
    evaluator = BlockEvaluator(batch, head, block_rows, loss_pass if has_backward else None, backend.matmul)
    counter = StatisticsCounter(batch, context, class_count) if options.statistics else None
    totals, pending_totals = [0.0] * len(passes), list[Total]()

    def add_pending_totals() -> None:
        for index, total in enumerate(backend.read_totals(pending_totals)):
            totals[index % len(totals)] += total
        pending_totals.clear()

    for block in split_by_size(row_count, block_rows):
        rows = block if active_rows is None else active_rows[block]
        block_features = to_dense_device_array(backend, features[rows], operand_dtype)
        block_passes = batch.select_rows(passes.values(), rows, positions_per_row, evaluator.row_stride)
        count_scores = partial(counter.count_scores, items=rows) if counter else None
        pending_totals += evaluator.evaluate(block_features, block_passes, context, count_scores)
        if active_rows is not None and loss_pass.losses is not None:
            block_losses: Array = block_passes[-1].losses
            loss_pass.losses.reshape(-1, positions_per_row)[rows] = block_losses.reshape(
                -1, positions_per_row
            )
        if has_backward:
            block_mask = None if is_ignored is None else is_ignored[rows][:, None]
            _backpropagate_block(
                batch,
                evaluator,
                block_features,
                block_mask,
                rows,
                loss_pass.factor,
                gradients,
                accumulate=block.start > 0,
            )
        if len(pending_totals) >= MAX_PENDING_TOTALS:
            add_pending_totals()
        context.raise_if_cancelled()
    add_pending_totals()

    for (name, each_pass), total in reversed([*zip(passes.items(), totals, strict=True)]):
        if isnan(total) and name not in UNSUMMED_PASSES:
            _raise_if_invalid_input(batch, name, each_pass, features, head, block_rows)
    response = build_response(batch, passes, totals)
    if counter:
        add_statistics(response, counter.collect_statistics())
    return response


def _find_active_rows(
    batch: Batch, loss_pass: LossPass, positions_per_row: int
) -> tuple[Array | None, Array | None]:
    """Decides which rows to multiply.

    Returns:
        The indices of the rows that some pass needs, or None for all. Then a mask of the rows that the loss
        ignores, or None if none of those is multiplied.
    """
    if batch.valid_count == batch.layout.position_count and loss_pass.weights is None:
        return None, None
    is_ignored = find_ignored_rows(loss_pass, positions_per_row)
    # Predictions and entropies cover ignored rows, and metrics the rows of a class with weight 0.
    if (
        batch.options.predictions
        or batch.options.entropy
        or (
            (batch.options.metrics or batch.options.statistics)
            and batch.loss_weights is not batch.instance_weights
        )
    ):
        return None, is_ignored
    active_rows = batch.backend.xp.flatnonzero(~is_ignored)
    return None if len(active_rows) == len(is_ignored) else active_rows, None


def _backpropagate_block(
    batch: Batch,
    evaluator: BlockEvaluator,
    features: Array,
    is_ignored: Array | None,
    rows: slice | Array,
    factor: float,
    gradients: Gradients,
    *,
    accumulate: bool,
) -> None:
    """Writes a block's `rows` of `dzdx`, and adds to the other gradients. Masking keeps out 0 · NaN."""
    backend, dzdx = batch.backend, gradients.dzdx
    if is_ignored is not None and gradients.dzdw is not None:
        features = backend.xp.where(is_ignored, backend.xp.zeros((), features.dtype), features)
    is_direct = dzdx is not None and isinstance(rows, slice) and dzdx.dtype == batch.compute_dtype
    block_dzdx = None
    if dzdx is not None:
        block_dzdx = dzdx[rows] if is_direct else backend.empty(features.shape, batch.compute_dtype)
    evaluator.backpropagate(features, factor, gradients._replace(dzdx=block_dzdx), accumulate=accumulate)
    if dzdx is None or block_dzdx is None:
        return
    if is_ignored is not None:
        backend.xp.copyto(block_dzdx, 0, where=is_ignored)
    if not is_direct:
        dzdx[rows] = backend.make_dense(block_dzdx, dzdx.dtype)


def _raise_if_invalid_input(
    batch: Batch, pass_name: str, loss_pass: LossPass, features: Array, head: Head, block_rows: int
) -> None:
    """Called when a total is NaN. Computes the scores again, to find one that is not a probability."""
    check_soft_labels(batch)
    backend, loss, class_count = batch.backend, get_pass_loss(batch.options, pass_name), len(head.weight)
    if loss.for_logits is None:
        return
    for rows in split_by_size(len(features), block_rows):
        block = to_dense_device_array(backend, features[rows], head.weight.dtype)
        scores = compute_scores(
            block, head, backend.empty((len(block), class_count), batch.compute_dtype), backend.matmul
        )
        scores = backend.to_host(view_as_3d(batch, scores))
        block_pass = loss_pass.select_items(rows, count_positions_per_row(batch, class_count))
        is_invalid = find_invalid_probabilities(loss, block_pass, scores, backend)
        if is_invalid.any():
            offset = int(is_invalid.argmax())
            index = np.unravel_index(rows.start * class_count + offset, batch.layout.convention.shape)
            allowed = describe_probabilities(loss)
            raise_invalid_value(
                "head", tuple(map(int, index)), scores.flat[offset], allowed, "the head's scores"
            )
