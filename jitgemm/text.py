"""Values as people write and read them. Users' text is made short and safe for a message or a terminal."""

import re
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


_PREFIXES = "KMGT"
_SIZE = re.compile(rf"([0-9]{{1,18}})(?:\.([0-9]{{1,9}}))? *(?:([{_PREFIXES}])(I?))?B?")


def parse_size(text: str) -> int | None:
    """`2GB` and `2G` are powers of 1000, and `2GiB` and `2Gi` of 1024. None if `text` is no size."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match or (match[2] and not match[3]):
        return None
    whole, fraction, prefix, binary = match.groups("")
    unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
    return int(int(whole + fraction) * unit // 10 ** len(fraction))


def format_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES))
    return f"{size / 1000**power:.4g} {('', *_PREFIXES)[power]}B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def times(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
