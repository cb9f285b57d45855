"""Reading users' files, and saying where in them a mistake lies."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jitgemm.spec.errors import ArgumentError, ArgumentTypeError

MAX_FILE_BYTES = 16 << 20

# Not left to the utf-8-sig codec, which Python imports on first use, at a time when another thread may fork.
BYTE_ORDER_MARK = "\ufeff"


@contextlib.contextmanager
def within(place: object) -> Iterator[None]:
    """Puts `place` before the message of any error about bad input."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        error.args = (f"{place}: {error}" if place else str(error),)
        raise


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read it: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ArgumentError(f"it is over {MAX_FILE_BYTES >> 20} MB, the limit for a manifest, recording or config.json")
    try:
        text = data.decode().removeprefix(BYTE_ORDER_MARK)
    except UnicodeDecodeError as error:
        raise ArgumentError(f"it is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if not text.strip():
        raise ArgumentError("it is empty")
    return text


def parsed(text: str, language: str = "JSON", loads: Callable[[str], Any] = json.loads) -> Any:
    try:
        return loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"it is not valid {language}: {error}") from None


def check_version(version: Any, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ArgumentError(f"the format's version must be a whole number such as {newest}, not {version!r}")
    if version > newest:
        raise ArgumentError(f"its format is version {version}, but this release reads up to {newest}; upgrade jitgemm")
