"""Semantic segmentation of grids of handwritten digits, with class weights, an ignore index and mIoU.

Four worker processes evaluate shards of the test set. The sum of their results equals one pass over it.

python examples/segmentation.py
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
from digits_dataset import Digits, load_digit_splits
from server_utils import open_client
from torch import Tensor, nn

import lossd
from lossd.torch import RemoteLoss

CLASS_COUNT, BACKGROUND_CLASS, IGNORE_INDEX = 11, 10, 255
STEP_COUNT, BATCH_SIZE, GRID_SIZE = 200, 8, 3
WORKER_COUNT = 4
METRICS = ["accuracy", "iou", "confusion", "ece", "auroc"]


def build_digit_grids(digits: Digits) -> tuple[Tensor, Tensor]:
    """Returns images (N, 1, H, W) and labels (N, H, W). Faint pixels get IGNORE_INDEX."""
    labels = np.select(
        [digits.pixels == 0, digits.pixels < 0.4], [BACKGROUND_CLASS, IGNORE_INDEX], digits.labels[:, None]
    )

    def tile_cells(cells: np.ndarray) -> Tensor:
        grids = cells[: len(cells) - len(cells) % GRID_SIZE**2].reshape(-1, GRID_SIZE, GRID_SIZE, 8, 8)
        return torch.from_numpy(grids.swapaxes(2, 3).reshape(-1, 8 * GRID_SIZE, 8 * GRID_SIZE))

    return tile_cells(digits.pixels)[:, None], tile_cells(labels.astype(np.uint8))


def build_model() -> nn.Module:
    layers = []
    for in_channels, dilation in [(1, 1), (32, 1), (32, 2), (32, 2)]:
        layers += [
            nn.Conv2d(in_channels, 32, 3, padding="same", dilation=dilation),
            nn.BatchNorm2d(32),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.Conv2d(32, CLASS_COUNT, 1)).to(memory_format=torch.channels_last)


def train_model(client: lossd.Client, images: Tensor, labels: Tensor) -> nn.Module:
    class_counts = labels[labels != IGNORE_INDEX].bincount(minlength=CLASS_COUNT)
    criterion = RemoteLoss(
        client, class_weights=class_counts.median() / class_counts, ignore_index=IGNORE_INDEX
    )
    model = build_model()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=STEP_COUNT)
    for step in range(1, STEP_COUNT + 1):
        indices = torch.randint(len(images), (BATCH_SIZE,))
        loss = criterion(model(images[indices]), labels[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model.eval()


def evaluate_shard(client: lossd.Client, model: nn.Module, images: Tensor, labels: Tensor) -> lossd.Result:
    with torch.no_grad():
        return client.evaluate(model(images), labels, ignore_index=IGNORE_INDEX, metrics=METRICS)


def print_metrics(title: str, result: lossd.Result) -> None:
    metrics = ", ".join(f"{name} {value:.5f}" for name, value in result.metrics.items())
    print(f"{title}: {result.count} pixels, {result.ignored} more ignored, {metrics}")


def main() -> None:
    torch.manual_seed(0)
    train_set, (images, labels) = map(build_digit_grids, load_digit_splits())
    with open_client() as client:
        model = train_model(client, *train_set)
        evaluate = partial(evaluate_shard, client, model)
        with ProcessPoolExecutor(WORKER_COUNT, get_context("spawn")) as workers:
            shards = list(workers.map(evaluate, images.chunk(WORKER_COUNT), labels.chunk(WORKER_COUNT)))
        result, single_pass = sum(shards), evaluate(images, labels)
    for index, shard in enumerate(shards):
        print_metrics(f"worker {index}", shard)
    print_metrics("sum", result)
    print_metrics("one pass", single_pass)
    class_iou = zip([*range(10), "background"], result.per_class["iou"], strict=True)
    print("IoU:", ", ".join(f"{name} {iou:.2f}" for name, iou in class_iou))


if __name__ == "__main__":
    main()
