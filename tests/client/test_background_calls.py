"""`submit` and `AsyncClient`, which evaluate a batch in the background."""

import asyncio
import inspect
import signal
import subprocess
import sys
import threading
from queue import SimpleQueue

import numpy as np
import pytest

import lossd
from lossd._transport.background import get_background_loop
from tests.servers import build_environment, run_server, suspend_server
from tests.service.callers import run_script

TIMEOUT_SECONDS = 60


def make_batch(row_count=7, class_count=5, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((row_count, class_count), np.float32), rng.integers(
        class_count, size=row_count
    )


def assert_equal_results(actual, expected):
    assert (actual.loss, actual.metrics) == (expected.loss, expected.metrics)
    np.testing.assert_array_equal(actual.dzdx, expected.dzdx, strict=True)


@pytest.fixture(params=[False, True], ids=["grpc", "shared_memory"])
def client_arguments(request, server):
    return {"address": server.address, "shared_memory": request.param}


def test_concurrent_submits_return_their_own_results(client):
    batches = [make_batch(*shape, seed) for seed in range(40) for shape in [(7, 5), (300, 1000)]]
    futures = [client.submit(*batch, gradient=True, metrics=["classerror"]) for batch in batches]
    for batch, future in zip(batches, futures, strict=True):
        assert_equal_results(
            future.result(TIMEOUT_SECONDS), client.evaluate(*batch, gradient=True, metrics=["classerror"])
        )


@pytest.mark.parametrize("shape", [(7, 5), (300, 1000)])
@pytest.mark.parametrize("with_head", [False, True])
def test_arrays_can_be_modified_after_submit(client, monkeypatch, shape, with_head):
    (scores, labels), weights, (weight, _) = (
        make_batch(*shape),
        np.arange(float(shape[0])),
        make_batch(shape[1], shape[1]),
    )
    options = {"gradient": True, "instance_weights": weights, "head": (weight, None) if with_head else None}
    expected = client.evaluate(scores, labels, **options)
    arrays_modified, send_request = threading.Event(), client._transport.send_request
    monkeypatch.setattr(
        client._transport,
        "send_request",
        lambda call: arrays_modified.wait(TIMEOUT_SECONDS) and send_request(call),
    )
    get_background_loop().call_soon_threadsafe(arrays_modified.wait, TIMEOUT_SECONDS)
    future = client.submit(scores, labels, **options)
    for array in (scores, labels, weights, weight):
        array.fill(1)
    arrays_modified.set()
    assert_equal_results(future.result(TIMEOUT_SECONDS), expected)


def test_server_error_is_raised_by_future(client):
    future = client.submit(make_batch(2)[0], [0, 5])
    with pytest.raises(lossd.InvalidInput, match=r"labels\[1\] is 5"):
        future.result(TIMEOUT_SECONDS)


def test_submit_is_nonblocking_and_cancellable(server, client_arguments):
    batch = make_batch(300, 1000)
    with lossd.Client(**client_arguments) as client:
        expected = client.evaluate(*batch, gradient=True)
        with suspend_server(server):
            pending, cancelled = (client.submit(*batch, gradient=True) for _ in range(2))
            assert not pending.done()
            assert cancelled.cancel()
        assert_equal_results(pending.result(TIMEOUT_SECONDS), expected)
        assert_equal_results(client.evaluate(*batch, gradient=True), expected)


def test_timeout_of_queued_call_does_not_wait_for_earlier_calls(server, client_arguments):
    batch = make_batch()
    with lossd.Client(**client_arguments) as client:
        expected = client.evaluate(*batch)
        with suspend_server(server):
            pending = [client.submit(*batch) for _ in range(64)]
            for future in [client.submit(*batch, timeout=1) for _ in range(640)]:
                assert isinstance(future.exception(TIMEOUT_SECONDS), lossd.DeadlineExceeded)
        assert {future.result(TIMEOUT_SECONDS).loss for future in pending} == {expected.loss}


def test_async_calls_in_flight_use_no_threads(server, client_arguments):
    async def run_calls():
        async with lossd.AsyncClient(**client_arguments) as client:
            await client.evaluate(*make_batch())
            thread_count = threading.active_count()
            with suspend_server(server):
                calls = [asyncio.create_task(client.evaluate(*make_batch(), timeout=1)) for _ in range(640)]
                while not all(call.done() for call in calls):
                    assert threading.active_count() <= thread_count + 2
                    await asyncio.sleep(0.05)
            assert {type(call.exception()) for call in calls} == {lossd.DeadlineExceeded}

    asyncio.run(run_calls())


def test_submitted_call_finishes_before_exit(server, tmp_path):
    script = f"""
future = lossd.Client().submit(*make_sized_batch(8))
future.add_done_callback(lambda _: open({str(tmp_path / "loss")!r}, "w").write(str(future.result().loss)))
"""
    run_script(script, LOSSD_ADDRESS=server.address)
    assert float((tmp_path / "loss").read_text()) > 0


def test_interrupted_program_does_not_wait_for_submitted_call():
    with run_server() as server:
        script = f"""
import os, signal, lossd
client = lossd.Client({server.address!r})
client.info()
os.kill({server.process.pid}, signal.SIGSTOP)
client.submit([[0.0, 0.0]], [0])
raise KeyboardInterrupt
"""
        try:
            process = subprocess.run(
                [sys.executable, "-c", script], env=build_environment(), capture_output=True, timeout=60
            )
        finally:
            server.process.send_signal(signal.SIGCONT)
    assert process.stderr.rstrip().endswith(b"KeyboardInterrupt")


def test_done_callback_may_wait_for_another_call(client):
    results = SimpleQueue()
    future = client.submit(*make_batch(300, 1000))
    future.add_done_callback(lambda _: results.put(client.submit(*make_batch()).result(TIMEOUT_SECONDS)))
    assert results.get(timeout=TIMEOUT_SECONDS).loss == client.evaluate(*make_batch()).loss


def test_async_client_has_the_methods_of_client():
    def get_public_methods(cls):
        members = inspect.getmembers(cls, inspect.isfunction)
        return {name: method for name, method in members if not name.startswith("_")}

    sync_methods, async_methods = map(get_public_methods, (lossd.Client, lossd.AsyncClient))
    assert set(sync_methods) - set(async_methods) == {"submit"}
    for name, method in async_methods.items():
        assert inspect.iscoroutinefunction(method), name
        assert inspect.signature(method).parameters == inspect.signature(sync_methods[name]).parameters, name


def test_async_client_returns_same_results(client_arguments):
    batches = [make_batch(*shape, seed) for seed in range(8) for shape in [(7, 5), (300, 1000)]]
    scores, labels = batches[0]
    matlab_batch, head = (scores.T[None, None], labels + 1), lossd.Linear(make_batch(9, 5, seed=99)[0])

    async def compare_clients(sync_client):
        async with lossd.AsyncClient(**client_arguments) as client:
            results = await asyncio.gather(*(client.evaluate(*batch, gradient=True) for batch in batches))
            for batch, result in zip(batches, results, strict=True):
                assert_equal_results(result, sync_client.evaluate(*batch, gradient=True))
            assert_equal_results(
                await client.evaluate(scores, labels, head=head),
                sync_client.evaluate(scores, labels, head=head),
            )
            assert await client.vl_nnloss(*matlab_batch) == sync_client.vl_nnloss(*matlab_batch)
            assert await client.info() == sync_client.info()
            assert await client.gradient_check(scores, labels) == sync_client.gradient_check(scores, labels)
            assert (await client.fit(scores, labels, epochs=2)).head == sync_client.fit(
                scores, labels, epochs=2
            ).head
            with pytest.raises(lossd.InvalidInput, match="labels"):
                await client.evaluate(scores, labels + 5)

    with lossd.Client(**client_arguments) as sync_client:
        asyncio.run(compare_clients(sync_client))


def test_pending_call_does_not_block_event_loop(server, client_arguments):
    batch = make_batch(300, 1000)

    async def run_calls():
        async with lossd.AsyncClient(**client_arguments) as client:
            expected = await client.evaluate(*batch, gradient=True)
            with suspend_server(server):
                pending, cancelled = (
                    asyncio.create_task(client.evaluate(*batch, gradient=True)) for _ in range(2)
                )
                with pytest.raises(lossd.DeadlineExceeded):
                    await client.evaluate(*batch, timeout=0.1)
                assert not pending.done()
                cancelled.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await cancelled
            assert_equal_results(await pending, expected)

    asyncio.run(run_calls())
