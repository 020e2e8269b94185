"""Records a fit's epochs, and reports them to the caller while it runs."""

import time
from array import array

import numpy as np

from lossd.v1 import linear_pb2
from lossd_server.backends.context import CallContext

REPORT_INTERVAL_SECONDS = 0.1
"""Each report also restarts the caller's default timeout."""


class History:
    def __init__(self, context: CallContext) -> None:
        self.planned_epochs = 0
        self.finished_epochs = 0
        self.fraction_done = 0.0
        self.context = context
        self._values = array("d")
        self._unreported: list[linear_pb2.Epoch] = []
        self._next_report_time = 0.0

    def record_epoch(self, *values: float) -> None:
        """Takes the fields of an `Epoch`, in order."""
        self._values.extend(values)
        self.finished_epochs += 1
        names = linear_pb2.Epoch.DESCRIPTOR.fields_by_name
        self._unreported.append(linear_pb2.Epoch(**dict(zip(names, values, strict=False))))

    def report_progress(self) -> None:
        """Raises if the fit is cancelled, and sends a report if one is due."""
        self.context.raise_if_cancelled()
        if time.monotonic() >= self._next_report_time:
            epochs, self._unreported = self._unreported, []
            self.context.report(
                linear_pb2.FitProgress(
                    epochs_done=self.finished_epochs,
                    epochs=self.planned_epochs,
                    fraction_done=self.fraction_done,
                    finished=epochs,
                )
            )
            self._next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS

    def to_array(self) -> np.ndarray:
        """One row for each epoch."""
        return np.frombuffer(self._values).reshape(self.finished_epochs, -1)
