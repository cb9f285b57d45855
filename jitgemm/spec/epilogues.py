"""`Epilogue`, and the table of the built-in activations. An expression gives its CUDA, reference and slopes."""

import functools
import inspect
import numbers
from collections.abc import Callable
from math import pi, sqrt
from typing import Any, overload

from jitgemm.errors import ArgumentError, ArgumentTypeError, Error
from jitgemm.spec import checks, math, notation
from jitgemm.spec.basics import cached_property
from jitgemm.spec.expression import CONSTANT, INPUT, fold
from jitgemm.spec.notation import FORMS, Definition
from jitgemm.spec.operands import SLOTS
from jitgemm.spec.primitives import PRIMITIVES
from jitgemm.spec.tracing import Traced, applied, expression_of, point_to_the_mistake, traced
from jitgemm.text import clipped, printable, shown


class Epilogue:
    """A function of each result, as an expression. Made by `jitgemm.epilogue`, and passed as `activation`.

    `text` is its spelling in manifests, recordings and flags, which `activation` also takes.
    """

    def __init__(self, definition: Definition, title: str = "") -> None:
        self.form, self.parameters, defaults, self.expression = self._definition = definition
        self.sums, self.operands = self.parameters[: FORMS[self.form]], self.parameters[FORMS[self.form] :]
        if len(self.sums) < FORMS[self.form] or len(defaults) > len(self.operands):
            first = "one parameter, for the sum" if self.form == "plain" else "two parameters, for the gate and up"
            raise ArgumentError(f"it must begin with {first}, with no default")
        if len(self.operands) > len(SLOTS) or len(set(self.parameters)) < len(self.parameters):
            raise ArgumentError(f"it may have {len(SLOTS)} operands, each with a name of its own")
        self.defaults = dict(zip(self.operands[len(self.operands) - len(defaults) :], defaults, strict=True))
        # The operands that it reads, in the order of their first use, which is how a kernel has them.
        self.slots = tuple(
            node.text for node in self.expression if node.operation == INPUT and node.text not in self.sums
        )
        self.gated = self.form != "plain"
        self.text = notation.written(definition)
        if len(self.text) > notation.MAX_TEXT:
            raise ArgumentError(f"its text is over the limit of {notation.MAX_TEXT:,} characters; shorten its names")
        self.title = title or clipped(self.text)  # for messages

    def __repr__(self) -> str:
        return f"<Epilogue {self.text}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Epilogue) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return epilogue, (self.text,)

    def __call__(self, *values: Any, **named: Any) -> Traced:
        """Inside another epilogue, this one becomes a part of it."""
        given = self.defaults | dict(zip(self.parameters, values, strict=False)) | named
        if set(given) != set(self.parameters) or len(values) + len(named) > len(self.parameters):
            raise ArgumentTypeError(f"{self.title} takes {', '.join(self.parameters)}")
        if any(hasattr(each, "shape") for each in values if not isinstance(each, Traced | numbers.Real)):
            raise ArgumentTypeError(f"{self.title} does not take arrays; pass it to a GEMM as activation")
        parts = fold(
            self.expression, lambda x: traced(given[x.text] if x.operation == INPUT else float(x.text)), applied
        )
        return traced(parts[-1])

    @cached_property
    def anonymous(self) -> "Epilogue":
        """With the kernel's names for its parameters, so that all functions with this expression are one."""
        names = ("gate", "up") if self.gated else ("y",)
        renamed = dict(zip(self.sums + self.slots, names + SLOTS, strict=False))
        nodes = (x._replace(text=renamed[x.text]) if x.operation == INPUT else x for x in self.expression)
        return Epilogue(Definition(self.form, tuple(renamed.values()), (), tuple(nodes)))

    @cached_property
    def operations(self) -> list[str]:
        return [node.operation for node in self.expression if node.arguments]

    @cached_property
    def is_exact(self) -> bool:
        """Whether an int32 result can hold it."""
        constants = [float(node.text) for node in self.expression if node.operation == CONSTANT]
        is_whole = all(each.is_integer() and abs(each) < 2**31 for each in constants)
        return is_whole and all(PRIMITIVES[each].is_exact for each in self.operations)

    def is_precise(self, out_dtype: str) -> bool:
        """Whether it takes CUDA's own functions, as torch does: to match a model that rounds, or for a wide result."""
        return out_dtype not in ("bf16", "fp16") or any(each.startswith("round") for each in self.operations)

    def coarse_tanh(self, out_dtype: str) -> int | None:
        """The place of a tanh that needs only 11 bits: the result is bf16, and is no more than a multiple of it."""
        if out_dtype != "bf16" or self.is_precise(out_dtype) or self.operations.count("tanh") != 1:
            return None
        at = first = [node.operation for node in self.expression].index("tanh")
        while users := [place for place, node in enumerate(self.expression) for each in node.arguments if each == at]:
            if len(users) > 1 or self.expression[at := users[0]].operation not in ("multiply", "divide", "negate"):
                return None
        return first


Function = Callable[..., Any]


@overload
def epilogue(function: Function | str, /, *, gated: bool = ..., interleaved: bool = ...) -> Epilogue: ...
@overload
def epilogue(*, gated: bool = ..., interleaved: bool = ...) -> Callable[[Function], Epilogue]: ...
def epilogue(function: Function | str | None = None, /, *, gated: bool = False, interleaved: bool = False) -> Any:
    """A decorator that traces a function of each result, once, into an `Epilogue` to pass as `activation`.

    The first parameter is `alpha * a @ b + beta * c + bias`, unrounded. Any others are operands, which a call passes by
    name in `operands`. The function may use arithmetic, comparisons and `jitgemm.math`. An epilogue's text is read.

    Args:
        gated: The first two parameters are the product's first and second half of columns, and the result is one half.
        interleaved: Gated, with the gate in the even columns and the other factor in the odd ones.
    """
    if isinstance(function, str):
        return epilogue_of(function)
    form = (
        "interleaved"
        if checks.flag("interleaved", interleaved)
        else "gated"
        if checks.flag("gated", gated)
        else "plain"
    )
    return functools.partial(_traced, form=form) if function is None else _traced(function, form)


epilogue.__module__ = "jitgemm"  # pickles name the public place


def _traced(function: Function, form: str) -> Epilogue:
    if isinstance(function, Epilogue):
        return function if form == "plain" else Epilogue(function._definition._replace(form=form), function.title)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"epilogue takes a function written in Python, not {shown(function)}") from None
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("the epilogue", 1)
    declared, count = list(signature.parameters.values()), FORMS[form]
    parameters = declared[:count] + sorted(declared[count:], key=lambda each: each.default is not each.empty)
    try:
        for each in parameters:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise ArgumentTypeError(f"each parameter needs a name of its own, unlike {each}")
            if each.default is not each.empty and not isinstance(each.default, numbers.Real):
                raise ArgumentTypeError(f"a default must be a number, and {each.name}'s is {shown(each.default)}")
        names = tuple(each.name for each in parameters)
        positional = [each.name for each in declared if each.kind is not each.KEYWORD_ONLY]

        def call(*inputs: Traced) -> Any:
            named = dict(zip(names, inputs, strict=True))
            return function(*[named.pop(name) for name in positional], **named)

        defaults = tuple(float(each.default) for each in parameters if each.default is not each.empty)
        title = printable(f"{code.co_name if code else 'the epilogue'} ({file}, line {line})")
        if any(each.default is not each.empty for each in declared[:count]):
            raise ArgumentError("a parameter for a sum comes with no default")
        return Epilogue(Definition(form, names, defaults, expression_of(call, names)), title)
    except Error as error:
        point_to_the_mistake(error, file, line)
        raise


def _gelu(y: Traced) -> Any:
    return 0.5 * y * (1 + math.erf(y * sqrt(0.5)))


def _gelu_tanh(y: Traced) -> Any:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper, and keeps its accuracy far below zero."""
    factor = 2 * sqrt(2 / pi)
    return y * math.sigmoid(y * (y * y * (0.044715 * factor) + factor))


def _silu(y: Traced) -> Any:
    return y * math.sigmoid(y)


EPILOGUES = {
    "relu": epilogue(lambda y: math.maximum(y, 0)),
    "gelu": epilogue(_gelu),
    "gelu_tanh": epilogue(_gelu_tanh),
    "silu": epilogue(_silu),
    "swiglu": epilogue(lambda gate, up: _silu(gate) * up, gated=True),
    "geglu": epilogue(lambda gate, up: _gelu(gate) * up, gated=True),
    "geglu_tanh": epilogue(lambda gate, up: _gelu_tanh(gate) * up, gated=True),
}
for _name, _epilogue in EPILOGUES.items():
    _epilogue.title = _name


def epilogue_of(activation: Any) -> Epilogue:
    """For an `Epilogue`, its text, or the name of a built-in one."""
    if isinstance(activation, Epilogue):
        return activation
    if isinstance(activation, str) and (activation in EPILOGUES or notation.is_notation(activation)):
        return EPILOGUES.get(activation) or _read(activation)
    advice = "; decorate the function with @jitgemm.epilogue" * callable(activation)
    raise ArgumentError(
        f"activation must be one of {', '.join(map(repr, EPILOGUES))}, or an epilogue, not {shown(activation)}{advice}"
    )


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> Epilogue:
    definition = notation.read(text)
    try:
        return Epilogue(definition)
    except ArgumentError as error:
        raise ArgumentError(f"cannot read the epilogue {shown(text)}: {error}") from None


def activation_text(_: str, activation: Any) -> str:
    """An activation as a `Problem` holds it."""
    found = epilogue_of(activation)
    return activation if isinstance(activation, str) and activation in EPILOGUES else found.text


def is_gated(activation: Any) -> bool:
    return activation is not None and epilogue_of(activation).gated
