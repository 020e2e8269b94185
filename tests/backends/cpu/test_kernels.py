"""The CPU kernels: elementary functions, memory bounds, specialisation and reproducibility."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from lossd_server.backends.base import LossPass
from lossd_server.backends.context import CallContext, Cancelled, WouldBlock
from lossd_server.backends.cpu import backend as cpu_backend
from lossd_server.backends.cpu import kernels
from lossd_server.losses.formula import Pointwise
from lossd_server.losses.registry import LOSSES
from tests.backends.cpu.guard_page import copy_before_guard_page
from tests.conformance.cases import assert_close, make_random_batch

exp, log, log1p, tanh = np.exp, np.log, np.log1p, np.tanh


def compute_log_and_exp(x, target, unused):
    return log(x), exp(x)


def compute_exp(x, target, unused):
    return 0 * target, exp(x)


def compute_log1p(x, target, unused):
    return log1p(x), x


def compute_tanh(x, target, unused):
    return tanh(x), x


def evaluate_pointwise(function, x):
    losses, gradient = np.empty_like(x), np.empty_like(x).reshape(-1, 1, 1)
    loss_pass = LossPass(Pointwise(function), 0.0, np.ones(x.size, np.int8), losses=losses, gradient=gradient)
    cpu_backend.CpuBackend().run_passes(x.reshape(-1, 1, 1), [loss_pass], CallContext())
    return losses, gradient.ravel()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_log_are_within_ulp_bounds(dtype):
    limits = np.finfo(dtype)
    x = np.linspace(np.log(limits.tiny) + 1, np.log(limits.max) - 1, 200_001).astype(dtype)
    np.testing.assert_array_max_ulp(
        evaluate_pointwise(compute_exp, x)[1], np.exp(x.astype(np.longdouble)).astype(dtype), 2
    )
    x = np.concatenate(
        [np.exp(x), np.linspace(0.5, 2, 100_000, dtype=dtype), [limits.smallest_subnormal, limits.max]]
    )
    np.testing.assert_array_max_ulp(
        evaluate_pointwise(compute_log_and_exp, x)[0], np.log(x.astype(np.longdouble)).astype(dtype), 3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log1p_is_within_ulp_bound(dtype):
    x = np.concatenate([np.linspace(0, 1, 100_001), np.geomspace(4 * np.finfo(dtype).tiny, 1, 100_000)])
    x = x.astype(dtype)
    expected = np.log1p(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_array_max_ulp(evaluate_pointwise(compute_log1p, x)[0], expected, 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tanh_is_within_ulp_bound(dtype):
    x = np.concatenate([np.linspace(0, 25, 500_001), np.geomspace(1e-30, 1e30, 100_000), [np.inf]])
    x = np.concatenate([x, -x]).astype(dtype)
    expected = np.tanh(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_array_max_ulp(evaluate_pointwise(compute_tanh, x)[0], expected, 6)


def test_every_float16_is_read_exactly(local):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    result = local.evaluate(x, np.signbit(x), loss="hinge", margin=0, reduction="none")
    np.testing.assert_array_equal(result.loss, np.abs(x).astype(np.float32))


@pytest.mark.parametrize(
    "shape",
    [(1, 2, 1), (17, 3, 1), (17, 5, 3), (3, 49, 1), (2, 3, 9), (2, 3, 1401), (2, 215, 3), (1, 41, 17)],
    ids=str,
)
@pytest.mark.parametrize("loss", ["softmaxlog", "mhinge", "hinge"])
def test_kernels_do_not_access_memory_out_of_bounds(local, shape, loss):
    scores, labels = make_random_batch(loss, shape, np.float32)
    expected = local.evaluate(scores, labels, loss=loss, reduction="none", gradient=True)
    is_categorical, ones = LOSSES[loss].categorical, np.ones(labels.size, np.float32)
    scores_3d = scores if is_categorical else scores.reshape(-1, 1, 1)
    encoded_labels = labels.ravel().astype(np.int32 if is_categorical else np.int8)
    scores_3d, encoded_labels, gradient, weights, dzdy, losses = map(
        copy_before_guard_page, (scores_3d, encoded_labels, scores_3d, ones, ones, ones)
    )
    loss_pass = LossPass(
        LOSSES[loss].formula, 1.0, encoded_labels, weights, losses=losses, gradient=gradient, dzdy=dzdy
    )
    cpu_backend.CpuBackend().run_passes(scores_3d, [loss_pass], CallContext())
    assert_close(losses, expected.loss.ravel(), np.float32)
    assert_close(gradient.ravel(), expected.dzdx.ravel(), np.float32)


def test_kernels_are_not_specialised_on_options_or_shapes(local, monkeypatch):
    monkeypatch.setattr(cpu_backend, "loaded_kernels", {})
    for shape in [
        (5, 3),
        (9, 10),
        (7, 100),
        (3, 2000),
        (2, 5, 40),
        (30, 5, 2),
        (2, 400, 2),
        (3, 50, 20),
        (1, 7, 9, 9),
    ]:
        scores, labels = make_random_batch("svm", shape, np.float32)
        for options in ({}, {"margin": 2}, {"reduction": "none"}, {"instance_weights": np.ones(shape[0])}):
            local.evaluate(scores, labels, loss="svm", gradient=bool(options), **options)
    assert len(cpu_backend.loaded_kernels) == 5, "one for the labels, and one for each tiling"


def test_non_blocking_call_does_not_compile(monkeypatch):
    monkeypatch.setattr(cpu_backend, "loaded_kernels", {})
    loss_pass = LossPass(LOSSES["hinge"].formula, 1.0, np.ones(1, np.int8))
    with pytest.raises(WouldBlock):
        cpu_backend.CpuBackend().run_passes(np.zeros((1, 1, 1)), [loss_pass], CallContext(non_blocking=True))


@pytest.mark.parametrize("missing_kernel", [kernels.compile_zero_fill_kernel, kernels.compile_scatter_kernel])
def test_would_block_is_raised_before_scores_are_overwritten(monkeypatch, missing_kernel):
    backend, scores = cpu_backend.CpuBackend(), np.full((2, 3, 1), 0.5)
    loss_pass = LossPass(LOSSES["mhinge"].formula, 1.0, np.ones(2, np.int32), gradient=np.empty_like(scores))
    backend.run_passes(scores, [loss_pass], CallContext())
    monkeypatch.setattr(
        cpu_backend,
        "loaded_kernels",
        {key: kernel for key, kernel in cpu_backend.loaded_kernels.items() if key[0] is not missing_kernel},
    )
    with pytest.raises(WouldBlock):
        backend.run_passes(scores, [replace(loss_pass, gradient=scores)], CallContext(non_blocking=True))
    assert (scores == 0.5).all()


def test_cancelled_call_executes_no_task():
    context, gradient = CallContext(), np.zeros((1 << 18, 1, 1))
    context.cancel()
    loss_pass = LossPass(LOSSES["hinge"].formula, 1.0, np.ones(gradient.size, np.int8), gradient=gradient)
    with pytest.raises(Cancelled):
        cpu_backend.CpuBackend().run_passes(np.zeros_like(gradient), [loss_pass], context)
    assert not gradient.any()


PRINT_LOSSES_SCRIPT = """
import sys
from lossd_server import LocalClient
from lossd_server.losses.registry import LOSSES
from tests.conformance.cases import make_random_batch
for name in sys.argv[1:] or LOSSES:
    print(name, LocalClient("cpu").evaluate(*make_random_batch(name, (600, 700)), loss=name).loss.hex())
"""


def evaluate_in_subprocess(*losses, **environment):
    command = [sys.executable, "-c", PRINT_LOSSES_SCRIPT, *losses]
    return subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()


def test_cached_kernels_on_one_thread_are_bit_identical(local):
    expected = [
        f"{name} {local.evaluate(*make_random_batch(name, (600, 700)), loss=name).loss.hex()}"
        for name in LOSSES
    ]
    lines = evaluate_in_subprocess(NUMBA_DEBUG_CACHE="1", NUMBA_NUM_THREADS="1")
    assert [line for line in lines if not line.startswith("[cache]")] == expected
    assert any("data loaded" in line for line in lines)
    assert not any("data saved" in line for line in lines)


@pytest.mark.slow
def test_conformance_without_simd_extensions():
    """A virtual machine's default processor has no AVX, FMA or F16C."""
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "LOSSD_TEST_ROUTES": "cpu",
    }
    tests = "tests/conformance/test_known_values.py", "tests/conformance/test_edge_cases.py"
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=environment, check=True)
