"""The table of activations. Each is one expression, which gives its CUDA, its reference and its derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jitgemm.spec.expression import Expression, Primitive, logistic2, multiply_add, one_plus_erf, parts_of, rectify

_LOG2_E = math.log2(math.e)


class Epilogue(NamedTuple):
    expression: Expression
    inputs: tuple[str, ...]

    @property
    def gated(self) -> bool:
        """Whether it takes the first and the second half of the product's columns, leaving N / 2."""
        return len(self.inputs) == 2

    @property
    def primitives(self) -> list[Primitive]:
        return [part.head for part in parts_of(self.expression) if not isinstance(part.head, int)]

    @property
    def is_exact(self) -> bool:
        """Whether an integer result can hold it."""
        constants = (term for part in parts_of(self.expression) for term in part.arguments)
        return all(each.is_exact for each in self.primitives) and not any(type(term) is float for term in constants)


def _traced(function: Callable[..., Expression]) -> Epilogue:
    inputs = function.__code__.co_varnames[: function.__code__.co_argcount]
    return Epilogue(function(*map(Expression, range(len(inputs)))), inputs)


def _gelu(y: Expression) -> Expression:
    return 0.5 * y * one_plus_erf(y * math.sqrt(0.5))


def _gelu_tanh(y: Expression) -> Expression:
    """(1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), where u = sqrt(2 / pi) * (y + 0.044715 y^3)."""
    factor = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return y * logistic2(y * multiply_add(y * y, 0.044715 * factor, factor))


def _silu(y: Expression) -> Expression:
    return y * logistic2(y * -_LOG2_E)


EPILOGUES = {
    "relu": _traced(lambda y: rectify(y)),
    "gelu": _traced(_gelu),
    "gelu_tanh": _traced(_gelu_tanh),
    "silu": _traced(_silu),
    "swiglu": _traced(lambda gate, up: _silu(gate) * up),
    "geglu": _traced(lambda gate, up: _gelu(gate) * up),
    "geglu_tanh": _traced(lambda gate, up: _gelu_tanh(gate) * up),
}


def is_gated(activation: Any) -> bool:
    return isinstance(activation, str) and activation in EPILOGUES and EPILOGUES[activation].gated
