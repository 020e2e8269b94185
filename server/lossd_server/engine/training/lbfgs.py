"""Preconditioned L-BFGS, and its orthant-wise form for an l1 penalty.

References:
    Byrd, Nocedal and Schnabel, "Representations of quasi-Newton matrices and their use in limited memory
        methods" (1994).
    Andrew and Gao, "Scalable training of L1-regularized log-linear models" (2007).
"""

from collections.abc import Callable
from math import inf, sqrt

import numpy as np

from lossd_server.backends.base import FLOAT64, Array, Backend
from lossd_server.engine.training.objective import Iterate, Objective

MEMORY_LENGTH = 12
MAX_TRIALS = 30
SUFFICIENT_DECREASE, SUFFICIENT_FLATTENING = 1e-4, 0.9
"""The constants of the Wolfe conditions."""


class LbfgsMemory:
    """The latest steps and gradient changes, in ring buffers.

    Each loop of the two-loop recursion is a triangular solve, so it takes three products whatever the length.
    """

    def __init__(self, parameter_count: int, backend: Backend) -> None:
        self._backend = backend
        self._steps, self._changes = backend.xp.zeros((2, MEMORY_LENGTH, parameter_count), FLOAT64)
        self._inverse = backend.xp.zeros((MEMORY_LENGTH, MEMORY_LENGTH))
        """The inverse of the matrix of step[i] · change[j], for i no newer than j."""
        self._curvatures = backend.xp.zeros(MEMORY_LENGTH)
        self.pair_count = 0

    def clear(self) -> None:
        self._inverse[...], self.pair_count = 0, 0

    def add_pair(self, step: Array, change: Array) -> float:
        """Replaces the oldest pair, and returns the curvature step · change, or 0 if that is not positive."""
        curvature = float(self._backend.xp.vdot(step, change))
        if 1e-200 < curvature < inf:
            index, inverse = self.pair_count % MEMORY_LENGTH, self._inverse
            self._steps[index], self._changes[index] = step.ravel(), change.ravel()
            inverse[index], inverse[:, index] = 0, 0
            inverse[:, index] = inverse @ (self._steps @ self._changes[index]) / -curvature
            inverse[index, index], self._curvatures[index] = 1 / curvature, curvature
            self.pair_count += 1
            return curvature
        return 0.0

    def apply_inverse(self, gradient: Array, precondition: Callable[[Array], Array]) -> Array:
        """Multiplies `gradient` by the inverse Hessian that the pairs make of `precondition`."""
        if not self.pair_count:
            return precondition(gradient)
        coefficients = self._inverse @ (self._steps @ gradient.ravel())
        result = precondition(gradient - (coefficients @ self._changes).reshape(gradient.shape))
        corrections = (self._curvatures * coefficients - self._changes @ result.ravel()) @ self._inverse
        result += (corrections @ self._steps).reshape(gradient.shape)
        return result


def constrain_to_orthant(
    parameters: Array,
    direction: Array,
    signs: Array,
    apply_inverse: Callable[[Array], Array],
    backend: Backend,
) -> Array:
    """Bends a Newton `direction` so that no parameter leaves the side of 0 that its nonzero sign gives.

    This is the inner loop of Lawson and Hanson's NNLS: move until a parameter reaches 0, hold it there, and
    take the Newton direction of the others, which is a Schur complement of `apply_inverse`.
    """
    xp, shape = backend.xp, parameters.shape
    position, direction, signs = parameters.flatten(), direction.flatten(), signs.flatten()
    factor = backend.empty((count_held_parameters(position.size), position.size), FLOAT64)
    is_movable = xp.ones(position.size, bool)
    for count in range(len(factor)):
        lengths = xp.where(direction * signs < 0, -position / direction, inf)
        index = int(lengths.argmin())
        length = max(float(lengths[index]), 0)
        if length >= 1:
            break
        unit = xp.zeros_like(position)
        unit[index] = 1
        column = apply_inverse(unit.reshape(shape)).ravel() - factor[:count, index] @ factor[:count]
        if not (pivot := float(column[index])) > 0:
            break
        position += length * direction
        direction = (1 - length) * (direction - column * (direction[index] / pivot))
        position[index], is_movable[index], factor[count] = 0, False, column / sqrt(pivot)
        direction *= is_movable
    return (position - parameters.ravel() + direction).reshape(shape)


def count_held_parameters(parameter_count: int) -> int:
    """The most that `constrain_to_orthant` holds at 0. The line search stops any others there."""
    return min(parameter_count, 256, (1 << 22) // parameter_count)


def search_line(
    objective: Objective, start: Iterate, gradient: Array, direction: Array
) -> tuple[Iterate | None, float]:
    """An iterate along `direction` that meets the Wolfe conditions, or the best found, and its step length.

    `gradient` is the pseudo-gradient at `start`. Under an l1 penalty, a weight stops at 0 instead of
    changing its sign.
    """
    xp = objective.runner.backend.xp
    slope = float(xp.vdot(gradient, direction))
    rounding = 4 * float(np.finfo(objective.features.dtype).eps) * start.value + 1e-15
    best, length, lower, upper = None, 1.0, 0.0, inf
    for _ in range(MAX_TRIALS):
        parameters = start.parameters + length * direction
        if objective.l1 is not None:
            parameters[(parameters * start.parameters * objective.l1) < 0] = 0
        trial = objective.evaluate(parameters)
        if trial.value <= (best or start).value + SUFFICIENT_DECREASE * (length - lower) * slope + rounding:
            best, lower = trial, length
            step = parameters - start.parameters
            final_slope = float(xp.vdot(objective.compute_pseudo_gradient(trial), step)) / length
            if final_slope >= SUFFICIENT_FLATTENING * slope or upper < 1.5 * lower:
                break
            length = min(4 * length, (length + upper) / 2)
        elif best is not None and upper == inf:
            break
        else:
            # The minimum of the parabola through both values, with the initial slope.
            upper, excess = length, trial.value - start.value - slope * length
            fraction = -slope * length / (2 * excess) if 0 < excess < inf else 0
            length = (lower + upper) / 2 if best else length * min(max(fraction, 0.05), 0.5)
    return best, lower
