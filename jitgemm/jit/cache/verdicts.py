"""The files that say whether a gated family passed the self-test. docs/blackwell.md gives the format."""

import json
import re
from typing import Any

from jitgemm.jit.cache import tuned
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.jit.cache.folder import Folder, listing

VERSION = 1
MARK = "jitgemm_selftest"
MAX_BYTES = 1 << 12

TOP = "selftest"
NAME = re.compile(rf"{TOP}/{tuned.GPU.pattern}/[a-z0-9]{{1,32}}-[0-9a-f]{{16}}\.json")


def name_of(gpu: Any, family: Any, sources: Any) -> str:
    return f"{TOP}/{gpu}/{family}-{sources}.json"


def names_in(folder: Folder) -> list[str]:
    """Of all verdicts, whole or not. Raises `OSError`."""
    names = (f"{TOP}/{gpu}/{item}" for gpu in tuned.gpus_in(folder, TOP) for item in listing(folder.root / TOP / gpu))
    return list(filter(NAME.fullmatch, names))


def write(folder: Folder, gpu: str, family: str, sources: str, passed: bool) -> None:
    """Raises `OSError`."""
    content = {MARK: VERSION, "gpu": gpu, "family": family, "sources": sources, "passed": passed}
    folder.write(name_of(gpu, family, sources), f"{json.dumps(content, indent=2)}\n".encode())


def decode_as(name: str, data: bytes) -> bool:
    """Whether it is a pass. Raises `DamagedEntry` unless `data` is the whole verdict that belongs under `name`."""
    content = tuned.versioned_json(data, MARK, VERSION, MAX_BYTES, "self-test verdict")
    passed = content.get("passed")
    if name != name_of(*map(content.get, ("gpu", "family", "sources"))) or not isinstance(passed, bool):
        raise DamagedEntry("its content does not match its name")
    return passed
