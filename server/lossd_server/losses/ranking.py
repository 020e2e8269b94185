"""Top-k error and argmax. Of two classes with equal scores, the lower index ranks first."""

from numpy import inf, nan, where

from lossd_server.losses.formula import Categorical, ClassElement, RowState, Values


def compute_rank_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    """1 if this class ranks before the target class. The sum is the target's rank, so no sort is needed."""
    ranks_before = (element.score > row.target_score) | (
        (element.score == row.target_score) & (element.class_index < row.label)
    )
    return (where(element.score != element.score, nan, where(ranks_before, 1.0, 0.0)),)


def compute_top_k_error(sums: tuple[Values, ...], row: RowState) -> Values:
    """1 if at least k classes rank before the target class. `row.hyperparameter` is k."""
    rank = sums[0]
    return where(rank != rank, nan, where(rank >= row.hyperparameter, 1.0, 0.0))


TOP_K_ERROR = Categorical(compute_terms=compute_rank_terms, compute_loss=compute_top_k_error)


def replace_nan_score(element: ClassElement, row: RowState) -> Values:
    """The score, with NaN ranked as +∞."""
    return where(element.score != element.score, inf, element.score)


def compute_argmax_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    """A term whose maximum is minus the index of the first class that attains `row.row_max`."""
    return (where(replace_nan_score(element, row) == row.row_max, -element.class_index, -inf),)


def compute_argmax(maxima: tuple[Values, ...], row: RowState) -> Values:
    return -maxima[0]


def rescale_argmax_terms(maxima: tuple[Values, ...], old_max: Values, new_max: Values) -> tuple[Values]:
    """Discards a segment's argmax if the row has a higher maximum. ∞, which marks a NaN, is kept."""
    return (where((old_max == new_max) | (maxima[0] == inf), maxima[0], -inf),)


ARGMAX = Categorical(
    compute_max_operand=replace_nan_score,
    compute_terms=compute_argmax_terms,
    reduce_op="max",
    compute_loss=compute_argmax,
    rescale_terms=rescale_argmax_terms,
)
"""Its "loss" is the predicted class."""
