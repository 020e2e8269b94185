"""Several callers on one server, long calls beside short ones, and slow links."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import lossd
from lossd._protocol.framing import CHUNK, HEADER, PROGRESS, decode_fields, encode_field
from lossd.v1.linear_pb2 import FitProgress, FitRequest
from lossd_server.service.compute_scheduler import EventLoopScheduler, ThreadScheduler
from tests.proxy import run_proxy
from tests.servers import run_server, wait_until
from tests.service.callers import (
    ENDLESS_FIT_OPTIONS,
    Upload,
    assert_correct_result,
    assert_evaluate_succeeds,
    build_header,
    get_reserved_bytes,
    get_rpc_path,
    make_batch,
    make_sized_batch,
    open_channel,
    reserve_server_memory,
)


@pytest.mark.parametrize("resource", ["memory", "compute"])
def test_tokens_get_equal_shares_regardless_of_concurrency(tmp_path, resource):
    (tmp_path / "tokens").write_text("first many\nsecond few")
    memory_limit, batch, head = "64MiB", make_sized_batch(16), None
    if resource == "compute":
        memory_limit, batch, head = "4GiB", make_batch(256, 256), lossd.Linear(make_batch(4096, 256)[0])
    with run_server("--token-file", tmp_path / "tokens", "--memory-limit", memory_limit) as server:
        clients = [lossd.Client(server.address, token="first", shared_memory=False) for _ in range(16)]
        clients += [lossd.Client(server.address, token="second", shared_memory=False)] * 4
        for client in clients:
            client.evaluate(batch[0][:1], batch[1][:1], head=head)
        completed = []

        def send_calls(client):
            while len(completed) < 200:
                client.evaluate(*batch, head=head)
                completed.append(client is clients[-1])

        with ThreadPoolExecutor(len(clients)) as threads:
            list(threads.map(send_calls, clients))
        assert 0.35 < np.mean(completed[40:200]) < 0.65
        for name in "many", "few":
            assert server.get_metric("lossd_compute_seconds_total", token=name) > 0


def test_free_thread_goes_to_caller_with_fewest_threads():
    async def run_scenario():
        scheduler = ThreadScheduler("test", 2, throttles=False)
        grants = [scheduler.request_thread(caller) for caller in "aaaab"]
        scheduler.release_thread("a", grants[2])
        scheduler.release_thread("a", grants[0])
        assert ([grant.done() for grant in grants[3:]], scheduler.waiting_count) == ([False, True], 1)

    asyncio.run(run_scenario())


def test_event_loop_is_shared_regardless_of_concurrency():
    scheduler, counts = EventLoopScheduler(), Counter()

    async def send_calls(caller):
        while counts.total() < 2000:
            if scheduler.must_yield(caller, 0):
                await scheduler.yield_to_others()
            scheduler.times.add_time(caller, 1e-4)
            counts[caller] += 1
            for _ in range(4):  # The iterations that a response and the next request take.
                await asyncio.sleep(0)

    async def run_scenario():
        await asyncio.gather(*map(send_calls, "a" * 16 + "b" * 4))

    asyncio.run(run_scenario())
    assert counts["b"] == pytest.approx(1000, rel=0.1)


@contextmanager
def start_endless_fit(channel, row_count=4000, feature_count=8):
    """Yields an iterator over the progress messages of a fit, and cancels it on exit."""
    features, labels = make_batch(row_count, feature_count)
    tensors = build_header(features, labels % 2)
    header = FitRequest(features=tensors.scores, labels=tensors.labels, classes=2, **ENDLESS_FIT_OPTIONS)
    messages = [encode_field(HEADER, header.SerializeToString())]
    messages += [encode_field(CHUNK, part.tobytes()) for part in (*np.split(features, 8), labels % 2)]
    call = channel.stream_stream(get_rpc_path("FitStream"))(iter(messages), timeout=120)
    try:
        yield (FitProgress.FromString(bytes(decode_fields(message)[PROGRESS])) for message in call)
    finally:
        call.cancel()


def test_small_calls_pass_large_call_that_waits_for_fit(limited_server, channel, connect):
    large_batch = make_sized_batch(55)
    with connect(limited_server.address) as client:
        with start_endless_fit(channel, 64_000, 32) as progress:
            assert not next(progress).queued
            large = client.submit(*large_batch)
            wait_until(lambda: large.done() or limited_server.get_metric("lossd_calls_waiting") == 1)
            assert not large.done(), large.result()
            assert_correct_result(
                client.evaluate(*make_sized_batch(3.5 / 4), timeout=30), *make_sized_batch(3.5 / 4)
            )
            assert_correct_result(client.evaluate(*make_batch(), timeout=30), *make_batch())
            assert not large.done()
        while not large.done():  # Small calls must not starve it.
            assert_evaluate_succeeds(client)
        assert_correct_result(large.result(), *large_batch)


def test_ninth_fit_is_visible_as_queued(server):
    with open_channel(server.address) as channel, ExitStack() as running, ExitStack() as queued:
        for _ in range(8):
            assert not next(running.enter_context(start_endless_fit(channel))).queued
        progress = queued.enter_context(start_endless_fit(channel))
        assert next(progress).queued
        names = "calls_running", "calls_waiting", "calls_waiting_for_thread"
        assert [server.get_metric(f"lossd_{name}") for name in names] == [8, 1, 1]
        running.close()
        assert any(not message.queued for message in progress)
    wait_until(lambda: get_reserved_bytes(server) == 0)


def test_fit_that_waits_for_memory_is_visible_as_queued(limited_server, channel):
    with reserve_server_memory(limited_server, 56), start_endless_fit(channel, 64_000, 32) as progress:
        assert [next(progress).queued for _ in range(2)] == [True, True]


def test_client_reports_queued_fit_and_its_timeout_does_not_expire(limited_server, caplog):
    caplog.set_level("INFO", "lossd")
    features, labels = make_batch(64_000, 32)
    lossd.Client(limited_server.address).fit(features, labels, epochs=1)
    with ThreadPoolExecutor() as threads, lossd.Client(limited_server.address, timeout=3) as client:
        with reserve_server_memory(limited_server, 56):
            fit = threads.submit(client.fit, features, labels, epochs=1)
            wait_until(lambda: "the fit is queued" in caplog.text)
            with pytest.raises(TimeoutError):
                fit.result(4)
        assert len(fit.result().history) == 1


def test_cancelled_unary_call_stops_computing(server):
    # Without cancellation, this call computes 2^39 scores.
    head = lossd.Linear(np.ones((1 << 21, 1), np.float32))
    lossd.Client(server.address).evaluate([[1.0]], [0], head=head)
    request = build_header(*make_batch(1 << 18, 1), inline=True, head_digest=head.digest)
    with open_channel(server.address) as channel:
        call = channel.unary_unary(get_rpc_path("Evaluate")).future(request.SerializeToString())
        wait_until(lambda: get_reserved_bytes(server) > 0)
        assert call.cancel()
        # Memory is released only after the call's thread has ended.
        wait_until(lambda: get_reserved_bytes(server) == 0, seconds=30)


@pytest.mark.parametrize(
    ("upload_count", "connection_count"), [(8, 1), (8, 8), pytest.param(32, 1, marks=pytest.mark.slow)]
)
def test_uploads_that_share_slow_link_all_finish(upload_count, connection_count):
    # No upload can complete a chunk of 1 MiB within the stall timeout.
    batch = make_sized_batch(1.25)
    with run_server("--stall-timeout", "1.5") as server, run_proxy(server.address, 2e6) as proxy:
        clients = [
            lossd.Client(proxy.address, shared_memory=False, timeout=60) for _ in range(connection_count)
        ]
        for future in [clients[index % connection_count].submit(*batch) for index in range(upload_count)]:
            assert_correct_result(future.result(), *batch)
        assert server.get_metric("lossd_errors_total") == 0


def test_stalled_stream_on_busy_connection_is_aborted():
    with run_server("--stall-timeout", "0.5") as server, open_channel(server.address) as channel:
        stalled = Upload(channel, build_header(*make_sized_batch(4)))
        request = build_header(*make_sized_batch(0.5), inline=True).SerializeToString()
        wait_until(lambda: channel.unary_unary(get_rpc_path("Evaluate"))(request) and stalled.call.done())
        code, details = stalled.read_failure()
        assert (code, "stalled" in details) == ("UNAVAILABLE", True)
