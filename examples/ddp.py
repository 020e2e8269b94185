"""Trains under DistributedDataParallel with `RemoteLoss`, and compares the weights with a single process's.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/ddp.py
"""

import argparse
import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from digits_dataset import load_digit_splits
from server_utils import open_client
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lossd.torch import RemoteLoss

STEP_COUNT, BATCH_SIZE, IGNORE_INDEX = 60, 64, -100


def generate_batches() -> Iterator[tuple[Tensor, Tensor]]:
    """Yields global batches. Early rows are mostly ignored, so the ranks have unequal label counts."""
    train_set, _ = load_digit_splits()
    pixels, labels = map(torch.from_numpy, train_set)
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEP_COUNT):
        indices = torch.randint(len(labels), (BATCH_SIZE,), generator=generator)
        ignore_mask = torch.rand(BATCH_SIZE, generator=generator) > torch.linspace(0, 1, BATCH_SIZE)
        yield pixels[indices], labels[indices].masked_fill(ignore_mask, IGNORE_INDEX)


def build_model_and_optimizer() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_distributed(criterion: RemoteLoss) -> nn.Module:
    model, optimizer = build_model_and_optimizer()
    ddp_model = DistributedDataParallel(model)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    for step, batch in enumerate(generate_batches(), 1):
        pixels, labels = (tensor.tensor_split(world_size)[rank] for tensor in batch)
        # DDP averages gradients over ranks, so each rank divides by the mean label count of all ranks.
        label_count = (labels != IGNORE_INDEX).sum()
        dist.all_reduce(label_count)
        loss = criterion(ddp_model(pixels), labels, normalizer=label_count.clamp(min=1).item() / world_size)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            # A single write keeps the ranks' lines from interleaving.
            sys.stdout.write(
                f"step {step}: rank {rank} has {criterion.result.count} labels, loss {loss:.3f}\n"
            )
    return model


def train_single_process() -> nn.Module:
    model, optimizer = build_model_and_optimizer()
    for pixels, labels in generate_batches():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--init-method", default="env://", help="rendezvous URL, such as file:///tmp/job")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", parser.parse_args().init_method, rank=rank, world_size=world_size)
    with open_client() as client:
        model = train_distributed(RemoteLoss(client))
    if rank == 0:
        actual = nn.utils.parameters_to_vector(model.parameters())
        expected = nn.utils.parameters_to_vector(train_single_process().parameters())
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
        print(f"The weights match those of one process within {(actual - expected).abs().max():.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
