"""Startup, configuration, monitoring and shutdown of a server."""

import json
import signal
import socket
import subprocess
import sys
from math import inf

import pytest

import lossd
from lossd_server.cgroup import read_cpu_limit, read_memory_limit
from lossd_server.losses.registry import LOSSES
from lossd_server.service.byte_size import parse_byte_size
from lossd_server.service.config import Config
from tests.servers import LOSSD, build_environment, run_server, wait_until
from tests.service.callers import (
    ENDLESS_FIT_OPTIONS,
    MIB,
    assert_evaluate_succeeds,
    build_header,
    get_rpc_path,
    make_batch,
    make_sized_batch,
    open_channel,
    reserve_server_memory,
    run_script,
    split_into_chunks,
)


def run_command(*args, **variables):
    return subprocess.run(
        [*LOSSD, *args], env=build_environment(variables), capture_output=True, text=True, timeout=120
    )


def test_info_and_health(limited_server):
    info = json.loads(run_command("info", "--json", LOSSD_ADDRESS=limited_server.address).stdout)
    assert (info["version"], info["devices"], len(info["losses"])) == (
        lossd.__version__,
        ["cpu"],
        len(LOSSES),
    )
    assert {"memory": 64 * MIB, "queue": 2}.items() <= info["limits"].items()
    assert not [note for note in info["notes"] if "uvloop" in note]
    assert "devices: cpu" in run_command("info", "--server", limited_server.address).stdout.splitlines()
    health = run_command("health", "--server", limited_server.address)
    assert (health.returncode, health.stdout) == (0, "SERVING\n")


def test_version_is_printed():
    assert run_command("--version").stdout == f"lossd {lossd.__version__}\n"


def test_health_fails_in_one_line_without_a_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        health = run_command("health", "--server", address)
    assert (health.returncode, health.stdout) == (1, "")
    assert health.stderr.startswith(f"lossd: the server at {address} is unavailable")
    assert health.stderr.count("\n") == 1


def test_importing_cli_loads_no_large_dependencies():
    script = "import sys, lossd_server.cli; sys.exit(sorted({'grpc', 'numpy'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("option", ["--listen", "--metrics-listen"])
def test_port_in_use_is_an_error(limited_server, option):
    second = run_command(
        "serve", "--device", "cpu", option, limited_server.address, LOSSD_LISTEN="127.0.0.1:0"
    )
    assert (second.returncode, second.stdout) == (1, "")
    assert f"lossd: cannot listen on {limited_server.address}" in second.stderr


def test_metrics_count_calls_errors_time_and_bytes(limited_server, connect, transport):
    names = "calls_total", "errors_total", "call_seconds_count", "queue_wait_seconds_count"
    names += "received_bytes_total", "sent_bytes_total"

    def read_counters():
        return [
            limited_server.get_metric(f"lossd_{name}", loss="svm", transport=transport, token="anonymous")
            for name in names
        ]

    before, (scores, labels) = read_counters(), make_batch()
    with connect(limited_server.address) as client:
        client.evaluate(scores, labels, loss="SVM", gradient=True)
        with pytest.raises(lossd.InvalidInput):
            client.evaluate(scores, labels + 10, loss="svm")
    assert [value - previous for value, previous in zip(read_counters(), before, strict=True)] == [
        2,
        1,
        2,
        2,
        2 * 1536,
        1280,
    ]


def test_client_text_cannot_inject_log_lines_or_metrics(limited_server):
    forged = 'x"}\n{"message": "forged"}\x1b[2J\u2028%s'
    with lossd.Client(limited_server.address) as client, pytest.raises(lossd.InvalidInput):
        client.evaluate(*make_batch(), loss=forged)
    wait_until(lambda: any("forged" in entry.get("details", "") for entry in limited_server.read_log()))
    assert all(entry["message"] != "forged" for entry in limited_server.read_log())
    assert "\x1b" not in limited_server.log_path.read_text()
    assert "forged" not in limited_server.fetch_metrics_page()


def test_blocked_stderr_does_not_block_server():
    serve = [*LOSSD, "serve", "--listen", "127.0.0.1:0", "--device", "cpu"]
    with subprocess.Popen(
        serve, env=build_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        try:
            client = lossd.Client(server.stdout.readline().split()[-1].decode(), timeout=60)
            for _ in range(1500):
                with pytest.raises(lossd.InvalidInput):
                    client.evaluate([[0.0, 0.0]], [0], top_k=3)
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_sigterm_finishes_the_calls_in_flight(local):
    with run_server("--stall-timeout", "120") as server, reserve_server_memory(server, 4) as upload:
        clients = [lossd.Client(server.address, shared_memory=shared) for shared in (True, False)]
        for client in clients:
            assert_evaluate_succeeds(client)
        server.process.terminate()
        wait_until(lambda: any("stopping" in entry["message"] for entry in server.read_log()))
        assert run_command("health", "--server", server.address).returncode == 1
        for client in clients:
            with pytest.raises(lossd.Unavailable):
                client.evaluate(*make_batch(), timeout=0.5)
        header, _ = upload.send(*split_into_chunks(*make_sized_batch(4))).read_response()
        assert header.loss == local.evaluate(*make_sized_batch(4)).loss
        assert server.process.wait(60) == 0
        assert {entry["level"] for entry in server.read_log()} == {"info"}


def test_sigterm_during_long_call_moves_other_callers_to_replica():
    with (
        run_server("--stall-timeout", "120") as stopping,
        run_server() as other,
        reserve_server_memory(stopping, 4) as upload,
        # This client never retries, so only GOAWAY can move it.
        open_channel(
            f"ipv4:{stopping.address},{other.address}", ("grpc.lb_policy_name", "round_robin")
        ) as channel,
    ):
        request = build_header(*make_batch(), inline=True).SerializeToString()
        evaluate = channel.unary_unary(get_rpc_path("Evaluate"))
        wait_until(lambda: evaluate(request) and stopping.get_metric("lossd_calls_total"))
        stopping.process.terminate()
        wait_until(lambda: run_command("health", "--server", stopping.address).returncode)
        for _ in range(20):
            evaluate(request)
        assert not upload.call.done()
        stopping.process.terminate()
        assert stopping.process.wait(60) == 0


def test_drain_timeout_aborts_running_call():
    with run_server("--drain-timeout", "0.5") as server:
        # Compile the kernels, which may take longer than the timeout below.
        lossd.Client(server.address).fit(*make_batch(4000, 8), **ENDLESS_FIT_OPTIONS | {"epochs": 1})
        with pytest.raises(lossd.Unavailable):
            lossd.Client(server.address, timeout=2).fit(
                *make_batch(4000, 8), progress=lambda _: terminate_once(server), **ENDLESS_FIT_OPTIONS
            )
        assert server.process.wait(60) == 0


def terminate_once(server):
    if not any("stopping" in entry["message"] for entry in server.read_log()):
        server.process.terminate()


def test_lost_device_stops_server_with_error():
    script = """
import signal
from lossd_server.backends.base import Backend
from lossd_server.cli import main
signal.signal(signal.SIGUSR1, lambda *_: setattr(Backend, "is_device_lost", True))
main()
"""
    serve = [sys.executable, "-c", script, "serve", "--listen", "127.0.0.1:0", "--device", "cpu"]
    with subprocess.Popen(
        serve, env=build_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline().startswith(b"listening")
            server.send_signal(signal.SIGUSR1)
            assert server.wait(60) == 1
            assert b"lossd: cpu has failed permanently" in server.stderr.read()
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GiB", 4 << 30), ("500 MB", 5 * 10**8), ("1.5gi", 3 << 29), ("1000", 1000), ("64B", 64)],
)
def test_byte_size_is_parsed(text, size):
    assert parse_byte_size("--memory-limit", text) == size


@pytest.mark.parametrize("text", ["0", "-1", "", "lots", "4 gigabytes", "1e9", "9" * 18 + "TB"])
def test_invalid_byte_size_is_rejected(text):
    with pytest.raises(lossd.InvalidInput, match="--memory-limit must be"):
        parse_byte_size("--memory-limit", text)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": "5000"}, 5000),
        ("0::/", {"memory.max": "6000"}, 6000),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "7000"}, 7000),
        ("0::/", {"memory.max": "max"}, inf),
    ],
    ids=["parent", "own", "version 1", "none"],
)
def test_memory_limit_is_read_from_cgroup(tmp_path, groups, files, limit):
    write_cgroup_files(tmp_path, groups, files)
    assert read_memory_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, 1.5),
        ("5:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("5:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, inf),
    ],
)
def test_cpu_limit_is_read_from_cgroup(tmp_path, groups, files, limit):
    write_cgroup_files(tmp_path, groups, files)
    assert read_cpu_limit(tmp_path) == limit


def test_cpu_quota_of_parent_cgroup_sets_thread_count(tmp_path):
    write_cgroup_files(tmp_path, "0::/pod/app", {"pod/cpu.max": "250000 100000"})
    script = f"""
from pathlib import Path
from lossd_server import LocalClient, cgroup
cgroup.read_cpu_limit.__defaults__ = (Path({str(tmp_path)!r}),)
notes = LocalClient("cpu").info().notes
assert any("3 threads" in note for note in notes), notes
"""
    run_script(script, NUMBA_NUM_THREADS="8")


def write_cgroup_files(root, groups, files):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stream_window", "65535"),
        ("stream_window", "1025MiB"),
        ("stream_window", "wide"),
        ("stall_timeout", 0),
        ("drain_timeout", inf),
        ("queue_limit", -1),
        ("log_level", "verbose"),
    ],
)
def test_out_of_range_option_is_rejected(name, value):
    with pytest.raises(lossd.InvalidInput) as raised:
        Config(**{name: value})
    assert raised.value.argument == name


def test_stream_window_range_is_inclusive():
    assert [Config(stream_window=text).get_stream_window_bytes(0) for text in ("64KiB", "1GiB")] == [
        1 << 16,
        1 << 30,
    ]
