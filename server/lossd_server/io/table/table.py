"""`Table`: the columns of a text or Parquet file, and their conversion to NumPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd_server.io.array_spec import ArraySpec
from lossd_server.io.loaded_array import BOOLEAN_LITERALS
from lossd_server.io.table import cells

SAMPLE_ROW_COUNT = 100


@dataclass(frozen=True)
class Table:
    """Arrow columns with their names.

    Attributes:
        headers: The header rows: column names, with optional groups above and units below.
        columns: Numbers, or strings that have not been parsed yet.
        locate_row: Returns the location of a row for an error message, such as "line 7".
        decimal: The decimal separator, or None to detect it.
        has_ambiguous_point: Whether 1.234 may mean 1234, as it may between semicolons.
        column_groups: The columns into which each list column of a Parquet file was expanded.
    """

    spec: ArraySpec
    headers: list[list[str]]
    columns: list[pa.ChunkedArray]
    locate_row: Callable[[int], str]
    decimal: str | None = None
    has_ambiguous_point: bool = False
    column_groups: Mapping[str, range] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(self.columns[0])

    @cached_property
    def names(self) -> list[str]:
        """The last header row that has the most distinct names. An unnamed column has ""."""
        unnamed = [""] * len(self.columns)
        return max(reversed(self.headers), key=lambda row: len(set(row) - {""}), default=unnamed)

    def read_text(self, index: int, rows: slice = slice(None)) -> pa.ChunkedArray:
        """Returns the cells without surrounding spaces, or the apostrophe that escapes a formula."""
        text = self.columns[index][rows].cast(pa.string())
        text = pc.utf8_trim_whitespace(text.fill_null("") if text.null_count else text)
        if pc.any(pc.starts_with(text, "'")).as_py():
            return pc.replace_substring_regex(text, f"^'({cells.FORMULA_START})", r"\1")
        return text

    def read_sample(self, index: int) -> list[str]:
        return self.read_text(index, slice(SAMPLE_ROW_COUNT)).to_pylist()

    def classify_column(self, index: int) -> Literal["number", "boolean", "text", "empty"]:
        """A column with malformed numbers is a "number", so that it is reported and not skipped."""
        column = self.columns[index]
        if _is_numeric(column) and column.null_count < len(column):
            return "number"
        sample = set(self.read_sample(index))
        if set(map(str.lower, sample)) <= BOOLEAN_LITERALS.keys():
            return "boolean"
        if any(map(cells.is_number, sample)):
            return "number"
        values = pc.unique(self.read_text(index))
        if values[:2].to_pylist() == [""]:
            return "empty"
        has_number = any(_match_cells(values, cells.NUMBER_PATTERNS[mark].pattern).any() for mark in ".,")
        placeholder = f"{cells.QUANTITY_PATTERN.pattern}|{cells.MISSING_VALUE_PATTERN.pattern}"
        return "number" if has_number or _match_cells(values, placeholder).all() else "text"

    def read_numbers(self, indices: Sequence[int]) -> np.ndarray:
        """Returns a row-major matrix. Raises for a cell that is not a number."""
        columns = {index: self.columns[index] for index in indices}
        unparsed = [
            index for index, column in columns.items() if not _is_numeric(column) or column.null_count
        ]
        decimal = self.decimal or self._detect_decimal_separator(unparsed)
        columns |= {index: self._parse_numbers(index, decimal) for index in unparsed}
        table = pa.Table.from_arrays([columns[index] for index in indices], list(map(str, indices)))
        # Unlike `to_numpy`, `to_tensor` does not import pandas.
        return np.asarray(table.to_tensor(row_major=True))

    def _parse_numbers(self, index: int, decimal: str) -> pa.ChunkedArray:
        text = self.read_text(index)
        if decimal == ".":
            try:
                return text.cast(pa.float64())
            except pa.ArrowInvalid:
                pass
        is_valid = _match_cells(text, cells.NUMBER_PATTERNS[decimal].pattern)
        if not is_valid.all():
            cell = text[row := int(is_valid.argmin())].as_py()
            raise self.spec.build_error(
                f"{self.locate_row(row)}, column {index + 1} is {f'{cell!r:.40}' if cell else 'empty'}. "
                f"Allowed: a number such as -1{decimal}5, nan or inf"
            )
        text = pc.replace_substring_regex(pc.ascii_lower(text), cells.THOUSANDS_PATTERNS[decimal], "")
        for old, new in {",": ".", "−": "-", **BOOLEAN_LITERALS}.items():
            text = pc.replace_substring(text, old, str(new))
        return text.cast(pa.float64())

    def _detect_decimal_separator(self, indices: Sequence[int]) -> str:
        """Returns the separator with which more cells are numbers. Raises if the choice is open."""
        ambiguous_cell = None
        for rows in (slice(SAMPLE_ROW_COUNT), slice(None)):
            point_lead = 0
            for index in indices:
                text = self.read_text(index, rows)
                has_mark = _match_cells(text, "[.,]" if self.has_ambiguous_point else ",")
                if has_mark.any() or rows.stop:
                    is_point, is_comma = (_match_cells(text, cells.NUMBER_PATTERNS[m].pattern) for m in ".,")
                    point_lead += int(is_point.sum()) - int(is_comma.sum())
                    for row in np.flatnonzero(has_mark & is_point & is_comma)[:1].tolist():
                        ambiguous_cell = ambiguous_cell or (text[row].as_py(), row)
            if point_lead:
                return "." if point_lead > 0 else ","
        if ambiguous_cell:
            raise self.spec.build_error(
                f"{ambiguous_cell[0]!r} on {self.locate_row(ambiguous_cell[1])} may be a fraction or "
                "thousands. Pass --decimal point or --decimal comma"
            )
        return "."


def convert_to_numpy(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Converts numbers without nulls. Unlike `to_numpy`, it does not import pandas."""
    return np.from_dlpack(pa.chunked_array(column).combine_chunks())


def _is_numeric(column: pa.ChunkedArray) -> bool:
    return pa.types.is_floating(column.type) or pa.types.is_integer(column.type)


def _match_cells(text: pa.ChunkedArray | pa.Array, pattern: str) -> np.ndarray:
    return convert_to_numpy(pc.match_substring_regex(text, pattern).cast(pa.uint8())).view(bool)
