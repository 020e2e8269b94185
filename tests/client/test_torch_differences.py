"""The differences from PyTorch that `docs/from-pytorch.md` lists."""

import pytest

import lossd
from tests.optional import require_package

torch = require_package("torch")
F, assert_close = torch.nn.functional, torch.testing.assert_close
RemoteLoss = require_package("lossd.torch").RemoteLoss


@pytest.mark.parametrize("row_count", [0, 2])
def test_mean_without_counted_positions_is_zero(worker_client, row_count):
    batch = torch.ones(row_count, 3), torch.full((row_count,), -100)
    assert F.cross_entropy(*batch).isnan()
    assert RemoteLoss(worker_client)(*batch) == 0


def test_nan_at_ignored_position_has_zero_gradient(worker_client):
    scores, labels = torch.tensor([[torch.nan, 0], [1, 2]], requires_grad=True), torch.tensor([-100, 1])
    assert torch.autograd.grad(F.cross_entropy(scores, labels), scores)[0][0].isnan().all()
    assert torch.autograd.grad(RemoteLoss(worker_client)(scores, labels), scores)[0][0].tolist() == [0, 0]


def test_label_smoothing_skips_masked_classes(worker_client):
    scores, labels = torch.tensor([[1, 2, -torch.inf]]), torch.tensor([0])
    assert F.cross_entropy(scores, labels, label_smoothing=0.1).isinf()
    unmasked = F.cross_entropy(scores[:, :2], labels, label_smoothing=0.1)
    assert_close(RemoteLoss(worker_client, label_smoothing=0.1)(scores, labels), unmasked)


def test_zero_probability_has_infinite_loss(worker_client):
    batch = torch.zeros(1, 1), torch.ones(1, 1)
    assert F.binary_cross_entropy(*batch) == 100
    assert RemoteLoss(worker_client, "binarylog")(*batch) == torch.inf


def test_single_class_is_rejected(worker_client):
    batch = torch.ones(2, 1), torch.tensor([0, 0])
    assert F.cross_entropy(*batch) == 0
    with pytest.raises(lossd.InvalidInput, match="logistic"):
        RemoteLoss(worker_client)(*batch)
