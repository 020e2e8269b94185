"""The parameters and the return value of the readers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lossd_server.io.array_spec import ArraySpec

BOOLEAN_LITERALS = {"false": 0, "true": 1}


@dataclass(frozen=True)
class TableOptions:
    """The values of `--header`, `--index`, `--decimal`, `--pair-by` and `--id-column`."""

    header: bool | None = None
    index: bool | None = None
    decimal: str | None = None
    pair_by: str | None = None
    id_column: str | None = None


@dataclass(frozen=True)
class ArrayRole:
    """How the array will be used, which determines the columns that are selected from a table.

    Attributes:
        is_labels: Whether it holds labels, which may be strings.
        has_class_columns: Whether each column holds the scores of one class.
        is_features: Whether it is the input of a head.
        class_names: For labels, the names of the classes. For class scores, the distinct string labels.
        feature_names: The columns that a head expects.
        reserved_columns: The column selectors of the other arguments that read the same file.
        has_selected_labels: Whether one of `reserved_columns` selects the labels.
    """

    is_labels: bool = False
    has_class_columns: bool = False
    is_features: bool = False
    class_names: Collection[str] = ()
    feature_names: list[str] | None = None
    reserved_columns: Collection[str] = ()
    has_selected_labels: bool = False


@dataclass(frozen=True)
class RowIds:
    """A column of a table, read on demand. Unless `is_id_column`, no name or option marks it as an id."""

    name: str
    read_values: Callable[[], Any]
    is_id_column: bool

    @cached_property
    def values(self) -> Any:
        """An Arrow array of strings."""
        return self.read_values()


@dataclass(frozen=True)
class LoadedArray:
    """An array with the metadata of its file.

    Attributes:
        columns: The column names, if every column has one.
        ids: The columns that may identify the rows, best first.
        warnings: The reader's decisions, to be reported to the user.
        inferred_columns: The selector (a name or `#N`) of each column, if the reader chose the columns.
        column_numbers: The 1-based position of each column in the table.
    """

    spec: ArraySpec
    array: np.ndarray
    columns: list[str] | None = None
    ids: list[RowIds] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    inferred_columns: list[str] = field(default_factory=list)
    column_numbers: list[int] = field(default_factory=list)

    @cached_property
    def distinct_values(self) -> np.ndarray:
        return np.unique(self.array)
