"""Test data, and clients that use only generated code, as a client in another language would."""

import queue
import subprocess
import sys
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from scipy.special import log_softmax

from lossd.v1.evaluate_pb2 import EvaluateRequest, EvaluateStreamRequest, EvaluateStreamResponse
from lossd.v1.tensor_pb2 import DTYPE_FLOAT32, DTYPE_INT64, Tensor
from tests.servers import build_environment, wait_until

MIB = 1 << 20
DEDICATED_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
ENDLESS_FIT_OPTIONS = {"epochs": 100_000, "batch_size": 1, "learning_rate": 1e-3}
"""Options with which a fit runs until it is cancelled."""


def make_batch(row_count=32, class_count=10, seed=0):
    generator = np.random.default_rng(seed)
    return generator.random((row_count, class_count), np.float32), generator.integers(
        class_count, size=row_count
    )


def make_sized_batch(mebibytes, seed=0):
    return make_batch(int(mebibytes * 256), 1024, seed)


def assert_correct_result(result, scores, labels):
    log_probabilities, label_indices = log_softmax(scores, axis=1), (np.arange(len(labels)), labels)
    assert result.loss == pytest.approx(-log_probabilities[label_indices].mean(dtype=np.float64), rel=1e-5)
    if result.dzdx is not None:
        expected = np.exp(log_probabilities)
        expected[label_indices] -= 1
        assert np.abs(result.dzdx * len(labels) - expected).max() < 1e-5


def assert_evaluate_succeeds(client):
    assert_correct_result(client.evaluate(*make_batch(), gradient=True), *make_batch())


def build_header(scores, labels, inline=False, **options):
    return EvaluateRequest(
        scores=Tensor(dtype=DTYPE_FLOAT32, shape=scores.shape, data=scores.tobytes() if inline else b""),
        labels=Tensor(dtype=DTYPE_INT64, shape=labels.shape, data=labels.tobytes() if inline else b""),
        **options,
    )


def split_into_chunks(*arrays, size=MIB):
    data = b"".join(array.tobytes() for array in arrays)
    return [data[start : start + size] for start in range(0, len(data), size)]


def open_channel(address, *options):
    return grpc.insecure_channel(address, [*DEDICATED_CHANNEL_OPTIONS, *options])


def get_rpc_path(name):
    return f"/lossd.v1.LossService/{name}"


class Upload:
    """An EvaluateStream call that the test sends one message at a time."""

    def __init__(self, channel, header, timeout=60):
        self._send_queue = queue.SimpleQueue()
        invoke = channel.stream_stream(
            get_rpc_path("EvaluateStream"),
            EvaluateStreamRequest.SerializeToString,
            EvaluateStreamResponse.FromString,
        )
        self.call = invoke(iter(self._send_queue.get, None), timeout=timeout)
        self._send_queue.put(EvaluateStreamRequest(header=header))

    def send(self, *chunks):
        for chunk in chunks:
            self._send_queue.put(EvaluateStreamRequest(chunk=chunk))
        return self

    def half_close(self):
        self._send_queue.put(None)
        return self

    def read_response(self):
        first, *others = self.half_close().call
        return first.header, b"".join(message.chunk for message in others)

    def read_failure(self):
        with pytest.raises(grpc.RpcError):
            list(self.call)
        self.half_close()
        return self.call.code().name, self.call.details()


@contextmanager
def reserve_server_memory(server, mebibytes, other_call_count=0):
    """Starts a call whose header declares `mebibytes` of data, while `other_call_count` calls are active."""

    def count_calls():
        return server.get_metric("lossd_calls_running") + server.get_metric("lossd_calls_waiting")

    wait_until(lambda: count_calls() == other_call_count)
    with open_channel(server.address) as channel:
        upload = Upload(channel, build_header(*make_sized_batch(mebibytes)))
        try:
            wait_until(lambda: count_calls() == other_call_count + 1)
            yield upload
        finally:
            upload.call.cancel()
            upload.half_close()


def get_reserved_bytes(server):
    return server.get_metric("lossd_memory_in_use_bytes")


def write_tls_options(directory, certificate):
    """Writes a trustme certificate to `directory`, and returns the options of `lossd serve` for it."""
    certificate.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    certificate.private_key_pem.write_to_path(directory / "key.pem")
    return "--tls-cert", directory / "cert.pem", "--tls-key", directory / "key.pem"


def run_script(script, **variables):
    preamble = "import os, lossd\nfrom tests.service.callers import *\n"
    subprocess.run(
        [sys.executable, "-c", preamble + script], env=build_environment(variables), check=True, timeout=120
    )
