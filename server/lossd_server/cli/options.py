"""The arguments and options that several commands share."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lossd_server.cli.connection import Connection

if TYPE_CHECKING:
    from lossd import Client
    from lossd_server.io.loaded_array import TableOptions

LOSS_PANEL, OUTPUT_PANEL, HEAD_PANEL, TABLE_PANEL = "Loss", "Output", "Linear head", "Tables"
FORMATS = "FILE or FILE:name, in .npy, .npz, .safetensors, .mat, .parquet or .csv"


def build_option(panel: str, help_text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel, metavar=metavar, show_default=False)


class ConventionName(StrEnum):
    python = "python"
    matlab = "matlab"


class DecimalSeparator(StrEnum):
    point = "point"
    comma = "comma"


class RowAlignment(StrEnum):
    by_name = "name"
    by_position = "position"


class Precision(StrEnum):
    highest = "highest"
    high = "high"
    medium = "medium"


Labels = Annotated[str, typer.Argument(metavar="LABELS", help="Classes or attributes, in the same formats.")]
Loss = Annotated[
    str, build_option(LOSS_PANEL, "The loss function. Default: softmaxlog.", "--loss", metavar="NAME")
]
Convention = Annotated[
    ConventionName | None,
    build_option(
        LOSS_PANEL, "0-based (python) or 1-based (matlab) labels. Default: python; required for .mat."
    ),
]
LabelSmoothing = Annotated[float | None, build_option(LOSS_PANEL, "From 0 to 1, for softmaxlog.")]
Margin = Annotated[
    float | None, build_option(LOSS_PANEL, "The margin of the hinge and SVM losses. Default: 1.")
]
IgnoreIndex = Annotated[
    int | None, build_option(LOSS_PANEL, "The label of ignored positions. Default: -100.")
]
InstanceWeights = Annotated[
    str | None,
    build_option(LOSS_PANEL, "A weight for each sample or position, or one number.", metavar="FILE"),
]
ClassWeights = Annotated[
    str | None,
    build_option(LOSS_PANEL, "A weight for each class: a file, or a list such as 1,2,0.5.", metavar="FILE"),
]
PosWeight = Annotated[
    str | None,
    build_option(
        LOSS_PANEL, "Weights the positives of logistic: a number, a list or a file.", metavar="FILE"
    ),
]
Gamma = Annotated[float | None, build_option(LOSS_PANEL, "The exponent of the focal losses. Default: 2.")]
Alpha = Annotated[float | None, build_option(LOSS_PANEL, "The weight of the positives in binaryfocal.")]
Temperature = Annotated[float | None, build_option(LOSS_PANEL, "Divides the scores of a softmax.")]
Softcap = Annotated[
    float | None, build_option(LOSS_PANEL, "Replaces each score x with c * tanh(x / c).", metavar="C")
]
ZLoss = Annotated[float | None, build_option(LOSS_PANEL, "Adds z * logsumexp^2 to softmaxlog.", metavar="Z")]
ClassAxis = Annotated[int | None, build_option(LOSS_PANEL, "The axis that holds the classes. Default: 1.")]
TopK = Annotated[int | None, build_option(LOSS_PANEL, "For topkerror. Default: 5.")]
Threshold = Annotated[float | None, build_option(LOSS_PANEL, "For binaryerror. Default: 0.")]
Metrics = Annotated[
    list[str] | None,
    build_option(
        OUTPUT_PANEL,
        "Comma-separated: accuracy, precision, recall, f1, iou, confusion, ece, brier, auroc, "
        "average_precision, or any loss.",
        "--metrics",
        "--metric",
        metavar="NAMES",
    ),
]
Head = Annotated[
    str | None,
    build_option(HEAD_PANEL, "The weight and bias. FILE:fc means fc.weight and fc.bias.", metavar="FILE"),
]
MatmulPrecision = Annotated[
    Precision | None, build_option(HEAD_PANEL, "Lets a GPU multiply in lower precision. Default: highest.")
]
L1 = Annotated[float | None, build_option(HEAD_PANEL, "Adds l1 * sum(|weight|) to the loss.")]
L2 = Annotated[float | None, build_option(HEAD_PANEL, "Adds l2 * sum(weight^2) to the loss.")]
Json = Annotated[bool, build_option(OUTPUT_PANEL, "Print one JSON object instead of the table.", "--json")]
Header = Annotated[
    bool | None, build_option(TABLE_PANEL, "Whether the first row is a header.", "--header/--no-header")
]
Index = Annotated[
    bool | None, build_option(TABLE_PANEL, "Whether the first column is an index.", "--index/--no-index")
]
IdColumn = Annotated[
    str | None,
    build_option(TABLE_PANEL, "The column that identifies rows and joins files.", metavar="NAME"),
]
Decimal = Annotated[DecimalSeparator | None, build_option(TABLE_PANEL, "The decimal separator.")]
PairBy = Annotated[
    RowAlignment | None, build_option(TABLE_PANEL, "Whether to join the rows of two tables on their ids.")
]
Device = Annotated[
    str,
    build_option("Server", "The device to use without --server: auto, cpu or cuda[:N].", metavar="NAME"),
]


def create_client(connection: Connection, device: str) -> "Client":
    if connection.server is not None:
        return connection.create_client()
    from lossd_server import LocalClient

    return LocalClient(device)


@contextmanager
def open_client_in_background(connection: Connection, device: str) -> Iterator[Callable[[], "Client"]]:
    """Yields a function that waits for the client, so that its kernels load while Arrow parses a table."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(create_client, connection, device)
        try:
            yield future.result
        finally:
            if future.exception() is None:
                future.result().close()


def get_table_options(context: typer.Context) -> "TableOptions":
    from lossd_server.io.loaded_array import TableOptions

    parameters = context.params
    decimal_separator = {"point": ".", "comma": ","}.get(parameters["decimal"])
    return TableOptions(
        parameters["header"],
        parameters["index"],
        decimal_separator,
        parameters.get("pair_by"),
        parameters["id_column"],
    )


def get_scalar_options(context: typer.Context, names: Collection[str]) -> dict[str, Any]:
    """Returns the options in `names` that were passed and need no conversion."""
    return {
        name: value
        for name, value in context.params.items()
        if name in names
        and (type(value) in (int, float) or (value is not None and name in ("loss", "matmul_precision")))
    }


def split_metric_names(metrics: list[str] | None) -> list[str]:
    return [name.strip() for names in metrics or () for name in names.split(",")]
