"""Takes features through a head and a loss one block of rows at a time, so the scores never exist in full.

A block takes three matrix products and one loss kernel: scores = features · weightᵀ, then the loss and the
scores' gradient G, then dzdx = G · weight and dzdw += Gᵀ · features.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import frexp, isfinite
from typing import NamedTuple

import numpy as np

from lossd._utils.arrays import BFLOAT16
from lossd_server.backends.base import FLOAT16, FLOAT32, HALF_FLOATS, Array, Backend, LossPass, Total
from lossd_server.backends.context import CallContext
from lossd_server.backends.partitioning import ceil_div, round_up, split_by_size
from lossd_server.engine.batch.batch import Batch
from lossd_server.engine.linear.head import Head, to_dense_device_array

type Matmul = Callable[..., Array]

FLOAT16_GRADIENT_EXPONENT = 14
"""A float16 gradient is scaled to at most 2 to this power, which leaves the most room above underflow."""


class Gradients(NamedTuple):
    """Device arrays to fill, or None where not requested. The field names are those of `EvaluateResponse`."""

    dzdx: Array | None = None
    dzdw: Array | None = None
    dzdb: Array | None = None


def count_positions_per_row(batch: Batch, class_count: int) -> int:
    return 1 if batch.options.loss.categorical else class_count


def view_as_3d(batch: Batch, scores: Array) -> Array:
    """A (rows, D) block of scores as (outer, D, inner), keeping any row padding."""
    return scores[:, :, None] if batch.options.loss.categorical else scores.reshape(-1, 1, 1)


def choose_operand_dtype(
    features_dtype: np.dtype, weight_dtype: np.dtype, precision: str, backend: Backend
) -> np.dtype:
    """The dtype in which features are multiplied by a weight that `get_weight_dtype` has converted."""
    if precision == "medium" and weight_dtype == FLOAT32 and backend.tensor_core_dtypes:
        return features_dtype if features_dtype in HALF_FLOATS else BFLOAT16
    return weight_dtype


def compute_scores(
    features: Array, head: Head, out: Array, matmul: Matmul, precision: str = "highest"
) -> Array:
    """Writes the scores of (rows, F) `features` to `out`."""
    matmul(features, head.weight.T, out, precision=precision)
    if head.bias is not None:
        out += head.bias
    return out


class BlockEvaluator:
    """Evaluates blocks of up to `block_rows` rows against one head, in buffers that it reuses.

    Args:
        batch: The batch that the passes come from.
        head: On the device. The dtype of its weight is that of the products' operands.
        block_rows: The maximum number of rows in a block.
        loss_pass: The loss over the whole batch, if a gradient is needed.
        matmul: `Backend.matmul` or `Backend.matmul_serial`.
    """

    def __init__(
        self, batch: Batch, head: Head, block_rows: int, loss_pass: LossPass | None, matmul: Matmul
    ) -> None:
        backend, class_count = batch.backend, len(head.weight)
        self._batch, self._head, self._backend, self._matmul = batch, head, backend, matmul
        self._precision = batch.options.matmul_precision
        self._positions_per_row = count_positions_per_row(batch, class_count)
        self._backward_weight = head.weight
        self._kernel_factor: float | None = None

        # Tensor cores need aligned rows. Dense soft labels and attribute kernels need unpadded ones.
        can_pad = batch.options.loss.categorical and batch.soft_labels is None
        self.row_stride = row_stride = (
            round_up(class_count, backend.row_alignment) if can_pad else class_count
        )
        self.score_gradients: Array | None = None
        """The scores' gradient for the latest block, in its first rows."""
        forward_rows = block_rows
        if loss_pass is not None and head.weight.dtype in HALF_FLOATS:
            self._kernel_factor = self._choose_kernel_factor(loss_pass)
            if self._kernel_factor is None:
                self._backward_weight = backend.make_dense(head.weight, FLOAT32)
            else:
                self.score_gradients = backend.empty((block_rows, row_stride), head.weight.dtype)[
                    :, :class_count
                ]
                # Only the backward products gain from more rows, so the float32 scores take half a block.
                if block_rows * row_stride * FLOAT32.itemsize > 4 * backend.target_block_bytes:
                    forward_rows = ceil_div(block_rows, 2)
        self._scores = backend.empty((forward_rows, row_stride), batch.compute_dtype)[:, :class_count]
        if loss_pass is not None and self.score_gradients is None:
            self.score_gradients = self._scores

    def evaluate(
        self,
        features: Array,
        passes: Sequence[LossPass],
        context: CallContext,
        inspect_scores: Callable[..., None] | None = None,
    ) -> list[Total]:
        """Runs the block's `passes`, of which the last is the loss.

        `inspect_scores(scores, part=rows)` is called for each part of the block, before its passes.

        Returns:
            The totals of `passes`, repeated for each part in which the block was evaluated.
        """
        batch, backend, totals = self._batch, self._backend, []
        for rows in split_by_size(len(features), len(self._scores)):
            row_count = rows.stop - rows.start
            scores = compute_scores(
                features[rows], self._head, self._scores[:row_count], self._matmul, self._precision
            )
            context.raise_if_cancelled()
            if inspect_scores:
                inspect_scores(scores, part=rows)
            part_passes = list(passes)
            if row_count < len(features):
                part_passes = [loss_pass.select_items(rows, self._positions_per_row) for loss_pass in passes]
            if self.score_gradients is not None:
                part_passes[-1].gradient = view_as_3d(batch, self.score_gradients[rows])
                if self._kernel_factor is not None:
                    part_passes[-1] = replace(part_passes[-1], factor=self._kernel_factor)
            totals += backend.enqueue_passes(view_as_3d(batch, scores), part_passes, context)
        return totals

    def backpropagate(self, features: Array, factor: float, out: Gradients, *, accumulate: bool) -> None:
        """Computes the gradients of the latest block.

        Args:
            features: The block's features, (rows, F).
            factor: That of the loss pass.
            out: `dzdx` is (rows, F), of the compute dtype.
            accumulate: Adds to `dzdw` and `dzdb` instead of overwriting them.
        """
        assert self.score_gradients is not None
        backend, score_gradients = self._backend, self.score_gradients[: len(features)]
        scale = 1.0 if self._kernel_factor is None else factor / self._kernel_factor
        multiply = partial(self._matmul, scale=scale, precision=self._precision)
        if out.dzdx is not None:
            multiply(score_gradients, self._backward_weight, out.dzdx)
        if out.dzdw is not None:
            features = to_dense_device_array(backend, features, score_gradients.dtype)
            multiply(score_gradients.T, features, out.dzdw, accumulate=accumulate)
        if out.dzdb is not None:
            ones = backend.xp.ones((1, len(features)), score_gradients.dtype)
            multiply(ones, score_gradients, out.dzdb[None], accumulate=accumulate)

    def _choose_kernel_factor(self, loss_pass: LossPass) -> float | None:
        """The factor under which the gradient is rounded to 16 bits, or None if it could overflow them.

        The mean's 1/N is applied after the products, because float16 would underflow.
        """
        batch = self._batch
        if self._head.weight.dtype != FLOAT16:
            return 1.0
        if (
            not batch.options.loss.has_unit_gradient
            or batch.options.constants.z_loss
            or batch.soft_labels is not None
            or (batch.block_labels is not None and not batch.block_labels.is_logarithmic)
            or batch.class_weights is not None
        ):
            return None
        bound = 1 / batch.options.temperature
        for multipliers in (loss_pass.weights, loss_pass.dzdy):
            if multipliers is not None:
                bound *= float(abs(multipliers).max())
        if not (isfinite(bound) and bound > 2.0**-100):
            return None
        return 2.0 ** (FLOAT16_GRADIENT_EXPONENT - frexp(bound)[1])
