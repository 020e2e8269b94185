"""Reads delimited text. Arrow parses regular files in parallel, and `csv` parses all others."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from itertools import batched, chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from lossd_server.io.array_spec import BINARY_SUFFIXES, ArraySpec, EmptyTableError
from lossd_server.io.loaded_array import BOOLEAN_LITERALS, TableOptions
from lossd_server.io.table.cells import is_integer
from lossd_server.io.table.columns import LABEL_NAMES, is_id_name
from lossd_server.io.table.header import Layout, Preview, Row, find_layouts
from lossd_server.io.table.table import SAMPLE_ROW_COUNT, Table

log = logging.getLogger(__name__)

# The comma has a low priority, because it may be the decimal separator. A space stands for any whitespace.
SEPARATORS = "\t;|, "
BATCH_CELL_COUNT = 1 << 20


def read_delimited_text(
    spec: ArraySpec, options: TableOptions, known_names: Collection[str], single_column_pattern: str | None
) -> list[Table]:
    """Returns one table, or two if the first row is ambiguous: as data, then as the header.

    Args:
        spec: The file.
        options: The command's options for tables.
        known_names: Lower-case names that the command expects in a header.
        single_column_pattern: Matches lines such as 0,5 that may be one number with a decimal comma.
    """
    preview = _detect_separator(spec, SEPARATORS)
    layouts = find_layouts(preview, options.header, known_names)
    if single_column_pattern and _is_single_column(
        spec, preview, layouts[-1], options, single_column_pattern
    ):
        preview = _detect_separator(spec, ";")
        layouts = find_layouts(preview, options.header, known_names)
    start = layouts[0].data_start
    if len(preview.rows) == start + 1 and not preview.numeric_columns and preview.column_count > 2:
        start += 1  # A single row of several words is a header.
    if start == len(preview.rows):
        raise spec.build_error("the table has no numeric rows", EmptyTableError)
    try:
        columns = _parse_regular_rows(
            spec, preview, start, _find_float_columns(preview, layouts[0], options, known_names)
        )
    except (pa.ArrowInvalid, UnicodeError) as error:
        log.debug("parsing %s row by row, because of: %s", spec, error)
        columns = _parse_irregular_rows(spec, preview, start)
    return [
        Table(
            spec,
            layout.headers,
            [column[layout.data_start - start :] for column in columns],
            partial(_locate_row, spec, preview.separator, layout.data_start),
            options.decimal,
            has_ambiguous_point=preview.separator == ";",
        )
        for layout in layouts
    ]


def _detect_encoding(spec: ArraySpec) -> str:
    with pa.input_stream(spec.path) as stream:
        _, encoding = webencodings.decode(stream.read(4), "utf-8")
    return "utf-8-sig" if encoding.name == "utf-8" else "utf-16"


def _iterate_rows(spec: ArraySpec, separator: str, *, checks_quotes: bool = False) -> Iterator[Row]:
    """Yields the non-blank rows. A quoted cell may span several lines."""
    with io.TextIOWrapper(pa.input_stream(spec.path), _detect_encoding(spec), "backslashreplace") as file:
        lines = (line.replace("\t", " ").strip() + "\n" for line in file) if separator == " " else file
        # The final blank line is a row of its own unless a quote is open.
        reader, line = csv.reader(chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True), 1
        for cells in reader:
            text = "".join(cells)
            if "\0" in text:
                raise spec.build_error(
                    f"the file is not text. Allowed: delimited text, {', '.join(BINARY_SUFFIXES)}"
                )
            if not re.fullmatch(r"[\s,;|]*|sep=.?", text):
                # numpy.savetxt writes its header as a comment.
                is_comment = (cells[0] + separator).startswith("# ")
                if is_comment:
                    cells = cells[1:] if separator == " " else [cells[0][2:], *cells[1:]]
                yield Row(line, [cell.strip() for cell in cells], is_comment)
            start_line, line = line, reader.line_num + 1
        if cells and checks_quotes:
            raise spec.build_error(f"a quote on line {start_line} is never closed")


def _locate_row(spec: ArraySpec, separator: str, data_start: int, row_index: int) -> str:
    with closing(_iterate_rows(spec, separator)) as rows:  # type: ignore[type-var]
        return f"line {next(islice(rows, data_start + row_index, None)).line}"


def _detect_separator(spec: ArraySpec, separators: str) -> Preview:
    """Returns the preview with the most numeric columns."""
    previews = []
    for separator in separators:
        try:
            rows = list(islice(_iterate_rows(spec, separator), SAMPLE_ROW_COUNT))
        except csv.Error:  # With the wrong separator, a long line exceeds the size limit of one cell.
            continue
        if not rows:
            raise spec.build_error("the file is empty")
        previews.append(Preview(rows, separator))
    best = max(
        previews,
        key=lambda preview: (
            preview.separator != " ",
            len(preview.numeric_columns),
            preview.column_count > 1,
        ),
    )
    return previews[-1] if previews[-1].separator == " " and _is_space_separated(previews[-1], best) else best


def _is_space_separated(spaced: Preview, other: Preview) -> bool:
    """Spaces also occur inside cells, as in 1 234,5 or "grade 1"."""
    if other.is_numeric or spaced.is_numeric:
        return not other.is_numeric
    if other.column_count > 1:
        has_aligned_numbers = any(re.search(r"\d {2,}-?\d", column[-1]) for column in other.sample)
        return other.separator == "\t" and has_aligned_numbers
    has_ids = len(set(first_cells := spaced.get_column(0, 0))) == len(first_cells)
    return len(spaced.numeric_columns) > (0 if has_ids else 1)


def _is_single_column(
    spec: ArraySpec, preview: Preview, layout: Layout, options: TableOptions, pattern: str
) -> bool:
    rows = preview.rows[layout.data_start :]
    lines = [",".join(row.cells) for row in rows]
    if preview.separator != "," or layout.headers or not all(re.fullmatch(pattern, line) for line in lines):
        return False
    if options.decimal is None and not any(re.search(r"^-0,|,0\d|^[^,]*$", line) for line in lines):
        raise spec.build_error(
            f"{lines[0]!r:.40} on line {rows[0].line} may be one number or two. "
            "Pass --decimal comma for one, --decimal point for two"
        )
    return options.decimal != "."


def _find_float_columns(
    preview: Preview, layout: Layout, options: TableOptions, known_names: Collection[str]
) -> set[int]:
    """Returns the columns that Arrow may convert as it parses. Ids and labels keep their spelling."""
    if preview.separator == ";" or options.decimal == "," or options.id_column:
        return set()
    columns = set()
    for index in preview.numeric_columns:
        sample, names = preview.sample[index], [header[index] for header in layout.headers]
        is_id = any(map(is_id_name, names)) or (index == 0 and (options.index or is_integer(sample[0])))
        is_label = any(name.lower() in LABEL_NAMES or name.lower() in known_names for name in names)
        if not (is_id or is_label or sample[0].lower() in BOOLEAN_LITERALS):
            columns.add(index)
    return columns


def _parse_regular_rows(
    spec: ArraySpec, preview: Preview, data_start: int, float_columns: set[int]
) -> list[pa.ChunkedArray]:
    """Raises `ArrowInvalid` or `UnicodeError` for a file that needs `_parse_irregular_rows`."""
    types = {
        str(index): pa.float64() if index in float_columns else pa.string()
        for index in range(preview.column_count)
    }
    # Tracking quotes costs Arrow a serial pass, but without it a multi-line cell can be misread.
    with pa.input_stream(spec.path) as stream:
        has_quotes = any(b'"' in block for block in iter(partial(stream.read, 1 << 16), b""))
    encoding = _detect_encoding(spec).removesuffix("-sig")
    columns = pyarrow.csv.read_csv(
        spec.path,
        pyarrow.csv.ReadOptions(
            column_names=list(types),
            skip_rows=preview.rows[data_start].line - 1,
            block_size=max(1 << 20, min(preview.column_count << 13, 1 << 26)),
            encoding=encoding,
        ),
        pyarrow.csv.ParseOptions(delimiter=preview.separator, newlines_in_values=has_quotes),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
    ).columns
    strings = [column for column in columns if column.type == pa.string()]
    if has_quotes and any(pc.any(pc.starts_with(column, ' "')).as_py() for column in strings):
        raise pa.ArrowInvalid("a quote follows a space")
    # Arrow keeps a row of empty cells, unless a float column rejects it.
    if not float_columns and pc.any(pc.match_substring_regex(columns[0], r"^\s*$")).as_py():
        raise pa.ArrowInvalid("a row may be blank")
    if "\n" in str(columns[-1][-1]):
        raise pa.ArrowInvalid("the last cell may lack its closing quote")
    return columns


def _parse_irregular_rows(spec: ArraySpec, preview: Preview, data_start: int) -> list[pa.ChunkedArray]:
    """Accepts blank rows, aligned columns, omitted empty cells at the end of a row, and other encodings."""
    count = preview.column_count
    min_count = max((index + 1 for index, column in enumerate(preview.sample) if all(column)), default=0)

    def pad_row(row: Row) -> list[str]:
        if len(row.cells) < min_count or any(row.cells[count:]):
            raise spec.build_error(f"line {row.line} has {len(row.cells)} cells, expected {count}")
        return (row.cells + [""] * (count - len(row.cells)))[:count]

    rows = map(pad_row, islice(_iterate_rows(spec, preview.separator, checks_quotes=True), data_start, None))
    batches = [
        [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]
        for batch in batched(rows, max(BATCH_CELL_COUNT // count, 1))
    ]
    return [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]
