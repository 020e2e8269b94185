"""Each kernel and tile layout against the reference code, in Triton's interpreter or on a GPU.

The tiles are made tiny, so that small inputs take many tiles, segments and partial sums.
"""

import numpy as np
import pytest

import lossd
from lossd._utils.arrays import BFLOAT16
from lossd_server import LocalClient
from lossd_server.backends.cuda import tiling
from lossd_server.backends.reference import ReferenceBackend
from tests.conformance.cases import assert_close, make_random_batch
from tests.conftest import TEST_TARGETS
from tests.engine import problems
from tests.targets import create_backend

SHAPES = {
    "long rows": (2, 96),
    "long unaligned rows": (3, 101),
    "segmented rows": (2, 611),
    "long columns": (2, 70, 3),
    "segmented columns": (1, 300, 8),
    "planes": (2, 37, 520),
}


@pytest.fixture(
    scope="module", params=[target for target in TEST_TARGETS if target in ("interpreter", "cuda")]
)
def backend(request):
    return create_backend(request.param)


@pytest.fixture
def small_tiles(monkeypatch):
    from lossd_server.backends.cuda import fused

    def choose_small_tiling(*arguments):
        chosen = tiling.choose_tiling(*arguments)
        block_positions = 256 if chosen.layout == tiling.TileLayout.PLANES else 8
        return chosen._replace(block_positions=block_positions, block_classes=32)

    monkeypatch.setattr(fused, "choose_tiling", choose_small_tiling)
    monkeypatch.setattr(fused, "MAX_HOST_PARTIALS", 1)
    monkeypatch.setattr(fused, "SUM_PART_COUNT", 2)


def assert_matches_reference(backend, scores, labels, **options):
    actual, expected = (
        LocalClient(each).evaluate(scores, labels, gradient=True, **options)
        for each in (backend, ReferenceBackend())
    )
    assert_close(actual.loss, expected.loss, np.float32)
    assert_close(actual.total, expected.total, np.float32)
    assert_close(actual.dzdx, expected.dzdx, actual.dzdx.dtype)
    assert actual.metrics == pytest.approx(expected.metrics, nan_ok=True)
    np.testing.assert_array_equal(actual.predictions, expected.predictions)
    if expected.entropy is not None:
        assert_close(actual.entropy, expected.entropy, np.float32)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    "options",
    [
        {"metrics": ["classerror"], "predictions": True},
        {"label_smoothing": 0.1},
        {"loss": "mshinge"},
        {"loss": "svm"},
        {"softcap": 3, "temperature": 0.7, "z_loss": 0.1, "entropy": True},
        {"loss": "focal", "gamma": 0.5, "entropy": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_masked_and_tied_scores_across_tiles(backend, small_tiles, shape, options):
    scores, labels = make_random_batch("softmaxlog", shape, np.float32)
    scores, labels = scores.round(), np.maximum(labels, shape[1] * 7 // 8)
    scores[0, : shape[1] * 7 // 8] = -np.inf
    labels.flat[1] = -100
    assert_matches_reference(backend, scores, labels, **options)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("loss", ["kl", "reversekl"])
def test_divergence_with_masked_classes_across_tiles(backend, small_tiles, shape, loss):
    scores, labels = make_random_batch("reversekl", shape, np.float32)
    scores[0, : shape[1] * 7 // 8], labels[0, : shape[1] * 7 // 8] = -np.inf, 0
    assert_matches_reference(backend, scores, labels, loss=loss, entropy=True)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
@pytest.mark.parametrize("class_count", [7, 101, 611])
@pytest.mark.parametrize("kind", ["sparse", "teacher"])
def test_block_labels_beside_padded_scores(backend, small_tiles, local, kind, class_count, dtype):
    features, _, weight, bias = problems.make_head_problem("kl", (5,), class_count, 8)
    features, weight = features.astype(dtype), weight.astype(dtype)
    labels = lossd.Teacher(features[:, :3], lossd.Linear(weight[:, :3]), softcap=4)
    if kind == "sparse":
        labels = lossd.SparseLabels([[1, 1, class_count - 1]] * 5, [[0.25, 0.25, 0.5]] * 5)
    options = {"loss": "kl", "head": (weight, bias), "head_gradient": True, "temperature": 0.125}
    actual, expected = (
        client.evaluate(features, labels, **options) for client in (LocalClient(backend), local)
    )
    assert_close(actual.loss, expected.loss, np.float32)
    assert np.linalg.norm(actual.dzdw - expected.dzdw) <= 2**-8 * np.linalg.norm(expected.dzdw)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_score_spoils_only_its_position(backend, small_tiles, shape, value):
    scores, labels = make_random_batch("softmaxlog", shape, BFLOAT16)
    scores.reshape(*shape[:2], -1)[0, 33, 0] = value
    assert_matches_reference(backend, scores, labels, reduction="none")


def test_label_statistics_of_many_blocks(backend, small_tiles):
    scores, labels = make_random_batch("logistic", (70, 100), np.float32)
    labels[::3] = -100
    assert_matches_reference(backend, scores, labels, loss="logistic", instance_weights=np.abs(scores))


@pytest.mark.parametrize("loss", ["softmaxlog", "mhinge"])
@pytest.mark.parametrize("class_count", [7, 101, 611])
def test_padded_float32_scores_give_a_16_bit_gradient(backend, small_tiles, local, loss, class_count):
    features, labels, weight, bias = problems.make_head_problem(loss, (5,), class_count, 8)
    features, options = features.astype(BFLOAT16), {"loss": loss, "head": (weight.astype(BFLOAT16), bias)}
    actual, expected = (
        client.evaluate(features, labels, head_gradient=True, **options)
        for client in (LocalClient(backend), local)
    )
    assert_close(actual.loss, expected.loss, np.float32)
    assert np.linalg.norm(actual.dzdw - expected.dzdw) <= 2**-8 * np.linalg.norm(expected.dzdw)


@pytest.mark.parametrize("scales", [[1.0], [-2.5], [np.inf], [1.0, 0.5, 3.0]], ids=str)
def test_scale_gradient_keeps_zeros(backend, scales):
    gradient = np.random.default_rng(0).standard_normal((3, 2500), np.float32).clip(0)
    with np.errstate(invalid="ignore"):
        expected = np.where(gradient == 0, 0, gradient * np.float32(scales)[:, None])
    with backend.open_session():
        actual = backend.to_device(gradient)
        backend.scale_gradient(actual, backend.to_device(np.float32(scales)))
        np.testing.assert_array_equal(backend.to_host(actual), expected)


def test_self_test_disables_nothing(backend):
    from lossd_server.backends.cuda import self_test

    self_test.check_backend(backend)
    assert not [note for note in backend.notes if "disabled" in note]
