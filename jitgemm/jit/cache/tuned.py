"""The files that hold tuning results. docs/tuning.md gives the format.

Each is named after its content and never changes, so tuners and imports add to a folder without a lock or a merge.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from jitgemm.jit.cache import pruning
from jitgemm.jit.cache.entry import DamagedEntry, NewerFormat
from jitgemm.jit.cache.folder import Folder, listing

VERSION = 1
MARK = "jitgemm_tuning"
MAX_BYTES = 1 << 16

_TOP = "tuned"
GPU = re.compile(r"[a-z0-9-]{1,64}\.sm_[0-9]{2,3}a?-[0-9]{1,4}")
NAME = re.compile(rf"{_TOP}/{GPU.pattern}/[0-9mnkx]{{5,32}}-[0-9a-f]{{16}}\.json")


def gpus_in(folder: Folder, top: str = _TOP) -> list[str]:
    """Raises `OSError`."""
    return list(filter(GPU.fullmatch, listing(folder.root / top)))


def names_in(folder: Folder, gpu: str | None = None, sizes: str = "") -> list[str]:
    """Of all results, whole or not, or of those for one GPU and one set of compiled-in sizes. Raises `OSError`."""
    return [
        name
        for each in ([gpu] if gpu else gpus_in(folder))
        for item in listing(folder.root / _TOP / each)
        if item.startswith(sizes and f"{sizes}-") and NAME.fullmatch(name := f"{_TOP}/{each}/{item}")
    ]


def card_in(name: str) -> str:
    return name.split("/")[1].partition(".")[0]


def write(folder: Folder, gpu: str, sizes: str, content: dict[str, Any]) -> str:
    """Returns the file's name. Raises `OSError`."""
    content = {MARK: VERSION, **content}
    name = f"{_TOP}/{gpu}/{sizes}-{_digest(content)}.json"
    folder.write(name, f"{json.dumps(content, indent=2)}\n".encode())
    return name


def decode_as(name: str, data: bytes) -> dict[str, Any]:
    """Raises `DamagedEntry` unless `data` is the whole result that belongs under `name`."""
    content = versioned_json(data, MARK, VERSION, MAX_BYTES, "tuning result")
    if not name.endswith(f"-{_digest(content)}.json"):
        raise DamagedEntry("its content does not match its name")
    return content


def versioned_json(data: bytes, mark: str, newest: int, max_bytes: int, kind: str) -> dict[str, Any]:
    """An object whose field `mark` holds a version that this release reads. Raises `DamagedEntry`."""
    try:
        content = json.loads(data) if len(data) <= max_bytes else None
    except (ValueError, RecursionError):
        raise DamagedEntry("it is not valid JSON") from None
    if not isinstance(content, dict) or type(version := content.get(mark)) is not int:
        raise DamagedEntry(f"it is not a {kind}")
    if version > newest:
        raise NewerFormat(f"its format is version {version}, but this release reads up to {newest}; upgrade jitgemm")
    return content


def clear(root: Path, *, dry_run: bool = False) -> int:
    """Deletes every result that is reached through no symbolic link, and counts them. Raises `OSError`."""
    names = [name for name in names_in(Folder(root)) if pruning.is_behind_no_link(root, name)]
    for name in [] if dry_run else names:
        pruning.remove(root, name)
    return len(names)


def _digest(content: dict[str, Any]) -> str:
    """Of the values rather than the bytes, which a checkout or a formatter may change."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
