"""The focal losses with their gradient on a CPU, against PyTorch with equal thread counts."""

import numpy as np
import torch

from benchmarks.local import time_case
from benchmarks.timing import format_milliseconds, format_shape, print_table
from lossd_server import LocalClient
from lossd_server.backends.cpu.thread_pool import get_thread_count

LOSS_NAMES = "focal", "binaryfocal"
SHAPES = (4096, 1000), (8, 80, 128, 128)


def measure_case(client: LocalClient, loss: str, shape: tuple[int, ...]) -> list[str]:
    seconds = time_case(client, loss, shape, np.dtype("float32"))
    speedup = min(seconds["eager"], seconds["compiled"]) / seconds["lossd"]
    return [loss, format_shape(shape), *map(format_milliseconds, seconds.values()), f"{speedup:.1f}×"]


def main() -> None:
    torch.set_num_threads(get_thread_count())
    client = LocalClient("cpu")
    rows = (measure_case(client, loss, shape) for loss in LOSS_NAMES for shape in SHAPES)
    columns = "loss", "float32", "lossd, ms", "PyTorch eager", "compiled", "speedup"
    print_table("Focal losses with gradient", columns, rows)


if __name__ == "__main__":
    main()
