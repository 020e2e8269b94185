"""Draws learning curves and metrics. Matplotlib is optional, and imported on first use."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from math import ceil
from typing import Any

import numpy as np

from lossd import Epoch, InvalidInput, Result
from lossd_server.io.array_spec import escape_unprintable
from lossd_server.io.writer import OutputFile

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_CONFUSION_CLASSES = 4096
MAX_ANNOTATED_CLASSES = 12
MAX_NAMED_CLASSES = 40
MAX_CURVE_COUNT = 10
CURVE_RESOLUTION = 1000

type Panel = Callable[[Any], None]
"""Draws on a Matplotlib `Axes`."""


def check_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise InvalidInput("--plot requires Matplotlib: pip install matplotlib", "plot")


def add_plot_metrics(metrics: Sequence[str], class_count: int, *, is_categorical: bool) -> list[str]:
    """Returns `metrics` and those that `build_metric_panels` draws."""
    required = ["auroc", "average_precision"]
    if is_categorical:
        required += ["ece", "confusion"] if class_count <= MAX_CONFUSION_CLASSES else ["ece"]
    return list(dict.fromkeys([*map(str.lower, metrics), *required]))


def build_history_panels(history: list[Epoch]) -> list[Panel]:
    return [partial(_draw_learning_curves, history, metric) for metric in ("loss", "error")]


def build_metric_panels(result: Result, class_names: Sequence[str]) -> list[Panel]:
    names = [escape_unprintable(f"{name:.24}") for name in class_names]
    panels: list[Panel] = []
    if result.confusion_matrix is not None:
        panels.append(partial(_draw_confusion_matrix, result.confusion_matrix, names))
    if "ece" in result.metrics:
        panels.append(partial(_draw_reliability_diagram, result))
    return panels + [
        partial(_draw_curves, result, names, metric) for metric in ("auroc", "average_precision")
    ]


def write_figure(output: OutputFile, panels: list[Panel]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    row_count = ceil(len(panels) / 2)
    # A class name with dollar signs is text, and not a formula.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=(11, 4.5 * row_count), layout="constrained")
        for number, draw_panel in enumerate(panels, 1):
            draw_panel(figure.add_subplot(row_count, 2, number))
        with output.spec.wrap_errors("write the file"):
            figure.savefig(output.temporary_path, dpi=150)


def _draw_learning_curves(history: list[Epoch], metric: str, axes: Any) -> None:
    for label, name in (("training", metric), ("validation", f"validation_{metric}")):
        values = [getattr(epoch, name) for epoch in history]
        if values[0] is not None:
            axes.plot(range(1, len(values) + 1), values, marker="o", markevery=[-1], label=label)
    axes.set(xlabel="epoch", ylabel=metric)
    axes.locator_params("x", integer=True)
    axes.legend()


def _draw_confusion_matrix(matrix: np.ndarray, names: list[str], axes: Any) -> None:
    """Each row is colored by its own fractions, so that rare classes are visible."""
    totals = matrix.sum(axis=1, keepdims=True)
    fractions = matrix / np.where(totals > 0, totals, 1)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.figure.colorbar(image, label="fraction of the label")
    axes.set(title="Confusion matrix", xlabel="prediction", ylabel="label")
    if len(names) <= MAX_NAMED_CLASSES:
        size = min(10, 240 / len(names))
        axes.set_xticks(
            range(len(names)), names, fontsize=size, rotation=45, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(range(len(names)), names, fontsize=size)
    if len(names) <= MAX_ANNOTATED_CLASSES:
        for (row, column), count in np.ndenumerate(matrix):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, f"{count:.5g}", ha="center", va="center", color=color, fontsize=7)


def _draw_reliability_diagram(result: Result, axes: Any) -> None:
    assert result.statistics is not None
    confidence, accuracy, weight = result.statistics.compute_reliability_curve()
    centers = (np.arange(len(weight)) + 0.5) / len(weight)
    axes.bar(
        centers, weight / (weight.sum() or 1), 0.9 / len(weight), color="0.85", label="fraction of samples"
    )
    axes.plot([0, 1], [0, 1], ":", color="gray")
    axes.plot(confidence[weight > 0], accuracy[weight > 0], marker="o", label="accuracy")
    axes.set(title=f"Reliability diagram (ECE {result.metrics['ece']:.3f})", xlabel="confidence")
    axes.legend(loc="upper left")


def _draw_curves(result: Result, names: list[str], metric: str, axes: Any) -> None:
    """Draws the ROC or precision-recall curves of the classes that have the lowest `metric`."""
    assert result.statistics is not None
    values, is_roc = result.per_class[metric], metric == "auroc"
    defined_count = np.count_nonzero(~np.isnan(values))
    classes = np.sort(values.argsort()[: min(defined_count, MAX_CURVE_COUNT)]).tolist()
    lines = []
    for index in classes:
        if is_roc:
            x, y = result.statistics.compute_roc_curve(index)
        else:
            y, x = result.statistics.compute_precision_recall_curve(index)
            x, y = np.r_[0, x], np.r_[y[:1], y]
        # Keep the points at which the curve enters another cell of a grid, and their predecessors.
        is_step = np.diff(np.floor(np.stack([x, y]) * CURVE_RESOLUTION)).any(axis=0)
        is_kept = np.r_[True, is_step] | np.r_[is_step, True]
        lines += axes.plot(x[is_kept], y[is_kept], drawstyle="default" if is_roc else "steps-pre")
    title = "ROC curves" if is_roc else "Precision-recall curves"
    xlabel, ylabel = ("false positive rate", "true positive rate") if is_roc else ("recall", "precision")
    axes.set(title=f"{title} (mean {result.metrics[metric]:.3f})", xlabel=xlabel, ylabel=ylabel)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if lines:
        labels = [f"{names[index]} ({values[index]:.3f})" for index in classes]
        subset = f"the {len(lines)} worst classes" if defined_count > len(lines) else None
        axes.legend(lines, labels, title=subset, fontsize=8, loc="lower right" if is_roc else "lower left")
