"""Logs one JSON object per line to stderr. Client-supplied text only appears inside JSON strings."""

import logging
import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue
from typing import Any

from pythonjsonlogger.json import JsonFormatter

MAX_QUEUED_RECORDS = 1000
FLUSH_TIMEOUT_SECONDS = 1.0


class _Formatter(JsonFormatter):
    def add_fields(self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: Any) -> None:
        log_data["time"] = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        log_data["level"] = record.levelname.lower()
        super().add_fields(log_data, record, message_dict)


class _DroppingQueueHandler(QueueHandler):
    """Drops records while the queue is full, so that a blocked stderr blocks no call."""

    queue: Queue[logging.LogRecord]
    _dropped_count = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self._dropped_count:
            record.lines_dropped = self._dropped_count
        try:
            self.enqueue(self.prepare(record))
            self._dropped_count = 0
        except Full:
            self._dropped_count += 1

    def flush(self) -> None:
        """Runs at exit. Unlike `QueueListener.stop`, it returns even if stderr is blocked."""
        deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
        while self.queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


class _StderrListener(QueueListener):
    def handle(self, record: logging.LogRecord) -> None:
        # A blocked `StreamHandler` would hold locks that the interpreter needs in order to exit.
        line = f"{record.msg}\n".encode()
        with suppress(OSError):
            while line:
                line = line[os.write(2, line) :]


def configure_logging(level: str) -> None:
    handler = _DroppingQueueHandler(Queue(MAX_QUEUED_RECORDS))
    handler.setFormatter(_Formatter(["message"], rename_fields={"exc_info": "traceback"}))
    _StderrListener(handler.queue).start()
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("lossd_server").setLevel(level.upper())
