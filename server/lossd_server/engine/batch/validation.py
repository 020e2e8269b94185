"""Finds invalid labels, weights and probabilities, and raises errors that give their index and value."""

from collections.abc import Mapping
from math import inf
from typing import NoReturn

import numpy as np

from lossd import InvalidInput
from lossd_server.backends.base import (
    Array,
    Backend,
    LabelEncoding,
    LossPass,
    get_exact_float_dtype,
    get_kernel_dtype,
)
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.batch.conventions import Convention
from lossd_server.losses.registry import Loss
from lossd_server.losses.weighting import INVALID_LABEL


def get_required[T](arrays: Mapping[str, T], name: str) -> T:
    if name not in arrays:
        raise InvalidInput(f"{name} is missing. A request needs scores and labels", name)
    return arrays[name]


def raise_first_invalid(name: str, values: Array, is_invalid: Array, allowed: str) -> NoReturn:
    """Raises for the first of `values` at which `is_invalid`, of the same size, is set."""
    index = tuple(map(int, np.unravel_index(int(is_invalid.argmax()), values.shape)))
    raise_invalid_value(name, index, values[index], allowed)


def raise_invalid_value(
    name: str, index: tuple[int, ...], value: Array, allowed: str, subject: str | None = None
) -> NoReturn:
    """Raises for an element of the argument `name`, or of a `subject` that is computed from it."""
    # As a NumPy scalar, it prints with the digits of its own dtype.
    value = np.array(value.item()).astype(value.dtype)[()]
    message = f"{subject or name}{list(index) if index else ''} is {value!s}. Allowed: {allowed}"
    raise InvalidInput(message, name, None if subject else index)


def check_non_negative(name: str, values: Array) -> float:
    """The maximum of `values`, which must all be finite and at least 0."""
    if values.size == 0:
        return 0.0
    if values.itemsize == 2:
        values = values.astype(np.float32)
    maximum = float(values.max())
    if not (maximum < inf and values.min() >= 0):
        raise_first_invalid(name, values, ~((values >= 0) & (values < inf)), "finite numbers from 0 up")
    return maximum


@np.errstate(invalid="ignore")
def raise_invalid_label(
    labels: Array, encoding: LabelEncoding, convention: Convention, backend: Backend
) -> NoReturn:
    labels = backend.to_host(labels)
    encoded = encoding.function(labels.astype(get_exact_float_dtype(labels.dtype)), *encoding.constants)
    allowed = convention.describe_labels(encoding)
    raise_first_invalid(convention.labels_name, labels, encoded == INVALID_LABEL, allowed)


def check_soft_labels(batch: Batch) -> None:
    if batch.soft_labels is not None:
        check_non_negative("labels", batch.layout.restore_shape(batch.soft_labels))


def raise_if_invalid_input(batch: Batch, loss: Loss, loss_pass: LossPass, scores: Array) -> None:
    """Called when a total is NaN, which is how kernels report a value outside the loss's domain.

    Args:
        batch: The batch.
        loss: The loss or metric whose total is NaN.
        loss_pass: Its pass.
        scores: As the caller passed them. They are read only if `loss` takes probabilities.
    """
    check_soft_labels(batch)
    if loss.for_logits is None:
        return
    layout, backend = batch.layout, batch.backend
    values = backend.to_host(layout.reshape_to_3d(scores, get_kernel_dtype(scores.dtype), backend))
    is_invalid = find_invalid_probabilities(loss, loss_pass, values, backend)
    if is_invalid.any():
        values, is_invalid = layout.restore_shape(values), layout.restore_shape(is_invalid)
        raise_first_invalid(layout.convention.scores_name, values, is_invalid, describe_probabilities(loss))


@np.errstate(invalid="ignore")
def find_invalid_probabilities(
    loss: Loss, loss_pass: LossPass, scores: np.ndarray, backend: Backend
) -> np.ndarray:
    """A mask of the (outer, D, inner) `scores` that `loss_pass` reads and that lie outside [0, 1]."""
    outer, class_count, inner = scores.shape
    labels = backend.to_host(loss_pass.encoded_labels).reshape(outer, 1, inner)
    is_read = (
        labels == np.arange(class_count)[:, None] if loss.formula.uses_only_target_score else labels >= 0
    )
    if loss_pass.weights is not None:
        is_read &= backend.to_host(loss_pass.weights).reshape(labels.shape) > 0
    return is_read & ((scores < 0) | (scores > 1))


def describe_probabilities(loss: Loss) -> str:
    return f"0 to 1, since {loss.name} reads probabilities. For raw scores use {loss.for_logits}"
