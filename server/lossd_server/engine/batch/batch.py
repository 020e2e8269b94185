"""The validated operands of a loss, other than the scores."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lossd_server.backends.base import Array, Backend, LossPass
from lossd_server.engine.batch.layout import Layout
from lossd_server.engine.batch.options import LossOptions


@dataclass(slots=True)
class Weights:
    """A position's weight is `scale` times its entry in `values`, or just `scale` without `values`."""

    values: Array | None = None
    scale: float = 1.0
    total: float = 0.0
    """The sum of the weights of the valid positions."""


class BlockLabels(Protocol):
    """Soft labels that exist for one block of positions at a time."""

    is_logarithmic: bool
    """Whether a block holds log-probabilities."""
    feature_count: int
    """A teacher's F, or 0."""

    def compute_block(self, rows: slice | Array, row_stride: int) -> Array:
        """The (rows, D, 1) labels, with `row_stride` elements between rows. The next call overwrites them."""


@dataclass(slots=True)
class Batch:
    """Arrays are on the device, and per-position arrays are flat."""

    options: LossOptions
    layout: Layout
    backend: Backend
    compute_dtype: np.dtype
    labels_dtype: np.dtype
    """As the caller passed them."""
    encoded_labels: Array
    instance_weights: Weights
    loss_weights: Weights
    """`instance_weights` times the target class's weight, unless the formula applies `class_weights`."""
    requires_gradient: bool
    soft_labels: Array | None = None
    """Class probabilities, (outer, D, inner)."""
    valid_count: int = -1
    """The number of positions that are not ignored, or −1 while it is deferred."""
    class_weights: Array | None = None
    """Set if the formula applies them: for soft or smoothed labels, and as the cycle of `pos_weight`."""
    class_weights_digest: bytes = b""
    scalar_dzdy: float = 1.0
    dzdy: Array | None = None
    deferred: dict[str, Array] | None = None
    """Small device arrays that validation needs and that have not been read yet. See `resolve_deferred`."""
    block_labels: BlockLabels | None = None
    has_soft_labels: bool = False
    """Whether the labels are class probabilities in any form, or fractional attributes."""

    @property
    def denominator(self) -> float:
        """The divisor of the total."""
        if self.options.reduction != "mean":
            return 1.0
        return self.loss_weights.total if self.options.normalizer is None else self.options.normalizer

    def select_rows(
        self, passes: Iterable[LossPass], rows: slice | Array, positions_per_row: int, row_stride: int
    ) -> list[LossPass]:
        """`passes` for a block of rows whose scores are `row_stride` elements apart, with its soft labels."""
        block_passes = [loss_pass.select_items(rows, positions_per_row) for loss_pass in passes]
        if self.block_labels is not None:
            soft_labels = self.block_labels.compute_block(rows, row_stride)
            for loss_pass in block_passes:
                loss_pass.soft_labels = soft_labels
        return block_passes
