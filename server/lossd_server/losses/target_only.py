"""Categorical losses that apply a binary loss, with a positive label, to the target score x[c] alone."""

from numpy import where

from lossd_server.losses.binary import compute_binary_log, compute_hinge
from lossd_server.losses.formula import Categorical, ClassElement, RowState, Values


def make_positive_target(row: RowState) -> Values:
    """1, with the shape and dtype of `row.label`. The formula language has no `ones_like`."""
    return 0 * row.label + 1


def compute_log_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """Negative log-likelihood of probabilities: −log x[c]."""
    return compute_binary_log(row.target_score, make_positive_target(row), row.hyperparameter)[0]


def compute_log_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    is_target = element.class_index == row.label
    derivative = compute_binary_log(row.target_score, make_positive_target(row), row.hyperparameter)[1]
    return where(is_target, derivative, 0.0)


def compute_target_hinge_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """max(0, margin − x[c])."""
    return compute_hinge(row.target_score, make_positive_target(row), row.hyperparameter)[0]


def compute_target_hinge_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    is_target = element.class_index == row.label
    derivative = compute_hinge(row.target_score, make_positive_target(row), row.hyperparameter)[1]
    return where(is_target, derivative, 0.0)


LOG = Categorical(compute_loss=compute_log_loss, compute_gradient=compute_log_gradient)
TARGET_HINGE = Categorical(
    compute_loss=compute_target_hinge_loss, compute_gradient=compute_target_hinge_gradient
)
