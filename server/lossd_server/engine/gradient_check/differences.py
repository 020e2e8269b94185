"""Measures a loss's directional derivative with respect to the scores by finite differences."""

from math import inf, nan
from typing import NamedTuple, Self

import numpy as np

from lossd_server.backends.base import FLOAT64, Backend, LossPass
from lossd_server.backends.context import CallContext
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.linear.blockwise import view_as_3d
from lossd_server.engine.linear.penalty import Penalty
from lossd_server.losses.binary import MIN_DIVISOR

STEP = 2.0**-17
"""Near the cube root of float64's epsilon, which balances rounding and truncation error."""
LARGE_SCORE = 2.0**20
"""Beyond this magnitude the step grows with the scores, which would otherwise absorb it."""
RELATIVE_ROUNDING_ERROR = 2 * float(np.finfo(FLOAT64).eps)


class DerivativeBounds(NamedTuple):
    """The one-sided differences. At a kink, a valid subgradient lies between them."""

    low: float = 0.0
    high: float = 0.0
    rounding_error: float = 0.0

    @classmethod
    def from_values(
        cls, values: list[np.ndarray], step: float, scale: np.ndarray | float, magnitudes: np.ndarray
    ) -> Self:
        """From terms at −step, 0 and +step, which `scale` multiplies and which round as `magnitudes` do."""
        below, centre, above = values
        backward, forward = scale * (centre - below) / step, scale * (above - centre) / step
        low, high = np.minimum(backward, forward).sum(), np.maximum(backward, forward).sum()
        return cls(
            float(low), float(high), float(RELATIVE_ROUNDING_ERROR * (abs(scale) * magnitudes).sum() / step)
        )

    def add_bounds(self, other: "DerivativeBounds") -> "DerivativeBounds":
        return DerivativeBounds(*(left + right for left, right in zip(self, other, strict=True)))


UNBOUNDED = DerivativeBounds(-inf, inf, 0.0)
"""At the edge of a loss's domain, or where its derivative is clamped."""


class FiniteDifferenceEvaluator:
    """Perturbs (rows, D) float64 host `scores`, which are the `rows` of the batch of `loss_pass`."""

    def __init__(
        self, batch: Batch, loss_pass: LossPass, scores: np.ndarray, rows: slice, context: CallContext
    ) -> None:
        self._batch, self._scores, self._context = batch, scores, context
        backend, positions_per_row = batch.backend, scores.shape[1] // batch.layout.convention.class_count
        [loss_pass] = batch.select_rows([loss_pass], rows, positions_per_row, scores.shape[1])
        self._loss_pass = loss_pass
        loss_pass.losses = backend.empty(loss_pass.encoded_labels.shape, FLOAT64)
        self._scale = loss_pass.factor * (1.0 if loss_pass.dzdy is None else backend.to_host(loss_pass.dzdy))
        loss_pass.factor, loss_pass.dzdy = 1.0, None

        # The analytic gradient only shows which scores the loss reads, and how their rounding affects it.
        gradient = np.zeros_like(scores)
        loss_pass.gradient = view_as_3d(batch, gradient) if batch.options.loss.differentiable else None
        self._losses = self._compute_losses()
        loss_pass.gradient = None
        self._is_read = gradient != 0
        weights = 1.0 if loss_pass.weights is None else backend.to_host(loss_pass.weights)
        sensitivity = view_as_3d(batch, np.where(self._is_read, abs(gradient * scores), 0)).sum(axis=(1, 2))
        is_valid = backend.to_host(loss_pass.encoded_labels) >= 0
        self._magnitudes = (abs(self._losses) + sensitivity + weights) * is_valid

    def measure_derivative(self, columns: slice, direction: np.ndarray) -> DerivativeBounds:
        """The derivative as the scores in `columns` move along `direction`."""
        if np.isnan(self._losses).any():
            return DerivativeBounds(nan, nan, nan)
        origin = self._scores[:, columns].copy()
        direction = np.broadcast_to(direction, origin.shape)
        is_moved = self._is_read[:, columns] & (direction != 0)
        step_scale = max(abs(origin).max(initial=0, where=is_moved) / LARGE_SCORE, 1)
        if self._batch.options.loss.for_logits:
            step_scale = np.minimum(origin, 1 - origin).min(initial=1, where=is_moved)
        if step_scale <= 2 * MIN_DIVISOR or np.isinf(self._losses).any():
            return UNBOUNDED
        # The loss varies on the scale of a small `temperature` or `softcap`.
        step_scale *= min(1, self._batch.options.temperature, self._batch.options.constants.softcap)
        step = STEP * step_scale / (abs(direction).max() or 1)
        losses = []
        for offset in (-step, step):
            self._scores[:, columns] = origin + offset * direction
            losses.append(self._compute_losses())
        self._scores[:, columns] = origin
        return DerivativeBounds.from_values(
            [losses[0], self._losses, losses[1]], step, self._scale, self._magnitudes
        )

    def _compute_losses(self) -> np.ndarray:
        backend = self._batch.backend
        self._context.raise_if_cancelled()
        backend.run_passes(view_as_3d(self._batch, self._scores), [self._loss_pass], self._context)
        return backend.to_host(self._loss_pass.losses).copy()


def measure_penalty_derivative(
    penalty: Penalty, weight: float, dzdy: float, host: Backend
) -> DerivativeBounds:
    step = STEP * (abs(weight) or 1)
    values = [
        np.array(penalty.compute_value(np.array([[weight + offset]]), host)) for offset in (-step, 0, step)
    ]
    return DerivativeBounds.from_values(values, step, dzdy, values[1])
