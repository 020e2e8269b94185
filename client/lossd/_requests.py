"""Builds a request from the arguments of each client method. It performs no I/O."""

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from lossd._errors import InvalidInput, build_unknown_name_error
from lossd._labels import SparseLabels, Teacher
from lossd._linear import Linear, get_head_arrays, select_feature_columns
from lossd._metrics.statistics import STATISTICS_FIELDS
from lossd._options import MatlabOptions, Options, check_option_names
from lossd._protocol.extensions import EXTENSION_OPTIONS, find_extension_options
from lossd._protocol.message import TensorMessage, copy_message_to_host
from lossd._protocol.method import Method
from lossd._protocol.tensors import get_tensor_fields
from lossd._results import GradientCheck, Info, Result
from lossd._utils.array_libraries import find_library, wrap_argument
from lossd._utils.arrays import as_array
from lossd._utils.device_arrays import DeviceArray, disabled_path_notes
from lossd.v1 import evaluate_pb2, service_pb2

_OPTION_NAMES = dict.fromkeys(Options.__annotations__)
_MATLAB_OPTION_NAMES = dict.fromkeys(MatlabOptions.__annotations__)
_CONVENTIONS = {"python": evaluate_pb2.CONVENTION_PYTHON, "matlab": evaluate_pb2.CONVENTION_MATLAB}
_EXTENSION_FIELDS = frozenset(EXTENSION_OPTIONS)
_STRUCTURED_LABELS = SparseLabels, Teacher
_RESULT_DEVICES = "host", "input"
_NATIVE_SCALAR_TYPES = str, int
_FIELD_TYPE_DESCRIPTIONS = {
    FieldDescriptor.CPPTYPE_BOOL: "True or False",
    FieldDescriptor.CPPTYPE_DOUBLE: "a number",
    FieldDescriptor.CPPTYPE_INT64: "a 64-bit integer",
    FieldDescriptor.CPPTYPE_UINT64: "a 64-bit integer from 0 up",
    FieldDescriptor.CPPTYPE_STRING: "a string",
}


@dataclass(slots=True)
class PreparedCall[T]:
    """A request, with what a transport needs to send it.

    Attributes:
        parse_response: Converts the response to the method's return value.
        timeout: Seconds for the whole call, or None for the client's timeout.
        on_progress: Receives each progress message. If it is set and `timeout` is None, the client's
            timeout applies to the interval between messages.
        on_missing_head: Builds the request to resend if a head's digest is not in the server's cache.
        future: Set for a call that runs in the background.
        has_device_arrays: Whether any array of `request` is a `DeviceArray`.
        results_stay_on_device: Whether a GPU should leave its results on the device.
        output_arrays: GPU arrays that receive the results of their names, if these are computed there.
        convert_result: Applied to the name and the value of each array of the response.
        required_echo: An option that the server must confirm, because an older one would ignore it.
        required_options: The same for the response's `applied_options`. See `find_required_options`.
    """

    method: Method
    request: TensorMessage
    parse_response: Callable[[TensorMessage], T]
    timeout: float | None = None
    on_progress: Callable[[Any], None] | None = None
    on_missing_head: Callable[[], TensorMessage] | None = None
    future: Future[T] | None = None
    has_device_arrays: bool = False
    results_stay_on_device: bool = False
    output_arrays: Mapping[str, DeviceArray] | None = None
    convert_result: Callable[[str, Any], Any] | None = None
    required_echo: str | None = None
    required_options: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.timeout is not None:
            self.timeout = check_timeout(self.timeout)

    def finish_call(self, response: TensorMessage) -> T:
        """Converts the response to the method's return value."""
        if self.convert_result is not None:
            response.arrays.update(
                {name: self.convert_result(name, array) for name, array in response.arrays.items()}
            )
        if self.required_echo and getattr(response.header, self.required_echo) == "":
            raise _build_old_server_error(self.required_echo)
        for name in self.required_options:
            if name not in response.header.applied_options:
                raise _build_old_server_error(name)
        return self.parse_response(response)

    def explain_rejection(self, error: InvalidInput) -> InvalidInput:
        """Names the options that may have caused an old server's `error`, which never has an `argument`."""
        if not self.required_options or error.argument is not None:
            return error
        names = ", ".join(self.required_options)
        return InvalidInput(f"{error}. The server may be too old to know {names}", self.required_options[0])

    def add_cancel_callback(self, callback: Callable[[], object]) -> None:
        """Calls `callback` when the call is cancelled, or at once if it already is."""
        if self.future is not None:
            self.future.add_done_callback(lambda future: callback() if future.cancelled() else None)


def build_evaluate_call(scores: Any, labels: Any, options: Mapping[str, Any]) -> PreparedCall[Result]:
    """Builds the call of `Client.evaluate`. A `Linear` head is sent as its digest."""
    check_option_names(options, _OPTION_NAMES)
    arguments = {"scores": scores, "labels": labels, **options}
    return prepare_evaluate_request(evaluate_pb2.EvaluateRequest(), arguments, Result.from_message)


def prepare_evaluate_request[T](
    header: Any, arguments: dict[str, Any], parse_response: Callable[[TensorMessage], T]
) -> PreparedCall[T]:
    """Fills in an `EvaluateRequest` from `arguments`, which it modifies."""
    head, result_device = arguments.pop("head", None), arguments.pop("result_device", None)
    scores, labels, heads = arguments["scores"], arguments.get("labels"), {}
    if head is not None:
        arguments["scores"], heads["head"] = select_feature_columns("scores", scores, head), head
    if has_structured_labels := type(labels) is not np.ndarray and isinstance(labels, _STRUCTURED_LABELS):
        _unpack_labels(labels, arguments, heads)
    request = build_message(header, arguments, wrap_argument)
    call = PreparedCall(Method.EVALUATE, request, parse_response, arguments.get("timeout"))
    if arguments.get("matmul_precision") is not None:
        call.required_echo = "matmul_precision"
    if heads:
        _add_heads(call, heads)
    if has_structured_labels or not _EXTENSION_FIELDS.isdisjoint(arguments):
        call.required_options = find_required_options(request)
    call.has_device_arrays = DeviceArray in map(type, request.arrays.values())
    if result_device is not None or call.has_device_arrays:
        call.results_stay_on_device = _parse_result_device(result_device)
        call.convert_result = partial(_convert_result, scores if call.results_stay_on_device else None)
    return call


def build_gradient_check_call(
    scores: Any, labels: Any, options: Mapping[str, Any]
) -> PreparedCall[GradientCheck]:
    """Builds the call of `Client.gradient_check`."""
    call: PreparedCall[Any] = build_evaluate_call(scores, labels, options)
    # The differences are taken on the host.
    call.request.arrays.update(copy_message_to_host(call.request).arrays)
    call.has_device_arrays = False
    call.method, call.parse_response = Method.CHECK_GRADIENT, GradientCheck.from_message
    return call


def build_vl_nnloss_call(x: Any, c: Any, dzdy: Any, options: Mapping[str, Any]) -> PreparedCall[Any]:
    """Builds the call of `Client.vl_nnloss`."""
    check_option_names(options, _MATLAB_OPTION_NAMES)
    call: PreparedCall[Any] = build_evaluate_call(x, c, {"dzdy": dzdy, "convention": "matlab", **options})
    call.parse_response = lambda response: response.arrays.get("dzdx", response.header.loss)
    return call


def build_info_call(timeout: float | None) -> PreparedCall[Info]:
    """Builds the call of `Client.info`."""
    request = TensorMessage(service_pb2.GetInfoRequest(), {})

    def parse_response(response: TensorMessage) -> Info:
        response.header.notes.extend(disabled_path_notes)
        return Info.from_message(response)

    return PreparedCall(Method.INFO, request, parse_response, timeout)


def check_timeout(timeout: Any) -> float:
    """Returns `timeout` as a float. Raises `InvalidInput` unless it is positive and finite."""
    if not (isinstance(timeout, Real) and 0 < _to_python_scalar(timeout) <= sys.float_info.max):
        raise InvalidInput(
            f"timeout is {timeout!r:.80}. Allowed: a finite number of seconds above 0", "timeout"
        )
    return float(timeout)


def build_message(
    header: Any, arguments: Mapping[str, Any], convert_array: Callable[[str, Any], Any] = as_array
) -> TensorMessage:
    """Stores each argument in the field of the same name. It checks types; the server checks values."""
    tensor_fields, arrays = get_tensor_fields(header.DESCRIPTOR), {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name in tensor_fields:
            arrays[name] = convert_array(name, value)
        elif name == "convention":
            header.convention = _parse_convention(value)
        elif name != "timeout":
            try:
                if name == "metrics":
                    header.metrics.extend([value] if isinstance(value, str) else value)
                elif isinstance(value, _NATIVE_SCALAR_TYPES):
                    setattr(header, name, value)
                else:
                    setattr(header, name, _to_python_scalar(value))
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                field = header.DESCRIPTOR.fields_by_name[name]
                expected = _FIELD_TYPE_DESCRIPTIONS.get(field.cpp_type, "an integer")
                if field.is_repeated:
                    expected += ", or a sequence of them"
                raise InvalidInput(f"{name} is {value!r:.80}. Allowed: {expected}", name) from error
    return TensorMessage(header, arrays)


def find_required_options(request: TensorMessage) -> list[str]:
    """Returns the options of `request` that an old server would ignore."""
    return find_extension_options(
        [*(field.name for field, _ in request.header.ListFields()), *request.arrays]
    )


def _build_old_server_error(name: str) -> InvalidInput:
    return InvalidInput(f"the server is too old to know the option {name}. Upgrade it", name)


def _unpack_labels(labels: SparseLabels | Teacher, arguments: dict[str, Any], heads: dict[str, Any]) -> None:
    """Replaces `labels` in `arguments` with the request's fields, and adds a teacher's head to `heads`."""
    if isinstance(labels, Teacher):
        arguments["labels"] = select_feature_columns("labels", labels.features, labels.head)
        heads["teacher"], arguments["teacher_softcap"] = labels.head, labels.softcap
    else:
        arguments["label_indices"] = wrap_argument("labels", labels.indices)
        arguments["labels"] = labels.probabilities


def _add_heads(call: PreparedCall[Any], heads: Mapping[str, Any]) -> None:
    """Adds each head under its field prefix: a `Linear` as its digest, and a tuple as its arrays."""
    cached_heads = {}
    for prefix, head in heads.items():
        if isinstance(head, Linear):
            setattr(call.request.header, f"{prefix}_digest", head.digest)
            cached_heads[prefix] = head
        else:
            call.request.arrays.update(get_head_arrays(prefix, head, wrap_argument))
    if cached_heads:
        call.on_missing_head = partial(_add_inline_heads, call.request, cached_heads)


def _add_inline_heads(request: TensorMessage, heads: Mapping[str, Linear]) -> TensorMessage:
    """Returns a copy of `request` with each head's arrays instead of its digest, for the server to cache."""
    header, arrays = copy(request.header), dict(request.arrays)
    for prefix, head in heads.items():
        header.ClearField(f"{prefix}_digest")
        setattr(header, f"keep_{prefix}", True)
        arrays |= get_head_arrays(prefix, head)
    return TensorMessage(header, arrays)


def _parse_result_device(name: Any) -> bool:
    """Returns whether the results stay with the scores."""
    if name is None or (isinstance(name, str) and name in _RESULT_DEVICES):
        return name == "input"
    raise build_unknown_name_error("result_device", str(name), _RESULT_DEVICES)


def _convert_result(template: Any, name: str, array: Any) -> Any:
    """Returns a result in the library and on the device of `template`, or else as a NumPy array."""
    if name in STATISTICS_FIELDS or (library := find_library(template)) is None:
        return as_array(name, array)
    return (
        library.from_host(array, template)
        if isinstance(array, np.ndarray)
        else library.canonicalize_dtype(array)
    )


def _parse_convention(name: Any) -> int:
    if isinstance(name, str) and name in _CONVENTIONS:
        return _CONVENTIONS[name]
    raise build_unknown_name_error("convention", str(name), _CONVENTIONS)


def _to_python_scalar(value: Any) -> Any:
    """Unwraps a one-element array. An integral float becomes an int, which any numeric field accepts."""
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value
