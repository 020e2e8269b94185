"""Label distributions that are never sent, or held in memory, at the size of the scores."""

from typing import Any, NamedTuple

from lossd._linear import HeadLike


class SparseLabels(NamedTuple):
    """Probabilities for K classes of each position, and 0 for all others. For "kl" and "softmaxlog".

    They are not renormalised, and the probabilities of a repeated index are added.

    Attributes:
        indices: Class indices from 0, of shape (..., K).
        probabilities: Non-negative numbers of the same shape.

    Example:
        >>> labels = lossd.SparseLabels([[0, 2]], [[0.5, 0.5]])
        >>> client.evaluate([[0.0, 0.0, 0.0, 0.0]], labels, loss="kl", gradient=True).dzdx.tolist()
        [[-0.25, 0.25, -0.25, 0.25]]
    """

    indices: Any
    probabilities: Any


class Teacher(NamedTuple):
    """The softmax of another model's scores, under the call's `temperature`. It receives no gradient.

    It is for "kl", "reversekl" and "softmaxlog". The server computes its scores one block of rows at a time.

    Attributes:
        features: The teacher's features, of shape (..., F). F need not be the student's.
        head: A `Linear`, which servers cache, or a tuple `(weight, bias)`, which is sent with each call.
        softcap: Soft-caps the teacher's scores. The call's `softcap` applies only to the student's.

    Example:
        >>> teacher = lossd.Teacher([[1.0]], lossd.Linear([[2.0], [2.0]]))
        >>> client.evaluate([[0.0, 0.0]], teacher, loss="reversekl").loss
        0.0
    """

    features: Any
    head: HeadLike
    softcap: float | None = None
