"""A JAX loss function whose value and gradient are computed by a lossd server."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from lossd import Client, InvalidInput, _requests
from lossd._autodiff import (
    GRADIENT_FIELDS,
    SECOND_DERIVATIVE_ERROR,
    SUPPORTED_OPTIONS,
    UNSUPPORTED_OPTIONS,
    check_options,
    compute_position_shape,
    copy_array_options,
    flatten_arguments,
    get_reduced_axis,
    is_unreduced,
    nest_arguments,
    requires_backward_rpc,
)
from lossd._jax_sharding import compute_on_mesh, find_explicit_mesh, find_varying_axes, mark_varying
from lossd._protocol.tensors import get_tensor_fields
from lossd._utils.array_libraries import wrap_argument
from lossd._utils.device_arrays import DeviceArray
from lossd._xla_buffers import XlaBufferLibrary, are_device_buffers_usable
from lossd.v1.evaluate_pb2 import EvaluateRequest

__all__ = ["remote_loss"]

_MIN_HUGE_PAGE_BYTES = 4 << 20
"""The size from which NumPy requests huge pages for its own arrays."""
_OPTION_ALTERNATIVES = UNSUPPORTED_OPTIONS | dict.fromkeys(
    ("metrics", "predictions"), "Only the loss is returned; use client.evaluate"
)
_RESULT_FIELDS = GRADIENT_FIELDS | {"loss": "loss", "entropy": "entropy", "denominator": "weight"}
"""Maps each output of a call to its field of `Result`. A gradient has the name of its argument."""
_ARRAY_ARGUMENTS = get_tensor_fields(EvaluateRequest.DESCRIPTOR)


def remote_loss(client: Client, loss: str = "softmaxlog", **options: Any) -> Callable[..., Any]:
    """Creates a loss function that works under `grad`, `jit`, `vmap`, `scan`, `checkpoint` and `shard_map`.

    Args:
        client: The client that sends the calls.
        loss: The name of the loss.
        **options: Those of `Client.evaluate` except `gradient`, `head_gradient`, `dzdy`, `convention`,
            `metrics` and `predictions`. Arrays may be traced, and `head=(weight, bias)` is differentiable.

    Returns:
        A function of `(scores, labels, **overrides)`. With a `head`, it takes features instead of scores.
        It returns the loss, or `(loss, entropy)` with `entropy=True`.

    Raises:
        InvalidInput: An option is unknown.

    Example:
        >>> compute_loss = lossd.jax.remote_loss(client)
        >>> jax.grad(compute_loss)(jax.numpy.zeros((1, 2)), [1]).tolist()
        [[0.5, -0.5]]
    """
    check_options(options, SUPPORTED_OPTIONS, _OPTION_ALTERNATIVES)

    def compute_loss(scores: Any, labels: Any, **overrides: Any) -> Any:
        check_options(overrides, SUPPORTED_OPTIONS, _OPTION_ALTERNATIVES)
        arguments = {"scores": scores, "labels": labels, "loss": loss, **options, **overrides}
        flatten_arguments(arguments)
        for name in GRADIENT_FIELDS.keys() & arguments:
            arguments[name] = _to_jax_array(name.partition("_")[0], arguments[name])
        if (mesh := find_explicit_mesh(arguments)) is None:
            outputs = _compute_local_outputs(client, arguments)
        else:
            outputs = compute_on_mesh(partial(_compute_local_outputs, client), mesh, arguments)
        if "entropy" in outputs:
            return outputs["loss"], jax.lax.stop_gradient(outputs["entropy"])
        return outputs["loss"]

    return compute_loss


def _compute_local_outputs(
    client: Client, arguments: Mapping[str, Any], *, with_denominator: bool = False
) -> dict[str, jax.Array]:
    """Returns "loss" and, if they are requested, "entropy" and "denominator", for flat arguments."""
    # Concrete values bypass JAX, which would truncate 64-bit labels before they are validated.
    arrays = {
        name: value for name, value in arguments.items() if name in GRADIENT_FIELDS or _is_traced(value)
    }
    options = {name: value for name, value in arguments.items() if name not in arrays}
    evaluator = _Evaluator(client, options, with_denominator)
    if not any(map(_is_traced, arrays.values())):
        return evaluator.evaluate(arrays)
    # Under shard_map, this makes the gradient of a replicated argument a sum over the devices.
    return _compute_outputs(evaluator, mark_varying(arrays, find_varying_axes(arrays)))


@dataclass(frozen=True, eq=False)
class _Evaluator:
    """A client, and the flat arguments of a call that are not traced."""

    client: Client
    options: Mapping[str, Any]
    with_denominator: bool

    def evaluate(self, arrays: Mapping[str, Any], requires_grad: Collection[str] = ()) -> dict[str, Any]:
        """Returns the outputs, which include the gradient of each array named in `requires_grad`."""
        output_specs = self._build_output_specs(arrays, requires_grad)
        if not any(map(_is_traced, arrays.values())):
            # Without a callback, an error keeps its type and the gradient is not copied.
            return jax.device_put(self._call_server(output_specs, arrays), may_alias=True)
        deferred = replace(self, options=copy_array_options(self.options, jax.Array))
        is_floating = jnp.issubdtype(arrays["scores"].dtype, jnp.floating)
        if not _is_cpu_backend() and is_floating and are_device_buffers_usable():
            function = buffer_callback(deferred._fill_device_buffers, output_specs, vmap_method="sequential")
        else:
            function = partial(_run_host_callback, partial(deferred._call_server, output_specs), output_specs)
        call = jax.custom_jvp(lambda arrays: mark_varying(function(arrays), find_varying_axes(arrays)))
        call.defjvp(_reject_second_derivative)
        return call(arrays)

    def _build_output_specs(
        self, arrays: Mapping[str, Any], requires_grad: Collection[str]
    ) -> dict[str, Any]:
        arguments = {**self.options, **arrays}
        dtype = np.float64 if arrays["scores"].dtype == np.float64 else np.float32
        shapes = {"loss": compute_position_shape(arguments) if is_unreduced(arguments) else ()}
        if self.options.get("entropy"):
            shapes["entropy"] = compute_position_shape(arguments)
        if self.with_denominator:
            shapes["denominator"] = ()
        specs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
        for name in requires_grad:
            array = arrays[name]
            is_bfloat16 = name == "scores" and array.dtype == jnp.bfloat16
            specs[name] = jax.ShapeDtypeStruct(array.shape, array.dtype if is_bfloat16 else dtype)
        return specs

    def _call_server(self, output_specs: Mapping[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
        is_on_gpu = isinstance(wrap_argument("scores", arrays["scores"]), DeviceArray)
        arguments = self._merge_arguments(
            arrays if is_on_gpu else {name: np.asarray(array) for name, array in arrays.items()}, output_specs
        )
        result = self.client.evaluate(result_device="input" if is_on_gpu else None, **arguments)
        convert = partial(jnp.asarray, device=arrays["scores"].sharding) if is_on_gpu else np.asarray
        return {
            name: convert(getattr(result, _RESULT_FIELDS[name]), spec.dtype)
            for name, spec in output_specs.items()
        }

    def _fill_device_buffers(
        self, context: Any, outputs: Mapping[str, Any], buffers: Mapping[str, Any]
    ) -> None:
        """The callback of a compiled function on a GPU. The call reads `buffers` and writes `outputs`."""
        library = XlaBufferLibrary(context, buffers["scores"])
        arrays: dict[str, Any] = {name: library.wrap_array(buffer) for name, buffer in buffers.items()}
        arrays |= {
            name: library.to_host(name, array)
            for name, array in arrays.items()
            if name not in _ARRAY_ARGUMENTS
        }
        options = self._merge_arguments(arrays, outputs)
        call = _requests.build_evaluate_call(options.pop("scores"), options.pop("labels"), options)
        fields = GRADIENT_FIELDS | {"entropy": "entropy"}
        if is_unreduced(self.options):
            fields["loss"] = "losses"
        call.output_arrays = {
            fields[name]: library.wrap_array(buffer) for name, buffer in outputs.items() if name in fields
        }
        call.convert_result = None
        result = self.client._send_call(call)
        for name, buffer in outputs.items():
            if (value := getattr(result, _RESULT_FIELDS[name])) is not buffer:
                library.write_from_host(buffer, value)

    def _merge_arguments(self, arrays: Mapping[str, Any], output_names: Collection[str]) -> dict[str, Any]:
        """Returns the arguments of `Client.evaluate`."""
        arguments = {**self.options, **arrays, "gradient": "scores" in output_names}
        arguments["head_gradient"] = "head_weight" in output_names or "head_bias" in output_names
        nest_arguments(arguments)
        return arguments


def _is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def _run_host_callback(
    callback: Callable[..., Any], output_specs: Mapping[str, Any], arrays: Mapping[str, Any]
) -> Any:
    if not _is_cpu_backend():
        return jax.pure_callback(callback, output_specs, arrays, vmap_method="sequential")

    # Writing into XLA's buffers saves one of the two copies that `pure_callback` makes.
    def fill_buffers(context: Any, buffers: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        for name, value in callback(arrays).items():
            buffer = np.asarray(buffers[name])
            _request_huge_pages(buffer)
            buffer[...] = value

    return buffer_callback(fill_buffers, output_specs, vmap_method="sequential")(arrays)


def _request_huge_pages(array: np.ndarray) -> None:
    """Avoids the page faults of a new buffer, which take longer than the call to the server."""
    if sys.platform == "linux" and array.nbytes >= _MIN_HUGE_PAGE_BYTES:
        padding_bytes = -array.ctypes.data % mmap.PAGESIZE
        address = ctypes.c_void_p(array.ctypes.data + padding_bytes)
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(array.nbytes - padding_bytes), mmap.MADV_HUGEPAGE)


def _reject_second_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(f"remote_loss {SECOND_DERIVATIVE_ERROR}")


@jax.tree_util.register_dataclass
@dataclass
class _Residuals:
    """What the forward pass saves for the backward pass.

    Attributes:
        arrays: The gradients or, if `deferred_names` is not empty, the inputs.
        input_dtypes: The name and dtype of each input.
        deferred_names: The inputs whose gradients the backward pass has to fetch.
        reduced_axis: The axis of the gradient that an unreduced loss lacks.
    """

    arrays: dict[str, jax.Array]
    input_dtypes: tuple[tuple[str, np.dtype], ...] = field(metadata={"static": True})
    deferred_names: tuple[str, ...] = field(default=(), metadata={"static": True})
    reduced_axis: int | None = field(default=None, metadata={"static": True})


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_outputs(evaluator: _Evaluator, arrays: dict[str, Any]) -> dict[str, jax.Array]:
    return evaluator.evaluate(arrays)


def _run_forward(evaluator: _Evaluator, primals: dict[str, Any]) -> tuple[dict[str, jax.Array], _Residuals]:
    arrays = {name: primal.value for name, primal in primals.items()}
    requires_grad = tuple(
        name
        for name, array in arrays.items()
        if primals[name].perturbed and jnp.issubdtype(array.dtype, jnp.floating)
    )
    for name in requires_grad:
        if name not in GRADIENT_FIELDS:
            raise InvalidInput(
                f"{name} is being differentiated, but only the scores and a head receive gradients. "
                f"Pass jax.lax.stop_gradient({name})",
                name,
            )
    input_dtypes = tuple((name, array.dtype) for name, array in arrays.items())
    arguments = {**evaluator.options, **arrays}
    if requires_grad and requires_backward_rpc(arguments, head_gradient=requires_grad != ("scores",)):
        return evaluator.evaluate(arrays), _Residuals(arrays, input_dtypes, requires_grad)
    outputs = evaluator.evaluate(arrays, requires_grad)
    gradients = {name: outputs.pop(name) for name in requires_grad}
    return outputs, _Residuals(gradients, input_dtypes, reduced_axis=get_reduced_axis(arguments))


def _run_backward(evaluator: _Evaluator, residuals: _Residuals, cotangents: Any) -> tuple[dict[str, Any]]:
    if isinstance(cotangent := cotangents["loss"], jax.custom_derivatives.SymbolicZero):
        gradients = {}
    elif residuals.deferred_names:
        gradients = evaluator.evaluate(residuals.arrays | {"dzdy": cotangent}, residuals.deferred_names)
    else:
        gradients = {
            name: _scale_gradient(gradient, cotangent, residuals.reduced_axis)
            for name, gradient in residuals.arrays.items()
        }
    # The cast comes last, so that a loss scale is applied before rounding to float16.
    input_cotangents = {
        name: _cast_array(gradients[name], dtype) if name in gradients else None
        for name, dtype in residuals.input_dtypes
    }
    return (input_cotangents,)


_compute_outputs.defvjp(_run_forward, _run_backward, symbolic_zeros=True)


def _scale_gradient(gradient: jax.Array, cotangent: Any, reduced_axis: int | None) -> jax.Array:
    """Returns `gradient * cotangent`, in which 0 stays 0. XLA eliminates it for a constant cotangent of 1."""
    if not _is_traced(cotangent) and (np.asarray(cotangent) == 1).all():
        return gradient
    return _multiply(gradient, cotangent, reduced_axis)


@partial(jax.jit, static_argnums=2, inline=True)
def _multiply(gradient: jax.Array, cotangent: Any, reduced_axis: int | None) -> jax.Array:
    """Compiled so that eager mode makes one pass over the gradient instead of four."""
    if reduced_axis is not None:
        cotangent = jnp.expand_dims(cotangent, reduced_axis)
    return jnp.where(jnp.isfinite(cotangent) | (gradient != 0), gradient * cotangent, 0)


def _cast_array(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """In eager mode, `astype` takes as long as a small call even if it has no effect."""
    return array if array.dtype == dtype else array.astype(dtype)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _to_jax_array(name: str, value: Any) -> jax.Array:
    try:
        return value if isinstance(value, jax.Array) else jnp.asarray(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidInput(f"{name} cannot be read as an array of numbers: {error}", name) from error
