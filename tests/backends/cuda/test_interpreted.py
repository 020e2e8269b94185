"""Without a GPU: the fused kernels are correct in Triton's interpreter, and faulty ones are caught."""

import os
import subprocess
import sys

import pytest

from lossd_server import LocalClient
from lossd_server.backends import DeviceError, open_backend, reference
from tests.optional import require_package


@pytest.mark.slow
@pytest.mark.parametrize("tests", ["tests/conformance", "tests/backends/cuda/test_kernels.py"])
def test_suite_passes_in_the_interpreter(tests):
    require_package("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1", "LOSSD_TEST_ROUTES": "interpreter"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", tests], env=environment, check=True)


@pytest.fixture
def faulty_backend():
    """A device on which no kernel launches."""
    require_package("triton")
    from lossd_server.backends.cuda.fused import FusedBackend

    class FaultyBackend(FusedBackend):
        def launch(self, variant, operands, program_count):
            raise RuntimeError("no kernel image is available")

    return FaultyBackend()


def test_failing_kernels_are_disabled_and_reported(faulty_backend, caplog):
    from lossd_server.backends.cuda import kernels, self_test

    self_test.check_backend(faulty_backend)
    client = LocalClient(faulty_backend)
    assert faulty_backend.disabled_kernels == {*self_test.CASES, kernels.scale_gradient}
    assert any("evaluate_long_rows" in note and "no kernel image" in note for note in client.info().notes)
    assert "no kernel image" in caplog.text
    assert client.evaluate([[0, 0, 0]], [1], loss="svm").loss == 2


def test_wrong_tensor_core_product_is_disabled_and_reported(faulty_backend):
    from lossd_server.backends.cuda import self_test

    def multiply_without_accumulating(left, right, out, *, scale, accumulate):
        accumulate = accumulate and not faulty_backend.tensor_core_dtypes
        return reference.ReferenceBackend().matmul(left, right, out, scale=scale, accumulate=accumulate)

    faulty_backend.matmul = multiply_without_accumulating
    self_test.check_backend(faulty_backend)
    assert not faulty_backend.tensor_core_dtypes
    assert "gemmEx is disabled" in faulty_backend.notes[-1]


def test_device_is_rejected_if_the_fallback_is_wrong_too(faulty_backend):
    from lossd_server.backends.cuda import self_test

    faulty_backend.enqueue_pass = lambda scores, loss_pass: reference.run_pass(2 * scores, loss_pass).reshape(
        1
    )
    with pytest.raises(AssertionError, match="Not equal"):
        self_test.check_backend(faulty_backend)


def test_missing_gpu_is_an_error_only_if_one_was_requested(caplog):
    with pytest.raises(DeviceError, match=r"cannot use cuda:99.*cuda13"):
        open_backend("cuda:99")
    with caplog.at_level("INFO"):
        assert f"computing on {open_backend('auto').device}, because" in caplog.text
