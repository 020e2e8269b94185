"""The solver's smoothed hinges run as Triton kernels. No call of `evaluate` reaches them."""

import numpy as np
import pytest

from lossd_server.backends import reference
from lossd_server.backends.base import LossPass
from lossd_server.losses.smooth_hinge import SMOOTH_FORMULAS
from tests.backends.cuda.test_compile import compiling_client  # noqa: F401


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [10, 50257])
@pytest.mark.parametrize("loss", SMOOTH_FORMULAS)
def test_smooth_hinge_compiles_and_bounds_the_hinge(compiling_client, local, loss, class_count):  # noqa: F811
    scores = np.random.default_rng(0).normal(size=(2, class_count))
    labels = np.int8(scores > 1) if loss == "hinge" else np.int32([3, 0])
    view = scores.reshape(-1, 1, 1) if loss == "hinge" else scores[:, :, None]
    loss_pass = LossPass(SMOOTH_FORMULAS[loss], 1.0, labels.ravel(), gradient=np.empty_like(view))
    compiling_client._transport.engine.backend.enqueue_pass(view, loss_pass)
    excess = (
        reference.run_pass(view, loss_pass) - local.evaluate(scores, labels, loss=loss, reduction="sum").loss
    )
    assert 0 < excess <= scores.size * np.log(2)
