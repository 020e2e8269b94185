"""The thread pool that all calls share. A caller executes tasks too, so a busy pool never blocks it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from math import ceil
from time import monotonic
from typing import Any

import numba
import numpy as np

from lossd._utils.fork import register_fork_handlers
from lossd_server.backends.cpu.codegen.compiler import Kernel, compile_worker_loop
from lossd_server.backends.cpu.codegen.scheduler import JOB_SLOTS_LENGTH, MIN_TASK_ELEMENTS
from lossd_server.cgroup import read_cpu_limit

MIN_ELEMENTS_PER_THREAD = 1 << 16
"""Fewer scores are processed in the time that it takes to wake a thread."""
SPIN_SECONDS = 50e-6
"""Workers poll for this long after a kernel. The costs of kernels that start within it are accumulated."""


@cache
def get_thread_count() -> int:
    """Returns NUMBA_NUM_THREADS (by default, the size of the CPU affinity), capped by the cgroup's quota."""
    return ceil(min(numba.config.NUMBA_NUM_THREADS, read_cpu_limit()))


load_worker_loop = cache(compile_worker_loop)


class WorkerPool:
    """Threads that sleep in an executor, and poll `job_slots` while kernels keep arriving."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discards all threads and jobs, as a forked child must."""
        self.executor = ThreadPoolExecutor(max(1, get_thread_count() - 1), "lossd-worker")
        self.job_slots = np.zeros(JOB_SLOTS_LENGTH, np.int64)
        self._active_workers: set[object] = set()
        """A token for each worker that polls `job_slots`, or has been submitted to do so."""
        self._spin_deadline = 0.0
        self._recent_element_count = 0
        """The cost of all kernels since the last gap of `SPIN_SECONDS`."""

    def run_kernel(
        self, kernel: Kernel, arguments: tuple[Any, ...], unit_count: int, unit_cost: int
    ) -> tuple[float, ...]:
        """Wakes as many workers as the recent load justifies, and returns `kernel(arguments)`."""
        now, element_count = monotonic(), unit_count * unit_cost
        if now >= self._spin_deadline:
            self._recent_element_count = 0
        self._recent_element_count += element_count
        self._spin_deadline = now + SPIN_SECONDS
        thread_count = min(
            get_thread_count(),
            self._recent_element_count // MIN_ELEMENTS_PER_THREAD,
            element_count // MIN_TASK_ELEMENTS,
            unit_count,
        )
        if len(self._active_workers) < thread_count - 1:
            self._wake_workers(thread_count - 1)
        totals = kernel(arguments)
        self._spin_deadline = monotonic() + SPIN_SECONDS
        return totals

    def map_items[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Returns `[function(item) for item in items]`. Each item goes to the first thread that is free."""
        unclaimed_items, results, futures = enumerate(items), {}, []

        def process_items() -> None:
            for index, item in unclaimed_items:
                results[index] = function(item)

        try:
            with suppress(RuntimeError):  # The executor rejects work once the main thread has exited.
                for _ in range(min(len(items), get_thread_count()) - 1):
                    futures.append(self.executor.submit(process_items))
            process_items()
        finally:
            started_futures = [future for future in futures if not future.cancel()]
            wait(started_futures)
        for future in started_futures:
            future.result()
        return [results[index] for index in range(len(items))]

    def _wake_workers(self, worker_count: int) -> None:
        with suppress(RuntimeError):  # The executor rejects work once the main thread has exited.
            while len(self._active_workers) < worker_count:
                token = object()
                try:
                    self._active_workers.add(token)
                    self.executor.submit(self._poll_jobs, token)
                except BaseException:
                    self._active_workers.discard(token)
                    raise

    def _poll_jobs(self, token: object) -> None:
        worker_loop = load_worker_loop()
        worker_loop((self.job_slots,))
        while monotonic() < self._spin_deadline:
            worker_loop((self.job_slots,))
        self._active_workers.discard(token)


worker_pool = WorkerPool()
register_fork_handlers(after_in_child=worker_pool.reset)
