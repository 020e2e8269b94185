"""Implements `lossd predict`: loads the input, calls `predict` on slices of it, and writes the output."""

import sys
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lossd import Client, InvalidInput, Linear, Prediction
from lossd_server.cli.dataset import InputArguments, add_filename_to_errors, build_feature_role, load_dataset
from lossd_server.cli.output import open_progress_bar
from lossd_server.cli.report import get_report_names
from lossd_server.cli.slices import SLICE_BYTES
from lossd_server.io.alignment import map_labels_to_indices, strip_shared_affix
from lossd_server.io.column_checks import find_class_column_error
from lossd_server.io.loaded_array import ArrayRole
from lossd_server.io.memory_map import copy_slice, load_slice, release_pages
from lossd_server.io.writer import SINGLE_ARRAY_SUFFIXES, TABLE_SUFFIXES, OutputFile, open_outputs


class Predictor:
    """The loaded input of `lossd predict`.

    Attributes:
        scores: The scores or features, with the samples on the first axis and the classes on the last.
        class_axis: The axis of the file that was moved to the end.
        class_names: The name of each class, or None if classes are numbers from `first_label`.
    """

    def __init__(self, client: Client, arguments: InputArguments, options: dict[str, Any]) -> None:
        self.client, self.options = client, options
        head, is_multi_label = arguments.read_head(), options.get("loss", "").lower() == "logistic"
        role = build_feature_role(head) if head else ArrayRole(has_class_columns=not is_multi_label)
        self.dataset = dataset = load_dataset(arguments, None, role)
        self.first_label = int(dataset.convention == "matlab")
        if head is not None:
            dataset.align_columns(head.feature_names, None)
            if "class_axis" in options:
                raise InvalidInput("--class-axis cannot be used with --head", "class_axis")
        elif options.get("class_axis", 1) in (1, -1):
            if not is_multi_label and (error := find_class_column_error(dataset.source, np.empty(0), 0)):
                raise error
            dataset.sort_class_columns()

        scores = dataset.arrays["scores"]
        if scores.ndim < 2:
            scores = scores.reshape((-1, 1) if is_multi_label and head is None else (1, -1))
        default_axis = 2 if self.first_label and scores.ndim > 2 else 1
        self.class_axis = -1 if head else options.pop("class_axis", default_axis)
        if not -scores.ndim <= self.class_axis < scores.ndim:
            raise dataset.specs["scores"].build_error(
                f"--class-axis is {self.class_axis}, but the scores have shape {scores.shape}"
            )
        self.scores = np.moveaxis(scores, self.class_axis, -1)
        self.class_names = head.class_names if head else self._infer_class_names()
        self.class_count = len(head.weight) if head else self.scores.shape[-1]
        if self.class_count == 1:
            head = self._convert_binary_head(head or Linear(np.ones((1, 1), scores.dtype)))
        if head is None:
            options["class_axis"] = -1
        else:
            options["head"] = head

    def write_predictions(self, path: Path | None) -> None:
        """Writes a table or arrays, as the suffix of `path` selects, or else CSV to stdout."""
        if path is None:
            self._write_table(sys.stdout.buffer, ".csv")
            return
        with open_outputs(
            {"out": path}, {"out": SINGLE_ARRAY_SUFFIXES}, self.dataset.specs.values()
        ) as outputs:
            output = outputs["out"]
            if output.spec.suffix not in TABLE_SUFFIXES:
                self._write_arrays(output)
                return
            with output.spec.wrap_errors("write the file"), output.temporary_path.open("wb") as file:
                self._write_table(file, output.spec.suffix)

    def _infer_class_names(self) -> list[str] | None:
        """Returns the header without its prefix: cat for prob_cat, and 3 for p3."""
        columns = self.dataset.columns
        if not columns or self.class_axis not in (1, -1) or len(columns) == 1:
            return None
        labels = map_labels_to_indices(columns)
        is_numbered = len(labels) == len(columns) and all(any(map(str.isdigit, name)) for name in columns)
        return list(map(str, labels)) if is_numbered else strip_shared_affix(columns)

    def _convert_binary_head(self, head: Linear) -> Linear:
        """Adds a score of 0 for the negative class, since softmax(0, x) is (1 − sigmoid(x), sigmoid(x))."""
        self.class_count = 2
        if self.options.get("loss", "").lower() == "logistic":
            del self.options["loss"]
        if self.class_names and len(self.class_names) == 1:
            self.class_names = [f"not {self.class_names[0]}", *self.class_names]
        if self.first_label and not self.class_names:
            self.class_names = ["-1", "1"]
        bias = None if head.bias is None else np.pad(head.bias, (1, 0))
        return Linear(np.pad(head.weight, ((1, 0), (0, 0))), bias)

    def _iterate_predictions(self) -> Iterator[tuple[slice, Prediction]]:
        """Yields at least one slice of the samples, with its prediction."""
        sample_count, *position_shape, width = self.scores.shape
        output_width = self.class_count if self.options["probabilities"] else self.options.get("top_k", 1)
        sample_bytes = prod(position_shape) * (width * self.scores.itemsize + 16 * max(output_width, 1))
        step = max(SLICE_BYTES // max(sample_bytes, 1), 1)
        with open_progress_bar("predict") as on_progress:
            for start in range(0, max(sample_count, 1), step):
                rows = slice(start, min(start + step, sample_count))
                with add_filename_to_errors(self.dataset.specs):
                    prediction = self.client.predict(load_slice(self.scores[rows]), **self.options)
                release_pages(self.scores[rows])
                self._check_defined(prediction, start)
                yield rows, prediction
                on_progress(rows.stop / max(sample_count, 1))

    def _check_defined(self, prediction: Prediction, start: int) -> None:
        """A class name in the output would hide a NaN."""
        if len(indices := np.argwhere(np.isnan(prediction.log_probabilities))):
            raise self.dataset.specs["scores"].build_error(
                f"the sample at index {start + indices[0][0]} has no prediction: its probabilities are NaN"
            )

    def _write_table(self, file: BinaryIO, suffix: str) -> None:
        from lossd_server.io.table.writer import create_name_array, select_id_columns, write_table

        if self.scores.ndim > 2:
            raise self.dataset.specs["scores"].build_error(
                f"a table cannot store predictions of shape {self.scores.shape[:-1]}. Use .npy or .npz"
            )
        names = get_report_names(self.class_names, self.class_count, self.first_label)
        name_array = create_name_array(names)
        ids = select_id_columns(self.dataset.source.ids)

        def build_columns(rows: slice, prediction: Prediction) -> Iterator[tuple[str, Any]]:
            yield from ((name, values[rows]) for name, values in ids)
            for rank, indices in enumerate(prediction.indices.T):
                ending = f"_{rank + 1}" if rank else ""
                yield f"prediction{ending}", name_array.take(indices)
                if "top_k" in self.options:
                    yield f"probability{ending}", np.exp(prediction.log_probabilities[:, rank])
            if prediction.entropy is not None:
                yield "entropy", prediction.entropy
            if prediction.probabilities is not None:
                yield from zip((f"prob_{name}" for name in names), prediction.probabilities.T, strict=True)

        write_table(file, suffix, (list(build_columns(*part)) for part in self._iterate_predictions()))

    def _write_arrays(self, output: OutputFile) -> None:
        """A `.npy` holds one array: the probabilities if they are requested, and otherwise the indices."""
        names = ["indices", "log_probabilities", *filter(self.options.get, ("entropy", "probabilities"))]
        if output.spec.suffix == ".npy":
            if self.options["entropy"] or (self.options["probabilities"] and "top_k" in self.options):
                raise output.spec.build_error("a .npy file holds one array. Use .npz")
            names = ["probabilities" if self.options["probabilities"] else "indices"]
        arrays: dict[str, np.ndarray] = {}
        for rows, prediction in self._iterate_predictions():
            for name in names:
                part = (
                    prediction.indices + self.first_label if name == "indices" else getattr(prediction, name)
                )
                # The probabilities keep the axes of the file.
                axis = self.class_axis if name == "probabilities" else -1
                if name not in arrays:
                    template = np.broadcast_to(0, (len(self.scores), *part.shape[1:]))
                    arrays[name] = output.allocate(
                        np.moveaxis(template, -1, axis).shape, part.dtype, fortran=False
                    )
                copy_slice(np.moveaxis(arrays[name], axis, -1)[rows], part)
        output.write(arrays)
