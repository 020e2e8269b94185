"""Derives the classes of `lossd fit` from its labels, and checks them."""

from collections import defaultdict
from itertools import islice

import numpy as np

from lossd import Linear
from lossd_server.cli.dataset import Dataset
from lossd_server.cli.output import print_warning
from lossd_server.io.alignment import normalize_name
from lossd_server.io.array_spec import format_names
from lossd_server.io.reader import is_vector

MAX_SPARSE_INDEX = 1 << 16
"""A label above both this and the number of rows is a code, such as a postal code, and not an index."""
MAX_SPELLING_WARNINGS = 12


def infer_class_names(
    dataset: Dataset, head: Linear | None, class_count: int | None, *, is_categorical: bool
) -> list[str] | None:
    """Returns the names of the classes, or None if the labels are class indices.

    Args:
        dataset: The training data, before `encode_labels`.
        head: The head of `--init`.
        class_count: The value of `--classes`.
        is_categorical: Whether the loss takes one class per row.
    """
    if head is not None and head.class_names:
        return head.class_names
    spec, labels = dataset.specs["labels"], dataset.arrays["labels"]
    if dataset.has_string_labels:
        if head is not None:
            raise dataset.specs["head"].build_error(
                "the head has no class names, so the labels must be numbers"
            )
        names = dataset.get_distinct_labels().tolist()
        if len(names) > 2 and not is_categorical:
            raise spec.build_error(
                f"the labels name {len(names)} classes ({format_names(names)}), but this loss takes two. "
                "Use a categorical loss, such as softmaxlog"
            )
        spellings = defaultdict(list)
        for name in names:
            spellings[normalize_name(name)].append(name)
        for group in islice((group for group in spellings.values() if len(group) > 1), MAX_SPELLING_WARNINGS):
            listing = " and ".join(map(ascii, group))
            print_warning(
                spec, f"{listing} differ only in letter case or Unicode form, but are separate classes"
            )
        return names
    if not is_vector(labels.shape):
        return dataset.label_columns
    values = dataset.get_distinct_labels()
    if values.dtype == bool and spec.is_table and head is None:
        return ["False", "True"]
    if dataset.convention == "matlab" or not values.size or not _are_integers(values):
        return None
    is_code = values[-1] > max(MAX_SPARSE_INDEX, labels.size) and class_count is None and head is None
    if not (values[0] < 0 or is_code) or not (is_categorical or len(values) == 2):
        return None
    names = [str(int(value)) for value in values.tolist()]
    print_warning(
        spec, f"the labels ({format_names(names)}) cannot be class indices, so they are class names"
    )
    return names


def check_classes(dataset: Dataset, names: list[str] | None, ignored_label: int, class_count: int) -> None:
    """Raises unless the encoded labels contain two classes, and reports the classes that have no rows."""
    spec, labels = dataset.specs["labels"], dataset.arrays["labels"]
    if labels.shape != dataset.arrays["scores"].shape[:1]:
        return
    is_counted = labels != ignored_label
    if (weights := dataset.arrays.get("instance_weights")) is not None and weights.shape == labels.shape:
        is_counted &= weights != 0
    classes = np.unique(labels[is_counted])
    if not (_are_integers(classes) and ((classes >= 0) & (classes < class_count)).all()):
        return  # These are soft labels, or the server rejects them.
    is_matlab = dataset.convention == "matlab"
    if len(classes) < 2:
        remaining = "only one class remains" if len(classes) else "no class remains"
        hint = ". --convention matlab ignores the label 0" if is_matlab and not is_counted.all() else ""
        raise spec.build_error(f"{remaining} in the labels, but training requires at least two{hint}")
    if len(classes) < class_count <= max(MAX_SPARSE_INDEX, labels.size):
        empty = np.setdiff1d(np.arange(class_count), classes).tolist()
        empty_names = [
            names[index] if names and index < len(names) else str(index + is_matlab) for index in empty
        ]
        is_one_based = empty[0] == 0 and not (names or is_matlab)
        hint = ". If the labels count from 1, pass --convention matlab" if is_one_based else ""
        print_warning(spec, f"these classes have no rows: {format_names(empty_names)}{hint}")


def _are_integers(values: np.ndarray) -> bool:
    return bool((abs(values) < 1e18).all() and (values == np.floor(values)).all())
