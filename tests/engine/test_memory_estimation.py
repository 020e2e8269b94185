"""A call takes no more memory than `estimate_memory` says, and not far less."""

import tracemalloc
from copy import copy

import numpy as np
import pytest

import lossd
from lossd import _requests
from lossd._fit import build_fit_call
from lossd._predict import build_predict_call
from lossd._progress import open_progress_reporter
from lossd._protocol.tensors import WIRE_DTYPES
from lossd._utils.arrays import get_axis_order
from lossd_server import LocalClient
from lossd_server.backends.cpu import matmul
from tests.engine.problems import make_head_problem, make_linear_dataset


def build_head_call(features, labels, head, **options):
    return _requests.build_evaluate_call(
        features, labels, {"head": head, "gradient": True, "head_gradient": True, **options}
    )


def build_caching_call(features, labels, head, **options):
    call = build_head_call(features, labels, lossd.Linear(*head), **options)
    call.request = call.on_missing_head()
    return call


def build_head_check_call(features, labels, head, **options):
    return _requests.build_gradient_check_call(features, labels, {"head": head, **options})


def build_scores_check_call(features, labels, head, **options):
    return _requests.build_gradient_check_call(
        features @ np.float32(head[0].T), labels, {"loss": options.get("loss")}
    )


def build_fitting_call(features, labels, head, **options):
    with open_progress_reporter(False) as reporter:
        return build_fit_call(features, labels, {"epochs": 1, "init": head, **options}, reporter)


@pytest.mark.parametrize(
    "build_call",
    [build_head_call, build_caching_call, build_head_check_call, build_scores_check_call, build_fitting_call],
)
@pytest.mark.parametrize(
    ("loss", "row_count", "class_count", "feature_count"),
    [
        ("softmaxlog", 100_000, 3, 8),
        ("softmaxlog", 200, 2000, 300),
        ("logistic", 3000, 200, 20),
        ("svm", 64, 4, 20_000),
    ],
)
@pytest.mark.parametrize("thread_count", [2, 16])
def test_estimate_bounds_the_peak_memory(
    monkeypatch, thread_count, build_call, loss, row_count, class_count, feature_count
):
    monkeypatch.setattr(matmul.thread_pool, "get_thread_count", lambda: thread_count)
    features, labels, *head = make_head_problem(loss, (row_count,), class_count, feature_count)
    assert_estimate_bounds_peak(build_call(np.float32(features), labels, tuple(head), loss=loss, l1=1e-3))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300_000, 20, 3), {}),
        ((100_000, 20, 3), {"loss": "squaredsvm"}),
        ((200, 20_000, 4), {}),
        ((300, 150, 4), {"loss": "svm", "l2": 1e-6}),
        ((2000, 100, 300), {"l1": 1e-3}),
    ],
    ids=str,
)
@pytest.mark.parametrize("thread_count", [2, 16])
def test_solver_estimate_bounds_the_peak_memory(monkeypatch, thread_count, shape, options):
    monkeypatch.setattr(matmul.thread_pool, "get_thread_count", lambda: thread_count)
    features, labels = make_linear_dataset(*shape)
    with open_progress_reporter(False) as reporter:
        call = build_fit_call(np.float32(features), labels, {"l2": 1e-2, **options}, reporter)
    # Only a difficult problem builds the Hessian, which the header does not show.
    assert_estimate_bounds_peak(call, max_ratio=10)


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize(("row_count", "class_count"), [(300_000, 3), (2000, 3000)])
@pytest.mark.parametrize("options", [{"top_k": 3, "entropy": True}, {"probabilities": True}], ids=str)
def test_prediction_estimate_bounds_the_peak_memory(has_head, row_count, class_count, options):
    features, _, *head = make_head_problem("softmaxlog", (row_count,), class_count, 8)
    scores = np.float32(features if has_head else features @ head[0].T)
    assert_estimate_bounds_peak(
        build_predict_call(scores, {"head": tuple(head) if has_head else None, **options})
    )


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize(
    ("loss", "row_count", "class_count", "metrics"),
    [
        ("softmaxlog", 300_000, 3, ["f1", "ece", "auroc"]),
        ("softmaxlog", 300, 3000, ["confusion"]),
        ("softmaxlog", 3000, 300, ["auroc"]),
        ("logistic", 3000, 300, ["f1", "auroc"]),
    ],
    ids=str,
)
def test_statistics_estimate_bounds_the_peak_memory(has_head, loss, row_count, class_count, metrics):
    features, labels, *head = make_head_problem(loss, (row_count,), class_count, 8)
    options = {"loss": loss, "metrics": metrics, "instance_weights": np.linspace(0.5, 1, row_count)}
    scores = np.float32(features if has_head else features @ head[0].T)
    assert_estimate_bounds_peak(
        _requests.build_evaluate_call(scores, labels, {"head": tuple(head) if has_head else None, **options})
    )


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("build_call", [_requests.build_evaluate_call, _requests.build_gradient_check_call])
@pytest.mark.parametrize("kind", ["options", "pos_weight", "sparse", "teacher", "cached teacher"])
@pytest.mark.parametrize(("row_count", "class_count"), [(30_000, 3), (200, 2000)])
def test_estimate_covers_options_and_block_labels(has_head, build_call, kind, row_count, class_count):
    loss = {"options": "softmaxlog", "pos_weight": "logistic"}.get(kind, "kl")
    features, labels, weight, bias = map(np.float32, make_head_problem(loss, (row_count,), class_count, 40))
    options = {"loss": loss, "gradient": True, "softcap": 30, "entropy": True}
    if kind == "pos_weight":
        options = {"loss": loss, "gradient": True, "pos_weight": np.ones(class_count)}
    elif kind == "sparse":
        labels = lossd.SparseLabels(np.zeros((row_count, 16), int), np.ones((row_count, 16)))
    elif kind != "options":
        teacher_head = np.float16(weight), bias
        labels = lossd.Teacher(
            features.copy(), teacher_head if kind == "teacher" else lossd.Linear(*teacher_head)
        )
    if has_head:
        call = build_call(features, labels, options | {"head": (weight, bias)})
    else:
        call = build_call(np.asfortranarray(features @ weight.T), labels, options)
    if call.on_missing_head:
        call.request = call.on_missing_head()
    assert_estimate_bounds_peak(call)


def assert_estimate_bounds_peak(call, max_ratio=4):
    header = copy(call.request.header)
    for name, array in call.request.arrays.items():
        getattr(header, name).dtype = WIRE_DTYPES[array.dtype]
        getattr(header, name).shape[:] = array.shape
        getattr(header, name).axis_order[:] = () if array.flags.c_contiguous else get_axis_order(array)
    with LocalClient("cpu") as client:
        client._send_call(call)
    with LocalClient("cpu") as client:
        estimate = (
            client._transport.engine.parse_request(call.method, header.SerializeToString())
            .estimate_memory()
            .host
        )
        tracemalloc.start()
        client._transport.send_request(call)
        peak = tracemalloc.get_traced_memory()[1] + sum(each.nbytes for each in call.request.arrays.values())
        tracemalloc.stop()
    assert peak <= estimate <= max_ratio * peak


def test_estimate_covers_class_weights_of_an_empty_batch():
    scores, options = np.zeros((0, 1 << 18)), {"class_weights": np.full(1 << 18, 1e30, np.float32)}
    assert_estimate_bounds_peak(_requests.build_gradient_check_call(scores, np.zeros(0, int), options))
