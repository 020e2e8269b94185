"""Checks the columns that the reader took from a table without a selector."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lossd_server.io.alignment import (
    map_labels_to_indices,
    match_class_names,
    normalize_name,
    parse_name_numbers,
    split_numbered_name,
    strip_first_word,
    strip_shared_affix,
)
from lossd_server.io.array_spec import FileError
from lossd_server.io.loaded_array import LoadedArray

SAMPLE_ROW_COUNT = 1000
MIN_LEAKAGE_ROWS = 5


def drop_duplicate_columns(scores: LoadedArray, others: Iterable[LoadedArray]) -> LoadedArray:
    """Drops the columns of `scores` whose name and values also occur in one of `others`."""
    for other in others if scores.inferred_columns else ():
        if _is_same_table(other, scores):
            raise other.spec.build_error(
                f"this selects the same table as {scores.spec}. "
                f"Select one column, as in {_format_selector(replace(scores, spec=other.spec), [-1])}"
            )
        index_by_name = {name.casefold(): index for index, name in enumerate(scores.columns or ())}
        duplicates = [index_by_name.get(name.casefold(), -1) for name in other.columns or ()]
        is_proper_subset = 0 < len(duplicates) < len(index_by_name) and -1 not in duplicates
        if is_proper_subset and np.array_equal(scores.array[:, duplicates], other.array):
            names = np.delete(scores.inferred_columns, duplicates).tolist()
            warnings = [
                f"skipped column {name!r}, which is also in {other.spec}" for name in other.columns or ()
            ]
            scores = replace(
                scores,
                array=np.ascontiguousarray(np.delete(scores.array, duplicates, axis=1)),
                columns=names,
                inferred_columns=names,
                column_numbers=np.delete(scores.column_numbers, duplicates).tolist(),
                warnings=scores.warnings + warnings,
            )
    return scores


def _is_same_table(other: LoadedArray, scores: LoadedArray) -> bool:
    """Equal values of 0 and 1 in different files are accepted: they may be perfect predictions."""
    has_same_values = np.array_equal(other.array, scores.array) and bool((other.array > 1).any())
    return len(other.inferred_columns) > 1 and (has_same_values or other.spec.path.samefile(scores.spec.path))


def check_label_leakage(features: LoadedArray, labels: np.ndarray) -> None:
    """Raises if a feature maps one-to-one to the labels."""
    if len(features.inferred_columns) < 2 or labels.size != len(features.array):
        return
    _, first_rows, classes, counts = np.unique(
        labels.ravel(), return_index=True, return_inverse=True, return_counts=True
    )
    # The evidence is the rows after the first of each class, excluding the largest class.
    if counts.sum() - counts.max(initial=0) - len(counts) + 1 < MIN_LEAKAGE_ROWS:
        return
    values, sample = features.array[first_rows], slice(SAMPLE_ROW_COUNT)
    leaks = [
        index
        for index in np.flatnonzero((features.array[sample] == values[classes[sample]]).all(axis=0)).tolist()
        if len(set(values[:, index])) == len(values)
        and (features.array[:, index] == values[classes, index]).all()
    ]
    if 0 < len(leaks) < len(features.inferred_columns):
        raise _build_column_error(features, leaks, "a feature: it maps one-to-one to the labels")


def find_class_column_error(scores: LoadedArray, labels: np.ndarray, first_label: int) -> FileError | None:
    """Returns an error unless something shows that the columns of `scores` are exactly the classes.

    Args:
        scores: The table of scores.
        labels: The sorted distinct labels.
        first_label: The numeric label of the first class: 0, or 1 in MATLAB's convention.
    """
    names, sample = scores.columns, scores.array[:SAMPLE_ROW_COUNT]
    if not names or len(scores.inferred_columns) < 2 or _are_named_alike(names) or _sums_to_one(sample).all():
        return None
    last_index = len(names) - 1
    if not labels.size:
        first, last, reason = 0, last_index - 1, "the columns are not named alike"
    elif named_columns := _find_columns_named_by_labels(names, labels.tolist()):
        first, last = min(named_columns), max(named_columns)
        reason = "the labels do not name the first and the last column"
    elif labels.dtype.kind != "U" and 0 <= labels[-1] - first_label <= last_index:
        first, last, reason = 0, int(labels[-1]) - first_label, f"the largest label is {labels[-1]:g}"
    else:
        return None  # A label is invalid, which is reported later.
    outside = [*range(first), *range(last + 1, len(names))]
    if not outside:
        return None
    return _build_column_error(
        scores, _find_unlike_columns(names, sample) or outside, f"class scores: {reason}"
    )


def _find_columns_named_by_labels(names: list[str], labels: list[Any]) -> list[int]:
    """Returns the column of each label, or an empty list if a label has none."""
    index_by_label: dict[Any, int] = map_labels_to_indices(names)
    if isinstance(labels[0], str):
        labels = list(map(normalize_name, labels))
        # A prefix such as prob_ is ignored even if not all columns have it.
        for spellings in (
            map(strip_first_word, names),
            match_class_names(names, labels),
        ):
            index_by_label |= {normalize_name(name): index for index, name in enumerate(spellings)}
    return [index_by_label[label] for label in labels] if index_by_label.keys() >= set(labels) else []


def _are_named_alike(names: list[str]) -> bool:
    is_boolean = len(map_labels_to_indices(names)) == len(names)
    # In logit_0,logit_1,logit_max the last name is unlike the others.
    stems = strip_shared_affix(names)
    has_shared_affix = stems != names and not any(map(str.isdigit, stems))
    return is_boolean or parse_name_numbers(names) is not None or has_shared_affix


def _sums_to_one(sample: np.ndarray, excluded: np.ndarray | float = 0) -> np.ndarray:
    """The tolerance allows for probabilities that were rounded to two decimals."""
    with np.errstate(invalid="ignore"):
        sums = sample.sum(axis=1, keepdims=True) - excluded
    return np.isclose(sums, 1, atol=min(0.005 * sample.shape[1], 0.02)).all(axis=0)


def _find_unlike_columns(names: list[str], sample: np.ndarray) -> list[int]:
    """Returns the columns that an error should name first, if some differ from the rest."""
    stems = [(split_numbered_name(name) or re.findall(r"^.*?[_ .]|$", name))[0] for name in names]
    ((common_stem, count),) = Counter(stems).most_common(1)
    for is_unlike in (
        np.array([bool(common_stem) and count > 1 and stem != common_stem for stem in stems]),
        _sums_to_one(sample, excluded=sample),
        (sample == sample.round()).all(axis=0),
    ):
        if is_unlike.any() and not is_unlike.all():
            return np.flatnonzero(is_unlike).tolist()
    return []


def _build_column_error(table: LoadedArray, doubtful: list[int], description: str) -> FileError:
    all_columns = range(len(table.inferred_columns))
    names = ", ".join(f"{table.inferred_columns[index]!r:.40}" for index in doubtful[:12])
    noun, pronoun = ("column", "it") if len(doubtful) == 1 else ("columns", "them")
    return table.spec.build_error(
        f"{noun} {names} may not be {description}. "
        f"Select the columns: with {pronoun}, {_format_selector(table, all_columns)}; "
        f"without {pronoun}, {_format_selector(table, sorted(set(all_columns) - set(doubtful)))}"
    )


def _format_selector(table: LoadedArray, columns: Sequence[int]) -> str:
    """Returns the `FILE:columns` argument that selects exactly `columns`."""

    def format_column(index: int) -> str:
        text = table.inferred_columns[index]
        is_plain = re.fullmatch(r"[\w-]{1,40}", text) and table.inferred_columns.count(text) == 1
        return text if is_plain else f"#{table.column_numbers[index]}"

    sequences = np.split(columns, np.flatnonzero(np.diff(np.take(table.column_numbers, columns)) > 1) + 1)
    return f"{table.spec.path}:" + ",".join(
        "..".join(map(format_column, sorted({sequence[0], sequence[-1]}))) for sequence in sequences
    )
