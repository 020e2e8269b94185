"""Multiclass hinge losses of scores x and a target class c. `row.hyperparameter` is the margin.

References:
    `SVM`: Weston and Watkins, "Support Vector Machines for Multi-Class Pattern Recognition" (1999).
    `STRUCTURED_HINGE`: Crammer and Singer, "On the Algorithmic Implementation of Multiclass Kernel-based
        Vector Machines" (2001).
"""

from numpy import inf, nan, where

from lossd_server.losses.binary import clamp_nonnegative
from lossd_server.losses.formula import Categorical, ClassElement, RowState, Values
from lossd_server.losses.ranking import rescale_argmax_terms


def mask_target_score(element: ClassElement, row: RowState) -> Values:
    return where(element.class_index == row.label, -inf, element.score)


def compute_margin_violation(score: Values, row: RowState) -> Values:
    """score − x[c] + margin. Subtracting first preserves the margin when both scores are large."""
    return (score - row.target_score) + row.hyperparameter


def compute_class_hinge(element: ClassElement, row: RowState) -> Values:
    """max(0, x[j] − x[c] + margin), or 0 for the target class and for a masked class."""
    score = mask_target_score(element, row)
    return where(score == -inf, 0.0, clamp_nonnegative(compute_margin_violation(score, row)))


def compute_svm_terms(element: ClassElement, row: RowState) -> tuple[Values, Values]:
    """The derivative and the value of one class's hinge."""
    hinge = compute_class_hinge(element, row)
    return where(hinge > 0, 1.0, 0.0), hinge


def compute_squared_svm_terms(element: ClassElement, row: RowState) -> tuple[Values, Values]:
    """The derivative and the value of one class's squared hinge."""
    hinge = compute_class_hinge(element, row)
    return 2 * hinge, hinge * hinge


def compute_svm_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """The sum of the hinges. If x[c] is −∞ or NaN and all other classes are masked, it is NaN, not 0."""
    loss = sums[1]
    return where((loss > 0) | (row.target_score > -inf), loss, nan)


def compute_svm_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """The derivative of this class's hinge or, for the target class, minus the sum of those derivatives."""
    return where(element.class_index == row.label, -sums[0], terms[0])


SVM = Categorical(
    compute_terms=compute_svm_terms, compute_loss=compute_svm_loss, compute_gradient=compute_svm_gradient
)
SQUARED_SVM = Categorical(
    compute_terms=compute_squared_svm_terms,
    compute_loss=compute_svm_loss,
    compute_gradient=compute_svm_gradient,
)


def compute_structured_hinge_terms(element: ClassElement, row: RowState) -> tuple[Values]:
    """A term whose maximum is minus the index of the first best non-target class, or ∞ if a score is NaN."""
    is_best = (element.score == row.row_max) & (element.class_index != row.label)
    return (where(element.score != element.score, inf, where(is_best, -element.class_index, -inf)),)


def compute_structured_hinge_loss(maxima: tuple[Values, ...], row: RowState) -> Values:
    """max(0, margin − x[c] + the maximum of x[j] over j ≠ c)."""
    return where(maxima[0] == inf, nan, clamp_nonnegative(compute_margin_violation(row.row_max, row)))


def compute_structured_hinge_gradient(
    terms: tuple[Values, ...], maxima: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """If the margin is violated: +1 for the best non-target class, and −1 for the target class."""
    derivative = where(compute_margin_violation(row.row_max, row) > 0, 1.0, 0.0)
    is_best = element.class_index == -maxima[0]
    return where(is_best, derivative, where(element.class_index == row.label, 0 - derivative, 0.0))


STRUCTURED_HINGE = Categorical(
    compute_max_operand=mask_target_score,
    compute_terms=compute_structured_hinge_terms,
    reduce_op="max",
    compute_loss=compute_structured_hinge_loss,
    compute_gradient=compute_structured_hinge_gradient,
    rescale_terms=rescale_argmax_terms,
)
