"""An epilogue as CUDA statements, for templates/common/activation.cuh.j2. They hold no text of a user's."""

import math
from collections.abc import Collection
from typing import Any

from jitgemm.spec.epilogues import Epilogue
from jitgemm.spec.expression import CONSTANT, INPUT, Node, depends_on
from jitgemm.spec.formats import epilogue_dtype
from jitgemm.spec.problem import Traits

_ONE = Node(CONSTANT, text="1.0")
_OVERFLOWS_FP32 = 2.0**128 - 2.0**103


def activation_constants(traits: Traits) -> dict[str, Any] | None:
    if not (epilogue := traits.epilogue):
        return None
    epilogue, slots = epilogue.anonymous, traits.slots
    arrays = {name: {"axes": kind.axes, "dtype": kind.dtype} for name, kind in slots.items() if kind}
    statements, result, used = _cuda(epilogue, arrays, traits.out_dtype)
    return {
        "inputs": epilogue.parameters,
        "operands": tuple(slots),
        "arrays": arrays,
        "statements": statements,
        "result": result,
        "primitives": sorted(used),
        "precise": epilogue.is_precise(traits.out_dtype),
    }


def _cuda(epilogue: Epilogue, arrays: Collection[str], out_dtype: str) -> tuple[list[str], str, set[str]]:
    """The statements, the result, and the functions that they call."""
    nodes, dtype = _with_quick_forms(epilogue, arrays, out_dtype), epilogue_dtype(out_dtype)
    needed = {len(nodes) - 1}
    for at in reversed(range(len(nodes))):
        needed.update(nodes[at].arguments * (at in needed))
    names: dict[int, str] = {}
    statements: list[str] = []
    for at in sorted(needed):
        if (node := nodes[at]).arguments:
            call = f"math::{node.operation}({', '.join(names[each] for each in node.arguments)})"
            statements.append(f"t{len(statements)} = {call}")
        names[at] = f"t{len(statements) - 1}" if node.arguments else _leaf(node, dtype)
    return statements, names[len(nodes) - 1], {nodes[at].operation for at in needed if nodes[at].arguments}


def _with_quick_forms(epilogue: Epilogue, arrays: Collection[str], out_dtype: str) -> list[Node]:
    """Every instruction here is spent while the tensor cores wait, so common patterns get functions of their own."""
    nodes, is_quick = list(epilogue.expression), not epilogue.is_precise(out_dtype)
    varies = depends_on(epilogue.expression, (*epilogue.sums, *arrays))
    for at, (operation, arguments, _) in enumerate(epilogue.expression):
        if operation == "divide" and not varies[arguments[1]] and epilogue_dtype(out_dtype) == "fp32":
            nodes[at] = Node("divide_by_number", arguments)
        elif operation == "add" and is_quick:
            for one, other in (arguments, arguments[::-1]):
                if nodes[one] == _ONE and nodes[other].operation in ("erf", "tanh"):
                    nodes[at] = Node(f"one_plus_{nodes[other].operation}", nodes[other].arguments)
    return nodes


def _leaf(node: Node, dtype: str) -> str:
    if node.operation == INPUT:
        return node.text
    if math.isnan(number := float(node.text)):
        return "Value(__uint_as_float(0x7fffffff))"
    if abs(number) >= (math.inf if dtype == "fp64" else _OVERFLOWS_FP32):
        return f"Value({'-' * (number < 0)}__uint_as_float(0x7f800000))"
    return f"Value({number!r})"
