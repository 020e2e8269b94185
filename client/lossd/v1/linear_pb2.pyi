from lossd.v1 import evaluate_pb2 as _evaluate_pb2
from lossd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FitRequest(_message.Message):
    __slots__ = ("features", "labels", "validation_features", "validation_labels", "init_weight", "init_bias", "instance_weights", "class_weights", "loss", "margin", "ignore_index", "l1", "l2", "classes", "epochs", "batch_size", "learning_rate", "momentum", "seed", "label_smoothing", "most_classes", "matmul_precision", "gamma", "alpha", "temperature", "softcap", "z_loss", "pos_weight")
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FEATURES_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_LABELS_FIELD_NUMBER: _ClassVar[int]
    INIT_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    INIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    IGNORE_INDEX_FIELD_NUMBER: _ClassVar[int]
    L1_FIELD_NUMBER: _ClassVar[int]
    L2_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    MOST_CLASSES_FIELD_NUMBER: _ClassVar[int]
    MATMUL_PRECISION_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    Z_LOSS_FIELD_NUMBER: _ClassVar[int]
    POS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    features: _tensor_pb2.Tensor
    labels: _tensor_pb2.Tensor
    validation_features: _tensor_pb2.Tensor
    validation_labels: _tensor_pb2.Tensor
    init_weight: _tensor_pb2.Tensor
    init_bias: _tensor_pb2.Tensor
    instance_weights: _tensor_pb2.Tensor
    class_weights: _tensor_pb2.Tensor
    loss: str
    margin: float
    ignore_index: int
    l1: float
    l2: float
    classes: int
    epochs: int
    batch_size: int
    learning_rate: float
    momentum: float
    seed: int
    label_smoothing: float
    most_classes: int
    matmul_precision: str
    gamma: float
    alpha: float
    temperature: float
    softcap: float
    z_loss: float
    pos_weight: _tensor_pb2.Tensor
    def __init__(self, features: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., labels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., validation_features: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., validation_labels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., init_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., init_bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., instance_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., class_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., loss: _Optional[str] = ..., margin: _Optional[float] = ..., ignore_index: _Optional[int] = ..., l1: _Optional[float] = ..., l2: _Optional[float] = ..., classes: _Optional[int] = ..., epochs: _Optional[int] = ..., batch_size: _Optional[int] = ..., learning_rate: _Optional[float] = ..., momentum: _Optional[float] = ..., seed: _Optional[int] = ..., label_smoothing: _Optional[float] = ..., most_classes: _Optional[int] = ..., matmul_precision: _Optional[str] = ..., gamma: _Optional[float] = ..., alpha: _Optional[float] = ..., temperature: _Optional[float] = ..., softcap: _Optional[float] = ..., z_loss: _Optional[float] = ..., pos_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Epoch(_message.Message):
    __slots__ = ("loss", "error", "validation_loss", "validation_error")
    LOSS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_LOSS_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_ERROR_FIELD_NUMBER: _ClassVar[int]
    loss: float
    error: float
    validation_loss: float
    validation_error: float
    def __init__(self, loss: _Optional[float] = ..., error: _Optional[float] = ..., validation_loss: _Optional[float] = ..., validation_error: _Optional[float] = ...) -> None: ...

class FitProgress(_message.Message):
    __slots__ = ("epochs_done", "epochs", "fraction_done", "finished", "queued")
    EPOCHS_DONE_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    FRACTION_DONE_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    epochs_done: int
    epochs: int
    fraction_done: float
    finished: _containers.RepeatedCompositeFieldContainer[Epoch]
    queued: bool
    def __init__(self, epochs_done: _Optional[int] = ..., epochs: _Optional[int] = ..., fraction_done: _Optional[float] = ..., finished: _Optional[_Iterable[_Union[Epoch, _Mapping]]] = ..., queued: _Optional[bool] = ...) -> None: ...

class FitResponse(_message.Message):
    __slots__ = ("weight", "bias", "history", "matmul_precision", "converged", "applied_options")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    MATMUL_PRECISION_FIELD_NUMBER: _ClassVar[int]
    CONVERGED_FIELD_NUMBER: _ClassVar[int]
    APPLIED_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    history: _tensor_pb2.Tensor
    matmul_precision: str
    converged: bool
    applied_options: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., history: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., matmul_precision: _Optional[str] = ..., converged: _Optional[bool] = ..., applied_options: _Optional[_Iterable[str]] = ...) -> None: ...

class FitStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: FitRequest
    chunk: bytes
    def __init__(self, header: _Optional[_Union[FitRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class FitStreamResponse(_message.Message):
    __slots__ = ("header", "chunk", "progress")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    header: FitResponse
    chunk: bytes
    progress: FitProgress
    def __init__(self, header: _Optional[_Union[FitResponse, _Mapping]] = ..., chunk: _Optional[bytes] = ..., progress: _Optional[_Union[FitProgress, _Mapping]] = ...) -> None: ...

class CheckGradientResponse(_message.Message):
    __slots__ = ("ok", "max_relative_error", "checked", "kinks", "worst", "head_digest", "matmul_precision", "applied_options")
    OK_FIELD_NUMBER: _ClassVar[int]
    MAX_RELATIVE_ERROR_FIELD_NUMBER: _ClassVar[int]
    CHECKED_FIELD_NUMBER: _ClassVar[int]
    KINKS_FIELD_NUMBER: _ClassVar[int]
    WORST_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MATMUL_PRECISION_FIELD_NUMBER: _ClassVar[int]
    APPLIED_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    ok: bool
    max_relative_error: float
    checked: int
    kinks: int
    worst: str
    head_digest: bytes
    matmul_precision: str
    applied_options: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ok: _Optional[bool] = ..., max_relative_error: _Optional[float] = ..., checked: _Optional[int] = ..., kinks: _Optional[int] = ..., worst: _Optional[str] = ..., head_digest: _Optional[bytes] = ..., matmul_precision: _Optional[str] = ..., applied_options: _Optional[_Iterable[str]] = ...) -> None: ...

class CheckGradientStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: _evaluate_pb2.EvaluateRequest
    chunk: bytes
    def __init__(self, header: _Optional[_Union[_evaluate_pb2.EvaluateRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class CheckGradientStreamResponse(_message.Message):
    __slots__ = ("header",)
    HEADER_FIELD_NUMBER: _ClassVar[int]
    header: CheckGradientResponse
    def __init__(self, header: _Optional[_Union[CheckGradientResponse, _Mapping]] = ...) -> None: ...
