"""For any memory layout, results equal those of the reference backend on a contiguous float64 copy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lossd._utils.arrays import BFLOAT16
from lossd_server import LocalClient
from lossd_server.backends.reference import ReferenceBackend
from lossd_server.losses.registry import LOSSES
from tests.conformance.cases import (
    ATTRIBUTE,
    CATEGORICAL,
    FLOATS,
    HARD_LABEL_LOSSES,
    assert_close,
    make_random_batch,
)

LOSSES_WITH_ROW_MAX = [name for name in CATEGORICAL if LOSSES[name].formula.compute_max_operand]
"""These losses merge the segments of a long row with `rescale_terms`."""

reference_client = LocalClient(ReferenceBackend())


def assert_matches_reference(client, scores, labels, **options):
    original_scores = scores.copy()
    result = client.evaluate(scores, labels, gradient=True, **options)
    expected = reference_client.evaluate(
        scores.astype(np.float64, order="C"), labels, gradient=True, **options
    )
    compute_dtype = np.float64 if scores.itemsize == 8 else np.float32
    assert result.dzdx.dtype == (BFLOAT16 if scores.dtype == BFLOAT16 else compute_dtype)
    assert_close(result.loss, expected.loss, compute_dtype)
    assert_close(result.dzdx, expected.dzdx, result.dzdx.dtype)
    assert_close(result.weight, expected.weight, compute_dtype)
    assert_close(list(result.metrics.values()), list(expected.metrics.values()), compute_dtype)
    assert (result.count, result.ignored) == (expected.count, expected.ignored)
    np.testing.assert_array_equal(result.predictions, expected.predictions)
    np.testing.assert_array_equal(scores, original_scores)


@st.composite
def generate_layouts(draw_value, array):
    """Generates a copy of `array` with any axis order, and optionally strided, reversed or byte-swapped."""
    order = draw_value(st.permutations(range(array.ndim)))
    step = draw_value(st.sampled_from([1, 1, 1, 2, -1]))
    is_byte_swapped = array.dtype != BFLOAT16 and draw_value(st.integers(0, 5)) == 0
    shape = [array.shape[axis] for axis in order]
    buffer = np.zeros(
        [*shape[:-1], shape[-1] * abs(step)], array.dtype.newbyteorder() if is_byte_swapped else array.dtype
    )
    view = buffer[..., ::step].transpose(np.argsort(order))
    view[...] = array
    return view


@pytest.mark.parametrize("loss", HARD_LABEL_LOSSES)
@settings(max_examples=25)
@given(data=st.data())
def test_any_shape_layout_and_options(client, loss, data):
    sizes = st.sampled_from([1, 2, 3, 7, 16, 17])
    class_count = data.draw(st.sampled_from([2, 3, 10, 17, 49, 130]))
    shape = (data.draw(sizes), class_count, *data.draw(st.lists(sizes, max_size=2)))
    # Each dtype costs a compilation, and the tests below cover float32.
    dtype = data.draw(st.sampled_from([np.float64, np.float16 if len(loss) % 2 else BFLOAT16]))
    scores, labels = make_random_batch(loss, shape, dtype, seed=data.draw(st.integers(0, 99)))
    rng = np.random.default_rng(0)
    options = {"loss": loss, "reduction": data.draw(st.sampled_from(["mean", "sum", "none"]))}
    if data.draw(st.booleans()):
        labels[rng.random(labels.shape) < 0.3] = -100
    if data.draw(st.booleans()):
        weight_dtype = np.float32 if len(loss) % 2 else np.float64
        weight_shape = [data.draw(st.sampled_from([size, 1])) for size in labels.shape]
        options["instance_weights"] = data.draw(
            generate_layouts((rng.integers(0, 4, weight_shape) / 2).astype(weight_dtype))
        )
    if options["reduction"] == "none" and data.draw(st.booleans()):
        options["dzdy"] = data.draw(generate_layouts(rng.standard_normal(labels.shape)))
    if loss in CATEGORICAL and data.draw(st.booleans()):
        options["class_weights"] = rng.random(class_count)
    if loss == "softmaxlog":
        options["label_smoothing"] = data.draw(st.sampled_from([0, 0.1]))
        options |= {"predictions": True, "metrics": ["classerror", "topkerror"]}
    assert_matches_reference(
        client, data.draw(generate_layouts(scores)), data.draw(generate_layouts(labels)), **options
    )


@pytest.mark.parametrize("class_count", [2, 7, 8, 9, 15, 16, 17, 47, 48, 49, 63, 64, 65, 1023, 1024, 1025])
@pytest.mark.parametrize("inner", [(), (3,), (19,)], ids=str)
def test_class_counts_near_vector_boundaries(client, class_count, inner):
    for loss in ("softmaxlog", "mshinge", "svm"):
        scores, labels = make_random_batch(loss, (17, class_count, *inner), np.float32)
        labels[0], labels[1], scores[2:9, -1] = 0, class_count - 1, 9
        assert_matches_reference(client, scores, labels, loss=loss, reduction="none", predictions=True)


@pytest.mark.parametrize("inner", [2, 3, 5, 6, 8, 9, 15, 16, 17, 63, 64])
def test_short_inner_axis(client, inner):
    for loss, options in {"softmaxlog": {"label_smoothing": 0.1}, "mshinge": {}}.items():
        scores, labels = make_random_batch(loss, (2, 1031, inner), np.float32)
        labels[0, 0], labels[1, -1], rng = -100, 1030, np.random.default_rng(0)
        options |= {"class_weights": rng.random(1031), "dzdy": rng.random(labels.shape)}
        assert_matches_reference(
            client, scores, labels, loss=loss, reduction="none", predictions=True, **options
        )


@pytest.mark.parametrize("shape", [(3, 50257), (1, 20000, 17), (5000, 3), (2, 3, 9001)], ids=str)
@pytest.mark.parametrize("loss", [*LOSSES_WITH_ROW_MAX, "squaredsvm", "log", "logistic"])
def test_shapes_that_are_split_into_blocks(client, loss, shape):
    scores, labels = make_random_batch(loss, shape, np.float32)
    assert_matches_reference(client, scores, labels, loss=loss, predictions=loss not in ATTRIBUTE or None)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(20, 5), (3, 20001), (2, 6, 40), (2, 301, 3)], ids=str)
def test_soft_labels_with_every_option(client, dtype, shape):
    scores, _ = make_random_batch("softmaxlog", shape, dtype)
    rng = np.random.default_rng(1)
    labels = rng.dirichlet(np.ones(shape[1]), (shape[0], *shape[2:]))
    labels = np.moveaxis(labels, -1, 1).astype(np.float32)
    weights = {"class_weights": rng.random(shape[1]), "instance_weights": rng.random(shape[0])}
    assert_matches_reference(client, scores, labels, label_smoothing=0.1, **weights)


@pytest.mark.parametrize("axis", [0, 2, -1, -3])
def test_classes_on_any_axis(client, axis):
    scores, labels = make_random_batch("softmaxlog", (4, 5, 6))
    expected = client.evaluate(scores, labels, gradient=True)
    result = client.evaluate(np.moveaxis(scores, 1, axis).copy(), labels, class_axis=axis, gradient=True)
    assert_close(np.moveaxis(result.dzdx, axis, 1), expected.dzdx)


def test_singleton_axes_preserve_the_memory_order(client):
    scores, labels = make_random_batch("softmaxlog", (40, 50))
    dzdx = client.vl_nnloss(scores.T[None, None], labels + 1, 1)
    assert dzdx[0, 0].flags.f_contiguous
