"""Client behavior with restarts, lost replicas, forks and proxies."""

import gc
import pickle
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import lossd
from lossd_server import LocalClient
from tests.optional import require_package
from tests.servers import run_server, suspend_server, wait_until
from tests.service.callers import (
    ENDLESS_FIT_OPTIONS,
    assert_correct_result,
    assert_evaluate_succeeds,
    make_batch,
    make_sized_batch,
    reserve_server_memory,
    run_script,
)


def test_calls_survive_kill_9_and_a_restart(connect):
    data, head = make_sized_batch(30), lossd.Linear(make_batch(10, 10)[0])
    with run_server("--memory-limit", "64MiB") as first, connect(first.address) as client:
        head_loss = client.evaluate(*make_batch(), head=head).loss
        with reserve_server_memory(first, 40):
            in_flight = client.submit(*data, gradient=True)
            wait_until(lambda: first.get_metric("lossd_calls_waiting") == 1)
            first.process.kill()
            first.process.wait()
        with pytest.raises(lossd.Unavailable, match=first.address):
            client.evaluate(*make_batch(), timeout=0.5)
        with run_server("--listen", first.address):
            assert_correct_result(in_flight.result(), *data)
            assert client.evaluate(*make_batch(), head=head).loss == head_loss


def test_calls_are_spread_over_replicas_and_survive_the_loss_of_one():
    with run_server() as one, run_server() as two:
        client = lossd.Client([one.address, two.address.replace("127.0.0.1", "localhost")])
        for _ in range(300):
            client.evaluate(*make_batch())
        assert min(item.get_metric("lossd_calls_total") for item in (one, two)) > 120
        futures = [client.submit(*make_sized_batch(2, seed), gradient=True) for seed in range(16)]
        one.process.kill()
        for seed, future in enumerate(futures):
            assert_correct_result(future.result(), *make_sized_batch(2, seed))
        assert_evaluate_succeeds(client)


def test_first_connection_times_out_with_address_in_error():
    with socket.socket() as refusing, socket.create_server(("127.0.0.1", 0)) as silent:
        refusing.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{item.getsockname()[1]}" for item in (refusing, silent)]
        futures = [lossd.Client(address, timeout=3600).submit(*make_batch()) for address in addresses]
        for address, future in zip(addresses, futures, strict=True):
            with pytest.raises(lossd.Unavailable, match=address):
                future.result(timeout=60)


def test_suspended_server_causes_deadline_exceeded(limited_server, connect):
    with connect(limited_server.address) as client:
        assert_evaluate_succeeds(client)
        with (
            suspend_server(limited_server),
            pytest.raises(lossd.DeadlineExceeded, match=limited_server.address),
        ):
            client.evaluate(*make_batch(seed=1), timeout=0.2)
        assert_evaluate_succeeds(client)


def test_fit_progress_resets_default_timeout(limited_server):
    def interrupt_after_timeout(epoch):
        if time.monotonic() > interrupt_time:
            raise InterruptedError

    lossd.Client(limited_server.address).fit(*make_batch(4000, 8), epochs=1)
    interrupt_time = time.monotonic() + 2.5
    with pytest.raises(InterruptedError):
        lossd.Client(limited_server.address, timeout=1.5).fit(
            *make_batch(4000, 8), progress=interrupt_after_timeout, **ENDLESS_FIT_OPTIONS
        )


def test_threads_share_a_client(limited_server, connect):
    with connect(limited_server.address) as client, ThreadPoolExecutor(8) as threads:

        def call(seed):
            data = make_batch(1 + seed * 7, 300, seed)
            assert_correct_result(client.evaluate(*data, gradient=True), *data)

        list(threads.map(call, range(100)))


def test_pickled_client_works(limited_server, connect):
    with connect(limited_server.address) as client:
        assert_evaluate_succeeds(client)
        assert_evaluate_succeeds(pickle.loads(pickle.dumps(client)))
        assert repr(client) == f"Client('{limited_server.address}')"
    assert repr(LocalClient("cpu")) == "LocalClient()"


@pytest.mark.parametrize("closed", [True, False])
def test_clients_leak_no_threads_or_descriptors(limited_server, connect, closed):
    def count_resources():
        gc.collect()
        return np.array([psutil.Process().num_fds(), threading.active_count()])

    def use_client():
        client = connect(limited_server.address)
        assert_evaluate_succeeds(client)
        if closed:
            client.close()
            return client
        return None

    use_client()
    before = count_resources()
    clients = [use_client() for _ in range(20)]
    wait_until(lambda: (count_resources() <= before + 2).all(), seconds=20)
    del clients


@pytest.mark.parametrize("busy", [False, True])
def test_parent_and_children_can_call_after_fork(limited_server, transport, busy):
    script = f"""
import threading
client = lossd.Client(shared_memory={transport == "shared_memory"}, timeout=30)
def keep_busy():
    while running:
        assert_evaluate_succeeds(client)
        client.submit(*make_batch()).result()
running = {busy}
other = threading.Thread(target=keep_busy)
other.start()
try:
    for _ in range(8):
        assert_evaluate_succeeds(client)
        client.submit(*make_batch()).result()
        if (child := os.fork()) == 0:
            assert_evaluate_succeeds(client)
            assert_correct_result(client.submit(*make_sized_batch(2)).result(), *make_sized_batch(2))
            os._exit(0)
        assert_evaluate_succeeds(client)
        assert os.waitpid(child, 0)[1] == 0
finally:
    running = False
"""
    run_script(script, LOSSD_ADDRESS=limited_server.address)


@pytest.mark.slow
def test_fork_after_closing_last_client_does_not_hang(limited_server):
    script = """
for _ in range(1000):
    with lossd.Client() as client:
        client.fit(np.eye(4), [0, 1, 0, 1], epochs=1)
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
"""
    run_script(script, LOSSD_ADDRESS=limited_server.address)


@pytest.mark.slow
def test_forked_data_loader_workers_can_call(limited_server, transport):
    require_package("torch")
    script = f"""
from torch.utils.data import DataLoader
client = lossd.Client(shared_memory={transport == "shared_memory"}, timeout=30)
def score(seeds):
    return client.evaluate(*make_batch(seed=seeds[0])).loss
for epoch in range(3):
    expected = [score([seed]) for seed in range(8)]
    loader = DataLoader(range(8), num_workers=2, collate_fn=score, multiprocessing_context="fork")
    assert list(loader) == expected
"""
    run_script(script, LOSSD_ADDRESS=limited_server.address)


def test_calls_do_not_go_through_a_web_proxy(limited_server):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "grpc_proxy": url, "no_proxy": ""}
        run_script(
            "assert_evaluate_succeeds(lossd.Client())", LOSSD_ADDRESS=limited_server.address, **proxies
        )


@pytest.mark.parametrize("address", ["", "http://host:1", "host:70000", "host:port", [], 50051, "a:1,,b:2"])
def test_invalid_address_is_rejected(address):
    with pytest.raises(lossd.InvalidInput, match="HOST:PORT"):
        lossd.Client(address)


def test_importing_client_loads_no_large_dependencies():
    heavy = {"grpc", "numba", "cupy", "torch", "lossd_server"}
    script = f"import sys, lossd; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("closed", [False, True])
def test_subprocess_with_preexec_fn_runs_after_a_call(limited_server, closed):
    script = f"""
client = lossd.Client(shared_memory=False)
assert_evaluate_succeeds(client)
if {closed}:
    client.close()
for _ in range(200):
    subprocess.run(["true"], preexec_fn=os.getpid, check=True)
assert_evaluate_succeeds(client)
"""
    run_script(script, LOSSD_ADDRESS=limited_server.address)
