"""Reading users' files, and saying where in them a mistake lies."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jitgemm import forks
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.text import clipped, printable, shown

MAX_FILE_BYTES = 16 << 20
MAX_DEPTH = 32
_MAX_BITS = 256


@contextlib.contextmanager
def within(place: object) -> Iterator[None]:
    """Puts `place` before the message of any error about bad input."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        error.args = (f"{printable(str(place))}: {error}" if place else str(error),)
        raise


@forks.postponed()  # Python imports a codec on first use
def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read it: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ArgumentError(f"it is over {MAX_FILE_BYTES >> 20} MB, the limit for a manifest, recording or config.json")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"it is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if not text.strip():
        raise ArgumentError("it is empty")
    return text


def parsed(text: str, language: str = "JSON", loads: Callable[[str], Any] = json.loads) -> Any:
    try:
        document = loads(text)
    except (ValueError, RecursionError) as error:
        reason, _, place = str(error).rpartition(" (at ")  # the first may quote a key of any length
        raise ArgumentError(
            f"it is not valid {language}: {f'{clipped(reason)} (at ' if reason else ''}{place}"
        ) from None
    level = [document]
    for _ in range(MAX_DEPTH):
        if any(isinstance(each, int) and each.bit_length() > _MAX_BITS for each in level):
            raise ArgumentError(f"it holds a number of more than {_MAX_BITS} bits")
        nests = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for nest in nests for inner in nest]):
            return document
    raise ArgumentError(f"its values are nested more than {MAX_DEPTH} deep")


def check_version(version: Any, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ArgumentError(f"the format's version must be a whole number such as {newest}, not {shown(version)}")
    if version > newest:
        raise ArgumentError(f"its format is version {version}, but this release reads up to {newest}; upgrade jitgemm")
