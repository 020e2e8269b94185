"""The options, the request and the result of `predict`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypedDict

from lossd._linear import HeadLike
from lossd._options import MatmulPrecision, check_option_names
from lossd._protocol.message import TensorMessage
from lossd._requests import PreparedCall, build_message, prepare_evaluate_request
from lossd.v1 import evaluate_pb2


class PredictOptions(TypedDict, total=False):
    """The options of `predict`. None selects the default. Those not listed here are as in `Options`.

    Attributes:
        top_k: The number of classes to return for each position. Default: 1.
        indices: Class indices of shape (..., K), to return instead of the `top_k` highest.
        probabilities: Whether to return the probabilities of all classes.
        loss: "softmaxlog" (the default) for a softmax, or "logistic" for a sigmoid of each score.
    """

    top_k: int | None
    indices: Any
    probabilities: bool
    entropy: bool
    loss: str | None
    head: HeadLike | None
    class_axis: int | None
    temperature: float | None
    softcap: float | None
    matmul_precision: MatmulPrecision | None
    result_device: Literal["host", "input"] | None
    timeout: float | None


@dataclass(frozen=True, eq=False)
class Prediction:
    """The predicted classes of each position. `...` is the shape of the scores without the class axis.

    Attributes:
        indices: int64, (..., K): the classes, best first. Of equal scores, the lower index comes first.
        log_probabilities: (..., K): the natural logarithms of their probabilities.
        entropy: (...), in nats, or None unless requested.
        probabilities: In the shape of the scores, or None unless requested.
    """

    indices: Any
    log_probabilities: Any
    entropy: Any = None
    probabilities: Any = None

    @classmethod
    def from_message(cls, response: TensorMessage) -> Self:
        return cls(*(response.arrays.get(field.name) for field in fields(cls)))


def build_predict_call(scores: Any, options: Mapping[str, Any]) -> PreparedCall[Prediction]:
    """Builds the call of `Client.predict`, which is an `EvaluateRequest` with `predict` instead of labels."""
    check_option_names(options, PredictOptions.__annotations__)
    arguments, header = {"scores": scores, **options}, evaluate_pb2.EvaluateRequest()
    header.predict.SetInParent()
    build_message(
        header.predict, {name: arguments.pop(name, None) for name in ("top_k", "probabilities", "loss")}
    )
    call = prepare_evaluate_request(header, arguments, Prediction.from_message)
    call.required_options = ["predict"]
    return call
