"""Matches a call's `operands` with its epilogue's parameters, and checks that the arrays fit the result."""

import numbers
from collections.abc import Mapping
from typing import Any

from jitgemm.arrays.view import View
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import operand_kinds
from jitgemm.spec.epilogues import epilogue_of
from jitgemm.spec.formats import Shape
from jitgemm.spec.operands import SLOTS
from jitgemm.text import clipped, shown


def slot_names(activation: Any) -> dict[str, str]:
    """The parameter that each slot holds."""
    return {} if activation is None else dict(zip(SLOTS, epilogue_of(activation).slots, strict=False))


def name_of(array: str, activation: Any) -> str:
    """For messages, which know an epilogue's operand by its parameter and not by its slot."""
    return f"the operand {clipped(slot_names(activation)[array])}" if array in SLOTS else array


def by_slot(activation: Any, operands: Any) -> dict[str, Any]:
    """Each operand that the epilogue reads, or its default."""
    epilogue = None if activation is None else epilogue_of(activation)
    if operands is None and not (epilogue and epilogue.operands):
        return {}
    if not isinstance(operands := {} if operands is None else operands, Mapping):
        raise ArgumentTypeError(f"operands must map names to numbers and arrays, not {shown(operands)}")
    operand_kinds.check_names(epilogue, operands)
    if not epilogue:
        return {}
    values = {**epilogue.defaults, **operands}
    if missing := [name for name in epilogue.operands if values.get(name) is None]:
        raise ArgumentError(
            f"{epilogue.title} needs a number or an array for {', '.join(map(clipped, missing))}; pass it as in "
            f"operands={{{shown(missing[0])}: ...}}"
        )
    return dict(zip(SLOTS, map(values.get, epilogue.slots), strict=False))


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def kinds_of(views: Mapping[str, View], activation: Any, result: Shape, stacked_groups: int | None) -> str | None:
    """The problem's `operands`. Groups whose rows are stacked in `result` may each have a vector or a value."""
    kinds = {}
    for slot, name in slot_names(activation).items():
        if not (view := views.get(slot)):
            continue
        by_group = None if stacked_groups is None else (stacked_groups, 1, result[-1])
        if not (broadcasts(view.shape, result) or (by_group and broadcasts(view.shape, by_group))):
            hint = f", or for each group to {list(by_group)}" if by_group else ""
            if len(result) > 1 and view.shape == result[:-1]:
                hint += "; for a value in each row, add a last dimension of 1"
            raise ArgumentError(
                f"{view.name} of {epilogue_of(activation).title} has shape {list(view.shape)}, but must broadcast to "
                f"the result's shape {list(result)}{hint}"
            )
        kinds[name] = str(operand_kinds.kind_of(view.shape, view.dtype, stacked_groups is not None))
    return operand_kinds.kinds_text("operands", kinds)


def broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(x in (1, y) for x, y in zip(shape[::-1], to[::-1], strict=False))
