"""Formulas that describe a prediction: probabilities, rankings, accuracy and Brier score."""

from numpy import exp, inf, log, nan, where

from lossd_server.losses.binary import compute_binary_error
from lossd_server.losses.formula import Categorical, ClassElement, Pointwise, RowState, Values
from lossd_server.losses.ranking import (
    compute_argmax,
    compute_argmax_terms,
    compute_rank_terms,
    compute_top_k_error,
    replace_nan_score,
    rescale_argmax_terms,
)
from lossd_server.losses.softmax import (
    compute_odds_terms,
    compute_softmax_terms,
    get_score,
    rescale_odds_terms,
    rescale_softmax_terms,
    subtract_max,
)


def get_first_sum(sums: tuple[Values, ...], row: RowState) -> Values:
    return sums[0]


def get_odds(sums: tuple[Values, ...], row: RowState) -> Values:
    return sums[1]


def compute_probability(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    return terms[0] * (1 / sums[0])


ODDS_AGAINST = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_odds_terms,
    compute_loss=get_odds,
    compute_gradient=compute_probability,
    rescale_terms=rescale_odds_terms,
)
"""For the argmax c as the label: (1 − p[c]) / p[c], which stays accurate as p[c] → 1. Its "gradient" is p."""


def mask_label_score(element: ClassElement, row: RowState) -> Values:
    return where(element.class_index == row.label, -inf, element.score)


def compute_other_exponentials(element: ClassElement, row: RowState) -> tuple[Values]:
    return (exp(mask_label_score(element, row) - row.row_max),)


def compute_log_odds(sums: tuple[Values, ...], row: RowState) -> Values:
    return where(row.row_max == -inf, -inf, log(sums[0]) + (row.row_max - row.target_score))


LOG_ODDS_AGAINST = Categorical(
    compute_max_operand=mask_label_score,
    compute_terms=compute_other_exponentials,
    compute_loss=compute_log_odds,
    rescale_terms=rescale_softmax_terms,
)
"""The logarithm of `ODDS_AGAINST`, which does not underflow."""


def is_ranked_after_label(element: ClassElement, row: RowState) -> Values:
    score, previous = (
        replace_nan_score(element, row),
        where(row.target_score != row.target_score, inf, row.target_score),
    )
    return (score < previous) | ((score == previous) & (element.class_index > row.label))


def mask_earlier_ranks(element: ClassElement, row: RowState) -> Values:
    return where(is_ranked_after_label(element, row), replace_nan_score(element, row), -inf)


def compute_next_argmax_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    return (where(is_ranked_after_label(element, row), compute_argmax_terms(element, row)[0], -inf),)


NEXT_ARGMAX = Categorical(
    compute_max_operand=mask_earlier_ranks,
    compute_terms=compute_next_argmax_terms,
    reduce_op="max",
    compute_loss=compute_argmax,
    rescale_terms=rescale_argmax_terms,
)
"""Its "loss" is the class that ranks directly after the label."""


def compute_checked_argmax_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    return (where(element.score != element.score, inf, compute_argmax_terms(element, row)[0]),)


def compute_checked_argmax(maxima: tuple[Values, ...], row: RowState) -> Values:
    return where(maxima[0] == inf, nan, -maxima[0])


CHECKED_ARGMAX = Categorical(
    compute_max_operand=replace_nan_score,
    compute_terms=compute_checked_argmax_terms,
    reduce_op="max",
    compute_loss=compute_checked_argmax,
    rescale_terms=rescale_argmax_terms,
)
"""`ARGMAX`, but NaN if any score is NaN."""


def compute_accuracy(sums: tuple[Values, ...], row: RowState) -> Values:
    return 1 - compute_top_k_error(sums, row)


def compute_binary_accuracy(score: Values, target: Values, threshold: Values) -> tuple[Values, Values]:
    return 1 - compute_binary_error(score, target, threshold)[0], 0 * target


ACCURACY = Categorical(compute_terms=compute_rank_terms, compute_loss=compute_accuracy)
BINARY_ACCURACY = Pointwise(compute_binary_accuracy)


def count_earlier_tie(element: ClassElement, row: RowState) -> Values:
    return where((element.score == row.target_score) & (element.class_index < row.label), 1.0, 0.0)


def apply_correctness_sign(confidence: Values, earlier_tie_count: Values, row: RowState) -> Values:
    return where((row.target_score == row.row_max) & (earlier_tie_count == 0), 1.0, -1.0) * confidence


def compute_confidence_terms(element: ClassElement, row: RowState) -> tuple[Values, Values]:
    return compute_softmax_terms(element, row)[0], count_earlier_tie(element, row)


def compute_softmax_confidence(sums: tuple[Values, ...], row: RowState) -> Values:
    return apply_correctness_sign(1 / sums[0], sums[1], row)


def rescale_confidence_terms(
    sums: tuple[Values, ...], old_max: Values, new_max: Values
) -> tuple[Values, Values]:
    return rescale_softmax_terms(sums, old_max, new_max)[0], sums[1]


SOFTMAX_CONFIDENCE = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_confidence_terms,
    compute_loss=compute_softmax_confidence,
    rescale_terms=rescale_confidence_terms,
)
"""The highest probability, with its sign bit set if that class is not the label."""


def compute_given_confidence(sums: tuple[Values, ...], row: RowState) -> Values:
    return where(sums[0] != sums[0], nan, apply_correctness_sign(row.row_max, sums[0], row))


def keep_terms(sums: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values]:
    return (sums[0],)


PROBABILITY_CONFIDENCE = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_rank_terms,
    compute_loss=compute_given_confidence,
    rescale_terms=keep_terms,
)
"""`SOFTMAX_CONFIDENCE` for scores that are probabilities."""


def compute_brier_terms(element: ClassElement, row: RowState) -> tuple[Values, Values, Values]:
    shifted_exp, other_exp = compute_odds_terms(element, row)
    return shifted_exp, other_exp, other_exp * other_exp


def compute_softmax_brier(sums: tuple[Values, ...], row: RowState) -> Values:
    """Σ (p − one_hot)², with 1 − p[c] as the sum of the other probabilities, which avoids cancellation."""
    return (sums[1] * sums[1] + sums[2]) / (sums[0] * sums[0])


def rescale_brier_terms(sums: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values, ...]:
    factor = exp(subtract_max(old_max, new_max))
    return sums[0] * factor, sums[1] * factor, sums[2] * factor * factor


SOFTMAX_BRIER = Categorical(
    compute_max_operand=get_score,
    compute_terms=compute_brier_terms,
    compute_loss=compute_softmax_brier,
    rescale_terms=rescale_brier_terms,
)


def compute_squared_error_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    """NaN for a score outside [0, 1]. The engine then rejects the input."""
    error = element.score - element.target
    return (where((element.score >= 0) & (element.score <= 1), error * error, nan),)


PROBABILITY_BRIER = Categorical(compute_terms=compute_squared_error_terms, compute_loss=get_first_sum)
