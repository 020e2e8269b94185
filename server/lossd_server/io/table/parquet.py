"""Reads Parquet files."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from lossd_server.io.array_spec import ArraySpec, EmptyTableError
from lossd_server.io.table.columns import is_id_name
from lossd_server.io.table.table import Table


def read_parquet(spec: ArraySpec) -> Table:
    """A column `x` of equally long lists of numbers, such as embeddings, becomes `x_0`, `x_1`, ..."""
    with pyarrow.parquet.ParquetFile(spec.path) as file:
        content = file.read()
    names: list[str] = []
    columns: list[pa.ChunkedArray] = []
    groups = {}
    for name, column in zip(content.column_names, content.columns, strict=True):
        if width := _get_vector_length(column):
            groups[name] = range(len(columns), len(columns) + width)
            names += [f"{name}_{index}" for index in range(width)]
            columns += [pc.list_element(column, index) for index in range(width)]
        elif not (pa.types.is_nested(column.type) or "binary" in str(column.type)):
            # pandas stores an unnamed index under this name.
            names.append("" if name.startswith("__index_level_") else name)
            columns.append(column)
    for index in (content.schema.pandas_metadata or {}).get("index_columns", ()):
        # pandas stores a range index in the metadata alone.
        if (
            isinstance(index, dict)
            and len(values := np.arange(index["start"], index["stop"], index["step"])) == content.num_rows
        ):
            names.append(name if is_id_name(name := str(index["name"] or "")) else "")
            columns.append(
                pa.chunked_array(
                    [pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])]
                )
            )
    if not content.num_rows:
        raise spec.build_error("the table has no numeric rows", EmptyTableError)
    if not columns:
        raise spec.build_error("the table has no columns of numbers or text")
    return Table(spec, [names], columns, lambda row_index: f"row {row_index + 1}", ".", column_groups=groups)


def _get_vector_length(column: pa.ChunkedArray) -> int:
    """Returns the common length of a column of numeric lists, or 0 for any other column."""
    if not isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return 0
    bounds = pc.min_max(pc.list_value_length(column)).as_py()
    return (
        bounds["min"]
        if pa.types.is_primitive(column.type.value_type) and bounds["min"] == bounds["max"]
        else 0
    )
