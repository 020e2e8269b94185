"""The keyword options of the client's methods. For each, None selects the default."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, TypedDict

from lossd._errors import build_unknown_name_error
from lossd._linear import HeadLike

type MatmulPrecision = Literal["highest", "high", "medium"]


class MatlabOptions(TypedDict, total=False):
    """The options of `vl_nnloss`, all of which `evaluate` also accepts."""

    loss: str | None
    instance_weights: Any
    top_k: int | None
    threshold: float | None
    margin: float | None
    timeout: float | None


class Options(MatlabOptions, total=False):
    """The options of `evaluate`, `submit` and `gradient_check`. None selects the default.

    Attributes:
        loss: The name of the loss. Default: "softmaxlog", which is softmax cross-entropy.
        instance_weights: A scalar, a weight for each sample, or a weight for each position.
        top_k: The k of "topkerror". Default: 5.
        threshold: The decision threshold of "binaryerror". Default: 0.
        margin: The margin of the hinge and SVM losses. Default: 1.
        timeout: Seconds for this call, including retries. Default: the client's timeout.
        gradient: Whether to return `dzdx`, the gradient with respect to the scores.
        dzdy: The upstream gradient: a scalar, or one for each position with `reduction="none"`.
        metrics: Additional losses to compute from the same scores, or "accuracy", "precision", "recall",
            "f1", "iou", "confusion", "ece", "brier", "auroc" and "average_precision".
        predictions: Whether to return the argmax of each position.
        reduction: "mean" (the default), "sum" or "none".
        normalizer: Replaces the denominator of the mean.
        class_axis: The axis of the scores that holds the classes. Default: 1.
        ignore_index: The label of positions to ignore. Default: -100.
        class_weights: A weight for each class, of shape (D,).
        label_smoothing: The probability mass that "softmaxlog" distributes uniformly. Default: 0.
        softcap: Replaces each score x with softcap·tanh(x / softcap), for "softmaxlog", "focal", "kl",
            "reversekl" and `entropy`. A score of −inf stays masked.
        temperature: Divides the scores after `softcap`, for the same losses. Default: 1.
        z_loss: Adds z_loss·logsumexp² to each position's "softmaxlog". Default: 0.
        entropy: Whether to return the entropy of each position's softmax.
        gamma: The exponent of "focal" and "binaryfocal". Default: 2.
        alpha: "binaryfocal" weights positives by alpha and negatives by 1 − alpha. Default: no weighting.
        pos_weight: Multiplies the positive part of "logistic": a scalar, (D,), or a shape that broadcasts
            to the scores'.
        head: A `Linear` or a tuple `(weight, bias)`. The scores are then features of shape (..., F).
        head_gradient: Whether to return `dzdw` and `dzdb`.
        l1: The coefficient of the L1 penalty on the head's weight. Default: 0.
        l2: The coefficient of the L2 penalty on the head's weight. Default: 0.
        matmul_precision: With a head, "high" lets a GPU multiply float32 in TF32, and "medium" in a 16-bit
            float. Default: "highest".
        result_device: "host" (the default) returns NumPy arrays. "input" returns arrays of the scores'
            library, on their device.
        convention: "python" (the default), or "matlab" for the shapes, labels and defaults of `vl_nnloss`.
    """

    gradient: bool
    dzdy: Any
    metrics: Sequence[str] | None
    predictions: bool
    reduction: Literal["mean", "sum", "none"] | None
    normalizer: float | None
    class_axis: int | None
    ignore_index: int | None
    class_weights: Any
    label_smoothing: float | None
    softcap: float | None
    temperature: float | None
    z_loss: float | None
    entropy: bool
    gamma: float | None
    alpha: float | None
    pos_weight: Any
    head: HeadLike | None
    head_gradient: bool
    l1: float | None
    l2: float | None
    matmul_precision: MatmulPrecision | None
    result_device: Literal["host", "input"] | None
    convention: Literal["python", "matlab"] | None


def check_option_names(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raises `InvalidInput` for the first of `names` that is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise build_unknown_name_error("the option", name, valid_names)
