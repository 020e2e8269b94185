"""`InvalidInput` names the argument, its value and the allowed values, and later calls still succeed."""

from math import inf, nan

import numpy as np
import pytest

from lossd import InvalidInput

SCORES, LABELS = np.full((2, 3), 0.5), [0, 2]
POSITIVE_LABELS = np.ones((2, 3))

CASES = [
    ({"loss": "softmaxlg"}, "'softmaxlg' is unknown. Did you mean 'softmaxlog'"),
    ({"loss": "CrossEntropyLoss"}, "Did you mean 'softmaxlog'"),
    ({"loss": "accuracy"}, "Did you mean 'classerror'"),
    ({"smoothing": 0.1}, "Did you mean 'label_smoothing'"),
    ({"reduction": "avg"}, "reduction 'avg' is unknown"),
    ({"scores": 1.0}, "scores is a scalar"),
    ({"scores": [[1, 2], [3]]}, "scores cannot be read"),
    ({"scores": SCORES.astype(complex)}, "scores has dtype complex128"),
    ({"scores": np.ma.masked_equal(SCORES, 0.5)}, "mask would be lost"),
    ({"scores": SCORES[:, :1], "labels": [0, 0]}, "2 classes or more.*logistic"),
    ({"scores": SCORES[:, :0]}, "have 0 on axis 1"),
    ({"labels": None}, "labels is missing"),
    ({"labels": ["a", "b"]}, "labels has dtype"),
    ({"labels": [0, 3]}, r"labels\[1\] is 3. Allowed: whole numbers from 0 to 2"),
    ({"labels": [-1, 0]}, r"labels\[0\] is -1"),
    ({"labels": [0, 2**32 + 1]}, r"labels\[1\] is 4294967297"),
    ({"labels": np.array([0, 2**64 - 100], np.uint64)}, r"labels\[1\] is 18446744073709551516"),
    ({"labels": np.array([0, 156], np.uint8)}, r"labels\[1\] is 156"),
    ({"labels": [0, 1.5]}, r"labels\[1\] is 1.5"),
    ({"labels": [0, 1 + 1e-9]}, r"labels\[1\] is 1.000000001"),
    ({"labels": [0, 2**24 + 1], "ignore_index": 2**24}, r"labels\[1\] is 16777217"),
    ({"labels": [0, nan]}, r"labels\[1\] is nan"),
    ({"labels": [0, 1, 1, 1]}, r"labels has shape \(4,\)"),
    ({"scores": np.zeros((2, 5, 3)), "labels": np.zeros((2, 5), int)}, "class_axis=2"),
    ({"labels": np.eye(2, 3, dtype=int)}, "floats if they are soft"),
    ({"labels": SCORES, "ignore_index": 0}, "ignore_index=0.*got soft labels"),
    ({"labels": SCORES, "loss": "svm"}, "svm takes no soft labels"),
    ({"labels": SCORES, "metrics": ["classerror"]}, "classerror takes no soft labels"),
    ({"labels": [[0, 1, 0], [2, -1.0, 0]]}, r"labels\[1, 1\] is -1.0"),
    ({"labels": -POSITIVE_LABELS, "loss": "hinge"}, r"labels\[0, 0\] is -1.0.*ignore_index=-1"),
    ({"labels": SCORES, "loss": "hinge"}, "Soft labels are only for"),
    ({"labels": 3 * SCORES, "loss": "logistic"}, r"labels\[0, 0\] is 1.5"),
    ({"loss": "logistic"}, "one label for each score"),
    ({"scores": [[0, 0, 9], [0, 0, 1.5]], "loss": "log"}, r"scores\[1, 2\] is 1.5.*softmaxlog"),
    ({"scores": -SCORES, "metrics": ["log"]}, r"scores\[0, 0\] is -0.5.*softmaxlog"),
    (
        {"scores": -SCORES, "labels": POSITIVE_LABELS, "loss": "binarylog"},
        r"scores\[0, 0\] is -0.5.*logistic",
    ),
    ({"instance_weights": [1, -1]}, r"instance_weights\[1\] is -1"),
    ({"instance_weights": [inf, 1]}, r"instance_weights\[0\] is inf"),
    ({"instance_weights": nan}, "instance_weights is nan"),
    ({"instance_weights": [1, 1, 1]}, r"instance_weights has shape \(3,\)"),
    ({"class_weights": [1, nan, 1]}, r"class_weights\[1\] is nan"),
    ({"class_weights": [1, 1]}, r"class_weights has shape \(2,\). Allowed: \(3,\)"),
    ({"class_weights": [1, 1, 1], "labels": POSITIVE_LABELS, "loss": "hinge"}, "attribute loss"),
    ({"class_axis": 2}, "class_axis is 2"),
    ({"label_smoothing": 1.5}, "label_smoothing is 1.5. Allowed: 0 to 1"),
    ({"label_smoothing": 0.1, "loss": "svm"}, "has no effect"),
    ({"top_k": 2}, "top_k=2 has no effect"),
    ({"top_k": 0, "loss": "topkerror"}, "top_k is 0"),
    ({"top_k": 1.5, "loss": "topkerror"}, "top_k is 1.5"),
    ({"margin": nan, "loss": "svm"}, "margin is nan"),
    ({"normalizer": 2, "reduction": "sum"}, "normalizer=2.0 has no effect"),
    ({"normalizer": 0}, "normalizer is 0"),
    ({"normalizer": -1}, "normalizer is -1"),
    ({"dzdy": 2, "gradient": False}, "dzdy has no effect"),
    ({"dzdy": [1, 2]}, r"dzdy has shape \(2,\)"),
    ({"metrics": ["hinge"]}, "another kind of label"),
    ({"labels": POSITIVE_LABELS, "loss": "binarylog", "metrics": ["binaryerror"]}, "needs a threshold"),
    ({"timeout": 0}, "timeout is 0"),
]


@pytest.mark.parametrize(("overrides", "message"), CASES, ids=[message for _, message in CASES])
def test_invalid_input_is_rejected(client, overrides, message):
    with pytest.raises(InvalidInput, match=message):
        client.evaluate(**{"scores": SCORES, "labels": LABELS, "gradient": True} | overrides)
    assert client.evaluate(SCORES, LABELS).count == 2


def test_error_reports_the_logical_index_in_any_layout(client):
    scores, labels = np.full((4, 3, 5, 6), 0.5, order="F"), np.zeros((4, 5, 6), int)
    scores[2, 0, 1, 3] = 2
    with pytest.raises(InvalidInput, match=r"scores\[2, 0, 1, 3\] is 2"):
        client.evaluate(scores, labels, loss="log", gradient=True)
    labels[3, 1, 2] = 7
    with pytest.raises(InvalidInput, match=r"labels\[3, 1, 2\] is 7"):
        client.evaluate(scores, labels)


@pytest.mark.parametrize("loss", ["log", "mhinge"])
def test_target_only_losses_accept_a_single_class(client, loss):
    assert client.evaluate([[1.0]], [0], loss=loss).loss == 0
