"""Seeded inputs for heads and fits."""

import numpy as np

from lossd_server.losses.registry import LOSSES

UNTRAINABLE = ["classerror", "topkerror", "log", "mhinge", "binaryerror", "binarylog"]
TRAINABLE = [name for name in LOSSES if name not in UNTRAINABLE]


def make_head_problem(loss="softmaxlog", batch_shape=(23,), class_count=7, feature_count=5, seed=0):
    """Features, labels, a weight and a bias, whose scores `loss` can read."""
    rng = np.random.default_rng(seed)
    shapes = (*batch_shape, feature_count), (class_count, feature_count), (class_count,)
    if LOSSES[loss].for_logits:
        features, weight, bias = (rng.uniform(0.1, 0.9, shape) / feature_count**0.5 for shape in shapes)
        bias /= 4
    else:
        features, weight, bias = map(rng.standard_normal, shapes)
    categorical = LOSSES[loss].categorical
    labels = (
        rng.integers(class_count, size=batch_shape)
        if categorical
        else rng.integers(2, size=(*batch_shape, class_count))
    )
    if LOSSES[loss].requires_soft_labels:
        labels = rng.dirichlet(np.full(class_count, 2), batch_shape)
    return features, labels, weight, bias


def make_linear_dataset(row_count=1000, feature_count=12, class_count=4, *, used=None, bias=0, seed=0):
    """Normal features, and labels drawn from a softmax of the first `used` of them."""
    rng = np.random.default_rng(seed)
    features, used = rng.standard_normal((row_count, feature_count)), used or feature_count
    scores = features[:, :used] @ rng.standard_normal((used, class_count)) * 2 / used**0.5 + bias
    return features, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
