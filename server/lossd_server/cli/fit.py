"""`lossd fit`: trains a linear classifier on the features in a file."""

from pathlib import Path
from typing import Annotated

import typer

from lossd_server.cli import options as common
from lossd_server.cli.connection import Connection, add_connection_options
from lossd_server.cli.options import HEAD_PANEL, OUTPUT_PANEL, build_option

TRAINING_PANEL = "Training"


@add_connection_options
def run_fit(
    context: typer.Context,
    connection: Connection,
    features: Annotated[
        str, typer.Argument(metavar="FEATURES", help=f"One row per sample: {common.FORMATS}.")
    ],
    labels: common.Labels,
    out: Annotated[
        Path,
        build_option(OUTPUT_PANEL, "Write the head here, as in head.safetensors.", "--out", metavar="OUT"),
    ],
    validation: Annotated[
        tuple[str, str] | None,
        build_option(TRAINING_PANEL, "Held-out data, evaluated in each epoch.", metavar="FEATURES LABELS"),
    ] = None,
    epochs: Annotated[
        int | None, build_option(TRAINING_PANEL, "Selects SGD. By default, a solver runs until it converges.")
    ] = None,
    batch_size: Annotated[
        int | None, build_option(TRAINING_PANEL, "Selects SGD, with this batch size.")
    ] = None,
    learning_rate: Annotated[
        float | None, build_option(TRAINING_PANEL, "Selects SGD, with this constant learning rate.")
    ] = None,
    momentum: Annotated[
        float | None, build_option(TRAINING_PANEL, "In [0, 1). Default: chosen with the learning rate.")
    ] = None,
    seed: Annotated[int | None, build_option(TRAINING_PANEL, "The seed for shuffling. Default: 0.")] = None,
    loss: common.Loss = "softmaxlog",
    convention: common.Convention = None,
    ignore_index: common.IgnoreIndex = None,
    instance_weights: common.InstanceWeights = None,
    class_weights: common.ClassWeights = None,
    label_smoothing: common.LabelSmoothing = None,
    pos_weight: common.PosWeight = None,
    gamma: common.Gamma = None,
    alpha: common.Alpha = None,
    temperature: common.Temperature = None,
    softcap: common.Softcap = None,
    z_loss: common.ZLoss = None,
    margin: common.Margin = None,
    metrics: common.Metrics = None,
    top_k: common.TopK = None,
    threshold: common.Threshold = None,
    classes: Annotated[
        int | None, build_option(HEAD_PANEL, "The class count. Default: inferred from the labels.")
    ] = None,
    init: Annotated[str | None, build_option(HEAD_PANEL, "The initial head.", metavar="FILE")] = None,
    matmul_precision: common.MatmulPrecision = None,
    l1: common.L1 = None,
    l2: common.L2 = None,
    json: common.Json = False,
    plot: Annotated[
        Path | None,
        build_option(
            OUTPUT_PANEL,
            "Plot the learning curves, and those of --metrics: .png, .svg or .pdf.",
            metavar="OUT",
        ),
    ] = None,
    header: common.Header = None,
    index: common.Index = None,
    id_column: common.IdColumn = None,
    decimal: common.Decimal = None,
    pair_by: common.PairBy = None,
    device: common.Device = "auto",
) -> None:
    """Train a linear classifier on FEATURES and LABELS."""
    from lossd import FitOptions
    from lossd_server.cli.dataset import InputArguments
    from lossd_server.cli.training import Training

    options = common.get_scalar_options(context, FitOptions.__annotations__)
    metric_options = common.get_scalar_options(context, ("top_k", "threshold"))
    if metrics:
        metric_options["metrics"] = common.split_metric_names(metrics)
    files = {"scores": features, "labels": labels, "instance_weights": instance_weights}
    class_arrays = {"class_weights": class_weights, "pos_weight": pos_weight}
    arguments = InputArguments(files, init, convention, common.get_table_options(context), class_arrays)
    with common.create_client(connection, device) as client:
        training = Training(client, arguments, validation, options, metric_options)
        fit = training.fit_head(out, plot)
    training.print_result(fit, as_json=json)
