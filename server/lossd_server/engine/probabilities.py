"""The softmax relative to each position's highest score.

log p = (x − highest) − log normalizer. Both parts are accurate even where p rounds to 1.
"""

from dataclasses import replace
from functools import cache

from lossd_server.backends.base import Array, Backend, LossPass, get_compute_dtype
from lossd_server.backends.context import CallContext
from lossd_server.losses.classification import ODDS_AGAINST
from lossd_server.losses.formula import Categorical, ScoreTransform, SoftmaxConstants
from lossd_server.losses.modifiers import modify_formula, select_transform


def transform_scores(scores: Array, constants: SoftmaxConstants) -> Array:
    """Applies `softcap` and `temperature` to an array of a compute dtype."""
    transform, to_scalar = select_transform(constants), scores.dtype.type
    return (
        transform(scores, to_scalar(constants.softcap), to_scalar(constants.temperature))
        if transform
        else scores
    )


def gather_scores(scores: Array, indices: Array, constants: SoftmaxConstants, backend: Backend) -> Array:
    """The transformed scores of the (outer, K, inner) class `indices`."""
    selected = backend.xp.take_along_axis(scores, indices, axis=1)
    return transform_scores(selected.astype(get_compute_dtype(scores.dtype), copy=False), constants)


def compute_log_normalizers(
    scores: Array,
    argmax: Array,
    constants: SoftmaxConstants,
    backend: Backend,
    context: CallContext,
    entropy: Array | None = None,
    probabilities: Array | None = None,
) -> Array:
    """−log p of each position's highest score, of shape (outer, 1, inner).

    Args:
        scores: (outer, D, inner), on the device.
        argmax: Flat int32. A position with a negative value is skipped.
        constants: Those of the scores' transform.
        backend: Its session must be open.
        context: Polled for cancellation.
        entropy: Receives each position's entropy.
        probabilities: Receives the softmax. It may alias `scores`.
    """
    odds = backend.empty(argmax.shape, get_compute_dtype(scores.dtype))
    formula = _build_odds_formula(select_transform(constants), entropy is not None)
    odds_pass = LossPass(
        formula, 0.0, argmax, losses=odds, gradient=probabilities, entropy=entropy, constants=constants
    )
    backend.enqueue_passes(scores, [odds_pass], context)
    return backend.xp.log1p(odds).reshape(len(scores), 1, -1)


@cache
def _build_odds_formula(transform: ScoreTransform | None, entropy: bool) -> Categorical:
    """Its "gradient" is p, so the transform comes without its chain rule."""
    return replace(modify_formula(ODDS_AGAINST, None, entropy=entropy), transform_score=transform)
