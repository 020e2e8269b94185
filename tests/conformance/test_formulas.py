"""Invariants of every formula that the kernel compilers rely on."""

import numpy as np
import pytest

from lossd_server.losses.formula import ClassElement, RowState
from lossd_server.losses.modifiers import apply_softcap, divide_by_temperature, modify_formula
from lossd_server.losses.ranking import ARGMAX
from lossd_server.losses.registry import LOSSES
from tests.conformance.cases import assert_close

FORMULAS = {ARGMAX, *(loss.formula for loss in LOSSES.values())}
FORMULAS |= {loss.soft_formula for loss in LOSSES.values() if loss.soft_formula}
FORMULAS |= {
    modify_formula(formula, transform, **options)
    for loss in LOSSES.values()
    if loss.applies_softmax
    for formula in {loss.formula, loss.soft_formula} - {None}
    for transform, options in [
        (apply_softcap, {}),
        (divide_by_temperature, {"z_loss": True}),
        (None, {"entropy": True, "has_logarithmic_labels": True}),
    ]
}
FORMULAS_WITH_ROW_MAX = sorted(
    (formula for formula in FORMULAS if getattr(formula, "compute_max_operand", None)),
    key=lambda formula: formula.name,
)


def test_formula_names_are_unique():
    """Two formulas with the same name would share a cache entry."""
    assert len({formula.name for formula in FORMULAS}) == len(FORMULAS)


@pytest.mark.parametrize("formula", FORMULAS_WITH_ROW_MAX)
def test_rescaled_segments_reduce_to_the_terms_of_the_row(formula):
    """Only the GPU backend splits rows, so no other fast test calls `rescale_terms`."""
    scores, class_indices = np.array([0.5, 2, -1, 3, 0, 1]), np.arange(6.0)
    reduce = getattr(np, formula.reduce_op)

    def reduce_segment(segment):
        element = ClassElement(
            scores[segment],
            class_indices[segment],
            0.1 + (class_indices[segment] == 2),
            1 + class_indices[segment],
        )
        row = RowState(label=2.0, target_score=scores[2], row_max=scores[2], hyperparameter=0.25)
        row_max = formula.compute_max_operand(element, row).max()
        return row_max, tuple(map(reduce, formula.compute_terms(element, row._replace(row_max=row_max))))

    row_max, expected = reduce_segment(slice(6))
    rescaled_terms = [
        formula.rescale_terms(terms, segment_max, row_max)
        for segment_max, terms in map(reduce_segment, (slice(3), slice(3, 6)))
    ]
    assert_close(reduce(rescaled_terms, axis=0), expected)
