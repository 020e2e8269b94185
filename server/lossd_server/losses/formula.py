"""The two kinds of loss formula, and the subset of NumPy in which they are written.

A formula consists of elementwise functions. They may use arithmetic, comparisons, `&`, `|`, one another, and
NumPy's `where`, `exp`, `log`, `log1p` (on [0, 1]), `tanh`, `floor` and `fabs`, imported by name. They must
not branch on data. They run unchanged on NumPy or CuPy arrays; `rebind_globals` retargets them to a compiler.
"""

import dis
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf
from types import FunctionType
from typing import Any, Literal, NamedTuple

import numpy as np

type Values = Any
"""Floats of the compute dtype: an array, a SIMD vector or a GPU tile."""
type ScoreTransform = Callable[[Values, Values, Values], Values]
"""A function of a score, `softcap` and `temperature`."""


def get_qualified_name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _join_names(*functions: Callable[..., Any] | None) -> str:
    return "_".join(get_qualified_name(function) for function in functions if function)


@dataclass(frozen=True)
class Pointwise:
    """An elementwise loss: `function(score, target, hyperparameter)` returns the loss and its derivative."""

    function: Callable[[Values, Values, Values], tuple[Values, Values]]
    weighted_function: Callable[[Values, Values, Values, Values], tuple[Values, Values]] | None = None
    """Replaces `function` in a pass with class weights. Its last argument is the weight of the attribute."""
    uses_only_target_score = False

    @property
    def name(self) -> str:
        """Identifies the formula in kernel caches."""
        return _join_names(self.function, self.weighted_function)


class SoftmaxConstants(NamedTuple):
    """The constants of the options in `modifiers`. The defaults have no effect."""

    softcap: float = inf
    temperature: float = 1.0
    z_loss: float = 0.0


class RowState(NamedTuple):
    """The values that all classes of one position share."""

    label: Values
    """The index of the target class, as a float."""
    target_score: Values
    """The score of the target class."""
    row_max: Values
    """The maximum of `compute_max_operand` over the classes, once that has run."""
    hyperparameter: Values
    softcap: Values = None
    """This and the following fields are those of `SoftmaxConstants`."""
    temperature: Values = None
    z_loss: Values = None


class ClassElement(NamedTuple):
    """One class of one position."""

    score: Values
    class_index: Values
    target: Values
    """The soft label, or else the one-hot encoding of the target class."""
    weight: Values
    """The class's weight."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Categorical:
    """A loss of a row of scores, in at most three passes over its classes: maximum, reduction, gradient."""

    transform_score: ScoreTransform | None = None
    """Applied to each score as it is loaded. `compute_gradient` must apply the chain rule."""
    compute_max_operand: Callable[[ClassElement, RowState], Values] | None = None
    """Returns the value whose maximum is `row.row_max`. Whether a NaN propagates depends on the backend."""
    compute_terms: Callable[[ClassElement, RowState], tuple[Values, ...]] | None = None
    """Returns the terms that `reduce_op` reduces over the classes. None if only the target score is used."""
    reduce_op: Literal["sum", "max"] = "sum"
    compute_loss: Callable[[tuple[Values, ...], RowState], Values]
    """Returns the loss, from the reduced terms."""
    compute_entropy: Callable[[tuple[Values, ...], RowState], Values] | None = None
    """Returns a second result for the position, which is neither weighted nor summed."""
    compute_gradient: Callable[[Any, tuple[Values, ...], ClassElement, RowState], Values] | None = None
    """Returns the derivative for one class, from a tuple of that class's terms and the reduced terms."""
    saved_term_count: int = 1
    """How many of the class's first terms `compute_gradient` may read."""
    rescale_terms: Callable[[tuple[Values, ...], Values, Values], tuple[Values, ...]] | None = None
    """Converts a segment's reduced terms from its maximum to the row's. `compute_max_operand` requires it."""

    @property
    def name(self) -> str:
        """Identifies the formula in kernel caches."""
        functions = self.compute_max_operand, self.compute_terms, self.compute_loss, self.compute_gradient
        return _join_names(self.transform_score, *functions)

    @cached_property
    def uses_only_target_score(self) -> bool:
        return self.compute_terms is None

    @cached_property
    def saved_value_count(self) -> int:
        """For each score, the number of values that later passes reuse: terms, then the transformed score."""
        return self.saved_term_count + (self.transform_score is not None)

    @cached_property
    def term_count(self) -> int:
        """The number of terms that `compute_terms` returns."""
        if self.compute_terms is None:
            return 0
        one = np.float32(1)
        return len(self.compute_terms(ClassElement(one, one, one, one), RowState(one, one, one, one)))


type Formula = Pointwise | Categorical


def rebind_globals(
    function: Any, names: Mapping[str, Any], wrap: Callable[[Any], Any] = lambda value: value
) -> Any:
    """Copies `function`, and recursively the functions that it calls, with some globals replaced.

    Args:
        function: A function without a closure or default arguments. It is not modified.
        names: The replacement for each global, such as a backend's own `exp`.
        wrap: Applied to each copy, such as a compiler's decorator.

    Returns:
        The wrapped copy of `function`.

    Example:
        `rebind_globals(compute_softmax_terms, {"exp": math.exp})` calls `math.exp` instead of NumPy's.
    """
    scope = {**function.__globals__, **names}
    instructions = dis.get_instructions(function)
    for name in {instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"}:
        if name not in names and isinstance(scope.get(name), FunctionType):
            scope[name] = rebind_globals(scope[name], names, wrap)
    copy = FunctionType(function.__code__, scope, function.__name__)
    copy.__annotations__ = function.__annotations__
    return wrap(copy)


def bind_functions(function: Any, **callees: Any) -> Any:
    """A copy of `function` that calls `callees` instead of the globals of their names, as a closure would.

    Its qualified name includes theirs, so that each combination has its own entry in the kernel caches.
    """
    copy = rebind_globals(function, callees)
    copy.__qualname__ = f"{function.__qualname__}({_join_names(*callees.values())})"
    return copy
