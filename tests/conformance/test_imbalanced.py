"""`focal`, `binaryfocal` and `pos_weight`."""

from math import exp, inf, log

import numpy as np
import pytest

import lossd
from lossd_server.backends.base import Backend
from tests.conformance.autograd import SHAPES, assert_matches_autograd, transform_scores
from tests.conformance.cases import assert_close, make_random_batch
from tests.optional import require_package

GAMMAS = [0, 0.25, 2]
UNREDUCED = {"reduction": "none", "gradient": True}


@pytest.fixture(scope="module")
def torch():
    return require_package("torch")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("gamma", GAMMAS)
def test_focal_matches_autograd(client, torch, shape, gamma):
    (scores, labels), class_weights = make_random_batch("focal", shape), np.linspace(0.5, 2, shape[1])
    transform = {"softcap": 5.0, "temperature": 0.8}

    def compute_losses(leaf):
        logits = transform_scores(leaf, **transform)
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")
        return torch.tensor(class_weights[labels]) * (-(-losses).expm1()) ** gamma * losses

    options = {"loss": "focal", "gamma": gamma, "class_weights": class_weights}
    assert_matches_autograd(client, compute_losses, scores, labels, **options, **transform)


@pytest.mark.parametrize("gamma", GAMMAS)
@pytest.mark.parametrize("alpha", [None, 0.25])
@pytest.mark.parametrize("is_soft", [False, True], ids=["binary", "soft"])
def test_binary_focal_matches_autograd(client, torch, gamma, alpha, is_soft):
    scores, labels = make_random_batch("binaryfocal", (7, 9))
    labels = np.random.default_rng(3).random(labels.shape) if is_soft else labels
    target = torch.tensor(labels).double()

    def compute_losses(leaf):
        losses = torch.nn.functional.binary_cross_entropy_with_logits(leaf, target, reduction="none")
        complement = target * (-leaf).sigmoid() + (1 - target) * leaf.sigmoid()
        weight = 1 if alpha is None else alpha * target + (1 - alpha) * (1 - target)
        return weight * complement**gamma * losses

    assert_matches_autograd(
        client, compute_losses, scores, labels, loss="binaryfocal", gamma=gamma, alpha=alpha
    )


@pytest.mark.parametrize("gamma", GAMMAS)
@pytest.mark.parametrize("form", ["focal", "binary", "soft"])
def test_focal_losses_at_extreme_scores(client, gamma, form):
    """Two classes with the scores x and 0 have the loss of one logit x."""
    logits = np.array([20, 1e4, inf, -1e4, -inf], np.float32)
    if form == "focal":
        result = client.evaluate(
            np.stack([logits, np.zeros_like(logits)], 1), [0] * 5, loss="focal", gamma=gamma, **UNREDUCED
        )
        losses, gradient = result.loss, result.dzdx[:, 0]
        np.testing.assert_allclose(result.dzdx[:, 1], -gradient, rtol=1e-5)
    else:
        labels = [1] * 5 + [0.5 if form == "soft" else 1]
        result = client.evaluate(
            np.append(logits, logits[0]), labels, loss="binaryfocal", gamma=gamma, **UNREDUCED
        )
        losses, gradient = result.loss[:5], result.dzdx[:5]
    confident_loss = exp(-20 * (1 + gamma))
    np.testing.assert_allclose(losses, [confident_loss, 0, 0, 1e4, inf], rtol=2e-5)
    np.testing.assert_allclose(gradient, [-(1 + gamma) * confident_loss, 0, 0, -1, -1], rtol=2e-5)


def test_focal_of_an_infinite_other_class_and_of_tied_infinities(client):
    scores = np.zeros((2, 20000), np.float32)
    scores[:, -1] = scores[1, 0] = inf
    result = client.evaluate(scores, [0, 0], loss="focal", entropy=True, **UNREDUCED)
    assert_close(result.loss, [inf, log(2) / 4], np.float32)
    assert_close(result.entropy, [0, log(2)], np.float32)
    assert (result.dzdx[0, 0], result.dzdx[0, -1], np.count_nonzero(result.dzdx)) == (-1, 1, 4)


def test_binary_focal_as_a_metric_has_gamma_and_alpha(client):
    scores, labels = make_random_batch("logistic", (7, 9))
    options = {"gamma": 1, "alpha": 0.3}
    result = client.evaluate(scores, labels, loss="logistic", metrics=["binaryfocal"], **options)
    assert_close(
        result.metrics["binaryfocal"], client.evaluate(scores, labels, loss="binaryfocal", **options).loss
    )


@pytest.mark.parametrize(
    ("shape", "weight_shape", "broadcast_shape"),
    [
        ((7, 9), (), ()),
        ((700, 3), (3,), (3,)),
        ((3, 2101), (2101,), (2101,)),
        ((2, 5, 17), (17,), (17,)),
        ((2, 5, 4, 17), (5,), (5, 1, 1)),
        ((2, 5, 5, 5), (5, 1, 1), (5, 1, 1)),
        ((7, 9), (7, 9), (7, 9)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_soft", [False, True], ids=["binary", "soft"])
def test_pos_weight_matches_torch(client, torch, monkeypatch, shape, weight_shape, broadcast_shape, is_soft):
    monkeypatch.setattr("lossd_server.backends.cpu.backend.CpuBackend.block_bytes", 1000)
    (scores, labels), rng = make_random_batch("logistic", shape), np.random.default_rng(3)
    labels, pos_weight = rng.random(shape) if is_soft else labels, rng.uniform(0, 5, weight_shape)
    criterion = torch.nn.BCEWithLogitsLoss(
        reduction="none", pos_weight=torch.tensor(pos_weight.reshape(broadcast_shape))
    )
    for view in (scores, np.asfortranarray(scores), np.repeat(scores, 2, axis=-1)[..., ::2]):
        assert_matches_autograd(
            client,
            lambda leaf: criterion(leaf, torch.tensor(labels).double()),
            view,
            labels,
            loss="logistic",
            pos_weight=pos_weight,
        )


@pytest.mark.parametrize("weight_shape", [(), (6,), (6, 1), (4, 6, 6)], ids=str)
def test_pos_weight_with_a_head_and_ignored_rows(client, monkeypatch, weight_shape):
    monkeypatch.setattr(Backend, "max_block_bytes", 400)
    rng = np.random.default_rng(0)
    features, weight, labels = (
        rng.standard_normal((4, 6, 3)),
        rng.standard_normal((6, 3)),
        rng.integers(0, 2, (4, 6, 6)),
    )
    labels[1, 2], pos_weight = -100, rng.uniform(0, 5, weight_shape)
    options = {"loss": "logistic", **UNREDUCED}
    result = client.evaluate(features, labels, head=(weight, None), pos_weight=pos_weight, **options)
    expected = client.evaluate(
        features @ weight.T, labels, pos_weight=np.broadcast_to(pos_weight, labels.shape), **options
    )
    assert_close(result.loss, expected.loss)
    assert_close(result.dzdx, expected.dzdx @ weight)


def test_pos_weight_at_extreme_scores(client):
    scores, labels = [[1e4, inf, -1e4, -inf, -inf, inf]], [[1, 1, 1, 1, 1, 0]]
    result = client.evaluate(scores, labels, loss="logistic", pos_weight=[3, 3, 3, 3, 0, 3], **UNREDUCED)
    assert_close(result.loss, [[0, 0, 3e4, inf, 0, inf]])
    assert_close(result.dzdx, [[0, 0, -3, -3, 0, 1]])


def test_pos_weight_changes_neither_the_denominator_nor_a_metric(client):
    scores, labels = make_random_batch("logistic", (7, 9))
    unweighted, weighted, other = (
        client.evaluate(scores, labels, loss="logistic", metrics=["logistic"], pos_weight=pos_weight)
        for pos_weight in (None, 4, 5)
    )
    assert (weighted.weight, weighted.metrics) == (63, unweighted.metrics)
    assert (weighted + weighted).loss == weighted.loss > unweighted.loss
    for result in (unweighted, other):
        with pytest.raises(lossd.InvalidInput, match="different pos_weight"):
            weighted + result


@pytest.mark.parametrize(
    ("loss", "name", "value"),
    [
        ("focal", "gamma", -1),
        ("softmaxlog", "gamma", 2),
        ("focal", "alpha", 0.5),
        ("binaryfocal", "alpha", -1),
        ("binaryfocal", "pos_weight", 2),
        ("softmaxlog", "pos_weight", 2),
        ("logistic", "pos_weight", -1),
        ("logistic", "pos_weight", 1e39),
        ("logistic", "pos_weight", [1, 2, 3]),
        ("logistic", "pos_weight", [1, 2, 3, 4]),
    ],
)
def test_invalid_inapplicable_or_ambiguous_option_is_rejected(client, loss, name, value):
    with pytest.raises(lossd.InvalidInput, match=name) as raised:
        client.evaluate(*make_random_batch(loss, (3, 4, 4), np.float32), loss=loss, **{name: value})
    assert raised.value.argument == name
