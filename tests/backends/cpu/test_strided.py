"""Non-contiguous arrays, which the CPU backend reads through their strides."""

import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lossd_server import LocalClient
from lossd_server.backends.cpu.backend import CpuBackend
from tests.backends.cpu.guard_page import copy_before_guard_page
from tests.conformance.cases import assert_close, make_random_batch


@st.composite
def generate_views(draw_value):
    shape = draw_value(st.lists(st.sampled_from([1, 2, 3, 5, 18]), max_size=4))
    dtype = np.dtype(draw_value(st.sampled_from(["u1", "u2", "u4", "u8"])))
    array = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    slices = st.sampled_from([np.s_[:], np.s_[:], np.s_[::-1], np.s_[::2], np.s_[-4:]])
    view = copy_before_guard_page(np.asarray(array))[(*[draw_value(slices) for _ in shape], ...)]
    view = np.broadcast_to(view, (draw_value(st.integers(1, 2)), *view.shape))
    return view.transpose(draw_value(st.just(range(view.ndim)) | st.permutations(range(view.ndim))))


def copy_with_backend(source):
    destination = copy_before_guard_page(np.zeros(source.shape, source.dtype))
    CpuBackend().copy(source, destination)
    return destination


@settings(max_examples=300)
@given(generate_views())
def test_copy_supports_any_view(view):
    np.testing.assert_array_equal(copy_with_backend(view), view)


def test_copy_supports_every_run_length():
    array = copy_before_guard_page(np.random.default_rng(0).integers(0, 256, (7, 901, 140), np.uint8))
    for length in range(1, 140):
        np.testing.assert_array_equal(copy_with_backend(array[:, 1:, -length:]), array[:, 1:, -length:])


@pytest.mark.parametrize("order", [*permutations(range(3))], ids=str)
def test_copy_supports_partial_tiles(order):
    array = copy_before_guard_page(np.arange(70 * 3 * 1100).reshape(70, 3, 1100)).transpose(order)
    np.testing.assert_array_equal(copy_with_backend(array), array)


def test_parallel_cast_copies_every_element():
    source, destination = (
        np.arange(1_200_000.0).reshape(1, 1000, -1)[..., 1:],
        np.zeros((1, 1000, 1199), "f4"),
    )
    CpuBackend().copy(source, destination)
    np.testing.assert_array_equal(destination, source)


@pytest.mark.parametrize("loss", ["log", "mhinge"])
def test_target_only_loss_does_not_copy_a_view(local, loss):
    scores, labels = make_random_batch(loss, (6, 500, 9, 11))
    index = np.s_[::-2, ..., 1:, :7]
    scores, labels = scores[index], labels[index]
    expected = local.evaluate(scores.copy(), labels, loss=loss, reduction="none").loss
    local.close()
    tracemalloc.start()
    result = local.evaluate(scores, labels, loss=loss, reduction="none")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result.loss, expected)
    assert peak_bytes < scores.nbytes / 10


@pytest.mark.parametrize("block_bytes", [8, 1000, 5000])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8])
@pytest.mark.parametrize(
    ("loss", "axis"), [("softmaxlog", 0), ("softmaxlog", 2), ("svm", 3), ("hinge", None)]
)
def test_view_copied_in_blocks_matches_dense_scores(local, loss, axis, dtype, block_bytes):
    rng = np.random.default_rng(0)
    scores = (3 * rng.standard_normal((3, 9, 5, 7))).astype(dtype)[:, :-1, :, 1:]
    labels = rng.integers(0, 2, scores.shape if axis is None else np.delete(scores.shape, axis))
    options = {"loss": loss, "class_axis": axis, "reduction": "none", "gradient": True}
    options |= {"instance_weights": rng.random(labels.shape), "dzdy": rng.random(labels.shape)}
    options["metrics"] = ["binaryerror" if axis is None else "classerror"]
    backend = CpuBackend()
    backend.block_bytes = block_bytes
    result = LocalClient(backend).evaluate(scores, labels, **options)
    expected = local.evaluate(scores.astype(result.dzdx.dtype), labels, **options)
    assert_close(result.loss, expected.loss, result.dzdx.dtype)
    assert_close(result.dzdx, expected.dzdx, result.dzdx.dtype)
    assert (result.total, result.metrics) == (pytest.approx(expected.total), pytest.approx(expected.metrics))


def test_unaligned_scores_match_aligned_scores(local):
    scores, labels = make_random_batch("mhinge", (20, 5))
    records = np.zeros(scores.shape, "u1, f8")
    records["f1"] = scores
    for loss in ("mhinge", "svm"):
        assert (
            local.evaluate(records["f1"], labels, loss=loss).loss
            == local.evaluate(scores, labels, loss=loss).loss
        )
