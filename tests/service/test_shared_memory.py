"""The shared-memory transport, including invalid regions and tickets."""

import asyncio
import mmap
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import lossd
from lossd._protocol.shared_memory import ACCEPTED, F_SEAL_SHRINK, LENGTH_PREFIX, add_seals, create_memfd
from lossd._transport.shared_memory import MAX_LEASED_REGIONS
from lossd.v1.service_pb2 import EvaluateSessionRequest, EvaluateSessionResponse, GetTicketResponse
from lossd_server.backends.reference import ReferenceBackend
from lossd_server.service import shared_memory_transport
from lossd_server.service.authentication import Caller
from tests.servers import run_server, wait_until
from tests.service.callers import (
    MIB,
    assert_correct_result,
    assert_evaluate_succeeds,
    build_header,
    get_rpc_path,
    make_batch,
    make_sized_batch,
    run_script,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def list_regions(server):
    return [
        region for region in psutil.Process(server.process.pid).memory_maps(False) if "memfd:" in region.path
    ]


def count_calls(server, transport):
    return server.get_metric("lossd_calls_total", transport=transport)


def get_ticket(channel):
    return GetTicketResponse.FromString(channel.unary_unary(get_rpc_path("GetTicket"))(b""))


@contextmanager
def present_ticket(ticket):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(ticket.socket)
        connection.sendall(ticket.ticket)
        yield connection


@contextmanager
def send_region(channel, size=MIB, sealed=True, allocated=True):
    """Yields a socket on which a region was sent, and the client's mapping of the region."""
    ticket = get_ticket(channel)
    with present_ticket(ticket) as connection, os.fdopen(create_memfd(), "r+b") as file:
        assert connection.recv(100) == ticket.proof
        os.posix_fallocate(file.fileno(), 0, size) if allocated else file.truncate(size)
        if sealed:
            add_seals(file.fileno(), F_SEAL_SHRINK)
        mapping = mmap.mmap(file.fileno(), size)
        socket.send_fds(connection, [ACCEPTED], [file.fileno()])
        yield connection, mapping


def send_header(connection, header):
    message = EvaluateSessionRequest(header=header).SerializeToString()
    connection.sendall(LENGTH_PREFIX.pack(len(message)) + message)
    (length,) = LENGTH_PREFIX.unpack(connection.recv(LENGTH_PREFIX.size))
    return EvaluateSessionResponse.FromString(connection.recv(length))


def build_region_header(scores_offset, labels_offset, data):
    header = build_header(*data, gradient=True)
    header.scores.region_offset, header.labels.region_offset = scores_offset, labels_offset
    return header


def test_shared_memory_is_default_and_regions_are_reused(limited_server):
    before, data = count_calls(limited_server, "shared_memory"), make_sized_batch(2)
    others = {region.addr for region in list_regions(limited_server)}
    with lossd.Client(limited_server.address) as client:
        for _ in range(10):
            result = client.evaluate(*data, gradient=True)
        assert len({region.addr for region in list_regions(limited_server)} - others) == 2
    wait_until(lambda: count_calls(limited_server, "shared_memory") == before + 10)
    wait_until(lambda: {region.addr for region in list_regions(limited_server)} <= others)
    assert_correct_result(result, *data)


def test_returned_array_is_never_overwritten(limited_server, connect):
    with connect(limited_server.address) as client:
        results = [
            client.evaluate(*make_sized_batch(1, seed), gradient=True)
            for seed in range(3 * MAX_LEASED_REGIONS)
        ]
        assert len(list_regions(limited_server)) < 2 * MAX_LEASED_REGIONS
        for seed, result in enumerate(results):
            assert_correct_result(result, *make_sized_batch(1, seed))
        row = results[0].dzdx[5]
        expected = row.copy()
        results.clear()
        for seed in range(3 * MAX_LEASED_REGIONS):
            results.append(client.evaluate(*make_sized_batch(1, 99 + seed), gradient=True))
    assert (row == expected).all()


def test_region_held_by_forked_child_is_not_reused(limited_server):
    script = """
client = lossd.Client()
result = client.evaluate(*make_sized_batch(1), gradient=True)
reader, writer = os.pipe()
if (child := os.fork()) == 0:
    os.read(reader, 1)
    assert_correct_result(result, *make_sized_batch(1))
    os._exit(0)
del result
client.evaluate(*make_sized_batch(1, seed=1), gradient=True)
os.write(writer, b"!")
assert os.waitpid(child, 0)[1] == 0
"""
    run_script(script, LOSSD_ADDRESS=limited_server.address)


def test_reused_memory_does_not_leak_previous_call(limited_server, connect):
    scores, labels = make_sized_batch(1)
    with connect(limited_server.address) as client:
        for dtype in np.float32, np.float16:
            client.evaluate(scores.astype(dtype), labels, gradient=True)
            ignored = client.evaluate(scores.astype(dtype), np.full_like(labels, -100), gradient=True)
            assert not ignored.dzdx.any()


def test_response_larger_than_region_is_sent_as_chunks(limited_server, local):
    head = lossd.Linear(make_batch(4000, 200)[0])
    with lossd.Client(limited_server.address) as client:
        for _ in range(2):
            result = client.evaluate(*make_batch(4, 200), head=head, head_gradient=True, gradient=True)
    expected = local.evaluate(*make_batch(4, 200), head=head, head_gradient=True, gradient=True)
    np.testing.assert_allclose(result.dzdw, expected.dzdw, atol=1e-6)
    np.testing.assert_allclose(result.dzdx, expected.dzdx, atol=1e-6)


def test_idle_regions_stay_within_the_memory_limit(limited_server):
    clients = [lossd.Client(limited_server.address) for _ in range(5)]
    for client in clients * 2:
        assert_correct_result(client.evaluate(*make_sized_batch(24), gradient=True), *make_sized_batch(24))
    assert 24 * MIB <= sum(region.rss for region in list_regions(limited_server)) <= 64 * MIB


def test_region_of_killed_client_is_unmapped(limited_server):
    script = f"""
import lossd
from tests.service.callers import make_sized_batch
client, data = lossd.Client({limited_server.address!r}), make_sized_batch(40)
while True:
    print(client.evaluate(*data, gradient=True).loss, flush=True)
"""

    def list_client_regions():
        return [region for region in list_regions(limited_server) if region.size >= 40 * MIB]

    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        mapped = list_client_regions()
        process.kill()
    assert mapped
    wait_until(lambda: not list_client_regions())


def test_ticket_is_single_use(channel):
    ticket = get_ticket(channel)
    with present_ticket(ticket) as first:
        assert first.recv(100) == ticket.proof
    with present_ticket(ticket) as second:
        assert second.recv(100) == b""


@pytest.mark.parametrize("expired", [False, True])
def test_expired_ticket_is_rejected(monkeypatch, expired):
    async def run_handshake():
        listener = shared_memory_transport.SharedMemoryListener(
            SimpleNamespace(backend=ReferenceBackend()), None, max_region_bytes=MIB, stall_timeout=60
        )
        ticket = listener.issue_ticket(Caller("name", "name", "peer"))
        with present_ticket(ticket) as connection:
            response = await asyncio.to_thread(connection.recv, 100)
        await listener.close()
        assert response == (b"" if expired else ticket.proof)

    monkeypatch.setattr(shared_memory_transport, "TICKET_LIFETIME_SECONDS", -1 if expired else 60)
    asyncio.run(run_handshake())


@pytest.mark.parametrize("defect", [{"sealed": False}, {"allocated": False}, {"size": 65 * MIB}], ids=str)
def test_invalid_region_is_rejected(channel, defect):
    with send_region(channel, **defect) as (connection, _):
        assert connection.recv(1) == b""


def test_accepted_region_is_sealed_and_bounds_checked(channel):
    with send_region(channel) as (connection, mapping):
        assert connection.recv(1) == ACCEPTED
        for remove_pages in lambda: mapping.resize(4096), lambda: mapping.madvise(mmap.MADV_REMOVE):
            with pytest.raises(PermissionError):
                remove_pages()
        for offset in MIB - 1276, 2**64 - 64, 4098:
            assert (
                "scores has region_offset"
                in send_header(connection, build_region_header(offset, 0, make_batch())).failure.details
            )
        assert send_header(
            connection, build_region_header(4096, 0, make_batch())
        ).header.loss == pytest.approx(np.log(10))


def test_modifying_region_during_call_does_not_crash_server(limited_server, channel):
    data = make_batch(100_000, 4)
    with send_region(channel, 4 * MIB) as (connection, mapping):
        assert connection.recv(1) == ACCEPTED
        labels, done = np.frombuffer(mapping, np.int64, 100_000), threading.Event()

        def rewrite():
            while not done.is_set():
                for value in 1 << 30, *[0] * 20, -(1 << 30), *[3] * 20:
                    labels.fill(value)

        (rewriter := threading.Thread(target=rewrite)).start()
        try:
            codes = {
                send_header(connection, build_region_header(MIB, 0, data)).failure.code for _ in range(200)
            }
        finally:
            done.set()
            rewriter.join()
    assert codes <= {"", "INVALID_ARGUMENT"}
    assert_evaluate_succeeds(lossd.Client(limited_server.address))


def test_socket_file_is_replaced_after_crash_and_removed_at_exit(tmp_path):
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as crashed:
        crashed.bind(str(path))
    with run_server("--shared-memory-socket", path) as server:
        assert_evaluate_succeeds(lossd.Client(server.address))
        wait_until(lambda: count_calls(server, "shared_memory") == 1)

        # As on another host, where the path is absent or belongs to another listener.
        path.unlink()
        assert_evaluate_succeeds(lossd.Client(server.address))
        with socket.create_server(str(path), family=socket.AF_UNIX) as impostor:
            impostor.settimeout(60)
            future = lossd.Client(server.address).submit(*make_batch())
            with impostor.accept()[0] as connection, suppress(ConnectionError):
                connection.sendall(connection.recv(100))
                assert socket.recv_fds(connection, 1, 1)[:2] == (b"", [])
        assert_correct_result(future.result(), *make_batch())
        wait_until(lambda: count_calls(server, "grpc") == 2)

        server.process.terminate()
        assert server.process.wait(60) == 0
    assert not path.exists()


def test_server_reports_that_shared_memory_is_disabled():
    with run_server("--no-shared-memory") as server:
        client = lossd.Client(server.address)
        assert_evaluate_succeeds(client)
        assert client._transport.last_transport == "grpc"
        note = "shared memory is unavailable on the server: --no-shared-memory is set"
        assert note in client.info().notes
        wait_until(lambda: any(entry["message"] == note for entry in server.read_log()))
        wait_until(lambda: count_calls(server, "grpc") == 1)


def test_last_transport_is_recorded(limited_server, connect, transport):
    with connect(limited_server.address) as client:
        assert not [note for note in client.info().notes if "shared memory" in note]
        assert client._transport.last_transport is None
        assert_evaluate_succeeds(client)
        assert client._transport.last_transport == transport


def test_unreachable_socket_is_logged_and_shown_in_info(tmp_path, caplog):
    caplog.set_level("INFO", "lossd")
    with run_server("--shared-memory-socket", tmp_path / "socket") as server:
        (tmp_path / "socket").unlink()
        assert "Unix socket is unreachable" in lossd.Client(server.address).info().notes[-1]
    assert "Unix socket is unreachable" in caplog.text


def test_unsupported_client_warns_and_uses_grpc(limited_server, monkeypatch, caplog):
    # The kernel rejects unknown flags, as an old one rejects MFD_ALLOW_SEALING.
    monkeypatch.setattr("lossd._protocol.shared_memory._MFD_ALLOW_SEALING", 1 << 20)
    with lossd.Client(limited_server.address) as client:
        assert_evaluate_succeeds(client)
        assert client._transport.last_transport == "grpc"
        assert "memfd_create: Invalid argument" in client.info().notes[-1]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize("closed", [False, True])
def test_writes_to_result_are_private_after_fork(limited_server, closed):
    script = f"""
client = lossd.Client()
dzdx = client.evaluate(*make_sized_batch(1), gradient=True).dzdx
assert client._transport.last_transport == "shared_memory"
if {closed}:
    client.close()
for value in 1, 2:
    dzdx[0] = value
    expected = dzdx.copy()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        is_unchanged = (dzdx == expected).all()
        dzdx[:] = -1
        os._exit(0 if is_unchanged else 1)
    dzdx[1] = 10 * value
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0
    expected[1] = 10 * value
    assert (dzdx == expected).all()
del dzdx
data = make_sized_batch(1, seed=1)
assert_correct_result(client.evaluate(*data, gradient=True), *data)
"""
    run_script(script, LOSSD_ADDRESS=limited_server.address)
