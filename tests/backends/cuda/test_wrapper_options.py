"""A teacher, sparse labels and the entropy stay on the GPU through `RemoteLoss` and `remote_loss`."""

import numpy as np
import pytest

import lossd
from tests.client.test_language_model_options import ARRAYS, assert_matches_client, call_loss, select_upstream
from tests.optional import require_package

CASES = ["softmax_options", "sparse_labels", "inline_teacher"]


def assert_correct_entropy(local, case, entropy):
    expected = call_loss(local.evaluate, case, ARRAYS, entropy=True).entropy
    np.testing.assert_allclose(entropy, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_torch_loss_matches_the_cpu(gpu_client, torch_device, local, case):
    torch = require_package("torch")
    tensors = {name: torch.tensor(array, device=torch_device) for name, array in ARRAYS.items()}
    inputs = [tensors[name].requires_grad_() for name in ("features", "weight")]
    criterion = lossd.torch.RemoteLoss(gpu_client, entropy=True, reduction="none")
    loss = call_loss(criterion, case, tensors)
    gradients = torch.autograd.grad(loss, inputs, select_upstream(tensors["upstream"], loss))
    assert_matches_client(local, case, "none", loss.detach().cpu(), [tensor.cpu() for tensor in gradients])
    assert criterion.result.entropy.device == loss.device
    assert_correct_entropy(local, case, criterion.result.entropy.cpu())


@pytest.mark.parametrize("case", CASES)
def test_compiled_jax_loss_matches_the_cpu(gpu_client, jax_on_gpu, local, case):
    function = lossd.jax.remote_loss(gpu_client, entropy=True)

    @jax_on_gpu.jit
    def compute_step(arrays):
        def compute_loss(features, weight):
            return call_loss(function, case, arrays | {"features": features, "weight": weight})

        loss, compute_vjp, entropy = jax_on_gpu.vjp(
            compute_loss, arrays["features"], arrays["weight"], has_aux=True
        )
        return loss, compute_vjp(select_upstream(arrays["upstream"], loss)), entropy

    loss, gradients, entropy = compute_step(ARRAYS)
    assert_matches_client(local, case, "mean", loss, gradients)
    assert_correct_entropy(local, case, entropy)
