"""A PyTorch loss module whose value and gradient are computed by a lossd server."""

import reprlib
from collections.abc import Mapping
from copy import deepcopy
from difflib import get_close_matches
from typing import Any, Self

import torch
from torch import Tensor, nn

from lossd import Client, InvalidInput, Result, Teacher
from lossd._autodiff import (
    SUPPORTED_OPTIONS,
    UNSUPPORTED_OPTIONS,
    check_options,
    flatten_arguments,
    is_attribute_loss,
)
from lossd._errors import MIN_SUGGESTION_SIMILARITY
from lossd._torch_autograd import compute_loss
from lossd._torch_causal_lm import replace_loss
from lossd._torch_heads import parse_head, parse_teacher

__all__ = ["RemoteLoss", "use_remote_loss"]

_OPTION_DEFAULTS: dict[str, Any] = dict.fromkeys((*SUPPORTED_OPTIONS, "weight")) | {
    "loss": "softmaxlog",
    "reduction": "mean",
    "ignore_index": -100,
    "label_smoothing": 0.0,
    "margin": 1.0,
    "threshold": 0.0,
    "top_k": 5,
    "predictions": False,
    "temperature": 1.0,
    "z_loss": 0.0,
    "entropy": False,
    "gamma": 2.0,
    "l1": 0.0,
    "l2": 0.0,
}
"""What each option's attribute reads as while the option is unset."""
_OPTION_ALTERNATIVES = UNSUPPORTED_OPTIONS | dict.fromkeys(("size_average", "reduce"), "Use reduction")
_WEIGHT_SYNONYMS = {"weight": "class_weights", "class_weights": "weight"}
"""For a categorical loss, these options name the same array."""


class RemoteLoss(nn.Module):  # type: ignore[misc]
    """A loss module, called as `criterion(scores, labels, **overrides)`.

    Every option can be read and set as an attribute. A pickled module contains no token and no private
    key: once loaded, it reads them from the environment, unless `client` is assigned.

    Args:
        client: The client that sends the calls.
        loss: The name of the loss.
        head: An `nn.Linear`, a tied `nn.Embedding` or a tuple `(weight, bias)`, which is sent with each call
            and receives gradients, or a `lossd.Linear`, which the server caches. The module then takes
            features.
        **options: Those of `Client.evaluate` except `gradient`, `head_gradient`, `dzdy` and `convention`,
            and PyTorch's `weight`.

    Raises:
        InvalidInput: An option is unknown.

    Example:
        >>> criterion = lossd.torch.RemoteLoss(client, label_smoothing=0.1)
        >>> logits = torch.zeros(1, 2, requires_grad=True)
        >>> criterion(logits, torch.tensor([1])).backward()
        >>> logits.grad
        tensor([[ 0.4500, -0.4500]])
    """

    _result: Result | None = None

    @torch.compiler.disable  # A compiled graph refers to a module that already exists.
    def __init__(self, client: Client, loss: str = "softmaxlog", *, head: Any = None, **options: Any) -> None:
        super().__init__()
        check_options(options, _OPTION_DEFAULTS, _OPTION_ALTERNATIVES)
        self.client = client
        self.head = head
        # Weights are not buffers, because `.half()` would round them.
        self.options: dict[str, Any] = {"loss": loss, **options}

    @property
    @torch.compiler.disable  # A compiled graph has to run before its result can be read.
    def result(self) -> Result | None:
        """The latest `Result`, without its gradients and with `entropy` as a tensor. None before a call."""
        return self._result

    @result.setter
    def result(self, result: Result | None) -> None:
        self._result = result

    def forward(self, scores: Tensor, labels: Any, **overrides: Any) -> Tensor:
        """Computes the loss.

        Args:
            scores: Logits of shape (N, D, ...), or features of shape (..., F) if there is a head.
            labels: As for `Client.evaluate`. The head of a `Teacher` may also be a module.
            **overrides: Options for this call only.

        Returns:
            The loss on the device of `scores`: float64 for float64 scores, else float32.

        Raises:
            InvalidInput: An argument is invalid, or requires a gradient that lossd does not compute.
        """
        if not isinstance(scores, Tensor):
            raise InvalidInput(f"scores is a {type(scores).__name__}. Allowed: a torch.Tensor", "scores")
        options = self.options
        if overrides:
            check_options(overrides, _OPTION_DEFAULTS, _OPTION_ALTERNATIVES)
            options = _merge_options(options, overrides)
        if isinstance(labels, Teacher):
            labels = parse_teacher(labels)
        arguments = {"scores": scores, "labels": labels, "head": self.head, **options}
        if arguments["head"] is not None:
            arguments["head"] = parse_head("head", arguments["head"])
            if scores.is_cuda:
                _follow_autocast(arguments)
        flatten_arguments(arguments)
        return compute_loss(self, arguments)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={reprlib.repr(value)}" for name, value in self.options.items())

    def __getattr__(self, name: str) -> Any:
        if name == "head" or name not in _OPTION_DEFAULTS:
            return super().__getattr__(name)
        value = self.options.get(name)
        if value is None and name in _WEIGHT_SYNONYMS and not is_attribute_loss(self.options):
            value = self.options.get(_WEIGHT_SYNONYMS[name])
        return _OPTION_DEFAULTS[name] if value is None else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "head":
            # nn.Module only lets another module replace a submodule.
            if hasattr(self, name):
                delattr(self, name)
            super().__setattr__(name, value)
        elif name in _OPTION_DEFAULTS or name in _OPTION_ALTERNATIVES or self._is_misspelt_option(name):
            check_options([name], _OPTION_DEFAULTS, _OPTION_ALTERNATIVES)
            self.options = _merge_options(self.options, {name: value})
        else:
            super().__setattr__(name, value)

    def _is_misspelt_option(self, name: str) -> bool:
        """Other names are accepted, because subclasses and training frameworks add their own attributes."""
        if type(self) is not RemoteLoss or name.startswith("_") or name in ("client", "options", "training"):
            return False
        return bool(get_close_matches(name.lower(), _OPTION_DEFAULTS, cutoff=MIN_SUGGESTION_SIMILARITY))

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state to pickle, in which no client has a token or a private key."""
        return {
            name: value._copy_without_secrets() if isinstance(value, Client) else value
            for name, value in super().__getstate__().items()
        }

    # By default both kinds of copy use `__getstate__`, and would lose the credentials.
    def __copy__(self) -> Self:
        module = object.__new__(type(self))
        module.__setstate__(super().__getstate__())
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns a copy that shares the client."""
        memo[id(self.client)] = self.client
        module = memo[id(self)] = object.__new__(type(self))
        module.__setstate__(deepcopy(super().__getstate__(), memo))
        return module


def use_remote_loss(model: nn.Module, client: Client, **options: Any) -> RemoteLoss:
    """Makes a causal language model from Hugging Face Transformers compute its training loss with lossd.

    In training mode, `model(..., labels=labels)` then sends the features and the output layer to the server,
    and returns no logits. In evaluation mode, or without labels, the model is unchanged.

    Args:
        model: A model from `AutoModelForCausalLM`. It is modified in place; its state dict stays the same.
        client: The client that sends the calls.
        **options: Those of `RemoteLoss`. Pass a frozen output layer as `head=lossd.Linear(weight)`, for the
            server to cache. `softcap` and `temperature` apply to the logits that the model would return.

    Returns:
        The loss module, for its `result` and its options.

    Raises:
        InvalidInput: `model` is not a causal language model, or an option is unknown.
    """
    criterion = RemoteLoss(client, **options)
    replace_loss(model, criterion)
    return criterion


def _follow_autocast(arguments: dict[str, Any]) -> None:
    """Under autocast, rounds the features, and sets the option that rounds the head to their dtype."""
    features = arguments["scores"]
    device_type = features.device.type
    if not torch.is_autocast_enabled(device_type) or arguments.get("matmul_precision") is not None:
        return
    if features.is_floating_point() and features.dtype != torch.float64:
        arguments["matmul_precision"] = "medium"
        arguments["scores"] = features.to(torch.get_autocast_dtype(device_type))


def _merge_options(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `overrides`. For a categorical loss, `weight` and `class_weights` replace each other."""
    merged = {**options, **overrides}
    for name, synonym in _WEIGHT_SYNONYMS.items():
        if name in overrides and synonym not in overrides and not is_attribute_loss(merged):
            merged.pop(synonym, None)
    return merged
