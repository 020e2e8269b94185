"""The CPU backend: fused, vectorised and multithreaded kernels, each compiled on first use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lossd_server.backends.base import (
    FLOAT32,
    FLOATS,
    INT32,
    Array,
    Backend,
    LabelEncoding,
    LabelStatistics,
    LayoutProtocol,
    LossPass,
    get_compute_dtype,
    get_kernel_dtype,
    is_dense,
)
from lossd_server.backends.context import CallContext, WouldBlock
from lossd_server.backends.cpu import blas, kernels, matmul, strided, thread_pool
from lossd_server.backends.cpu.codegen import disk_cache
from lossd_server.backends.cpu.codegen.compiler import Kernel
from lossd_server.backends.cpu.codegen.scheduler import MIN_TASK_ELEMENTS
from lossd_server.backends.cpu.codegen.simd import LANE_COUNT
from lossd_server.backends.cpu.kernels import ZERO_FILL_UNIT_BYTES
from lossd_server.backends.cpu.thread_pool import worker_pool
from lossd_server.backends.cpu.tiles.selection import MIN_ROW_TILE_CLASSES, plan_tiles
from lossd_server.backends.cpu.top_k import compile_top_k_kernel
from lossd_server.backends.partitioning import ceil_div, round_up, split_by_count
from lossd_server.losses.formula import Categorical

type KernelKey = tuple[Any, ...]
"""A function of the module `kernels`, followed by its arguments."""

loaded_kernels: dict[KernelKey, Kernel] = {}
"""Shared by all backends of this process."""

# A cost is the number of contiguous float32 scores that a loss kernel processes in the same time.
RANDOM_ACCESS_COST = 8
COPIED_BYTES_PER_COST = 16
MIN_CAST_ELEMENTS_PER_THREAD = 4 * thread_pool.MIN_ELEMENTS_PER_THREAD

MAX_KERNEL_TOP_K = 8192
"""The kernel's time grows with k, so sorting is faster above this."""

_COPY_KERNEL_KEY = (kernels.compile_copy_kernel,)
_BLOCKING_CONTEXT = CallContext()


class CpuBackend(Backend):
    """Implements `Backend` with generated SIMD kernels and one shared thread pool."""

    block_bytes = 8 << 20

    def __init__(self) -> None:
        super().__init__()
        self.notes = [f"{thread_pool.get_thread_count()} threads"]
        # Any call may need these two kernels, including a non-blocking call, which must not compile.
        thread_pool.load_worker_loop()
        self._load_kernel(_COPY_KERNEL_KEY, _BLOCKING_CONTEXT)
        self._report_cache_error()

    def encode_labels(
        self, labels: Array, encoding: LabelEncoding, weights: Array | None, context: CallContext
    ) -> tuple[Array, LabelStatistics]:
        weight_dtype = FLOAT32 if weights is None else weights.dtype
        key = kernels.compile_encode_kernel, encoding.function, labels.dtype, encoding.dtype, weight_dtype
        encoded_labels = self.buffers.empty(labels.shape, encoding.dtype)
        operands = labels, encoded_labels, weights, *encoding.constants
        totals = self._launch_kernel(key, context, operands, ceil_div(labels.size, LANE_COUNT), LANE_COUNT)
        return encoded_labels, LabelStatistics(*totals)

    def run_passes(
        self, scores: Array, passes: Sequence[LossPass], context: CallContext, class_axis: int = 1
    ) -> list[float]:
        """As in `Backend`. If all passes use only the target score, `scores` may be any strided view."""
        totals, compute_dtype = [], get_compute_dtype(scores.dtype)
        for loss_pass in passes:
            weight_dtype = compute_dtype if loss_pass.weights is None else loss_pass.weights.dtype
            if loss_pass.formula.uses_only_target_score:
                totals.append(self._run_target_only(scores, class_axis, loss_pass, weight_dtype, context))
            else:
                totals.append(self._run_dense(scores, loss_pass, weight_dtype, context))
        return totals

    def run_on_view(
        self, scores: Array, layout: LayoutProtocol, passes: Sequence[LossPass], context: CallContext
    ) -> list[float]:
        if is_dense(scores, get_kernel_dtype(scores.dtype)):
            return self.run_passes(scores.reshape(layout.shape), passes, context)
        is_target_only = all(loss_pass.formula.uses_only_target_score for loss_pass in passes)
        if is_target_only and scores.dtype in FLOATS and scores.flags.aligned:
            return self.run_passes(scores, passes, context, layout.class_axis)
        return super().run_on_view(scores, layout, passes, context)

    def copy(self, source: Array, destination: Array) -> None:
        if source.dtype == destination.dtype and source.size and destination.flags.c_contiguous:
            tile_count, runs_per_tile, table = strided.plan_copy(
                source.shape, source.strides, source.itemsize
            )
            tile_cost = runs_per_tile + source.nbytes // (tile_count * COPIED_BYTES_PER_COST)
            operands = source, destination, table
            self._launch_kernel(_COPY_KERNEL_KEY, _BLOCKING_CONTEXT, operands, tile_count, tile_cost)
            return
        if source.size < 2 * MIN_CAST_ELEMENTS_PER_THREAD:
            super().copy(source, destination)
            return
        thread_count = min(thread_pool.get_thread_count(), source.size // MIN_CAST_ELEMENTS_PER_THREAD)
        axis = next((axis for axis, length in enumerate(source.shape) if length >= thread_count), 0)
        source, destination = source.swapaxes(0, axis), destination.swapaxes(0, axis)
        slices = list(split_by_count(len(source), thread_count))
        worker_pool.map_items(lambda part: Backend.copy(self, source[part], destination[part]), slices)

    def select_top_k(self, scores: Array, count: int, context: CallContext) -> Array:
        outer, class_count, inner = scores.shape
        if inner > 1 or class_count < MIN_ROW_TILE_CLASSES or count > MAX_KERNEL_TOP_K:
            return super().select_top_k(scores, count, context)
        indices = self.empty((outer, count, 1), INT32)
        key, row_cost = (compile_top_k_kernel, scores.dtype), class_count * ceil_div(count, LANE_COUNT)
        self._launch_kernel(key, context, (scores, indices, class_count, count), outer, row_cost)
        return indices

    def count_pairs(
        self, labels: Array, predictions: Array, weights: Array | None, counts: Array, context: CallContext
    ) -> None:
        key = kernels.compile_count_kernel, predictions.dtype, FLOAT32 if weights is None else weights.dtype
        self._launch_kernel(key, context, (labels, predictions, weights, counts, len(counts)), 1, 1)

    split_for_threads = staticmethod(matmul.split_for_threads)
    map_parallel = staticmethod(matmul.map_parallel)
    configure_blas = staticmethod(blas.limit_blas_threads)

    def matmul(
        self,
        left: Array,
        right: Array,
        out: Array,
        *,
        scale: float = 1.0,
        accumulate: bool = False,
        precision: str = "highest",
    ) -> Array:
        if scale != 1:
            left = scale * left
        if accumulate:
            return matmul.accumulate_matmul(left, right, out, self)
        return matmul.compute_matmul(left, right, out, self)

    def estimate_scratch_bytes(
        self, class_count: int, score_count: int, saved_count: int = 1, *, is_rows: bool = False
    ) -> int:
        thread_count = min(thread_pool.get_thread_count(), ceil_div(2 * score_count, MIN_TASK_ELEMENTS))
        if is_rows:
            return 8 * thread_count * plan_tiles(1, class_count, 1, True, saved_count)[-1]
        # Bounds on `plan_tiles`: two staging buffers and the saved ones, of float64, for each active thread.
        buffer_size = min(
            max(128 * class_count, 1 << 14), max(16 * class_count, 1 << 20), 2 * score_count + (1 << 13)
        )
        return 8 * (2 + saved_count) * min(buffer_size * thread_count, score_count + (1 << 12))

    def _run_dense(
        self, scores: np.ndarray, loss_pass: LossPass, weight_dtype: np.dtype, context: CallContext
    ) -> float:
        """Runs a formula that reads every score of a C-contiguous (outer, D, inner) array."""
        outer, class_count, inner = scores.shape
        soft_label_dtype = None if loss_pass.soft_labels is None else loss_pass.soft_labels.dtype
        if isinstance(loss_pass.formula, Categorical):
            tile_class, unit_count, unit_size, block_positions, scratch_size = plan_tiles(
                outer, class_count, inner, soft_label_dtype is not None, loss_pass.formula.saved_value_count
            )
        else:
            tile_class, block_positions, scratch_size = None, 0, 0
            unit_count, unit_size = ceil_div(scores.size, LANE_COUNT), LANE_COUNT
            if loss_pass.class_weights is not None:
                loss_pass = replace(loss_pass, class_weights=_pad_cycle(loss_pass.class_weights))
        key = (
            kernels.compile_loss_kernel,
            loss_pass.formula,
            tile_class,
            scores.dtype,
            weight_dtype,
            loss_pass.encoded_labels.dtype,
            soft_label_dtype,
            loss_pass.class_weights is not None,
        )
        operands = *_get_operands(scores, loss_pass.gradient, loss_pass), class_count, inner, block_positions
        itemsize = get_compute_dtype(scores.dtype).itemsize
        unit_cost = unit_size * itemsize // 4
        return self._launch_kernel(key, context, operands, unit_count, unit_cost, scratch_size * itemsize)[0]

    def _run_target_only(
        self,
        scores: np.ndarray,
        class_axis: int,
        loss_pass: LossPass,
        weight_dtype: np.dtype,
        context: CallContext,
    ) -> float:
        """Gathers the target scores, and only then writes the gradient, which may alias `scores`."""
        gradient, position_count = loss_pass.gradient, loss_pass.encoded_labels.size
        derivatives = None if gradient is None else self.buffers.empty((position_count,), gradient.dtype)
        table = strided.plan_gather(scores.shape, scores.strides, scores.itemsize, class_axis)
        key = kernels.compile_target_only_kernel, loss_pass.formula, scores.dtype, weight_dtype
        operands = *_get_operands(scores, derivatives, loss_pass), table
        unit_count = ceil_div(position_count, LANE_COUNT)
        [total] = self._launch_kernel(key, context, operands, unit_count, LANE_COUNT * RANDOM_ACCESS_COST)
        if gradient is not None:
            scatter_key = kernels.compile_scatter_kernel, gradient.dtype
            # `WouldBlock` must be raised before the gradient is modified.
            self._load_kernel(scatter_key, context)
            self._launch_kernel(
                (kernels.compile_zero_fill_kernel,),
                context,
                (gradient, gradient.nbytes),
                ceil_div(gradient.nbytes, ZERO_FILL_UNIT_BYTES),
                ZERO_FILL_UNIT_BYTES // COPIED_BYTES_PER_COST,
            )
            operands = gradient, derivatives, loss_pass.encoded_labels, *gradient.shape[1:]
            self._launch_kernel(scatter_key, context, operands, position_count, RANDOM_ACCESS_COST)
        return total

    def _launch_kernel(
        self,
        key: KernelKey,
        context: CallContext,
        operands: tuple[Any, ...],
        unit_count: int,
        unit_cost: int,
        scratch_bytes: int = 0,
    ) -> tuple[float, ...]:
        """Runs a kernel over all its work units, and returns its totals. See `LaunchArguments`."""
        kernel = loaded_kernels.get(key) or self._load_kernel(key, context)
        arguments = worker_pool.job_slots, context.stop, unit_count, unit_cost, scratch_bytes, *operands
        if unit_count * unit_cost < 2 * MIN_TASK_ELEMENTS:
            totals = kernel(arguments)
        else:
            totals = worker_pool.run_kernel(kernel, arguments, unit_count, unit_cost)
        context.raise_if_cancelled()
        return totals

    def _load_kernel(self, key: KernelKey, context: CallContext) -> Kernel:
        """Returns a kernel. If it is not yet loaded, a non-blocking call raises `WouldBlock`."""
        if key not in loaded_kernels:
            if context.non_blocking:
                raise WouldBlock
            compile_variant, *arguments = key
            loaded_kernels[key] = compile_variant(*arguments)
            self._report_cache_error()
        return loaded_kernels[key]

    def _report_cache_error(self) -> None:
        if error := disk_cache.write_error:
            self.report_disabled_path("the kernel cache", "a restart may compile the kernels again", error)


def _pad_cycle(cycle: np.ndarray) -> np.ndarray:
    """Repeats `cycle` to at least one vector, and appends a vector, so that no load has to wrap around."""
    period = round_up(LANE_COUNT, len(cycle))
    return np.concatenate([cycle] * (period // len(cycle)) + [np.resize(cycle[:LANE_COUNT], LANE_COUNT)])


def _get_operands(scores: np.ndarray, gradient: np.ndarray | None, loss_pass: LossPass) -> tuple[Any, ...]:
    """Returns the required fields of `LossOperands`, in order."""
    return (
        scores,
        loss_pass.soft_labels,
        gradient,
        loss_pass.encoded_labels,
        loss_pass.weights,
        loss_pass.dzdy,
        loss_pass.losses,
        loss_pass.class_weights,
        loss_pass.entropy,
        loss_pass.hyperparameter,
        loss_pass.factor,
        *loss_pass.constants,
    )
