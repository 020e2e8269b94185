"""Validates a `FitRequest`, and chooses the hyperparameters that it leaves unset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any

from lossd import InvalidInput
from lossd_server.backends.partitioning import ceil_div
from lossd_server.engine.batch.conventions import Shape
from lossd_server.engine.batch.options import LossOptions, format_loss_names
from lossd_server.engine.linear.head import get_inline_head
from lossd_server.engine.linear.penalty import Penalty, parse_penalty
from lossd_server.losses.registry import Loss

DEFAULT_MOMENTUM = 0.9
DEFAULT_MAX_CLASSES = 1024
MAX_SGD_PENALTY = 1e30
"""SGD applies the penalties in the dtype of the features, where more would overflow."""

MIN_EPOCHS = 6
MIN_STEPS, MAX_STEPS = 300, 4000
MULTIPLICATION_BUDGET = 3 << 32
"""Between `MIN_STEPS` and `MAX_STEPS`, a fit takes as many steps as this many multiplications allow."""
GATHER_COST_IN_CLASSES = 16
"""Gathering and scaling a feature takes about as long as multiplying it for this many classes."""


@dataclass(frozen=True)
class FitConfig:
    """The fields of a `FitRequest`. None means unset."""

    options: LossOptions
    penalty: Penalty
    row_count: int
    feature_count: int
    class_count: int | None
    """None if the values of the labels decide it."""
    max_class_count: int
    learning_rate: float | None
    momentum: float
    epoch_count: int | None
    batch_size: int | None
    seed: int

    @property
    def uses_sgd(self) -> bool:
        return bool(self.learning_rate or self.epoch_count or self.batch_size)

    def choose_batch_size(self, row_count: int) -> int:
        """The maximum number of rows in a step, for `row_count` rows that are not ignored."""
        return min(self.batch_size or min(max(4 * isqrt(row_count), 64), 4096), row_count)

    def choose_epoch_count(self, row_count: int, class_count: int) -> int:
        """The default number of epochs."""
        batch_size = self.choose_batch_size(row_count)
        step_cost = batch_size * (class_count + GATHER_COST_IN_CLASSES) * self.feature_count
        step_count = min(max(MULTIPLICATION_BUDGET // step_cost, MIN_STEPS), MAX_STEPS)
        return max(step_count // ceil_div(row_count, batch_size), MIN_EPOCHS)


def parse_fit_config(message: Any, options: LossOptions, tensors: Mapping[str, Any]) -> FitConfig:
    """Checks the shapes of `tensors`, which are arrays or their specs. `options` come from `message`."""

    def get_optional(name: str, default: Any = None) -> Any:
        return getattr(message, name) if message.HasField(name) else default

    _check_trainable(options.loss)
    row_count, feature_count = _check_shapes({name: tensor.shape for name, tensor in tensors.items()})
    class_count = _infer_class_count(get_optional("classes"), tensors, options.loss, feature_count)
    max_class_count = min(message.most_classes or DEFAULT_MAX_CLASSES, max(row_count, DEFAULT_MAX_CLASSES))
    config = FitConfig(
        replace(options, class_axis=-1),
        parse_penalty(options),
        row_count,
        feature_count,
        class_count,
        class_count or max_class_count,
        get_optional("learning_rate"),
        get_optional("momentum", DEFAULT_MOMENTUM),
        get_optional("epochs"),
        get_optional("batch_size"),
        message.seed,
    )
    for name, strength in config.penalty._asdict().items():
        if config.uses_sgd and strength > MAX_SGD_PENALTY:
            raise InvalidInput(
                f"{name} is {strength}. Allowed with SGD: up to {MAX_SGD_PENALTY}",
                name,
            )
    return config


def _explain_untrainable(loss: Loss) -> str | None:
    if not loss.differentiable:
        return "its gradient is 0"
    if loss.for_logits:
        return f"it reads probabilities, where {loss.for_logits} reads a head's raw scores"
    if loss.categorical and not loss.compares_classes:
        return "it reads only the labelled class's score, so a large bias alone brings it to 0"
    return None


def _check_trainable(loss: Loss) -> None:
    if reason := _explain_untrainable(loss):
        allowed = format_loss_names(lambda other: not _explain_untrainable(other))
        raise InvalidInput(
            f"loss is {loss.name!r}, which cannot train a linear model: {reason}. Allowed: {allowed}", "loss"
        )


def _check_shapes(shapes: Mapping[str, Shape]) -> Shape:
    """Returns the shape of the training features."""
    prefixes = [""]
    if "validation_features" in shapes or "validation_labels" in shapes:
        prefixes.append("validation_")
    for prefix in prefixes:
        features_name, labels_name = f"{prefix}features", f"{prefix}labels"
        for name in (features_name, labels_name):
            if name not in shapes:
                raise InvalidInput(f"{name} is missing. A fit needs {features_name} and {labels_name}", name)
        features, labels = shapes[features_name], shapes[labels_name]
        if len(features) != 2 or 0 in features:
            raise InvalidInput(
                f"{features_name} has shape {features}. Allowed: (N, F), with N and F from 1 up. Flatten "
                "each item, as in reshape(N, -1)",
                features_name,
            )
        if features[1] != shapes["features"][1]:
            raise InvalidInput(
                f"{features_name} has shape {features}. Allowed beside features of shape "
                f"{shapes['features']}: (N, {shapes['features'][1]})",
                features_name,
            )
        if labels[:1] != features[:1] or len(labels) > 2 or 0 in labels:
            raise InvalidInput(
                f"{labels_name} has shape {labels}. Allowed for {features_name} of shape {features}: "
                f"{features[:1]}, or ({features[0]}, D) for attributes and soft labels",
                labels_name,
            )
    return shapes["features"]


def _infer_class_count(
    requested: int | None, tensors: Mapping[str, Any], loss: Loss, feature_count: int
) -> int | None:
    """The number of classes that the request states or that its shapes imply."""
    counts = {} if requested is None else {"classes": requested}
    if (init := get_inline_head("init", tensors)) is not None:
        counts["init"], init_feature_count = init.weight.shape
        if init_feature_count != feature_count:
            raise InvalidInput(
                f"init's weight has shape {init.weight.shape}. "
                f"Allowed for the features: (D, {feature_count})",
                "init",
            )
    labels_shape = tensors["labels"].shape
    column_count = labels_shape[1] if len(labels_shape) == 2 else 1
    if column_count > 1 or not loss.categorical:
        counts["labels"] = column_count
    if len(set(counts.values())) > 1:
        stated = ", ".join(f"{count} by {name}" for name, count in counts.items())
        raise InvalidInput(f"the number of classes is {stated}. Allowed: the same number", next(iter(counts)))
    return next(iter(counts.values()), None)
