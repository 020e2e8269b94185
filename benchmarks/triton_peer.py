"""Triton Inference Server running PyTorch's cross-entropy and its gradient.

Its dependencies conflict with lossd's, so this module runs in .venv-peer, on Python 3.11.
"""

import os
import shutil
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
from tritonclient import grpc as triton

from benchmarks.remote_driver import TimedCall, serve_timing_requests

TENSOR_SPECS = {"scores": ("input", "FP32", "-1, -1"), "labels": ("input", "INT64", "-1")}
TENSOR_SPECS |= {"loss": ("output", "FP32", "1"), "dzdx": ("output", "FP32", "-1, -1")}

MODEL_SOURCE = """
import os

import torch
import triton_python_backend_utils as utils


class TritonPythonModel:
    def initialize(self, arguments):
        torch.set_num_threads(len(os.sched_getaffinity(0)))

    def execute(self, requests):
        responses = []
        for request in requests:
            arrays = [utils.get_input_tensor_by_name(request, name) for name in ("scores", "labels")]
            x, c = (torch.from_numpy(array.as_numpy()) for array in arrays)
            loss = torch.nn.functional.cross_entropy(x.requires_grad_(), c)
            loss.backward()
            outputs = utils.Tensor("loss", loss.detach()[None].numpy()), utils.Tensor("dzdx", x.grad.numpy())
            responses.append(utils.InferenceResponse(list(outputs)))
        return responses
"""

GLIBC_TUNABLES = "glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1:glibc.malloc.trim_threshold=4294967296"
"""Makes glibc reuse freed memory, which avoids page faults and speeds Triton up on large tensors."""


def create_client(address: str) -> triton.InferenceServerClient:
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    return triton.InferenceServerClient(address, channel_args=options)


@contextmanager
def run_triton_server(directory: Path) -> Iterator[str]:
    site_packages = Path(sysconfig.get_path("platlib"))
    server_directory = site_packages / "pytriton/tritonserver"
    shutil.copytree(server_directory / "backends", directory / "backends")
    stub = (
        server_directory
        / "python_backend_stubs"
        / sysconfig.get_python_version()
        / "triton_python_backend_stub"
    )
    shutil.copy(stub, directory / "backends/python")
    model_directory = directory / "models/loss"
    (model_directory / "1").mkdir(parents=True)
    (model_directory / "1/model.py").write_text(MODEL_SOURCE)
    fields = [
        f'{role} {{ name: "{name}" data_type: TYPE_{dtype} dims: [{dims}] }}'
        for name, (role, dtype, dims) in TENSOR_SPECS.items()
    ]
    (model_directory / "config.pbtxt").write_text(
        "\n".join(['backend: "python"', "instance_group { kind: KIND_CPU }", *fields])
    )
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        host, port = port_probe.getsockname()
    flags = {
        "model-repository": model_directory.parent,
        "backend-directory": directory / "backends",
        "grpc-address": host,
    }
    flags |= {"grpc-port": port, "allow-http": "false", "allow-metrics": "false", "log-info": "false"}
    environment = os.environ | {
        "GLIBC_TUNABLES": GLIBC_TUNABLES,
        "LD_LIBRARY_PATH": f"{site_packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
    }
    command = [server_directory / "bin/tritonserver", *[f"--{name}={value}" for name, value in flags.items()]]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while not is_model_ready(f"{host}:{port}"):
                assert server.poll() is None, "Triton Inference Server did not start"
                time.sleep(0.2)
            yield f"{host}:{port}"
        finally:
            server.terminate()


def is_model_ready(address: str) -> bool:
    with suppress(triton.InferenceServerException), create_client(address) as client:
        return client.is_model_ready("loss")
    return False


def prepare_call(
    address: str, cleanup: ExitStack, scores: np.ndarray, labels: np.ndarray, shared_memory: bool
) -> TimedCall:
    client = create_client(address)
    scores_input = triton.InferInput("scores", scores.shape, "FP32")
    labels_input = triton.InferInput("labels", labels.shape, "INT64")
    dzdx_output = triton.InferRequestedOutput("dzdx")
    inputs, outputs = [scores_input, labels_input], [triton.InferRequestedOutput("loss"), dzdx_output]

    def call_over_tcp() -> tuple[float, np.ndarray]:
        scores_input.set_data_from_numpy(scores)
        labels_input.set_data_from_numpy(labels)
        response = client.infer("loss", inputs, outputs=outputs)
        return response.as_numpy("loss")[0], response.as_numpy("dzdx")

    if not shared_memory:
        return call_over_tcp

    def attach_region(tensor: triton.InferInput | triton.InferRequestedOutput) -> np.ndarray:
        region = SharedMemory(create=True, size=scores.nbytes)
        cleanup.callback(region.unlink)
        client.register_system_shared_memory(region.name, f"/{region.name}", scores.nbytes)
        tensor.set_shared_memory(region.name, scores.nbytes)
        return np.ndarray(scores.shape, scores.dtype, region.buf)

    shared_scores, shared_dzdx = attach_region(scores_input), attach_region(dzdx_output)

    def call_over_shared_memory() -> tuple[float, np.ndarray]:
        np.copyto(shared_scores, scores)
        labels_input.set_data_from_numpy(labels)
        return client.infer("loss", inputs, outputs=outputs).as_numpy("loss")[0], shared_dzdx

    return call_over_shared_memory


def main() -> None:
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        address = cleanup.enter_context(run_triton_server(directory))
        serve_timing_requests(partial(prepare_call, address, cleanup))


if __name__ == "__main__":
    main()
