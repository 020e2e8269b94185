"""Loads the array arguments of a command from files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from lossd import Client, InvalidInput, Linear
from lossd._errors import build_unknown_name_error
from lossd_server.cli.labels import (
    DEFAULT_IGNORE_INDEX,
    encode_matlab_labels,
    encode_numbered_labels,
    encode_string_labels,
)
from lossd_server.cli.output import print_warning
from lossd_server.cli.shapes import Shape, can_broadcast
from lossd_server.io.alignment import (
    check_name_conflicts,
    find_numeric_order,
    find_permutation,
    is_shuffled,
    match_class_names,
)
from lossd_server.io.array_spec import ArraySpec, FileError, format_names
from lossd_server.io.head_file import read_head
from lossd_server.io.loaded_array import ArrayRole, LoadedArray, TableOptions
from lossd_server.io.reader import is_vector, read_sample_arrays, read_vector
from lossd_server.losses.registry import LOSSES

_ARGUMENT_SYNONYMS = {"x": "scores", "features": "scores", "c": "labels"}


@dataclass
class Dataset:
    """The arrays of a call. `load_dataset` creates it.

    Attributes:
        source: The scores or features as they were read.
        convention: The value of `--convention`, or None if it was not passed.
        ignore_index: The label that marks an ignored position, or None for the default.
        arrays: The arrays by argument name. Features are stored as "scores".
        specs: The file of each argument that has one.
        label_source: The labels as they were read.
        columns: The column names of the scores or features.
        label_columns: The column names of the labels.
        column_order: The index in the file of each of `columns`, if they were reordered.
        class_labels: The label of each class index, if numeric labels were matched with class names.
    """

    source: LoadedArray
    table_options: TableOptions
    convention: str | None
    ignore_index: int | None
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    specs: dict[str, ArraySpec] = field(default_factory=dict)
    label_source: LoadedArray | None = None
    columns: list[str] | None = None
    label_columns: list[str] | None = None
    column_order: list[int] | None = None
    class_labels: np.ndarray | None = None

    @property
    def has_string_labels(self) -> bool:
        return self.arrays["labels"].dtype.kind == "U"

    def add_array(self, argument: str, loaded: LoadedArray) -> None:
        self.arrays[argument], self.specs[argument] = loaded.array, loaded.spec
        for warning in loaded.warnings:
            print_warning(loaded.spec, warning)

    def get_distinct_labels(self, last_label: int | None = None) -> np.ndarray:
        """Returns the sorted labels of the file, without the ignored one unless it is `last_label`."""
        assert self.label_source is not None
        labels = self.label_source.distinct_values
        ignored = 0 if self.convention == "matlab" else DEFAULT_IGNORE_INDEX
        ignored = ignored if self.ignore_index is None else self.ignore_index
        return labels if self.has_string_labels or ignored == last_label else labels[labels != ignored]

    def load_class_arrays(
        self, texts: Mapping[str, str | None], class_count: int, class_names: list[str] | None
    ) -> None:
        """Adds the arguments with a value per class. The named values of a file are reordered by class."""
        for argument, text in texts.items():
            if text is not None and (literal := _parse_numbers(text)) is not None:
                self.arrays[argument] = literal
            elif text is not None:
                self._load_class_file(argument, text, class_count, class_names)

    def _load_class_file(
        self, argument: str, text: str, class_count: int, class_names: list[str] | None
    ) -> None:
        loaded = read_vector(ArraySpec.parse(text), self.table_options, class_count)
        self.add_array(argument, loaded)
        row_names = loaded.ids[0].values.to_pylist() if loaded.ids else []
        names = row_names if len(row_names) > 1 else loaded.columns
        class_names = match_class_names(class_names or [], names or [])
        order = find_permutation(names, class_names) or find_numeric_order(names)
        if order and loaded.array.shape == (len(order),):
            self.arrays[argument] = loaded.array[order]
        else:
            check_name_conflicts(loaded, names, class_names, "the class names")

    def align_columns(self, feature_names: list[str] | None, class_names: list[str] | None) -> None:
        """Reorders named feature columns by `feature_names`, and label columns by `class_names`."""
        if order := find_permutation(self.label_columns, class_names):
            self.arrays["labels"] = self.arrays["labels"][:, order]
        if feature_names and self.columns and self.columns != feature_names:
            if (order := find_permutation(self.columns, feature_names)) is None:
                raise self.specs["scores"].build_error(
                    f"got the columns {format_names(self.columns)}, "
                    f"but the head's features are {format_names(feature_names)}"
                )
            self._reorder_columns(order)

    def sort_class_columns(self) -> None:
        """Sorts score columns with names such as p0, p1, p10, p2 by their number."""
        if (order := find_numeric_order(self.columns)) and is_shuffled(order):
            self._reorder_columns(order)
            print_warning(self.specs["scores"], "sorted the columns by the class numbers in the header")

    def reshape_vectors(self, result_shape: Shape, *, is_matlab_layout: bool = False) -> None:
        """Reshapes labels and weights that are row or column vectors to match `result_shape`."""
        for argument, array in self.arrays.items():
            if argument == "scores" or not is_vector(array.shape):
                continue
            is_broadcast = argument != "labels" and can_broadcast(array.shape, result_shape)
            if array.size == 1 and argument != "labels":
                self.arrays[argument] = array.reshape(())
            elif array.size == prod(result_shape) == max(result_shape, default=1):
                self.arrays[argument] = array.reshape(result_shape)
            elif (array.size,) == result_shape[:1] and not (is_broadcast or is_matlab_layout):
                self.arrays[argument] = array.ravel()

    def encode_labels(
        self,
        class_names: list[str] | None,
        class_count: int | None,
        *,
        is_categorical: bool,
        is_matlab_layout: bool = False,
    ) -> None:
        """Converts class names and MATLAB labels to Python's convention.

        With `is_matlab_layout`, the call itself uses MATLAB's convention, so MATLAB labels are kept.
        """
        labels = self.arrays["labels"]
        with add_filename_to_errors(self.specs):
            if self.has_string_labels:
                labels = encode_string_labels(labels, self.get_distinct_labels(), class_names)
            elif (is_categorical or len(class_names or ()) == 2) and (
                match := encode_numbered_labels(labels, class_names, self.convention, self.ignore_index)
            ):
                labels, self.class_labels = match
            elif self.convention == "matlab" and not is_matlab_layout:
                labels = encode_matlab_labels(labels, is_categorical=is_categorical, class_count=class_count)
        self.arrays["labels"] = labels

    def apply_ignore_index(self) -> None:
        """Replaces `ignore_index` with the default, unless `encode_labels` has done so."""
        if self.class_labels is None:
            labels = self.arrays["labels"]
            self.arrays["labels"] = np.where(
                labels == self.ignore_index, np.int8(DEFAULT_IGNORE_INDEX), labels
            )

    def _reorder_columns(self, order: list[int]) -> None:
        self.arrays["scores"] = self.arrays["scores"].take(order, axis=1)
        self.columns, self.column_order = [(self.columns or [])[index] for index in order], order


@dataclass(frozen=True)
class InputArguments:
    """The command-line arguments that select and describe the input files.

    Attributes:
        arrays: "scores" and "labels", then optional arguments with a value per sample. Each is a
            `FILE[:name]`; an optional one may also be a list of numbers or None.
        head: The file of `--head` or `--init`.
        is_quiet: Whether to omit the reader's warnings, which every shard would repeat.
        class_arrays: The arguments with a value per class. Each is a file, a list of numbers or None.
    """

    arrays: Mapping[str, str | None]
    head: str | None
    convention: str | None
    table_options: TableOptions
    class_arrays: Mapping[str, str | None] = field(default_factory=dict)
    is_quiet: bool = False

    def read_head(self) -> Linear | None:
        return None if self.head is None else read_head(ArraySpec.parse(self.head))


def load_dataset(arguments: InputArguments, ignore_index: int | None, role: ArrayRole) -> Dataset:
    """Reads the arrays with a value per sample, aligned by row name, and prints the reader's warnings.

    Args:
        arguments: The files and the options for reading them.
        ignore_index: The value of `--ignore-index`.
        role: The role of the first array: class scores, attribute scores or features.

    Raises:
        InvalidInput: A file is unreadable or ambiguous, or it conflicts with `--convention`.
    """
    literals, specs = {}, {}
    for argument, text in arguments.arrays.items():
        if text is None:
            continue
        if argument not in ("scores", "labels") and (literal := _parse_numbers(text)) is not None:
            literals[argument] = literal
        else:
            specs[argument] = ArraySpec.parse(text)
    loaded_arrays = read_sample_arrays(specs, arguments.table_options, role)
    source = loaded_arrays["scores"]
    dataset = Dataset(
        source, arguments.table_options, arguments.convention, ignore_index, literals, columns=source.columns
    )
    for argument, loaded in loaded_arrays.items():
        dataset.add_array(argument, replace(loaded, warnings=[]) if arguments.is_quiet else loaded)
    if arguments.head is not None:
        dataset.specs["head"] = ArraySpec.parse(arguments.head)
    for argument, spec in dataset.specs.items():
        if argument in ("scores", "labels", "head") and spec.suffix == ".mat" and not dataset.convention:
            raise spec.build_error(
                "a .mat file requires --convention matlab (1-based labels) or --convention python (0-based)"
            )
    if labels := loaded_arrays.get("labels"):
        dataset.label_source, dataset.label_columns = labels, labels.columns
        _check_label_convention(dataset)
        if labels.array.dtype == bool and labels.spec.is_table:
            # One-hot labels must be floats.
            dataset.arrays["labels"] = labels.array.astype(np.float64)
    return dataset


def build_feature_role(head: Linear | None) -> ArrayRole:
    """Returns the role of the features for `head`, whose names select the columns of a table."""
    if head is None:
        return ArrayRole(is_features=True)
    return ArrayRole(is_features=True, class_names=head.class_names or (), feature_names=head.feature_names)


def is_categorical_loss(name: str, get_client: Callable[[], Client]) -> bool:
    """Whether the loss `name` takes one class per position. Raises `InvalidInput` if it is unknown."""
    if name.lower() in LOSSES:
        return LOSSES[name.lower()].categorical
    # The server's error also suggests the equivalents of other libraries' loss names.
    get_client().evaluate([[0.0, 0.0]], [[0.0, 1.0]], loss=name)
    raise build_unknown_name_error("loss", name, LOSSES)


@contextmanager
def add_filename_to_errors(specs: Mapping[str, ArraySpec]) -> Iterator[None]:
    """Prefixes an `InvalidInput` with the file of its `argument`, if `specs` has one."""
    try:
        yield
    except FileError:
        raise
    except InvalidInput as error:
        if (spec := specs.get(get_array_name(error))) is None:
            raise
        raise spec.build_error(str(error)) from error


def get_array_name(error: InvalidInput) -> str:
    """Returns the key of `error.argument` in `Dataset.arrays`."""
    argument = error.argument or ""
    return _ARGUMENT_SYNONYMS.get(argument, argument)


def _check_label_convention(dataset: Dataset) -> None:
    if dataset.convention == "matlab" and dataset.ignore_index is not None:
        raise InvalidInput(
            "--ignore-index requires --convention python. With matlab, the label 0 is ignored", "ignore_index"
        )
    if dataset.convention == "matlab" and dataset.arrays["labels"].dtype == bool:
        raise dataset.specs["labels"].build_error(
            "the labels are boolean, and --convention matlab would ignore every false. "
            "Save 2 * labels - 1 for attributes, or pass --convention python"
        )


def _parse_numbers(text: str) -> np.ndarray | None:
    """Parses a literal such as 0.5 or 1,2,0.5. Returns None for any other text."""
    try:
        return np.array([float(part) for part in text.split(",")]).squeeze()
    except ValueError:
        return None
