"""A scikit-learn classifier that trains with `Client.fit`."""

from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lossd._client import Client
from lossd._errors import InvalidInput
from lossd._linear import Linear
from lossd._utils.fork import cache_per_process

__all__ = ["LinearClassifier"]

_ONE_VS_REST_LOSSES = "logistic", "binaryfocal", "hinge"
_MARGIN_LOSSES = "svm", "squaredsvm", "mshinge", "hinge"
_FEATURE_DTYPES = np.float64, np.float32


def _has_probabilities(classifier: "LinearClassifier") -> bool:
    return str(classifier.loss).lower() not in _MARGIN_LOSSES


class LinearClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A linear classifier that minimises the weighted mean loss plus l1·Σ|W| + l2·ΣW².

    Only `fit` uses the client. A fitted classifier is pickled without the client's token and private key.

    Args:
        loss: A loss that `Client.fit` takes. "logistic", "binaryfocal" and "hinge" train one-vs-rest.
        l1: The strength of the l1 penalty.
        l2: The strength of the l2 penalty.
        class_weight: "balanced", a weight for each label, or None.
        client: The `lossd.Client` that trains, or None for a `lossd_server.LocalClient`.

    Attributes:
        classes_: The sorted labels.
        coef_: (classes, F), or (1, F) for two classes, where a positive score means `classes_[1]`.
        intercept_: One for each row of `coef_`.
        head_: The `lossd.Linear` that `Client.fit` returned, with the names of the classes and the features.
        n_iter_: The number of the solver's iterations.

    Example:
        >>> classifier = lossd.sklearn.LinearClassifier().fit([[-1.0], [1.0]], ["cat", "dog"])
        >>> classifier.predict([[2.0]]).tolist()
        ['dog']
    """

    def __init__(
        self,
        loss: str = "softmaxlog",
        l1: float = 0.0,
        l2: float = 1e-4,
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
        client: Client | None = None,
    ) -> None:
        self.loss = loss
        self.l1 = l1
        self.l2 = l2
        self.class_weight = class_weight
        self.client = client

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains until the solver converges, or emits a `lossd.ConvergenceWarning`.

        Args:
            X: Dense features of shape (N, F).
            y: N labels of any type.
            sample_weight: N weights, or None. They multiply `class_weight`.

        Raises:
            ValueError: An argument or a parameter is invalid, or fewer than two classes have any weight.
        """
        if not isinstance(self.client, Client | None):
            raise InvalidInput(f"client is {self.client!r:.80}. Allowed: a lossd.Client, or None", "client")
        features, labels = validate_data(self, X, y, dtype=_FEATURE_DTYPES)
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        weights = self._compute_weights(classes, indices, sample_weight)
        if str(self.loss).lower() in _ONE_VS_REST_LOSSES:
            targets = indices[:, None] == np.arange(len(classes) == 2, len(classes))
            weights = weights[:, None]
        else:
            targets = indices
        fit = (self.client or _get_local_client()).fit(
            features,
            targets,
            loss=self.loss,
            l1=self.l1,
            l2=self.l2,
            instance_weights=weights,
            progress=False,
        )
        weight, bias = np.array(fit.head.weight), np.array(fit.head.bias)
        self.head_ = Linear(weight, bias, classes, getattr(self, "feature_names_in_", None))
        if len(weight) == 2:
            weight, bias = np.diff(weight, axis=0), np.diff(bias)
        self.classes_, self.coef_, self.intercept_, self.n_iter_ = classes, weight, bias, len(fit.history)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores of features `X`, of shape (N, classes), or (N,) for two classes."""
        check_is_fitted(self, "coef_")
        scores = validate_data(self, X, dtype=_FEATURE_DTYPES, reset=False) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The label with the highest score, for each row of features `X`."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba` for features `X`, which does not underflow."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        elif self.loss.lower() in _ONE_VS_REST_LOSSES:
            scores = -np.logaddexp(0, -scores)
        scores -= scores.max(axis=1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities for features `X`, (N, classes). One-vs-rest sigmoids are scaled to sum to 1."""
        return np.exp(self.predict_log_proba(X))

    def _compute_weights(self, classes: np.ndarray, indices: np.ndarray, sample_weight: Any) -> np.ndarray:
        """Each sample's weight times that of its class."""
        weights = np.ones(len(indices))
        if sample_weight is not None:
            weights = check_array(
                sample_weight,
                dtype=np.float64,
                ensure_2d=False,
                ensure_non_negative=True,
                input_name="sample_weight",
            )
            if weights.shape != indices.shape:
                raise InvalidInput(
                    f"sample_weight has shape {weights.shape}. Allowed: {indices.shape}", "sample_weight"
                )
            if not weights.any():
                raise InvalidInput("sample_weight is zero for all samples", "sample_weight")
        if self.class_weight is not None:
            # "balanced" divides by zero for a class without weight.
            with np.errstate(divide="ignore", invalid="ignore"):
                class_weights = compute_class_weight(
                    self.class_weight, classes=classes, y=classes[indices], sample_weight=weights
                )
                weights = np.where(weights > 0, weights * class_weights[indices], 0)
        if (class_count := np.count_nonzero(np.bincount(indices, weights != 0))) < 2:
            raise InvalidInput(f"y has {class_count} class with a nonzero weight. Allowed: 2 or more", "y")
        return weights

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        # An unfitted classifier keeps them, because that is how it reaches the workers of a search.
        if hasattr(self, "coef_") and isinstance(self.client, Client):
            state["client"] = self.client._copy_without_secrets()
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike the default, which uses `__getstate__`, this keeps the credentials."""
        classifier = memo[id(self)] = object.__new__(type(self))
        classifier.__dict__ = deepcopy(self.__dict__, memo)
        return classifier


@cache_per_process
def _get_local_client() -> Client:
    try:
        return import_module("lossd_server").LocalClient()
    except ModuleNotFoundError as error:
        error.add_note("client=None requires the package lossd. Install it, or pass a lossd.Client")
        raise
