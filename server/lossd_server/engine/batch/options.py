"""Parses and validates the options of a request that are not arrays."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from lossd import InvalidInput
from lossd._errors import build_unknown_name_error
from lossd._metrics.statistics import COUNT_METRICS, RANKING_METRICS, STATISTICS_METRICS
from lossd.v1 import evaluate_pb2
from lossd_server.losses import registry
from lossd_server.losses.formula import SoftmaxConstants
from lossd_server.losses.registry import LOSSES, Loss

REDUCTIONS = ("mean", "sum", "none")
MATMUL_PRECISIONS = ("highest", "high", "medium")
DEFAULT_IGNORE_INDEX = -100
MAX_CLASSES = 1 << 24
"""float32 represents every class index up to here exactly."""

_LOSS_NAME_SUGGESTIONS = {
    "cross_entropy": "softmaxlog",
    "nll_loss": "log",
    "multi_margin": "svm",
    "binary_cross_entropy": "binarylog",
    "bce": "binarylog",
    "bce_with_logits": "logistic",
    "binary_cross_entropy_with_logits": "logistic",
    "kl_div": "kl",
    "sigmoid_focal_loss": "binaryfocal",
    "accuracy": "classerror",
    "top_k_accuracy": "topkerror",
    **{
        f"{'categorical' if loss.categorical else 'attribute'}_loss_{name}": name
        for name, loss in LOSSES.items()
    },
}
_METRIC_NAMES = dict.fromkeys([*LOSSES, "accuracy", "brier", *STATISTICS_METRICS])
_METRIC_NAME_SUGGESTIONS = {
    **_LOSS_NAME_SUGGESTIONS,
    **dict.fromkeys(["auc", "roc_auc"], "auroc"),
    **dict.fromkeys(["ap", "map", "auprc"], "average_precision"),
    **dict.fromkeys(["miou", "jaccard"], "iou"),
    **dict.fromkeys(["dice", "f1_score"], "f1"),
    "confusion_matrix": "confusion",
}
_HEAD_OPTIONS = "head_digest", "keep_head", "head_gradient", "l1", "l2", "matmul_precision"
_HYPERPARAMETERS = "top_k", "threshold", "margin", "label_smoothing", "gamma"
_TEACHER_OPTIONS = "teacher_digest", "keep_teacher", "teacher_softcap"
_MODIFIER_DEFAULTS = SoftmaxConstants._field_defaults | {"alpha": None}


class _Range(NamedTuple):
    contains: Callable[[float], bool]
    description: str


_FINITE = _Range(lambda value: -inf < value < inf, "a finite number")
_NON_NEGATIVE = _Range(lambda value: 0 <= value < inf, "a finite number from 0 up")
_POSITIVE_COUNT = _Range(lambda value: value >= 1, "1 or more")
_FRACTION = _Range(lambda value: 0 <= value <= 1, "0 to 1")
_SCALE = _Range(lambda value: 1e-18 <= value <= 1e18, "1e-18 to 1e18")
"""float32 holds the quotient of any two."""
_RANGES = {
    "top_k": _POSITIVE_COUNT,
    "threshold": _FINITE,
    "margin": _FINITE,
    "label_smoothing": _FRACTION,
    "gamma": _Range(lambda value: 0 <= value <= 1e18, "0 to 1e18"),
    "alpha": _FRACTION,
    "temperature": _SCALE,
    "softcap": _SCALE,
    "teacher_softcap": _SCALE,
    "z_loss": _NON_NEGATIVE,
    # 0 is accepted here, because it is valid if no position is counted.
    "normalizer": _Range(_NON_NEGATIVE.contains, "a finite number above 0"),
    "l1": _NON_NEGATIVE,
    "l2": _NON_NEGATIVE,
    "classes": _Range(lambda value: 1 <= value <= MAX_CLASSES, f"1 to {MAX_CLASSES}"),
    "epochs": _POSITIVE_COUNT,
    "batch_size": _POSITIVE_COUNT,
    "learning_rate": _Range(lambda value: 0 < value < inf, "a finite number above 0"),
    "momentum": _Range(lambda value: 0 <= value < 1, "from 0 up to but not including 1"),
}


@dataclass(frozen=True, eq=False)
class LossOptions:
    """The validated options of a request. It is hashed by identity, as a key of the layout cache."""

    loss: Loss
    metrics: tuple[Loss, ...]
    """Those that are means of a formula."""
    statistics: tuple[str, ...]
    """The names of the metrics that `StatisticsCounter` counts."""
    convention: int
    """A `lossd.v1.Convention`."""
    reduction: str
    normalizer: float | None
    gradient: bool
    predictions: bool
    class_axis: int | None
    ignore_index: int
    matmul_precision: str
    hyperparameters: dict[str, float]
    """Those that the request sets."""
    head_options: dict[str, Any]
    """The fields that the request sets and that require a head."""
    teacher_options: dict[str, Any]
    """The same for a teacher."""
    modifiers: dict[str, float]
    """`softcap`, `temperature`, `z_loss` and `alpha`, where they differ from their defaults."""
    entropy: bool

    @cached_property
    def constants(self) -> SoftmaxConstants:
        return SoftmaxConstants(**{name: value for name, value in self.modifiers.items() if name != "alpha"})

    @cached_property
    def teacher_constants(self) -> SoftmaxConstants:
        return SoftmaxConstants(self.teacher_options.get("teacher_softcap", inf), self.temperature)

    @property
    def temperature(self) -> float:
        return self.constants.temperature

    @property
    def softcap(self) -> float | None:
        return self.modifiers.get("softcap")

    @property
    def decision_threshold(self) -> float:
        """The score above which an attribute is predicted."""
        return self.get_hyperparameter(_select_accuracy(self.loss))

    @cached_property
    def counts_attributes(self) -> bool:
        return not self.loss.categorical and any(name in COUNT_METRICS for name in self.statistics)

    @cached_property
    def requires_soft_labels(self) -> bool:
        return any(loss.requires_soft_labels for loss in self.losses)

    @cached_property
    def losses(self) -> tuple[Loss, ...]:
        """The loss, then the metrics."""
        return (self.loss, *self.metrics)

    @cached_property
    def reads_probabilities(self) -> bool:
        return any(loss.for_logits for loss in self.losses)

    @cached_property
    def label_smoothing(self) -> float:
        return self.hyperparameters.get("label_smoothing", 0.0)

    @cached_property
    def non_default_options(self) -> str:
        """The hyperparameters that change the meaning of the loss or a metric, as text."""
        values = {loss: self.get_hyperparameter(loss) for loss in self.losses}
        if self.counts_attributes:
            values[_select_accuracy(self.loss)] = self.decision_threshold
        changed = {loss.option: value for loss, value in values.items() if value != loss.default}
        if "teacher_softcap" in self.teacher_options:
            changed["teacher_softcap"] = self.teacher_constants.softcap
        return ", ".join(sorted(f"{name}={value!r}" for name, value in (changed | self.modifiers).items()))

    @cached_property
    def loss_hyperparameter(self) -> float:
        return self.get_hyperparameter(self.loss)

    def get_hyperparameter(self, loss: Loss) -> float:
        return float(self.hyperparameters.get(loss.option or "", loss.default))


def parse_options(header: Any) -> LossOptions:
    """The options of an `EvaluateRequest` or a `FitRequest`. Checks the range of every numeric field."""
    fields = {field.name: value for field, value in header.ListFields()}
    metric_names = fields.get("metrics", ())
    if len(metric_names) > 4 * len(_METRIC_NAMES):
        raise InvalidInput(f"metrics has {len(metric_names)} names. Allowed: each metric once", "metrics")
    convention = fields.get("convention", evaluate_pb2.CONVENTION_PYTHON)
    if convention not in evaluate_pb2.Convention.values():
        raise InvalidInput(
            f"convention is {convention}. Allowed: CONVENTION_PYTHON or CONVENTION_MATLAB", "convention"
        )
    is_matlab = convention == evaluate_pb2.CONVENTION_MATLAB
    loss = find_loss("loss", fields.get("loss", "softmaxlog"))
    options = LossOptions(
        loss,
        *_parse_metrics(metric_names, loss),
        convention=convention,
        reduction=_parse_choice(fields, "reduction", REDUCTIONS, "sum" if is_matlab else "mean"),
        normalizer=fields.get("normalizer"),
        gradient=fields.get("gradient", False),
        predictions=fields.get("predictions", False),
        class_axis=fields.get("class_axis"),
        ignore_index=fields.get("ignore_index", 0 if is_matlab else DEFAULT_IGNORE_INDEX),
        matmul_precision=_parse_choice(fields, "matmul_precision", MATMUL_PRECISIONS, "highest"),
        hyperparameters={name: fields[name] for name in _HYPERPARAMETERS if name in fields},
        head_options={name: fields[name] for name in _HEAD_OPTIONS if name in fields},
        teacher_options={name: fields[name] for name in _TEACHER_OPTIONS if name in fields},
        modifiers={
            name: fields[name]
            for name, default in _MODIFIER_DEFAULTS.items()
            if fields.get(name, default) != default
        },
        entropy=fields.get("entropy", False),
    )
    _check_metrics(options)
    for name, value in fields.items():
        if name in _RANGES and not _RANGES[name].contains(value):
            raise InvalidInput(f"{name} is {value}. Allowed: {_RANGES[name].description}", name)
    _check_applicable(options, fields, is_matlab)
    return options


def find_loss(argument: str, name: str) -> Loss:
    """The loss called `name`, in any case, which the caller passed as `argument`."""
    if name.lower() not in LOSSES:
        raise build_unknown_name_error(argument, name, LOSSES, _LOSS_NAME_SUGGESTIONS)
    return LOSSES[name.lower()]


def format_loss_names(predicate: Callable[..., Any]) -> str:
    return ", ".join(loss.name for loss in LOSSES.values() if predicate(loss))


def build_inapplicable_error(name: str, value: object, requirement: str) -> InvalidInput:
    """The error for an option that the call would otherwise ignore."""
    return InvalidInput(f"{name}={value!r:.80} has no effect: it requires {requirement}", name)


def _parse_choice(fields: Mapping[str, Any], name: str, choices: tuple[str, ...], default: str) -> str:
    value = fields.get(name, default)
    if value not in choices:
        raise build_unknown_name_error(name, value, choices)
    return value


def _parse_metrics(given_names: Iterable[str], loss: Loss) -> tuple[tuple[Loss, ...], tuple[str, ...]]:
    """`LossOptions.metrics` and `LossOptions.statistics`. `loss` decides what the scores are."""
    names = dict.fromkeys(name.lower() for name in given_names)
    for name in names:
        if name not in _METRIC_NAMES:
            raise build_unknown_name_error("metrics", name, _METRIC_NAMES, _METRIC_NAME_SUGGESTIONS)
        if name in ("confusion", "ece", "brier") and not loss.categorical:
            raise InvalidInput(
                f"metrics holds {name!r}, which requires a categorical loss, got {loss.name}", "metrics"
            )
    means = LOSSES | {"brier": registry.PROBABILITY_BRIER if loss.for_logits else registry.LOGIT_BRIER}
    if "ece" not in names:  # Its statistics give the accuracy without another pass.
        means["accuracy"] = _select_accuracy(loss)
    return tuple(means[name] for name in names if name in means), tuple(
        name for name in names if name not in means
    )


def _select_accuracy(loss: Loss) -> Loss:
    if loss.categorical:
        return registry.ACCURACY
    return registry.PROBABILITY_ACCURACY if loss.for_logits else registry.LOGIT_ACCURACY


def _check_metrics(options: LossOptions) -> None:
    is_categorical = options.loss.categorical
    for metric in options.metrics:
        if metric.categorical != is_categorical:
            allowed = format_loss_names(lambda loss: loss.categorical == is_categorical)
            raise InvalidInput(
                f"metrics holds {metric.name!r}, which reads another kind of label than {options.loss.name}. "
                f"Allowed: {allowed}",
                "metrics",
            )
    names = {loss.name for loss in options.losses}
    if {"binaryerror", "binarylog"} <= names and "threshold" not in options.hyperparameters:
        raise InvalidInput(
            "binaryerror beside binarylog needs a threshold, such as 0.5: its default of 0 would classify "
            "every probability as present",
            "threshold",
        )


def _check_applicable(options: LossOptions, fields: Mapping[str, Any], is_matlab: bool) -> None:
    def reject_if_set(name: str, requirement: str) -> None:
        if name in fields:
            raise build_inapplicable_error(name, fields[name], requirement)

    for name in options.hyperparameters:
        # Metrics are never smoothed.
        readers = options.losses[:1] if name == "label_smoothing" else options.losses
        if all(loss.option != name for loss in readers) and not (
            name == "threshold" and options.counts_attributes
        ):
            names = format_loss_names(lambda loss, name=name: loss.option == name)
            reject_if_set(name, f"one of {names}, got {', '.join(loss.name for loss in readers)}")
    actual = ", ".join(loss.name for loss in options.losses)
    counts_softmax = (
        options.loss.categorical
        and not options.loss.for_logits
        and any(name in ("ece", *RANKING_METRICS) for name in options.statistics)
    )
    if not (options.entropy or counts_softmax or any(loss.applies_softmax for loss in options.losses)):
        for name in ("softcap", "temperature"):
            reject_if_set(
                name, f"one of {format_loss_names(lambda loss: loss.applies_softmax)}, got {actual}"
            )
    if options.loss.name != "softmaxlog":
        reject_if_set("z_loss", f"loss='softmaxlog', got {options.loss.name!r}")
    if LOSSES["binaryfocal"] not in options.losses:
        reject_if_set("alpha", f"binaryfocal, got {actual}. focal takes its alpha as class_weights")
    if options.reads_probabilities:
        reject_if_set("entropy", f"a loss of logits, got {actual}")
    if options.reduction != "mean":
        reject_if_set("normalizer", f"reduction='mean', got {options.reduction!r}")
    if not options.loss.categorical:
        for name in ("predictions", "entropy", *([] if options.statistics else ["class_axis"])):
            reject_if_set(name, f"a categorical loss, got {options.loss.name}")
    if is_matlab:
        reject_if_set("class_axis", "Python's convention; in MATLAB's the classes are the third axis")
        reject_if_set("ignore_index", "Python's convention; in MATLAB's the label 0 skips a position")
