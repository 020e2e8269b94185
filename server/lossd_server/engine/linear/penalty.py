"""The regularisation of a head's weights: l1·Σ|W| + l2·ΣW²."""

from typing import Any, NamedTuple

import numpy as np

from lossd import InvalidInput
from lossd_server.backends.base import Array, Backend
from lossd_server.engine.batch.options import LossOptions
from lossd_server.engine.linear.blocks import split_rows


class Penalty(NamedTuple):
    l1: float
    l2: float

    def compute_value(self, weight: Array, backend: Backend) -> float:
        if not any(self):
            return 0.0
        total = 0.0
        for rows in split_rows(weight, backend):
            magnitudes = weight[rows].astype(np.float64)
            backend.xp.abs(magnitudes, out=magnitudes)
            if self.l1:
                total += self.l1 * magnitudes.sum()
            if self.l2:
                total += self.l2 * backend.xp.square(magnitudes, out=magnitudes).sum()
        return float(total)

    def add_gradient(self, dzdw: Array, weight: Array, dzdy: float, backend: Backend) -> None:
        """Adds `dzdy` times the penalty's gradient to `dzdw`."""
        for rows in split_rows(weight, backend):
            gradient, values = dzdw[rows], weight[rows].astype(dzdw.dtype, copy=False)
            if self.l1:
                gradient += (dzdy * self.l1) * backend.xp.sign(values)
            if self.l2:
                gradient += (dzdy * 2 * self.l2) * values


def parse_penalty(options: LossOptions) -> Penalty:
    strengths: dict[str, Any] = {name: options.head_options.get(name) for name in Penalty._fields}
    for name, value in strengths.items():
        if value is not None and (options.reduction != "mean" or options.normalizer is not None):
            raise InvalidInput(
                f"{name} is {value}, but a penalty is added to the plain mean alone. Allowed with it: "
                "reduction 'mean' and no normalizer",
                name,
            )
    return Penalty(*(value or 0.0 for value in strengths.values()))
