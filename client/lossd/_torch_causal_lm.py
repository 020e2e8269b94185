"""Replaces the loss of a causal language model from Hugging Face Transformers, without importing it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from lossd._errors import InvalidInput
from lossd._linear import Linear


def replace_loss(model: Any, criterion: Any) -> None:
    """Wraps `model.forward`, so that `criterion` computes the training loss from the head's input."""
    loss_name = getattr(getattr(model, "loss_function", None), "__name__", None)
    if loss_name != "ForCausalLMLoss" or model.config.is_encoder_decoder:
        raise InvalidInput(
            f"model is a {type(model).__name__}. Allowed: a causal language model from transformers", "model"
        )
    if getattr(model.config, "z_loss_coefficient", 0):
        raise InvalidInput("model computes a z-loss from its logits. Set it to 0, and pass z_loss", "model")
    forward = model.forward
    if getattr(forward, "func", None) is _run_forward:
        forward = forward.__wrapped__
    # Trainer selects the dataset's columns by the signature.
    model.forward = update_wrapper(partial(_run_forward, model, forward, criterion), forward)


def _run_forward(
    model: Any, forward: Callable[..., Any], criterion: Any, /, *inputs: Any, **keywords: Any
) -> Any:
    """Runs the model's own forward, in which the head computes only the logits of the last position."""
    if not model.training or keywords.get("labels") is None:
        return forward(*inputs, **keywords)
    head, captured = model.get_output_embeddings(), {}

    def capture_features(module: nn.Module, head_inputs: tuple[Tensor, ...]) -> Tensor:
        captured["features"] = head_inputs[0]
        return head_inputs[0][:, -1:]

    def capture_logits(module: nn.Module, head_inputs: Any, logits: Tensor) -> None:
        captured["logits"] = logits.detach().clone()
        for handle in handles:
            handle.remove()

    def compute_loss(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        shift_labels: Tensor | None = None,
        ignore_index: int | None = None,
        **unused: Any,
    ) -> Tensor:
        if not captured:
            raise InvalidInput("model computes its logits without calling its output layer", "model")
        model_options = _find_logit_options(model.config.get_text_config(), captured["logits"], logits)
        options = _compose_logit_options(model_options, criterion.options)
        if criterion.head is None:
            options["head"] = head
        elif isinstance(criterion.head, Linear):
            _check_frozen_head(criterion.head, head, captured["features"], captured["logits"])
        options["ignore_index"] = criterion.ignore_index if ignore_index is None else ignore_index
        if num_items_in_batch is not None:
            options["normalizer"] = num_items_in_batch
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=options["ignore_index"])
        features = captured["features"]
        return criterion(features, shift_labels.to(features.device), **options)

    handles = head.register_forward_pre_hook(capture_features), head.register_forward_hook(capture_logits)
    loss_function, model.loss_function = model.loss_function, compute_loss
    try:
        outputs = forward(*inputs, **keywords)
    finally:
        model.loss_function = loss_function
        for handle in handles:
            handle.remove()
    return (outputs[0], *outputs[2:]) if isinstance(outputs, tuple) else replace(outputs, logits=None)


def _compose_logit_options(
    model_options: dict[str, float], user_options: Mapping[str, Any]
) -> dict[str, Any]:
    """The options that apply the user's `softcap` and `temperature` to the logits that the model returns."""
    options, scale = dict(model_options), model_options.get("temperature", 1)
    if (temperature := user_options.get("temperature")) is not None:
        options["temperature"] = scale * temperature
    softcap = user_options.get("softcap")
    if softcap is not None and options.setdefault("softcap", scale * softcap) != scale * softcap:
        raise InvalidInput(
            f"softcap is {softcap}, but model caps its logits at {options['softcap']}. Omit softcap",
            "softcap",
        )
    return options


@torch.no_grad()
def _check_frozen_head(head: Linear, layer: nn.Module, features: Tensor, layer_logits: Tensor) -> None:
    """Raises unless `layer` is frozen, and `head` gives its logits for some classes of one position."""
    if any(parameter.requires_grad for parameter in layer.parameters()):
        raise InvalidInput(
            "head is a Linear, which gets no gradient, but the model's output layer is trainable", "head"
        )
    classes = slice(None, None, len(head.weight) // 64 + 1)
    logits = head.weight[classes].astype("float32") @ features[0, -1].float().numpy(force=True)
    logits += 0 if head.bias is None else head.bias[classes].astype("float32")
    expected = layer_logits[0, -1, classes].float().numpy(force=True)
    if logits.shape != expected.shape or abs(logits - expected).max() > 0.03 * abs(expected).max():
        raise InvalidInput(
            "head differs from the model's output layer. Create it after loading the weights", "head"
        )


@torch.no_grad()
def _find_logit_options(config: Any, head_logits: Tensor, model_logits: Tensor) -> dict[str, float]:
    """Returns the `softcap` and `temperature` that turn the head's logits into the model's."""
    options, scaled_logits = {}, head_logits.float()
    if softcap := getattr(config, "final_logit_softcapping", None) or getattr(
        config, "logits_soft_cap", None
    ):
        options["softcap"], scaled_logits = softcap, softcap * (scaled_logits / softcap).tanh()
    temperature = (getattr(config, "logits_scaling", 0) or 1) / (getattr(config, "logit_scale", 0) or 1)
    if temperature != 1:
        options["temperature"], scaled_logits = temperature, scaled_logits / temperature
    tolerance = 0.03 if head_logits.itemsize == 2 else 1e-4
    # Some models apply their scale to the features instead.
    for candidate_options, logits in [(options, scaled_logits), ({}, head_logits.float())]:
        if logits.shape == model_logits.shape and logits.allclose(
            model_logits.float(), rtol=tolerance, atol=1e-4, equal_nan=True
        ):
            return candidate_options
    raise InvalidInput(
        "model transforms its logits in a way that softcap and temperature cannot match", "model"
    )
