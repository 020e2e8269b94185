"""Reads an array from a table."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc

from lossd_server.io.alignment import normalize_name, strip_first_word
from lossd_server.io.array_spec import ArraySpec
from lossd_server.io.loaded_array import BOOLEAN_LITERALS, ArrayRole, LoadedArray, TableOptions
from lossd_server.io.table.cells import is_integer, is_missing, is_number
from lossd_server.io.table.columns import find_named_columns, infer_data_columns
from lossd_server.io.table.delimited_text import read_delimited_text
from lossd_server.io.table.join import find_row_ids
from lossd_server.io.table.table import Table, convert_to_numpy

RANGE_PATTERN = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?\+|\d+ ?[-\u2013] ?\d+")
SUMMARY_NAME_PATTERN = re.compile(r"(grand )?total|sum|summe|mean|average", re.IGNORECASE)


def read_tables(spec: ArraySpec, options: TableOptions, role: ArrayRole) -> list[Table]:
    """Returns one table, or two if the first row is ambiguous: as data, then as the header."""
    file_spec = ArraySpec(spec.path)
    if spec.suffix == ".parquet":
        from lossd_server.io.table.parquet import read_parquet

        return [read_parquet(file_spec)]
    selectors = [selector for selector in (spec.name, *role.reserved_columns) if selector]
    names = {selector.lower() for selector in selectors if selector[0] != "#"}
    single_column_pattern = None
    if not (role.has_class_columns or selectors):
        single_column_pattern = r"-?\d+(,0+)?" if role.is_labels else r"-?\d+(,\d+)?([eE][-+]?\d+)?"
    tables = read_delimited_text(file_spec, options, names, single_column_pattern)
    is_header_expected = names or (role.feature_names and set(role.feature_names) <= set(tables[-1].names))
    return tables[-1:] if is_header_expected else tables


def load_table_array(spec: ArraySpec, table: Table, options: TableOptions, role: ArrayRole) -> LoadedArray:
    """Converts the columns that `spec` selects, or else those that suit `role`."""
    _check_summary_row(table)
    warnings: list[str] = []
    if spec.name:
        columns = find_named_columns(table, spec.name)
    else:
        columns = infer_data_columns(table, options, role, warnings.append)
    array = _read_labels(table, columns, role.class_names) if role.is_labels else table.read_numbers(columns)
    names = [table.names[index] for index in columns]
    inferred_columns = [name or f"#{index + 1}" for name, index in zip(names, columns, strict=True)]
    return LoadedArray(
        spec,
        array,
        columns=names if all(names) else None,
        ids=find_row_ids(table, columns, options, role),
        warnings=warnings,
        inferred_columns=[] if spec.name else inferred_columns,
        column_numbers=[index + 1 for index in columns],
    )


def _read_labels(table: Table, columns: list[int], class_names: Collection[str]) -> np.ndarray:
    """Returns strings, booleans or numbers. A single column of integers is int64."""
    kinds = {table.classify_column(index) for index in columns}
    if len(columns) > 1 and kinds != {"text"}:
        return table.read_numbers(columns).astype(bool if kinds == {"boolean"} else np.float64)
    if len(columns) > 1:
        return np.hstack([_read_labels(table, [index], class_names) for index in columns])
    encoded = pc.dictionary_encode(table.read_text(columns[0])).combine_chunks()
    values, codes = encoded.dictionary.to_pylist(), convert_to_numpy(encoded.indices)
    if all(map(is_integer, values)):
        return np.array(values, np.int64)[codes, None]
    if set(map(str.lower, values)) <= BOOLEAN_LITERALS.keys():
        return table.read_numbers(columns).astype(bool)

    known_names = set(map(normalize_name, [*class_names, *map(strip_first_word, class_names)])) - {""}
    missing = {value for value in values if is_missing(value) and normalize_name(value) not in known_names}
    counts = Counter(dict(zip(values, np.bincount(codes).tolist(), strict=True)))
    if not _are_class_names(counts, missing, known_names - {normalize_name(table.names[columns[0]])}):
        return table.read_numbers(columns)
    # Among other names, - and ? are names too.
    if missing := missing - {"-", "?"}:
        value = min(missing, key=values.index)
        row = int((codes == values.index(value)).argmax())
        cause = f", because no class is named {value!r}" if value else ""
        remedy = ", or rename the class if it is one" if value else ""
        raise table.spec.build_error(
            f"the label on {table.locate_row(row)} is missing{cause}. Add the label or delete the row{remedy}"
        )
    return np.array(values)[codes, None]


def _are_class_names(counts: Counter[str], missing: set[str], known_names: set[str]) -> bool:
    """Whether the labels are names, such as cat, + or 3+, and not numbers with malformed cells."""
    numbers = {value for value in counts if is_number(value.rstrip(" %")) and not is_missing(value)}
    names = counts.keys() - numbers - missing
    if not names or any(normalize_name(name) in known_names for name in names):
        return bool(names)
    if 2 * sum(counts[name] for name in names) > counts.total() or not numbers:
        return True
    # Among integers, a name is not a typing error if it is repeated or is a range.
    is_intended = any(counts[name] > 1 or RANGE_PATTERN.fullmatch(name) for name in names)
    return is_intended and all(map(is_integer, numbers))


def _check_summary_row(table: Table) -> None:
    """Raises if the last row is the sum or mean of the others, and so is not a sample."""
    last_row = table.row_count - 1
    if last_row < 2 or not SUMMARY_NAME_PATTERN.fullmatch(str(table.columns[0][last_row]).strip()):
        return
    if columns := [
        index for index in range(1, len(table.columns)) if table.classify_column(index) == "number"
    ]:
        values = table.read_numbers(columns)
        if np.isclose([values[:-1].sum(0), values[:-1].mean(0)], values[-1], rtol=1e-3).all(1).any():
            raise table.spec.build_error(
                f"{table.locate_row(last_row)} is a summary of the preceding rows. Delete it"
            )
