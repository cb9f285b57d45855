"""What a kernel compiles in about an epilogue's operands: for each array, what it varies along, and its dtype."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.epilogues import EPILOGUES, Epilogue, epilogue_of
from jitgemm.spec.formats import TERM_DTYPES, Shape, dtype_name
from jitgemm.spec.operands import SLOTS
from jitgemm.text import clipped, shown

# The axes of one matrix that an array of each kind varies along. Any of them may also differ by matrix or group.
KINDS = {"group": "", "row": "m", "column": "n", "element": "mn"}
_NUMBER = "number"


class Kind(NamedTuple):
    per: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.per}:{self.dtype}"

    @property
    def axes(self) -> str:
        return KINDS[self.per]


def kind_of(shape: Shape, dtype: str, is_stacked: bool) -> Kind:
    """From its rank and its last size alone, so that a call with one row needs the same kernels as any other.

    Where groups' rows are stacked, a third dimension counts the groups.
    """
    by_row = len(shape) > 1 and not (is_stacked and len(shape) == 3)
    axes = "m" * by_row + "n" * (shape[-1:] not in ((), (1,)))
    return Kind(next(name for name, each in KINDS.items() if each == axes), dtype)


def kinds_text(name: str, value: Any) -> str | None:
    """As a `Problem` holds them, from a mapping or from text such as "gain=column:bf16,limit=number"."""
    if isinstance(value, str):
        pairs = [each.partition("=")[::2] for each in value.split(",", len(SLOTS)) if each.strip()]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise ArgumentTypeError(
            f"{name} must map names to kinds, such as {{'gain': 'column:bf16'}}, not {shown(value)}"
        )
    kinds = {}
    for operand, kind in pairs:
        per, _, dtype = (part.strip().lower() for part in kind.partition(":")) if isinstance(kind, str) else ("",) * 3
        is_known = per in KINDS if dtype else per == _NUMBER
        if not (isinstance(operand, str) and (operand := operand.strip()).isidentifier() and is_known):
            raise ArgumentError(
                f"in a problem's {name}, each is a name and its kind: {_NUMBER}, or one of {', '.join(KINDS)} with a "
                f"dtype, as in gain=column:bf16; not {shown(operand)} and {shown(kind)}"
            )
        if operand in kinds:
            raise ArgumentError(f"{name} has {clipped(operand)} twice; keep one")
        kinds[operand] = dtype and Kind(per, dtype_name(f"the dtype of {clipped(operand)}", dtype))
    return ",".join(f"{operand}={kind}" for operand, kind in sorted(kinds.items()) if kind) or None


@functools.lru_cache(maxsize=1024)
def kinds_in(text: str | None) -> dict[str, Kind]:
    """The arrays, by name. Any other operand is a number."""
    pairs = (each.split("=") for each in text.split(",")) if text else ()
    return {name: Kind(*kind.split(":")) for name, kind in pairs}


def check_names(epilogue: Epilogue | None, given: Collection[Any]) -> None:
    if given and not (epilogue and epilogue.operands):
        owner = f"{epilogue.title} takes none" if epilogue else "there is no activation to take them"
        raise ArgumentError(f"operands are given, but {owner}; make them parameters of a @jitgemm.epilogue")
    for name in given if epilogue else ():
        if epilogue and name not in epilogue.operands:
            known = ", ".join(map(clipped, epilogue.operands))
            raise ArgumentError(f"{epilogue.title} has no operand {shown(name)}; its operands are {known}")


def check_dtypes(kinds: Mapping[str, Kind], arithmetic: str) -> None:
    allowed = list(dict.fromkeys((*TERM_DTYPES[arithmetic], "int32", "int8")))
    for name, kind in kinds.items():
        if kind.dtype not in allowed:
            raise ArgumentTypeError(
                f"the operand {clipped(name)} is {kind.dtype}, but this result's epilogue is in {arithmetic} and takes "
                f"{' or '.join(allowed)}; convert it"
            )


@functools.lru_cache(maxsize=1024)
def anonymous(activation: str | None, operands: str | None) -> tuple[str | None, str | None]:
    """The two fields as a kernel has them, with none of the user's names."""
    if activation is None:
        return None, None
    epilogue, kinds = epilogue_of(activation), kinds_in(operands)
    built_in = (name for name, each in EPILOGUES.items() if each == epilogue.anonymous)
    slots = {slot: str(kinds[name]) for slot, name in zip(SLOTS, epilogue.slots, strict=False) if name in kinds}
    return next(built_in, epilogue.anonymous.text), kinds_text("operands", slots)
