"""Memory limits under overload, and with stalled or disconnected clients."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lossd
from lossd_server.service.admission import AdmissionController, MemoryReservation
from lossd_server.service.dispatcher import MAX_STREAMS
from tests.servers import run_server, wait_until
from tests.service.callers import (
    ENDLESS_FIT_OPTIONS,
    MIB,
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
    split_into_chunks,
)


def count_queued_calls(server):
    return server.get_metric("lossd_calls_waiting")


def test_call_above_memory_limit_is_rejected_with_both_sizes(limited_server, connect):
    terabyte = np.broadcast_to(np.float32(0), (1 << 18, 1 << 20))
    with connect(limited_server.address) as client:
        with pytest.raises(lossd.InvalidInput, match=r"\(1 TiB\).*\(64 MiB\)"):
            client.evaluate(terabyte, np.zeros(1 << 18, int))
        # These scores fit, but not together with their float32 gradient.
        with pytest.raises(lossd.InvalidInput, match=r"\(7\d(\.\d+)? MiB\).*\(64 MiB\)"):
            client.evaluate(np.zeros((12_288, 1024), np.float16), np.zeros(12_288, int), gradient=True)
        assert_evaluate_succeeds(client)


def test_small_calls_overtake_queued_large_call(limited_server, connect):
    with connect(limited_server.address) as client:
        with reserve_server_memory(limited_server, 40):
            large = client.submit(*make_sized_batch(30), gradient=True)
            wait_until(lambda: count_queued_calls(limited_server) == 1)
            assert_evaluate_succeeds(client)
            assert not large.done()
        assert_correct_result(large.result(), *make_sized_batch(30))


def test_expired_or_cancelled_call_is_dequeued(limited_server, connect):
    with connect(limited_server.address) as client, reserve_server_memory(limited_server, 40):
        with pytest.raises(lossd.DeadlineExceeded, match=r"within 0\.3 s"):
            client.evaluate(*make_sized_batch(30), timeout=0.3)
        wait_until(lambda: count_queued_calls(limited_server) == 0)
        future = client.submit(*make_sized_batch(30))
        wait_until(lambda: count_queued_calls(limited_server) == 1)
        assert future.cancel()
        wait_until(lambda: count_queued_calls(limited_server) == 0)


def test_full_queue_raises_overloaded_and_client_retries(limited_server, connect):
    def count_rejected_calls():
        return limited_server.get_metric("lossd_errors_total", code="RESOURCE_EXHAUSTED")

    with connect(limited_server.address) as client:
        with (
            reserve_server_memory(limited_server, 40),
            reserve_server_memory(limited_server, 40, other_call_count=1),
            reserve_server_memory(limited_server, 40, other_call_count=2),
        ):
            with pytest.raises(lossd.Overloaded, match="queue is full"):
                client.evaluate(*make_sized_batch(20), timeout=1.5)
            before = count_rejected_calls()
            future = client.submit(*make_sized_batch(20))
            wait_until(lambda: count_rejected_calls() > before)
        assert_correct_result(future.result(), *make_sized_batch(20))


def test_full_queue_rejects_caller_with_most_calls(limited_server, channel):
    with reserve_server_memory(limited_server, 40), lossd.Client(limited_server.address) as client:
        flooding_uploads = [Upload(channel, build_header(*make_sized_batch(40))) for _ in range(2)]
        wait_until(lambda: count_queued_calls(limited_server) == 2)
        other_call = client.submit(*make_sized_batch(20))
        wait_until(lambda: any(upload.call.done() for upload in flooding_uploads))
        assert {upload.call.code().name for upload in flooding_uploads if upload.call.done()} == {
            "RESOURCE_EXHAUSTED"
        }
        for upload in flooding_uploads:
            upload.call.cancel()
            upload.half_close()
    assert_correct_result(other_call.result(), *make_sized_batch(20))


def test_client_killed_during_upload_releases_memory(limited_server):
    cancelled = limited_server.get_metric("lossd_errors_total", code="CANCELLED")
    script = f"""
from tests.service.callers import *
channel, data = open_channel({limited_server.address!r}), make_sized_batch(40)
upload = Upload(channel, build_header(*data)).send(*split_into_chunks(*data)[:20])
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as caller:
        wait_until(lambda: get_reserved_bytes(limited_server) > 40 * MIB)
        caller.kill()
    wait_until(lambda: get_reserved_bytes(limited_server) == 0, seconds=30)
    assert limited_server.get_metric("lossd_errors_total", code="CANCELLED") == cancelled + 1


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_abandoned_call_stops_computing(limited_server, ending):
    async def abandon_fit():
        async with lossd.AsyncClient(limited_server.address) as client:
            fit = client.fit(
                *make_batch(4000, 8), timeout=1 if ending == "timeout" else None, **ENDLESS_FIT_OPTIONS
            )
            await asyncio.wait_for(fit, 1 if ending == "cancel" else None)

    with pytest.raises(lossd.DeadlineExceeded if ending == "timeout" else TimeoutError):
        asyncio.run(abandon_fit())
    # Memory is released only after the call's thread has ended.
    wait_until(lambda: get_reserved_bytes(limited_server) == 0)


def test_stalled_senders_and_readers_are_aborted():
    data = make_sized_batch(24)
    fixed_window = ("grpc.http2.bdp_probe", 0)
    with (
        run_server("--stall-timeout", "1") as server,
        open_channel(server.address, fixed_window) as channel,
    ):
        client = lossd.Client(server.address, shared_memory=False)
        assert_correct_result(client.evaluate(*data, gradient=True), *data)
        stalled_sender = Upload(channel, build_header(*data)).send(split_into_chunks(*data)[0])
        stalled_reader = (
            Upload(channel, build_header(*data, gradient=True)).send(*split_into_chunks(*data)).half_close()
        )
        slow_sender = Upload(channel, build_header(*data))
        wait_until(lambda: slow_sender.send(b"\0").call.done())
        wait_until(lambda: server.get_metric("lossd_errors_total", code="UNAVAILABLE") == 3)
        assert get_reserved_bytes(server) == 0
        for upload in stalled_sender, slow_sender:
            code, details = upload.read_failure()
            assert (code, "stalled" in details) == ("UNAVAILABLE", True)
        # The stream is reset, because a status would be queued behind the unread response.
        assert stalled_reader.read_failure()[0] == "CANCELLED"
        # By now the server has ended the client's idle session too.
        assert_evaluate_succeeds(client)


def test_idle_streams_are_evicted_at_stream_limit(limited_server):
    channels, stop_event = [open_channel(limited_server.address) for _ in range(5)], threading.Event()
    sessions = cycle([channel.stream_stream(get_rpc_path("EvaluateSession")) for channel in channels])
    calls = [next(sessions)(iter(stop_event.wait, True)) for _ in range(MAX_STREAMS + 1)]
    try:
        wait_until(lambda: any(call.done() and "too many open streams" in call.details() for call in calls))
        assert_evaluate_succeeds(lossd.Client(limited_server.address, shared_memory=False, timeout=30))
    finally:
        stop_event.set()
        for channel in channels:
            channel.close()


@pytest.mark.slow
def test_resident_memory_stays_within_limit_under_tenfold_load(connect):
    limit, data = 128 * MIB, make_sized_batch(40)
    with run_server("--memory-limit", limit) as server, ThreadPoolExecutor(32) as pool:
        get_memory_info = psutil.Process(server.process.pid).memory_info

        def call():
            with connect(server.address) as client:
                result = client.evaluate(*data, gradient=True)
            return result.loss, float(result.dzdx[-1, data[1][-1]])

        with connect(server.address) as client:
            assert_correct_result(client.evaluate(*make_sized_batch(1), gradient=True), *make_sized_batch(1))
        idle = peak = get_memory_info().rss
        futures = [pool.submit(call) for _ in range(32)]
        while not all(future.done() for future in futures):
            peak = max(peak, get_memory_info().rss)
            time.sleep(0.002)
        assert {future.result() for future in futures} == {call()}
    assert idle + limit / 4 < peak <= idle + 1.25 * limit


def make_reservation(host, device=0, caller="caller"):
    return MemoryReservation(host, device, caller, 0)


def test_queue_is_round_robin_over_callers():
    async def run_scenario():
        admission, served = AdmissionController(1000, 0, 100), ""
        for caller in "aaaaaabbc":
            admission.reserve_memory(make_reservation(600, caller=caller))
        while admission.running:
            (running,) = admission.running
            served += running.caller
            admission.release_memory(running)
        return served

    assert asyncio.run(run_scenario()) == "aaabcabaa"


def test_small_calls_do_not_starve_a_large_one():
    async def run_scenario():
        admission, large = AdmissionController(1000, 0, 100), make_reservation(990)
        admission.reserve_memory(running := make_reservation(50))
        admission.reserve_memory(large)
        admission.reserve_memory(tiny := make_reservation(10))
        admission.reserve_memory(late := make_reservation(50))
        assert admission.running == {running, tiny}
        admission.release_memory(running)
        assert admission.running == {large, tiny}
        admission.release_memory(large)
        assert admission.running == {late, tiny}

    asyncio.run(run_scenario())


@given(st.lists(st.tuples(st.integers(0, 1000) | st.integers(0, 60), st.integers(0, 500), st.booleans())))
def test_any_call_order_respects_limits_and_drains_queue(events):
    async def run_scenario():
        admission = AdmissionController(1000, 500, len(events))

        def release_oldest():
            assert admission.running or not admission.waiting
            if admission.running:
                admission.release_memory(
                    min(admission.running, key=lambda reservation: reservation.sequence_number)
                )

        for host, device, should_release in events:
            admission.reserve_memory(make_reservation(host, device // 20 if host < 60 else device))
            if should_release:
                release_oldest()
            assert (
                admission.host.used
                == sum(reservation.host_bytes for reservation in admission.running)
                <= 1000
            )
            assert (
                admission.device.used
                == sum(reservation.device_bytes for reservation in admission.running)
                <= 500
            )
        for _ in events:
            release_oldest()
        assert (admission.waiting, admission.host.used, admission.device.used) == ([], 0, 0)

    asyncio.run(run_scenario())
