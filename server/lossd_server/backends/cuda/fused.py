"""Maps each operation to kernel launches. A subclass supplies the device or an interpreter."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from lossd_server.backends import reference
from lossd_server.backends.base import (
    FLOAT32,
    FLOAT64,
    HALF_FLOATS,
    Array,
    Backend,
    LabelEncoding,
    LabelStatistics,
    LossPass,
    Total,
    get_address,
    get_compute_dtype,
    get_exact_float_dtype,
    get_gradient_dtype,
)
from lossd_server.backends.context import CallContext
from lossd_server.backends.cuda import kernels, row_kernels
from lossd_server.backends.cuda.compiler import Kernel, KernelVariant, Pointer
from lossd_server.backends.cuda.tiling import (
    FLAT_TILING,
    GATHER_TILING,
    VECTOR_WIDTH,
    Tiling,
    choose_tiles_per_segment,
    choose_tiling,
)
from lossd_server.backends.partitioning import ceil_div
from lossd_server.losses.formula import Categorical, Pointwise

MAX_HOST_PARTIALS = 4096
"""Up to this many partial sums are cheaper to add on the host than with another launch."""
MAX_SCRATCH_LABELS = 1 << 17
SUM_PART_COUNT = 128
SCALE_PROGRAM_COUNT = 2048


class FusedBackend(Backend):
    is_asynchronous = True
    tensor_core_dtypes = HALF_FLOATS
    row_alignment = 64

    def __init__(self) -> None:
        super().__init__()
        self.disabled_kernels: set[Kernel] = set()
        """Kernels that failed their self-test. The reference code replaces them."""

    @abstractmethod
    def launch(self, variant: KernelVariant, operands: Any, program_count: int) -> None:
        """Enqueues a kernel on this thread's stream."""

    get_address = staticmethod(get_address)

    def allocate_scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """A small, flat, uninitialised array that is never returned to the caller."""
        return self.empty(shape, dtype)

    def encode_labels(
        self, labels: Array, encoding: LabelEncoding, weights: Array | None, context: CallContext
    ) -> tuple[Array, LabelStatistics]:
        encoded_labels, statistics = self.enqueue_encode(labels, encoding, weights)
        return encoded_labels, LabelStatistics(*self.read_arrays([statistics])[0].tolist())

    def enqueue_encode(
        self, labels: Array, encoding: LabelEncoding, weights: Array | None
    ) -> tuple[Array, Array]:
        if kernels.encode_labels in self.disabled_kernels or not labels.size:
            return reference.encode_labels(labels, encoding, weights)
        block_count = FLAT_TILING.count_blocks(labels.size, 1)
        allocate = self.allocate_scratch if labels.size <= MAX_SCRATCH_LABELS else self.empty
        encoded_labels = allocate(labels.shape, encoding.dtype)
        statistics = self.allocate_scratch((3 * block_count,), FLOAT64)
        dtype = np.promote_types(
            get_exact_float_dtype(labels.dtype), FLOAT32 if weights is None else weights.dtype
        )
        pointers = [self._to_pointer(array, dtype) for array in (labels, encoded_labels, weights, statistics)]
        operands = kernels.EncodeOperands._make((*pointers, *map(float, encoding.constants), labels.size))
        variant = KernelVariant(kernels.encode_labels, Pointwise(encoding.function), FLAT_TILING, dtype)
        self.launch(variant, operands, block_count)
        if block_count > MAX_HOST_PARTIALS:
            statistics = self._sum_rows(statistics, 3, SUM_PART_COUNT)
        return encoded_labels, statistics if block_count == 1 else self._sum_rows(statistics, 3, 1)

    def run_passes(self, scores: Array, passes: Sequence[LossPass], context: CallContext) -> list[float]:
        return self.read_totals(self.enqueue_passes(scores, passes, context))

    def enqueue_passes(self, scores: Array, passes: Sequence[LossPass], context: CallContext) -> list[Total]:
        return [self.enqueue_pass(scores, loss_pass) for loss_pass in passes]

    def enqueue_pass(self, scores: Array, loss_pass: LossPass, tiling: Tiling | None = None) -> Array:
        """Enqueues one pass over device arrays, and returns the partial sums of its total.

        Args:
            scores: As for `run_passes`.
            loss_pass: The formula and its operands.
            tiling: Overrides the choice of `choose_tiling`, for tuning.
        """
        outer, class_count, inner = scores.shape
        formula, compute_dtype = loss_pass.formula, get_compute_dtype(scores.dtype)
        to_pointer = self._to_pointer
        score_pointers = (
            to_pointer(scores, scores.dtype),
            to_pointer(loss_pass.soft_labels, scores.dtype),
            to_pointer(loss_pass.gradient, get_gradient_dtype(scores.dtype)),
        )
        row_stride = scores.strides[0] // scores.itemsize if outer > 1 else class_count * inner
        tiles_per_segment, segment_count, scratch = 0, 1, None
        has_weight_cycle = False
        if not isinstance(formula, Categorical):
            kernel, tiling = kernels.evaluate_pointwise, FLAT_TILING
            if loss_pass.class_weights is not None:
                has_weight_cycle, class_count = True, len(loss_pass.class_weights)
        elif formula.uses_only_target_score:
            kernel, tiling = kernels.gather_targets, GATHER_TILING
            if loss_pass.gradient is not None:
                scratch = self.empty((outer * inner,), compute_dtype)
        else:
            # The vector that holds the last score must not reach into another page.
            is_aligned = (score_pointers[0][0] | score_pointers[1][0] | score_pointers[2][0]) % 64 == 0
            tiling = tiling or choose_tiling(class_count, inner, row_stride, scores.itemsize, is_aligned)
            kernel = row_kernels.evaluate_short_rows
            if (tile_count := tiling.count_tiles(class_count)) > 1:
                tiles_per_segment = choose_tiles_per_segment(tile_count, tiling.count_blocks(outer, inner))
                segment_count = ceil_div(tile_count, tiles_per_segment)
                kernel = row_kernels.evaluate_long_rows
            if segment_count > 1:
                kernel = row_kernels.reduce_segments
                scratch = self.empty((outer * inner, segment_count, 2 + formula.term_count), compute_dtype)
        if kernel in self.disabled_kernels:
            return reference.run_pass(scores, loss_pass).reshape(1)

        block_count = tiling.count_blocks(outer, inner)
        totals = self.allocate_scratch((block_count,), FLOAT64)
        operands = kernels.LossOperands(
            *score_pointers,
            to_pointer(loss_pass.encoded_labels, compute_dtype),
            to_pointer(loss_pass.weights, compute_dtype),
            to_pointer(loss_pass.dzdy, compute_dtype),
            to_pointer(loss_pass.losses, compute_dtype),
            to_pointer(loss_pass.class_weights, compute_dtype),
            to_pointer(loss_pass.entropy, compute_dtype),
            to_pointer(scratch, compute_dtype),
            to_pointer(totals, FLOAT64),
            to_pointer(loss_pass.divisor, FLOAT64),
            float(loss_pass.hyperparameter),
            float(loss_pass.factor),
            *loss_pass.constants,
            outer * inner,
            class_count,
            inner,
            row_stride,
            tiles_per_segment,
        )
        variant = KernelVariant(
            kernel, formula, tiling, compute_dtype, loss_pass.soft_labels is not None, has_weight_cycle
        )
        self.launch(variant, operands, block_count * segment_count)
        if segment_count > 1:
            variant = variant._replace(kernel=row_kernels.finish_segments)
            self.launch(variant, operands, block_count * segment_count)
        elif kernel is kernels.gather_targets and loss_pass.gradient is not None:
            # Only now, because the gradient may alias the scores.
            loss_pass.gradient.fill(0)
            self.launch(variant._replace(kernel=kernels.scatter_targets), operands, block_count)
        return totals if block_count <= MAX_HOST_PARTIALS else self._sum_rows(totals, 1, SUM_PART_COUNT)

    def scale_gradient(self, gradient: Array, scales: Array) -> None:
        if kernels.scale_gradient in self.disabled_kernels:
            super().scale_gradient(gradient, scales)
            return
        elements_per_scale = gradient.size // scales.size
        block_count = FLAT_TILING.count_blocks(elements_per_scale, 1)
        programs_per_scale = min(ceil_div(SCALE_PROGRAM_COUNT, scales.size), block_count)
        pointers = self._to_pointer(gradient, gradient.dtype), self._to_pointer(scales, scales.dtype)
        operands = kernels.ScaleOperands(*pointers, elements_per_scale, programs_per_scale)
        tiling = FLAT_TILING._replace(
            vector_width=VECTOR_WIDTH if elements_per_scale % VECTOR_WIDTH == 0 else 1
        )
        variant = KernelVariant(kernels.scale_gradient, None, tiling, get_compute_dtype(gradient.dtype))
        self.launch(variant, operands, scales.size * programs_per_scale)

    def _sum_rows(self, values: Array, row_count: int, part_count: int) -> Array:
        """Reduces each of the `row_count` rows of flat `values` to `part_count` partial sums."""
        sums = self.allocate_scratch((row_count * part_count,), FLOAT64)
        pointers = self._to_pointer(values, FLOAT64), self._to_pointer(sums, FLOAT64)
        operands = kernels.SumOperands(*pointers, values.size // row_count, part_count)
        self.launch(KernelVariant(kernels.sum_rows, None, FLAT_TILING, FLOAT64), operands, sums.size)
        return sums

    def _to_pointer(self, array: Array | None, null_dtype: np.dtype) -> Pointer:
        return (0, null_dtype) if array is None else (self.get_address(array), array.dtype)
