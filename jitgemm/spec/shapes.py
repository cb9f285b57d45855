"""Shapes as text, such as 1-16384x4096x4096, and ranges of M."""

import re
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.spec.traits import MAX_EXTENT
from jitgemm.text import clipped, shown

EVERY_M = range(1, MAX_EXTENT + 1)

_NUMBER = r"\s*([0-9]{1,40})\s*"
_TIMES = "[x\N{MULTIPLICATION SIGN}]"
# A call with K = 0 still needs a kernel, for its epilogue, and `quantize` has no N. That is spelled out, since a 0 is
# most often a mistake.
_SIZE = rf"(?:{_NUMBER}|\s*empty\s*)"
_SHAPE = rf"(?:\s*all\s*|{_NUMBER}(?:[-\u2013]{_NUMBER})?){_TIMES}{_SIZE}{_TIMES}{_SIZE}"


class Shape(NamedTuple):
    ms: range
    n: int
    k: int

    def __str__(self) -> str:
        ms = "all" if self.ms == EVERY_M else self.ms[0] if len(self.ms) == 1 else f"{self.ms[0]}-{self.ms[-1]}"
        return f"{ms}x{self.n or 'empty'}x{self.k or 'empty'}"


def is_shape(text: str) -> bool:
    return bool(re.fullmatch(_SHAPE, text.lower()))


def parse_shape(text: Any, name: str = "--shape") -> Shape:
    match = re.fullmatch(_SHAPE, text.lower()) if isinstance(text, str) else None
    if not match:
        raise ArgumentError(
            f"{name} must be MxNxK, such as 16x4096x4096, 1-16384x4096x4096 or allx4096x4096, not {shown(text)}"
        )
    numbers = (match[1] or 1, match[2] or match[1] or MAX_EXTENT, match[3], match[4])
    first, last, n, k = (
        checks.integer(f"{letter} in {name}", int(number), 1, MAX_EXTENT) if number else 0
        for letter, number in zip("MMNK", numbers, strict=True)
    )
    if first > last:
        raise ArgumentError(f"the range of M in {name} {clipped(text)} runs backwards")
    return Shape(range(first, last + 1), n, k)


def parse_extents(text: str, name: str) -> tuple[int, ...]:
    if not re.fullmatch(f"{_NUMBER}(?:{_TIMES}{_NUMBER})*", text.lower()):
        raise ArgumentError(f"{name} must be whole numbers joined by x, not {shown(text)}")
    return tuple(int(part) for part in re.split(_TIMES, text.lower()))


def range_of_m(m: Any) -> range:
    """The `m` argument as an ascending range. It leaves out 0, which needs no kernel."""
    if isinstance(m, str) and m == "all":
        return EVERY_M
    if not isinstance(m, range):
        raise ArgumentTypeError(f"m must be a range, such as range(1, 257), or 'all', not {shown(m)}")
    ascending = m if m.step > 0 else m[::-1]
    if not ascending or ascending[0] < 0 or not 0 < ascending[-1] <= MAX_EXTENT:
        raise ArgumentError(f"m must hold sizes from 1 to {MAX_EXTENT}, not {shown(m)}; for every M, pass 'all'")
    return ascending[1:] if ascending[0] == 0 else ascending
