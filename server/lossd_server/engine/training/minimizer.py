"""The iterations of L-BFGS on a differentiable loss: when to rebuild the preconditioner, and when to stop."""

from collections.abc import Callable
from functools import partial
from math import inf, sqrt

from lossd_server.backends.base import FLOAT32, Array
from lossd_server.engine.training.lbfgs import LbfgsMemory, constrain_to_orthant, search_line
from lossd_server.engine.training.objective import Iterate, Objective, estimate_row_cost
from lossd_server.engine.training.preconditioners import (
    CovariancePreconditioner,
    DiagonalPreconditioner,
    HessianPreconditioner,
    Moments,
)

RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-6
MIN_REFERENCE_VALUE = ABSOLUTE_TOLERANCE / RELATIVE_TOLERANCE
"""A smaller objective has the tolerance of this one."""
MAX_ITERATIONS = 10_000
LONG_RUN_ITERATIONS = 500
MAX_FAILURES = 10
"""The number of times that a new preconditioner may fail to give a step, each time with more damping."""
CALL_COST = 1 << 22
"""The Python code of an iteration takes about as long as this many multiplications."""
PARAMETER_COST = 200
"""So does the update of one parameter."""
MAX_DAMPING_FACTOR, MIN_DAMPING_FACTOR = 0.1, 1e-9
"""The damping is a factor times the gradient's norm, as in Mishchenko, "Regularized Newton method with global
O(1/k²) convergence" (2023). Without a penalty, it also steers towards a head of small norm."""


class Minimizer:
    """Keeps its curvature estimates from one call of `minimize` to the next.

    A preconditioner is built once the iterations have cost about as much as it will. So an easy problem never
    pays for the Hessian, and a hard one soon gets Newton steps. Costs are counted and not timed, so a fit is
    reproducible.

    Attributes:
        total_cost: Of all iterations, in multiplications.
    """

    def __init__(self, objective: Objective, parameter_count: int, outlier_ratio: float) -> None:
        self.iteration_count, self.total_cost = 0, 0.0
        self._xp = objective.runner.backend.xp
        self._memory = LbfgsMemory(parameter_count, objective.runner.backend)
        self._preconditioner: DiagonalPreconditioner
        self._scale = 1.0
        # Columns are scaled by their outliers, so the other rows' curvature is smaller by this factor.
        unit = min(max(30 / outlier_ratio, 1e-20), 1) ** 2
        self._damping_factor, self._min_damping_factor = unit * MAX_DAMPING_FACTOR, unit * MIN_DAMPING_FACTOR
        self._has_backtracked, self._step_length = False, 1.0
        self._cost_at_update, self._value_at_update = 0.0, inf
        self._is_free: Array | None = None

    @property
    def is_accurate(self) -> bool:
        """Whether neither rounding nor damping hid any curvature from the latest preconditioner."""
        return self._value_at_update == inf or self._preconditioner.is_accurate

    def discard_curvature(self) -> None:
        self._value_at_update = inf

    def minimize(
        self,
        objective: Objective,
        iterate: Iterate,
        tolerance: float,
        on_iterate: Callable[[Iterate], None],
        max_iterations: int = MAX_ITERATIONS,
    ) -> tuple[Iterate, bool]:
        """The last iterate, and whether it seems within a relative `tolerance` of the minimum.

        That takes a small predicted decrease, a small actual one over the last fifth of the iterations, and a
        preconditioner that is recent and all but undamped.
        """
        values, failure_count, predicted, allowed = [iterate.value], 0, inf, 0.0
        last_iteration = min(self.iteration_count + max_iterations, MAX_ITERATIONS)
        iteration_cost = CALL_COST + PARAMETER_COST * iterate.parameters.size
        iteration_cost += len(objective.features) * estimate_row_cost(*iterate.parameters.shape)
        has_kinks = objective.l1 is not None or objective.batch.options.loss.option == "margin"
        while iterate.value > ABSOLUTE_TOLERANCE and self.iteration_count < last_iteration:
            gradient = objective.compute_pseudo_gradient(iterate)
            is_restart = self._value_at_update == inf
            # A fit that is about to end would not repay a new preconditioner.
            if is_restart or not (len(values) < 20 and predicted < 2 * allowed):
                self._update_preconditioner(objective, iterate, gradient, iteration_cost)
            direction = self._compute_direction(objective, iterate.parameters, gradient)
            predicted = -float(self._xp.vdot(gradient, direction)) / 2
            window = len(values) // 5 + 1
            recent = values[-1 - window] - iterate.value if len(values) > window else inf
            allowed = tolerance * max(iterate.value, MIN_REFERENCE_VALUE)
            # Over so many iterations, the progress is a better estimate than the curvature. OWL-QN may stall.
            is_long = len(values) > LONG_RUN_ITERATIONS and objective.l1 is None
            if is_long and values[len(values) // 2] - iterate.value <= allowed / 2:
                return iterate, True
            if has_kinks:
                # If the loss is small beside the penalty, a kink is near, and predictions hold only up to it.
                allowed *= max(iterate.loss / iterate.value, 1e-6)
            is_slow = recent * min(1 + len(values) / 30, 5) <= allowed
            is_newton = isinstance(self._preconditioner, HessianPreconditioner) and not has_kinks
            following = None
            if predicted > allowed / (10 if is_slow else 20 if is_newton else 100):
                following = self._take_step(objective, iterate, gradient, direction)
                is_stationary = following is None and is_restart and predicted <= 10 * allowed
            else:
                is_stationary = predicted >= 0 and self._value_at_update - iterate.value <= 200 * allowed
            if following is not None:
                iterate = following
                values.append(iterate.value)
                self.iteration_count += 1
                self.total_cost += iteration_cost
                on_iterate(iterate)
                continue
            if is_stationary:
                if self.is_accurate or self._damping_factor <= self._min_damping_factor:
                    return iterate, True
                self._damping_factor = self._min_damping_factor
            elif is_restart:
                failure_count += 1
                if failure_count > MAX_FAILURES:
                    break
                self._damping_factor = min(1000 * self._damping_factor, MAX_DAMPING_FACTOR)
            self.discard_curvature()
        return iterate, iterate.value <= ABSOLUTE_TOLERANCE

    def _update_preconditioner(
        self, objective: Objective, iterate: Iterate, gradient: Array, iteration_cost: float
    ) -> None:
        """Builds the best preconditioner that the iterations so far justify, if one is due."""
        is_restart, spent = self._value_at_update == inf, self.total_cost - self._cost_at_update
        if not is_restart and spent < 2 * iteration_cost:
            return
        parameters = iterate.parameters
        size = int(objective.find_support(parameters).sum())
        kind, cost = DiagonalPreconditioner, 0.0
        covariance_cost = CovariancePreconditioner.estimate_cost(*objective.features.shape)
        # The inverse of a covariance says little about that of a small part of it.
        if covariance_cost <= self.total_cost + 20 * iteration_cost and 2 * size > parameters.size:
            kind, cost = CovariancePreconditioner, covariance_cost
        hessian_cost = HessianPreconditioner.estimate_cost(len(objective.features), size)
        if hessian_cost <= self.total_cost / 2 + iteration_cost:
            kind, cost = HessianPreconditioner, hessian_cost
        cost += 2 * iteration_cost
        # The curvature changes little while the objective does.
        if kind is not HessianPreconditioner and iterate.value > 0.75 * self._value_at_update:
            cost *= 4
        if not is_restart:
            if spent < cost:
                return
            factor = self._damping_factor * (4 if self._has_backtracked else 0.25)
            self._damping_factor = min(max(factor, self._min_damping_factor), MAX_DAMPING_FACTOR)
        gradient_norm = sqrt(float(self._xp.vdot(gradient, gradient)) / len(parameters))
        damping = self._damping_factor * gradient_norm
        self._preconditioner = None  # type: ignore[assignment]  # Frees its memory first.
        self._preconditioner = kind(Moments(objective, parameters), damping)
        # After a large decrease, the pairs describe a curvature that no longer holds.
        if kind is HessianPreconditioner or iterate.value < 0.3 * self._value_at_update:
            self._memory.clear()
            self._scale = 1.0
        self._cost_at_update, self._value_at_update = self.total_cost, iterate.value
        self._has_backtracked = False

    def _compute_direction(self, objective: Objective, parameters: Array, gradient: Array) -> Array:
        if objective.l1 is None:
            return -self._memory.apply_inverse(gradient, self._precondition)
        is_nonzero = objective.find_support(parameters)
        self._is_free = is_nonzero | (gradient != 0)
        apply_inverse = partial(self._memory.apply_inverse, precondition=self._precondition)
        direction = -apply_inverse(gradient)
        # The line search's projection is cheaper, but it stalls if the columns are strongly correlated.
        if isinstance(self._preconditioner, HessianPreconditioner) and self._step_length < 0.5:
            signs = self._xp.sign(self._xp.where(is_nonzero, parameters, -gradient)) * (objective.l1 > 0)
            direction = constrain_to_orthant(
                parameters, direction, signs, apply_inverse, objective.runner.backend
            )
        # A weight may leave 0 only downhill.
        return direction * (is_nonzero | (direction * gradient < 0))

    def _take_step(
        self, objective: Objective, iterate: Iterate, gradient: Array, direction: Array
    ) -> Iterate | None:
        """The next iterate, or None if no step along `direction` makes progress."""
        following, length = search_line(objective, iterate, gradient, direction)
        self._step_length = length
        if following is None:
            return None
        # Only float64 resolves the gradient where the value no longer changes.
        if following.value >= iterate.value and (length < 1 or objective.features.dtype == FLOAT32):
            return None
        self._has_backtracked |= length < 0.5
        change = following.gradient - iterate.gradient
        curvature = self._memory.add_pair(following.parameters - iterate.parameters, change)
        if curvature and not isinstance(self._preconditioner, HessianPreconditioner):
            product = float(self._xp.vdot(change, self._precondition(change)))
            self._scale *= curvature / product if product > 0 else 1
        return following

    def _precondition(self, gradient: Array) -> Array:
        step = self._preconditioner.apply(gradient, self._is_free)
        step *= self._scale
        return step
