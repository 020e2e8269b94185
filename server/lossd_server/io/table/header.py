"""Separates the titles and headers of delimited text from its data, given the first rows."""

import re
from collections.abc import Collection
from enum import Enum, auto
from statistics import mode
from typing import NamedTuple

from lossd_server.io.loaded_array import BOOLEAN_LITERALS
from lossd_server.io.table.cells import is_counter, is_integer, is_missing, is_number
from lossd_server.io.table.columns import LABEL_NAMES, is_id_name

MAX_TITLE_ROWS = 8


class Row(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool = False


class Layout(NamedTuple):
    headers: list[list[str]]
    data_start: int
    """The index of the first data row in `Preview.rows`."""


class _RowKind(Enum):
    TITLE = auto()
    HEADER = auto()
    DATA = auto()
    MALFORMED_DATA = auto()


class Preview:
    """The first non-blank rows of a file, split by `separator`.

    Attributes:
        sample: The cells by column, from the lower half of `rows`, which is below any title and header.
        numeric_columns: The columns in which at least half of the sampled cells are numbers.
    """

    def __init__(self, rows: list[Row], separator: str) -> None:
        self.rows, self.separator = rows, separator
        lower_half = [row.cells for row in rows[len(rows) // 2 :]]
        self.column_count = mode(map(len, reversed(lower_half)))
        complete_rows = [cells for cells in lower_half if len(cells) == self.column_count]
        self.sample = list(zip(*complete_rows[-9:], strict=True))
        self.numeric_columns = [
            index
            for index, column in enumerate(self.sample)
            if 2 * sum(map(is_number, column)) >= len(column)
        ]

    @property
    def is_numeric(self) -> bool:
        return len(self.numeric_columns) == self.column_count

    def get_cells(self, row_index: int) -> list[str]:
        """Returns a row with `column_count` cells."""
        cells = self.rows[row_index].cells
        if self._lacks_index_name(cells):
            return ["", *cells]
        return (cells + [""] * self.column_count)[: self.column_count]

    def get_column(self, index: int, start: int) -> list[str]:
        return [row.cells[index] for row in self.rows[start:] if index < len(row.cells)]

    def _lacks_index_name(self, cells: list[str]) -> bool:
        """R's write.table omits the header cell above its row names."""
        if (
            len(cells) != self.column_count - 1
            or cells is not self.rows[0].cells
            or any(map(is_number, cells))
        ):
            return False
        row_names = self.get_column(0, 1)
        has_row_names = (is_counter(row_names) and row_names[0] == "1") or not any(map(is_number, row_names))
        return has_row_names and len(set(row_names)) == len(row_names) and all(self.sample[-1])


def find_layouts(preview: Preview, has_header: bool | None, known_names: Collection[str]) -> list[Layout]:
    """Returns one layout, or two if the first row is ambiguous: as data, then as the header.

    Args:
        preview: The first rows.
        has_header: The value of `--header`.
        known_names: Lower-case names that the command expects in a header.
    """
    if preview.numeric_columns:
        headers, start = _scan_numeric_table(preview, known_names)
    else:
        headers, start = _scan_text_table(preview, known_names)
    if headers and has_header is False:
        is_comment = preview.rows[start - 1].is_comment
        return [Layout([], start if is_comment else start - len(headers))]
    if headers and not has_header and _is_class_name(preview, start - 1):
        return [Layout(headers[:-1], start - 1)]
    if has_header and not headers and start and len(preview.rows[start - 1].cells) == preview.column_count:
        headers = [preview.get_cells(start - 1)]
    as_data = Layout(headers, start)
    if headers or has_header is False:
        return [as_data]
    first_row = preview.get_cells(start)
    as_header = Layout([first_row], start + 1)
    if has_header:
        return [as_header]
    if start + 1 == len(preview.rows) or _is_class_name(preview, start):
        return [as_data]
    if not preview.numeric_columns:
        return [as_data, as_header]

    # pandas names columns 0, 1, ..., and writes every float with a decimal point.
    numbers = [first_row[index] for index in preview.numeric_columns]
    has_float_data = not any(is_integer(preview.sample[index][-1]) for index in preview.numeric_columns)
    is_default_header = numbers[0] == "0" and is_counter(numbers)
    if is_default_header and has_float_data and len(numbers) > 1:
        return [as_header]
    if is_default_header or (has_float_data and len(numbers) > 1 and _are_distinct_integers(numbers)):
        return [as_data, as_header]
    return [as_data]


def _scan_text_table(preview: Preview, known_names: Collection[str]) -> Layout:
    """Without numbers, only its names distinguish a header from the data."""
    leading_rows = preview.rows[:MAX_TITLE_ROWS]
    complete_rows = [
        index for index, row in enumerate(leading_rows) if len(row.cells) >= preview.column_count
    ]
    for index in complete_rows:
        cells = preview.get_cells(index)
        has_id_name = len(cells) > 1 and is_id_name(cells[0])
        if has_id_name or any(cell.lower() in LABEL_NAMES or cell.lower() in known_names for cell in cells):
            return Layout([cells], index + 1)
    return Layout([], complete_rows[0] if complete_rows else 0)


def _scan_numeric_table(preview: Preview, known_names: Collection[str]) -> Layout:
    """The data starts at the first row of numbers, or at malformed rows just above it, to report them."""
    headers: list[list[str]] = []
    malformed_rows: list[int] = []
    for index in range(len(preview.rows)):
        kind = _classify_row(preview, index, is_below_header=bool(headers))
        has_known_name = any(cell.lower() in known_names for cell in preview.get_cells(index))
        match _RowKind.HEADER if kind is _RowKind.MALFORMED_DATA and has_known_name and not headers else kind:
            case _RowKind.DATA:
                return Layout(headers, min(malformed_rows, default=index))
            case _RowKind.MALFORMED_DATA:
                malformed_rows.append(index)
            case _RowKind.HEADER:
                headers.append(preview.get_cells(index))
                malformed_rows.clear()
    return Layout(headers, min(malformed_rows, default=len(preview.rows)))


def _classify_row(preview: Preview, index: int, *, is_below_header: bool) -> _RowKind:
    """Classifies a row by its cells in the numeric columns."""
    row, cells = preview.rows[index], preview.get_cells(index)
    values = [cells[column] for column in preview.numeric_columns]
    numbers = list(filter(is_number, values))
    if _is_header(preview, cells, values, numbers, is_below_header=is_below_header):
        return _RowKind.HEADER
    if row.is_comment:
        return _RowKind.TITLE
    if numbers == values:
        return _RowKind.DATA
    if is_below_header:
        return _RowKind.MALFORMED_DATA
    is_metadata = not is_number(cells[0]) and not is_missing(cells[0]) and not all(values)  # As in Epoch,12.
    has_data = numbers or any(value and is_missing(value) for value in values)
    return _RowKind.MALFORMED_DATA if has_data and not is_metadata else _RowKind.TITLE


def _is_header(
    preview: Preview, cells: list[str], values: list[str], numbers: list[str], *, is_below_header: bool
) -> bool:
    """Whether `values`, the row's cells in the numeric columns, are names."""
    if sorted(map(str.lower, numbers)) == sorted(BOOLEAN_LITERALS):
        # False,True are class names, unless their columns are boolean.
        columns = (preview.sample[cells.index(number)] for number in numbers)
        return not any(column[-1].lower() in BOOLEAN_LITERALS for column in columns)
    # pandas and R leave the index unnamed, and it may be the only numeric column, as in ,label.
    if not (is_below_header or any(cells[: len(values)] + values)) and all(cells[len(values) :] or [""]):
        return True
    if numbers == values or all(map(is_missing, values)):
        return False
    if is_below_header:
        # A row of units is complete, and is not a malformed number such as 5x.
        is_malformed_number = len(values) == 1 and re.search(r"^\W*\d|\d[.,]\d", values[0])
        return not numbers and all(values[1:]) and not is_malformed_number
    if not numbers:
        return any(cells[1:] or cells) and 2 * sum(map(bool, cells)) >= len(values)
    # Integers are names next to an index or a named column, as in ,0,1,2 or 0,1,2,label or 1,2,3+.
    names = values[next(position for position, value in enumerate(values) if value) :]
    integers = numbers if cells[0] else [number.removesuffix(".0") for number in numbers]
    has_gap = any(map(is_missing, names)) and "+" not in names
    return _are_distinct_integers(integers) and (len(numbers) > 1 or numbers == ["0"]) and not has_gap


def _is_class_name(preview: Preview, row_index: int) -> bool:
    """Whether the row is a label whose class recurs below, as `none` does in none, 1, 2, none."""
    cell = preview.get_cells(row_index)[-1]
    if (preview.numeric_columns and preview.column_count > 2) or is_number(cell) or not cell:
        return False
    is_repeated = cell in preview.get_column(preview.column_count - 1, row_index + 1)
    return is_repeated and cell.lower() not in LABEL_NAMES


def _are_distinct_integers(numbers: list[str]) -> bool:
    return all(map(is_integer, numbers)) and len(set(numbers)) == len(numbers)
