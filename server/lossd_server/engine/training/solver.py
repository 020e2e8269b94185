"""Trains a head until it converges: chooses the precision and the start, and smooths the hinge losses."""

from collections.abc import Callable
from dataclasses import replace
from math import inf, isfinite, log

import numpy as np

from lossd import InvalidInput
from lossd_server.backends.base import FLOAT32, FLOAT64, Array
from lossd_server.engine.linear.head import Head
from lossd_server.engine.training.config import FitConfig
from lossd_server.engine.training.dataset import TrainingDataset
from lossd_server.engine.training.design import Design
from lossd_server.engine.training.minimizer import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE, Minimizer
from lossd_server.engine.training.objective import Iterate, Objective, build_objective
from lossd_server.engine.training.row_blocks import BlockRunner

HINGE_RELATIVE_TOLERANCE, HINGE_ABSOLUTE_TOLERANCE = 1e-2, 1e-4
MAX_SMOOTHING_STAGES = 20
NEGLIGIBLE_COST = 1 << 30
"""Until its iterations have taken this many multiplications, a hinge is solved beyond its tolerance."""
MAX_POLISHED_SIZE = 6000
"""Up to this many rows times parameters, a differentiable loss is minimised to the precision of float64."""
MIN_FLOAT32_SIZE = 1 << 16
"""Below this many rows times parameters, float32 saves no time."""
MAX_FLOAT32_OUTLIER_RATIO = 300
MAX_WIDENED_VALUES = 1 << 25
"""More float32 features than this are never copied to float64."""
MAX_SEPARABLE_RATIO = 10
"""With more rows than this for each parameter, the choice among separating heads matters little."""
RIDGE_PATH = 1e-3, 1e-4, 1e-5, 1e-6
WARM_START_ROWS_PER_PARAMETER = 20
MIN_WARM_START_STRIDE, MAX_WARM_START_STRIDE = 6, 16


class Solver:
    """Calls `record_epoch` after each iteration with the objective, the error rate and a getter of the head.

    These are of the best head so far, which is also the one that `solve` returns.
    """

    def __init__(
        self,
        config: FitConfig,
        dataset: TrainingDataset,
        runner: BlockRunner,
        record_epoch: Callable[[float, float, Callable[[], Head]], None],
    ) -> None:
        self._config, self._dataset, self._runner, self._record_epoch = config, dataset, runner, record_epoch
        self._design = Design(dataset, config.penalty, runner)
        # An outlier's curvature hides the other rows' gradient, until it has been fitted that closely.
        self._tolerance = RELATIVE_TOLERANCE * min(max(100 / self._design.outlier_ratio, 1e-7), 1) ** 1.5
        self._best: Iterate
        self._best_value = inf

    def solve(self, init: Head) -> tuple[Head, bool]:
        """The head, and whether it has converged."""
        parameters = self._design.convert_to_parameters(init)
        is_hinge = self._config.options.loss.piecewise_linear
        solve_objective = self._solve_hinge if is_hinge else self._solve_smooth
        for dtype in self._choose_dtypes(parameters.size):
            objective = build_objective(self._dataset, self._design, dtype, self._runner)
            minimizer = Minimizer(objective, parameters.size, self._design.outlier_ratio)
            converged = solve_objective(objective, minimizer, parameters)
            parameters = self._best.parameters
            if converged and minimizer.is_accurate:
                break
            del objective, minimizer  # Frees the design matrix before the next one is built.
        return self._build_head(), converged

    def _choose_dtypes(self, parameter_count: int) -> list[np.dtype]:
        """float32 halves the time of a pass. float64 takes over if it turns out to be too coarse."""
        dataset, design = self._dataset, self._design
        row_count = len(dataset.active_rows)
        if choose_widest_dtype(dataset.batch.compute_dtype, row_count * design.column_count) == FLOAT32:
            return [FLOAT32]
        has_margin = self._config.options.loss.option == "margin"
        is_small = row_count * parameter_count < MIN_FLOAT32_SIZE
        if has_margin or is_small or design.outlier_ratio > MAX_FLOAT32_OUTLIER_RATIO:
            return [FLOAT64]
        return [FLOAT32, FLOAT64]

    def _solve_smooth(self, objective: Objective, minimizer: Minimizer, parameters: Array) -> bool:
        iterate = self._warm_start(objective, minimizer, parameters) or self._start(objective, parameters)
        if not any(self._config.penalty) and len(objective.features) < MAX_SEPARABLE_RATIO * parameters.size:
            iterate = self._follow_ridge_path(objective, minimizer, iterate)
        iterate, converged = minimizer.minimize(objective, iterate, self._tolerance, self._record_iterate)
        if len(objective.features) * parameters.size <= MAX_POLISHED_SIZE:
            minimizer.minimize(objective, iterate, 1e-18, self._record_iterate, max_iterations=20)
        return converged

    def _solve_hinge(self, objective: Objective, minimizer: Minimizer, parameters: Array) -> bool:
        """Narrows the smoothing until a lower bound on the minimum is within the tolerance.

        At the minimiser for width τ, the loss's derivatives are feasible dual variables, whose dual objective
        is value − τ · d(value)/dτ. The value is convex in τ, so a forward difference errs downwards.
        """
        smoothing = abs(objective.loss_pass.hyperparameter) or 1.0
        iterate, lower_bound = self._start(replace(objective, smoothing=smoothing), parameters), 0.0
        for _ in range(MAX_SMOOTHING_STAGES):
            gap = self._best_value - lower_bound
            # The other half of the tolerance is for the error of the minimiser.
            converged = 2 * gap <= max(HINGE_RELATIVE_TOLERANCE * self._best_value, HINGE_ABSOLUTE_TOLERANCE)
            is_tight = 2 * gap <= max(RELATIVE_TOLERANCE * self._best_value, ABSOLUTE_TOLERANCE)
            if is_tight or (converged and minimizer.total_cost > NEGLIGIBLE_COST):
                break
            objective = replace(objective, smoothing=smoothing)
            minimizer.discard_curvature()
            iterate, is_solved = minimizer.minimize(
                objective,
                objective.evaluate(iterate.parameters),
                3 * self._tolerance,
                self._record_iterate,
            )
            if not is_solved:
                break
            widened = replace(objective, smoothing=1.05 * smoothing).evaluate(iterate.parameters)
            lower_bound = max(iterate.value - (widened.value - iterate.value) / 0.05, 0)
            smoothing /= 4
        return converged

    def _follow_ridge_path(self, objective: Objective, minimizer: Minimizer, iterate: Iterate) -> Iterate:
        """Fits under a vanishing l2 penalty, and scales up the first head that makes no error.

        Without a penalty, any head that separates the rows approaches the infimum as it grows. This one has a
        wide margin, where Newton steps would give one that depends on rare and weak features.
        """
        is_weight = self._runner.backend.xp.arange(self._design.column_count) < self._design.column_count - 1
        for strength in RIDGE_PATH:
            if iterate.error == 0:
                break
            ridge = replace(objective, weight_decay=strength * is_weight)
            minimizer.discard_curvature()
            iterate, _ = minimizer.minimize(
                ridge,
                ridge.evaluate(iterate.parameters),
                0.02,
                lambda iterate: self._record_iterate(iterate._replace(exact_value=iterate.loss)),
                max_iterations=30,
            )
            if iterate.loss > 0.9 * iterate.value:
                break
        minimizer.discard_curvature()
        iterate = objective.evaluate(self._best.parameters)
        while iterate.error == 0 and iterate.value > ABSOLUTE_TOLERANCE:
            if not (scaled := objective.evaluate(2 * iterate.parameters)).value < iterate.value:
                break
            self._record_iterate(iterate := scaled)
        return iterate

    def _warm_start(self, objective: Objective, minimizer: Minimizer, parameters: Array) -> Iterate | None:
        """The minimiser for a sample of many rows, unless there is an initial head or the sample misleads."""
        stride = len(objective.features) // (WARM_START_ROWS_PER_PARAMETER * parameters.size)
        if stride < MIN_WARM_START_STRIDE or parameters.any():
            return None
        sample = objective.select_rows(min(stride, MAX_WARM_START_STRIDE))
        estimate, _ = minimizer.minimize(
            sample, sample.evaluate(parameters), 1e-2, lambda _: None, max_iterations=30
        )
        iterate = objective.evaluate(estimate.parameters)
        if not iterate.value < 1.5 * estimate.value:
            minimizer.discard_curvature()
            return None
        self._record_iterate(iterate)
        return iterate

    def _start(self, objective: Objective, parameters: Array) -> Iterate:
        """The better of `parameters` and zeros."""
        iterate = objective.evaluate(self._runner.backend.xp.zeros_like(parameters))
        if not isfinite(iterate.value):
            raise InvalidInput(
                f"the loss of a head of zeros is {iterate.value}. Scale the weights or the margin down"
            )
        if parameters.any() and (initial := objective.evaluate(parameters)).exact_value < iterate.exact_value:
            iterate = initial
        self._record_iterate(iterate)
        return iterate

    def _record_iterate(self, iterate: Iterate) -> None:
        decrease, history = self._best_value - iterate.exact_value, self._runner.history
        # Of two values that differ by rounding alone, the later has the smaller gradient.
        if decrease > -1e-15:
            self._best, self._best_value = iterate, min(iterate.exact_value, self._best_value)
        if 0 < decrease < self._best_value:
            # The decrease falls geometrically, to about this fraction of the tolerance.
            fraction = log(decrease / self._best_value) / log(self._tolerance / 100)
            history.fraction_done = min(max(fraction, history.fraction_done), 0.99)
        self._record_epoch(self._best_value, self._best.error, self._build_head)

    def _build_head(self) -> Head:
        head, dtype = self._design.convert_to_head(self._best.parameters), self._dataset.batch.compute_dtype
        return Head(np.asarray(head.weight, dtype), np.asarray(head.bias, dtype))


def choose_widest_dtype(compute_dtype: np.dtype, value_count: int) -> np.dtype:
    """The widest dtype that a design matrix of `value_count` values may have."""
    return FLOAT64 if value_count <= MAX_WIDENED_VALUES else compute_dtype
