"""The option handling and shape rules that the PyTorch and JAX losses share.

Both work on *flat* arguments: those of `evaluate`, with each array of a tuple under its own name.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeGuard

import numpy as np

from lossd._errors import InvalidInput
from lossd._labels import SparseLabels, Teacher
from lossd._linear import get_head_arrays
from lossd._options import Options, check_option_names
from lossd._requests import build_message
from lossd._utils.array_libraries import wrap_argument
from lossd._utils.device_arrays import DeviceArray
from lossd.v1.evaluate_pb2 import AttributeLoss, EvaluateRequest

SECOND_DERIVATIVE_ERROR = "cannot be differentiated twice: lossd has no second derivatives"

UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("gradient", "head_gradient", "dzdy"), "Differentiate the loss that is returned"),
    "result_device": "Its results are always on the device of the scores",
    "convention": "Use client.evaluate or client.vl_nnloss",
}
"""The options of `evaluate` that a differentiable loss rejects, each with its alternative."""
SUPPORTED_OPTIONS = tuple(name for name in Options.__annotations__ if name not in UNSUPPORTED_OPTIONS)
GRADIENT_FIELDS = {"scores": "dzdx", "head_weight": "dzdw", "head_bias": "dzdb"}
"""Maps each differentiable argument to the field of `Result` that holds its gradient."""
_ATTRIBUTE_LOSSES = frozenset(
    value.name.removeprefix("ATTRIBUTE_LOSS_").lower() for value in AttributeLoss.DESCRIPTOR.values
)
_ROW_ARGUMENTS = "scores", "labels", "label_indices", "instance_weights"
"""The arguments whose first axis is the batch axis, unless it is broadcast."""


def check_options(names: Iterable[str], supported: Collection[str], alternatives: Mapping[str, str]) -> None:
    """Raises `InvalidInput` for a name that is in `alternatives`, or is not in `supported`."""
    for name in names:
        if name in alternatives:
            raise InvalidInput(f"{name} is not an option of this loss. {alternatives[name]}", name)
    check_option_names(names, supported)


def flatten_arguments(arguments: dict[str, Any]) -> None:
    """Replaces a tuple `head`, `SparseLabels` and a `Teacher` with their fields, in place."""
    if arguments.get("head") is not None:
        _flatten_head(arguments, "head")
    if isinstance(labels := arguments["labels"], Teacher):
        arguments["labels"], arguments["teacher"], arguments["teacher_softcap"] = labels
        arguments["label_type"] = "Teacher"
        _flatten_head(arguments, "teacher")
    elif isinstance(labels, SparseLabels):
        arguments["label_indices"], arguments["labels"] = labels
        arguments["label_type"] = "SparseLabels"


def nest_arguments(arguments: dict[str, Any]) -> None:
    """Reverses `flatten_arguments`, in place. A missing field is None."""
    if "head_weight" in arguments:
        arguments["head"] = _pop_head(arguments, "head")
    if (label_type := arguments.pop("label_type", None)) == "Teacher":
        head, softcap = _pop_head(arguments, "teacher"), arguments.pop("teacher_softcap", None)
        arguments["labels"] = Teacher(arguments.get("labels"), head, softcap)
    elif label_type == "SparseLabels":
        arguments["labels"] = SparseLabels(arguments.pop("label_indices", None), arguments.get("labels"))


def _flatten_head(arguments: dict[str, Any], name: str) -> None:
    if is_head_tuple(arguments[name]):
        arguments[f"{name}_weight"], bias = arguments.pop(name)
        if bias is not None:
            arguments[f"{name}_bias"] = bias


def _pop_head(arguments: dict[str, Any], name: str) -> Any:
    if f"{name}_weight" in arguments:
        return arguments.pop(f"{name}_weight"), arguments.pop(f"{name}_bias", None)
    return arguments.pop(name, None)


def is_head_tuple(head: Any) -> TypeGuard[tuple[Any, Any]]:
    """Returns whether `head` is `(weight, bias)`. `evaluate` validates any other value."""
    return isinstance(head, tuple) and len(head) == 2 and head[0] is not None


def get_scalar_option(options: Mapping[str, Any], name: str, default: Any) -> Any:
    """Returns an option as the server would receive it. Raises `InvalidInput` if it has the wrong type."""
    if (value := options.get(name)) is None:
        return default
    if type(value) is type(default):
        return value
    return getattr(build_message(EvaluateRequest(), {name: value}).header, name)


def is_unreduced(options: Mapping[str, Any]) -> bool:
    return get_scalar_option(options, "reduction", "mean") == "none"


def is_attribute_loss(options: Mapping[str, Any]) -> bool:
    """Returns whether the loss has one label for each score. Tracing needs this without calling a server."""
    return get_scalar_option(options, "loss", "softmaxlog").lower() in _ATTRIBUTE_LOSSES


def has_head(arguments: Mapping[str, Any]) -> bool:
    return "head_weight" in arguments or arguments.get("head") is not None


def requires_backward_rpc(arguments: Mapping[str, Any], head_gradient: bool) -> bool:
    """Returns whether a gradient sums over positions, and so depends on each one's upstream gradient."""
    return is_unreduced(arguments) and (
        head_gradient or (has_head(arguments) and is_attribute_loss(arguments))
    )


def get_class_axis(arguments: Mapping[str, Any]) -> int:
    """Returns the axis of the scores that holds the classes, or the features if there is a head."""
    if has_head(arguments):
        return -1
    return get_scalar_option(arguments, "class_axis", min(1, arguments["scores"].ndim - 1))


def get_reduced_axis(arguments: Mapping[str, Any]) -> int | None:
    """Returns the class axis if the loss is categorical and unreduced, whose output lacks it; else None."""
    return get_class_axis(arguments) if is_unreduced(arguments) and not is_attribute_loss(arguments) else None


def compute_position_shape(arguments: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns the shape of the unreduced loss."""
    shape = tuple(arguments["scores"].shape)
    if not is_attribute_loss(arguments):
        # An axis that is out of range removes nothing here, and the server rejects it.
        class_axis = get_class_axis(arguments)
        return tuple(size for axis, size in enumerate(shape) if class_axis not in (axis, axis - len(shape)))
    if not has_head(arguments):
        return shape
    # With one attribute the labels may omit the last axis, and then the loss does too.
    if len(_get_shape(arguments["labels"])) == len(shape) - 1:
        return shape[:-1]
    if (weight := arguments.get("head_weight")) is None:
        weight = get_head_arrays("head", arguments["head"])["head_weight"]
    return *shape[:-1], *weight.shape[:1]


def find_row_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """Returns the arrays to split along their first axis, so that each shard of a batch is a separate call.

    The list is empty if the losses of such shards would not add up to that of the batch.
    """
    scores = arguments["scores"]
    if scores.ndim < 2 or get_class_axis(arguments) in (0, -scores.ndim):
        return []
    if arguments.get("l1") is not None or arguments.get("l2") is not None:
        return []
    # PyTorch's weights are aligned with the last axis, and may or may not reach the first.
    if is_attribute_loss(arguments) and any(
        len(_get_shape(arguments.get(name))) > 1 for name in ("weight", "pos_weight")
    ):
        return []
    return [name for name in _ROW_ARGUMENTS if _get_shape(arguments.get(name))[:1] == tuple(scores.shape[:1])]


def _get_shape(value: Any) -> tuple[int, ...]:
    """`np.shape`, in a form that TorchDynamo can trace."""
    return np.shape(value) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def copy_array_options(options: Mapping[str, Any], array_type: type) -> dict[str, Any]:
    """Returns `options` with copies of its arrays, which the caller may modify before a deferred call."""
    return {
        name: _copy_array(name, value) if isinstance(value, array_type | np.ndarray) else value
        for name, value in options.items()
    }


def _copy_array(name: str, value: Any) -> Any:
    array = wrap_argument(name, value)
    return array.library.copy_array(array.value) if isinstance(array, DeviceArray) else array.copy()
