"""Converts the labels in a file to the 0-based class indices of Python's convention."""

import numpy as np

from lossd import InvalidInput
from lossd_server.io.alignment import map_labels_to_indices, match_class_names, normalize_name
from lossd_server.io.array_spec import format_names

DEFAULT_IGNORE_INDEX = -100


def encode_string_labels(
    labels: np.ndarray, distinct_labels: np.ndarray, class_names: list[str] | None
) -> np.ndarray:
    """Returns the index of each label in `class_names`. An exact match precedes a case-insensitive one."""
    if class_names is None or len(set(class_names)) < len(class_names):
        raise InvalidInput(
            f"the labels are strings ({format_names(labels.ravel()[:3])}), but the classes have no unique "
            "names. Use class indices, or name the classes in the header of the scores",
            "labels",
        )
    names = distinct_labels.tolist()
    matched_names = match_class_names(class_names, names)
    index_by_name = {normalize_name(name): index for index, name in enumerate(matched_names)}
    index_by_name |= {name: index for index, name in enumerate(matched_names)}
    indices = [index_by_name.get(name, index_by_name.get(normalize_name(name), -1)) for name in names]
    encoded = np.array(indices)[np.searchsorted(distinct_labels, labels)]
    _check_labels(labels, encoded >= 0, format_names(class_names))
    return encoded


def encode_numbered_labels(
    labels: np.ndarray, class_names: list[str] | None, convention: str | None, ignore_index: int | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Matches numeric labels with class names that contain numbers, such as 3,5,8.

    Returns:
        The class indices, with `DEFAULT_IGNORE_INDEX` for ignored labels, and the label of each class.
        None if the labels already are class indices in `convention`.
    """
    index_by_label = map_labels_to_indices(class_names)
    is_identity = all(label == index for label, index in index_by_label.items())
    if not class_names or labels.ndim != 1 or is_identity:
        return None
    class_count = len(class_names)
    if convention and sorted(index_by_label) in (list(range(class_count)), list(range(1, class_count + 1))):
        return None
    if convention == "matlab" and 0 not in index_by_label:
        ignore_index = 0
    is_ignored = labels == (DEFAULT_IGNORE_INDEX if ignore_index is None else ignore_index)
    is_valid = is_ignored | np.isin(labels, list(index_by_label))
    if not is_valid.all():
        # Names such as V1, V2, V3 may be column positions and not labels.
        are_indices = np.isin(labels[~is_ignored], range(class_count)).all()
        has_prefix = class_names[next(iter(index_by_label.values()))][0].isalpha()
        if convention or (are_indices and has_prefix):
            return None
        hint = ". If the labels are 0-based class indices, pass --convention python" if are_indices else ""
        _check_labels(labels, is_valid, format_names(class_names) + hint)
    known_labels, indices = np.array(sorted(index_by_label.items())).T
    positions = np.searchsorted(known_labels, labels).clip(max=len(indices) - 1)
    encoded = np.where(is_ignored, DEFAULT_IGNORE_INDEX, indices[positions])
    return encoded, known_labels[indices.argsort()] if len(indices) == class_count else np.arange(class_count)


@np.errstate(invalid="ignore")
def encode_matlab_labels(labels: np.ndarray, *, is_categorical: bool, class_count: int | None) -> np.ndarray:
    """Converts 1-based classes or ±1 attributes, with 0 for ignored, for calls in Python's convention."""
    values = labels.astype(np.float64)
    if is_categorical:
        is_valid = (values >= 0) & (values <= (class_count or 2**53)) & (values == np.floor(values))
        allowed = f"integers from 1 to {class_count}" if class_count else "positive integers"
        encoded = values - 1
    else:
        is_valid = np.isin(values, (-1, 0, 1))
        allowed = "+1 (present), -1 (absent)"
        encoded = (values + 1) / 2
    _check_labels(labels, is_valid, f"{allowed}, or 0 to ignore the position")
    return np.where(values == 0, DEFAULT_IGNORE_INDEX, encoded).astype(np.int64)


def _check_labels(labels: np.ndarray, is_valid: np.ndarray, allowed: str) -> None:
    if not is_valid.all():
        index = tuple(map(int, np.unravel_index(is_valid.argmin(), labels.shape)))
        message = f"labels{list(index) or ''} is {labels[index]!s}. Allowed: {allowed}"
        raise InvalidInput(message, "labels", index)
