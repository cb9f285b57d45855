"""An epilogue as text, such as `plain(y, limit): limit * tanh(y / limit)`. docs/epilogues.md gives the grammar.

Python's parser reads it, but nothing in it is ever run: only the operators and functions below are understood.
"""

import ast
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, Error
from jitgemm.spec import math
from jitgemm.spec.expression import INPUT, Expression
from jitgemm.spec.tracing import expression_of, traced
from jitgemm.text import clipped, shown

MAX_TEXT = 16_384

# How many of the first parameters are sums.
FORMS = {"plain": 1, "gated": 2, "interleaved": 2}

_HEAD = re.compile(rf"\s*({'|'.join(FORMS)})\s*\(")

_BINARY = {"add": ast.Add, "subtract": ast.Sub, "multiply": ast.Mult, "divide": ast.Div}
_BINARY |= {"both": ast.BitAnd, "either": ast.BitOr}
_UNARY = {"negate": ast.USub, "invert": ast.Invert}
_COMPARISONS = {"less": ast.Lt, "less_equal": ast.LtE, "equal": ast.Eq}

_OPERATORS: dict[type, Callable[..., Any]] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.truediv, ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos}
_OPERATORS |= {ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Invert: operator.invert}
_OPERATORS |= {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_OPERATORS |= {ast.Eq: operator.eq, ast.NotEq: operator.ne}


class Definition(NamedTuple):
    form: str
    parameters: tuple[str, ...]
    defaults: tuple[float, ...]  # of the last parameters
    expression: Expression


def is_notation(text: str) -> bool:
    return bool(_HEAD.match(text))


def written(definition: Definition) -> str:
    """A value that is used twice gets a name, so the text is no longer than the expression."""
    form, parameters, defaults, expression = definition
    uses = Counter(at for node in expression for at in node.arguments)
    terms: list[ast.expr] = []
    statements: list[str] = []
    for at, node in enumerate(expression):
        if not node.arguments:
            terms.append(ast.Name(node.text) if node.operation == INPUT else ast.Constant(float(node.text)))
            continue
        operation, arguments = node.operation, [terms[each] for each in node.arguments]
        if operation in {**_BINARY, **_UNARY, **_COMPARISONS} and all(type(x) is ast.Constant for x in arguments):
            arguments[0] = ast.Call(ast.Name("number"), arguments[:1], [])  # or reading it would work it out in fp64
        term = _term(operation, arguments)
        if uses[at] > 1:
            name = f"t{len(statements)}"
            while name in parameters:
                name += "_"
            statements.append(f"{name} = {ast.unparse(term)}; ")
            term = ast.Name(name)
        terms.append(term)
    endings = [""] * (len(parameters) - len(defaults)) + [f"={ast.unparse(ast.Constant(each))}" for each in defaults]
    return f"{form}({', '.join(map(operator.add, parameters, endings))}): {''.join(statements)}{ast.unparse(terms[-1])}"


def _term(operation: str, arguments: list[ast.expr]) -> ast.expr:
    first, *rest = arguments
    if operation in _BINARY:
        return ast.BinOp(first, _BINARY[operation](), *rest)
    if operation in _UNARY:
        return ast.UnaryOp(_UNARY[operation](), first)
    if operation in _COMPARISONS:
        if type(first) is ast.Constant and operation == "equal":  # or Python would turn it round
            first = ast.Call(ast.Name("number"), [first], [])
        return ast.Compare(first, [_COMPARISONS[operation]()], rest)
    function, _, detail = operation.partition("_")
    if function == "round":
        return ast.Call(ast.Name("round_to"), [first, ast.Name(detail)], [])
    if function == "clamp":
        return ast.Call(ast.Name("clamp"), [first], [ast.keyword(detail, *rest)])
    return ast.Call(ast.Name(operation), arguments, [])


def read(text: str) -> Definition:
    if len(text) > MAX_TEXT:
        raise ArgumentError(f"an epilogue's text may have {MAX_TEXT:,} characters, and this has {len(text):,}")
    try:
        if "#" in text:  # with the lines joined, a comment would swallow those after it
            raise SyntaxError("it may not hold a comment")
        match ast.parse(f"def {' '.join(text.split())}").body:
            case [
                ast.FunctionDef(form, ast.arguments([], named, None, [], _, None, defaults), [*steps, ast.Expr(last)])
            ]:
                parameters = tuple(each.arg for each in named)
            case _:
                raise SyntaxError("it must be its parameters, a colon, and then its result")

        def run(*inputs: Any) -> Any:
            known = dict(zip(parameters, inputs, strict=True))
            for step in steps:
                match step:
                    case ast.Assign([ast.Name(name)], value):
                        known[name] = _value(value, known)
                    case _:
                        raise SyntaxError("each step before the result must be like t = y * y")
            return _value(last, known)

        numbers = tuple(float(_value(each, {})) for each in defaults)
        return Definition(form, parameters, numbers, expression_of(run, parameters))
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError, Error) as error:
        cause = getattr(error, "msg", None) or str(error) or "it is nested too deeply"
        raise ArgumentError(f"cannot read the epilogue {shown(text)}: {cause}") from None


def _value(term: ast.expr, known: Mapping[str, Any]) -> Any:
    match term:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.Name(name) if name in known:
            return known[name]
        case ast.UnaryOp(sign, only) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(only, known))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left, known), _value(right, known))
        case ast.Call(ast.Name("number"), [only], []):
            return traced(_value(only, known))
        case ast.Call(ast.Name("round_to"), [only, ast.Name(dtype) | ast.Constant(dtype)], []):
            return math.round_to(_value(only, known), dtype)
        case ast.Call(ast.Name(name), arguments, keywords) if name in math.__all__:
            named = {str(each.arg): _value(each.value, known) for each in keywords}
            return getattr(math, name)(*(_value(each, known) for each in arguments), **named)
    raise SyntaxError(f"{clipped(ast.unparse(term))} is not a parameter, a number, an operator or one of jitgemm.math")
