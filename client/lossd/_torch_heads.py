"""Extracts the weight and the bias from a PyTorch module that is used as a head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lossd._autodiff import is_head_tuple
from lossd._errors import InvalidInput
from lossd._labels import Teacher
from lossd._utils.array_libraries import wrap_in_tensor
from lossd._utils.arrays import as_array

_PLACEHOLDER_LOGITS = torch.empty(0, device="cpu", requires_grad=True)
"""It requires grad so that a backward hook wraps it, which replaces it with another tensor."""


class _LinearRecord(NamedTuple):
    """A placeholder for the logits. Unlike a tensor, it cannot be modified in place."""

    logits: Tensor
    weight: Tensor
    bias: Tensor | None


class _FeatureProbe:
    """A placeholder for features that supports no function but `F.linear`, which returns its arguments."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not nn.functional.linear:
            return NotImplemented
        return _record_linear(*arguments, **(keywords or {}))


def _record_linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> _LinearRecord:
    return _LinearRecord(_PLACEHOLDER_LOGITS, weight, bias)


def parse_head(argument: str, head: Any) -> Any:
    """Returns a module or a tuple as the tensors `(weight, bias)`, and any other value unchanged."""
    if isinstance(head, nn.Embedding):
        return head.weight, None
    if isinstance(head, nn.Module):
        return _trace_linear(argument, head)
    if not is_head_tuple(head):
        return head
    return tuple(
        array if array is None or isinstance(array, Tensor) else wrap_in_tensor(as_array(argument, array))
        for array in head
    )


def parse_teacher(teacher: Teacher) -> Teacher:
    """Parses its head, and detaches it: the parameters of a module require grad unless they are frozen."""
    head = parse_head("teacher", teacher.head)
    if is_head_tuple(head):
        head = tuple(None if tensor is None else tensor.detach() for tensor in head)
    return Teacher(teacher.features, head, teacher.softcap)


def _trace_linear(argument: str, head: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Calls `head` on a placeholder, so that hooks such as those of pruning update its weight.

    Raises `InvalidInput` unless it returns the result of one `F.linear` of its input.
    """
    if getattr(type(head), "forward", None) is nn.Linear.forward and _is_sharded(head):
        # Its hooks only gather and redistribute tensors, which `compute_distributed_loss` does instead.
        return head.weight, head.bias  # type: ignore[return-value]
    message = (
        f"{argument} is a {type(head).__name__}, whose forward or hooks the server cannot run. "
        "Allowed: a module that computes only F.linear, an nn.Embedding, a tuple (weight, bias) "
        "or a lossd.Linear"
    )
    try:
        output = head(_FeatureProbe())
    except (TypeError, AttributeError, NotImplementedError) as error:
        raise InvalidInput(message, argument) from error
    if not (isinstance(output, _LinearRecord) and output.logits is _PLACEHOLDER_LOGITS):
        raise InvalidInput(message, argument)
    return output.weight, output.bias


def _is_sharded(head: nn.Module) -> bool:
    return any(hasattr(parameter, "device_mesh") for parameter in head.parameters())
