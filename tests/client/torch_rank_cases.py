"""One rank of test_torch_distributed.py: python -m tests.client.torch_rank_cases INIT_METHOD RANK"""

import copy
import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

import lossd
from lossd.torch import RemoteLoss


def make_inputs():
    """Returns features, a weight and labels. The ranks get 4 and 3 rows, of which 1 and 3 are counted."""
    labels = torch.randint(5, (7,))
    labels[:3] = -100
    return torch.randn(7, 6, requires_grad=True), torch.randn(5, 6, requires_grad=True), labels


def assert_equal_losses(actual, expected, distributed_inputs, inputs):
    assert isinstance(actual, DTensor)
    assert_close(actual.full_tensor(), expected)
    gradients = torch.autograd.grad(actual.full_tensor().square().sum(), distributed_inputs)
    assert_close(
        [gradient.full_tensor() if isinstance(gradient, DTensor) else gradient for gradient in gradients],
        torch.autograd.grad(expected.square().sum(), inputs),
        rtol=1e-4,
        atol=1e-4,
    )


def check_placements(client, mesh):
    placements = [Shard(0), Shard(1), Replicate()]
    for reduction, feature_placement, weight_placement in itertools.product(
        ["mean", "sum", "none"], placements, [*placements, None]
    ):
        features, weight, labels = make_inputs()
        inputs = [
            tensor if placement is None else distribute_tensor(tensor, mesh, [placement])
            for tensor, placement in [(features, feature_placement), (weight, weight_placement)]
        ]
        criterion = RemoteLoss(client, head=(inputs[1], None), reduction=reduction)
        actual = criterion(inputs[0], distribute_tensor(labels, mesh, [Shard(0)]))
        expected = F.cross_entropy(features @ weight.T, labels, reduction=reduction)
        assert_equal_losses(actual, expected, inputs, [features, weight])
        assert criterion.result.count == ([1, 3][dist.get_rank()] if feature_placement == Shard(0) else 4)


def check_options(client, mesh):
    scores, weight, labels = make_inputs()
    sharded, row_weights = distribute_tensor(scores, mesh, [Shard(0)]), torch.rand(7)
    losses = F.cross_entropy(scores, labels, reduction="none")
    actual = RemoteLoss(client)(sharded, labels.tolist(), instance_weights=row_weights, normalizer=3)
    assert_equal_losses(actual, losses @ row_weights / 3, [sharded], [scores])
    actual = RemoteLoss(client, head=lossd.Linear(weight), l2=0.5)(sharded, labels)
    expected = F.cross_entropy(scores @ weight.T, labels) + weight.square().sum() / 2
    assert_equal_losses(actual, expected, [sharded], [scores])
    assert RemoteLoss(client)(sharded, torch.full((7,), -100)).full_tensor() == 0


def check_compilation(client, mesh):
    scores, labels = torch.randn(8, 5, requires_grad=True), torch.randint(5, (8,))
    sharded = distribute_tensor(scores, mesh, [Shard(0)])
    for reduction in ("mean", "sum"):
        criterion = torch.compile(
            RemoteLoss(client, reduction=reduction), backend="aot_eager", fullgraph=True
        )
        expected = F.cross_entropy(scores, labels, reduction=reduction)
        assert_equal_losses(criterion(sharded, labels), expected, [sharded], [scores])


class Model(nn.Module):
    def __init__(self, client, is_tied):
        super().__init__()
        self.embedding, self.body = nn.Embedding(5, 6), nn.Linear(6, 6)
        self.criterion = RemoteLoss(client, head=self.embedding if is_tied else nn.Linear(6, 5))

    def forward(self, tokens, labels=None):
        features = self.body(self.embedding(tokens)).tanh()
        return features if labels is None else self.criterion(features, labels)


def check_fsdp(client, mesh):
    for is_tied, shards_head, is_loss_inside in itertools.product([False, True], repeat=3):
        model, (tokens, labels) = Model(client, is_tied), torch.randint(5, (2, 8))
        reference, head = copy.deepcopy(model), model.criterion.head
        reference_head = reference.criterion.head
        logits = F.linear(reference(tokens), reference_head.weight, getattr(reference_head, "bias", None))
        F.cross_entropy(logits, labels).backward()
        for module in [model.body, head, model] if shards_head else [model.body, model]:
            fully_shard(module, mesh=mesh)
        tokens, labels = tokens.chunk(2)[dist.get_rank()], labels.chunk(2)[dist.get_rank()]
        (model(tokens, labels) if is_loss_inside else model.criterion(model(tokens), labels)).backward()
        assert_close(
            [parameter.grad.full_tensor() for parameter in model.parameters()],
            [parameter.grad for parameter in reference.parameters()],
        )


if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    torch.manual_seed(0)
    with lossd.Client() as rank_client:
        for check in (check_placements, check_options, check_fsdp, check_compilation):
            check(rank_client, init_device_mesh("cpu", (2,)))
    dist.destroy_process_group()
