"""Kullback-Leibler divergences between the softmax p of the scores and the labels' distribution q.

With `distance_to_max` = row_max − score, −log p is log(normalizer) + distance_to_max.
"""

from numpy import exp, log

from lossd_server.losses.formula import Categorical, ClassElement, RowState, Values
from lossd_server.losses.softmax import (
    get_label_logarithm,
    get_label_probability,
    get_score,
    replace_invalid_label,
    rescale_softmax_terms,
)
from lossd_server.losses.weighting import multiply_no_nan


def compute_forward_terms(element: ClassElement, row: RowState) -> tuple[Values, Values, Values]:
    """The shifted exponential; k·q for the class weight k; and k·q·(log q + distance_to_max)."""
    distance_to_max = row.row_max - element.score
    probability = get_label_probability(element)
    weighted_label = replace_invalid_label(probability, element.weight * probability)
    log_ratio = get_label_logarithm(element) + distance_to_max
    return exp(-distance_to_max), weighted_label, multiply_no_nan(weighted_label, log_ratio)


def compute_forward_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """Σ k·q·log(q / p)."""
    return sums[2] + sums[1] * log(sums[0])


def compute_forward_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """p·Σ k·q − k·q."""
    return terms[0] * (sums[1] / sums[0]) - element.weight * get_label_probability(element)


def rescale_forward_terms(sums: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values, ...]:
    normalizer = rescale_softmax_terms(sums, old_max, new_max)[0]
    return normalizer, sums[1], sums[2] + multiply_no_nan(sums[1], new_max - old_max)


FORWARD_KL = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_forward_terms,
    compute_loss=compute_forward_loss,
    compute_gradient=compute_forward_gradient,
    rescale_terms=rescale_forward_terms,
)


def compute_reverse_terms(element: ClassElement, row: RowState) -> tuple[Values, Values]:
    """The shifted exponential, and that times −distance_to_max − log q."""
    shifted_score = element.score - row.row_max
    shifted_exp = exp(shifted_score)
    term = multiply_no_nan(shifted_exp, shifted_score - get_label_logarithm(element))
    return shifted_exp, replace_invalid_label(get_label_probability(element), term)


def compute_reverse_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """Σ p·log(p / q)."""
    return sums[1] / sums[0] - log(sums[0])


def compute_reverse_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """p·(log(p / q) − loss)."""
    return (terms[1] - terms[0] * (sums[1] / sums[0])) * (1 / sums[0])


def rescale_reverse_terms(sums: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values, ...]:
    normalizer = rescale_softmax_terms(sums, old_max, new_max)[0]
    term = multiply_no_nan(exp(old_max - new_max), sums[1])
    return normalizer, term + multiply_no_nan(normalizer, old_max - new_max)


REVERSE_KL = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_reverse_terms,
    compute_loss=compute_reverse_loss,
    compute_gradient=compute_reverse_gradient,
    rescale_terms=rescale_reverse_terms,
    saved_term_count=2,
)
