"""`RemoteLoss` for a model on a GPU, with the engine on the CPU or the GPU."""

import pytest

from lossd_server import LocalClient
from tests.optional import require_package

torch = require_package("torch")
F, assert_close = torch.nn.functional, torch.testing.assert_close
RemoteLoss = require_package("lossd.torch").RemoteLoss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@pytest.fixture(scope="module", params=["cpu", "auto"])
def local_client(request):
    with LocalClient(request.param) as client:
        yield client


@pytest.fixture
def labels():
    torch.manual_seed(0)
    return torch.randint(1000, (300,), device="cuda")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_loss_and_gradient_are_returned_on_gpu(local_client, labels, dtype, reduction):
    scores = torch.randn(300, 1000, device="cuda", dtype=dtype, requires_grad=True)
    weights = torch.rand(1000, device="cuda")
    actual = RemoteLoss(local_client, class_weights=weights, reduction=reduction)(scores, labels)
    expected = F.cross_entropy(scores.float(), labels, weights, reduction=reduction)
    assert actual.device == scores.device
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    assert_close(*[torch.autograd.grad(loss.sum() * 64, scores) for loss in (actual, expected)])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gpu_head_receives_gradients(local_client, labels, reduction):
    features = torch.randn(300, 32, device="cuda", requires_grad=True)
    head = torch.nn.Linear(32, 1000, device="cuda")
    actual = RemoteLoss(local_client, head=head, reduction=reduction)(features, labels)
    expected = F.cross_entropy(head(features), labels, reduction=reduction)
    inputs = features, *head.parameters()
    assert_close(
        *[torch.autograd.grad(loss.sum(), inputs) for loss in (actual, expected)], rtol=1e-4, atol=1e-5
    )
