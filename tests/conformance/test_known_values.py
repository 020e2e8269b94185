"""Expected values in closed form. `SCORES` and `LABELS` are the example of the CS231n notes."""

from math import exp, log

import numpy as np
import pytest

from lossd.v1 import evaluate_pb2
from lossd_server.losses.registry import LOSSES
from tests.conformance.cases import assert_close

SCORES, LABELS = [[3.2, 5.1, -1.7], [1.3, 4.9, 2.0], [2.2, 2.5, -3.1]], [0, 1, 2]
ROW = [[0.25, 0.5, 0.75, -0.5]]
NORMALIZER = sum(map(exp, ROW[0]))
SOFTMAX = np.exp(ROW[0]) / NORMALIZER
REVERSE_KL = SOFTMAX @ np.log(4 * SOFTMAX)
SIGMOID = 1 / (1 + exp(-0.5))

CLOSED_FORM_CASES = {
    "classerror": ([1], {}, [1], [0, 0, 0, 0]),
    "topkerror": ([1], {"top_k": 2}, [0], [0, 0, 0, 0]),
    "log": ([1], {}, [log(2)], [0, -2, 0, 0]),
    "softmaxlog": ([1], {}, [log(NORMALIZER) - 0.5], [exp(x) / NORMALIZER - (x == 0.5) for x in ROW[0]]),
    "mhinge": ([1], {"margin": 2}, [1.5], [0, -1, 0, 0]),
    "mshinge": ([1], {"margin": 2}, [2.25], [0, -1, 1, 0]),
    "svm": ([1], {"margin": 0.5}, [1], [1, -2, 1, 0]),
    "squaredsvm": ([1], {"margin": 0.5}, [0.625], [0.5, -2, 1.5, 0]),
    "focal": (
        [1],
        {"gamma": 1},
        [-(1 - SOFTMAX[1]) * log(SOFTMAX[1])],
        (SOFTMAX - [0, 1, 0, 0]) * (1 - SOFTMAX[1] - SOFTMAX[1] * log(SOFTMAX[1])),
    ),
    "kl": ([[0.5, 0.5, 0, 0]], {}, [log(NORMALIZER / 2) - 0.375], SOFTMAX - [0.5, 0.5, 0, 0]),
    "reversekl": ([[0.25] * 4], {}, [REVERSE_KL], SOFTMAX * (np.log(4 * SOFTMAX) - REVERSE_KL)),
    "binaryerror": ([[0, 1, 1, 1]], {"threshold": 0.5}, [[0, 1, 0, 1]], [0, 0, 0, 0]),
    "binarylog": ([[1, 0, 0, -100]], {}, [[log(4), log(2), log(4), 0]], [-4, 2, 4, 0]),
    "logistic": (
        [[1, 0, -100, 1]],
        {},
        [[log(1 + exp(-0.25)), log(1 + exp(0.5)), 0, log(1 + exp(0.5))]],
        [-1 / (1 + exp(0.25)), 1 / (1 + exp(-0.5)), 0, -1 / (1 + exp(-0.5))],
    ),
    "hinge": ([[1, 1, 0, 0]], {"margin": 0.5}, [[0.25, 0, 1.25, 0]], [-1, 0, 1, 0]),
    "binaryfocal": (
        [[-100, 1, -100, -100]],
        {"gamma": 1, "alpha": 0.5},
        [[0, -(1 - SIGMOID) * log(SIGMOID) / 2, 0, 0]],
        [0, (1 - SIGMOID) * (SIGMOID * log(SIGMOID) + SIGMOID - 1) / 2, 0, 0],
    ),
}
"""For each loss on `ROW`: the labels, the options, the expected losses and the expected gradient."""


@pytest.mark.parametrize("loss", LOSSES)
def test_loss_matches_closed_form(client, loss):
    labels, options, losses, expected_gradient = CLOSED_FORM_CASES[loss]
    result = client.evaluate(ROW, labels, loss=loss.upper(), reduction="none", gradient=True, **options)
    assert_close(result.loss, losses)
    assert_close(result.dzdx, [expected_gradient])


def test_svm_matches_cs231n_example(client):
    assert_close(client.evaluate(SCORES, LABELS, loss="svm", reduction="none").loss, [2.9, 0, 12.9])
    assert round(client.evaluate(SCORES, LABELS, loss="svm").loss, 2) == 5.27


def test_softmax_matches_cs231n_example_in_nats(client):
    assert round(client.evaluate(SCORES[:1], LABELS[:1]).loss, 4) == 2.0404


@pytest.mark.parametrize("class_count", [2, 10, 1000])
def test_loss_of_uniform_scores(client, class_count):
    scores, labels = np.zeros((3, class_count)), [0, 1, 1]
    assert client.evaluate(scores, labels, loss="svm").loss == class_count - 1
    assert_close(client.evaluate(scores, labels).loss, log(class_count))


def test_metrics_use_only_instance_weights(client):
    result = client.evaluate(
        [*SCORES, [9, 0, 0]],
        [*LABELS, -100],
        instance_weights=[1, 2, 5, 7],
        class_weights=[1, 10, 100],
        label_smoothing=0.1,
        metrics=["ClassError", "topkerror", "svm"],
        top_k=2,
        predictions=True,
    )
    assert result.metrics == pytest.approx({"classerror": 6 / 8, "topkerror": 5 / 8, "svm": 67.4 / 8})
    assert result.predictions.tolist() == [1, 1, 1, 0]
    assert (result.count, result.ignored, result.weight) == (3, 1, 521)


def test_metrics_ignore_label_smoothing(client):
    for labels in LABELS, np.eye(3):
        result = client.evaluate(SCORES, labels, label_smoothing=0.5, metrics=["softmaxlog"])
        assert_close(result.metrics["softmaxlog"], client.evaluate(SCORES, LABELS).loss)


@pytest.mark.parametrize("class_weights", [None, [1, 10, 100]])
@pytest.mark.parametrize("weight", [3, [3, 3, 3], [3e20] * 3], ids=str)
def test_instance_weight_scales_loss_and_gradient(client, weight, class_weights):
    options = {"class_weights": class_weights, "reduction": "none", "gradient": True}
    unweighted = client.evaluate(SCORES, LABELS, **options)
    result = client.evaluate(SCORES, LABELS, instance_weights=weight, **options)
    for name in ("loss", "total", "weight", "dzdx"):
        assert_close(getattr(result, name), np.max(weight) * getattr(unweighted, name))


def test_normalizer_replaces_the_denominator(client):
    total = client.evaluate(SCORES, LABELS, reduction="sum", gradient=True)
    result = client.evaluate(SCORES, LABELS, normalizer=8, gradient=True, dzdy=3)
    assert_close(result.loss, total.loss / 8)
    assert_close(result.dzdx, total.dzdx * 3 / 8)
    assert (result.total, result.weight) == (total.total, 3)


def test_info_lists_all_losses(client):
    assert client.info().losses == list(LOSSES)


def test_proto_enums_list_all_losses():
    enum_names = [*evaluate_pb2.CategoricalLoss.keys()[1:], *evaluate_pb2.AttributeLoss.keys()[1:]]
    kinds = {True: "CATEGORICAL", False: "ATTRIBUTE"}
    assert set(enum_names) == {
        f"{kinds[loss.categorical]}_LOSS_{name.upper()}" for name, loss in LOSSES.items()
    }
