"""What a bundle may hold."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jitgemm.jit.cache import entry, tuned, verdicts
from jitgemm.jit.cache.folder import ENTRY_NAME, Folder, decode_as

VERSION = 1
HEADER_NAME = "jitgemm-bundle.json"

MAX_MEMBERS = 100_000
MAX_BYTES = 4 * 10**9  # of the members together, unpacked
MAX_EXPANSION = 100  # cubins deflate to about a fifth
MAX_HEADER_BYTES = 1 << 16
MAX_INDEX_BYTES = 16 << 20


class Kind(NamedTuple):
    """A kind of member. A member's name in the bundle is its path below the cache's root."""

    label: str  # its key in reports
    pattern: re.Pattern[str]  # matches the whole name, and nothing that could lead out of the root
    max_bytes: int
    names_in: Callable[[Folder], list[str]]
    verify: Callable[[str, bytes], object]  # takes a name and its content, and raises `DamagedEntry`


KERNELS = Kind("kernels", ENTRY_NAME, entry.MAX_BYTES, Folder.names, decode_as)
TUNED = Kind("tuned", tuned.NAME, tuned.MAX_BYTES, tuned.names_in, tuned.decode_as)
VERDICTS = Kind("verdicts", verdicts.NAME, verdicts.MAX_BYTES, verdicts.names_in, verdicts.decode_as)
KINDS = (KERNELS, TUNED, VERDICTS)


def kind_of(name: str) -> Kind | None:
    return next((kind for kind in KINDS if kind.pattern.fullmatch(name)), None)
