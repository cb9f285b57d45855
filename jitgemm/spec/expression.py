"""Elementwise expressions as data, from which come values and derivatives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jitgemm.spec.primitives import PRIMITIVES

INPUT, CONSTANT = "input", "constant"


class Node(NamedTuple):
    operation: str  # a primitive's name, INPUT or CONSTANT
    arguments: tuple[int, ...] = ()  # the places of earlier nodes
    text: str = ""  # an input's name or a constant's digits, since as numbers 0.0 and -0.0 would count as equal


# No two nodes are equal, and the last one is the result.
Expression = tuple[Node, ...]


def fold(expression: Expression, leaf: Callable[[Node], Any], apply: Callable[..., Any]) -> list[Any]:
    """Something for every node: `leaf(node)`, or `apply(operation, *those of its arguments)`."""
    found: list[Any] = []
    for node in expression:
        found.append(apply(node.operation, *(found[at] for at in node.arguments)) if node.arguments else leaf(node))
    return found


def values_of(expression: Expression, xp: Any, inputs: Mapping[str, Any]) -> list[Any]:
    """Every node's, in arrays of the library `xp`. Its `constant` makes one of a number."""
    return fold(
        expression,
        lambda node: inputs[node.text] if node.operation == INPUT else xp.constant(float(node.text)),
        lambda operation, *arguments: PRIMITIVES[operation].evaluate(xp, *arguments),
    )


def depends_on(expression: Expression, inputs: Sequence[str]) -> list[bool]:
    """For every node, whether it reads any of these."""
    return fold(expression, lambda node: node.operation == INPUT and node.text in inputs, lambda _, *each: any(each))


def gradients(
    expression: Expression, xp: Any, inputs: Mapping[str, Any], grad: Any, wanted: Sequence[str]
) -> dict[str, Any]:
    """The chain rule, from the result's gradient back to each wanted input that has one."""
    values, matters = values_of(expression, xp, inputs), depends_on(expression, wanted)
    grads = {len(expression) - 1: grad}
    for at, node in reversed(list(enumerate(expression))):
        if not (node.arguments and matters[at] and at in grads):
            continue
        above, arguments = grads.pop(at), [values[each] for each in node.arguments]
        for each, slope in zip(
            node.arguments, PRIMITIVES[node.operation].slopes(xp, values[at], *arguments), strict=False
        ):
            if slope is not None and matters[each]:
                part = above if type(slope) is int and slope == 1 else above * slope
                if node.operation == "where":  # the branch that is not taken gets 0, even of an infinite gradient
                    part = xp.where(slope != 0, part, 0)
                grads[each] = grads[each] + part if each in grads else part
    return {expression[at].text: each for at, each in grads.items() if matters[at]}
