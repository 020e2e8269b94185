"""Checks each fast path of a GPU against NumPy before any call uses it, and disables those that fail."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lossd_server.backends.base import (
    FLOAT32,
    FLOAT64,
    HALF_FLOATS,
    INT8,
    INT32,
    Backend,
    LabelEncoding,
    LossPass,
)
from lossd_server.backends.context import CallContext
from lossd_server.backends.cuda import kernels, row_kernels
from lossd_server.backends.cuda.compiler import Kernel
from lossd_server.backends.cuda.fused import FusedBackend
from lossd_server.backends.reference import ReferenceBackend
from lossd_server.losses.divergence import REVERSE_KL
from lossd_server.losses.focal import FOCAL
from lossd_server.losses.formula import Formula, SoftmaxConstants
from lossd_server.losses.modifiers import apply_softcap, build_log_softmax, modify_formula
from lossd_server.losses.registry import LOSSES
from lossd_server.losses.softmax import SOFTMAX_LOG
from lossd_server.losses.weighting import encode_class_label


class Case(NamedTuple):
    formula: Formula
    shape: tuple[int, int, int]
    has_weight_cycle: bool = False
    has_logarithmic_labels: bool = False


_LOGISTIC = LOSSES["logistic"].formula
_MODIFIED_SOFTMAX = modify_formula(SOFTMAX_LOG, apply_softcap, entropy=True, z_loss=True)
_TEACHER_KL = modify_formula(REVERSE_KL, None, has_soft_labels=True, has_logarithmic_labels=True)
_CONSTANTS = SoftmaxConstants(softcap=2.0, temperature=0.5, z_loss=0.1)

CASES: dict[Kernel, list[Case]] = {
    kernels.encode_labels: [Case(_LOGISTIC, (3000, 1, 1))],
    kernels.evaluate_pointwise: [
        Case(_LOGISTIC, (3000, 1, 1)),
        Case(_LOGISTIC, (3000, 1, 1), has_weight_cycle=True),
    ],
    kernels.gather_targets: [Case(LOSSES["mhinge"].formula, (5, 10, 1))],
    row_kernels.evaluate_short_rows: [
        Case(SOFTMAX_LOG, (5, 10, 1)),
        Case(FOCAL, (5, 10, 1)),
        Case(build_log_softmax(apply_softcap), (5, 10, 1)),
        Case(_TEACHER_KL, (5, 10, 1), has_logarithmic_labels=True),
    ],
    row_kernels.evaluate_long_rows: [
        Case(SOFTMAX_LOG, (3, 50257, 1)),
        Case(SOFTMAX_LOG, (2, 21, 1000)),
        Case(_MODIFIED_SOFTMAX, (2, 300, 3)),
    ],
    row_kernels.reduce_segments: [Case(SOFTMAX_LOG, (2, 200_001, 1))],
}
"""For each kernel that `disabled_kernels` can hold, cases that run on it."""

assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-7)


def check_backend(backend: FusedBackend) -> None:
    """Raises if a fast path fails and its fallback fails too."""
    backend.disabled_kernels = {*CASES, kernels.scale_gradient}
    for kernel in [*CASES, kernels.scale_gradient]:
        backend.disabled_kernels.remove(kernel)
        check = partial(_check_losses, kernel=kernel) if kernel in CASES else _check_scaling
        disable = partial(backend.disabled_kernels.add, kernel)
        _check_path(backend, f"the fused kernel {kernel.__name__}", check, disable)
    _check_path(
        backend, "cuBLAS's gemmEx", _check_matmul, lambda: setattr(backend, "tensor_core_dtypes", frozenset())
    )
    if backend.device_uuid:
        try:
            _check_device_region(backend)
        except Exception as error:
            backend.device_uuid = b""
            backend.report_disabled_path("sharing of GPU memory", "arrays pass through the host", error)


def _check_path(
    backend: FusedBackend, name: str, check: Callable[[FusedBackend], None], disable: Callable[[], None]
) -> None:
    try:
        check(backend)
    except Exception as error:  # The compiler, the driver and a wrong result share no narrower base class.
        disable()
        check(backend)
        backend.report_disabled_path(name, "CuPy's array code replaces it", error)


def _check_losses(backend: FusedBackend, kernel: Kernel) -> None:
    for case in CASES[kernel]:
        actual, expected = (_evaluate_loss(each, case) for each in (backend, ReferenceBackend()))
        for actual_value, expected_value in zip(actual, expected, strict=True):
            # The derivative of a saturated tanh has an absolute error of a few ulps of 1.
            assert_close(
                actual_value, expected_value, atol=2e-6 if case.formula is _MODIFIED_SOFTMAX else 1e-7
            )


def _evaluate_loss(backend: Backend, case: Case) -> list[Any]:
    """The label statistics, the total, the gradient and any entropies for seeded inputs."""
    (outer, class_count, inner), random = case.shape, np.random.default_rng(0)
    scores = random.standard_normal(case.shape, FLOAT32)
    labels = random.integers(-1, max(class_count, 2), outer * inner)
    constants = 0, max(class_count - 1, 1), 1, -1
    encoding = LabelEncoding(encode_class_label, constants, INT32 if class_count > 1 else INT8)
    with backend.open_session():
        encoded_labels, statistics = backend.encode_labels(
            backend.to_device(labels), encoding, None, CallContext()
        )
        loss_pass = LossPass(
            case.formula, 1.0, encoded_labels, gradient=np.ones_like(scores), constants=_CONSTANTS
        )
        if case.has_weight_cycle:
            loss_pass.class_weights = backend.to_device(random.random(7, FLOAT32))
        if case.has_logarithmic_labels:
            loss_pass.soft_labels = backend.to_device(-random.random(case.shape, FLOAT32))
        if getattr(case.formula, "compute_entropy", None):
            loss_pass.entropy = backend.empty(labels.shape, FLOAT32)
        totals = backend.run_passes(scores, [loss_pass], CallContext())
        entropy: Any = [] if loss_pass.entropy is None else backend.to_host(loss_pass.entropy)
        return [statistics, totals, loss_pass.gradient, entropy]


def _check_scaling(backend: FusedBackend) -> None:
    gradient, scales = np.random.default_rng(0).random((3, 5000), FLOAT32), np.array([2, 1, -3], FLOAT32)
    with backend.open_session():
        actual = backend.to_device(gradient.copy())
        backend.scale_gradient(actual, backend.to_device(scales))
        assert_close(backend.to_host(actual), gradient * scales[:, None])


def _check_matmul(backend: FusedBackend) -> None:
    """With small integers, which every dtype multiplies exactly, in each memory order and a padded output."""
    random = np.random.default_rng(0)
    left, right = random.integers(-8, 8, (24, 40)), random.integers(-8, 8, (40, 19))
    for dtype in (*HALF_FLOATS, FLOAT32, FLOAT64):
        with backend.open_session():
            out = backend.empty((24, 32), FLOAT64 if dtype == FLOAT64 else FLOAT32)[:, :19]
            for accumulate, first, second in (
                (False, left, np.asfortranarray(right)),
                (True, np.asfortranarray(left), right),
            ):
                first, second = (
                    backend.to_device(first.astype(dtype)),
                    backend.to_device(second.astype(dtype)),
                )
                backend.matmul(first, second, out, scale=0.25, accumulate=accumulate)
            assert_close(backend.to_host(out), 0.5 * left @ right)


def _check_device_region(backend: Any) -> None:
    """Maps one allocation twice through a descriptor, as a client and the server do."""
    from lossd._utils.cuda_driver import DeviceRegion

    region = DeviceRegion.allocate(backend.gpu.context, 1)
    descriptor = region.export_descriptor()
    try:
        writer, reader = (backend.map_device_region(descriptor, region.size) for _ in range(2))
    finally:
        os.close(descriptor)
    with backend.open_session():
        writer[:256] = backend.to_device(np.arange(256, dtype=np.uint8))
        np.testing.assert_array_equal(backend.to_host(reader[:256]), np.arange(256))
