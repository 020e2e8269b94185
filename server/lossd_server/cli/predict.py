"""`lossd predict`: the classes of the samples in a file."""

from pathlib import Path
from typing import Annotated

import typer

from lossd_server.cli import options as common
from lossd_server.cli.connection import Connection, add_connection_options
from lossd_server.cli.options import LOSS_PANEL, OUTPUT_PANEL, build_option


@add_connection_options
def run_predict(
    context: typer.Context,
    connection: Connection,
    scores: Annotated[
        str, typer.Argument(metavar="FILE", help=f"Features for --head, or logits: {common.FORMATS}.")
    ],
    head: common.Head = None,
    out: Annotated[
        Path | None,
        build_option(
            OUTPUT_PANEL, "Write the predictions here. Default: CSV on stdout.", "--out", metavar="OUT"
        ),
    ] = None,
    top_k: Annotated[
        int | None,
        build_option(OUTPUT_PANEL, "Write the K best classes with their probabilities.", metavar="K"),
    ] = None,
    probabilities: Annotated[
        bool, build_option(OUTPUT_PANEL, "Add the probability of every class.", "--probabilities")
    ] = False,
    entropy: Annotated[bool, build_option(OUTPUT_PANEL, "Add the entropy, in nats.", "--entropy")] = False,
    loss: Annotated[
        str | None,
        build_option(
            LOSS_PANEL, "logistic gives independent sigmoid probabilities. Default: softmax.", metavar="NAME"
        ),
    ] = None,
    convention: common.Convention = None,
    class_axis: common.ClassAxis = None,
    temperature: common.Temperature = None,
    softcap: common.Softcap = None,
    matmul_precision: common.MatmulPrecision = None,
    header: common.Header = None,
    index: common.Index = None,
    id_column: common.IdColumn = None,
    decimal: common.Decimal = None,
    device: common.Device = "auto",
) -> None:
    """Predict the class of each sample in FILE."""
    from lossd import PredictOptions
    from lossd_server.cli.dataset import InputArguments
    from lossd_server.cli.prediction import Predictor

    options = common.get_scalar_options(context, PredictOptions.__annotations__)
    options |= {"probabilities": probabilities, "entropy": entropy}
    arguments = InputArguments({"scores": scores}, head, convention, common.get_table_options(context))
    with common.create_client(connection, device) as client:
        Predictor(client, arguments, options).write_predictions(out)
