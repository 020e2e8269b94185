"""The function that the solver minimises, evaluated in one fused pass over the design matrix."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple, Self

import numpy as np

from lossd_server.backends.base import FLOAT64, Array, LossPass
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.linear.blocks import choose_block_rows
from lossd_server.engine.linear.blockwise import view_as_3d
from lossd_server.engine.training.dataset import TrainingDataset
from lossd_server.engine.training.design import Design
from lossd_server.engine.training.row_blocks import BlockRunner
from lossd_server.losses.smooth_hinge import SMOOTH_FORMULAS

KERNEL_COST = 50
"""The kernels take about as long for one score as this many multiplications."""


class Iterate(NamedTuple):
    """Some parameters, and what is known about them."""

    parameters: Array
    """(D, columns), in float64, as is `gradient`."""
    value: float
    """The loss, smoothed if it is a hinge, plus the penalties."""
    gradient: Array
    """Of `value` without the l1 penalty."""
    exact_value: float
    """`value` without smoothing."""
    loss: float
    """`value` without the penalties."""
    error: float


@dataclass(frozen=True)
class Objective:
    """The mean loss of the scores features · parametersᵀ, plus l1 · |p| + weight_decay / 2 · p²."""

    runner: BlockRunner
    batch: Batch
    features: Array
    positions_per_row: int
    loss_pass: LossPass
    error_pass: LossPass
    """As in `loss_pass`, `factor` turns its total into a mean."""
    l1: Array | None
    weight_decay: Array
    smoothing: float = 0.0
    """The width over which a hinge is smoothed. The passes then see the scores in that unit."""

    def select_rows(self, stride: int) -> Self:
        """An estimate of this objective from one in `stride` rows, drawn at random."""
        row_count = len(self.features)
        rows = np.arange(row_count // stride) * stride
        rows = self.runner.backend.to_device(rows + np.random.default_rng(0).integers(stride, size=len(rows)))
        loss_pass, error_pass = (
            replace(loss_pass.select_items(rows, self.positions_per_row), factor=loss_pass.factor * stride)
            for loss_pass in (self.loss_pass, self.error_pass)
        )
        features = self.features.take(rows, axis=0)
        return replace(self, features=features, loss_pass=loss_pass, error_pass=error_pass)

    def select_loss_pass(self, rows: slice | Array) -> LossPass:
        """The pass of the differentiable loss, for some rows."""
        loss_pass = self.loss_pass.select_items(rows, self.positions_per_row)
        if self.smoothing:
            loss_pass.formula = SMOOTH_FORMULAS[self.batch.options.loss.name]
            loss_pass.hyperparameter /= self.smoothing
        return loss_pass

    def convert_to_weight(self, parameters: Array) -> Array:
        """The matrix that multiplies `features` into the scores that the passes see."""
        return (parameters / self.smoothing if self.smoothing else parameters).astype(self.features.dtype).T

    def choose_block_rows(self, class_count: int) -> int:
        row_count, column_count = self.features.shape
        return choose_block_rows(
            row_count, class_count + column_count, self.features.dtype, self.runner.backend
        )

    def evaluate(self, parameters: Array) -> Iterate:
        runner, backend, unit = self.runner, self.runner.backend, self.smoothing or 1.0
        weight, precision = self.convert_to_weight(parameters), self.batch.options.matmul_precision

        def evaluate_block(rows: slice) -> list[Array]:
            features = self.features[rows]
            scores = runner.multiply(features, weight, precision)
            passes = [self.error_pass.select_items(rows, self.positions_per_row), self.select_loss_pass(rows)]
            if self.smoothing:
                passes.insert(1, replace(passes[-1], formula=self.loss_pass.formula))
            passes[-1].gradient = view = view_as_3d(self.batch, scores)
            totals = backend.enqueue_passes(view, passes, runner.history.context)
            gradient = runner.multiply(scores.T, features, precision).astype(FLOAT64, copy=False)
            return [gradient, *backend.read_totals(totals)]

        class_count = len(parameters)
        gradient, error, *losses = runner.sum_blocks(
            evaluate_block,
            len(self.features),
            self.choose_block_rows(class_count),
            estimate_row_cost(*parameters.shape),
        )
        decay = self.weight_decay * parameters
        gradient += decay
        penalty = float(backend.xp.vdot(decay, parameters)) / 2
        if self.l1 is not None:
            penalty += float((abs(parameters) @ self.l1).sum())
        factor = self.loss_pass.factor * unit
        return Iterate(
            parameters,
            losses[-1] * factor + penalty,
            gradient,
            losses[0] * factor + penalty,
            losses[-1] * factor,
            error * self.error_pass.factor,
        )

    @property
    def is_shift_invariant(self) -> bool:
        """Whether the minimiser can be taken to sum to 0 over the classes."""
        constants = self.loss_pass.constants
        is_modified = constants.z_loss > 0 or constants.softcap < inf
        return self.batch.options.loss.categorical and self.l1 is None and not is_modified

    def find_support(self, parameters: Array) -> Array:
        """A mask of the parameters that the l1 penalty does not hold at 0."""
        if self.l1 is None:
            return self.runner.backend.xp.ones(parameters.shape, bool)
        return (parameters != 0) | (self.l1 == 0)

    def compute_pseudo_gradient(self, iterate: Iterate) -> Array:
        """The subgradient of least norm, which is the gradient if there is no l1 penalty."""
        if self.l1 is None:
            return iterate.gradient
        xp, gradient = self.runner.backend.xp, iterate.gradient
        signs = xp.sign(iterate.parameters)
        return gradient + xp.where(
            signs == 0, -xp.minimum(xp.maximum(gradient, -self.l1), self.l1), signs * self.l1
        )


def estimate_row_cost(class_count: int, column_count: int) -> int:
    """The time that `Objective.evaluate` takes for a row, in multiplications. BLAS pads a narrow product."""
    return 2 * (class_count + 8) * column_count + KERNEL_COST * class_count


def build_objective(
    dataset: TrainingDataset, design: Design, dtype: np.dtype, runner: BlockRunner
) -> Objective:
    """The objective over the active rows, computed in `dtype`."""
    backend = runner.backend

    def convert_pass(loss_pass: LossPass) -> LossPass:
        loss_pass = loss_pass.select_items(dataset.select_active_rows(), dataset.positions_per_row)
        for name in ("encoded_labels", "weights", "soft_labels", "class_weights"):
            array = getattr(loss_pass, name)
            if array is not None and array.dtype.kind != "i":
                setattr(loss_pass, name, array.astype(dtype, copy=False))
        return loss_pass

    return Objective(
        runner,
        dataset.batch,
        design.build_matrix(dtype),
        dataset.positions_per_row,
        convert_pass(dataset.loss_pass),
        convert_pass(dataset.error_pass),
        backend.to_device(design.l1) if design.l1.any() else None,
        backend.to_device(design.weight_decay),
    )
