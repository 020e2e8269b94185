"""The registry of losses: `LOSSES` maps each public name to its formula and properties."""

from dataclasses import dataclass
from functools import cached_property

from lossd_server.losses import (
    binary,
    classification,
    divergence,
    focal,
    margin,
    ranking,
    softmax,
    target_only,
)
from lossd_server.losses.formula import Categorical, Formula, Pointwise


@dataclass(frozen=True)
class Loss:
    """A named loss."""

    name: str
    formula: Formula
    option: str | None = None
    """The name of the option that sets the formula's hyperparameter."""
    default: float = 0.0
    """The hyperparameter if that option is unset, or if the loss has none."""
    soft_formula: Formula | None = None
    """The formula for soft or smoothed labels, if the loss takes them."""
    differentiable: bool = True
    """False for error rates, whose gradient is 0."""
    piecewise_linear: bool = False
    """The gradient does not shrink near the minimum, so a fit must not increase its step size."""
    has_unit_gradient: bool = False
    """Each derivative lies in [−1, 1], unless the labels are class probabilities."""
    for_logits: str | None = None
    """For a loss that takes probabilities, the name of the equivalent loss for logits."""
    applies_softmax: bool = False
    """The options in `modifiers` apply to its formulas."""
    requires_soft_labels: bool = False
    """It would be infinite for class indices and sparse labels."""
    convex: bool = True
    """In the scores, without `softcap` and `z_loss`."""

    @cached_property
    def categorical(self) -> bool:
        """Whether a position has one class, as opposed to one binary label for each score."""
        return isinstance(self.formula, Categorical)

    @property
    def compares_classes(self) -> bool:
        """Whether the loss reads the scores of non-target classes, and so needs at least two classes."""
        return isinstance(self.formula, Categorical) and not self.formula.uses_only_target_score


_LOGISTIC = Pointwise(binary.compute_logistic, binary.compute_weighted_logistic)

LOSSES = {
    loss.name: loss
    for loss in (
        Loss("classerror", ranking.TOP_K_ERROR, default=1, differentiable=False),
        Loss("topkerror", ranking.TOP_K_ERROR, "top_k", 5, differentiable=False),
        Loss("log", target_only.LOG, for_logits="softmaxlog"),
        Loss(
            "softmaxlog",
            softmax.SOFTMAX_LOG,
            "label_smoothing",
            soft_formula=softmax.SMOOTHED_SOFTMAX_LOG,
            has_unit_gradient=True,
            applies_softmax=True,
        ),
        Loss("mhinge", target_only.TARGET_HINGE, "margin", 1, piecewise_linear=True, has_unit_gradient=True),
        Loss("mshinge", margin.STRUCTURED_HINGE, "margin", 1, piecewise_linear=True, has_unit_gradient=True),
        Loss("svm", margin.SVM, "margin", 1, piecewise_linear=True),
        Loss("squaredsvm", margin.SQUARED_SVM, "margin", 1),
        Loss("focal", focal.FOCAL, "gamma", 2, applies_softmax=True, convex=False),
        Loss(
            "kl",
            softmax.SOFTMAX_LOG,
            soft_formula=divergence.FORWARD_KL,
            has_unit_gradient=True,
            applies_softmax=True,
        ),
        Loss(
            "reversekl",
            divergence.REVERSE_KL,
            soft_formula=divergence.REVERSE_KL,
            applies_softmax=True,
            requires_soft_labels=True,
            convex=False,
        ),
        Loss("binaryerror", Pointwise(binary.compute_binary_error), "threshold", differentiable=False),
        Loss(
            "binarylog",
            Pointwise(binary.compute_binary_log),
            soft_formula=Pointwise(binary.compute_soft_binary_log),
            for_logits="logistic",
        ),
        Loss("logistic", _LOGISTIC, soft_formula=_LOGISTIC, has_unit_gradient=True),
        Loss(
            "hinge",
            Pointwise(binary.compute_hinge),
            "margin",
            1,
            piecewise_linear=True,
            has_unit_gradient=True,
        ),
        Loss(
            "binaryfocal", focal.BINARY_FOCAL, "gamma", 2, soft_formula=focal.SOFT_BINARY_FOCAL, convex=False
        ),
    )
}

# Metrics that are means over the positions. They take the place of a loss in `metrics`, but not in `loss`.
ACCURACY = Loss("accuracy", classification.ACCURACY, default=1)
LOGIT_ACCURACY = Loss("accuracy", classification.BINARY_ACCURACY, "threshold")
PROBABILITY_ACCURACY = Loss("accuracy", classification.BINARY_ACCURACY, "threshold", 0.5)
LOGIT_BRIER = Loss("brier", classification.SOFTMAX_BRIER, applies_softmax=True)
PROBABILITY_BRIER = Loss("brier", classification.PROBABILITY_BRIER, for_logits="softmaxlog")
