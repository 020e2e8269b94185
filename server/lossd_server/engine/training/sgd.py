"""Trains a head by minibatch SGD with momentum, for a fixed number of epochs."""

from math import inf

import numpy as np

from lossd import InvalidInput
from lossd_server.backends.base import Array, Backend
from lossd_server.backends.partitioning import ceil_div, split_by_count
from lossd_server.engine.linear.head import Head
from lossd_server.engine.training.config import FitConfig
from lossd_server.engine.training.dataset import BatchStatistics, TrainingDataset
from lossd_server.engine.training.history import History
from lossd_server.engine.training.optimizer import MomentumSgd, Optimizer
from lossd_server.engine.training.preconditioned import PreconditionedNesterov

MAX_FINAL_GROWTH, MAX_INTERMEDIATE_GROWTH = 10, 1000
"""A fit with a `learning_rate` has diverged if its objective exceeds these multiples of the initial one."""
MAX_ADAPTIVE_GROWTH = 4
"""A fit without one returns to its best head, with shorter steps, if it exceeds this multiple of the best."""


def run_sgd(
    config: FitConfig,
    training: TrainingDataset,
    validation: TrainingDataset | None,
    init: Head,
    history: History,
    backend: Backend,
) -> Head:
    epoch_count = config.epoch_count or config.choose_epoch_count(len(training.active_rows), len(init.weight))
    history.planned_epochs = epoch_count
    random = np.random.default_rng(config.seed)
    optimizer: Optimizer
    if config.learning_rate is None:
        optimizer = PreconditionedNesterov(config, training, init, random, backend)
    else:
        optimizer = MomentumSgd(config, config.learning_rate, training.batch.compute_dtype, init, backend)

    def compute_loss(parameters: Array) -> float:
        return training.evaluate_batch(parameters, optimizer.scaling).loss

    best_parameters, best_objective = optimizer.parameters.copy(), compute_loss(optimizer.parameters)
    initial_objective = max(best_objective, compute_loss(backend.xp.zeros_like(best_parameters)))
    initial_objective += optimizer.compute_penalty()
    best_objective += optimizer.compute_penalty()

    for epoch in range(1, epoch_count + 1):
        statistics = _run_epoch(config, optimizer, training, history, random, backend)
        if isinstance(optimizer, PreconditionedNesterov):
            objective = compute_loss(optimizer.parameters) + optimizer.compute_penalty()
            if objective <= best_objective:
                best_parameters, best_objective = optimizer.parameters.copy(), objective
            elif epoch == epoch_count or not objective <= MAX_ADAPTIVE_GROWTH * best_objective:
                optimizer.restart_from(best_parameters)
        else:
            _check_divergence(statistics.loss, MAX_INTERMEDIATE_GROWTH * initial_objective, epoch, config)
        if epoch == epoch_count:
            statistics = _finalize_parameters(config, optimizer, training)
            _check_divergence(statistics.loss, MAX_FINAL_GROWTH * initial_objective, epoch, config)
        values = [statistics.loss, statistics.error]
        if validation is not None:
            held_out = validation.evaluate_batch(optimizer.parameters, optimizer.scaling)
            values += [held_out.loss, held_out.error]
        history.record_epoch(*values)
    return optimizer.build_head()


def _run_epoch(
    config: FitConfig,
    optimizer: Optimizer,
    training: TrainingDataset,
    history: History,
    random: np.random.Generator,
    backend: Backend,
) -> BatchStatistics:
    """Returns the objective and the error rate, each batch measured before its step."""
    row_count = len(training.active_rows)
    step_count = ceil_div(row_count, config.choose_batch_size(row_count))
    rows = backend.to_device(
        random.permutation(training.active_rows) if step_count > 1 else training.active_rows
    )
    total = BatchStatistics(optimizer.compute_penalty())
    for step, part in enumerate(split_by_count(row_count, step_count)):
        batch = training.evaluate_batch(optimizer.parameters, optimizer.scaling, rows[part], gradient=True)
        if config.learning_rate:
            _check_divergence(batch.loss, inf, history.finished_epochs + 1, config)
        history.fraction_done = (history.finished_epochs + (step + 0.5) / step_count) / history.planned_epochs
        optimizer.apply_step(batch, (part.stop - part.start) / row_count, history.fraction_done)
        total.accumulate(BatchStatistics(batch.loss, batch.error))
    return total


def _finalize_parameters(
    config: FitConfig, optimizer: Optimizer, training: TrainingDataset
) -> BatchStatistics:
    """Prunes under an l1 penalty, and returns the objective and the error rate of the final head."""
    row_count, scaling = len(training.active_rows), optimizer.scaling
    if config.penalty.l1 and (
        config.choose_batch_size(row_count) < row_count or config.learning_rate is None
    ):
        full_batch = training.evaluate_batch(optimizer.parameters, scaling, gradient=True)
        optimizer.prune_weights(
            full_batch, lambda parameters: training.evaluate_batch(parameters, scaling).loss
        )
    final = training.evaluate_batch(optimizer.parameters, scaling)
    final.loss += optimizer.compute_penalty()
    return final


def _check_divergence(objective: float, max_objective: float, epoch: int, config: FitConfig) -> None:
    if objective <= max_objective and objective < inf:
        return
    message = f"the fit diverged: in epoch {epoch} the loss came to {objective:.4g}"
    if config.learning_rate is None:
        raise InvalidInput(f"{message}. Scale the features, the weights or the margin down")
    raise InvalidInput(
        f"{message}. learning_rate is {config.learning_rate}: "
        "lower it, or leave it out to have the steps chosen",
        "learning_rate",
    )
