"""Each kernel as plain NumPy or CuPy array code: the reference for tests, and the GPU's fallback."""

from collections.abc import Sequence

import numpy as np

from lossd_server.backends.base import (
    Array,
    Backend,
    LabelEncoding,
    LabelStatistics,
    LossPass,
    get_compute_dtype,
    get_exact_float_dtype,
)
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import ceil_div
from lossd_server.losses.formula import Categorical, ClassElement, RowState
from lossd_server.losses.weighting import (
    INVALID_LABEL,
    compute_gradient_scale,
    mask_ignored_weight,
    multiply_no_nan,
)


class ReferenceBackend(Backend):
    def encode_labels(
        self, labels: Array, encoding: LabelEncoding, weights: Array | None, context: CallContext
    ) -> tuple[Array, LabelStatistics]:
        encoded_labels, statistics = encode_labels(labels, encoding, weights)
        return encoded_labels, LabelStatistics(*statistics.tolist())

    def run_passes(self, scores: Array, passes: Sequence[LossPass], context: CallContext) -> list[float]:
        return [float(run_pass(scores, loss_pass)) for loss_pass in passes]


@np.errstate(all="ignore")
def encode_labels(labels: Array, encoding: LabelEncoding, weights: Array | None) -> tuple[Array, Array]:
    """The encoded labels, and the fields of `LabelStatistics` as an array."""
    encoded = encoding.function(labels.astype(get_exact_float_dtype(labels.dtype)), *encoding.constants)
    valid_weights = mask_ignored_weight(encoded, 1.0 if weights is None else weights)
    summands = encoded >= 0, encoded == INVALID_LABEL, valid_weights
    return encoded.astype(encoding.dtype), np.stack([summand.sum(dtype=np.float64) for summand in summands])


@np.errstate(all="ignore")
def run_pass(scores: Array, loss_pass: LossPass) -> Array:
    """Fills in the outputs of `loss_pass` for (outer, D, inner) `scores`, and returns its total as 0-d."""
    scores = scores.astype(get_compute_dtype(scores.dtype), copy=False)
    outer, _, inner = scores.shape
    hyperparameter = scores.dtype.type(loss_pass.hyperparameter)

    def align_with_scores(array: Array | None) -> Array:
        return 1.0 if array is None else array.reshape(outer, 1, inner).astype(scores.dtype, copy=False)

    labels = align_with_scores(loss_pass.encoded_labels)
    if isinstance(loss_pass.formula, Categorical):
        loss, derivative = _evaluate_categorical(loss_pass.formula, scores, labels, hyperparameter, loss_pass)
    elif loss_pass.class_weights is None:
        loss, derivative = loss_pass.formula.function(scores, labels, hyperparameter)
    else:
        assert loss_pass.formula.weighted_function
        cycle = loss_pass.class_weights
        class_weight = np.tile(cycle, ceil_div(outer, len(cycle)))[:outer, None, None]
        loss, derivative = loss_pass.formula.weighted_function(scores, labels, hyperparameter, class_weight)
    weight = mask_ignored_weight(labels, align_with_scores(loss_pass.weights))
    weighted_loss = multiply_no_nan(weight, loss)
    if loss_pass.losses is not None:
        loss_pass.losses[:] = weighted_loss.ravel()
    if loss_pass.gradient is not None:
        factor: Array = loss_pass.factor
        divisor = loss_pass.divisor
        if divisor is not None:
            factor = np.where(divisor == 0, 0.0, factor / divisor).astype(scores.dtype)
        scale = compute_gradient_scale(loss, weight, align_with_scores(loss_pass.dzdy) * factor)
        loss_pass.gradient[...] = multiply_no_nan(scale, derivative).astype(scores.dtype, copy=False)
    return weighted_loss.sum(dtype=np.float64)


def _evaluate_categorical(
    formula: Categorical, scores: Array, labels: Array, hyperparameter: float, loss_pass: LossPass
) -> tuple[Array, Array]:
    """Each position's loss and, if the pass has a gradient, each score's derivative."""
    softcap, temperature, z_loss = map(scores.dtype.type, loss_pass.constants)
    if formula.transform_score:
        scores = formula.transform_score(scores, softcap, temperature)
    # An arange in the library of `scores`.
    class_index = np.ones_like(scores[:1, :, :1]).cumsum(axis=1) - 1
    target = class_index == labels if loss_pass.soft_labels is None else loss_pass.soft_labels
    class_weight = 1.0 if loss_pass.class_weights is None else loss_pass.class_weights[:, None]
    element = ClassElement(scores, class_index, target.astype(scores.dtype), class_weight)
    target_score = np.take_along_axis(scores, labels.clip(0, None).astype(np.int64), axis=1)
    row = RowState(labels, target_score, target_score, hyperparameter, softcap, temperature, z_loss)
    if formula.compute_max_operand:
        row = row._replace(row_max=formula.compute_max_operand(element, row).max(axis=1, keepdims=True))
    terms = formula.compute_terms(element, row) if formula.compute_terms else ()
    # In float64, because NumPy sums a middle axis sequentially and not pairwise.
    reduced_terms = tuple(
        getattr(term.astype(np.float64), formula.reduce_op)(axis=1, keepdims=True) for term in terms
    )
    loss = formula.compute_loss(reduced_terms, row)
    if formula.compute_entropy and loss_pass.entropy is not None:
        loss_pass.entropy[:] = formula.compute_entropy(reduced_terms, row).ravel()
    if formula.compute_gradient is None or loss_pass.gradient is None:
        return loss, None
    return loss, formula.compute_gradient(terms[: formula.saved_term_count], reduced_terms, element, row)
