"""Focal losses: a cross-entropy times (1 − p)^gamma, where p is the probability of the label.

Neither 1 − p nor its logarithm is computed by subtraction, and no derivative has the power gamma − 1, so
they are accurate and finite as p → 1.

References:
    Lin et al., "Focal Loss for Dense Object Detection", arXiv:1708.02002.
"""

from typing import Any

from numpy import exp, fabs, log, log1p, where

from lossd_server.losses.formula import Categorical, ClassElement, Pointwise, RowState, Values, bind_functions
from lossd_server.losses.softmax import compute_odds_terms, get_score, rescale_odds_terms, subtract_max
from lossd_server.losses.weighting import multiply_no_nan

compute_unbalanced_loss: Any = None
"""Bound by `bind_functions`."""


def compute_power(log_base: Values, gamma: Values) -> Values:
    """base^gamma, with 0⁰ = 1."""
    return exp(multiply_no_nan(gamma, log_base))


def compute_target_statistics(sums: tuple[Values, ...], row: RowState) -> tuple[Values, Values, Values]:
    """p, 1 − p and −log p."""
    shifted_score = subtract_max(row.target_score, row.row_max)
    shifted_exp, complement = exp(shifted_score), sums[1] / sums[0]
    cross_entropy = where(complement < 0.5, log1p(sums[1] / shifted_exp), log(sums[0]) - shifted_score)
    return shifted_exp / sums[0], complement, cross_entropy


def compute_focal_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """−(1 − p)^gamma·log p. `row.hyperparameter` is gamma."""
    _, complement, cross_entropy = compute_target_statistics(sums, row)
    return compute_power(log(complement), row.hyperparameter) * cross_entropy


def compute_focal_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """(softmax(x) − one_hot(c))·(1 − p)^gamma·(1 − gamma·p·log p / (1 − p))."""
    probability, complement, cross_entropy = compute_target_statistics(sums, row)
    ratio = where(complement > 0, multiply_no_nan(probability, cross_entropy) / complement, 1.0)
    factor = compute_power(log(complement), row.hyperparameter) * (1 + row.hyperparameter * ratio)
    return where(element.class_index == row.label, 0 - sums[1], terms[0]) * (factor / sums[0])


FOCAL = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_odds_terms,
    compute_loss=compute_focal_loss,
    compute_gradient=compute_focal_gradient,
    rescale_terms=rescale_odds_terms,
)


def compute_sigmoid_parts(score: Values) -> tuple[Values, Values, Values]:
    """sigmoid(−|x|), sigmoid(|x|) and −log sigmoid(|x|)."""
    exponential = exp(-fabs(score))
    larger = 1 / (1 + exponential)
    return exponential * larger, larger, log1p(exponential)


def compute_binary_focal(score: Values, target: Values, gamma: Values) -> tuple[Values, Values]:
    """The focal loss of a logit, for a `target` of 0 or 1."""
    smaller, larger, softplus = compute_sigmoid_parts(score)
    sign = 1 - 2 * target
    error = sign * score
    cross_entropy = softplus + where(error > 0, error, 0.0)
    power = compute_power(where(error < 0, error, 0.0) - softplus, gamma)
    probability, complement = where(error > 0, smaller, larger), where(error > 0, larger, smaller)
    derivative = power * (complement + gamma * multiply_no_nan(probability, cross_entropy))
    return power * cross_entropy, sign * derivative


def compute_soft_binary_focal(score: Values, target: Values, gamma: Values) -> tuple[Values, Values]:
    """As in torchvision, p and the cross-entropy are each interpolated linearly in `target`."""
    smaller, larger, softplus = compute_sigmoid_parts(score)
    opposite_target = where(score > 0, 1 - target, target)
    cross_entropy = softplus + multiply_no_nan(opposite_target, fabs(score))
    complement = opposite_target * larger + (1 - opposite_target) * smaller
    power = compute_power(log(complement), gamma)
    ratio = multiply_no_nan(smaller, larger * cross_entropy / complement)
    magnitude_derivative = power * (opposite_target - smaller + gamma * (2 * opposite_target - 1) * ratio)
    return power * cross_entropy, where(score > 0, magnitude_derivative, -magnitude_derivative)


def compute_balanced_loss(
    score: Values, target: Values, gamma: Values, alpha: Values
) -> tuple[Values, Values]:
    """Weights a positive by alpha and a negative by 1 − alpha."""
    loss, derivative = compute_unbalanced_loss(score, target, gamma)
    weight = alpha * target + (1 - alpha) * (1 - target)
    return multiply_no_nan(weight, loss), weight * derivative


BINARY_FOCAL, SOFT_BINARY_FOCAL = (
    Pointwise(function, bind_functions(compute_balanced_loss, compute_unbalanced_loss=function))
    for function in (compute_binary_focal, compute_soft_binary_focal)
)
