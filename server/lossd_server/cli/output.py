"""Prints results, warnings and progress."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import isfinite
from typing import Any

import numpy as np
import typer
from rich.cells import cell_len

from lossd_server.io.array_spec import ArraySpec, escape_unprintable, format_names

LOG_INTERVAL_SECONDS = 10


def print_json(fields: dict[str, Any]) -> None:
    typer.echo(json.dumps(_to_json_value(fields)))


def _to_json_value(value: Any) -> Any:
    """Converts arrays to lists, and NaN and infinities, which JSON lacks, to strings."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _to_json_value(element) for name, element in value.items()}
    if isinstance(value, list):
        return list(map(_to_json_value, value))
    return json.dumps(value) if isinstance(value, float) and not isfinite(value) else value


def print_table(rows: Iterable[tuple[str, Any]]) -> None:
    formatted_rows = [(name, _format_value(value)) for name, value in rows if value is not None]
    width = max(len(name) for name, _ in formatted_rows)
    _print_text("\n".join(f"{name:{width}}  {text}" for name, text in formatted_rows))


def print_grid(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a blank line and a table. The first column is aligned left, and the others right."""
    cells = [list(map(_format_value, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = [""]
    for row in cells:
        paddings = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join([row[0] + paddings[0], *map(str.__add__, paddings[1:], row[1:])]))
    _print_text("\n".join(lines))


def _print_text(text: str) -> None:
    """Escapes the characters that the encoding of stdout lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def print_warning(spec: ArraySpec, message: str) -> None:
    typer.echo(escape_unprintable(f"lossd: {spec}: {message}"), err=True)


def format_count(count: int, names: list[str] | None) -> str:
    return f"{count} ({format_names(names)})" if names else str(count)


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value.ravel(), precision=6, threshold=20, max_line_width=1000)
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.7g}"
    return escape_unprintable(str(value))


def is_stderr_tty() -> bool:
    return sys.stderr.isatty()


def create_throttled_logger() -> Callable[[str], None]:
    """Returns a function that prints a message to stderr at most once per `LOG_INTERVAL_SECONDS`."""
    last_time = time.monotonic()

    def log_message(message: str) -> None:
        nonlocal last_time
        if time.monotonic() - last_time >= LOG_INTERVAL_SECONDS:
            last_time = time.monotonic()
            typer.echo(f"lossd: {message}", err=True)

    return log_message


@contextmanager
def open_progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a callback for the completed fraction. Without a terminal, it prints log lines."""
    if not is_stderr_tty():
        log_message = create_throttled_logger()
        yield lambda fraction: log_message(f"{fraction:.0%} done")
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda fraction: bar.update(task, total=1, completed=fraction)
