"""Elementwise (binary and multi-label) losses. Each returns the loss and its derivative.

`target` is 1 for a positive and 0 for a negative, or a probability if labels are soft. c = 2·target − 1.
"""

from numpy import exp, fabs, log, log1p, nan, where

from lossd_server.losses.formula import Values
from lossd_server.losses.weighting import multiply_no_nan

MIN_DIVISOR = 1e-8
"""The derivative of a logarithm divides by at least this, as in MatConvNet."""


def clamp_nonnegative(x: Values) -> Values:
    """max(0, x), propagating NaN."""
    return where(x < 0, 0.0, x)


def compute_compensated_log(rounded: Values, rounding_error: Values) -> Values:
    """log(rounded + rounding_error), to first order. The error is nonzero only if `rounded` is near 1."""
    return log(rounded) + rounding_error


def compute_log_complement(x: Values) -> Values:
    """log(1 − x), which stays accurate where 1 − x rounds to 1."""
    complement = 1 - x
    return compute_compensated_log(complement, (1 - complement) - x)


def compute_clamped_reciprocal(probability: Values) -> Values:
    return 1 / where(probability < MIN_DIVISOR, MIN_DIVISOR, probability)


def compute_binary_error(score: Values, target: Values, threshold: Values) -> tuple[Values, Values]:
    """Zero-one loss. A score that equals `threshold` is an error for either target."""
    is_correct = ((target == 1) & (score > threshold)) | ((target == 0) & (score < threshold))
    return where(score != score, nan, where(is_correct, 0.0, 1.0)), 0 * target


def compute_binary_log(score: Values, target: Values, unused: Values) -> tuple[Values, Values]:
    """Binary cross-entropy of a probability x: −log x for a positive, and −log(1 − x) for a negative.

    The loss is NaN if x is outside [0, 1]. The engine then rejects the input.
    """
    likelihood = where(target == 1, score, 1 - score)
    rounding_error = where(target == 1, 0.0, (1 - likelihood) - score)
    # Unlike negation, subtraction from 0 does not produce −0.
    loss = 0 - compute_compensated_log(likelihood, rounding_error)
    loss = where((score >= 0) & (score <= 1), loss, nan)
    return loss, (1 - 2 * target) * compute_clamped_reciprocal(likelihood)


def compute_soft_binary_log(score: Values, target: Values, unused: Values) -> tuple[Values, Values]:
    """Binary cross-entropy with soft labels: −target·log x − (1 − target)·log(1 − x)."""
    positive_loss = 0 - multiply_no_nan(target, log(score))
    loss = positive_loss - multiply_no_nan(1 - target, compute_log_complement(score))
    negative_derivative = (1 - target) * compute_clamped_reciprocal(1 - score)
    derivative = negative_derivative - target * compute_clamped_reciprocal(score)
    return where((score >= 0) & (score <= 1), loss, nan), derivative


def compute_logistic(score: Values, target: Values, unused: Values) -> tuple[Values, Values]:
    """Binary cross-entropy of a logit x: log(1 + exp(−cx)), interpolated linearly for a soft `target`."""
    return compute_softplus_mixture(score, target, 1 - target, 1.0)


def compute_weighted_logistic(
    score: Values, target: Values, unused: Values, pos_weight: Values
) -> tuple[Values, Values]:
    """`compute_logistic`, with the positive part multiplied by `pos_weight`."""
    positive_weight, negative_weight = pos_weight * target, 1 - target
    return compute_softplus_mixture(
        score, positive_weight, negative_weight, positive_weight + negative_weight
    )


def compute_softplus_mixture(
    score: Values, positive_weight: Values, negative_weight: Values, total_weight: Values
) -> tuple[Values, Values]:
    """positive_weight·softplus(−x) + negative_weight·softplus(x), and its derivative.

    It uses softplus(x) = max(x, 0) + log1p(exp(−|x|)), which cannot overflow.
    """
    exponential = exp(-fabs(score))
    opposite_weight = where(score > 0, negative_weight, positive_weight)
    loss = total_weight * log1p(exponential) + multiply_no_nan(opposite_weight, fabs(score))
    magnitude_derivative = opposite_weight - total_weight * (exponential / (1 + exponential))
    return loss, where(score > 0, magnitude_derivative, -magnitude_derivative)


def compute_hinge(score: Values, target: Values, margin: Values) -> tuple[Values, Values]:
    """Hinge loss: max(0, margin − cx)."""
    sign = 2 * target - 1
    violation = margin - sign * score
    return clamp_nonnegative(violation), where(violation > 0, -sign, 0.0)
