"""The hinge losses with each maximum replaced by logsumexp, for a solver that needs curvature.

The smoothing has width 1. For width τ, divide the scores and the margin by τ, and multiply the loss by τ.

References:
    Nesterov, "Smooth minimization of non-smooth functions" (2005).
"""

from numpy import exp, log, where

from lossd_server.losses import softmax
from lossd_server.losses.binary import compute_logistic
from lossd_server.losses.formula import Categorical, ClassElement, Formula, Pointwise, RowState, Values
from lossd_server.losses.margin import compute_margin_violation, compute_svm_gradient, compute_svm_loss


def compute_smooth_hinge(score: Values, target: Values, margin: Values) -> tuple[Values, Values]:
    """softplus(margin − cx), where c = 2·target − 1."""
    return compute_logistic(score - (2 * target - 1) * margin, target, margin)


def compute_smooth_svm_terms(element: ClassElement, row: RowState) -> tuple[Values, Values]:
    """The derivative and the value of softplus(x[j] − x[c] + margin), or 0 for the target class."""
    violation = compute_margin_violation(element.score, row)
    loss, derivative = compute_logistic(violation, 0 * violation, violation)
    is_target = element.class_index == row.label
    return where(is_target, 0.0, derivative), where(is_target, 0.0, loss)


def subtract_target_margin(element: ClassElement, row: RowState) -> Values:
    return where(element.class_index == row.label, element.score - row.hyperparameter, element.score)


def compute_softmax_margin_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    return (exp(subtract_target_margin(element, row) - row.row_max),)


def compute_softmax_margin_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """The softmax cross-entropy of the scores after `subtract_target_margin`."""
    return log(sums[0]) + (row.row_max - (row.target_score - row.hyperparameter))


SMOOTH_FORMULAS: dict[str, Formula] = {
    "hinge": Pointwise(compute_smooth_hinge),
    "svm": Categorical(
        compute_terms=compute_smooth_svm_terms,
        compute_loss=compute_svm_loss,
        compute_gradient=compute_svm_gradient,
    ),
    "mshinge": Categorical(
        compute_max_operand=subtract_target_margin,
        compute_terms=compute_softmax_margin_terms,
        compute_loss=compute_softmax_margin_loss,
        compute_gradient=softmax.compute_softmax_gradient,
        rescale_terms=softmax.rescale_softmax_terms,
    ),
}
"""By the name of the loss that each approximates."""
