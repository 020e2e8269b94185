"""Label encoding and weighting, which all losses share. An encoded label is negative if it is not counted."""

from numpy import floor, nan, where

from lossd_server.losses.formula import Values

IGNORED_LABEL = -1.0
INVALID_LABEL = -2.0


def multiply_no_nan(weight: Values, value: Values) -> Values:
    """weight·value, but 0 if `weight` is 0, even if `value` is ∞ or NaN."""
    return where(weight == 0, 0.0, weight * value)


def mask_ignored_weight(encoded_label: Values, weight: Values) -> Values:
    """`weight`, or 0 if the label is ignored or invalid."""
    return where(encoded_label < 0, 0.0, weight)


def compute_gradient_scale(loss: Values, weight: Values, dzdy: Values) -> Values:
    """The factor of a position's derivatives: weight·dzdy. A NaN loss makes it NaN, unless `weight` is 0."""
    return multiply_no_nan(weight, where(loss != loss, nan, dzdy))


def encode_class_label(
    label: Values, min_label: Values, max_label: Values, label_step: Values, ignore_index: Values
) -> Values:
    """(label − min_label) / label_step, for an integer from `min_label` to `max_label`."""
    is_valid = (label >= min_label) & (label <= max_label) & (floor(label) == label)
    is_ignored = label == ignore_index
    index = (label - min_label) * (1 / label_step)
    return where(is_ignored, IGNORED_LABEL, where(is_valid, index, INVALID_LABEL))


def encode_soft_label(
    label: Values, min_label: Values, max_label: Values, label_step: Values, ignore_index: Values
) -> Values:
    """`label` itself, for any value from `min_label` to `max_label`. `label_step` is unused."""
    is_ignored = label == ignore_index
    is_valid = (label >= min_label) & (label <= max_label)
    return where(is_ignored, IGNORED_LABEL, where(is_valid, label, INVALID_LABEL))
