"""Translates PyTorch's `weight` to the options of `evaluate`.

lossd divides a mean by the sum of the weights, as `cross_entropy` does. PyTorch's binary and margin losses
do not include `weight` in the denominator, so their calls need a `normalizer`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lossd._autodiff import get_scalar_option, is_attribute_loss
from lossd._errors import InvalidInput
from lossd._results import Result
from lossd._utils.arrays import as_array

_MARGIN_LOSSES = "svm", "squaredsvm"
_WEIGHTED_FIELDS = "loss", "total", "dzdx", "dzdw", "dzdb", "class_weights_digest"
"""The fields of a `Result` that `weight` changes."""

type ResultTransform = Callable[[Result], Result]


def translate_weights(
    scores: Tensor, options: dict[str, Any], evaluate: Callable[..., Result]
) -> ResultTransform | None:
    """Replaces `weight` in `options`, which also holds the labels.

    Args:
        scores: The first argument of the call.
        options: Its other arguments. Modified in place.
        evaluate: `Client.evaluate`, for an additional call without `weight` if the metrics or the
            denominator require one.

    Returns:
        A function that corrects the denominator and the metrics of the call's result, or None.
    """
    if options.get("pos_weight") is not None and scores.ndim > 2 and options.get("head") is None:
        options["pos_weight"] = _align_with_last_axis(options["pos_weight"], scores)
    if (weight := options.pop("weight", None)) is None:
        return None
    loss = get_scalar_option(options, "loss", "softmaxlog").lower()
    is_categorical = not is_attribute_loss(options)
    if is_categorical and options.get("class_weights") is not None:
        raise InvalidInput("weight and class_weights cannot both be given for a categorical loss", "weight")
    if is_categorical and loss not in _MARGIN_LOSSES:
        options["class_weights"] = weight
        return None
    for name in ("l1", "l2"):
        if get_scalar_option(options, name, 0):
            raise InvalidInput(
                f"{name} cannot be combined with weight for loss={loss!r}. "
                "Add the penalty to the returned loss instead",
                name,
            )

    dtype = torch.float64 if scores.dtype == torch.float64 else torch.float32
    labels = _to_tensor("labels", options["labels"], dtype)
    is_counted = labels != get_scalar_option(options, "ignore_index", -100)
    # The labels of a categorical loss can be broadcast over spatial axes, so they may not give the count.
    has_one_label_per_position = not is_categorical or scores.ndim == 2
    unweighted = None
    if has_one_label_per_position and all(
        options.get(name) is None for name in ("instance_weights", "metrics")
    ):
        denominator = float(is_counted.sum())
    else:
        unweighted = evaluate(scores, **options)
        denominator = unweighted.weight
    if get_scalar_option(options, "reduction", "mean") == "mean" and options.get("normalizer") is None:
        options["normalizer"] = denominator

    if is_categorical:
        options["class_weights"] = weight
    else:
        options["instance_weights"] = _expand_instance_weights(options, labels) * _expand_weight(
            weight, labels
        )

    def correct_result(result: Result) -> Result:
        if unweighted is not None:
            result = replace(unweighted, **{name: getattr(result, name) for name in _WEIGHTED_FIELDS})
        loss_options = [result.loss_options, "weight" if is_categorical else ""]
        return replace(
            result,
            weight=denominator,
            metric_weight=denominator,
            loss_options=", ".join(filter(None, loss_options)),
        )

    return correct_result


def _align_with_last_axis(pos_weight: Any, scores: Tensor) -> Any:
    """PyTorch puts a vector on the last axis, where `evaluate` rejects one that also fits axis 1."""
    if not isinstance(pos_weight, Tensor):
        pos_weight = as_array("pos_weight", pos_weight)
    is_on_last_axis = tuple(pos_weight.shape) == scores.shape[-1:]
    return pos_weight.reshape(*[1] * (scores.ndim - 1), -1) if is_on_last_axis else pos_weight


def _expand_instance_weights(options: Mapping[str, Any], labels: Tensor) -> Tensor:
    """Returns `instance_weights`, which the server has validated, in the shape of `labels`."""
    if options.get("instance_weights") is None:
        return torch.ones_like(labels)
    weights = _to_tensor("instance_weights", options["instance_weights"], labels.dtype).to(labels.device)
    # Unlike PyTorch's weights, these are aligned with the first axis. Any surplus axis has length 1.
    shape = (*weights.shape, *[1] * labels.ndim)[: labels.ndim]
    return weights.reshape(shape).expand_as(labels)


def _expand_weight(value: Any, labels: Tensor) -> Tensor:
    """Validates a weight, and broadcasts it to the shape of `labels` as PyTorch does."""
    weight = _to_tensor("weight", value, labels.dtype)
    is_invalid = ~(weight.isfinite() & (weight >= 0))
    if is_invalid.any():
        index = tuple(is_invalid.nonzero()[0].tolist())
        raise InvalidInput(
            f"weight contains {weight[index].item()}. Allowed: finite numbers of at least 0", "weight", index
        )
    try:
        expanded = weight.expand_as(labels)
    except RuntimeError as error:
        raise InvalidInput(
            f"weight has shape {tuple(weight.shape)}, which does not broadcast to the labels' shape "
            f"{tuple(labels.shape)}",
            "weight",
        ) from error
    return expanded.to(labels.device)


def _to_tensor(name: str, value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(dtype)
    return torch.from_numpy(as_array(name, value).astype("float64")).to(dtype)
