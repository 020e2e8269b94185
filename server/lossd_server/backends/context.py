"""The state of a call that is not part of its request: cancellation, deadline and memory ownership."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np

from lossd import DeadlineExceeded, Error


class Cancelled(Error):
    """The caller cancelled the call."""


class WouldBlock(Exception):
    """A non-blocking call needs a slow step. It has changed nothing, so it can be repeated on a thread."""


@dataclass(slots=True)
class CallContext:
    """What a transport tells the engine and the backend about one call."""

    owns_scores: bool = False
    """Whether the gradient may overwrite the scores."""
    dzdx_buffer: Any = None
    """A byte array in which the transport prefers `dzdx`. It lies where the scores lie, and may be theirs."""
    non_blocking: bool = False
    """Whether to raise `WouldBlock` instead of compiling a kernel."""
    deadline: float = inf
    """In `time.monotonic` seconds."""
    report: Callable[[Any], None] = lambda progress: None
    """Sends a progress message to the caller."""
    stop: np.ndarray = field(default_factory=np.zeros(1, np.int64).copy)
    """Nonzero once the call is cancelled. It is an array so that running kernels can poll it."""
    caller_array: Any = None
    """One of the call's `DeviceArray`s. A GPU uses the stream and the allocator of its library."""
    export_results: Callable[[Any], None] | None = None
    """Replaces the arrays of a GPU's response, within its session. By default they go to the host."""

    def cancel(self) -> None:
        self.stop[0] = 1

    def raise_if_cancelled(self) -> None:
        """Raises `Cancelled` or `DeadlineExceeded` if the caller no longer waits for the result."""
        if self.stop[0]:
            raise Cancelled("the call was cancelled")
        if time.monotonic() > self.deadline:
            raise DeadlineExceeded("the call's timeout passed while it was being computed")
