"""An epilogue as CUDA statements, for templates/common/activation.cuh.j2. They hold no text of a user's."""

import math
from collections.abc import Collection
from typing import Any

from jitgemm.spec.epilogues import Epilogue
from jitgemm.spec.expression import INPUT, Node, depends_on
from jitgemm.spec.formats import epilogue_dtype
from jitgemm.spec.problem import Traits

_OVERFLOWS_FP32 = 2.0**128 - 2.0**103


def activation_constants(traits: Traits) -> dict[str, Any] | None:
    if not (epilogue := traits.epilogue):
        return None
    epilogue, slots = epilogue.anonymous, traits.slots
    arrays = {name: {"axes": kind.axes, "dtype": kind.dtype} for name, kind in slots.items() if kind}
    statements, result, used = _cuda(epilogue, arrays, epilogue_dtype(traits.out_dtype))
    return {
        "inputs": epilogue.parameters,
        "operands": tuple(slots),
        "arrays": arrays,
        "statements": statements,
        "result": result,
        "primitives": sorted(used),
        "precise": epilogue.is_precise(traits.out_dtype),
    }


def _cuda(epilogue: Epilogue, arrays: Collection[str], dtype: str) -> tuple[list[str], str, set[str]]:
    varies = depends_on(epilogue.expression, (*epilogue.sums, *arrays))
    names: list[str] = []
    statements: list[str] = []
    used = set()
    for node in epilogue.expression:
        if not node.arguments:
            names.append(_leaf(node, dtype))
            continue
        is_by_number = node.operation == "divide" and not varies[node.arguments[1]] and dtype == "fp32"
        used.add(function := "divide_by_number" if is_by_number else node.operation)
        call = f"math::{function}({', '.join(names[at] for at in node.arguments)})"
        names.append(f"t{len(statements)}")
        statements.append(f"{names[-1]} = {call}")
    return statements, names[-1], used


def _leaf(node: Node, dtype: str) -> str:
    if node.operation == INPUT:
        return node.text
    if math.isnan(number := float(node.text)):
        return "Value(__uint_as_float(0x7fffffff))"
    if abs(number) >= (math.inf if dtype == "fp64" else _OVERFLOWS_FP32):
        return f"Value({'-' * (number < 0)}__uint_as_float(0x7f800000))"
    return f"Value({number!r})"
