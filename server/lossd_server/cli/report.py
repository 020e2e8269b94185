"""Presents the per-class metrics and the confusion matrix of a result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lossd import Result
from lossd_server.cli.output import print_grid

MAX_PRINTED_CLASSES = 30
"""Above this, the confusion matrix would not fit a terminal, and only its largest errors are printed."""


def get_report_names(names: list[str] | None, class_count: int, first_label: int = 0) -> list[str]:
    """Returns a name for each class. The one attribute of a binary head is its positive class."""
    names = (names or [])[-class_count:]
    return names + [str(index + first_label) for index in range(len(names), class_count)]


def get_class_fields(result: Result, class_names: Sequence[str]) -> dict[str, Any]:
    """Returns the keys that `--json` adds for metrics that have a value per class."""
    if not result.per_class and result.confusion_matrix is None:
        return {}
    fields = {"classes": list(class_names), "per_class": result.per_class, "support": _get_support(result)}
    return fields | {"confusion_matrix": result.confusion_matrix}


def print_class_report(result: Result, class_names: Sequence[str]) -> None:
    if result.per_class:
        columns = {name: [f"{value:.4f}" for value in values] for name, values in result.per_class.items()}
        if (support := _get_support(result)) is not None:
            columns["support"] = support.tolist()
        # A class that occurs nowhere has no values.
        is_defined = ~np.isnan(list(result.per_class.values())).all(axis=0)
        rows = zip(class_names, *columns.values(), strict=True)
        print_grid(
            ["class", *columns], [row for row, is_shown in zip(rows, is_defined, strict=True) if is_shown]
        )
    if (matrix := result.confusion_matrix) is None:
        return
    if len(matrix) <= MAX_PRINTED_CLASSES:
        counts = [[name, *row] for name, row in zip(class_names, matrix.tolist(), strict=True)]
        print_grid(["label \\ prediction", *class_names], counts)
        return
    errors = np.where(np.eye(len(matrix), dtype=bool), 0, matrix)
    labels, predictions = errors.nonzero()
    largest = np.argsort(-errors[labels, predictions], kind="stable")[:MAX_PRINTED_CLASSES]
    pairs = zip(labels[largest], predictions[largest], strict=True)
    print_grid(
        ["most frequent errors: label", "prediction", "count"],
        [[class_names[row], class_names[column], errors[row, column].item()] for row, column in pairs],
    )


def _get_support(result: Result) -> np.ndarray | None:
    """Returns the weighted number of labels of each class."""
    counts = None if result.statistics is None else result.statistics.class_counts
    return None if counts is None else counts[1]
