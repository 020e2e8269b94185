from copy import copy

import pytest

import lossd
from tests.conftest import TEST_TARGETS


@pytest.fixture(scope="session")
def worker_client(request):
    """A shared-memory client, or a `LocalClient` if the test targets exclude "shared"."""
    if "shared" not in TEST_TARGETS:
        yield request.getfixturevalue("local")
        return
    with lossd.Client(request.getfixturevalue("server").address) as client:
        yield client


@pytest.fixture
def recorded_results(worker_client, monkeypatch):
    """The results that `worker_client` receives during the test, one for each call."""
    results, evaluate = [], worker_client.evaluate

    def evaluate_and_record(*arguments, **options):
        result = evaluate(*arguments, **options)
        results.append(copy(result))  # RemoteLoss removes the gradients from the original.
        return result

    monkeypatch.setattr(worker_client, "evaluate", evaluate_and_record)
    return results
