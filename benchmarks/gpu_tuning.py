"""Times other tile sizes and transfer settings beside the defaults, and prints the best. Needs a GPU."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from math import prod
from statistics import median
from typing import Any

import numpy as np

from lossd._utils.arrays import BFLOAT16
from lossd_server.backends import open_backend
from lossd_server.backends.base import FLOAT32, INT32, LossPass
from lossd_server.backends.cuda.compiler import compile_kernel
from lossd_server.backends.cuda.fused import FusedBackend
from lossd_server.backends.cuda.tiling import TileLayout, Tiling, choose_tiling, next_power_of_2
from lossd_server.losses.registry import LOSSES

type Shape = tuple[int, int, int]

SCORE_COUNT = 1 << 28
ROW_LENGTHS = 1000, 16384, 32000, 50257, 131072
SHAPES = [(SCORE_COUNT // length, length, 1) for length in ROW_LENGTHS] + [
    (48, 21, 1 << 18),
    (7, 150, 1 << 18),
]
SOFTMAX_LOG = LOSSES["softmaxlog"].formula


def list_tilings(shape: Shape, dtype: np.dtype) -> list[Tiling]:
    """The default tiling, then the candidates."""
    _, class_count, inner = shape
    default = choose_tiling(class_count, inner, class_count * inner, dtype.itemsize, True)
    row_tile = next_power_of_2(class_count)
    if default.layout == TileLayout.PLANES:
        sizes = [
            (*tile, 1)
            for tile in ((256, 8, 1), (256, 4, 1), (512, 4, 2), (512, 8, 2), (1024, 8, 4), (256, 8, 2))
        ]
        sizes += [
            (256, 8, 4, 1),
            (128, 16, 2, 1),
            (256, 32, 4, 1),
            (128, 32, 4, 1),
            (64, 32, 1, 1),
            (512, 4, 2, 3),
        ]
        sizes += [(32, row_tile, 4, 1), (64, row_tile, 8, 1)]
    elif row_tile <= 2048:
        sizes = [
            (rows, row_tile, warps, 1) for rows, warps in ((1, 1), (1, 2), (2, 1), (2, 2), (4, 4), (4, 2))
        ]
    else:
        tiles = (4096, 4), (8192, 8), (8192, 16), (16384, 16), (16384, 32)
        sizes = [(1, classes, warps, stages) for (classes, warps), stages in product(tiles, (1, 2, 3))]
        sizes += [(1, 32768, 16, 1), (1, 32768, 32, 1), (1, 32768, 32, 2), (1, 8192, 16, 5), (1, 4096, 8, 5)]
    candidates = [
        default._replace(
            block_positions=positions, block_classes=classes, warp_count=warps, pipeline_stages=stages
        )
        for positions, classes, warps, stages in sizes
    ]
    return list(dict.fromkeys([default, *candidates]))


def fill_triton_cache(case: tuple[Shape, np.dtype, Tiling, int]) -> None:
    shape, dtype, tiling, capability = case

    class CompilingBackend(FusedBackend):
        get_address = staticmethod(lambda array: 256)

        def launch(self, variant: Any, operands: Any, program_count: int) -> None:
            compile_kernel(variant, operands, capability)

    scores = np.empty(shape, dtype)
    CompilingBackend().enqueue_pass(
        scores, LossPass(SOFTMAX_LOG, 0.0, np.empty(0, INT32), gradient=scores), tiling
    )


def time_on_device(enqueue: Callable[[], object], repeat_count: int = 7) -> float:
    """The median seconds of device time. The launches are queued back to back, so Python adds nothing."""
    import cupy

    events = [cupy.cuda.Event() for _ in range(repeat_count + 1)]
    for event in events:
        enqueue()
        event.record()
    events[-1].synchronize()
    return median(map(cupy.cuda.get_elapsed_time, events, events[1:])) / 1e3


def measure_copy_shares(
    backend: Any, shape: Shape, dtype: np.dtype, tilings: list[Tiling]
) -> Iterator[float]:
    """For each tiling, the speed of softmaxlog with its gradient as a share of a device copy's."""
    xp = backend.xp
    with backend.open_session():
        scores = xp.random.standard_normal(shape, np.float32).astype(dtype)
        labels = xp.random.randint(0, shape[1], shape[0] * shape[2], INT32)
        gradient = xp.empty_like(scores)
        loss_pass = LossPass(SOFTMAX_LOG, 0.0, labels, gradient=gradient)
        copy_seconds = time_on_device(
            lambda: gradient.data.copy_from_device_async(scores.data, scores.nbytes)
        )
        totals = []
        for tiling in tilings:
            totals += backend.read_totals([backend.enqueue_pass(scores, loss_pass, tiling)])
            np.testing.assert_allclose(totals[-1], totals[0], rtol=1e-5)
            yield copy_seconds / time_on_device(
                lambda tiling=tiling: backend.enqueue_pass(scores, loss_pass, tiling)
            )


def tune_tiles(backend: Any) -> None:
    cases = {
        (shape, dtype): list_tilings(shape, dtype) for dtype, shape in product((BFLOAT16, FLOAT32), SHAPES)
    }
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        jobs = [
            (*case, tiling, backend.gpu.capability) for case, tilings in cases.items() for tiling in tilings
        ]
        list(pool.map(fill_triton_cache, jobs))
    print(
        "Share of a copy's speed, by positions×classes/warps/stages. The default comes first, then the best."
    )
    for (shape, dtype), tilings in cases.items():
        default, *others = zip(measure_copy_shares(backend, shape, dtype, tilings), tilings, strict=True)
        cells = [
            f"{tiling.block_positions}×{tiling.block_classes}/"
            f"{tiling.warp_count}/{tiling.pipeline_stages} {share:.0%}"
            for share, tiling in (default, *sorted(others, reverse=True)[:7])
        ]
        print(dtype, shape, *cells, sep=", ", flush=True)


def tune_transfers(backend: Any) -> None:
    from benchmarks.timing import run_benchmark
    from lossd_server import LocalClient
    from lossd_server.backends.cuda.transfer import TransferManager

    shape, client = (4096, 50257), LocalClient(backend)
    scores, labels = np.random.default_rng(0).random(shape, np.float32), np.zeros(shape[0], int)
    print(
        f"Host scores in, gradient out, {prod(shape) * 4 / 1e6:.0f} MB each way, by threads and chunk size."
    )
    for thread_count, chunk_mib in product((8, 12, 16), (4, 8, 16, 32)):
        backend.transfers = TransferManager(backend.gpu, thread_count, chunk_mib << 20)
        [seconds] = run_benchmark(
            {"lossd": lambda: client.evaluate(scores, labels, gradient=True)}, 0.1
        ).values()
        print(f"{thread_count} threads, {chunk_mib} MiB: {seconds * 1e3:.1f} ms", flush=True)


def main() -> None:
    backend = open_backend("cuda")
    print(backend.notes)
    tune_tiles(backend)
    tune_transfers(backend)


if __name__ == "__main__":
    main()
