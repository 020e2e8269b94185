"""The second derivatives of a loss with respect to the scores, derived from its gradient kernel."""

from dataclasses import replace
from math import inf, sqrt
from typing import NamedTuple

from lossd_server.backends.base import Array, LossPass
from lossd_server.engine.linear.blockwise import view_as_3d
from lossd_server.engine.training.objective import Objective
from lossd_server.losses.modifiers import select_transform
from lossd_server.losses.softmax import SOFTMAX_LOG

PAIRWISE_LOSSES = "svm", "squaredsvm"
"""These add up functions of x[j] − x[c], for the target class c."""


class Curvature(NamedTuple):
    """A row's Hessian is `diagonal` on the diagonal, and −(left · rightᵀ + right · leftᵀ) elsewhere.

    Each array is (rows, D). An attribute loss has only the diagonal, and a softmax has `right` is `left`.
    """

    diagonal: Array
    left: Array | None = None
    right: Array | None = None


def compute_curvature(
    objective: Objective, parameters: Array, rows: slice | Array, *, as_bound: bool = False
) -> Curvature:
    """The curvature of some rows. It is approximate for soft labels, and for a loss that is not convex.

    With `as_bound`, only the diagonal is valid, and a softmax's p(1 − p) may be replaced by |p − one-hot|.
    That is faster, and a misclassified row, whose curvature is about to grow, then causes no long step.
    """
    runner, loss, xp = objective.runner, objective.batch.options.loss, objective.runner.backend.xp
    scores = runner.multiply(objective.features[rows], objective.convert_to_weight(parameters))
    loss_pass = objective.select_loss_pass(rows)
    loss_pass.factor /= objective.smoothing or 1

    def compute_gradient(loss_pass: LossPass, scores: Array) -> Array:
        """Overwrites `scores`."""
        view = view_as_3d(objective.batch, scores)
        runner.backend.enqueue_passes(view, [replace(loss_pass, gradient=view)], runner.history.context)
        return scores

    def differentiate_gradient(direction: Array) -> Array:
        """The magnitude of a central difference. The squared hinge bends more sharply than a softplus."""
        step = 0.01 * abs(loss_pass.hyperparameter or 1) if loss.name == "squaredsvm" else 0.25
        difference = compute_gradient(loss_pass, scores + step * direction)
        difference -= compute_gradient(loss_pass, scores - step * direction)
        return abs(difference) / (2 * step)

    if not loss.categorical:
        return Curvature(differentiate_gradient(1.0))
    targets = xp.arange(len(scores)), loss_pass.encoded_labels
    if loss.name in PAIRWISE_LOSSES:
        one_hot = xp.zeros_like(scores)
        one_hot[targets] = 1
        diagonal = differentiate_gradient(one_hot)
        return Curvature(diagonal, diagonal * (1 - one_hot), one_hot)

    constants = loss_pass.constants
    if transform := select_transform(constants):
        scores = transform(scores, constants.softcap, constants.temperature)
    formula = loss_pass.formula if objective.smoothing else SOFTMAX_LOG
    probabilities = compute_gradient(LossPass(formula, loss_pass.hyperparameter, targets[1]), scores)
    complements = -probabilities[targets]
    weights = _compute_row_weights(loss_pass, xp.full_like(complements, loss_pass.factor))
    if loss.name == "focal":
        weights *= (1 + loss_pass.hyperparameter) * abs(complements) ** loss_pass.hyperparameter
    roots = xp.sqrt(weights[:, None]) / constants.temperature
    if as_bound and loss_pass.soft_labels is None:
        xp.abs(probabilities, out=probabilities)
        probabilities *= roots * roots
        return Curvature(probabilities)
    probabilities[targets] += 1
    # Under a z-loss or a soft cap, adding one number to all scores has some curvature too.
    coupling = max(1 - 2 * constants.z_loss - 0.01 * (constants.softcap < inf), 0)
    probabilities *= roots
    diagonal = abs(roots - coupling * probabilities)
    diagonal *= probabilities
    probabilities *= sqrt(coupling / 2)
    return Curvature(diagonal, probabilities, probabilities)


def _compute_row_weights(loss_pass: LossPass, weights: Array) -> Array:
    """Multiplies `weights` by each row's weight and by the mass of its label."""
    class_weights, soft_labels = loss_pass.class_weights, loss_pass.soft_labels
    if loss_pass.weights is not None:
        weights *= loss_pass.weights
    if soft_labels is not None:
        weights *= (soft_labels[..., 0] * (1 if class_weights is None else class_weights)).sum(axis=1)
    elif class_weights is not None:
        smoothing = loss_pass.hyperparameter
        weights *= (1 - smoothing) * class_weights[
            loss_pass.encoded_labels
        ] + smoothing * class_weights.mean()
    return weights
