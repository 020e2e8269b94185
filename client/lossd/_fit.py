"""The options, the request and the result of `fit`."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from lossd._errors import InvalidInput
from lossd._linear import HeadLike, Linear, get_head_arrays, select_feature_columns
from lossd._options import MatmulPrecision, check_option_names
from lossd._progress import Epoch, ProgressReporter
from lossd._protocol.message import TensorMessage
from lossd._protocol.method import Method
from lossd._protocol.validation import count_classes
from lossd._requests import PreparedCall, build_message, find_required_options
from lossd._utils.array_libraries import wrap_argument
from lossd._utils.arrays import as_array
from lossd._utils.device_arrays import DeviceArray
from lossd.v1 import linear_pb2


class FitOptions(TypedDict, total=False):
    """The options of `fit`. None selects the default. Those not listed here are as in `Options`.

    Attributes:
        validation: `(features, labels)` to evaluate after each epoch.
        classes: The number of classes. Default: the highest label plus 1.
        init: The initial head. Default: zeros.
        epochs: The number of passes of SGD. Without this, `batch_size` and `learning_rate`, a solver runs
            until it converges instead.
        batch_size: The maximum number of samples in a step of SGD. Default: chosen from the data's size.
        learning_rate: A constant learning rate for SGD. Default: adaptive, preconditioned steps.
        momentum: Of SGD, in [0, 1). Default: 0.9.
        seed: Seeds the order of the samples in SGD. Default: 0.
        progress: Whether to show a progress bar, or a callback for each `Epoch`. Default: a bar if
            stderr is a terminal.
        matmul_precision: "high" or "medium" lets a GPU multiply float32 in lower precision.
        timeout: Seconds for the whole fit. Default: the client's timeout, between progress messages.
    """

    loss: str | None
    l1: float | None
    l2: float | None
    validation: tuple[Any, Any] | None
    classes: int | None
    init: HeadLike | None
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    momentum: float | None
    seed: int | None
    instance_weights: Any
    class_weights: Any
    ignore_index: int | None
    label_smoothing: float | None
    margin: float | None
    gamma: float | None
    alpha: float | None
    pos_weight: Any
    softcap: float | None
    temperature: float | None
    z_loss: float | None
    progress: bool | Callable[[Epoch], object] | None
    matmul_precision: MatmulPrecision | None
    timeout: float | None


class ConvergenceWarning(UserWarning):
    """A fit that was to run until it converged ended before that."""


@dataclass(frozen=True, repr=False)
class Fit:
    """A trained linear classifier.

    Attributes:
        head: The trained head, in the units of the original features.
        history: The statistics of each epoch, which is an iteration of the solver or a pass of SGD.
        converged: Whether the solver's convergence test passed. False after SGD, which has no such test.
    """

    head: Linear
    history: list[Epoch]
    converged: bool = False

    @classmethod
    def from_message(cls, response: TensorMessage, feature_names: Iterable[Any] | None = None) -> Self:
        arrays = response.arrays
        history = [Epoch(*row) for row in arrays["history"].tolist()]
        head = Linear(arrays["weight"], arrays["bias"], feature_names=feature_names)
        return cls(head, history, response.header.converged)

    def __repr__(self) -> str:
        epochs = f"epochs={len(self.history)}, last={self.history[-1]}"
        return f"Fit({self.head}, {epochs}, converged={self.converged})"


def build_fit_call(
    features: Any, labels: Any, options: Mapping[str, Any], reporter: ProgressReporter
) -> PreparedCall[Fit]:
    """Builds the call of `Client.fit`."""
    check_option_names(options, FitOptions.__annotations__)
    arguments = {"features": features, "labels": labels, **options, "progress": None}
    initial_head, validation = arguments.pop("init", None), arguments.pop("validation", None)
    if isinstance(initial_head, Linear):
        features = arguments["features"] = select_feature_columns("features", features, initial_head)
    feature_names = _get_column_names(features)
    if validation is not None:
        if not (isinstance(validation, tuple | list) and len(validation) == 2):
            raise InvalidInput(
                f"validation is of type {type(validation).__name__}. Allowed: (features, labels)",
                "validation",
            )
        held_out, arguments["validation_labels"] = validation
        if feature_names:
            named_head = Linear(np.zeros((1, len(feature_names))), feature_names=feature_names)
            held_out = select_feature_columns("validation", held_out, named_head)
        arguments["validation_features"] = held_out
    header, arrays = request = build_message(linear_pb2.FitRequest(), arguments, _convert_fit_argument)
    if initial_head is not None:
        arrays.update(get_head_arrays("init", initial_head))
    if "labels" in arrays and arrays["labels"].shape[1:] in ((), (1,)):
        # The server estimates memory from the header, before it has received the labels.
        ignore_index = header.ignore_index if header.HasField("ignore_index") else -1
        header.most_classes = count_classes(arrays, ignore_index)

    def parse_response(response: TensorMessage) -> Fit:
        result = Fit.from_message(response, feature_names)
        reporter.report_epochs(result.history, 0)
        if not (result.converged or header.epochs or header.batch_size or header.learning_rate):
            message = f"fit did not converge in {len(result.history)} epochs. Raise l2, or continue with init"
            if not response.header.HasField("converged"):
                message = "fit may not have converged: the server is too old to test that. Upgrade it"
            warnings.warn(message, ConvergenceWarning, skip_file_prefixes=(str(Path(__file__).parent),))
        return result

    call = PreparedCall(Method.FIT, request, parse_response, options.get("timeout"), reporter.report_message)
    call.has_device_arrays = DeviceArray in map(type, arrays.values())
    if options.get("matmul_precision") is not None:
        call.required_echo = "matmul_precision"
    call.required_options = find_required_options(request)
    return call


def _get_column_names(features: Any) -> list[Any] | None:
    """Those of a pandas frame, unless its columns are only numbered."""
    pandas = sys.modules.get("pandas")
    if (
        pandas
        and isinstance(features, pandas.DataFrame)
        and not isinstance(features.columns, pandas.RangeIndex)
    ):
        return list(features.columns)
    return None


def _convert_fit_argument(name: str, value: Any) -> Any:
    """Only the features stay on a GPU. The host needs the labels, to count the classes."""
    return wrap_argument(name, value) if name.endswith("features") else as_array(name, value)
