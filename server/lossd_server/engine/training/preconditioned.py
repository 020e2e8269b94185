"""The optimizer that needs no learning rate: Nesterov momentum, preconditioned by whitening the features.

The preconditioner changes the optimisation path, never the objective.
"""

from math import exp, inf, sqrt

import numpy as np

from lossd_server.backends.base import Array, Backend
from lossd_server.engine.linear.head import Head
from lossd_server.engine.training.config import FitConfig
from lossd_server.engine.training.dataset import BatchStatistics, TrainingDataset
from lossd_server.engine.training.optimizer import Optimizer
from lossd_server.engine.training.whitening import compute_whitening

MAX_SCORE_DISPLACEMENT = 64.0
"""Bounds the change that one row causes in its own scores over all epochs, but not below 1 per epoch."""
MAX_RATE_GROWTH = 1000.0
"""The loss flattens as the head fits its rows, and the learning rate may rise by up to this factor."""
L2_CURVATURE_FACTOR = 10.0
"""The rate growth up to which the preconditioner alone keeps the step of the l2 penalty stable."""
MAX_DAMPING_EXPONENT = 16.0
"""The preconditioner's damping is its initial value times exp(−exponent)."""
EXPONENT_PER_ERROR = 0.1
"""The increase of that exponent for each misclassification per parameter."""
ADMM_COUPLING = 0.05
"""Under an l1 penalty, the strength of the tie between the smooth and the sparse parameters."""
WARMUP_FRACTION, DAMPING_RAMP_FRACTION, DECAY_FRACTION = 0.02, 0.3, 0.7
"""The fractions of the steps in which the rate rises, the damping falls, and the rate decays to 0."""


class PreconditionedNesterov(Optimizer):
    """Separable data without a penalty has no minimiser, so the path selects the head. Whitened steps would
    select one that depends on rare and weak features. So such a fit starts heavily damped, and lowers the
    damping only while it keeps misclassifying rows.

    The l1 penalty has no closed-form proximal step under a preconditioner. As in ADMM, smooth parameters take
    the gradient step, `parameters` take the penalty, and a running subgradient estimate ties the two.
    """

    def __init__(
        self,
        config: FitConfig,
        dataset: TrainingDataset,
        init: Head,
        random: np.random.Generator,
        backend: Backend,
    ) -> None:
        row_count, class_count, momentum = len(dataset.active_rows), len(init.weight), config.momentum
        batch_size, default_epochs = (
            config.choose_batch_size(row_count),
            config.choose_epoch_count(row_count, class_count),
        )
        epoch_count, loss = config.epoch_count or default_epochs, config.options.loss
        self._positions_per_row = 1 if loss.categorical else class_count
        self._position_count = row_count * self._positions_per_row
        # Nesterov's method diverges above this rate at curvature 1. That of softmaxlog is at most 1/2.
        self._max_stable_rate = 2 * (1 + momentum) / ((1 + 2 * momentum) * (1 - momentum))
        displacement_per_epoch = max(MAX_SCORE_DISPLACEMENT / max(epoch_count, default_epochs), 1)
        self._sampling_noise = (1 / batch_size - 1 / row_count) / displacement_per_epoch
        self._coupling = ADMM_COUPLING if config.penalty.l1 else 0.0
        self._mean_squared_gradient, self._rate_factor = 0.0, 1.0
        self._score_scale = (
            (abs(config.options.get_hyperparameter(loss)) or 1.0) if loss.option == "margin" else 1.0
        )
        self._can_grow_rate = not loss.piecewise_linear
        if any(config.penalty) or dataset.batch.has_soft_labels or config.options.label_smoothing:
            self._damping_exponent, self._initial_damping, variance_offset = inf, 1.0, 0.0
        else:
            self._damping_exponent, self._initial_damping = 0.0, min(epoch_count, default_epochs, 400) / 40
            variance_offset = self._initial_damping / 10

        l2_curvature = L2_CURVATURE_FACTOR * 2 * config.penalty.l2 * self._positions_per_row
        self._whitening = compute_whitening(dataset, batch_size, l2_curvature, variance_offset, random)
        super().__init__(config, self._whitening.scaling, init, backend)
        self._basis = self._to_device(self._whitening.basis)
        self._smooth_parameters = self.parameters.copy() if self._coupling else self.parameters
        self._subgradient: Array = backend.xp.zeros_like(self.parameters) if self._coupling else None

    def apply_step(self, batch: BatchStatistics, row_fraction: float, fraction_done: float) -> None:
        self._damping_exponent += (
            EXPONENT_PER_ERROR * batch.error * self._position_count / self.parameters.size
        )
        max_exponent = MAX_DAMPING_EXPONENT * min(fraction_done / DAMPING_RAMP_FRACTION, 1)
        damping = self._initial_damping * exp(-min(self._damping_exponent, max_exponent))
        shrinkage, min_variance, leverage = self._whitening.compute_inverse(damping + self._coupling)
        schedule = min(fraction_done / WARMUP_FRACTION, 1, ((1 - fraction_done) / DECAY_FRACTION) ** 2)
        rate = self._choose_rate(batch, row_fraction, leverage) * schedule * self._rate_factor
        # Above the rate that the preconditioner allows for, the l2 step would overshoot where it dominates.
        excess = max(rate / self._max_stable_rate - L2_CURVATURE_FACTOR * self._positions_per_row, 0)
        l2_step_scale = None
        if excess and self._config.penalty.l2:
            l2_step_scale = (1 + self._weight_decay * (excess / min_variance)) ** -0.5
        shrinkage = self._to_device(shrinkage)

        def update_classes(classes: slice) -> None:
            direction = self._compute_direction(classes, batch.gradient[classes], row_fraction, rate)
            if l2_step_scale is not None:
                direction *= l2_step_scale
            if self._basis.size:
                direction -= ((direction @ self._basis) * shrinkage) @ self._basis.T
            direction *= (
                rate / min_variance if l2_step_scale is None else l2_step_scale * (rate / min_variance)
            )
            smooth = self._smooth_parameters[classes]
            smooth -= direction
            if self._coupling:
                self._soft_threshold(classes, self._coupling / rate)

        backend = self._backend
        backend.map_parallel(
            update_classes, backend.split_for_threads(len(self.parameters), 2 * self._basis.size)
        )

    def restart_from(self, parameters: Array) -> None:
        """Continues from a copy of `parameters`, at rest and at half the rate."""
        self.parameters[...] = self._smooth_parameters[...] = parameters
        self._velocity[...] = self._mean_squared_gradient = 0
        if self._coupling:
            self._subgradient[...] = 0
        self._rate_factor = max(self._rate_factor / 2, 1e-9)

    def _choose_rate(self, batch: BatchStatistics, row_fraction: float, leverage: float) -> float:
        """The rate that the curvature and the sampling noise allow, relative to recent gradients."""
        squared_gradient = batch.squared_gradient_norm / row_fraction * self._position_count
        average = self._mean_squared_gradient
        self._mean_squared_gradient = 0.9 * average + 0.1 * squared_gradient if average else squared_gradient
        min_gradient = 1.0
        if self._can_grow_rate:
            min_gradient = self._score_scale / min(1 + self._damping_exponent / 10, MAX_RATE_GROWTH)
        gradient_size = max(sqrt(self._mean_squared_gradient), min_gradient)
        inverse_rate = 1 / self._max_stable_rate + leverage * self._sampling_noise
        return self._score_scale * self._positions_per_row / inverse_rate / gradient_size

    def _compute_direction(self, classes: slice, gradient: Array, row_fraction: float, rate: float) -> Array:
        """Updates the velocity, and overwrites `gradient` with Nesterov's direction."""
        momentum, smooth, velocity = (
            self._config.momentum,
            self._smooth_parameters[classes],
            self._velocity[classes],
        )
        gradient *= (1 - momentum) / row_fraction
        if self._config.penalty.l2:
            gradient += ((1 - momentum) * self._weight_decay) * smooth
        velocity *= momentum
        velocity += gradient
        gradient += momentum * velocity
        if self._coupling:
            gradient += self._subgradient[classes]
            gradient += self._coupling / rate * (smooth - self.parameters[classes])
        return gradient

    def _soft_threshold(self, classes: slice, strength: float) -> None:
        target = strength * self._smooth_parameters[classes] + self._subgradient[classes]
        self._subgradient[classes] = subgradient = self._backend.xp.clip(target, -self._l1, self._l1)
        self.parameters[classes] = (target - subgradient) / strength
