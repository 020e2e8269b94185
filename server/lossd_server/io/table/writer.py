"""Writes columns as CSV or Parquet."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from lossd_server.io.loaded_array import RowIds
from lossd_server.io.table.cells import FORMULA_START


def write_table(file: BinaryIO, suffix: str, batches: Iterable[Sequence[tuple[str, Any]]]) -> None:
    """Writes one or more `batches` of rows, each a sequence of named NumPy or Arrow columns."""
    tables = (pa.table([values for _, values in batch], [name for name, _ in batch]) for batch in batches)
    first_table = next(tables)
    if suffix == ".parquet":
        with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table)
        return
    names = first_table.column_names
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(_escape_formulas(pa.array(names)).to_pylist())
    file.write(header.getvalue().encode())
    for table in chain([first_table], tables):
        columns = [_escape_formulas(column) if column.type == pa.string() else column for column in table]
        # Arrow quotes either all strings or none.
        requires_quotes = any(
            column.type == pa.string() and pc.any(pc.match_substring_regex(column, '[",\r\n]')).as_py()
            for column in columns
        )
        options = pyarrow.csv.WriteOptions(
            include_header=False, quoting_style="needed" if requires_quotes else "none"
        )
        pyarrow.csv.write_csv(pa.Table.from_arrays(columns, names), file, options)


def select_id_columns(candidates: list[RowIds]) -> list[tuple[str, pa.ChunkedArray]]:
    """Returns the named id columns, or else the first column that is unnamed or whose values are unique."""
    ids = [column for column in candidates if column.is_id_column]
    for column in candidates:
        if not ids and (not column.name or len(pc.unique(column.values)) == len(column.values)):
            ids = [column]
    return [(column.name or "id", _restore_integers(column.values)) for column in ids]


def create_name_array(names: list[str]) -> pa.Array:
    return _restore_integers(pa.array(names, pa.string()))


def _restore_integers(text: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Converts the cells to integers if that preserves their spelling, unlike that of 007."""
    is_integer = pc.match_substring_regex(text, r"^(0|-?[1-9]\d{0,17})$")
    return text.cast(pa.int64()) if pc.all(is_integer).as_py() else text


def _escape_formulas(text: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Prepends an apostrophe to each cell that a spreadsheet would evaluate, except for a number."""
    escaped = pc.replace_substring_regex(text, rf"^(\s*{FORMULA_START})", r"'\1")
    return pc.if_else(pc.match_substring_regex(text, r"^[-+]\d+(\.\d+)?$"), text, escaped)
