"""Implements `lossd eval`: adds up the results of its shards, and reports the sum."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lossd import Client, InvalidInput, Result, Teacher
from lossd._utils.reductions import compute_mean
from lossd_server.cli import plots
from lossd_server.cli.dataset import Dataset, InputArguments, is_categorical_loss
from lossd_server.cli.output import format_count, open_progress_bar, print_json, print_table, print_warning
from lossd_server.cli.report import get_class_fields, get_report_names, print_class_report
from lossd_server.cli.shard_evaluation import ShardEvaluation
from lossd_server.cli.shards import expand_shards
from lossd_server.cli.slices import ProgressCallback
from lossd_server.io.array_spec import ArraySpec, EmptyTableError, FileError
from lossd_server.io.column_checks import find_class_column_error
from lossd_server.io.head_file import read_head
from lossd_server.io.writer import MULTI_ARRAY_SUFFIXES, SINGLE_ARRAY_SUFFIXES, OutputFile, open_outputs

JSON_KEYS = (
    *("loss", "total", "weight", "count", "ignored", "metrics", "loss_name", "reduction", "metric_weight"),
    *("dzdx", "predictions", "penalty", "dzdw", "dzdb", "loss_options"),
)
"""The `Result` fields that `--json` prints. The list is part of the command's interface."""
_OPTION_BY_OUTPUT = {
    "dzdx": "gradient",
    "predictions": "predictions",
    "entropy": "entropy",
    "head_gradient": "head_gradient",
}


class Evaluation:
    """One run of `lossd eval`. It holds one shard in memory at a time.

    Attributes:
        columns: The column names of the first shard, which the others must have too.
        class_names: A name for each class or attribute, once a shard has been loaded.
        summary: Rows for the printed table that show how the files were interpreted.
    """

    def __init__(
        self,
        get_client: Callable[[], Client],
        arguments: InputArguments,
        options: dict[str, Any],
        teacher_file: str | None,
        teacher_softcap: float | None,
    ) -> None:
        self.get_client, self.options, self.shards = get_client, options, expand_shards(arguments)
        self.is_categorical = is_categorical_loss(options["loss"], get_client)
        if head := arguments.read_head():
            options["head"] = head
        if teacher_file and arguments.arrays["label_indices"]:
            raise InvalidInput("--teacher cannot be used with --label-indices", "teacher")
        if teacher_softcap is not None and not teacher_file:
            raise InvalidInput("--teacher-softcap requires --teacher", "teacher_softcap")
        self.teacher = (
            Teacher(None, read_head(ArraySpec.parse(teacher_file)), teacher_softcap) if teacher_file else None
        )
        texts = [arguments.head, teacher_file, *arguments.class_arrays.values()]
        texts += [text for shard in self.shards for text in shard.arrays.values()]
        self.input_specs = [ArraySpec.parse(text) for text in texts if text]
        self.columns: list[str] | None = None
        self.class_names: list[str] = []
        self.summary: list[tuple[str, Any]] = []
        self._distinct_labels: np.ndarray | None = None
        self._column_error: FileError | None = None
        self._label_encodings: set[bool] = set()

    def compute_result(self, output_paths: Mapping[str, Path | None], plot_path: Path | None) -> Result:
        """Writes the requested arrays and the plot, and returns the result without arrays."""
        self._check_outputs(output_paths)
        if plot_path:
            plots.check_matplotlib()
        self.options |= {option: True for output, option in _OPTION_BY_OUTPUT.items() if output_paths[output]}
        suffixes: dict[str, tuple[str, ...]] = dict.fromkeys(output_paths, SINGLE_ARRAY_SUFFIXES)
        suffixes |= {"head_gradient": MULTI_ARRAY_SUFFIXES, "plot": plots.PLOT_SUFFIXES}
        with open_outputs({**output_paths, "plot": plot_path}, suffixes, self.input_specs) as outputs:
            with open_progress_bar("eval") as on_progress:
                result = self._sum_shards(outputs, on_progress)
            if plot_path:
                plots.write_figure(outputs["plot"], plots.build_metric_panels(result, self.class_names))
        return result

    def print_result(self, result: Result, *, as_json: bool) -> None:
        if as_json:
            print_json(
                {key: getattr(result, key) for key in JSON_KEYS} | get_class_fields(result, self.class_names)
            )
            return
        title = result.loss_name if result.reduction == "none" else f"{result.loss_name} ({result.reduction})"
        rows = [(title, result.loss), ("penalty", result.penalty or None), *result.metrics.items()]
        rows += [(key, getattr(result, key)) for key in ("total", "weight", "count", "ignored")]
        print_table(rows + self.summary)
        print_class_report(result, self.class_names)

    def _check_outputs(self, paths: Mapping[str, Path | None]) -> None:
        reduction = self.options["reduction"]
        if len(self.shards) > 1 and (any(paths.values()) or reduction == "none"):
            raise InvalidInput(
                f"array outputs and --reduction none require one shard, got {len(self.shards)}"
            )
        if paths["loss"] and reduction != "none":
            raise InvalidInput(f"--losses requires --reduction none, got {reduction}", "reduction")
        if self.shards[0].arrays["dzdy"] and not (paths["dzdx"] or paths["head_gradient"]):
            raise InvalidInput("--dzdy requires --dzdx or --head-gradient", "dzdy")

    def _sum_shards(self, outputs: Mapping[str, OutputFile], on_progress: ProgressCallback) -> Result:
        total, shard_count = None, len(self.shards)
        for index, arguments in enumerate(self.shards):
            spec = ArraySpec.parse(arguments.arrays["scores"] or "")

            def report_progress(fraction: float, index: int = index) -> None:
                on_progress((index + fraction) / shard_count)

            try:
                result = self._evaluate_shard(arguments, outputs, report_progress)
            except EmptyTableError as error:
                if (total is None and index + 1 == shard_count) or error.path != spec.path:
                    raise
                print_warning(spec, "skipped the shard, which has no rows")
                continue
            total = result if total is None else total + result
            report_progress(1)
        if self._column_error:
            raise self._column_error
        assert total is not None
        if shard_count > 1 and "normalizer" in self.options:
            total.loss = compute_mean(total.total, self.options["normalizer"])
        return total

    def _evaluate_shard(
        self, arguments: InputArguments, outputs: Mapping[str, OutputFile], on_progress: ProgressCallback
    ) -> Result:
        shard = ShardEvaluation(
            arguments,
            self.options,
            self.teacher,
            self._check_class_columns,
            is_categorical=self.is_categorical,
        )
        if not self.class_names:
            self._describe_classes(shard)
        elif (shard.dataset.columns, shard.class_count) != (self.columns, len(self.class_names)):
            raise shard.dataset.specs["scores"].build_error(
                f"the classes are {format_count(shard.class_count, shard.dataset.columns)}, "
                f"but those of the first shard are {format_count(len(self.class_names), self.columns)}"
            )
        self._check_label_encoding(shard.dataset)
        if "plot" in outputs:
            shard.options["metrics"] = plots.add_plot_metrics(
                self.options["metrics"], shard.class_count, is_categorical=self.is_categorical
            )
        array_outputs = {name: output for name, output in outputs.items() if name != "plot"}
        return shard.compute_result(self.get_client(), array_outputs, on_progress)

    def _check_label_encoding(self, dataset: Dataset) -> None:
        """Under the header V1,V2,V3, the label 1 is V1, unless a label 0 shows that they are indices."""
        if dataset.label_source is None or dataset.label_source.array.dtype.kind == "U":
            return
        self._label_encodings.add(dataset.class_labels is None)
        if len(self._label_encodings) > 1:
            raise dataset.specs["labels"].build_error(
                "the labels of some shards match the numbers in the class names, but those of others do not. "
                "If all are 0-based class indices, pass --convention python"
            )

    def _describe_classes(self, shard: ShardEvaluation) -> None:
        dataset, has_head = shard.dataset, "head" in self.options
        self.columns = dataset.columns
        self.class_names = get_report_names(
            shard.class_names, shard.class_count, int(dataset.convention == "matlab")
        )
        if self.is_categorical:
            self.summary.append(("classes", format_count(shard.class_count, shard.class_names)))
        if dataset.columns and (has_head or not self.is_categorical):
            self.summary.append(
                (
                    "features" if has_head else "attributes",
                    format_count(len(dataset.columns), dataset.columns),
                )
            )
        if len(self.shards) > 1:
            self.summary.append(("shards", len(self.shards)))

    def _check_class_columns(self, dataset: Dataset) -> None:
        """The labels of all shards count as evidence, so with several shards the error is deferred."""
        if self._distinct_labels is not None and self._column_error is None:
            return
        first_label = int(dataset.convention == "matlab")
        labels = dataset.get_distinct_labels(len(dataset.source.inferred_columns) - 1 + first_label)
        self._distinct_labels = (
            labels if self._distinct_labels is None else np.union1d(self._distinct_labels, labels)
        )
        self._column_error = find_class_column_error(dataset.source, self._distinct_labels, first_label)
        if self._column_error and len(self.shards) == 1:
            raise self._column_error
