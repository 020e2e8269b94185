"""Rules about a request that both the client and the server apply."""

from collections.abc import Mapping

import numpy as np

from lossd._errors import InvalidInput


def check_head_shapes(name: str, weight_shape: tuple[int, ...], bias_shape: tuple[int, ...] | None) -> None:
    """Raises `InvalidInput` unless the shapes are (D, F) and (D,) or None.

    `name` is the parameter that holds the head, or a description if the arrays are parameters themselves.
    """
    if len(weight_shape) != 2 or 0 in weight_shape:
        raise InvalidInput(
            f"{name}'s weight has shape {weight_shape}. Allowed: (D, F), with D and F at least 1",
            name if name.isidentifier() else "weight",
        )
    if bias_shape not in (None, weight_shape[:1]):
        raise InvalidInput(
            f"{name}'s bias has shape {bias_shape}. "
            f"Allowed for a weight of shape {weight_shape}: {weight_shape[:1]}, or None",
            name if name.isidentifier() else "bias",
        )


def count_classes(arrays: Mapping[str, np.ndarray], ignore_index: int) -> int:
    """Returns the highest label of a fit request plus 1, and at least 2. Skips NaN and huge labels."""
    max_label = 1.0
    for name in arrays.keys() & {"labels", "validation_labels"}:
        labels = arrays[name].astype(np.float64)
        max_label = labels.max(initial=max_label, where=(labels != ignore_index) & (labels < 2**62))
    return int(max_label) + 1
