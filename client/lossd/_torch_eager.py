"""The usual call in eager mode, without the dispatcher and without a copy of the gradient."""

from collections.abc import Sequence
from math import isfinite
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function

from lossd._autodiff import (
    GRADIENT_FIELDS,
    SECOND_DERIVATIVE_ERROR,
    get_reduced_axis,
    requires_backward_rpc,
)
from lossd._client import Client
from lossd._torch_operator import (
    Outputs,
    execute_call,
)
from lossd._utils.array_libraries import wrap_argument
from lossd._utils.device_arrays import DeviceArray

_MIN_IN_PLACE_ELEMENTS = 1 << 16
"""Copying a smaller gradient on a CPU takes less time than `_add_release_probe`."""
_PLAIN_TYPES = Tensor, nn.Parameter


def compute_eager_loss(module: Any, arguments: dict[str, Any]) -> Tensor | None:
    """Bypasses the dispatcher, which takes longer than a small loss. Returns None if the call requires it."""
    if torch.compiler.is_dynamo_compiling():
        return None
    inputs, is_grad_enabled, gradient, head_gradient = [], torch.is_grad_enabled(), False, False
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            continue
        if type(value) not in _PLAIN_TYPES or value.is_meta:
            return None
        if name in GRADIENT_FIELDS:
            inputs.append(value)
        if is_grad_enabled and value.requires_grad:
            if name not in GRADIENT_FIELDS:
                return None
            gradient |= name == "scores"
            head_gradient |= name != "scores"
    if "reduction" in arguments and is_grad_enabled and requires_backward_rpc(arguments, head_gradient):
        return None
    try:
        loss, *gradients = _EagerFunction.apply((module, arguments, gradient, head_gradient), *inputs)
    except RuntimeError as error:
        # PyTorch has no other public way to tell that a transform of torch.func is active.
        if "setup_context" not in str(error):
            raise
        return None
    for tensor in gradients:
        if tensor is not None and (tensor.numel() >= _MIN_IN_PLACE_ELEMENTS or tensor.is_cuda):
            return _add_release_probe(loss)
    return loss


class _EagerFunction(Function):  # type: ignore[misc]
    """The operator and its derivative, for tensors that have storage."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> Outputs:
        module, arguments, gradient, head_gradient = call
        ctx.client = client = module.client
        outputs = execute_call(module, client, arguments.copy(), gradient, head_gradient)[: 1 + len(inputs)]
        ctx.reduced_axis = get_reduced_axis(arguments) if outputs[0].ndim else None
        ctx.release_probe = None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*outputs[1:])
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *second_order_gradients: Tensor | None) -> Any:
        reject_second_derivative(second_order_gradients)
        if grad_output is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.reduced_axis is not None:
            grad_output = grad_output.unsqueeze(ctx.reduced_axis)
        probe = ctx.release_probe
        can_overwrite = probe is not None and probe() is None and not torch.is_grad_enabled()
        return None, *[
            None if gradient is None else _scale_gradient(gradient, grad_output, ctx.client, can_overwrite)
            for gradient in ctx.saved_tensors
        ]


def reject_second_derivative(second_order_gradients: Sequence[Tensor | None]) -> None:
    for gradient in second_order_gradients:
        if gradient is not None:
            raise RuntimeError(f"RemoteLoss {SECOND_DERIVATIVE_ERROR}")


def _add_release_probe(loss: Any) -> Tensor:
    """Returns `loss * 1`, whose saved factor tells the backward pass whether the graph is retained.

    If it is not, autograd frees the factor before the node of `loss` runs, which may then give its saved
    gradients away. Saved-tensor hooks may free it at once, and then it tells nothing.
    """
    factor = torch.from_numpy(np.array(1, np.float32))
    product, factor_reference = loss * factor, ref(factor)
    del factor
    if factor_reference() is not None:
        loss.grad_fn.release_probe = factor_reference
    return product


def multiply_gradient(gradient: Tensor, grad_output: Tensor) -> Tensor:
    """Returns their product, in which an ignored position stays 0 even if `grad_output` is not finite.

    Autograd then casts it to the input's dtype, so a loss scale is applied before rounding to float16.
    """
    return torch.where(gradient == 0, gradient, gradient * grad_output.to(gradient.device))


def _scale_gradient(gradient: Tensor, grad_output: Tensor, client: Client, can_overwrite: bool) -> Tensor:
    """`multiply_gradient`, in one pass or none where the values of `grad_output` permit it."""
    if not (gradient.is_cpu and grad_output.is_cpu):
        grad_output = grad_output.to(gradient.device)
    is_cuda = gradient.is_cuda
    if (can_overwrite or not is_cuda) and _is_constant(grad_output):
        if is_cuda and _scale_on_device(gradient, grad_output, client):
            return gradient.detach()
        scale = None if grad_output.ndim else grad_output.item()
        if (grad_output == 1).all() if scale is None else scale == 1:
            return gradient.detach() if can_overwrite else gradient.clone()
        if grad_output.isfinite().all() if scale is None else isfinite(scale):
            return gradient.detach().mul_(grad_output) if can_overwrite else gradient * grad_output
    return multiply_gradient(gradient, grad_output)


def _is_constant(tensor: Tensor) -> bool:
    """Returns whether `tensor` is neither traced, batched nor differentiated, so its values can be used."""
    try:
        return not (torch.compiler.is_compiling() or tensor.requires_grad) and tensor.data_ptr() != 0
    except RuntimeError:
        return False


def _scale_on_device(gradient: Tensor, grad_output: Tensor, client: Client) -> bool:
    """Scales with a kernel that tests for 1 itself, so the host does not wait. Returns False if it cannot."""
    is_per_row = grad_output.shape == (*gradient.shape[:-1], 1)
    if not (gradient.numel() and gradient.is_contiguous() and (grad_output.ndim == 0 or is_per_row)):
        return False
    arrays = wrap_argument("dzdx", gradient), wrap_argument("dzdy", grad_output.contiguous())
    return all(isinstance(array, DeviceArray) for array in arrays) and client._transport.scale_gradient(
        *arrays
    )
