"""An asynchronous backend validates after its kernels, with one read and the same results."""

import numpy as np
import pytest

from lossd import InvalidInput
from lossd_server import LocalClient
from lossd_server.backends.reference import ReferenceBackend
from tests.conformance.cases import assert_close, make_random_batch
from tests.engine.backends import AsynchronousBackend

WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, 6)


def assert_matches_reference(scores, labels, **options):
    """Returns the number of reads."""
    backend = AsynchronousBackend()
    actual, expected = (
        LocalClient(each).evaluate(scores, labels, gradient=True, **options)
        for each in (backend, ReferenceBackend())
    )
    for name in ("loss", "total", "weight", "metric_weight", "count", "ignored", "dzdx"):
        assert_close(getattr(actual, name), getattr(expected, name))
    assert actual.metrics == pytest.approx(expected.metrics)
    assert (actual + expected).count == 2 * expected.count
    return backend.read_count


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_index": 1, "metrics": ["classerror"], "predictions": True},
        {"instance_weights": WEIGHTS, "dzdy": 3.0},
        {"instance_weights": 2.5, "class_weights": WEIGHTS[:4]},
        {"instance_weights": WEIGHTS, "class_weights": WEIGHTS[:4], "label_smoothing": 0.1},
        {"instance_weights": 0 * WEIGHTS},
        {"reduction": "none", "dzdy": WEIGHTS},
        {"reduction": "sum", "instance_weights": 7},
        {"normalizer": 9.0},
    ],
    ids=lambda options: "+".join(options),
)
def test_ordinary_call_reads_once(options):
    assert assert_matches_reference(*make_random_batch("softmaxlog", (6, 4)), **options) == 1


@pytest.mark.parametrize("loss", ["softmaxlog", "logistic"])
def test_soft_labels_read_once(loss):
    scores, _ = make_random_batch(loss, (6, 4))
    options = {"class_weights": WEIGHTS[:4]} if loss == "softmaxlog" else {}
    assert assert_matches_reference(scores, np.full((6, 4), 0.25), loss=loss, **options) == 1


@pytest.mark.parametrize("name", ["instance_weights", "class_weights"])
@pytest.mark.parametrize("magnitude", [1e-200, 1e200])
def test_extreme_weights_are_rescaled_in_a_second_evaluation(name, magnitude):
    scores, labels = make_random_batch("softmaxlog", (6, 6))
    assert assert_matches_reference(scores, labels, **{name: magnitude * WEIGHTS}) > 1


@pytest.mark.parametrize(
    ("options", "argument", "index"),
    [
        ({"labels": [0, 1, 9]}, "labels", (2,)),
        ({"labels": [0, 1, 9], "class_weights": [1, 1]}, "labels", (2,)),
        ({"instance_weights": [1, -1, 1]}, "instance_weights", (1,)),
        ({"instance_weights": [np.nan, 1, 1]}, "instance_weights", (0,)),
        ({"class_weights": [1, np.inf]}, "class_weights", (1,)),
        ({"normalizer": 0}, "normalizer", None),
    ],
)
def test_invalid_value_is_rejected_with_its_index(options, argument, index):
    with pytest.raises(InvalidInput) as raised:
        LocalClient(AsynchronousBackend()).evaluate(np.zeros((3, 2)), **{"labels": [0, 1, 1], **options})
    assert (raised.value.argument, raised.value.index) == (argument, index)
