"""Recordings: a line of JSON for each kind of call that a run made. docs/warming.md gives the format."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from jitgemm.errors import ArgumentError
from jitgemm.process import log
from jitgemm.spec.documents import check_version, parsed, within
from jitgemm.spec.request import Request, request_from, written

FORMAT_VERSION = 1

# Every line carries the version under this key, so recordings can be joined and appended to by any release.
MARK = "jitgemm_recording"


class TornLine(ArgumentError):
    """Its writer was killed, or its disk was full."""


def is_recording(text: str) -> bool:
    return f'"{MARK}"' in text


def line_of(request: Request) -> str:
    return json.dumps({MARK: FORMAT_VERSION, **written(request)})


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """With their numbers. One that was written straight after a torn one is set apart from it.

    Files that were joined may each have begun with a byte order mark.
    """
    for number, line in enumerate(text.splitlines(), 1):
        yield from (
            (number, part)
            for part in re.split(f'(?={{"{MARK}")', line.replace("\N{BYTE ORDER MARK}", ""))
            if part.strip()
        )


def request_in(line: str) -> Request:
    try:
        fields = parsed(line)
    except ArgumentError:
        # After a crash, a file system may leave zeros where the line was to be.
        if line.lstrip().startswith(("{", "\0")) and not line.rstrip().endswith("}"):
            raise TornLine("it was cut short") from None
        raise
    if not isinstance(fields, dict) or MARK not in fields:
        raise ArgumentError(f'it must be a JSON object with "{MARK}" in it, as JITGEMM_RECORD writes them')
    check_version(fields.pop(MARK), FORMAT_VERSION)
    return request_from(fields)


def requests_in(text: str, path: Path) -> Iterator[Request]:
    whole, seen = 0, set()
    for number, line in lines_of(text):
        if line in seen:  # as when many hosts' files are joined
            continue
        seen.add(line)
        try:
            with within(f"line {number}"):
                request = request_in(line)
        except TornLine as error:
            log.warning("%s: %s, and is skipped", path, error)
        else:
            whole += 1
            yield request._replace(name=f"{path.name} line {number}", recording=path)
    if not whole:
        raise ArgumentError("it holds no whole line; record again")
