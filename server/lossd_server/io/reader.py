"""Reads the arrays of one command together, because their lengths resolve ambiguous headers."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lossd import InvalidInput
from lossd._utils.arrays import BFLOAT16
from lossd_server.io import binary
from lossd_server.io.alignment import align_columns
from lossd_server.io.array_spec import ArraySpec
from lossd_server.io.column_checks import drop_duplicate_columns
from lossd_server.io.loaded_array import ArrayRole, LoadedArray, TableOptions

if TYPE_CHECKING:
    from lossd_server.io.table.table import Table

_READERS = {".npy": binary.read_npy, ".npz": binary.read_npz, ".safetensors": binary.read_safetensors}


def read_array(spec: ArraySpec, *, is_labels: bool = False) -> np.ndarray:
    """Reads a file that has one of `ARRAY_SUFFIXES`."""
    with _wrap_parser_errors(spec):
        if spec.suffix == ".mat":
            from lossd_server.io.matlab import read_mat  # SciPy is slow to import.

            array = read_mat(spec)
        else:
            array = _READERS[spec.suffix](spec)
        if is_labels and array.dtype.kind == "S":
            array = np.char.decode(array)
    if array.dtype.kind not in ("fiubU" if is_labels else "fiub") and array.dtype != BFLOAT16:
        hint = ". NumPy files cannot store bfloat16; use .safetensors" if array.dtype == "V2" else ""
        raise spec.build_error(f"got dtype {array.dtype}, expected real numbers{hint}")
    return array


def _wrap_parser_errors(spec: ArraySpec) -> AbstractContextManager[None]:
    with spec.wrap_errors("read the file"):
        spec.path.open("rb").close()
    return spec.wrap_errors(
        f"parse the file as {spec.suffix or 'text'} (corrupt, truncated or another format)"
    )


class _FileReader:
    """Parses each table once, however many arguments select from it. Imports Arrow only for a table."""

    def __init__(self, options: TableOptions) -> None:
        self.options = options
        self.tables: dict[Path, list[Table]] = {}

    def read_tables(self, spec: ArraySpec, role: ArrayRole) -> list["Table"]:
        from lossd_server.io.table.reader import read_tables

        if (path := spec.path.resolve()) not in self.tables:
            with _wrap_parser_errors(spec):
                self.tables[path] = read_tables(spec, self.options, role)
        return self.tables[path]

    def read_candidates(self, spec: ArraySpec, role: ArrayRole) -> list[LoadedArray]:
        """A table with an ambiguous first row yields two arrays: as data, then as a header."""
        if not spec.is_table:
            return [LoadedArray(spec, read_array(spec, is_labels=role.is_labels))]
        from lossd_server.io.table.reader import load_table_array

        with _wrap_parser_errors(spec):
            return [
                load_table_array(spec, table, self.options, role) for table in self.read_tables(spec, role)
            ]

    def check_id_column(self) -> None:
        """Raises unless one of the tables has the column of `--id-column`."""
        if self.options.id_column is None:
            return
        from lossd_server.io.table.columns import find_given_id_columns, find_named_columns

        tables = [candidates[-1] for candidates in self.tables.values()]
        if not tables:
            raise InvalidInput("--id-column requires a table", "id_column")
        if not any(find_given_id_columns(table, self.options) for table in tables):
            find_named_columns(tables[0], self.options.id_column)


def read_sample_arrays(
    specs: Mapping[str, ArraySpec], table_options: TableOptions, role: ArrayRole
) -> dict[str, LoadedArray]:
    """Reads arrays with one row per sample, in the row and column order of the first.

    Args:
        specs: "scores", which may be features, then optional arguments such as "labels".
        table_options: The command's options for tables.
        role: The role of the scores. Its `class_names` are those of the head.
    """
    reader = _FileReader(table_options)
    roles = {argument: _assign_role(argument, specs, role) for argument in specs}
    scores_spec, candidates = specs["scores"], {}
    # The header names the classes for the labels, which in turn identify the class columns.
    has_class_header = scores_spec.is_table and role.has_class_columns
    class_names = role.class_names
    if has_class_header and "labels" in specs:
        class_names = reader.read_tables(scores_spec, roles["scores"])[-1].names
    for argument in reversed(list(specs)) if has_class_header else specs:
        candidates[argument] = reader.read_candidates(
            specs[argument], replace(roles[argument], class_names=class_names)
        )
        if argument == "labels":
            labels = candidates[argument][-1]
            class_names = labels.distinct_values.tolist() if labels.array.dtype.kind == "U" else ()
    reader.check_id_column()

    alternatives = candidates.pop("scores")
    matching = [
        candidate
        for candidate in alternatives
        if "labels" not in specs
        or any(_has_matching_length(candidate, other) for other in candidates["labels"])
    ]
    scores = _select_candidate(alternatives, matching)
    others = {}
    for argument, alternatives in candidates.items():
        matching = [candidate for candidate in alternatives if _has_matching_length(scores, candidate)]
        others[argument] = align_columns(_select_candidate(alternatives, matching), scores)
        if scores_spec.is_table and specs[argument].is_table:
            from lossd_server.io.table.join import join_rows

            others[argument] = join_rows(others[argument], scores, table_options.pair_by)
    return {"scores": drop_duplicate_columns(scores, others.values()), **others}


def _assign_role(argument: str, specs: Mapping[str, ArraySpec], scores_role: ArrayRole) -> ArrayRole:
    selectors = {
        other: spec.name
        for other, spec in specs.items()
        if spec.name and spec.path.resolve() == specs[argument].path.resolve()
    }
    role = scores_role if argument == "scores" else ArrayRole(is_labels=argument == "labels")
    return replace(role, reserved_columns=list(selectors.values()), has_selected_labels="labels" in selectors)


def read_vector(spec: ArraySpec, table_options: TableOptions, length: int) -> LoadedArray:
    """Reads a row or column vector. The expected `length` resolves an ambiguous header."""
    alternatives = _FileReader(table_options).read_candidates(spec, ArrayRole())
    source = _select_candidate(
        alternatives, [candidate for candidate in alternatives if candidate.array.size == length]
    )
    return replace(source, array=source.array.ravel()) if is_vector(source.array.shape) else source


def is_vector(shape: Collection[int]) -> bool:
    return len(shape) == 1 or (len(shape) == 2 and 1 in shape)


def _has_matching_length(scores: LoadedArray, other: LoadedArray) -> bool:
    """Whether `other` has one row, or as a vector one element, per sample of `scores`."""
    shape, array = scores.array.shape, other.array
    if len(shape) > 2:  # In MATLAB's convention, the sample axis is the last.
        return array.size in (shape[0], shape[-1])
    return shape[:1] == array.shape[:1] or (is_vector(array.shape) and shape[:1] == (array.size,))


def _select_candidate(alternatives: list[LoadedArray], matching: list[LoadedArray]) -> LoadedArray:
    if len(matching) > 1:
        raise alternatives[0].spec.build_error(
            "the first row may be data, or a header such as the 0,1,2 that pandas writes. "
            "Pass --no-header or --header"
        )
    if not matching or matching[0] is alternatives[0]:
        return alternatives[0]
    warning = "parsed the first row as a header, because the row counts then match"
    return replace(matching[0], warnings=[*matching[0].warnings, warning])
