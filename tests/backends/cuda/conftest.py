import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import lossd
from lossd._utils.array_libraries import JaxLibrary, TorchLibrary
from lossd._utils.device_arrays import DeviceArray
from lossd_server import LocalClient
from lossd_server.backends import open_backend
from tests.conftest import TEST_TARGETS
from tests.optional import require_package
from tests.servers import run_server


@pytest.fixture(scope="session")
def gpu_backend():
    if "cuda" not in TEST_TARGETS:
        pytest.skip("needs a GPU; make gpu-check runs it, and test_emulated.py runs it on the emulator")
    return open_backend("cuda")


@pytest.fixture
def real_gpu(gpu_backend):
    if hasattr(sys.modules["cupy"], "IS_EMULATED"):
        pytest.skip("only a real GPU can show this")


@pytest.fixture
def emulated_gpu(gpu_backend):
    if not hasattr(sys.modules["cupy"], "IS_EMULATED"):
        pytest.skip("it inspects the emulator")


@pytest.fixture
def torch_device(gpu_backend, monkeypatch):
    """The device for PyTorch's tensors. On the emulator, CPU tensors pass for CUDA tensors."""
    torch = require_package("torch")
    if not hasattr(sys.modules["cupy"], "IS_EMULATED"):
        return "cuda"
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=7))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(
        TorchLibrary, "allocate_bytes", lambda self, size, index: torch.empty(size, dtype=torch.uint8)
    )
    return "cpu"


@pytest.fixture
def jax_on_gpu(gpu_backend, monkeypatch):
    """JAX, with a GPU as its default device. On the emulator, its CPU passes for one."""
    jax = require_package("jax")
    if hasattr(sys.modules["cupy"], "IS_EMULATED"):
        monkeypatch.setattr(
            JaxLibrary,
            "wrap_array",
            lambda self, value: DeviceArray(self, value, value.dtype, value.shape, 0, None),
        )
        monkeypatch.setattr("lossd.jax._is_cpu_backend", lambda: False)
        monkeypatch.setattr("lossd._xla_buffers.get_stream", lambda context: 7)
    return jax


@pytest.fixture(scope="session")
def gpu_server(gpu_backend):
    require_package("lossd_server.service.server")
    with run_server("--device", "cuda") as server:
        yield server


@pytest.fixture(scope="session", params=["local", "device_memory"])
def gpu_client(request, gpu_backend):
    """A client for each transport that keeps arrays on the GPU."""
    is_local = request.param == "local"
    with (
        LocalClient(gpu_backend)
        if is_local
        else lossd.Client(request.getfixturevalue("gpu_server").address) as client
    ):
        yield client


@pytest.fixture
def count_transferred_bytes(request, gpu_client, gpu_backend):
    """Returns the bytes that the engine of `gpu_client` has since copied between host and GPU."""

    def read_counter():
        if isinstance(gpu_client, LocalClient):
            return gpu_backend.transfers.transferred_bytes.total()
        return request.getfixturevalue("gpu_server").get_metric("lossd_device_transfer_bytes_total")

    start = read_counter()
    return lambda: read_counter() - start
