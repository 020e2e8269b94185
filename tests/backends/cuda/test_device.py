"""The CUDA backend's transfers, memory and failures, on a GPU or on the emulator."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import log

import numpy as np
import pytest

import lossd
from lossd._utils.arrays import BFLOAT16
from lossd_server import LocalClient
from lossd_server.backends import DeviceError, open_backend
from lossd_server.backends.reference import ReferenceBackend
from tests.conformance.cases import assert_close, make_random_batch
from tests.engine import problems

pytestmark = pytest.mark.usefixtures("gpu_backend")


def test_no_fast_path_is_disabled(gpu_backend):
    assert len(gpu_backend.notes) == 1
    assert gpu_backend.device_uuid
    assert LocalClient().info().devices == ["cuda:0"]


def test_missing_device_is_named():
    with pytest.raises(DeviceError, match="cuda:99"):
        open_backend("cuda:99")


def test_call_leaves_no_context_current(gpu_backend):
    """Restoring a device with `cudaSetDevice` would create a context on GPU 0."""
    from cuda.bindings import driver

    def get_context_after_call():
        LocalClient(gpu_backend).evaluate(*make_random_batch("softmaxlog", (3, 5)), gradient=True)
        return int(driver.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_context_after_call).result() == 0


@pytest.mark.parametrize("shape", [(9, 5003), (2, 3, 130, 130), (9, 3, 43, 43)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_chunked_calls_from_many_threads_give_equal_bits(gpu_backend, monkeypatch, shape, dtype):
    from lossd_server.backends.cuda.transfer import TransferManager

    monkeypatch.setattr(gpu_backend, "transfers", TransferManager(gpu_backend.gpu, 4, 48 << 10))
    scores, labels = make_random_batch("softmaxlog", shape, dtype)
    weights = np.random.default_rng(0).random(labels.shape)
    options = {"instance_weights": weights, "reduction": "none", "gradient": True}
    expected = LocalClient(ReferenceBackend()).evaluate(scores, labels, **options)
    inputs = [scores, gpu_backend.buffers.copy(scores)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda each: LocalClient(gpu_backend).evaluate(each, labels, **options), inputs
        )
    assert_close(first.loss, expected.loss, np.float32)
    assert_close(first.dzdx, expected.dzdx, np.float32)
    assert first.total == second.total
    np.testing.assert_array_equal(first.dzdx, second.dzdx)


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        ("softmaxlog", (43000, 50257)),
        ("softmaxlog", (2**30 + 9, 2)),
        ("softmaxlog", (1, 3, 2**30)),
        ("logistic", (2**31 + 9, 1)),
    ],
    ids=str,
)
def test_more_than_2_to_the_31_scores_in_one_launch(gpu_backend, real_gpu, loss, shape):
    cupy, class_count = gpu_backend.xp, max(shape[1], 2)
    labels = cupy.ones((shape[0], 1, *shape[2:]), np.uint8)
    result = LocalClient(gpu_backend).evaluate(
        cupy.zeros(shape, BFLOAT16), labels, loss=loss, reduction="sum", gradient=True, result_device="input"
    )
    last_gradient = result.dzdx.reshape(*shape[:2], -1)[-1, :, -1].astype(np.float32).get()
    assert_close(result.loss, labels.size * log(class_count), np.float32)
    assert_close(last_gradient, (1 / class_count - (np.arange(class_count) == 1))[-shape[1] :], BFLOAT16)
    del result, labels
    cupy.get_default_memory_pool().free_all_blocks()


def test_running_out_of_memory_fails_only_that_call():
    backend = open_backend("cuda")
    client = LocalClient(backend)
    with backend.gpu.context:
        backend.gpu.pool.set_limit(4 << 20)
    with pytest.raises(lossd.Overloaded, match="out of memory"):
        client.evaluate(*make_random_batch("softmaxlog", (4000, 4000), np.float32), gradient=True)
    assert client.evaluate(np.zeros((3, 4)), [0, 1, 2]).loss == pytest.approx(log(4))
    assert not backend.is_device_lost


def test_cached_head_stays_pinned_until_its_stream_is_idle(gpu_backend, monkeypatch):
    features, labels, weight, bias = problems.make_head_problem()
    client, head = LocalClient(gpu_backend), lossd.Linear(weight, bias)
    heads, synchronize, retained_bytes = client._transport.engine.heads, gpu_backend.synchronize, []
    client.evaluate(features, labels, head=head)

    def evict_then_synchronize():
        heads.clear()
        retained_bytes.append(heads.total_bytes)
        synchronize()

    monkeypatch.setattr(gpu_backend, "synchronize", evict_then_synchronize)
    client.evaluate(features, labels, head=head, head_gradient=True, l2=0.1)
    assert retained_bytes[0] > weight.nbytes


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-5), ("high", 3e-3), ("medium", 3e-2)])
def test_matmul_precision_bounds_the_error(gpu_backend, local, precision, tolerance):
    features, labels, *head = problems.make_head_problem("softmaxlog", (64,), 100, 32)
    options = {"head": tuple(head), "head_gradient": True, "matmul_precision": precision}
    actual = LocalClient(gpu_backend).evaluate(features.astype(np.float32), labels, **options).dzdw
    expected = local.evaluate(features, labels, **options).dzdw
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


KERNEL_FAULT = """
import numpy as np, pytest
from lossd import Unavailable
from lossd_server.backends import open_backend
from lossd_server.backends.base import LossPass
from lossd_server.backends.context import CallContext
from lossd_server.losses.registry import LOSSES

backend = open_backend("cuda")
with pytest.raises(Unavailable, match="has failed"), backend.open_session():
    out_of_range = backend.xp.full(1, 2**30, np.int32)
    loss_pass = LossPass(LOSSES["svm"].formula, 1.0, out_of_range)
    backend.run_passes(backend.xp.zeros((1, 2, 1)), [loss_pass], CallContext())
print(backend.is_device_lost)
"""


def test_kernel_fault_marks_the_device_lost(real_gpu):
    assert (
        subprocess.run([sys.executable, "-c", KERNEL_FAULT], capture_output=True, text=True).stdout
        == "True\n"
    )
