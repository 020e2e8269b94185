"""The thread pool and the compiled scheduler."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lossd_server.backends.cpu import thread_pool
from lossd_server.backends.cpu.codegen import scheduler, simd
from lossd_server.backends.cpu.codegen.compiler import compile_kernel
from lossd_server.backends.cpu.codegen.control_flow import emit_while
from lossd_server.backends.cpu.codegen.memory import AtomicInt64Array


@pytest.fixture(scope="module")
def barrier_kernel():
    """A kernel whose tasks increment a counter and then spin until it reaches 2."""

    def emit_task(operands, scratch, start, stop):
        operands[0].fetch_add(0, 1)
        for _ in emit_while(lambda: operands[0][0] < 2):
            pass
        return [(stop - start).cast("sitofp", simd.DOUBLE)]

    return compile_kernel("barrier", emit_task, (AtomicInt64Array,), np.dtype(float), 1)


def launch_two_tasks(kernel, job_slots, arrival_count, scratch_bytes=0):
    return kernel(
        (job_slots, np.zeros(1, np.int64), 2, scheduler.MAX_TASK_ELEMENTS, scratch_bytes, arrival_count)
    )


def test_worker_claims_a_task_and_slots_are_released(barrier_kernel):
    job_slots, arrival_count = np.zeros(scheduler.JOB_SLOTS_LENGTH, np.int64), np.zeros(1, np.int64)
    with ThreadPoolExecutor(1) as pool:
        totals = pool.submit(launch_two_tasks, barrier_kernel, job_slots, arrival_count)
        while not totals.done():
            thread_pool.load_worker_loop()((job_slots,))
    assert (totals.result(), arrival_count[0]) == ((2,), 2)
    assert not job_slots.any()


def test_caller_executes_all_tasks_if_no_slot_is_free(barrier_kernel):
    job_slots = np.zeros(scheduler.JOB_SLOTS_LENGTH, np.int64)
    job_slots[: scheduler.SLOT_COUNT] = scheduler.SLOT_CLOSED
    before = job_slots.copy()
    assert launch_two_tasks(barrier_kernel, job_slots, np.ones(1, np.int64)) == (2,)
    np.testing.assert_array_equal(job_slots, before)


def test_failed_allocation_releases_the_slot(barrier_kernel):
    job_slots = np.zeros(scheduler.JOB_SLOTS_LENGTH, np.int64)
    with pytest.raises(MemoryError, match="scratch memory"):
        launch_two_tasks(barrier_kernel, job_slots, np.ones(1, np.int64), scratch_bytes=1 << 60)
    assert not job_slots.any()


def test_caller_processes_all_items_if_the_pool_is_busy(monkeypatch):
    is_done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(thread_pool.worker_pool, "executor", pool)
        pool.submit(is_done.wait, 60)
        squares = thread_pool.worker_pool.map_items(lambda item: item * item, range(4))
        is_done.set()
    assert squares == [0, 1, 4, 9]


def test_exception_propagates_to_the_caller():
    with pytest.raises(ZeroDivisionError):
        thread_pool.worker_pool.map_items(lambda item: 1 / item, [2, 1, 0])


def test_interrupted_submission_does_not_count_as_an_active_worker(monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    worker_pool = thread_pool.WorkerPool()
    monkeypatch.setattr(worker_pool.executor, "submit", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        worker_pool._wake_workers(1)
    assert not worker_pool._active_workers


AT_EXIT_SCRIPT = """
import atexit
from lossd_server import LocalClient
from lossd_server.backends.cpu import thread_pool
from tests.conformance.cases import make_random_batch

thread_pool.get_thread_count = lambda: 2
client, batch = LocalClient("cpu"), make_random_batch("softmaxlog", (3000, 200), "f4")

@atexit.register
def print_losses():
    print(client.fit(*batch, epochs=1).history[-1].loss, client.evaluate(*batch).loss)

print_losses()
"""


def test_calls_succeed_after_the_main_thread_exits():
    before, after = subprocess.check_output([sys.executable, "-c", AT_EXIT_SCRIPT], text=True).splitlines()
    assert before == after


CONCURRENT_CALLS_SCRIPT = """
import os
from concurrent.futures import ThreadPoolExecutor
from lossd_server import LocalClient
from lossd_server.backends.cpu import thread_pool
from tests.conformance.cases import make_random_batch

thread_pool.get_thread_count = lambda: 6
thread_pool.worker_pool.reset()
client = LocalClient("cpu")
batches = [make_random_batch("softmaxlog", (row_count, 500), "f4") for row_count in (30, 200, 900)]

def hash_result(call_index):
    result = client.evaluate(*batches[call_index % 3], gradient=True)
    return result.total, hash(result.dzdx.tobytes())

with ThreadPoolExecutor(40) as callers:
    results = set(callers.map(hash_result, range(1200)))
assert len(results) == 3
hash_result(2)
if child_pid := os.fork():
    assert os.waitpid(child_pid, 0)[1] == 0
else:
    os._exit(hash_result(2) not in results or not thread_pool.worker_pool.executor._threads)
"""


def test_results_are_bit_identical_under_concurrency_and_after_fork():
    subprocess.run([sys.executable, "-c", CONCURRENT_CALLS_SCRIPT], check=True, timeout=120)


@pytest.mark.parametrize(("cpu_limit", "expected"), [(0.5, 1), (2.5, 3), (100.0, 8), (float("inf"), 8)])
def test_thread_count_is_capped_by_the_cpu_quota(monkeypatch, cpu_limit, expected):
    monkeypatch.setattr(thread_pool.numba.config, "NUMBA_NUM_THREADS", 8)
    monkeypatch.setattr(thread_pool, "read_cpu_limit", lambda: cpu_limit)
    assert thread_pool.get_thread_count.__wrapped__() == expected
