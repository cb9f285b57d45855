"""Argument checks, so that one mistake gets one wording everywhere."""

import difflib
import operator
from collections.abc import Collection, Iterable
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.text import shown


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be an integer, not {shown(value)}")
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {shown(number)}")
    if most is not None and number > most:
        raise ArgumentError(f"{name} must be at most {most}, not {shown(number)}")
    return number


def integers(name: str, value: Any, parts: str, most: int, least: int = 1) -> tuple[int, ...]:
    """A tuple of integers, one for each letter of `parts`."""
    if not isinstance(value, (tuple, list)) or len(value) != len(parts):
        raise ArgumentTypeError(f"{name} must be {len(parts)} integers ({', '.join(parts)}), not {shown(value)}")
    return tuple(integer(f"{name}'s {part}", item, least, most) for part, item in zip(parts, value, strict=True))


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {shown(value)}")
    return value


def flag(name: str, value: Any) -> bool:
    if type(value).__name__ not in ("bool", "bool_", "int") or value not in (True, False):
        raise ArgumentTypeError(f"{name} must be True or False, not {shown(value)}")
    return bool(value)


def names(given: Iterable[str], known: Collection[str], complaint: str = "there is no field named") -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name[:100], known, 1)
            advice = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(known)}"
            raise ArgumentError(f"{complaint} {shown(name)}; {advice}")


def keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    """In Python's own words, and as a `TypeError`."""
    try:
        names(given, known, f"{function}() got an unexpected keyword argument")
    except ArgumentError as error:
        raise ArgumentTypeError(str(error).replace("the fields are", "the keywords are")) from None
