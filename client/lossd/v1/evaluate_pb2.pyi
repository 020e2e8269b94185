from lossd.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Convention(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CONVENTION_UNSPECIFIED: _ClassVar[Convention]
    CONVENTION_PYTHON: _ClassVar[Convention]
    CONVENTION_MATLAB: _ClassVar[Convention]

class CategoricalLoss(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CATEGORICAL_LOSS_UNSPECIFIED: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_CLASSERROR: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_TOPKERROR: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_LOG: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_SOFTMAXLOG: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_MHINGE: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_MSHINGE: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_SVM: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_SQUAREDSVM: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_FOCAL: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_KL: _ClassVar[CategoricalLoss]
    CATEGORICAL_LOSS_REVERSEKL: _ClassVar[CategoricalLoss]

class AttributeLoss(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ATTRIBUTE_LOSS_UNSPECIFIED: _ClassVar[AttributeLoss]
    ATTRIBUTE_LOSS_BINARYERROR: _ClassVar[AttributeLoss]
    ATTRIBUTE_LOSS_BINARYLOG: _ClassVar[AttributeLoss]
    ATTRIBUTE_LOSS_LOGISTIC: _ClassVar[AttributeLoss]
    ATTRIBUTE_LOSS_HINGE: _ClassVar[AttributeLoss]
    ATTRIBUTE_LOSS_BINARYFOCAL: _ClassVar[AttributeLoss]
CONVENTION_UNSPECIFIED: Convention
CONVENTION_PYTHON: Convention
CONVENTION_MATLAB: Convention
CATEGORICAL_LOSS_UNSPECIFIED: CategoricalLoss
CATEGORICAL_LOSS_CLASSERROR: CategoricalLoss
CATEGORICAL_LOSS_TOPKERROR: CategoricalLoss
CATEGORICAL_LOSS_LOG: CategoricalLoss
CATEGORICAL_LOSS_SOFTMAXLOG: CategoricalLoss
CATEGORICAL_LOSS_MHINGE: CategoricalLoss
CATEGORICAL_LOSS_MSHINGE: CategoricalLoss
CATEGORICAL_LOSS_SVM: CategoricalLoss
CATEGORICAL_LOSS_SQUAREDSVM: CategoricalLoss
CATEGORICAL_LOSS_FOCAL: CategoricalLoss
CATEGORICAL_LOSS_KL: CategoricalLoss
CATEGORICAL_LOSS_REVERSEKL: CategoricalLoss
ATTRIBUTE_LOSS_UNSPECIFIED: AttributeLoss
ATTRIBUTE_LOSS_BINARYERROR: AttributeLoss
ATTRIBUTE_LOSS_BINARYLOG: AttributeLoss
ATTRIBUTE_LOSS_LOGISTIC: AttributeLoss
ATTRIBUTE_LOSS_HINGE: AttributeLoss
ATTRIBUTE_LOSS_BINARYFOCAL: AttributeLoss

class EvaluateRequest(_message.Message):
    __slots__ = ("scores", "labels", "instance_weights", "class_weights", "dzdy", "convention", "loss", "reduction", "gradient", "metrics", "predictions", "class_axis", "ignore_index", "label_smoothing", "normalizer", "top_k", "threshold", "margin", "head_weight", "head_bias", "keep_head", "head_digest", "head_gradient", "l1", "l2", "matmul_precision", "temperature", "softcap", "entropy", "z_loss", "gamma", "alpha", "pos_weight", "label_indices", "teacher_weight", "teacher_bias", "keep_teacher", "teacher_digest", "teacher_softcap", "predict", "indices")
    SCORES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DZDY_FIELD_NUMBER: _ClassVar[int]
    CONVENTION_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    CLASS_AXIS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_INDEX_FIELD_NUMBER: _ClassVar[int]
    LABEL_SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    NORMALIZER_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    HEAD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    HEAD_BIAS_FIELD_NUMBER: _ClassVar[int]
    KEEP_HEAD_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIGEST_FIELD_NUMBER: _ClassVar[int]
    HEAD_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    L1_FIELD_NUMBER: _ClassVar[int]
    L2_FIELD_NUMBER: _ClassVar[int]
    MATMUL_PRECISION_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    Z_LOSS_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    POS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LABEL_INDICES_FIELD_NUMBER: _ClassVar[int]
    TEACHER_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TEACHER_BIAS_FIELD_NUMBER: _ClassVar[int]
    KEEP_TEACHER_FIELD_NUMBER: _ClassVar[int]
    TEACHER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TEACHER_SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    PREDICT_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    scores: _tensor_pb2.Tensor
    labels: _tensor_pb2.Tensor
    instance_weights: _tensor_pb2.Tensor
    class_weights: _tensor_pb2.Tensor
    dzdy: _tensor_pb2.Tensor
    convention: Convention
    loss: str
    reduction: str
    gradient: bool
    metrics: _containers.RepeatedScalarFieldContainer[str]
    predictions: bool
    class_axis: int
    ignore_index: int
    label_smoothing: float
    normalizer: float
    top_k: int
    threshold: float
    margin: float
    head_weight: _tensor_pb2.Tensor
    head_bias: _tensor_pb2.Tensor
    keep_head: bool
    head_digest: bytes
    head_gradient: bool
    l1: float
    l2: float
    matmul_precision: str
    temperature: float
    softcap: float
    entropy: bool
    z_loss: float
    gamma: float
    alpha: float
    pos_weight: _tensor_pb2.Tensor
    label_indices: _tensor_pb2.Tensor
    teacher_weight: _tensor_pb2.Tensor
    teacher_bias: _tensor_pb2.Tensor
    keep_teacher: bool
    teacher_digest: bytes
    teacher_softcap: float
    predict: PredictOptions
    indices: _tensor_pb2.Tensor
    def __init__(self, scores: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., labels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., instance_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., class_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dzdy: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., convention: _Optional[_Union[Convention, str]] = ..., loss: _Optional[str] = ..., reduction: _Optional[str] = ..., gradient: _Optional[bool] = ..., metrics: _Optional[_Iterable[str]] = ..., predictions: _Optional[bool] = ..., class_axis: _Optional[int] = ..., ignore_index: _Optional[int] = ..., label_smoothing: _Optional[float] = ..., normalizer: _Optional[float] = ..., top_k: _Optional[int] = ..., threshold: _Optional[float] = ..., margin: _Optional[float] = ..., head_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., head_bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., keep_head: _Optional[bool] = ..., head_digest: _Optional[bytes] = ..., head_gradient: _Optional[bool] = ..., l1: _Optional[float] = ..., l2: _Optional[float] = ..., matmul_precision: _Optional[str] = ..., temperature: _Optional[float] = ..., softcap: _Optional[float] = ..., entropy: _Optional[bool] = ..., z_loss: _Optional[float] = ..., gamma: _Optional[float] = ..., alpha: _Optional[float] = ..., pos_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., label_indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., teacher_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., teacher_bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., keep_teacher: _Optional[bool] = ..., teacher_digest: _Optional[bytes] = ..., teacher_softcap: _Optional[float] = ..., predict: _Optional[_Union[PredictOptions, _Mapping]] = ..., indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class PredictOptions(_message.Message):
    __slots__ = ("top_k", "probabilities", "loss")
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    top_k: int
    probabilities: bool
    loss: str
    def __init__(self, top_k: _Optional[int] = ..., probabilities: _Optional[bool] = ..., loss: _Optional[str] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("loss", "losses", "dzdx", "predictions", "metrics", "total", "weight", "metric_weight", "count", "ignored", "loss_name", "reduction", "penalty", "dzdw", "dzdb", "head_digest", "loss_options", "matmul_precision", "class_count", "class_weights_digest", "entropy", "applied_options", "teacher_digest", "indices", "log_probabilities", "probabilities", "class_counts", "confusion", "calibration", "histogram_bins", "histogram_weights", "histogram_shifts")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    LOSS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    DZDX_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    METRIC_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FIELD_NUMBER: _ClassVar[int]
    LOSS_NAME_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    PENALTY_FIELD_NUMBER: _ClassVar[int]
    DZDW_FIELD_NUMBER: _ClassVar[int]
    DZDB_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIGEST_FIELD_NUMBER: _ClassVar[int]
    LOSS_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MATMUL_PRECISION_FIELD_NUMBER: _ClassVar[int]
    CLASS_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    APPLIED_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TEACHER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    CLASS_COUNTS_FIELD_NUMBER: _ClassVar[int]
    CONFUSION_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_BINS_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_SHIFTS_FIELD_NUMBER: _ClassVar[int]
    loss: float
    losses: _tensor_pb2.Tensor
    dzdx: _tensor_pb2.Tensor
    predictions: _tensor_pb2.Tensor
    metrics: _containers.ScalarMap[str, float]
    total: float
    weight: float
    metric_weight: float
    count: int
    ignored: int
    loss_name: str
    reduction: str
    penalty: float
    dzdw: _tensor_pb2.Tensor
    dzdb: _tensor_pb2.Tensor
    head_digest: bytes
    loss_options: str
    matmul_precision: str
    class_count: int
    class_weights_digest: bytes
    entropy: _tensor_pb2.Tensor
    applied_options: _containers.RepeatedScalarFieldContainer[str]
    teacher_digest: bytes
    indices: _tensor_pb2.Tensor
    log_probabilities: _tensor_pb2.Tensor
    probabilities: _tensor_pb2.Tensor
    class_counts: _tensor_pb2.Tensor
    confusion: _tensor_pb2.Tensor
    calibration: _tensor_pb2.Tensor
    histogram_bins: _tensor_pb2.Tensor
    histogram_weights: _tensor_pb2.Tensor
    histogram_shifts: _tensor_pb2.Tensor
    def __init__(self, loss: _Optional[float] = ..., losses: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dzdx: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., predictions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., metrics: _Optional[_Mapping[str, float]] = ..., total: _Optional[float] = ..., weight: _Optional[float] = ..., metric_weight: _Optional[float] = ..., count: _Optional[int] = ..., ignored: _Optional[int] = ..., loss_name: _Optional[str] = ..., reduction: _Optional[str] = ..., penalty: _Optional[float] = ..., dzdw: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., dzdb: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., head_digest: _Optional[bytes] = ..., loss_options: _Optional[str] = ..., matmul_precision: _Optional[str] = ..., class_count: _Optional[int] = ..., class_weights_digest: _Optional[bytes] = ..., entropy: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., applied_options: _Optional[_Iterable[str]] = ..., teacher_digest: _Optional[bytes] = ..., indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_probabilities: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., probabilities: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., class_counts: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., confusion: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., calibration: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., histogram_bins: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., histogram_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., histogram_shifts: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class EvaluateStreamRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: EvaluateRequest
    chunk: bytes
    def __init__(self, header: _Optional[_Union[EvaluateRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class EvaluateStreamResponse(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: EvaluateResponse
    chunk: bytes
    def __init__(self, header: _Optional[_Union[EvaluateResponse, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...
