"""Loads and evaluates one set of files for `lossd eval`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lossd import Client, Result, Teacher
from lossd_server.cli.dataset import (
    Dataset,
    InputArguments,
    add_filename_to_errors,
    build_feature_role,
    load_dataset,
)
from lossd_server.cli.shapes import ScoreLayout, Shape
from lossd_server.cli.slices import ProgressCallback, SlicedCall
from lossd_server.io.alignment import find_permutation, match_class_names
from lossd_server.io.loaded_array import ArrayRole
from lossd_server.io.reader import is_vector
from lossd_server.io.writer import OutputFile


class ShardEvaluation:
    """The loaded arrays of one shard.

    Args:
        arguments: The shard's files.
        options: The options of `evaluate`, including `head`.
        teacher: The teacher, without its features.
        check_class_columns: Called for a table whose columns were taken as the classes.
        is_categorical: Whether the loss takes one class per position.

    Attributes:
        is_matlab_layout: Whether the scores are H×W×D×N and the call uses MATLAB's convention. For a
            matrix of scores, or features, MATLAB labels are converted to Python's convention instead.
        class_names: The names of the classes or attributes, if a file has them.
    """

    def __init__(
        self,
        arguments: InputArguments,
        options: Mapping[str, Any],
        teacher: Teacher | None,
        check_class_columns: Callable[[Dataset], None],
        *,
        is_categorical: bool,
    ) -> None:
        self.options = options = dict(options)
        self.teacher, self.is_categorical = teacher, is_categorical
        head = options.get("head")
        has_class_columns = is_categorical and head is None
        role = build_feature_role(head) if head else ArrayRole(has_class_columns=has_class_columns)
        self.dataset = dataset = load_dataset(arguments, options.get("ignore_index"), role)
        has_label_vectors = teacher is not None or "label_indices" in dataset.arrays
        shape, label_shape = dataset.arrays["scores"].shape, dataset.arrays["labels"].shape
        is_matrix = has_class_columns and len(shape) == 2 and is_vector(label_shape) and label_shape != shape
        self.is_matlab_layout = dataset.convention == "matlab" and head is None and not is_matrix
        if self.is_matlab_layout:
            options["convention"] = "matlab"
        elif head is not None:
            dataset.align_columns(head.feature_names, head.class_names)
        elif dataset.convention == "matlab" and "class_axis" not in options:
            options["class_axis"] = self._infer_class_axis()
        has_column_names = options.get("class_axis", 1) in (1, -1)
        if is_matrix and has_column_names and not has_label_vectors:
            if dataset.source.inferred_columns:
                check_class_columns(dataset)
            if not dataset.has_string_labels:
                dataset.sort_class_columns()

        with add_filename_to_errors(dataset.specs):
            layout = ScoreLayout.from_call(shape, shape[:-1], options, is_categorical)
        self.class_count, self.class_names = layout.class_count, head and head.class_names
        if head is None and has_column_names and len(dataset.columns or ()) == self.class_count:
            self.class_names = dataset.columns
        if has_label_vectors:
            self._prepare_label_vectors()
        else:
            self._prepare_labels(layout)
        attribute_names = self.class_names and self.class_names[-self.class_count :]
        dataset.load_class_arrays(arguments.class_arrays, self.class_count, attribute_names)
        pos_weight = dataset.arrays.get("pos_weight")
        if pos_weight is not None and pos_weight.shape == (self.class_count,) and not head and len(shape) > 2:
            # The server infers the axis from the shape, which differs between slices.
            sizes = [-1 if axis == layout.attribute_axis else 1 for axis in range(len(layout.shape))]
            dataset.arrays["pos_weight"] = pos_weight.reshape(sizes)

    def compute_result(
        self, client: Client, outputs: Mapping[str, OutputFile], on_progress: ProgressCallback
    ) -> Result:
        """Writes the requested arrays to `outputs`, and returns the result without them."""
        call = self._build_call()

        def allocate_output(name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
            if name not in outputs:
                return np.empty(shape, dtype)
            return outputs[name].allocate(shape, dtype, fortran=np.isfortran(call.arrays["scores"]))

        with add_filename_to_errors(self.dataset.specs):
            result = call.evaluate(client, allocate_output, on_progress)
        self._decode_outputs(result)
        for name, output in outputs.items():
            keys = ("dzdw", "dzdb") if name == "head_gradient" else (name,)
            output.write({key: array for key in keys if (array := getattr(result, key)) is not None})
        loss = None if "loss" in outputs else result.loss
        return replace(result, loss=loss, dzdx=None, predictions=None, entropy=None, dzdw=None, dzdb=None)

    def _prepare_labels(self, layout: ScoreLayout) -> None:
        dataset = self.dataset
        # The header of attribute scores does not name their labels.
        class_names = self.class_names if self.is_categorical or "head" in self.options else None
        if class_names and dataset.has_string_labels:
            self.class_names = match_class_names(class_names, dataset.get_distinct_labels().tolist())
        dataset.reshape_vectors(layout.result_shape, is_matlab_layout=self.is_matlab_layout)
        dataset.encode_labels(
            class_names,
            self.class_count,
            is_categorical=self.is_categorical,
            is_matlab_layout=self.is_matlab_layout,
        )
        if dataset.class_labels is not None:
            self.options.pop("ignore_index", None)

    def _prepare_label_vectors(self) -> None:
        arrays = self.dataset.arrays
        for name in ("instance_weights", "dzdy"):
            if name in arrays and arrays["scores"].ndim == 2:
                arrays[name] = arrays[name].squeeze()
        feature_names = getattr(self.teacher and self.teacher.head, "feature_names", None)
        if order := find_permutation(self.dataset.label_columns, feature_names):
            arrays["labels"] = arrays["labels"][:, order]

    def _build_call(self) -> SlicedCall:
        arrays, options = dict(self.dataset.arrays), dict(self.options)
        # These are the same for every slice.
        for name in ("class_weights", "pos_weight", "instance_weights", "dzdy"):
            if name in arrays and (name in ("class_weights", "pos_weight") or arrays[name].size <= 1):
                options[name] = arrays.pop(name)
        layout = ScoreLayout.from_call(
            arrays["scores"].shape, arrays["labels"].shape, options, self.is_categorical
        )
        return SlicedCall(arrays, options, layout, self.teacher)

    def _decode_outputs(self, result: Result) -> None:
        """Converts, in place, the predictions to the file's labels and `dzdx` to the file's column order."""
        dataset = self.dataset
        if result.predictions is not None:
            if dataset.class_labels is not None:
                result.predictions[...] = dataset.class_labels[result.predictions]
            elif dataset.convention == "matlab" and not self.is_matlab_layout:
                result.predictions += 1
        if result.dzdx is not None and dataset.column_order:
            result.dzdx[...] = result.dzdx[:, np.argsort(dataset.column_order)]

    def _infer_class_axis(self) -> int:
        """Returns the class axis of a MATLAB matrix, N×D or D×N, from the number of labels."""
        dataset = self.dataset
        (row_count, column_count), label_count = dataset.arrays["scores"].shape, dataset.arrays["labels"].size
        # Class names in the header, or a label column in the same table, imply one row per sample.
        is_one_table = bool(dataset.columns) and dataset.specs["scores"].path == dataset.specs["labels"].path
        if row_count == column_count == label_count > 1 and not (is_one_table or dataset.has_string_labels):
            raise dataset.specs["scores"].build_error(
                f"the class axis of a {row_count}×{column_count} matrix is ambiguous. "
                "Pass --class-axis 1 for N×D (one row per sample) or --class-axis 0 for D×N"
            )
        return 0 if label_count == column_count != row_count else 1
