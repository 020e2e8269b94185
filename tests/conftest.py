import os

import pytest
from hypothesis import HealthCheck, settings

import lossd
from lossd_server import LocalClient

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TEST_TARGETS = os.environ.get("LOSSD_TEST_ROUTES", "array cpu wire shared").split()
"""The `client` fixture's parameters: a backend (see tests.targets.py), "wire" (TCP) or "shared" (memory)."""


@pytest.fixture(scope="session")
def local():
    """A `LocalClient` on the CPU backend."""
    with LocalClient("cpu") as client:
        yield client


@pytest.fixture(scope="session")
def server():
    """A real `lossd serve` with default settings, shared by the tests that do not disrupt it."""
    from tests.servers import run_server

    with run_server() as default_server:
        yield default_server


@pytest.fixture(scope="session", params=TEST_TARGETS)
def client(request):
    """A client for each test target."""
    if request.param in ("wire", "shared"):
        client = lossd.Client(
            request.getfixturevalue("server").address, shared_memory=request.param == "shared"
        )
    else:
        from tests.targets import create_backend

        client = LocalClient(create_backend(request.param))
    with client:
        yield client
