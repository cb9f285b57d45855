"""The functions that an epilogue may call. Each takes traced values and numbers."""

from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.formats import dtype_name
from jitgemm.spec.primitives import NARROW_DTYPES
from jitgemm.spec.tracing import Traced, applied, traced

__all__ = [
    *("abs", "clamp", "erf", "exp", "log", "maximum", "minimum"),
    *("round_to", "rsqrt", "sigmoid", "sqrt", "tanh", "where"),
]

Value = Traced | float


def where(condition: Value, a: Value, b: Value) -> Traced:
    """`a` where the condition holds or is not 0, and `b` elsewhere."""
    return applied("where", condition, a, b)


def minimum(a: Value, b: Value) -> Traced:
    """NaN if either is."""
    return applied("minimum", a, b)


def maximum(a: Value, b: Value) -> Traced:
    """NaN if either is."""
    return applied("maximum", a, b)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Traced:
    """`minimum(maximum(x, min), max)`, with either limit or both."""
    if min is None and max is None:
        raise ArgumentError("clamp needs min, max or both")
    raised = traced(x) if min is None else applied("clamp_min", x, min)
    return raised if max is None else applied("clamp_max", raised, max)


def abs(x: Value) -> Traced:
    return applied("abs", x)


def exp(x: Value) -> Traced:
    return applied("exp", x)


def log(x: Value) -> Traced:
    """The natural logarithm."""
    return applied("log", x)


def sqrt(x: Value) -> Traced:
    return applied("sqrt", x)


def rsqrt(x: Value) -> Traced:
    """`1 / sqrt(x)`."""
    return applied("rsqrt", x)


def tanh(x: Value) -> Traced:
    return applied("tanh", x)


def erf(x: Value) -> Traced:
    return applied("erf", x)


def sigmoid(x: Value) -> Traced:
    """`1 / (1 + exp(-x))`."""
    return applied("sigmoid", x)


def round_to(x: Value, dtype: Any) -> Traced:
    """The nearest value of `dtype`, with ties to even, as if `x` had been stored. e4m3 saturates at 448."""
    if (name := dtype_name("round_to's dtype", dtype)) not in NARROW_DTYPES:
        raise ArgumentTypeError(f"round_to takes {', '.join(NARROW_DTYPES)}, not {name}")
    return applied(f"round_{name}", x)
