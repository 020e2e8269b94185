"""Validates a fit's data, and trains a linear head on it."""

from collections.abc import Callable, Mapping

import numpy as np

from lossd import InvalidInput
from lossd._protocol.message import TensorMessage
from lossd._protocol.validation import count_classes
from lossd.v1 import linear_pb2
from lossd_server.backends.base import Array, Backend
from lossd_server.backends.context import CallContext
from lossd_server.engine.batch.validation import raise_first_invalid
from lossd_server.engine.linear.head import Head
from lossd_server.engine.training.config import FitConfig
from lossd_server.engine.training.dataset import TrainingDataset
from lossd_server.engine.training.history import History
from lossd_server.engine.training.row_blocks import BlockRunner
from lossd_server.engine.training.sgd import run_sgd
from lossd_server.engine.training.solver import Solver


@np.errstate(all="ignore")
def fit_head(
    config: FitConfig, arrays: Mapping[str, Array], backend: Backend, context: CallContext
) -> TensorMessage:
    """The `FitResponse`. Of `arrays`, only the features may be on the device."""
    history = History(context)
    class_count = config.class_count or _count_label_classes(config, arrays)
    init = _read_initial_head(arrays, class_count, config.feature_count)
    training = TrainingDataset(arrays, config, class_count, backend, history)
    validation = _build_validation_dataset(arrays, config, class_count, backend, history)

    def record_epoch(objective: float, error: float, build_head: Callable[[], Head]) -> None:
        history.record_epoch(
            objective, error, *(validation.evaluate_head(build_head()) if validation else ())
        )

    response = linear_pb2.FitResponse()
    if config.uses_sgd:
        head = run_sgd(config, training, validation, init, history, backend)
    else:
        head, response.converged = Solver(
            config, training, BlockRunner(backend, history), record_epoch
        ).solve(init)
    return TensorMessage(response, {**head._asdict(), "history": history.to_array()})


def _count_label_classes(config: FitConfig, arrays: Mapping[str, np.ndarray]) -> int:
    class_count = count_classes(arrays, config.options.ignore_index)
    if class_count > config.max_class_count:
        raise InvalidInput(
            f"the labels go up to {class_count - 1}, in {config.row_count} rows. "
            "Allowed: class numbers below "
            f"{config.max_class_count}. Number the classes from 0, "
            f"or pass classes={class_count} if all of them exist",
            "labels",
        )
    return class_count


def _read_initial_head(arrays: Mapping[str, np.ndarray], class_count: int, feature_count: int) -> Head:
    def read_parameter(name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = arrays[name].astype(np.float64) if name in arrays else np.zeros(shape)
        if not np.isfinite(values).all():
            raise_first_invalid(name, values, ~np.isfinite(values), "finite numbers")
        return values

    return Head(
        read_parameter("init_weight", (class_count, feature_count)),
        read_parameter("init_bias", (class_count,)),
    )


def _build_validation_dataset(
    arrays: Mapping[str, Array], config: FitConfig, class_count: int, backend: Backend, history: History
) -> TrainingDataset | None:
    if "validation_features" not in arrays:
        return None
    field_names = {"features": "validation_features", "labels": "validation_labels"}
    held_out = {name: arrays[field_name] for name, field_name in field_names.items()}
    held_out |= {name: arrays[name] for name in ("class_weights", "pos_weight") if name in arrays}
    try:
        return TrainingDataset(held_out, config, class_count, backend, history)
    except InvalidInput as error:
        argument = field_names.get(error.argument or "", error.argument)
        raise InvalidInput(f"in validation, {error}", argument, error.index) from error
