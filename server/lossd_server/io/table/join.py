"""Pairs the rows of two tables by their ids."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd_server.io.alignment import normalize_name
from lossd_server.io.array_spec import format_names
from lossd_server.io.loaded_array import ArrayRole, LoadedArray, RowIds, TableOptions
from lossd_server.io.table.cells import is_counter, is_number
from lossd_server.io.table.columns import UNNAMED_PATTERN, find_given_id_columns, find_id_columns
from lossd_server.io.table.table import SAMPLE_ROW_COUNT, Table, convert_to_numpy


def find_row_ids(
    table: Table, data_columns: list[int], options: TableOptions, role: ArrayRole
) -> list[RowIds]:
    """Returns the columns that may identify the rows, with the named id columns first."""
    given = find_given_id_columns(table, options)
    ids = [index for index in given or find_id_columns(table, options, role) if index not in data_columns]
    named = [index for index in ids if given or not UNNAMED_PATTERN.fullmatch(table.names[index])]
    # Of two columns, as in weight,name, either may hold the names.
    other = int(data_columns == [0] and len(table.columns) == 2)
    unnamed = [index for index in ids if index not in named and all(table.read_sample(index))]
    unused = sorted(set(range(len(table.columns))).difference(data_columns))
    texts = [index for index in unused if _has_unique_text(table, index)]
    others = [] if given else [*unnamed, other, *texts]
    candidates = dict.fromkeys(index for index in (*named, *others) if index not in data_columns)
    return [
        RowIds(table.names[index], partial(table.read_text, index), index in named) for index in candidates
    ]


def join_rows(source: LoadedArray, scores: LoadedArray, pair_by: str | None) -> LoadedArray:
    """Returns `source` with its rows in the order of those of `scores`."""
    if pair_by == "position" or source.spec.path.samefile(scores.spec.path):
        return source
    id_columns = {normalize_name(ids.name): ids.values for ids in source.ids if ids.is_id_column}
    shared = [ids for ids in scores.ids if ids.is_id_column and normalize_name(ids.name) in id_columns]
    if shared:
        keys = _concatenate_keys([id_columns[normalize_name(ids.name)] for ids in shared])
        return _reorder_rows(source, keys, scores, _concatenate_keys([ids.values for ids in shared]))

    # Without a common id column, the values show whether two columns identify the same rows.
    pairs = [
        (ids.values, expected.values)
        for ids in source.ids
        for expected in scores.ids
        if len(ids.values) == len(expected.values) and _is_unique(ids.values) and _is_unique(expected.values)
    ]
    for keys, expected in pairs:
        if keys.equals(expected) and not _is_range(keys):
            return source
        match_count = pc.sum(pc.is_in(keys, expected)).as_py()
        if not (_is_range(keys) or _is_range(expected)):
            is_positional = pc.sum(pc.equal(keys, expected)).as_py() == match_count
            if not is_positional:
                return _reorder_rows(source, keys, scores, expected)
        elif match_count == len(keys) and not keys.equals(expected):
            # pandas keeps the index of shuffled labels, but their scores get a new range index.
            if pair_by is None:
                raise source.spec.build_error(
                    f"the row names ({format_names(keys[:3].to_pylist())}, ...) are in a different order in "
                    f"{scores.spec}. Pass --pair-by name or --pair-by position"
                )
            return _reorder_rows(source, keys, scores, expected)
    if pair_by == "name" and not any(keys.equals(expected) for keys, expected in pairs):
        raise source.spec.build_error(f"--pair-by name requires the same ids as in {scores.spec}")
    return source


def _reorder_rows(
    source: LoadedArray, keys: pa.ChunkedArray, scores: LoadedArray, expected: pa.ChunkedArray
) -> LoadedArray:
    if keys.equals(expected):
        return source
    # pandas writes 7 as 7.0 once a column has been converted to floats.
    keys, expected = (pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1") for ids in (keys, expected))
    for loaded, ids, other, other_ids in ((source, keys, scores, expected), (scores, expected, source, keys)):
        if len(missing := pc.unique(other_ids.filter(pc.invert(pc.is_in(other_ids, ids))))):
            raise loaded.spec.build_error(
                f"{len(missing)} of the ids in {other.spec} are missing: "
                f"{format_names(missing[:3].to_pylist())}. To ignore the ids, pass --pair-by position"
            )
        if not _is_unique(ids):
            counts = pc.value_counts(ids)
            duplicate = counts.field("values")[int(convert_to_numpy(counts.field("counts")).argmax())].as_py()
            raise loaded.spec.build_error(
                f"cannot join the rows with {other.spec}, because the id {duplicate!r:.40} is repeated. "
                "Pass --id-column or --pair-by position"
            )
    order = convert_to_numpy(pc.index_in(expected, keys))
    warnings = [*source.warnings, f"joined the rows with {scores.spec} on their ids"]
    return replace(source, array=np.take(source.array, order, axis=0), ids=scores.ids, warnings=warnings)


def _concatenate_keys(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return columns[0] if len(columns) == 1 else pc.binary_join_element_wise(*columns, " / ")


def _has_unique_text(table: Table, index: int) -> bool:
    """Judged by the first rows."""
    sample = (
        table.read_sample(index)
        if pa.types.is_string(table.columns[index].type)
        or pa.types.is_large_string(table.columns[index].type)
        else []
    )
    return len(set(sample)) == len(sample) > 1 and not any(map(is_number, sample))


def _is_unique(keys: pa.ChunkedArray) -> bool:
    return len(pc.unique(keys)) == len(keys)


def _is_range(keys: pa.ChunkedArray) -> bool:
    return is_counter(keys[:SAMPLE_ROW_COUNT].to_pylist())
