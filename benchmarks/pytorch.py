"""PyTorch baselines: each loss as a user would write it, with PyTorch's own function where one exists."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.data import BFLOAT16

type LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps scores `x` and labels `c` to a loss."""

COMPARED_ROW_COUNT = 64


def to_tensor(array: np.ndarray) -> Tensor:
    """Returns a tensor that shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _gather_target_score(x: Tensor, c: Tensor) -> Tensor:
    return x.gather(1, c.unsqueeze(1)).squeeze(1)


def _compute_margin_violations(x: Tensor, c: Tensor) -> Tensor:
    return (x - _gather_target_score(x, c).unsqueeze(1) + 1).relu().scatter(1, c.unsqueeze(1), 0)


def _compute_max_non_target_score(x: Tensor, c: Tensor) -> Tensor:
    return x.scatter(1, c.unsqueeze(1), -torch.inf).max(1).values


def _is_target_in_top_5(x: Tensor, c: Tensor) -> Tensor:
    return (x.topk(min(5, x.shape[1]), 1).indices == c.unsqueeze(1)).any(1)


def _compute_focal_loss(x: Tensor, c: Tensor) -> Tensor:
    cross_entropy = functional.cross_entropy(x, c, reduction="none")
    return (1 - (-cross_entropy).exp()) ** 2 * cross_entropy


def _compute_binary_focal_loss(x: Tensor, c: Tensor) -> Tensor:
    """The operations of torchvision's `sigmoid_focal_loss`."""
    probability = x.sigmoid()
    label_probability = probability * c + (1 - probability) * (1 - c)
    return functional.binary_cross_entropy_with_logits(x, c, reduction="none") * (1 - label_probability) ** 2


UNREDUCED_LOSSES: dict[str, LossFunction] = {
    "classerror": lambda x, c: (x.argmax(1) != c).float(),
    "topkerror": lambda x, c: (~_is_target_in_top_5(x, c)).float(),
    "log": lambda x, c: -_gather_target_score(x, c).log(),
    "softmaxlog": lambda x, c: functional.cross_entropy(x, c, reduction="none"),
    "mhinge": lambda x, c: (1 - _gather_target_score(x, c)).relu(),
    "mshinge": lambda x, c: (1 - _gather_target_score(x, c) + _compute_max_non_target_score(x, c)).relu(),
    "svm": lambda x, c: _compute_margin_violations(x, c).sum(1),
    "squaredsvm": lambda x, c: _compute_margin_violations(x, c).square().sum(1),
    "focal": _compute_focal_loss,
    "binaryerror": lambda x, c: ((x > 0) != (c > 0)).float(),
    "binarylog": lambda x, c: functional.binary_cross_entropy(x, c, reduction="none"),
    "logistic": lambda x, c: functional.binary_cross_entropy_with_logits(x, c, reduction="none"),
    "hinge": lambda x, c: (1 - (2 * c - 1) * x).relu(),
    "binaryfocal": _compute_binary_focal_loss,
}
"""Multi-label targets must be floats of the scores' dtype."""


def get_mean_loss(name: str, scores: Tensor) -> LossFunction:
    """Returns the mean-reduced loss, using a built-in function if one supports `scores`."""
    if name == "softmaxlog":
        return functional.cross_entropy
    if name == "logistic":
        return functional.binary_cross_entropy_with_logits
    if name in ("svm", "squaredsvm") and scores.ndim == 2 and scores.itemsize >= 4:
        exponent = 2 if name == "squaredsvm" else 1
        return lambda x, c: functional.multi_margin_loss(x, c, exponent) * x.shape[1]
    return lambda x, c: UNREDUCED_LOSSES[name](x, c).mean()


def add_backward_pass(loss: LossFunction, gradient: bool) -> Callable[[Tensor, Tensor], tuple[Any, Any]]:
    """Wraps `loss` to return (loss, dzdx). `dzdx` is None unless `gradient` is true.

    If `loss` returns a tuple, its first element is the loss.
    """

    def compute_loss_and_gradient(scores: Tensor, labels: Tensor) -> tuple[Any, Tensor | None]:
        scores = scores.detach().requires_grad_(gradient)
        value = loss(scores, labels)
        value = value[0] if isinstance(value, tuple) else value
        grad_output = torch.ones_like(value) if value.ndim else None
        dzdx = torch.autograd.grad(value, scores, grad_output)[0] if gradient else None
        return value if value.ndim else value.item(), dzdx

    return compute_loss_and_gradient


def compile_loss(loss: LossFunction) -> LossFunction:
    """Compiles `loss` for one static shape, discarding all earlier compilations."""
    torch.compiler.reset()
    return torch.compile(lambda x, c: loss(x, c), dynamic=False)


def _copy_first_rows(values: Any) -> np.ndarray:
    """Copies a scalar, or the first rows of a NumPy, CuPy, JAX or PyTorch array, to float64 on the host."""
    if np.ndim(values):
        values = values[:COMPARED_ROW_COUNT]
    if isinstance(values, Tensor):
        values = values.detach().double().cpu()
    elif hasattr(values, "get"):
        values = values.get()
    return np.asarray(values).astype(np.float64)


def assert_matches_pytorch(loss: Any, dzdx: Any, expected: tuple[Any, Tensor | None]) -> None:
    """Compares `loss` and `dzdx`, where not None, with PyTorch's.

    The tolerance is 5%, because PyTorch rounds every intermediate result to the scores' dtype.
    """
    for name, actual_values, expected_values in zip(("loss", "dzdx"), (loss, dzdx), expected, strict=True):
        if actual_values is not None:
            reference = _copy_first_rows(expected_values)
            absolute_error = np.abs(_copy_first_rows(actual_values) - reference).sum()
            assert absolute_error <= 0.05 * np.abs(reference).sum(), f"{name} differs from PyTorch's"
