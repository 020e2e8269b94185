"""The derivative of `lossd::evaluate`, for autograd, `torch.func` and `torch.compile`.

The forward pass fetches the gradients with the loss, and the backward pass scales them. They are outputs
too, so that a second derivative reaches the backward pass and can be rejected. A gradient that the forward
pass could not fetch is *deferred*: the backward pass makes a second call.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from lossd._autodiff import (
    GRADIENT_FIELDS,
    copy_array_options,
    get_reduced_axis,
    requires_backward_rpc,
)
from lossd._errors import InvalidInput
from lossd._linear import Linear
from lossd._torch_eager import compute_eager_loss, multiply_gradient, reject_second_derivative
from lossd._torch_operator import (
    Call,
    Outputs,
    evaluate_operator,
    get_call,
    register_call,
    register_compiled_call,
)

_OPERATOR_SCORES_INDEX = 4
_TRACEABLE_TYPES = Tensor, np.ndarray, Linear, str, int, float, list, tuple


def compute_loss(module: Any, arguments: dict[str, Any]) -> Tensor:
    """Returns the differentiable loss of the flat `arguments`, from the client of the RemoteLoss `module`."""
    if (loss := compute_eager_loss(module, arguments)) is not None:
        return loss
    if any(hasattr(value, "device_mesh") for value in arguments.values() if isinstance(value, Tensor)):
        # Imported here because DTensor is slow to import, and missing from some builds.
        from lossd._torch_distributed import compute_distributed_loss

        return compute_distributed_loss(compute_loss, module, arguments)
    if torch.compiler.is_dynamo_compiling() and all(
        value is None or isinstance(value, _TRACEABLE_TYPES) for value in arguments.values()
    ):
        return _trace_loss(module, arguments)
    return _dispatch_loss(module, arguments)


@torch.compiler.disable
def _dispatch_loss(module: Any, arguments: dict[str, Any]) -> Tensor:
    """`compute_loss` through the operator. Under `torch.compile`, it breaks the graph."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    options = {name: value for name, value in arguments.items() if name not in tensors}
    call = Call(ref(module), module.client, options, tuple(tensors))
    return _apply_operator(register_call(call), *tensors.values())


def _trace_loss(module: Any, arguments: dict[str, Any]) -> Tensor:
    """`compute_loss` for TorchDynamo, which makes each tensor an input of the graph and guards the rest."""
    tensors, constants, object_ids = {}, {}, {"module": id(module), "client": id(module.client)}
    for name, value in arguments.items():
        if isinstance(value, Tensor | np.ndarray):
            tensors[name] = torch.as_tensor(value)
        elif isinstance(value, int | float) and not isinstance(value, bool) and name != "class_axis":
            # A number that changes in each step, such as `normalizer`, must not recompile the graph.
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            tensors[name] = torch.ones((), dtype=dtype, device="cpu") * value
        elif isinstance(value, str | int | list | tuple):
            constants[name] = value
        elif isinstance(value, Linear):
            object_ids[name] = id(value)
    key = register_compiled_call(tuple(tensors), constants, object_ids)
    return _apply_operator(key, *tensors.values())


@torch.compiler.allow_in_graph
def _apply_operator(key: str, *tensors: Tensor) -> Tensor:
    arguments = get_call(key).bind_tensors(tensors)
    gradient, *head_flags = (
        torch.is_grad_enabled() and name in arguments and arguments[name].requires_grad
        for name in GRADIENT_FIELDS
    )
    flags = (
        (False, False) if requires_backward_rpc(arguments, any(head_flags)) else (gradient, any(head_flags))
    )
    return _OperatorFunction.apply(key, *flags, None, *tensors)[0]


def _set_up_context(ctx: Any, inputs: Sequence[Any], output: Outputs) -> None:
    """Saves the gradients if they include all that are required, or else the tensors for a second call."""
    key, gradient, head_gradient, _, *tensors = inputs
    call = ctx.call = get_call(key)
    # Under no_grad, `needs_input_grad` is set but there is no graph.
    requires_grad = ctx.needs_input_grad[_OPERATOR_SCORES_INDEX:] if ctx.next_functions else ()
    ctx.required_names = names = list(compress(call.tensor_names, requires_grad))
    for name in names:
        if name not in GRADIENT_FIELDS:
            raise InvalidInput(
                f"{name} requires grad, but only the scores and a head receive gradients. "
                f"Pass {name}.detach()",
                name,
            )
    ctx.set_materialize_grads(False)
    ctx.is_deferred = not all(gradient if name == "scores" else head_gradient for name in names)
    if ctx.is_deferred:
        call.options = copy_array_options(call.options, Tensor)
        named_tensors = zip(call.tensor_names, tensors, strict=False)
        ctx.save_for_backward(
            *(tensor if name in GRADIENT_FIELDS else tensor.clone() for name, tensor in named_tensors)
        )
    else:
        ctx.reduced_axis = get_reduced_axis(call.bind_tensors(tensors))
        ctx.save_for_backward(*output[1:])


def _run_backward(ctx: Any, grad_output: Tensor | None, *second_order_gradients: Tensor | None) -> Any:
    reject_second_derivative(second_order_gradients)
    input_gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad_output is None:
        return tuple(input_gradients)
    call, names, gradients = ctx.call, ctx.required_names, ctx.saved_tensors
    if ctx.is_deferred:
        flags = "scores" in names, names != ["scores"]
        gradients = _OperatorFunction.apply(call.key, *flags, grad_output, *gradients)[1:]
    elif ctx.reduced_axis is not None:
        grad_output = grad_output.unsqueeze(ctx.reduced_axis)
    for name, gradient in zip(GRADIENT_FIELDS, gradients, strict=True):
        if name in names:
            index = _OPERATOR_SCORES_INDEX + call.tensor_names.index(name)
            input_gradients[index] = gradient if ctx.is_deferred else multiply_gradient(gradient, grad_output)
    return tuple(input_gradients)


torch.library.register_autograd("lossd::evaluate", _run_backward, setup_context=_set_up_context)


class _OperatorFunction(Function):  # type: ignore[misc]
    """The operator with its derivative. `torch.func` rejects the function that `register_autograd` builds."""

    generate_vmap_rule = True
    setup_context = staticmethod(_set_up_context)
    backward = staticmethod(_run_backward)

    @staticmethod
    def forward(*inputs: Any) -> Outputs:
        return evaluate_operator(*inputs)
