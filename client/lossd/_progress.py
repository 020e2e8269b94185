"""Reports the progress of `fit` to a callback or a progress bar."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from lossd._errors import InvalidInput
from lossd.v1.linear_pb2 import FitProgress

logger = logging.getLogger("lossd")

type ProgressCallback = Callable[[FitProgress], object]


class Epoch(NamedTuple):
    """The statistics of one iteration of the solver, or one pass of SGD.

    Attributes:
        loss: The mean training loss plus the penalty of the best head so far. SGD averages it
            over the epoch's batches, except in the last epoch.
        error: The training error rate, measured in the same way.
        validation_loss: The mean validation loss after the epoch, without the penalty, or None.
        validation_error: The validation error rate after the epoch, or None.
    """

    loss: float
    error: float
    validation_loss: float | None = None
    validation_error: float | None = None


class ProgressReporter:
    """Passes each epoch to `on_epoch` once and in order, even after a retry or a dropped message."""

    def __init__(
        self, on_epoch: Callable[[Epoch], object] | None = None, on_message: ProgressCallback | None = None
    ) -> None:
        self._on_epoch = on_epoch
        self._on_message = on_message
        self._reported_epoch_count = 0
        self._is_queued = False

    def report_message(self, message: FitProgress) -> None:
        """Handles a progress message from the server."""
        if message.queued and not self._is_queued:
            logger.info("the fit is queued on the server, which has no free memory or thread for it")
        self._is_queued = message.queued
        epochs = [_parse_epoch(epoch) for epoch in message.finished]
        self.report_epochs(epochs, message.epochs_done - len(epochs))
        if self._on_message is not None:
            self._on_message(message)

    def report_epochs(self, epochs: Sequence[Epoch], first_index: int) -> None:
        """Reports those of `epochs` that continue the sequence. `first_index` is the index of the first."""
        for index, epoch in enumerate(epochs, first_index):
            if self._on_epoch is not None and index == self._reported_epoch_count:
                self._reported_epoch_count += 1
                self._on_epoch(epoch)


@contextmanager
def open_progress_reporter(progress: Any) -> Iterator[ProgressReporter]:
    """Yields the reporter that the `progress` option of `fit` selects."""
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    if callable(progress):
        yield ProgressReporter(on_epoch=progress)
    elif not isinstance(progress, bool | np.bool_):
        raise InvalidInput(
            f"progress is {progress!r:.80}. Allowed: True, False, or a callback for each Epoch", "progress"
        )
    elif progress:
        with _open_progress_bar() if find_spec("rich") else _open_progress_line() as show_progress:
            yield ProgressReporter(on_message=show_progress)
    else:
        yield ProgressReporter()


def _parse_epoch(epoch: Any) -> Epoch:
    if epoch.HasField("validation_loss"):
        return Epoch(epoch.loss, epoch.error, epoch.validation_loss, epoch.validation_error)
    return Epoch(epoch.loss, epoch.error)


def _format_last_epoch(message: FitProgress) -> str:
    total = f"/{message.epochs}" if message.epochs else ""
    return f"epoch {message.epochs_done}{total}, loss {message.finished[-1].loss:.4g}"


@contextmanager
def _open_progress_bar() -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import Progress

    # By default, Rich redirects the program's stdout to the bar's stream.
    with Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("fit", total=1)

        def show_progress(message: FitProgress) -> None:
            description = None
            if message.finished:
                description = _format_last_epoch(message)
            elif not message.epochs_done:
                description = "queued" if message.queued else "fit"
            bar.update(task, completed=message.fraction_done, description=description)

        yield show_progress
        bar.update(task, completed=1, description="fit")


@contextmanager
def _open_progress_line() -> Iterator[ProgressCallback]:
    """Shows the percentage in plain text, because lossd-client does not depend on Rich."""

    def show_fraction(fraction: float, is_queued: bool = False) -> None:
        print("\rqueued  " if is_queued else f"\rfit {fraction:4.0%}", end="", file=sys.stderr, flush=True)

    try:
        yield lambda message: show_fraction(message.fraction_done, message.queued)
        show_fraction(1)
    finally:
        print(file=sys.stderr)
