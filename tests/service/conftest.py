import pytest

import lossd
from tests.servers import run_server, wait_until
from tests.service.callers import get_reserved_bytes, open_channel

TRANSPORTS = {"grpc": False, "shared_memory": True}


@pytest.fixture(scope="session")
def limited_server_process():
    with run_server("--memory-limit", "64MiB", "--queue-limit", "2", "--stall-timeout", "60") as server:
        yield server


@pytest.fixture
def limited_server(limited_server_process):
    """A server with 64 MiB and a queue of 2. Every test must leave all of its memory free."""
    yield limited_server_process
    wait_until(
        lambda: (
            get_reserved_bytes(limited_server_process)
            == limited_server_process.get_metric("lossd_calls_waiting")
            == 0
        )
    )


@pytest.fixture
def channel(limited_server):
    with open_channel(limited_server.address) as channel:
        yield channel


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def connect(transport):
    return lambda address, **options: lossd.Client(address, shared_memory=TRANSPORTS[transport], **options)
