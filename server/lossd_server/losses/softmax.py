"""Softmax cross-entropy of logits x. Logits are shifted by the row maximum, so `exp` cannot overflow.

References:
    Online softmax: Milakov and Gimelshein, "Online normalizer calculation for softmax", arXiv:1805.02867.
    Label smoothing: Szegedy et al., "Rethinking the Inception Architecture for Computer Vision",
        arXiv:1512.00567.
"""

from dataclasses import replace

from numpy import exp, inf, log, nan, where

from lossd_server.losses.formula import Categorical, ClassElement, RowState, Values
from lossd_server.losses.weighting import multiply_no_nan


def get_score(element: ClassElement, row: RowState) -> Values:
    return element.score


def subtract_max(score: Values, row_max: Values) -> Values:
    """score − row_max, or 0 if the score is +∞: the classes with that score then share all probability."""
    return where(score == inf, 0.0, score - row_max)


def compute_softmax_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    """The shifted exponential, whose sum is the softmax's normalizer."""
    return (exp(element.score - row.row_max),)


def compute_softmax_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """logsumexp(x) − x[c], for the target class c."""
    return log(sums[0]) + (row.row_max - row.target_score)


def compute_softmax_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """softmax(x) − one_hot(c)."""
    return terms[0] * (1 / sums[0]) - element.target


def rescale_softmax_terms(sums: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values]:
    """The update of online softmax: Σ exp(x − new_max) = Σ exp(x − old_max) · exp(old_max − new_max)."""
    return (sums[0] * exp(old_max - new_max),)


SOFTMAX_LOG = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_softmax_terms,
    compute_loss=compute_softmax_loss,
    compute_gradient=compute_softmax_gradient,
    rescale_terms=rescale_softmax_terms,
)


def compute_logsumexp(sums: tuple[Values, ...], row: RowState) -> Values:
    return log(sums[0]) + row.row_max


def compute_log_probability(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    return (element.score - row.row_max) - log(sums[0])


LOG_SOFTMAX = replace(
    SOFTMAX_LOG, compute_loss=compute_logsumexp, compute_gradient=compute_log_probability, saved_term_count=0
)
"""Its "gradient" is each class's log-probability."""


def get_target(element: ClassElement) -> Values:
    return element.target


def get_label_probability(element: ClassElement) -> Values:
    """`use_logarithmic_labels` replaces this function and the next."""
    return element.target


def get_label_logarithm(element: ClassElement) -> Values:
    return log(element.target)


def replace_invalid_label(probability: Values, value: Values) -> Values:
    """`value`, or NaN if `probability` is negative or not finite. The engine then rejects the input."""
    return where((probability >= 0) & (probability < inf), value, nan)


def compute_odds_terms(element: ClassElement, row: RowState) -> tuple[Values, Values]:
    """The shifted exponential, and the same without the target class."""
    shifted_exp = exp(subtract_max(element.score, row.row_max))
    return shifted_exp, where(element.class_index == row.label, 0.0, shifted_exp)


def rescale_odds_terms(sums: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values, Values]:
    factor = exp(subtract_max(old_max, new_max))
    return sums[0] * factor, sums[1] * factor


def compute_unmasked_indicator(element: ClassElement) -> Values:
    return where(element.score == -inf, 0.0, 1.0)


def compute_smoothed_terms(element: ClassElement, row: RowState) -> tuple[Values, ...]:
    """The terms for soft or smoothed labels.

    The smoothed label is q = (1 − ε)·target + ε / unmasked_count, where ε is `row.hyperparameter`. Its two
    parts are summed separately, because the number of unmasked classes is itself one of the sums.

    Returns:
        0: the shifted exponential.
        1, 2: the class weight times the target (NaN if that is invalid), and that times `distance_to_max`.
        3, 4: the class weight if the class is unmasked, and that times `distance_to_max`.
        5: 1 if the class is unmasked.
    """
    distance_to_max = row.row_max - element.score
    target = get_label_probability(element)
    weighted_target = replace_invalid_label(target, element.weight * target)
    unmasked_weight = element.weight * compute_unmasked_indicator(element)
    return (
        exp(-distance_to_max),
        weighted_target,
        multiply_no_nan(weighted_target, distance_to_max),
        unmasked_weight,
        multiply_no_nan(unmasked_weight, distance_to_max),
        compute_unmasked_indicator(element),
    )


def compute_label_mass(sums: tuple[Values, ...], row: RowState) -> Values:
    """Σ k·q, for the class weights k and the smoothed label q."""
    return (1 - row.hyperparameter) * sums[1] + row.hyperparameter * (sums[3] / sums[5])


def compute_smoothed_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """Σ k·q·(−log p), where −log p = log(normalizer) + distance_to_max."""
    target_distance = multiply_no_nan(1 - row.hyperparameter, sums[2])
    distance = target_distance + multiply_no_nan(row.hyperparameter, sums[4] / sums[5])
    return compute_label_mass(sums, row) * log(sums[0]) + distance


def compute_smoothed_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """softmax(x)·Σ k·q − k·q."""
    target_part = (1 - row.hyperparameter) * get_label_probability(element)
    smoothed_label = target_part + (row.hyperparameter / sums[5]) * compute_unmasked_indicator(element)
    return terms[0] * (compute_label_mass(sums, row) / sums[0]) - element.weight * smoothed_label


def rescale_smoothed_terms(sums: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values, ...]:
    """The update of online softmax, in which each `distance_to_max` also grows by new_max − old_max."""
    target_distance = sums[2] + multiply_no_nan(sums[1], new_max - old_max)
    uniform_distance = sums[4] + multiply_no_nan(sums[3], new_max - old_max)
    normalizer = rescale_softmax_terms(sums, old_max, new_max)[0]
    return normalizer, sums[1], target_distance, sums[3], uniform_distance, sums[5]


SMOOTHED_SOFTMAX_LOG = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_smoothed_terms,
    compute_loss=compute_smoothed_loss,
    compute_gradient=compute_smoothed_gradient,
    rescale_terms=rescale_smoothed_terms,
)
