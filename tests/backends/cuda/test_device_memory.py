"""A client and a server that share a GPU: the handshake, its limits, the fallbacks and the metrics."""

import os
import socket
from pathlib import Path

import numpy as np
import pytest

import lossd
from lossd._protocol.codec import MessageEncoder
from lossd._protocol.rpcs import GET_TICKET
from lossd._protocol.shared_memory import ACCEPTED, DEVICE_REGION_SIZE, SECRET_BYTES, set_device_tensor
from lossd._requests import build_evaluate_call
from lossd._transport.background import run_inline
from lossd._transport.deadline import Deadline
from lossd._transport.shared_memory_connection import Region, SharedMemoryConnection
from tests.conformance.cases import assert_close, make_random_batch
from tests.servers import wait_until

REGION_BYTES = 2 << 20


@pytest.fixture
def get_ticket(gpu_server):
    with lossd.Client(gpu_server.address) as client:
        client.info()
        channel = client._transport._connection.replicas.only_channel
        yield lambda: run_inline(channel.call_unary(GET_TICKET, Deadline(60)))


def allocate_region(device_index=0):
    from lossd._utils.cuda_driver import DeviceRegion, get_primary_context

    return DeviceRegion.allocate(get_primary_context(device_index), REGION_BYTES)


def is_region_accepted(ticket, descriptor, size):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(ticket.socket)
        connection.sendall(ticket.ticket)
        assert connection.recv(SECRET_BYTES) == ticket.proof
        host_region = Region(1 << 16)
        socket.send_fds(
            connection, [ACCEPTED + DEVICE_REGION_SIZE.pack(size)], [host_region.descriptor, descriptor]
        )
        os.close(descriptor)
        return connection.recv(1) == ACCEPTED


def test_region_must_be_gpu_memory_of_the_stated_size(get_ticket):
    region = allocate_region()
    assert is_region_accepted(get_ticket(), region.export_descriptor(), region.size)
    assert not is_region_accepted(get_ticket(), region.export_descriptor(), 2 * region.size)
    assert not is_region_accepted(get_ticket(), region.export_descriptor(), 1 << 50)
    assert not is_region_accepted(get_ticket(), os.open(os.devnull, os.O_RDWR), region.size)


def test_region_of_another_gpu_is_rejected(get_ticket, emulated_gpu):
    region = allocate_region(1)
    assert not is_region_accepted(get_ticket(), region.export_descriptor(), region.size)


@pytest.mark.parametrize(("has_region", "offset"), [(True, REGION_BYTES - 8), (True, 2), (False, 0)])
def test_tensor_outside_the_region_is_rejected(get_ticket, has_region, offset):
    connection = SharedMemoryConnection(get_ticket(), 1 << 16, 60, allocate_region() if has_region else None)
    call = build_evaluate_call(None, [0], {})
    set_device_tensor(call.request.header.scores, np.dtype("float32"), (1, 4), (0, 1), offset)
    with pytest.raises(lossd.InvalidInput, match="shared GPU memory") as raised:
        run_inline(connection.send_request(call, MessageEncoder(call.request), Deadline(60)))
    assert raised.value.argument == "scores"
    connection.close()


def test_closing_the_client_unmaps_its_region_in_the_server(gpu_backend, gpu_server, emulated_gpu):
    def count_mappings():
        return Path(f"/proc/{gpu_server.process.pid}/maps").read_text().count("emulated-device-memory")

    with lossd.Client(gpu_server.address) as client:
        client.evaluate(gpu_backend.xp.array(np.zeros((3, 4))), [0, 1, 2], gradient=True)
        mapping_count = count_mappings()
    wait_until(lambda: count_mappings() < mapping_count)


@pytest.mark.parametrize(
    "server_name", ["gpu_server", "server"], ids=["without shared memory", "server on a CPU"]
)
def test_arrays_go_through_the_host_where_they_must(request, gpu_backend, local, server_name):
    scores, labels = make_random_batch("softmaxlog", (5, 7))
    has_shared_memory = server_name == "server"
    with lossd.Client(
        request.getfixturevalue(server_name).address, shared_memory=has_shared_memory
    ) as client:
        result = client.evaluate(gpu_backend.xp.array(scores), labels, gradient=True, result_device="input")
        assert client.last_transport == ("shared_memory" if has_shared_memory else "grpc")
        assert has_shared_memory == ("does not share cuda:0" in client.info().notes[-1])
    assert_close(result.dzdx.get(), local.evaluate(scores, labels, gradient=True).dzdx)


def test_shared_host_memory_is_pinned_while_it_is_referenced(gpu_backend):
    runtime, region = gpu_backend.xp.cuda.runtime, Region(1 << 20)

    def is_pinned():
        with gpu_backend.open_session():
            return bool(runtime.pointerGetAttributes(address).type)

    view = gpu_backend.register_host_region(region.mapping)[4096:]
    address = view.ctypes.data
    assert is_pinned()
    del view
    wait_until(lambda: not is_pinned())


@pytest.mark.parametrize("shared_memory", [False, True])
def test_host_arrays_count_in_the_transfer_metrics(gpu_server, local, shared_memory):
    def read_counter():
        return gpu_server.get_metric("lossd_device_transfer_bytes_total", direction="device_to_host")

    (scores, labels), before = make_random_batch("softmaxlog", (10, 4000), np.float32), read_counter()
    with lossd.Client(gpu_server.address, shared_memory=shared_memory) as client:
        result = client.evaluate(scores, labels, gradient=True)
        assert not [note for note in client.info().notes if "disabled" in note]
    assert_close(result.dzdx, local.evaluate(scores, labels, gradient=True).dzdx, np.float32)
    assert read_counter() - before == scores.nbytes
    assert gpu_server.get_metric("lossd_device_total_bytes") > 1 << 30
    assert "lossd_device_utilization_ratio" in gpu_server.fetch_metrics_page()
