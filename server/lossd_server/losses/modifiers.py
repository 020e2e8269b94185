"""Options that modify any softmax formula: soft-capping, temperature, z-loss, entropy and logarithmic labels.

In such a formula, `row.row_max` is the maximum score and the first term is exp(score − row_max). Each option
wraps the formula's functions, so a kernel without the option has none of its code.

References:
    Soft-capping: Gemma Team, "Gemma 2: Improving Open Language Models at a Practical Size", arXiv:2408.00118.
    z-loss: Chowdhery et al., "PaLM: Scaling Language Modeling with Pathways", arXiv:2204.02311.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from numpy import exp, inf, log, tanh, where

from lossd_server.losses.formula import (
    Categorical,
    ClassElement,
    RowState,
    ScoreTransform,
    SoftmaxConstants,
    Values,
    bind_functions,
)
from lossd_server.losses.softmax import (
    LOG_SOFTMAX,
    SMOOTHED_SOFTMAX_LOG,
    compute_logsumexp,
    get_target,
    subtract_max,
)

# Bound by `bind_functions`.
compute_base_terms: Any = None
compute_base_loss: Any = None
compute_base_gradient: Any = None
rescale_base_terms: Any = None
compute_transform_derivative: Any = None
get_z_coefficient: Any = None


def divide_by_temperature(score: Values, softcap: Values, temperature: Values) -> Values:
    """x / T. A product with 1/T could be fused into the subtraction of the maximum, and so miss 0."""
    return score / temperature


def apply_softcap(score: Values, softcap: Values, temperature: Values) -> Values:
    """c·tanh(x / c) / T. A masked score stays masked."""
    return where(score == -inf, score, tanh(score * (1 / softcap)) * (softcap / temperature))


def select_transform(constants: SoftmaxConstants) -> ScoreTransform | None:
    if constants.softcap < inf:
        return apply_softcap
    return None if constants.temperature == 1 else divide_by_temperature


def compute_temperature_derivative(transformed_score: Values, row: RowState) -> Values:
    return 1 / row.temperature


def compute_softcap_derivative(transformed_score: Values, row: RowState) -> Values:
    """(1 − tanh²(x / c)) / T, from the result of `apply_softcap`. It is 0 for a masked score."""
    scaled_tanh = transformed_score * (row.temperature / row.softcap)
    derivative = 1 - scaled_tanh * scaled_tanh
    return where(derivative > 0, derivative, 0.0) * (1 / row.temperature)


def compute_transformed_gradient(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """The chain rule."""
    return compute_base_gradient(terms, sums, element, row) * compute_transform_derivative(element.score, row)


def add_transform(formula: Categorical, transform: ScoreTransform) -> Categorical:
    if formula.compute_gradient is None:
        return replace(formula, transform_score=transform)
    derivative = compute_softcap_derivative if transform is apply_softcap else compute_temperature_derivative
    compute_gradient = bind_functions(
        compute_transformed_gradient,
        compute_base_gradient=formula.compute_gradient,
        compute_transform_derivative=derivative,
    )
    return replace(formula, transform_score=transform, compute_gradient=compute_gradient)


def get_unweighted_z_coefficient(sums: tuple[Values, ...], row: RowState) -> Values:
    return row.z_loss


def get_class_weighted_z_coefficient(sums: tuple[Values, ...], row: RowState) -> Values:
    """For smoothed class indices, where the formula and not the kernel applies the target class's weight."""
    return row.z_loss * sums[1]


def compute_loss_with_z_loss(sums: tuple[Values, ...], row: RowState) -> Values:
    """Adds z·logsumexp²."""
    logsumexp = compute_logsumexp(sums, row)
    return compute_base_loss(sums, row) + get_z_coefficient(sums, row) * logsumexp * logsumexp


def compute_gradient_with_z_loss(
    terms: tuple[Values, ...], sums: tuple[Values, ...], element: ClassElement, row: RowState
) -> Values:
    """Adds 2z·logsumexp·softmax(x)."""
    factor = 2 * get_z_coefficient(sums, row) * compute_logsumexp(sums, row) / sums[0]
    return compute_base_gradient(terms, sums, element, row) + terms[0] * factor


def add_z_loss(formula: Categorical, is_class_weighted: bool) -> Categorical:
    functions = {
        "compute_base_loss": formula.compute_loss,
        "compute_base_gradient": formula.compute_gradient,
        "get_z_coefficient": (
            get_class_weighted_z_coefficient if is_class_weighted else get_unweighted_z_coefficient
        ),
    }
    return replace(
        formula,
        compute_loss=bind_functions(compute_loss_with_z_loss, **functions),
        compute_gradient=bind_functions(compute_gradient_with_z_loss, **functions),
    )


def compute_entropy_term(shifted_exp: Values, shifted_score: Values) -> Values:
    """Their product, or 0 if `shifted_score` is not finite: 0·log 0 is 0."""
    return shifted_exp * where(shifted_score > -inf, shifted_score, 0.0)


def compute_terms_with_entropy(element: ClassElement, row: RowState) -> tuple[Values, ...]:
    terms = compute_base_terms(element, row)
    # Triton has no starred expressions in tuples.
    return terms + (compute_entropy_term(terms[0], element.score - row.row_max),)  # noqa: RUF005


def rescale_terms_with_entropy(
    sums: tuple[Values, ...], old_max: Values, new_max: Values
) -> tuple[Values, ...]:
    rescaled = rescale_base_terms(sums, old_max, new_max)
    term = sums[-1] * exp(subtract_max(old_max, new_max))
    return rescaled + (term + compute_entropy_term(rescaled[0], old_max - new_max),)  # noqa: RUF005


def compute_entropy(sums: tuple[Values, ...], row: RowState) -> Values:
    """−Σ p·log p, where log p = shifted_score − log(normalizer). The two parts do not cancel."""
    return log(sums[0]) - sums[-1] / sums[0]


def add_entropy(formula: Categorical) -> Categorical:
    return replace(
        formula,
        compute_terms=bind_functions(compute_terms_with_entropy, compute_base_terms=formula.compute_terms),
        rescale_terms=bind_functions(rescale_terms_with_entropy, rescale_base_terms=formula.rescale_terms),
        compute_entropy=compute_entropy,
    )


def exponentiate_target(element: ClassElement) -> Values:
    return exp(element.target)


def use_logarithmic_labels(formula: Categorical) -> Categorical:
    """For soft labels that are log-probabilities, which do not underflow."""
    functions = {"get_label_probability": exponentiate_target, "get_label_logarithm": get_target}
    return replace(
        formula,
        compute_terms=bind_functions(formula.compute_terms, **functions),
        compute_gradient=bind_functions(formula.compute_gradient, **functions),
    )


@cache
def modify_formula(
    formula: Categorical,
    transform: ScoreTransform | None,
    *,
    entropy: bool = False,
    z_loss: bool = False,
    has_soft_labels: bool = False,
    has_logarithmic_labels: bool = False,
) -> Categorical:
    """A softmax `formula` with options. It is cached, because kernels are keyed on a formula's identity."""
    is_class_weighted = formula is SMOOTHED_SOFTMAX_LOG and not has_soft_labels
    if has_logarithmic_labels:
        formula = use_logarithmic_labels(formula)
    if z_loss:
        formula = add_z_loss(formula, is_class_weighted)
    if entropy:
        formula = add_entropy(formula)
    return formula if transform is None else add_transform(formula, transform)


@cache
def build_log_softmax(transform: ScoreTransform | None) -> Categorical:
    """`LOG_SOFTMAX` of transformed scores."""
    return replace(LOG_SOFTMAX, transform_score=transform)
