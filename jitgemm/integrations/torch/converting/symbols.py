"""Turns a model's own torch code for an activation into an epilogue, by running it on symbols.

A symbol has no shape and no values, and knows only pointwise functions. So code that runs on one is such a function.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from jitgemm.spec import math
from jitgemm.spec.epilogues import EPILOGUES, activation_text, epilogue

_OWN_DTYPE = object()

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("abs", "clamp", "erf", "exp", "sigmoid", "tanh")},
    "clip": math.clamp,
    "clamp_min": lambda x, min: math.clamp(x, min=min),
    "clamp_max": lambda x, max: math.clamp(x, max=max),
    "relu": lambda x, inplace=False: None if inplace else EPILOGUES["relu"](x),
    "silu": lambda x, inplace=False: None if inplace else EPILOGUES["silu"](x),
    "gelu": lambda x, approximate="none": EPILOGUES[{"none": "gelu", "tanh": "gelu_tanh"}[approximate]](x),
    "square": lambda x: x * x,
    "pow": lambda x, power: {2: lambda: x * x, 3: lambda: x * x * x}[power](),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}


class _Wide:
    """An epilogue computes in fp32 and rounds once, so casts between the input's dtype and fp32 change nothing."""

    dtype = _OWN_DTYPE

    def to(self, dtype: Any) -> Any:
        if dtype is not _OWN_DTYPE and dtype is not torch.float32:
            raise TypeError(dtype)
        return self

    def float(self) -> Any:
        return self

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")


class Symbol(_Wide):
    def __init__(self, value: Any, is_input: bool = False) -> None:
        self.value, self.is_input = value, is_input

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _applied(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        return lambda *arguments, **keywords: _applied(name, self, *arguments, **keywords)

    def __mul__(self, other: Any) -> Any:
        """An input comes second, as in the built-in activations, whose kernels it then shares."""
        is_reversed = self.is_input and isinstance(other, Symbol) and not other.is_input
        return _applied("mul", *((other, self) if is_reversed else (self, other)))


for _method, _name in {"add": "add", "sub": "sub", "truediv": "div", "pow": "pow", "neg": "neg"}.items():
    setattr(Symbol, f"__{_method}__", lambda *operands, name=_name: _applied(name, *operands))
for _method, _name in {"add": "add", "sub": "sub", "truediv": "div", "mul": "mul"}.items():
    setattr(Symbol, f"__r{_method}__", lambda self, other, name=_name: _applied(name, other, self))
for _method in ("add", "sub", "truediv", "mul", "pow"):  # which would change the symbol's other names too
    setattr(Symbol, f"__i{_method}__", None)


def _applied(name: str, *arguments: Any, **keywords: Any) -> Symbol:
    def value_of(each: Any) -> Any:
        if not isinstance(each, (Symbol, int, float, str, type(None))):  # a tensor's value could change
            raise TypeError(each)
        return each.value if isinstance(each, Symbol) else each

    result = _FUNCTIONS[name](*map(value_of, arguments), **{key: value_of(each) for key, each in keywords.items()})
    if result is None:
        raise TypeError("in place")
    return Symbol(result)


class Pair(_Wide):
    """A product whose columns are the gate's and the up projection's."""

    def __init__(self, gate: Symbol, up: Symbol, is_interleaved: bool) -> None:
        self._parts, self._is_interleaved = (gate, up), is_interleaved

    def chunk(self, chunks: int, dim: int) -> tuple[Symbol, Symbol]:
        if self._is_interleaved or (chunks, dim) != (2, -1):
            raise TypeError("not the halves")
        return self._parts

    def __getitem__(self, index: Any) -> Symbol:
        dots, columns = index
        if not self._is_interleaved or dots is not ... or (columns.stop, columns.step) != (None, 2):
            raise TypeError("not every other column")
        return self._parts[{None: 0, 0: 0, 1: 1}[columns.start]]


def activation_of(function: Callable[..., Any], form: str) -> str | None:
    """`function` takes one symbol if `form` is "plain", and else two. None if it is no pointwise function of them."""

    def run(*sums: Any) -> Any:
        return function(*(Symbol(each, is_input=True) for each in sums)).value

    try:
        if form == "plain":
            found = epilogue(lambda y: run(y))
        else:
            found = epilogue(lambda gate, up: run(gate, up), gated=True, interleaved=form == "interleaved")
    except Exception:  # the model's code raises what it will when a symbol lacks something
        return None
    return next((name for name, each in EPILOGUES.items() if each == found), activation_text("activation", found))


def gate_of(function: Callable[[Pair], Any]) -> str | None:
    """For a function of both projections' columns, in halves or interleaved."""
    halves = activation_of(lambda gate, up: function(Pair(gate, up, False)), "gated")
    return halves or activation_of(lambda gate, up: function(Pair(gate, up, True)), "interleaved")
