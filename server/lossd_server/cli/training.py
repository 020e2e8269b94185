"""Implements `lossd fit`: loads the inputs, calls `fit`, and writes the head and the learning curves."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from lossd import Client, ConvergenceWarning, Epoch, Fit, InvalidInput, Linear, Result
from lossd_server.cli import plots
from lossd_server.cli.classes import check_classes, infer_class_names
from lossd_server.cli.dataset import (
    InputArguments,
    add_filename_to_errors,
    build_feature_role,
    is_categorical_loss,
    load_dataset,
)
from lossd_server.cli.labels import DEFAULT_IGNORE_INDEX
from lossd_server.cli.output import (
    create_throttled_logger,
    format_count,
    is_stderr_tty,
    print_json,
    print_table,
    print_warning,
)
from lossd_server.cli.report import get_class_fields, get_report_names, print_class_report
from lossd_server.io.array_spec import ArraySpec
from lossd_server.io.column_checks import check_label_leakage
from lossd_server.io.head_file import write_head
from lossd_server.io.writer import MULTI_ARRAY_SUFFIXES, open_outputs

METRIC_OPTION_NAMES = (
    "loss",
    "ignore_index",
    "margin",
    "gamma",
    "alpha",
    "temperature",
    "softcap",
    "matmul_precision",
)
"""The options of `fit` that also apply to the metrics."""


class Training:
    """The loaded inputs of `lossd fit`.

    Attributes:
        specs: The file of each argument of `Client.fit`.
        is_one_based: Whether the labels are MATLAB's class numbers, which the saved head must record.
    """

    def __init__(
        self,
        client: Client,
        arguments: InputArguments,
        validation: tuple[str, str] | None,
        options: dict[str, Any],
        metric_options: dict[str, Any],
    ) -> None:
        if metric_options and (validation is None or "metrics" not in metric_options):
            raise InvalidInput(
                "--metrics requires --validation, and --top-k and --threshold require --metrics", "metrics"
            )
        self.client, self.options, self.metric_options = client, options, metric_options
        self.validation_result: Result | None = None
        self.is_categorical = is_categorical = is_categorical_loss(options["loss"], lambda: client)
        ignore_index = options.get("ignore_index")
        self.specs: dict[str, ArraySpec] = {}
        if head := arguments.read_head():
            options["init"] = head
        role = build_feature_role(head)
        self.train = train = load_dataset(arguments, ignore_index, role)
        check_label_leakage(train.source, train.arrays["labels"])
        self.feature_names = role.feature_names or train.columns
        self.class_names = infer_class_names(
            train, head, options.get("classes"), is_categorical=is_categorical
        )
        datasets = [train]
        if validation is not None:
            files = {"scores": validation[0], "labels": validation[1]}
            role = replace(role, class_names=self.class_names or (), feature_names=self.feature_names)
            held_out = load_dataset(replace(arguments, arrays=files), ignore_index, role)
            datasets.append(held_out)
            self.specs["validation_features"] = held_out.specs["scores"]
            self.specs["validation_labels"] = held_out.specs["labels"]
        for dataset in datasets:
            dataset.align_columns(self.feature_names, self.class_names)
            dataset.reshape_vectors(dataset.arrays["scores"].shape[:1])
            dataset.encode_labels(self.class_names, options.get("classes"), is_categorical=is_categorical)
        if ignore_index is not None and any(dataset.class_labels is not None for dataset in datasets):
            # Matching labels to classes applied it, and one call has one `ignore_index` for both datasets.
            del options["ignore_index"]
            for dataset in datasets:
                dataset.apply_ignore_index()
        if validation is not None:
            options["validation"] = held_out.arrays["scores"], held_out.arrays["labels"]

        self.is_one_based = arguments.convention == "matlab" and is_categorical and not self.class_names
        if self.class_names and is_categorical:
            options.setdefault("classes", len(self.class_names))
        labels, ignored_label = train.arrays["labels"], options.get("ignore_index", DEFAULT_IGNORE_INDEX)
        self.class_count = labels.shape[-1] if labels.ndim > 1 else 1
        if is_categorical and labels.ndim == 1:
            largest_label = labels[np.isfinite(labels) & (labels != ignored_label)].max(initial=0)
            self.class_count = len(head.weight) if head else options.get("classes") or int(largest_label) + 1
        check_classes(train, self.class_names, ignored_label, self.class_count if is_categorical else 2)
        train.load_class_arrays(arguments.class_arrays, self.class_count, self.class_names)
        self.specs |= train.specs | ({"init": train.specs["head"]} if head else {})

    def fit_head(self, head_path: Path, plot_path: Path | None) -> Fit:
        """Trains the head, evaluates the metrics, and writes the head and the optional plot."""
        if plot_path:
            plots.check_matplotlib()
        if self.metric_options:
            self._prepare_metrics(has_plot=plot_path is not None)
        options: dict[str, Any] = self.options | self.train.arrays
        features, labels = options.pop("scores"), options.pop("labels")
        paths = {"head": head_path, "plot": plot_path}
        suffixes = {"head": self._get_head_suffixes(), "plot": plots.PLOT_SUFFIXES}
        with open_outputs(paths, suffixes, self.specs.values()) as outputs:
            with add_filename_to_errors(self.specs), warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                fit = self.client.fit(features, labels, progress=_create_progress_option(), **options)
            head = self._attach_names(fit.head)
            write_head(outputs["head"], head)
            if self.metric_options:
                self.validation_result = self._evaluate_metrics(head, *options["validation"])
            if plot_path:
                panels = plots.build_history_panels(fit.history)
                if self.validation_result:
                    panels += plots.build_metric_panels(self.validation_result, self._get_report_names(head))
                plots.write_figure(outputs["plot"], panels)
        return replace(fit, head=head)

    def print_result(self, fit: Fit, *, as_json: bool) -> None:
        head, result, last_epoch = fit.head, self.validation_result, fit.history[-1]._asdict()
        # SGD has no convergence test.
        converged = None if self.options.keys() & {"epochs", "batch_size", "learning_rate"} else fit.converged
        if converged is False:
            print_warning(self.specs["scores"], "the fit did not converge. A larger --l2 makes it easier")
        if as_json:
            fields = {**last_epoch, "classes": head.class_names, "features": head.feature_names}
            fields |= {"history": [epoch._asdict() for epoch in fit.history], "converged": converged}
            if result:
                fields["validation"] = {"metrics": result.metrics} | get_class_fields(
                    result, self._get_report_names(head)
                )
            print_json(fields)
            return
        class_count, feature_count = head.weight.shape
        print_table(
            [
                ("classes", format_count(max(class_count, len(head.class_names or ())), head.class_names)),
                ("features", format_count(feature_count, head.feature_names)),
                ("epochs", len(fit.history)),
                ("converged", {True: "yes", False: "no", None: None}[converged]),
                *((name.replace("_", " "), value) for name, value in last_epoch.items()),
                *(
                    (f"validation {name}", value)
                    for name, value in (result.metrics if result else {}).items()
                ),
            ]
        )
        if result:
            print_class_report(result, self._get_report_names(head))

    def _prepare_metrics(self, *, has_plot: bool) -> None:
        """Tries the metrics on one row, so that an invalid one fails before the training and not after it."""
        if has_plot:
            self.metric_options["metrics"] = plots.add_plot_metrics(
                self.metric_options["metrics"], self.class_count, is_categorical=self.is_categorical
            )
        labels = np.zeros((1,) if self.is_categorical else (1, self.class_count), int)
        self._evaluate_metrics(Linear(np.zeros((self.class_count, 1))), np.zeros((1, 1)), labels)

    def _evaluate_metrics(self, head: Linear, features: np.ndarray, labels: np.ndarray) -> Result:
        options = {name: self.options[name] for name in METRIC_OPTION_NAMES if name in self.options}
        return self.client.evaluate(features, labels, head=head, **options, **self.metric_options)

    def _attach_names(self, head: Linear) -> Linear:
        """Rows that `--classes` adds to named classes are named too."""
        names, row_count = self.class_names, len(head.weight)
        if self.is_one_based:
            names = [str(index + 1) for index in range(row_count)]
        elif names:
            names = names + [f"unused_{index}" for index in range(len(names), row_count)]
        return Linear(head.weight, head.bias, names, self.feature_names)

    def _get_report_names(self, head: Linear) -> list[str]:
        return get_report_names(head.class_names, len(head.weight))

    def _get_head_suffixes(self) -> tuple[str, ...]:
        """Returns the formats that preserve the mapping from labels to classes."""
        if self.class_names:
            return (".safetensors",)
        # A .mat head stores no names, but reading it requires --convention.
        return (".safetensors", ".mat") if self.is_one_based else MULTI_ARRAY_SUFFIXES


def _create_progress_option() -> bool | Callable[[Epoch], None]:
    """Returns the `progress` argument of `Client.fit`: a bar on a terminal, and otherwise log lines."""
    if is_stderr_tty():
        return True
    log_message, epoch_numbers = create_throttled_logger(), count(1)
    return lambda epoch: log_message(f"epoch {next(epoch_numbers)}, loss {epoch.loss:.4g}")
