"""Decides which columns of a table are ids, and which contain the array."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from lossd_server.io.alignment import normalize_name
from lossd_server.io.array_spec import FileError, format_names
from lossd_server.io.loaded_array import ArrayRole, TableOptions
from lossd_server.io.table.cells import is_counter, is_number
from lossd_server.io.table.table import Table

LABEL_NAMES = {"label", "labels", "target", "class", "y_true"}
# pandas reads an unnamed column as "Unnamed: 0", and `reset_index` names one "index" or "level_0".
UNNAMED_PATTERN = re.compile(r"(?i)|unnamed: \d+|level_\d+")
ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|index|idx|row(id)?|#|(file[ _]?)?path|file([ _]?name)?)|.*[a-z\d]I[Dd]"
)


def is_id_name(name: str) -> bool:
    return bool(UNNAMED_PATTERN.fullmatch(name) or ID_NAME_PATTERN.fullmatch(name))


def find_named_columns(table: Table, selector: str) -> list[int]:
    """Returns the indices for a `selector` such as `a`, `a,b,c` or `a..c`. `#1` is the first column."""
    exact, normalized = defaultdict(set), defaultdict(set)
    for header in table.headers:
        for index, name in enumerate(header):
            exact[name].add(index)
            normalized[normalize_name(name)].add(index)
    numbered = {f"#{index + 1}": {index} for index in range(len(table.columns))}

    def find_column(name: str) -> int:
        matches = exact.get(name) or normalized.get(normalize_name(name)) or numbered.get(name, set())
        if len(matches) != 1:
            names = format_names(list(filter(None, exact)))
            hint = f"The header has: {names}" if names else "The file has no header, so use #1, #2, ..."
            raise table.spec.build_error(f"{len(matches) or 'no'} columns are named {name!r:.40}. {hint}")
        return min(matches)

    columns: list[int] = []
    for part in [selector] if selector in exact else map(str.strip, selector.split(",")):
        first, _, last = (part, "", "") if part in exact else part.partition("..")
        if part in table.column_groups:
            columns += table.column_groups[part]
        elif (start := find_column(first)) <= (end := find_column(last or first)):
            columns += range(start, end + 1)
        else:
            raise table.spec.build_error(f"the column {last!r:.40} comes before {first!r:.40}")
    return columns


def find_given_id_columns(table: Table, options: TableOptions) -> list[int]:
    """Returns the columns of `--id-column`, which only some of a command's tables may have."""
    with suppress(FileError):
        if options.id_column and len(table.columns) > 1:
            return find_named_columns(table, options.id_column)
    return []


def find_id_columns(table: Table, options: TableOptions, role: ArrayRole) -> list[int]:
    if len(table.columns) == 1:
        return []
    ids = {
        index
        for index, name in enumerate(table.names)
        if table.headers and is_id_name(name) and not _is_class_column(table, name, role)
    }
    if options.index is not None:
        ids = ids | {0} if options.index else ids - {0}
    return sorted(ids.union(find_given_id_columns(table, options)))


def infer_data_columns(
    table: Table, options: TableOptions, role: ArrayRole, add_warning: Callable[[str], None]
) -> list[int]:
    """Returns the columns of an argument that has no selector."""
    reserved = {index for name in role.reserved_columns for index in find_named_columns(table, name)}
    columns = [index for index in range(len(table.columns)) if index not in reserved]
    if role.feature_names and table.headers:
        return _find_feature_columns(table, columns, role.feature_names)
    ids = find_id_columns(table, options, role)
    kinds = {index: table.classify_column(index) for index in columns if index not in ids}
    labels = [index for index in kinds if _is_label_column(table, index, role)]
    if role.is_labels and len(labels) == 1:
        return labels

    reasons = {index: "is an id" for index in ids if index not in reserved}
    has_numbers = "number" in kinds.values()
    for index, kind in kinds.items():
        if kind == "empty":
            reasons[index] = "is empty"
        elif role.is_labels:
            continue
        elif index in labels and len(kinds) > 1 and not role.has_selected_labels:
            reasons[index] = "contains labels"
        elif kind == "text":
            reasons[index] = "contains text"
        elif kind == "boolean" and role.has_class_columns and has_numbers:
            reasons[index] = "contains booleans"
    columns = [index for index in columns if index not in reasons]
    if not columns:
        raise table.spec.build_error("the table has no numeric rows besides its ids and other arguments")
    if len(columns) > 1 and columns[0] == 0 and options.index is None:
        columns = _check_first_column(table, columns, role, add_warning)
    if role.is_labels and len(columns) > 1 and any(kinds[index] == "text" for index in columns):
        raise table.spec.build_error(
            f"the table has several columns. Select the labels, as in {table.spec.path}:label"
        )
    for index, reason in sorted(reasons.items()):
        # An unnamed index and a trailing separator need no report.
        is_index = index < columns[0] or table.spec.suffix == ".parquet"
        if (name := table.names[index]) or not (reason == "is empty" or is_index):
            add_warning(f"skipped column {repr(name) if name else index + 1}, which {reason}")
    return columns


def _find_feature_columns(table: Table, columns: list[int], feature_names: list[str]) -> list[int]:
    """Returns the columns that have the head's feature names, in the file's order."""
    for normalize in (str, normalize_name):
        expected = set(map(normalize, feature_names))
        matches = [index for index in columns if normalize(table.names[index]) in expected]
        found = {normalize(table.names[index]) for index in matches}
        if found == expected:
            return matches
    missing = [name for name in feature_names if normalize_name(name) not in found]
    raise table.spec.build_error(
        f"these columns are missing: {format_names(missing)}; "
        f"the head's features are {format_names(feature_names)}"
    )


def _check_first_column(
    table: Table, columns: list[int], role: ArrayRole, add_warning: Callable[[str], None]
) -> list[int]:
    """Handles a first column that may be an id, although no name says so."""
    sample = table.read_sample(0)
    is_range = len(sample) > 2 and is_counter(sample)
    if role.is_labels:
        # Neither a counter nor unique text can be an attribute or a probability.
        is_unique_text = len(set(sample)) == len(sample) > 1 and table.classify_column(0) == "text"
        return columns[1:] if len(columns) == 2 and (is_range or is_unique_text) else columns
    if is_range and not table.headers:
        message = f"the first column ({format_names(sample[:3])}, ...) may be data or an index"
        if not role.is_features:
            raise table.spec.build_error(f"{message}. Pass --no-index or --index")
        add_warning(f"{message}. It is a feature unless you pass --index")
    return columns


def _is_class_column(table: Table, name: str, role: ArrayRole) -> bool:
    """Whether a label names the column, as `id` does in EU,NA,id and in prob_EU,prob_NA,prob_id."""
    if not role.has_class_columns or not name:
        return False
    for label in role.class_names:
        if normalize_name(name).endswith(normalize_name(label)):
            prefix = name[: -len(label)]
            if sum(other.startswith(prefix) for other in table.names) > 1:
                return True
    return False


def _is_label_column(table: Table, index: int, role: ArrayRole) -> bool:
    """Whether a column has one of `LABEL_NAMES`, and is not the scores of a class with that name."""
    if not any(header[index].lower() in LABEL_NAMES for header in table.headers):
        return False
    has_fractions = any(
        is_number(cell) and re.search(r"[.,]0*[1-9]", cell) for cell in table.read_sample(index)
    )
    return not has_fractions and not _is_class_column(table, table.names[index], role)
