"""`lossd eval`: the loss of the scores in a file."""

from pathlib import Path
from typing import Annotated

import typer

from lossd_server.cli import options as common
from lossd_server.cli.connection import Connection, add_connection_options
from lossd_server.cli.options import LOSS_PANEL, OUTPUT_PANEL, build_option

DISTILLATION_PANEL = "Distillation"


@add_connection_options
def run_eval(
    context: typer.Context,
    connection: Connection,
    scores: Annotated[
        str, typer.Argument(metavar="SCORES", help=f"Logits, or features for --head: {common.FORMATS}.")
    ],
    labels: common.Labels,
    loss: common.Loss = "softmaxlog",
    convention: common.Convention = None,
    metrics: common.Metrics = None,
    reduction: Annotated[
        str | None,
        build_option(LOSS_PANEL, "Default: mean, or sum for MATLAB's convention.", metavar="mean|sum|none"),
    ] = None,
    normalizer: Annotated[float | None, build_option(LOSS_PANEL, "Replaces the mean's denominator.")] = None,
    class_axis: common.ClassAxis = None,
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
    top_k: common.TopK = None,
    threshold: common.Threshold = None,
    margin: common.Margin = None,
    dzdy: Annotated[
        str | None,
        build_option(
            LOSS_PANEL, "Multiplies the gradient: a number, or one for each position.", metavar="FILE"
        ),
    ] = None,
    label_indices: Annotated[
        str | None,
        build_option(DISTILLATION_PANEL, "The K classes whose probabilities LABELS holds.", metavar="FILE"),
    ] = None,
    teacher: Annotated[
        str | None,
        build_option(DISTILLATION_PANEL, "A teacher's head. LABELS then holds its features.", metavar="FILE"),
    ] = None,
    teacher_softcap: Annotated[
        float | None, build_option(DISTILLATION_PANEL, "The teacher's own --softcap.", metavar="C")
    ] = None,
    head: common.Head = None,
    matmul_precision: common.MatmulPrecision = None,
    l1: common.L1 = None,
    l2: common.L2 = None,
    json: common.Json = False,
    dzdx: Annotated[
        Path | None, build_option(OUTPUT_PANEL, "Write the gradient here.", metavar="OUT")
    ] = None,
    predictions: Annotated[
        Path | None, build_option(OUTPUT_PANEL, "Write the predicted classes here.", metavar="OUT")
    ] = None,
    losses: Annotated[
        Path | None, build_option(OUTPUT_PANEL, "Write each position's loss here.", metavar="OUT")
    ] = None,
    entropy: Annotated[
        Path | None, build_option(OUTPUT_PANEL, "Write each position's entropy here.", metavar="OUT")
    ] = None,
    plot: Annotated[
        Path | None,
        build_option(
            OUTPUT_PANEL,
            "Plot the confusion matrix and the metrics' curves: .png, .svg or .pdf.",
            metavar="OUT",
        ),
    ] = None,
    head_gradient: Annotated[
        Path | None, build_option(OUTPUT_PANEL, "Write dzdw and dzdb here.", metavar="OUT")
    ] = None,
    header: common.Header = None,
    index: common.Index = None,
    id_column: common.IdColumn = None,
    decimal: common.Decimal = None,
    pair_by: common.PairBy = None,
    device: common.Device = "auto",
) -> None:
    """Compute the loss of SCORES for LABELS, and on request its gradient and metrics.

    Quoted patterns select many shards, as in 'scores-*.npy' 'labels-*.npy'.
    """
    from lossd import InvalidInput, Options
    from lossd_server.cli.dataset import InputArguments
    from lossd_server.cli.evaluation import Evaluation

    if context.args:
        raise InvalidInput(
            f"got {len(context.args) + 2} files, expected SCORES and LABELS. "
            "For many shards, quote two patterns, as in 'scores-*.npy' 'labels-*.npy'"
        )
    options = common.get_scalar_options(context, Options.__annotations__)
    options["reduction"] = reduction or ("none" if losses else "sum" if convention == "matlab" else "mean")
    options["metrics"] = common.split_metric_names(metrics)
    files = {"scores": scores, "labels": labels, "instance_weights": instance_weights, "dzdy": dzdy}
    arguments = InputArguments(
        files | {"label_indices": label_indices},
        head,
        convention,
        common.get_table_options(context),
        {"class_weights": class_weights, "pos_weight": pos_weight},
    )
    outputs = {"dzdx": dzdx, "predictions": predictions, "loss": losses, "entropy": entropy}
    with common.open_client_in_background(connection, device) as get_client:
        evaluation = Evaluation(get_client, arguments, options, teacher, teacher_softcap)
        result = evaluation.compute_result(outputs | {"head_gradient": head_gradient}, plot)
    evaluation.print_result(result, as_json=json)
