"""Expected values from PyTorch's autograd in float64, for losses that are written out term by term."""

from math import inf

import numpy as np

from tests.conformance.cases import assert_close
from tests.optional import require_package

SHAPES = [(19, 7), (3, 70), (2, 5, 70), (2, 131, 5)]
"""One for each CPU tiling."""


def transform_scores(scores, softcap=None, temperature=1.0):
    if softcap is not None:
        scores = scores.where(scores == -inf, softcap * (scores / softcap).tanh())
    return scores / temperature


def assert_matches_autograd(client, compute_losses, scores, labels, **options):
    """Compares each position's loss, and the gradient under a random `dzdy`. Returns the result."""
    torch = require_package("torch")
    leaf = torch.tensor(scores.astype(np.float64), requires_grad=True)
    expected = compute_losses(leaf)
    dzdy = np.random.default_rng(1).uniform(-2, 2, tuple(expected.shape))
    expected.backward(torch.tensor(dzdy))
    result = client.evaluate(scores, labels, reduction="none", gradient=True, dzdy=dzdy, **options)
    assert_close(result.loss, expected.detach().numpy(), result.loss.dtype)
    assert_close(result.dzdx, leaf.grad.numpy(), result.dzdx.dtype)
    return result
