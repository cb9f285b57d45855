"""Elementwise expressions as data, from which come CUDA source, values and derivatives."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Primitive(NamedTuple):
    cuda: str  # a function in templates/common/arithmetic.cuh
    instructions: int  # roughly
    is_exact: bool  # whether integers give integers
    evaluate: Callable[..., Any]  # takes a namespace with where, exp, sigmoid and erf, and then the arguments
    slopes: Callable[..., Sequence["Term"]]  # the partial derivatives, from the arguments

    def __call__(self, *arguments: "Term") -> "Expression":
        return Expression(self, arguments)


@dataclass(frozen=True)
class Expression:
    """A primitive and its arguments, or the number of an input."""

    head: Primitive | int
    arguments: tuple["Term", ...] = ()

    def __mul__(self, other: "Term") -> "Expression":
        return multiply(self, other)

    def __rmul__(self, other: float) -> "Expression":
        return multiply(other, self)


Term = Expression | float

multiply = Primitive("product", 1, True, lambda _, x, y: x * y, lambda x, y: (y, x))
multiply_add = Primitive("multiply_add", 1, True, lambda _, x, y, z: x * y + z, lambda x, y, _: (y, x, 1))
is_positive: Primitive = Primitive("is_positive", 1, True, lambda xp, x: xp.where(x > 0, 1, 0), lambda _: (0,))
rectify = Primitive("rectify", 2, True, lambda xp, x: xp.where(x < 0, 0, x), lambda x: (is_positive(x),))
exp: Primitive = Primitive("exp", 3, False, lambda xp, x: xp.exp(x), lambda x: (exp(x),))
one_plus_erf = Primitive(
    "one_plus_erf", 24, False, lambda xp, x: 1 + xp.erf(x), lambda x: (2 / math.sqrt(math.pi) * exp(-1 * x * x),)
)
# 1 / (1 + 2**x). The GPU's exponential is in base 2, so callers fold the change of base into their own constants.
logistic2: Primitive = Primitive(
    "logistic2",
    3,
    False,
    lambda xp, x: xp.sigmoid(x * -math.log(2)),
    lambda x: (-math.log(2) * logistic2(x) * logistic2(-1 * x),),
)


def parts_of(term: Term) -> Iterator[Expression]:
    if isinstance(term, Expression):
        yield term
        for argument in term.arguments:
            yield from parts_of(argument)


def to_cuda(term: Term, inputs: Sequence[str]) -> str:
    if not isinstance(term, Expression):
        return f"Value({term!r})"
    if isinstance(term.head, int):
        return inputs[term.head]
    return f"{term.head.cuda}({', '.join(to_cuda(argument, inputs) for argument in term.arguments)})"


def evaluate(term: Term, xp: Any, inputs: Sequence[Any], known: Mapping[Expression, Callable[[Any], Any]] = {}) -> Any:
    """On arrays of the library `xp`. `known` has that library's functions for expressions of the first input."""
    if not isinstance(term, Expression):
        return term
    if term in known:
        return known[term](inputs[0])
    if isinstance(term.head, int):
        return inputs[term.head]
    return term.head.evaluate(xp, *(evaluate(argument, xp, inputs, known) for argument in term.arguments))
