"""The custom operator `lossd::evaluate`, which makes one call and returns the loss and its gradients."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Any
from weakref import ReferenceType, WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from lossd._autodiff import (
    GRADIENT_FIELDS,
    SUPPORTED_OPTIONS,
    compute_position_shape,
    is_unreduced,
    nest_arguments,
)
from lossd._client import Client
from lossd._torch_weights import translate_weights
from lossd._utils.array_libraries import wrap_in_tensor
from lossd._utils.arrays import as_array

type Outputs = tuple[Any, ...]
"""The loss, then the gradient for each key of `GRADIENT_FIELDS`, or None."""

_MAX_TENSOR_COUNT = len(SUPPORTED_OPTIONS) + 8
"""One for each option, and enough for the scores and the arrays of the labels and the heads."""
_HEAD_TENSOR_NAMES = "head_weight", "head_bias", "teacher_weight", "teacher_bias"
_USUAL_DTYPES = torch.float32, torch.int64
_MAX_FLOAT32 = torch.finfo(torch.float32).max


@dataclass(eq=False, slots=True, weakref_slot=True)
class Call:
    """The part of a call that is not a tensor.

    Attributes:
        module: The `RemoteLoss` that receives the result.
        options: The flat arguments that are not tensors.
        tensor_names: The names of the others, of which the first is "scores".
        key: Identifies it to the operator, once it is registered.
    """

    module: ReferenceType[nn.Module]
    client: Client
    options: dict[str, Any]
    tensor_names: Sequence[str]
    key: str = ""

    def bind_tensors(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        """Returns all flat arguments."""
        return self.options | dict(zip(self.tensor_names, tensors, strict=False))


_calls_by_key: WeakValueDictionary[str, Call] = WeakValueDictionary()
_traced_calls: WeakKeyDictionary[nn.Module, set[Call]] = WeakKeyDictionary()
"""A traced graph holds only keys, so its calls are kept for as long as their module exists."""
_call_counter = count()


def register_call(call: Call) -> str:
    """Returns a key that is valid for as long as `call` exists."""
    call.key = call.key or f"eager {next(_call_counter)}"
    _calls_by_key[call.key] = call
    return call.key


@torch.compiler.assume_constant_result
def register_compiled_call(
    tensor_names: Sequence[str], constants: dict[str, Any], object_ids: dict[str, int]
) -> str:
    """Registers a call while `torch.compile` traces it, and returns its key.

    Args:
        tensor_names: As in `Call`.
        constants: The options that are literals.
        object_ids: The `id` of the module, the client and each `Linear`. The compiler cannot trace their
            constructors, so it holds real objects and guards their identity. PyTorch 2.11 cannot pass them.
    """
    objects = {name: ctypes.cast(address, ctypes.py_object).value for name, address in object_ids.items()}
    module, client = objects.pop("module"), objects.pop("client")
    options = constants | objects
    # The compiler's disk cache identifies a graph by its text, which must determine the outputs' shapes.
    key = f"{next(_call_counter)} {tensor_names} {options}"
    call = Call(ref(module), client, options, tensor_names, key)
    _traced_calls.setdefault(module, set()).add(call)
    return register_call(call)


def get_call(key: str) -> Call:
    if (call := _calls_by_key.get(key)) is None:
        raise RuntimeError("the RemoteLoss that this graph was traced with does not exist in this process")
    return call


def execute_call(
    module: Any, client: Client, options: dict[str, Any], gradient: bool, head_gradient: bool
) -> Outputs:
    """Calls the server with the flat arguments `options`, which it consumes, and sets `module.result`."""
    scores, weight, bias = options.pop("scores"), options.get("head_weight"), options.get("head_bias")
    if weight is not None or "teacher_weight" in options:
        options |= {name: _create_alias(options[name]) for name in _HEAD_TENSOR_NAMES if name in options}
    nest_arguments(options)
    transform_result = translate_weights(scores, options, client.evaluate)
    if scores.is_cuda:
        options["result_device"] = "input"
    options["labels"] = _view_as_array(options.get("labels"))
    if head_gradient:
        options["head_gradient"] = True
    result = client.evaluate(_view_as_array(scores), gradient=gradient, **options)
    if transform_result is not None:
        result = transform_result(result)
    dtype = _get_loss_dtype(scores)
    if not isinstance(loss := result.loss, float):
        loss = _to_tensor(loss, scores).to(dtype, copy=True)
    else:
        is_float32 = dtype is torch.float32
        if is_float32 and abs(loss) > _MAX_FLOAT32:
            loss *= inf  # The conversions below reject an overflow.
        if scores.is_cpu:
            loss = torch.from_numpy(np.array(loss, np.float32 if is_float32 else np.float64))
        else:
            # Unlike a copy from the host, a fill does not wait for the GPU.
            loss = scores.new_full((), loss, dtype=dtype)
    outputs = loss, _to_tensor(result.dzdx, scores), None, None
    if head_gradient:
        outputs = *outputs[:2], _to_tensor(result.dzdw, weight), _to_tensor(result.dzdb, bias)
    result.dzdx = result.dzdw = result.dzdb = None
    result.entropy = _to_tensor(result.entropy, scores)
    if result.predictions is not None:
        result.predictions = as_array("predictions", result.predictions)
    if module is not None:
        vars(module)["_result"] = result  # Faster than nn.Module.__setattr__.
    return outputs


def _create_alias(tensor: Tensor) -> Tensor:
    """Returns a view with its own storage object. `Tensor.numpy` disables the resizing that FSDP needs."""
    return from_dlpack(tensor.detach()) if tensor.is_cpu and tensor.layout is torch.strided else tensor


def _view_as_array(value: Any) -> Any:
    """Converts the usual CPU tensors to NumPy, faster than the client's general conversion."""
    is_usual = type(value) is Tensor and value.dtype in _USUAL_DTYPES and value.layout is torch.strided
    return value.numpy(force=True) if is_usual and not (value.is_cuda or value.is_nested) else value


def _to_tensor(array: Any, template: Any) -> Any:
    """Returns `array` as a tensor on the device of `template`. None is unchanged."""
    if array is None:
        return None
    tensor = array if isinstance(array, Tensor) else wrap_in_tensor(array)
    return tensor if tensor.is_cpu and template.is_cpu else tensor.to(template.device)


def _get_loss_dtype(scores: Tensor) -> torch.dtype:
    return torch.float64 if scores.dtype is torch.float64 else torch.float32


def _create_outputs(
    arguments: dict[str, Any], gradient: bool, head_gradient: bool, device: str | None = None
) -> Outputs:
    """Returns uninitialised tensors with the shapes, dtypes and strides of the operator's outputs."""
    scores = arguments["scores"]
    dtype = _get_loss_dtype(scores)
    loss_shape = compute_position_shape(arguments) if is_unreduced(arguments) else ()
    outputs = [scores.new_empty(loss_shape, dtype=dtype, device=device)]
    for name in GRADIENT_FIELDS:
        is_required = gradient if name == "scores" else head_gradient and name in arguments
        is_bfloat16 = name == "scores" and scores.dtype is torch.bfloat16
        gradient_dtype = torch.bfloat16 if is_bfloat16 else dtype
        outputs.append(
            torch.empty_like(arguments[name], dtype=gradient_dtype, device=device) if is_required else None
        )
    return tuple(outputs)


# The tensors are separate arguments because `is_grads_batched=True` cannot batch an operator with a list.
torch.library.define(
    "lossd::evaluate",
    "(str key, bool gradient, bool head_gradient, Tensor? dzdy, Tensor scores, "
    + ", ".join(f"Tensor? tensor_{index}=None" for index in range(1, _MAX_TENSOR_COUNT))
    + ") -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
)
evaluate_operator = torch.ops.lossd.evaluate.default


@torch.library.impl("lossd::evaluate", "default")
@torch.compiler.disable
def _run_operator(
    key: str, gradient: bool, head_gradient: bool, dzdy: Tensor | None, *tensors: Tensor
) -> Outputs:
    call = get_call(key)
    arguments = call.bind_tensors(tensors)
    module = call.module() if dzdy is None else None  # A backward pass does not replace the result.
    outputs = execute_call(module, call.client, arguments | {"dzdy": dzdy}, gradient, head_gradient)
    templates = _create_outputs(arguments, gradient, head_gradient, "meta")
    # Compiled code relies on the layout that the fake implementation declared.
    return tuple(
        output
        if output is None or (output.dtype, output.stride()) == (template.dtype, template.stride())
        else torch.empty_like(template, device=output.device).copy_(output)
        for output, template in zip(outputs, templates, strict=True)
    )


@torch.library.register_fake("lossd::evaluate")
def _run_fake_operator(
    key: str, gradient: bool, head_gradient: bool, dzdy: Tensor | None, *tensors: Tensor
) -> Outputs:
    call = get_call(key)
    if not tensors[0].is_meta and (module := call.module()) is not None:
        _traced_calls.setdefault(module, set()).add(call)
    return _create_outputs(call.bind_tensors(tensors), gradient, head_gradient)


@torch.library.register_vmap("lossd::evaluate")
def _run_batched_operator(info: Any, batch_axes: Sequence[int | None], *inputs: Any) -> tuple[Any, Any]:
    """Makes one call for each element, since each has its own denominator and its own head gradient."""
    element_outputs = [
        evaluate_operator(
            *(
                value if axis is None else value.select(axis, index)
                for value, axis in zip(inputs, batch_axes, strict=True)
            )
        )
        for index in range(info.batch_size)
    ]
    outputs = tuple(
        None if values[0] is None else torch.stack(values) for values in zip(*element_outputs, strict=True)
    )
    return outputs, tuple(None if output is None else 0 for output in outputs)
