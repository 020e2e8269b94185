"""The state of a head in training, and SGD with momentum."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import sqrt

import numpy as np

from lossd_server.backends.base import Array, Backend
from lossd_server.engine.linear.head import Head
from lossd_server.engine.training.config import FitConfig
from lossd_server.engine.training.dataset import BatchStatistics, FeatureScaling

PRUNING_STEP_SIZES = (1.0, 0.1, 0.01)


class Optimizer(ABC):
    """Holds `parameters`: the weight and the bias as (D, F + 1), for features under `scaling`."""

    def __init__(self, config: FitConfig, scaling: FeatureScaling, init: Head, backend: Backend) -> None:
        self._config, self._backend, self._host_scaling = config, backend, scaling
        self.scaling = FeatureScaling(*map(backend.to_device, scaling))
        centre, scale = (array[:-1].astype(np.float64) for array in scaling)
        parameters = np.empty((len(init.weight), config.feature_count + 1), scaling.scale.dtype)
        parameters[:, :-1], parameters[:, -1] = init.weight / scale, init.bias + init.weight @ centre
        self.parameters = backend.to_device(parameters)
        self._velocity = backend.xp.zeros_like(self.parameters)
        # The penalty of a scaled parameter p is l1 · |p| + weight_decay / 2 · p², and that of the bias is 0.
        self._l1 = self._to_device(np.append(config.penalty.l1 * scale, 0))
        self._weight_decay = self._to_device(np.append(2 * np.square(sqrt(config.penalty.l2) * scale), 0))

    @abstractmethod
    def apply_step(self, batch: BatchStatistics, row_fraction: float, fraction_done: float) -> None:
        """Takes a step on a batch of `row_fraction` of the rows, after `fraction_done` of all steps."""

    def compute_penalty(self) -> float:
        if not any(self._config.penalty):
            return 0.0
        magnitudes = abs(self.parameters)
        return float((magnitudes * (self._l1 + self._weight_decay / 2 * magnitudes)).sum(dtype=np.float64))

    def prune_weights(self, full_batch: BatchStatistics, compute_loss: Callable[[Array], float]) -> None:
        """Zeroes the weights that a proximal step on `full_batch` would, unless the objective rises.

        Only the noise of the minibatches has kept those weights from 0.
        """
        original, objective = self.parameters, full_batch.loss + self.compute_penalty()
        gradient = full_batch.gradient + self._weight_decay * original
        for step_size in PRUNING_STEP_SIZES:
            is_pruned = abs(original - step_size * gradient) < step_size * self._l1
            self.parameters = self._backend.xp.where(is_pruned, 0, original)
            if compute_loss(self.parameters) + self.compute_penalty() <= objective:
                return
        self.parameters = original

    def build_head(self) -> Head:
        """The head for the unscaled features, on the host."""
        parameters, (centre, scale) = self._backend.to_host(self.parameters), self._host_scaling
        weight = parameters[:, :-1] * scale[:-1]
        bias = parameters[:, -1] - np.einsum("ij,j->i", weight, centre[:-1], dtype=np.float64)
        return Head(weight, bias.astype(weight.dtype))

    def _to_device(self, array: np.ndarray) -> Array:
        return self._backend.to_device(np.ascontiguousarray(array, self._host_scaling.scale.dtype))


class MomentumSgd(Optimizer):
    """SGD with momentum and a constant learning rate, on unscaled features. l1 takes a proximal step."""

    def __init__(
        self, config: FitConfig, learning_rate: float, dtype: np.dtype, init: Head, backend: Backend
    ) -> None:
        column_count = config.feature_count + 1
        super().__init__(
            config, FeatureScaling(np.zeros(column_count, dtype), np.ones(column_count, dtype)), init, backend
        )
        self._learning_rate = learning_rate

    def apply_step(self, batch: BatchStatistics, row_fraction: float, fraction_done: float) -> None:
        rate = self._learning_rate
        self._velocity *= self._config.momentum
        self._velocity -= rate * (batch.gradient / row_fraction + self._weight_decay * self.parameters)
        updated = self.parameters + self._velocity
        if self._config.penalty.l1:
            updated -= self._backend.xp.clip(updated, -rate * self._l1, rate * self._l1)
            self._velocity = updated - self.parameters
        self.parameters = updated
