"""The entry point. Commands import their dependencies lazily, so that `--help` is fast."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from lossd_server.cli.eval import run_eval
from lossd_server.cli.fit import run_fit
from lossd_server.cli.health import run_health
from lossd_server.cli.info import run_info
from lossd_server.cli.predict import run_predict
from lossd_server.cli.serve import run_serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("serve")(run_serve)
app.command("eval", context_settings={"allow_extra_args": True})(run_eval)
app.command("fit")(run_fit)
app.command("predict")(run_predict)
app.command("info")(run_info)
app.command("health")(run_health)


def print_version(is_requested: bool) -> None:
    if is_requested:
        from lossd import __version__

        print(f"lossd {__version__}")
        raise typer.Exit


@app.callback()
def describe_program(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version and exit.", callback=print_version, is_eager=True),
    ] = False,
) -> None:
    """Classification losses and their gradients, on a CPU or a GPU."""


def main() -> None:
    """Runs the command in `sys.argv` and exits. A usage error or `lossd.Error` prints one line to stderr."""
    # The final garbage collection of Numba's and Arrow's modules takes 0.1 s.
    atexit.register(gc.freeze)
    try:
        sys.exit(app(prog_name="lossd", standalone_mode=False))
    except typer.TyperException as error:
        # With no arguments, the help has been shown and the message is empty.
        if message := error.format_message():
            print(f"lossd: {message}", file=sys.stderr)
        sys.exit(error.exit_code)
    except Exception as error:
        from lossd import Error, Unauthenticated

        if not isinstance(error, Error):
            raise
        if isinstance(error, Unauthenticated):
            sys.exit("lossd: the token is missing or invalid. Set it in $LOSSD_TOKEN or with --token")
        sys.exit(f"lossd: {error}")
