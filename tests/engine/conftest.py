import pytest

from lossd_server import LocalClient
from tests.conftest import TEST_TARGETS
from tests.targets import create_backend


@pytest.fixture(scope="session", params=[target for target in TEST_TARGETS if target in ("cpu", "cuda")])
def local_client(request):
    """A client in this process, for tests of the numbers alone and for those that look inside the engine."""
    with LocalClient(create_backend(request.param)) as client:
        yield client


@pytest.fixture
def engine(local_client):
    local_client._transport.engine.heads.clear()
    return local_client._transport.engine


@pytest.fixture
def start_server():
    """`run_server`, if the test targets include gRPC."""
    if "wire" not in TEST_TARGETS:
        pytest.skip("LOSSD_TEST_ROUTES excludes gRPC")
    from tests.servers import run_server

    return run_server
