"""The table of the operations that an epilogue is made of. Their CUDA is in templates/common/primitives.cuh.j2."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# What `round_to` takes. Each has a primitive of its own.
NARROW_DTYPES = ("fp32", "bf16", "fp16", "e4m3", "e5m2")


class Primitive(NamedTuple):
    """A condition is the number 0 or 1.

    `xp` is an array library. Beside NumPy's names it needs `rsqrt`, `erf`, `sigmoid`, `round_to`, and `number`, which
    makes numbers of booleans.
    """

    evaluate: Callable[..., Any]  # takes xp and the arguments
    slopes: Callable[..., Sequence[Any]]  # the partial derivatives, from xp, the result and the arguments; None for 0
    instructions: int = 1  # roughly
    is_exact: bool = True  # whether integers give integers


def _condition(test: Callable[..., Any]) -> Primitive:
    return Primitive(lambda xp, *arguments: xp.number(test(*arguments)), lambda *_: ())


def _function(name: str, slope: Callable[..., Any], instructions: int) -> Primitive:
    return Primitive(lambda xp, x: getattr(xp, name)(x), lambda *given: (slope(*given),), instructions, False)


def _rounding(dtype: str) -> Primitive:
    return Primitive(lambda xp, x: xp.round_to(x, dtype), lambda *_: (1,), 2, False)


def _shares(first: Any) -> tuple[Any, Any]:
    return first, 1 - first


# Where two branches meet, the slopes are torch's: `maximum` shares a tie, and `clamp` gives it to the value.
PRIMITIVES = {
    "add": Primitive(lambda _, a, b: a + b, lambda *_: (1, 1)),
    "subtract": Primitive(lambda _, a, b: a - b, lambda *_: (1, -1)),
    "multiply": Primitive(lambda _, a, b: a * b, lambda xp, y, a, b: (b, a)),
    "divide": Primitive(lambda _, a, b: a / b, lambda xp, y, a, b: (1 / b, -y / b), 10, False),
    "negate": Primitive(lambda _, x: -x, lambda *_: (-1,), 0),
    "abs": Primitive(lambda _, x: abs(x), lambda xp, y, x: (xp.sign(x),), 0),
    "less": _condition(lambda a, b: a < b),
    "less_equal": _condition(lambda a, b: a <= b),
    "equal": _condition(lambda a, b: a == b),
    "both": _condition(lambda a, b: (a != 0) & (b != 0)),
    "either": _condition(lambda a, b: (a != 0) | (b != 0)),
    "invert": _condition(lambda x: x == 0),
    "where": Primitive(
        lambda xp, test, a, b: xp.where(test != 0, a, b), lambda xp, y, test, *_: (None, *_shares(xp.number(test != 0)))
    ),
    "minimum": Primitive(
        lambda xp, a, b: xp.minimum(a, b), lambda xp, y, a, b: _shares(xp.number(a < b) + xp.number(a == b) / 2)
    ),
    "maximum": Primitive(
        lambda xp, a, b: xp.maximum(a, b), lambda xp, y, a, b: _shares(xp.number(a > b) + xp.number(a == b) / 2)
    ),
    "clamp_min": Primitive(lambda xp, x, low: xp.maximum(x, low), lambda xp, y, x, low: _shares(xp.number(x >= low))),
    "clamp_max": Primitive(lambda xp, x, top: xp.minimum(x, top), lambda xp, y, x, top: _shares(xp.number(x <= top))),
    "exp": _function("exp", lambda xp, y, x: y, 2),
    "log": _function("log", lambda xp, y, x: 1 / x, 22),
    "sqrt": _function("sqrt", lambda xp, y, x: 0.5 / y, 9),
    "rsqrt": _function("rsqrt", lambda xp, y, x: -0.5 * y / x, 4),
    "tanh": _function("tanh", lambda xp, y, x: 1 - y * y, 10),
    "erf": _function("erf", lambda xp, y, x: 2 / math.sqrt(math.pi) * xp.exp(-x * x), 24),
    "sigmoid": _function("sigmoid", lambda xp, y, x: y * (1 - y), 4),
    **{f"round_{dtype}": _rounding(dtype) for dtype in NARROW_DTYPES},
}
