"""Turns a Python function into an expression, by calling it on values that note what is done to them."""

import numbers
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jitgemm.errors import ArgumentError, ArgumentTypeError, Error
from jitgemm.spec.expression import CONSTANT, INPUT, Expression, Node
from jitgemm.text import printable, shown

MAX_OPERATIONS = 128

_LOGIC = ("both", "either", "invert")
_CONDITIONS = ("less", "less_equal", "equal", *_LOGIC)
_FUNCTIONS = "use the function of jitgemm.math"


def _operator(operation: str, swapped: bool = False) -> Callable[..., Any]:
    return lambda self, other: applied(operation, other, self) if swapped else applied(operation, self, other)


def _refusal(message: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(message)

    return refuse


class Traced:
    """Stands for one element while an epilogue is traced."""

    __array_priority__ = 100  # so that a NumPy number on the left leaves the operation to this class

    def __init__(self, operation: str, arguments: tuple["Traced", ...] = (), text: str = "") -> None:
        self._operation, self._arguments, self._text = operation, arguments, text
        own = [id(self)] if arguments else []
        self._work: frozenset[int] = frozenset(own).union(*(each._work for each in arguments))
        if len(self._work) > MAX_OPERATIONS:
            raise ArgumentError(f"an epilogue may have {MAX_OPERATIONS} operations, and this has more; shorten it")

    def __repr__(self) -> str:
        return f"<traced {self._text or self._operation}>"

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __and__, __rand__ = _operator("both"), _operator("both", swapped=True)
    __or__, __ror__ = _operator("either"), _operator("either", swapped=True)

    def __eq__(self, other: object) -> Any:
        return applied("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return ~applied("equal", self, other)

    def __invert__(self) -> "Traced":
        return applied("invert", self)

    def __neg__(self) -> "Traced":
        return applied("negate", self)

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return applied("abs", self)

    def __pow__(self, exponent: Any) -> "Traced":
        if not isinstance(exponent, numbers.Real) or (float(exponent) % 1 and abs(exponent) != 0.5):
            self.__rpow__()
        if abs(power := float(exponent)) == 0.5:
            return applied("sqrt" if power > 0 else "rsqrt", self)
        result = self if power else traced(1)
        for _ in range(int(abs(power)) - 1):
            result = applied("multiply", result, self)
        return result if power >= 0 else applied("divide", 1, result)

    __rpow__ = _refusal("an exponent must be a whole number, 0.5 or -0.5; for others, write exp(exponent * log(base))")
    __bool__ = _refusal(
        "a traced value has no truth yet, so `if`, `and`, `or`, `not`, `max` and `min` cannot take it; use "
        "jitgemm.math.where, maximum or minimum, and join conditions with & and |"
    )
    __float__ = __int__ = __index__ = _refusal(f"Python's math needs a number, and this is traced; {_FUNCTIONS}")
    __array__ = _refusal(f"NumPy cannot take a traced value; {_FUNCTIONS}")
    __torch_function__: Any = classmethod(_refusal(f"torch cannot take a traced value; {_FUNCTIONS}"))
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __round__ = __floor__ = __ceil__ = _refusal(
        "an epilogue cannot round to whole numbers, nor take a remainder"
    )
    __getitem__ = __matmul__ = __rmatmul__ = _refusal(
        "an epilogue sees one element at a time, and no others; for the two halves of a product, pass gated=True"
    )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ArgumentTypeError(f"a traced value has no .{name}; {_FUNCTIONS}, which has round_to for dtypes")


def traced(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    if not isinstance(value, numbers.Real):
        is_array = hasattr(value, "shape")
        raise ArgumentTypeError(
            f"an epilogue computes with its parameters and with numbers, not with a {type(value).__name__}"
            + "; make the array a parameter, and pass it in operands" * is_array
        )
    try:
        return Traced(CONSTANT, text=repr(float(value)))
    except OverflowError:
        raise ArgumentError(f"{shown(value)} is too large for a floating-point number") from None


def applied(operation: str, *arguments: Any) -> Traced:
    values = tuple(map(traced, arguments))
    if operation in _LOGIC and not all(x._operation in _CONDITIONS or x._text in ("0.0", "1.0") for x in values):
        raise ArgumentTypeError("&, | and ~ take comparisons, each in its own brackets, as in (y > 0) & (y < 6)")
    return Traced(operation, values)


def expression_of(function: Callable[..., Any], names: Sequence[str]) -> Expression:
    """What `function` returns for inputs of these names. The order of its statements leaves no mark."""
    inputs = [Traced(INPUT, text=name) for name in names]
    places: dict[Node, int] = {}
    seen: dict[int, int] = {}

    def place_of(value: Traced) -> int:
        if id(value) not in seen:
            if value._operation == INPUT and not any(value is each for each in inputs):
                raise ArgumentError(f"it uses {value._text}, a value that was kept from another epilogue")
            node = Node(value._operation, tuple(map(place_of, value._arguments)), value._text)
            seen[id(value)] = places.setdefault(node, len(places))
        return seen[id(value)]

    if not isinstance(result := function(*inputs), Traced | numbers.Real):
        raise ArgumentTypeError(f"it must return one value, not {shown(result)}")
    place_of(traced(result))
    return tuple(places)


def point_to_the_mistake(error: Error, file: str, line: int) -> None:
    """Leads the message with the last line that ran in the user's file, or else with the line that is given."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    source = f"\n    {printable(frames[-1].line)}" if frames and frames[-1].line else ""
    error.args = (f"{printable(file)}, line {frames[-1].lineno if frames else line}: {error}{source}",)
