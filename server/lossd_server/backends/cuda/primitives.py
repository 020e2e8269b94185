"""The formulas' primitives in Triton's language."""

from math import e, log2

import triton.language as tl

from lossd_server.losses.formula import Values

LOG2_E, LOG_2_64 = log2(e), 64 / log2(e)


def where(condition: Values, if_true: Values, if_false: Values) -> Values:
    return tl.where(condition, if_true, if_false)


def floor(x: Values) -> Values:
    return tl.floor(x)


def fabs(x: Values) -> Values:
    return tl.abs(x)


def exp(x: Values) -> Values:
    # exp2 is a single instruction.
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * LOG2_E)


def log(x: Values) -> Values:
    # The hardware logarithm flushes subnormals to 0.
    is_tiny = x < 2.0**-100
    result = tl.log(tl.where(is_tiny, x * 2.0**64, x))
    return tl.where(is_tiny, result - LOG_2_64, result)


def log1p(x: Values) -> Values:
    # The second term is the rounding error of 1 + x.
    return tl.log(1 + x) + ((1 - (1 + x)) + x)


def tanh(x: Values) -> Values:
    # (1 − e) / (1 + e) cancels near 0, where the [5/4] Padé approximant is accurate to the last bits.
    magnitude, square = tl.abs(x), x * x
    is_small = magnitude < (0.1 if x.dtype == tl.float64 else 0.75)
    exponential = tl.exp(-2 * magnitude)
    numerator = tl.where(is_small, magnitude * (945 + square * (105 + square)), 1 - exponential)
    result = numerator / tl.where(is_small, 945 + square * (420 + 15 * square), 1 + exponential)
    return tl.where(x < 0, -result, result)


PRIMITIVES = where, floor, fabs, exp, log, log1p, tanh
