"""An epilogue as CUDA statements, for templates/common/activation.cuh.j2. They hold no text of a user's.

A large GEMM runs at the power limit, where each instruction for each result costs about 0.4% at a K of 4096, even if it
overlaps the next tile. So common patterns get functions of their own.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from jitgemm.spec.epilogues import Epilogue
from jitgemm.spec.expression import CONSTANT, INPUT, Node, depends_on
from jitgemm.spec.formats import epilogue_dtype
from jitgemm.spec.primitives import PRIMITIVES
from jitgemm.spec.traits import Traits

_OVERFLOWS_FP32 = 2.0**128 - 2.0**103

# The patterns' functions, and roughly their instructions.
_PATTERNS = {"divide_by_number": 1, "one_plus_tanh": 5, "one_plus_erf": 11, "gelu": 10, "coarse_tanh": 1}
_PRECISE_EXTRA = 10


def activation_constants(traits: Traits) -> dict[str, Any] | None:
    if not (epilogue := traits.epilogue):
        return None
    names: dict[int, str] = {}
    statements: list[str] = []
    for at, node in (nodes := _lowered(traits)).items():
        if node.arguments:
            call = f"math::{node.operation}({', '.join(names[each] for each in node.arguments)})"
            statements.append(f"t{len(statements)} = {call}")
        names[at] = f"t{len(statements) - 1}" if node.arguments else _leaf(node, epilogue_dtype(traits.out_dtype))
    return {
        "inputs": epilogue.anonymous.parameters,
        "operands": tuple(traits.slots),
        "arrays": {name: {"axes": kind.axes, "dtype": kind.dtype} for name, kind in traits.slots.items() if kind},
        "statements": statements,
        "result": names[max(nodes)],
        "primitives": sorted({node.operation for node in nodes.values() if node.arguments}),
        "precise": epilogue.is_precise(traits.out_dtype),
    }


@functools.cache
def instructions_of(traits: Traits) -> int:
    """Roughly, for each result."""
    if not traits.epilogue:
        return 0
    costs = {name: each.instructions for name, each in PRIMITIVES.items()} | _PATTERNS
    if traits.epilogue.is_precise(traits.out_dtype):
        costs |= {name: costs[name] + _PRECISE_EXTRA for name in ("exp", "tanh", "sigmoid")}
    return sum(costs.get(node.operation, 0) for node in _lowered(traits).values())


def _lowered(traits: Traits) -> dict[int, Node]:
    """The nodes that are left once the patterns are replaced, by their places."""
    assert traits.epilogue
    epilogue: Epilogue = traits.epilogue.anonymous
    nodes, is_quick = list(epilogue.expression), not epilogue.is_precise(traits.out_dtype)
    varies = depends_on(epilogue.expression, (*epilogue.sums, *(name for name, kind in traits.slots.items() if kind)))

    def beside(at: int, operation: str, number: float) -> Iterator[int]:
        """The other argument, if the node is this operation with this constant."""
        pairs = (nodes[at].arguments, nodes[at].arguments[::-1])[: 1 if operation == "divide_by_number" else 2]
        for other, constant in pairs if nodes[at].operation == operation else ():
            if nodes[constant].operation == CONSTANT and math.isclose(
                float(nodes[constant].text), number, rel_tol=2**-25
            ):
                yield other

    for at, (operation, arguments, _) in enumerate(epilogue.expression):
        if operation == "divide" and not varies[arguments[1]] and epilogue_dtype(traits.out_dtype) == "fp32":
            nodes[at] = Node("divide_by_number", arguments)
        for other in list(beside(at, "add", 1)) if is_quick else ():
            if nodes[other].operation in ("erf", "tanh"):
                nodes[at] = Node(f"one_plus_{nodes[other].operation}", nodes[other].arguments)
        for half, rest in (arguments, arguments[::-1]) if operation == "multiply" else ():
            if nodes[rest].operation == "one_plus_erf":
                (z,) = nodes[rest].arguments
                scaled = {*beside(z, "multiply", math.sqrt(0.5)), *beside(z, "divide_by_number", math.sqrt(2))}
                for y in scaled.intersection(beside(half, "multiply", 0.5)):
                    nodes[at] = Node("gelu", (y,))
    if (tanh := epilogue.coarse_tanh(traits.out_dtype)) is not None:
        nodes[tanh] = nodes[tanh]._replace(operation="coarse_tanh")

    needed = {len(nodes) - 1}
    for at in reversed(range(len(nodes))):
        needed.update(nodes[at].arguments * (at in needed))
    return {at: nodes[at] for at in sorted(needed)}


def _leaf(node: Node, dtype: str) -> str:
    if node.operation == INPUT:
        return node.text
    if math.isnan(number := float(node.text)):
        return "Value(__uint_as_float(0x7fffffff))"
    if abs(number) >= (math.inf if dtype == "fp64" else _OVERFLOWS_FP32):
        return f"Value({'-' * (number < 0)}__uint_as_float(0x7f800000))"
    return f"Value({number!r})"
