"""Matches the column names of different files, and class names with labels."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from os.path import commonprefix

from lossd_server.io.array_spec import format_names
from lossd_server.io.loaded_array import BOOLEAN_LITERALS, LoadedArray
from lossd_server.io.table.cells import is_counter


def normalize_name(name: str) -> str:
    """Removes differences of letter case and Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold()


def strip_first_word(name: str) -> str:
    """Returns cat for prob_cat, without regard to the other columns."""
    return re.sub(r"^.*?[_ .]", "", name)


def _find_shared_affixes(names: list[str]) -> tuple[str, str]:
    prefix = commonprefix(names)  # noqa: RUF071
    return prefix, commonprefix([name[len(prefix) :][::-1] for name in names])[::-1]  # noqa: RUF071


def strip_shared_affix(names: list[str]) -> list[str]:
    """Removes the words that all names start or end with, as in prob_cat, probCat, cat_score or P(cat)."""
    prefix, suffix = _find_shared_affixes(names)
    if not all(name[len(prefix) :][:1].isupper() and prefix[-1:].islower() for name in names):
        prefix = re.sub(r"[^\W_]*$", "", prefix, count=1)
    suffix = re.sub(r"^(?:(?![A-Z][a-z])[^\W_])*", "", suffix)
    stripped = [name.removeprefix(prefix).removesuffix(suffix) for name in names]
    return stripped if all(stripped) else names


def match_class_names(names: list[str], labels: Collection[str]) -> list[str]:
    """Returns `names` without the shared prefix and suffix whose removal matches the most `labels`."""
    expected = set(map(normalize_name, labels))
    prefix, suffix = _find_shared_affixes(names) if len(names) > 1 else ("", "")
    candidates = (
        [name[start : len(name) - end] for name in names]
        for start, end in product(range(len(prefix) + 1), range(len(suffix) + 1))
    )
    return max(candidates, key=lambda stripped: len(expected.intersection(map(normalize_name, stripped))))


def find_permutation(names: Sequence[str] | None, expected: Sequence[str] | None) -> list[int] | None:
    """Returns the index in `names` of each `expected` name, or None if they are not a permutation."""
    if not names or not expected:
        return None
    for normalize in (str, normalize_name):
        index_by_name = {normalize(name): index for index, name in enumerate(names)}
        expected_names = [normalize(name) for name in expected]
        if len(index_by_name) == len(names) and sorted(index_by_name) == sorted(expected_names):
            return [index_by_name[name] for name in expected_names]
    return None


def split_numbered_name(name: str) -> tuple[str, int] | None:
    """Returns the stem and number of a name such as p3, class_-1 or 2.0. In class-1, the number is 1."""
    match = re.fullmatch(r"(\D*?)((?<![^\W_])-)?(\d{1,18})(?:\.0)?(\D*)", name.casefold())
    return (f"{match[1]}#{match[4]}", int((match[2] or "") + match[3])) if match else None


def parse_name_numbers(names: Sequence[str] | None) -> list[int] | None:
    """Returns the number in each name, or None unless all names have the same stem."""
    parts = list(filter(None, map(split_numbered_name, names or ())))
    has_common_stem = len(parts) == len(names or ()) and len({stem for stem, _ in parts}) == 1
    return [number for _, number in parts] if has_common_stem else None


def map_labels_to_indices(names: Sequence[str] | None) -> dict[int, int]:
    """Maps numeric labels to class indices, for names such as 3,5,8 or p1,p2 or False,True or 1,2,3+."""
    if numbers := parse_name_numbers(names):
        index_by_number = {number: index for index, number in enumerate(numbers)}
        if len(index_by_number) == len(numbers):
            return index_by_number
    literals = [str(BOOLEAN_LITERALS.get(name.lower(), name)).removesuffix(".0") for name in names or ()]
    return {int(name): index for index, name in enumerate(literals) if re.fullmatch(r"[-+]?\d{1,18}", name)}


def find_numeric_order(names: Sequence[str] | None) -> list[int] | None:
    """Returns the permutation that sorts names such as p0,p10,p1, if their numbers count from 0 or 1."""
    if (numbers := parse_name_numbers(names)) is None:
        return None
    first = min(*numbers, 1)
    return find_permutation(list(map(str, numbers)), [str(first + index) for index in range(len(numbers))])


def check_name_conflicts(
    source: LoadedArray, names: Sequence[str] | None, expected: Sequence[str] | None, other: object
) -> None:
    """Raises if the name sets differ and a shared name has two indices: no alignment is then valid."""
    if not names or not expected or len(names) != len(expected) or is_counter(names) or is_counter(expected):
        return
    expected_set = set(expected)
    missing = expected_set - set(names)
    for name, expected_name in zip(names, expected, strict=True):
        if missing and name != expected_name and name in expected_set:
            raise source.spec.build_error(
                f"{name!r:.40} has a different index in {other}, and these names are missing: "
                f"{format_names(sorted(missing), 3)}"
            )


def is_shuffled(order: list[int] | None) -> bool:
    return order is not None and order != sorted(order)


def align_columns(source: LoadedArray, scores: LoadedArray) -> LoadedArray:
    """Returns `source` with its columns in the order of those of `scores`."""
    expected = match_class_names(scores.columns or [], source.columns or [])
    if is_shuffled(order := find_permutation(source.columns, expected)):
        source = replace(source, array=source.array[:, order], columns=expected)
    check_name_conflicts(source, source.columns, expected, scores.spec)
    return source
