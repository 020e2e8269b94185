"""Times a client in its own process, identically for lossd and Triton Inference Server.

This module and its imports also run in .venv-peer, which has Python 3.11 and no lossd.
"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import median

import numpy as np

from benchmarks.data import assert_correct_cross_entropy
from benchmarks.timing import time_calls

TimedCall = Callable[[], tuple[float, np.ndarray]]
"""Returns the mean cross-entropy and its gradient."""


def serve_timing_requests(prepare_call: Callable[[np.ndarray, np.ndarray, bool], TimedCall]) -> None:
    """Prints the seconds per call for each JSON line on stdin.

    A line is [row_count, class_count, shared_memory, thread_count, duration_seconds]. With several
    threads, the printed value is the inverse of their combined throughput.
    """

    @cache
    def get_verified_call(
        row_count: int, class_count: int, shared_memory: bool, thread_index: int
    ) -> TimedCall:
        rng = np.random.default_rng(0)
        scores = rng.standard_normal((row_count, class_count), np.float32)
        labels = rng.integers(class_count, size=row_count)
        call = prepare_call(scores, labels, shared_memory)
        assert_correct_cross_entropy(*call(), scores, labels)
        return call

    for row_count, class_count, shared_memory, thread_count, duration_seconds in map(json.loads, sys.stdin):
        calls = [
            get_verified_call(row_count, class_count, shared_memory, index) for index in range(thread_count)
        ]
        calls[0]()
        start = time.perf_counter()
        with ThreadPoolExecutor(thread_count) as pool:
            durations = list(pool.map(time_calls, calls, [start + duration_seconds] * thread_count))
        elapsed_seconds = time.perf_counter() - start
        call_count = sum(map(len, durations))
        print(median(durations[0]) if thread_count == 1 else elapsed_seconds / call_count, flush=True)
