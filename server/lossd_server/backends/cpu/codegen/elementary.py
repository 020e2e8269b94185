"""The primitives of the formula language, on SIMD values. libm's `exp` and `log` would be scalar calls.

The range reductions are those of Cody and Waite, "Software Manual for the Elementary Functions" (1980).
The polynomials are truncated Taylor series. `exp` is within 2 ulps, `log` and `log1p` within 3, and `tanh`
within 6.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from lossd_server.backends.cpu.codegen.simd import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    Value,
    emit_call,
    emit_max,
    emit_min,
    make_constant,
    where,
)
from lossd_server.losses.formula import rebind_globals

LN2 = math.log(2)
# LN2 = LN2_HIGH + LN2_LOW. LN2_HIGH has 9 significant bits, so its product with any exponent is exact.
LN2_HIGH, LN2_LOW = 355 / 512, -2.1219444005469058277e-4


class FloatFormat(NamedTuple):
    """An IEEE 754 format, and the series lengths that reach its precision."""

    integer_type: Any
    mantissa_bits: int
    exponent_bias: int
    exp_term_count: int
    log_term_count: int


FLOAT_FORMATS = {FLOAT: FloatFormat(INT32, 23, 127, 8, 5), DOUBLE: FloatFormat(INT64, 52, 1023, 14, 11)}


# The minimax approximation of tanh(x) / x on [0, 9] in powers of x², by Lawson's iteration. Its relative
# error is 2.2e-8, and beyond 9 tanh rounds to 1. The numerator is monic, which saves a multiplication.
TANH_NUMERATOR = 74516595.0, 9973286.55, 260733.297, 1539.60733, 1.0
TANH_DENOMINATOR = 74516595.0, 34812142.7, 1929250.11, 24523.7012, 58.1582085


def _evaluate_horner(x: Value, coefficients: Sequence[float]) -> Value:
    """Σ coefficients[k]·xᵏ by Horner's rule."""
    result = make_constant(x.element_type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Σ coefficients[k]·xᵏ by second-order Horner's rule, which halves the dependency chain."""
    pairs = zip_longest(coefficients[1::2], coefficients[2::2], fillvalue=0)
    *linear_terms, result = [x * slope + intercept for intercept, slope in pairs]
    for linear_term in reversed(linear_terms):
        result = result * (x * x) + linear_term
    return result * x + coefficients[0]


def _evaluate_artanh_series(s: Value, term_count: int) -> Value:
    """2·artanh(s) = log((1 + s) / (1 − s)) = Σ 2·s²ᵏ⁺¹ / (2k + 1)."""
    return s * _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(term_count)])


def exp(x: Value) -> Value:
    """2ⁿ·exp(r), where x = n·ln 2 + r and |r| ≤ ½ ln 2.

    It saturates to 0 and ∞ within a factor of 2 of the limits of normal floats.
    """
    exponent_bias = FLOAT_FORMATS[x.element_type].exponent_bias
    series, power_of_two = _expand_exp(
        emit_min(emit_max(x, -exponent_bias * LN2), (exponent_bias + 1) * LN2), 1
    )
    return series * power_of_two


def tanh(x: Value) -> Value:
    """A rational function in float32. In float64, expm1(2x) / (expm1(2x) + 2), which takes twice as long."""
    if x.element_type == FLOAT:
        x = emit_min(emit_max(x, -9), 9)
        return x * _evaluate_horner(x * x, TANH_NUMERATOR) / _evaluate_horner(x * x, TANH_DENOMINATOR)
    series, power_of_two = _expand_exp(2 * emit_min(emit_max(x, -20), 20), 0)
    expm1 = series * power_of_two + (power_of_two - 1)
    return expm1 / (expm1 + 2)


def _expand_exp(x: Value, constant_term: float) -> tuple[Value, Value]:
    """expm1(r) + `constant_term`, and 2ⁿ."""
    integer_type, mantissa_bits, exponent_bias, term_count, _ = FLOAT_FORMATS[x.element_type]
    # Adding this constant rounds to an integer, and leaves the biased exponent in the lowest bits.
    rounding_constant = 1.5 * 2**mantissa_bits + exponent_bias
    rounded = x * (1 / LN2) + rounding_constant
    exponent = rounded - rounding_constant
    remainder = (x - exponent * LN2_HIGH) - exponent * LN2_LOW
    power_of_two = (rounded.cast("bitcast", integer_type) << mantissa_bits).cast("bitcast", x.element_type)
    coefficients = [constant_term, *(1 / math.factorial(k) for k in range(1, term_count))]
    return _evaluate_polynomial(remainder, coefficients), power_of_two


def log(x: Value) -> Value:
    """n·ln 2 + 2·artanh((m − 1) / (m + 1)), where x = 2ⁿ·m and √½ ≤ m < √2."""
    integer_type, mantissa_bits, exponent_bias, _, term_count = FLOAT_FORMATS[x.element_type]
    is_subnormal = x < 2.0 ** (1 - exponent_bias)
    bits = where(is_subnormal, x * 2.0**mantissa_bits, x).cast("bitcast", integer_type)
    sqrt_half_bits = make_constant(x.element_type, math.sqrt(0.5)).cast("bitcast", integer_type)
    exponent = (bits - sqrt_half_bits) >> mantissa_bits
    mantissa = (bits - (exponent << mantissa_bits)).cast("bitcast", x.element_type)
    exponent = exponent.cast("trunc", INT32).cast("sitofp", x.element_type)
    exponent -= where(is_subnormal, mantissa_bits, 0)
    ratio = (mantissa - 1) / (mantissa + 1)
    result = exponent * LN2 + _evaluate_artanh_series(ratio, term_count)
    return where(x > 0, where(x < math.inf, result, math.inf), where(x == 0, -math.inf, math.nan))


def log1p(x: Value) -> Value:
    """2·artanh(x / (2 + x)), for 0 ≤ x ≤ 1. It needs no range reduction, but 1.5× the terms of `log`."""
    return _evaluate_artanh_series(x / (2 + x), 3 * FLOAT_FORMATS[x.element_type].log_term_count // 2)


def _emit_unary_intrinsic(name: str, x: Value) -> Value:
    vector_prefix = f"v{x.lane_count}" if x.lane_count else ""
    intrinsic_name = f"llvm.{name}.{vector_prefix}{x.element_type.intrinsic_name}"
    return Value(emit_call(intrinsic_name, x.llvm.type, x.llvm))


def floor(x: Value) -> Value:
    return _emit_unary_intrinsic("floor", x)


def fabs(x: Value) -> Value:
    return _emit_unary_intrinsic("fabs", x)


PRIMITIVES = {function.__name__: function for function in (where, floor, fabs, exp, log, log1p, tanh)}


def bind_simd_primitives(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a copy of a formula's function that calls `PRIMITIVES` instead of NumPy."""
    return rebind_globals(function, PRIMITIVES)
