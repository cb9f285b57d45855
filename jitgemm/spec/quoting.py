"""Users' text and values, made short and safe for a message or a terminal."""

import reprlib
from typing import Any

_WIDTH = 100


class _Repr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() <= 256 else f"a number of {x.bit_length():,} bits"


_repr = _Repr()
_repr.maxlevel, _repr.maxstring, _repr.maxother = 2, _WIDTH, _WIDTH


def shown(value: Any) -> str:
    """`repr`, in part of one line."""
    return clipped(_repr.repr(value))


def clipped(text: str) -> str:
    return printable(text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}...")


def printable(text: str) -> str:
    """With control characters, which a terminal would obey, written as escapes."""
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
