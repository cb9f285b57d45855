"""Carries a range of right values through an epilogue, which may jump, cancel or leave its domain."""

import functools
import math
from collections.abc import Mapping
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgemm.spec.expression import INPUT, Expression, fold
from jitgemm.spec.primitives import PRIMITIVES
from jitgemm.testing.values import Values, nearest

# The least and the greatest right value. Both are NaN where any result, even NaN, is right.
Interval = tuple[Values, Values]

NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("where", "minimum", "maximum", "sign", "exp", "log", "sqrt", "tanh")},
    rsqrt=lambda x: 1 / np.sqrt(x),
    erf=np.vectorize(math.erf, otypes=[float]),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    round_to=nearest,
    number=lambda condition: np.asarray(condition, float),
    constant=np.float64,
)

# How many times the arithmetic's own error each may have. The others add none.
_ERRORS = dict.fromkeys(("add", "subtract", "multiply", "divide", "sqrt", "rsqrt", "log", "erf"), 1)
_ERRORS |= dict.fromkeys(("exp", "sigmoid", "tanh"), 4)

_COARSE_ERROR = 2**-10.5

_UNDERFLOW = 1e-37  # the GPU's exponential flushes smaller numbers to zero
_LARGEST_FP32 = 3.4e38


def through(
    expression: Expression, inputs: Mapping[str, Interval], dtype: str, error: float, is_coarse: bool = False
) -> Interval:
    """`error` is the relative one of an operation in `dtype`, and `is_coarse` that its tanh has 11 bits.

    Where any result is right, it is from -inf to inf.
    """

    def leaf(node: Any) -> Interval:
        if node.operation == INPUT:
            return inputs[node.text]
        return (value := as_number(float(node.text), dtype)), value

    errors = {name: times * error for name, times in _ERRORS.items()} | ({"tanh": _COARSE_ERROR} if is_coarse else {})
    with np.errstate(all="ignore"):
        low, high = fold(expression, leaf, functools.partial(_applied, dtype, errors))[-1]
    return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(low), np.inf, high)


def as_number(value: float, dtype: str) -> Values:
    return nearest(np.array(value), dtype) if dtype == "fp32" and math.isfinite(value) else np.array(value, float)


def _applied(dtype: str, errors: Mapping[str, float], operation: str, *arguments: Interval) -> Interval:
    """Each primitive is at its extremes at its arguments' ends, or where one is 0 or equals the other."""
    points = [[low] if low is high else [low, high] for low, high in arguments]
    if operation in ("abs", "divide", "where", "both", "either", "invert", "equal"):
        at = -1 if operation == "divide" else 0
        points[at].append(np.clip(arguments[1][0] if operation == "equal" else 0, *arguments[at]))
    values = [PRIMITIVES[operation].evaluate(NUMPY, *corner) for corner in product(*points)]
    low, high = functools.reduce(np.minimum, values), functools.reduce(np.maximum, values)
    is_unknown = np.isnan(low)
    for each, _ in arguments[: 1 if operation == "where" else None]:
        is_unknown = is_unknown | np.isnan(each)
    if error := errors.get(operation):
        magnitude = np.maximum(abs(low), abs(high))
        is_unknown = is_unknown | ~(magnitude < (_LARGEST_FP32 if dtype == "fp32" else np.inf))
        # An exponential's argument is rounded once more, as it changes base.
        times = 1 + (np.minimum(abs(arguments[0][0]), 1000) / 32 if operation in ("exp", "sigmoid") else 0)
        low, high = low - (margin := error * times * magnitude + _UNDERFLOW), high + margin
    return np.where(is_unknown, np.nan, low), np.where(is_unknown, np.nan, high)
