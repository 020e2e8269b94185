"""`gradient_check` accepts correct gradients, also at nondifferentiable points, and detects wrong ones."""

import re
import tracemalloc

import numpy as np
import pytest

import lossd
from lossd_server import LocalClient
from lossd_server.backends.base import Backend
from lossd_server.backends.reference import ReferenceBackend
from lossd_server.engine.linear.blockwise import BlockEvaluator
from lossd_server.engine.linear.penalty import Penalty
from lossd_server.losses.registry import LOSSES
from tests.conformance import cases
from tests.engine.problems import make_head_problem


def assert_passes(check):
    assert check.ok, check
    assert check.max_relative_error < 1e-6
    assert check.checked > 10


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_is_supported(client, loss):
    assert_passes(client.gradient_check(*cases.make_random_batch(loss, (6, 11, 3), np.float32), loss=loss))
    features, labels, *head = make_head_problem(loss)
    assert_passes(client.gradient_check(features, labels, loss=loss, head=tuple(head), l1=0.1, l2=0.2))


RANDOM = np.random.default_rng(0).uniform(0.5, 2, (30, 7))


@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "none", "dzdy": RANDOM[:, 0] - 1},
        {"reduction": "sum", "dzdy": -1e-20, "instance_weights": 1e30 * RANDOM[:, 0]},
        {"normalizer": 1e9, "ignore_index": 2},
        {"class_weights": RANDOM[0], "label_smoothing": 0.1},
        {"metrics": ["topkerror"], "top_k": 2, "predictions": True, "gradient": True},
        {"softcap": 2, "temperature": 0.5, "z_loss": 0.1, "entropy": True},
        {"temperature": 0.01},
        {"softcap": 0.01},
        {"loss": "focal", "gamma": 0.5, "softcap": 2},
    ],
    ids=lambda options: "+".join(options),
)
def test_gradient_check_passes_with_each_option(client, monkeypatch, options):
    monkeypatch.setattr(Backend, "max_block_bytes", 1000)
    features, labels, weight, _ = make_head_problem(batch_shape=(30,))
    assert_passes(client.gradient_check(weight @ features.T, labels, class_axis=0, **options))
    assert_passes(client.gradient_check(features, labels, head=(weight, None), **options))


@pytest.mark.parametrize(
    "options",
    [{"loss": "logistic", "pos_weight": RANDOM[0]}, {"loss": "binaryfocal", "alpha": 0.25, "gamma": 0.5}],
)
def test_gradient_check_passes_with_attribute_weights(client, options):
    features, labels, weight, _ = make_head_problem("logistic", (30,))
    assert_passes(client.gradient_check(features @ weight.T, labels, **options))
    assert_passes(client.gradient_check(features, labels, head=(weight, None), **options))


@pytest.mark.parametrize("class_count", [7, 20_000])
@pytest.mark.parametrize(("loss", "kind"), [("kl", "sparse"), ("kl", "teacher"), ("reversekl", "teacher")])
def test_gradient_check_passes_with_block_labels(client, loss, kind, class_count):
    features, indices, weight, bias = make_head_problem(batch_shape=(30,), class_count=class_count)
    # A teacher close to the student makes the loss much smaller than its terms.
    labels = lossd.Teacher(np.float32(features), lossd.Linear(1.01 * weight, bias))
    if kind == "sparse":
        labels = lossd.SparseLabels(np.stack([indices, indices[::-1]], axis=1), RANDOM[:, :2] / 4)
    assert_passes(client.gradient_check(features @ weight.T + bias, labels, loss=loss))
    assert_passes(client.gradient_check(features, labels, loss=loss, head=(weight, bias)))


def test_empty_batch_of_many_classes_takes_little_memory(local_client):
    local_client.gradient_check(np.zeros((0, 2)), np.zeros(0, int))
    tracemalloc.start()
    check = local_client.gradient_check(np.zeros((0, 1 << 24), np.float32), np.zeros(0, int))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (check.ok, check.checked) == (True, 0)
    assert peak_bytes < 1 << 20


@pytest.mark.parametrize("loss", ["mhinge", "mshinge", "svm", "hinge", "classerror"])
def test_gradient_check_accepts_nondifferentiable_points(client, loss):
    features, labels, weight, bias = (each.round() for each in make_head_problem(loss, (40,)))
    on_scores = client.gradient_check(features @ weight.T, labels, loss=loss)
    through_head = client.gradient_check(features, labels, loss=loss, head=(weight, bias), l1=0.1)
    for check in (on_scores, through_head):
        assert check.ok, check
        assert check.kinks > 0


@pytest.mark.parametrize("loss", ["softmaxlog", "svm", "squaredsvm", "logistic"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (50, 0), (1e5, 0), (1, 1e9)])
def test_gradient_check_accepts_extreme_scores(local_client, loss, scale, offset):
    scores, labels = cases.make_random_batch(loss, (20, 300))
    assert local_client.gradient_check(scores * scale + offset, labels, loss=loss).ok
    features, labels, weight, bias = make_head_problem(loss, (2000,))
    assert local_client.gradient_check(features * scale, labels, loss=loss, head=(weight, bias + offset)).ok


def test_gradient_check_accepts_masks_ignored_rows_and_boundary_probabilities(client):
    features, labels, weight, bias = make_head_problem()
    labels[labels > 4], bias[5:] = -100, (-np.inf, -1e30)
    features[labels < 0] = np.nan
    assert_passes(client.gradient_check(features, labels, head=(weight, bias)))
    assert_passes(client.gradient_check(features @ weight.T + bias, labels))
    ends = [[0, 1e-12, 1e-6, 0.5, 1 - 1e-6, 1]] * 2
    assert client.gradient_check(ends, [[0] * 6, [1] * 6], loss="binarylog").ok


def test_nan_outside_the_sample_fails_the_check(client):
    scores, labels = cases.make_random_batch("softmaxlog", (5000, 3))
    scores[4321, 1] = np.nan
    check = client.gradient_check(scores, labels)
    assert not check.ok
    assert np.isnan(check.max_relative_error)


class FaultyBackend(ReferenceBackend):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def run_passes(self, scores, passes, context):
        totals = super().run_passes(scores, passes, context)
        if (gradient := passes[-1].gradient) is not None:
            gradient[...] = self.fault(gradient)
        return totals


FAULTS = {
    "a thousandth too large": lambda gradient: gradient * 1.001,
    "nothing for the label": lambda gradient: gradient.clip(0),
    "all zero": lambda gradient: 0 * gradient,
    "nan": lambda gradient: np.nan * gradient,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("loss", ["softmaxlog", "mshinge", "svm", "log", "hinge"])
def test_wrong_gradient_is_detected(loss, fault):
    client = LocalClient(FaultyBackend(FAULTS[fault]))
    on_scores = client.gradient_check(*cases.make_random_batch(loss, (50, 2000)), loss=loss)
    features, labels, *head = make_head_problem(loss)
    for check in (on_scores, client.gradient_check(features, labels, loss=loss, head=tuple(head))):
        assert not check.ok
        assert not check.max_relative_error < 5e-4


def test_worst_coordinate_uses_the_callers_axes():
    scores, labels = cases.make_random_batch("softmaxlog", (2, 3, 4))
    correct = LocalClient(ReferenceBackend()).evaluate(scores, labels, gradient=True).dzdx
    client = LocalClient(
        FaultyBackend(lambda gradient: gradient + np.isclose(gradient, correct[1, 0, 2], rtol=1e-12))
    )
    assert client.gradient_check(scores, labels).worst == "dzdx[1, 0, 2]"


def backpropagate_without_dzdw(
    self, features, factor, out, backpropagate=BlockEvaluator.backpropagate, **options
):
    backpropagate(self, features, factor, out, **options)
    out.dzdw.fill(0)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Penalty, "add_gradient", lambda *_: None),
        (BlockEvaluator, "backpropagate", backpropagate_without_dzdw),
    ],
)
def test_wrong_head_gradient_is_detected(local_client, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    features, labels, *head = make_head_problem()
    check = local_client.gradient_check(features, labels, head=tuple(head), l2=1e-3)
    assert not check.ok
    assert re.fullmatch(r"dzdw\[\d, \d\]", check.worst)
