"""Losses and gradients equal PyTorch's for every combination of arguments that both accept."""

from itertools import product

import numpy as np
import pytest

from tests.conformance.cases import assert_close, make_random_batch
from tests.optional import require_package

REDUCTIONS = ("mean", "sum", "none")


@pytest.fixture(scope="module")
def torch():
    return require_package("torch")


@pytest.fixture
def functional(torch):
    return torch.nn.functional


@pytest.fixture
def assert_matches_torch(client, torch):
    def assert_matches(torch_loss, scores, labels, **options):
        leaf = torch.tensor(scores, requires_grad=True)
        expected = torch_loss(leaf)
        dzdy = np.random.default_rng(1).uniform(-2, 2, tuple(expected.shape))
        expected.backward(torch.tensor(dzdy))
        result = client.evaluate(scores, labels, gradient=True, dzdy=dzdy, **options)
        assert_close(result.loss, expected.detach().numpy())
        assert_close(result.dzdx, leaf.grad.numpy())

    return assert_matches


@pytest.mark.parametrize("shape", [(9, 7), (5, 70), (3, 5, 4, 6), (20, 4, 3)], ids=str)
@pytest.mark.parametrize("soft", [False, True], ids=["classes", "soft"])
def test_cross_entropy(assert_matches_torch, torch, functional, shape, soft):
    scores, labels = make_random_batch("softmaxlog", shape)
    if soft:
        labels = np.random.default_rng(2).uniform(0, 0.3, shape)
    else:
        labels.flat[::4] = -100
    for weights, smoothing, reduction in product(
        (None, np.linspace(0, 2, shape[1])), (0, 0.2, 1), REDUCTIONS
    ):
        options = {"label_smoothing": smoothing, "reduction": reduction}
        arguments = torch.tensor(labels), weights if weights is None else torch.tensor(weights)
        assert_matches_torch(
            lambda x, arguments=arguments, options=options: functional.cross_entropy(
                x, *arguments, **options
            ),
            scores,
            labels,
            class_weights=weights,
            **options,
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
class TestEachReduction:
    def test_ignore_index(self, assert_matches_torch, torch, functional, reduction):
        scores, labels = make_random_batch("softmaxlog", (30, 3))
        options = {"ignore_index": 1, "reduction": reduction}
        assert_matches_torch(
            lambda x: functional.cross_entropy(x, torch.tensor(labels), **options), scores, labels, **options
        )

    def test_nll_loss(self, assert_matches_torch, torch, functional, reduction):
        (scores, labels), weights = make_random_batch("log", (6, 5, 3)), np.linspace(1, 2, 5)
        arguments = torch.tensor(labels), torch.tensor(weights)
        options = {"loss": "log", "class_weights": weights, "reduction": reduction}
        assert_matches_torch(
            lambda x: functional.nll_loss(x.log(), *arguments, reduction=reduction), scores, labels, **options
        )

    @pytest.mark.parametrize(("loss", "power"), [("svm", 1), ("squaredsvm", 2)])
    def test_svm_equals_multi_margin_loss_times_class_count(
        self, assert_matches_torch, torch, functional, reduction, loss, power
    ):
        scores, labels = make_random_batch(loss, (11, 60))
        options = {"margin": 0.7, "reduction": reduction}
        assert_matches_torch(
            lambda x: 60 * functional.multi_margin_loss(x, torch.tensor(labels), power, **options),
            scores,
            labels,
            loss=loss,
            **options,
        )

    @pytest.mark.parametrize("soft", [False, True], ids=["binary", "soft"])
    @pytest.mark.parametrize(
        ("loss", "name"),
        [("binarylog", "binary_cross_entropy"), ("logistic", "binary_cross_entropy_with_logits")],
    )
    def test_binary_cross_entropy(self, assert_matches_torch, torch, functional, reduction, loss, name, soft):
        scores, labels = make_random_batch(loss, (7, 9))
        labels = np.random.default_rng(3).random(labels.shape) if soft else labels.astype(float)
        assert_matches_torch(
            lambda x: getattr(functional, name)(x, torch.tensor(labels), reduction=reduction),
            scores,
            labels,
            loss=loss,
            reduction=reduction,
        )

    def test_soft_margin_loss(self, assert_matches_torch, torch, functional, reduction):
        scores, labels = make_random_batch("logistic", (7, 9))
        signs = torch.tensor(2.0 * labels - 1)
        options = {"loss": "logistic", "reduction": reduction}
        assert_matches_torch(
            lambda x: functional.soft_margin_loss(x, signs, reduction=reduction), scores, labels, **options
        )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_tensors_are_accepted(client, torch, functional, dtype):
    scores, labels = map(torch.tensor, make_random_batch("softmaxlog", (3, 5, 4, 6)))
    scores = scores.to(getattr(torch, dtype), memory_format=torch.channels_last).requires_grad_()
    expected = functional.cross_entropy(scores.double(), labels).item()
    assert_close(client.evaluate(scores, labels).loss, expected, np.float32)
