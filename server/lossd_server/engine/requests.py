"""A typed request for each method. It is parsed once, and then serves any number of calls with its header."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

from lossd import InvalidInput
from lossd._protocol.codec import parse_header
from lossd._protocol.extensions import find_extension_options
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd.v1 import evaluate_pb2, linear_pb2
from lossd_server.backends.base import Array, Backend
from lossd_server.backends.context import CallContext
from lossd_server.engine import memory_estimation
from lossd_server.engine.batch.options import LossOptions, build_inapplicable_error, parse_options
from lossd_server.engine.batch.validation import get_required
from lossd_server.engine.evaluate import evaluate_scores
from lossd_server.engine.gradient_check.check import check_head_gradients, check_score_gradient
from lossd_server.engine.linear.cache import HeadCache
from lossd_server.engine.linear.evaluate import evaluate_head
from lossd_server.engine.linear.head import Head, derive_head_options, get_inline_head
from lossd_server.engine.linear.penalty import Penalty, parse_penalty
from lossd_server.engine.memory_estimation import MemoryEstimate, TensorSpecs
from lossd_server.engine.predict import (
    derive_predict_options,
    estimate_predict_memory,
    parse_predict_config,
    predict_from_head,
    predict_from_scores,
)
from lossd_server.engine.training.config import parse_fit_config
from lossd_server.engine.training.fit import fit_head
from lossd_server.engine.training.memory_estimation import estimate_fit_memory


class Request(ABC):
    """The parsed header of a call.

    Attributes:
        header: The protobuf message and the specs of its tensors. In process there are none: only arrays.
        options: The validated options.
    """

    message_type: ClassVar[Any]

    def __init__(self, header: bytes, backend: Backend, heads: HeadCache) -> None:
        self.header = parse_header(self.message_type, header)
        self.options = parse_options(self.header.header)
        self._message = self.header.header
        self._tensors = {
            tensor.name: tensor for tensor in (*self.header.tensors, *self.header.device_tensors)
        }
        self._backend, self._heads = backend, heads
        fields = (field.name for field, _ in self._message.ListFields())
        self._extension_options = find_extension_options(name for name in fields if name not in self._tensors)

    @abstractmethod
    def estimate_memory(self) -> MemoryEstimate:
        """The call's peak memory, from the header alone. Raises if the shapes are invalid."""

    def execute(self, arrays: Mapping[str, Any], context: CallContext) -> TensorMessage:
        """Computes the response on the calling thread.

        Args:
            arrays: The request's tensors by field name: on the host, the backend's, or `DeviceArray`s.
            context: Its `export_results` decides where a GPU's results go.
        """
        backend = self._backend
        if backend.uses_host_memory:
            return self._compute_and_confirm(arrays, context)
        with backend.open_session(context.caller_array):
            imported = {name: backend.import_array(name, array) for name, array in arrays.items()}
            response = self._compute_and_confirm(imported, context)
            if context.export_results is None:
                response.arrays.update(
                    {name: backend.to_host(array) for name, array in response.arrays.items()}
                )
            else:
                context.export_results(response)
            return response

    def _compute_and_confirm(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        response = self._compute(arrays, context)
        if self._extension_options or len(arrays) > 2:
            response.header.applied_options.extend(self._extension_options + find_extension_options(arrays))
        return response

    @abstractmethod
    def _compute(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        """The response, with each array on the host or the device."""


class EvaluateRequest(Request):
    message_type = evaluate_pb2.EvaluateRequest
    _estimate: MemoryEstimate | None = None

    def estimate_memory(self) -> MemoryEstimate:
        # A cached head may be evicted, which each call must notice before its tensors are sent.
        for digest in (self._message.head_digest, self.options.teacher_options.get("teacher_digest")):
            if digest:
                self._heads.get_head(digest)
        self._estimate = self._estimate or self._estimate_memory(self._get_tensor_specs())
        return self._estimate

    def _estimate_memory(self, tensors: TensorSpecs) -> MemoryEstimate:
        if not self._uses_head(tensors):
            return memory_estimation.estimate_evaluate_memory(self.options, tensors, self._backend)
        return memory_estimation.estimate_head_memory(
            self._head_options, tensors, self._get_head_spec(), self._requested_gradients, self._backend
        )

    @cached_property
    def _has_optional_inputs(self) -> bool:
        return bool(self._extension_options or self.options.head_options or self.options.teacher_options)

    def execute(self, arrays: Mapping[str, Any], context: CallContext) -> TensorMessage:
        # The smallest calls have only scores and labels, and the checks below would add 5% to their time.
        if (
            len(arrays) == 2
            and "labels" in arrays
            and self._backend.uses_host_memory
            and not self._has_optional_inputs
        ):
            return self._compute_without_head(arrays, context)
        return super().execute(arrays, context)

    def _compute(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        if not self._uses_teacher(arrays):
            return self._compute_student(arrays, context)
        message, teacher = self._message, self._get_inline_teacher(arrays)
        with (
            self._backend.configure_blas(),
            self._resolve_head(teacher, message.teacher_digest, message.keep_teacher) as (digest, teacher),
        ):
            teacher_arrays = {
                f"teacher_{name}": array for name, array in teacher._asdict().items() if array is not None
            }
            response = self._compute_student({**arrays, **teacher_arrays}, context)
        if message.keep_teacher and isinstance(response.header, evaluate_pb2.EvaluateResponse):
            response.header.teacher_digest = digest
        response.header.matmul_precision = message.matmul_precision
        return response

    def _compute_student(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        if not self._uses_head(arrays):
            return self._compute_without_head(arrays, context)
        message, head = self._message, self._get_inline_head(arrays)
        self._check_class_axis(get_required(arrays, "scores").ndim)
        with (
            self._backend.configure_blas(),
            self._resolve_head(head, message.head_digest, message.keep_head) as (digest, head),
        ):
            response = self._compute_with_head(arrays, head, context)
        if message.keep_head:
            response.header.head_digest = digest
        response.header.matmul_precision = message.matmul_precision
        return response

    @contextmanager
    def _resolve_head(
        self, inline_head: Head | None, digest: bytes, keep: bool
    ) -> Iterator[tuple[bytes, Head]]:
        """Yields a digest and the head: the request's own, or a cached one, which stays pinned meanwhile."""
        if inline_head is not None and not keep:
            yield digest, inline_head
            return
        if inline_head is not None:
            digest, inline_head = self._heads.copy_and_hash_head(inline_head)
        with self._heads.pin_head(digest, inline_head) as cached_head:
            yield digest, cached_head

    def _compute_without_head(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        return evaluate_scores(self.options, arrays, self._backend, context)

    def _compute_with_head(
        self, arrays: Mapping[str, Array], head: Head, context: CallContext
    ) -> TensorMessage:
        return evaluate_head(
            self._head_options, self._penalty, arrays, head, self._requested_gradients, self._backend, context
        )

    @cached_property
    def _head_options(self) -> LossOptions:
        return derive_head_options(self.options)

    @cached_property
    def _penalty(self) -> Penalty:
        return parse_penalty(self.options)

    @property
    def _requested_gradients(self) -> tuple[bool, bool]:
        return self._message.gradient, self._message.head_gradient

    def _uses_head(self, tensors: Mapping[str, Any]) -> bool:
        """Whether the request has a head, or an option that requires one."""
        if "head_weight" in tensors or "head_bias" in tensors:
            return True
        names = self.options.head_options.keys()
        return bool(names) and not (names == {"matmul_precision"} and self._uses_teacher(tensors))

    def _uses_teacher(self, tensors: Mapping[str, Any]) -> bool:
        return bool(self.options.teacher_options) or "teacher_weight" in tensors or "teacher_bias" in tensors

    def _get_inline_head(self, tensors: Mapping[str, Any]) -> Head | None:
        """The head that the request carries, or None if it names a cached one."""
        return _find_inline_head("head", tensors, self.options.head_options)

    def _get_inline_teacher(self, tensors: Mapping[str, Any]) -> Head | None:
        if "label_indices" in tensors:
            raise InvalidInput("label_indices and a teacher are both given. Allowed: one of them", "labels")
        return _find_inline_head("teacher", tensors, self.options.teacher_options)

    def _get_tensor_specs(self) -> TensorSpecs:
        """The request's tensors and, in place of a spec, a cached teacher's weight: the call pins it."""
        if not self._uses_teacher(self._tensors) or self._get_inline_teacher(self._tensors):
            return self._tensors
        return self._tensors | {"teacher_weight": self._heads.get_head(self._message.teacher_digest).weight}

    def _get_head_spec(self) -> Any:
        """The weight, as an object with a shape and a dtype."""
        head = self._get_inline_head(self._tensors) or self._heads.get_head(self._message.head_digest)
        self._check_class_axis(len(get_required(self._tensors, "scores").shape))
        return head.weight

    def _check_class_axis(self, rank: int) -> None:
        if self.options.class_axis not in (None, -1, rank - 1):
            raise InvalidInput(
                f"class_axis is {self.options.class_axis}. Allowed with a head: -1, since features and "
                "classes lie on the last axis",
                "class_axis",
            )


def _find_inline_head(prefix: str, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> Head | None:
    """The head in the fields that start with `prefix`, or None if its `options` name a cached one."""
    head, digest_name = get_inline_head(prefix, tensors), f"{prefix}_digest"
    if head is not None and digest_name in options:
        raise InvalidInput(
            f"{digest_name} and {prefix}_weight are both given. Allowed: one of them", digest_name
        )
    if head is None and digest_name not in options:
        name, value = next(iter(options.items()))
        raise build_inapplicable_error(name, value, f"a {prefix}")
    return head


class CheckGradientRequest(EvaluateRequest):
    def _estimate_memory(self, tensors: TensorSpecs) -> MemoryEstimate:
        if not self._uses_head(tensors):
            return memory_estimation.estimate_check_memory(self.options, tensors, None, self._backend)
        weight = self._get_head_spec()
        return memory_estimation.estimate_check_memory(self._head_options, tensors, weight, self._backend)

    def _compute_without_head(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        return check_score_gradient(self.options, arrays, self._backend, context)

    def _compute_with_head(
        self, arrays: Mapping[str, Array], head: Head, context: CallContext
    ) -> TensorMessage:
        return check_head_gradients(self._head_options, self._penalty, arrays, head, self._backend, context)


class PredictRequest(EvaluateRequest):
    def __init__(self, header: bytes, backend: Backend, heads: HeadCache) -> None:
        super().__init__(header, backend, heads)
        self._config = parse_predict_config(self._message)
        self.options = derive_predict_options(self.options)

    def _estimate_memory(self, tensors: TensorSpecs) -> MemoryEstimate:
        if not self._uses_head(tensors):
            return estimate_predict_memory(self._config, self.options, tensors, None, self._backend)
        return estimate_predict_memory(
            self._config, self._head_options, tensors, self._get_head_spec(), self._backend
        )

    def _compute_without_head(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        return predict_from_scores(self._config, self.options, arrays, self._backend, context)

    def _compute_with_head(
        self, arrays: Mapping[str, Array], head: Head, context: CallContext
    ) -> TensorMessage:
        return predict_from_head(self._config, self._head_options, arrays, head, self._backend, context)


class FitRequest(Request):
    message_type = linear_pb2.FitRequest

    def estimate_memory(self) -> MemoryEstimate:
        config = parse_fit_config(self._message, self.options, self._tensors)
        return estimate_fit_memory(config, self._tensors, self._backend)

    def _compute(self, arrays: Mapping[str, Array], context: CallContext) -> TensorMessage:
        config = parse_fit_config(self._message, self.options, arrays)
        # It takes 0.1 s that other commands do not need, and loads a BLAS that `configure_blas` must find.
        import_module("scipy.linalg")
        with self._backend.configure_blas():
            response = fit_head(config, arrays, self._backend, context)
        response.header.matmul_precision = self._message.matmul_precision
        return response


def build_request(method: Method, header: bytes, backend: Backend, heads: HeadCache) -> Request:
    """Parses a serialised header. A prediction shares the RPCs of an evaluation."""
    if method is Method.FIT:
        return FitRequest(header, backend, heads)
    request = (CheckGradientRequest if method is Method.CHECK_GRADIENT else EvaluateRequest)(
        header, backend, heads
    )
    if request.header.header.HasField("predict"):
        if method is Method.CHECK_GRADIENT:
            raise build_inapplicable_error("predict", True, "an Evaluate RPC")
        return PredictRequest(header, backend, heads)
    if request.header.header.HasField("indices"):
        raise InvalidInput("indices has no effect: it requires predict", "indices")
    return request
