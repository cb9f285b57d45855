"""Small things that the standard library lacks."""

import contextlib
import functools
from typing import TypeVar

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):
    """Without the lock that Python 3.11 gives it, which all instances share and a forked child could inherit held."""

    lock = property(lambda _: contextlib.nullcontext(), lambda *_: None)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
