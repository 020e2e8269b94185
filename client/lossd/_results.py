"""The return values of the client's methods."""

from dataclasses import dataclass, replace
from math import isclose, isnan
from typing import Any, Self

import numpy as np

from lossd._errors import InvalidInput
from lossd._metrics.statistics import STATISTICS_FIELDS, STATISTICS_METRICS, Statistics
from lossd._protocol.message import TensorMessage
from lossd._utils.reductions import compute_mean


@dataclass(eq=False, repr=False, slots=True)
class Result:
    """The loss of a batch.

    `a + b` and `sum(results)` return the result of the combined batches, without arrays and without a
    `normalizer`. They raise `InvalidInput` if the results are not comparable.

    Attributes:
        loss: The reduced loss plus `penalty`. With `reduction="none"`, an array over the positions.
        total: The sum of the weighted losses.
        weight: The sum of the weights of the counted positions: the denominator of the mean.
        count: The number of positions that were not ignored.
        ignored: The number of ignored positions.
        loss_name: The loss that was computed.
        reduction: The reduction that was applied.
        metric_weight: The denominator of the metrics: `weight` without the class weights.
        dzdx: The gradient with respect to the scores, or to the features if there is a head.
        predictions: The argmax of each position.
        penalty: The contribution of `l1` and `l2` to `loss`. A sum of results includes it once.
        dzdw: The gradient with respect to the head's weight.
        dzdb: The gradient with respect to the head's bias.
        loss_options: The non-default options of the loss and the metrics, as text.
        class_count: The number of classes of a categorical loss; 0 for a multi-label loss.
        class_weights_digest: A hexadecimal checksum of `class_weights` or `pos_weight`; empty without them.
        entropy: The entropy of each position's softmax in nats, including ignored positions.
        statistics: The counts behind the classification metrics, or None if none needs any.

    Example:
        >>> first, second = (client.evaluate([[3.0, 0.0]], [label], loss="svm") for label in (0, 1))
        >>> (first + second).loss, (first + second).count
        (2.0, 2)
    """

    loss: Any
    total: float
    weight: float
    count: int
    ignored: int
    _metrics: dict[str, float]
    loss_name: str
    reduction: str
    metric_weight: float
    dzdx: np.ndarray | None = None
    predictions: np.ndarray | None = None
    penalty: float = 0.0
    dzdw: np.ndarray | None = None
    dzdb: np.ndarray | None = None
    loss_options: str = ""
    class_count: int = 0
    class_weights_digest: str = ""
    entropy: np.ndarray | None = None
    statistics: Statistics | None = None

    @property
    def metrics(self) -> dict[str, float]:
        """The value of each requested metric other than "confusion", by lower-case name."""
        # A sum computes these on demand, because its partial sums never need them.
        if self.statistics and not self._metrics.keys() & self.statistics.names:
            self._metrics = dict(sorted((self._metrics | self.statistics.metrics).items()))
        return self._metrics

    @property
    def per_class(self) -> dict[str, np.ndarray]:
        """For each requested macro metric, its value for each class, or NaN where that is undefined."""
        return self.statistics.per_class if self.statistics else {}

    @property
    def confusion_matrix(self) -> np.ndarray | None:
        """With the metric "confusion", a (D, D) array whose rows are labels and columns predictions."""
        return self.statistics.confusion if self.statistics else None

    @classmethod
    def from_message(cls, response: TensorMessage) -> Self:
        header, arrays = response
        metrics = header.metrics
        # Positional arguments are faster, and this runs in every call.
        return cls(
            arrays.get("losses", header.loss),
            header.total,
            header.weight,
            header.count,
            header.ignored,
            {name: metrics[name] for name in sorted(metrics)} if metrics else {},
            header.loss_name,
            header.reduction,
            header.metric_weight,
            arrays.get("dzdx"),
            arrays.get("predictions"),
            header.penalty,
            arrays.get("dzdw"),
            arrays.get("dzdb"),
            header.loss_options,
            header.class_count,
            header.class_weights_digest.hex(),
            arrays.get("entropy"),
            None if STATISTICS_FIELDS.isdisjoint(arrays) else Statistics.from_arrays(metrics, arrays),
        )

    def __add__(self, other: "Result") -> "Result":
        if not isinstance(other, Result):
            return NotImplemented
        self._check_comparable(other)
        metric_weight = self.metric_weight + other.metric_weight
        metrics = {}
        for name, mean in self._metrics.items():
            if name not in STATISTICS_METRICS:
                metric_total = mean * self.metric_weight + other._metrics[name] * other.metric_weight
                metrics[name] = compute_mean(metric_total, metric_weight)
        return replace(
            self,
            total=self.total + other.total,
            weight=self.weight + other.weight,
            count=self.count + other.count,
            ignored=self.ignored + other.ignored,
            metric_weight=metric_weight,
            _metrics=metrics,
            statistics=self.statistics and other.statistics and self.statistics + other.statistics,
        )._reduce_totals()

    def __radd__(self, other: int) -> "Result":
        """Supports `sum(results)`, which starts from 0."""
        return self._reduce_totals() if other == 0 else NotImplemented

    def __repr__(self) -> str:
        names = "loss", "total", "weight", "count", "ignored", "metrics", "loss_name", "reduction", "penalty"
        return f"Result({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _get_metric_names(self) -> list[str]:
        return sorted({*self._metrics, *(self.statistics.names if self.statistics else ())})

    def _check_comparable(self, other: "Result") -> None:
        weights_name = "class_weights" if self.class_count else "pos_weight"
        settings = [
            ("loss", self.loss_name, other.loss_name),
            ("reduction", self.reduction, other.reduction),
            ("metrics", self._get_metric_names(), other._get_metric_names()),
            ("loss_options", self.loss_options, other.loss_options),
            ("class_count", self.class_count, other.class_count),
            (weights_name, self.class_weights_digest or None, other.class_weights_digest or None),
        ]
        for name, left, right in settings:
            if left != right:
                raise InvalidInput(f"cannot add results with different {name}: {left!r} and {right!r}", name)
        # The tolerance accepts one head that was evaluated in two precisions.
        if not (isclose(self.penalty, other.penalty, rel_tol=1e-6) or isnan(self.penalty)):
            raise InvalidInput(
                f"cannot add a result with penalty {self.penalty} to one with penalty {other.penalty}: "
                "their head, l1 or l2 differs"
            )

    def _reduce_totals(self) -> "Result":
        """Returns a copy without arrays, whose `loss` is recomputed from `total` and `weight`."""
        loss = None
        if self.reduction == "mean":
            loss = compute_mean(self.total, self.weight) + self.penalty
        elif self.reduction == "sum":
            loss = self.total
        return replace(self, loss=loss, dzdx=None, predictions=None, dzdw=None, dzdb=None, entropy=None)


@dataclass(frozen=True)
class GradientCheck:
    """A comparison of the analytic gradient with central differences, on a sample of coordinates.

    Attributes:
        ok: Whether every relative error is at most 1e-6 and the loss is not NaN.
        max_relative_error: The largest relative error.
        checked: The number of coordinates that were compared.
        kinks: The number of additional coordinates at a non-differentiable point, where the analytic
            value lies between the one-sided derivatives.
        worst: The coordinate with the largest error, such as `dzdw[3, 17]`.
    """

    ok: bool
    max_relative_error: float
    checked: int
    kinks: int
    worst: str

    @classmethod
    def from_message(cls, response: TensorMessage) -> Self:
        header = response.header
        return cls(header.ok, header.max_relative_error, header.checked, header.kinks, header.worst)


@dataclass(frozen=True)
class Info:
    """The capabilities of a server.

    Attributes:
        version: The server's lossd version.
        devices: The devices that it computes on, such as "cpu" or "cuda:0".
        losses: The names of its losses.
        limits: Its size limits, by name.
        notes: The reason for each fast path that is disabled, such as shared memory.
    """

    version: str
    devices: list[str]
    losses: list[str]
    limits: dict[str, int]
    notes: list[str]

    @classmethod
    def from_message(cls, response: TensorMessage) -> Self:
        header = response.header
        limits = dict(sorted(header.limits.items()))
        return cls(header.version, list(header.devices), list(header.losses), limits, list(header.notes))
