"""Deletes jitgemm's own files from a cache folder, and nothing else.

A file is its own if it is a regular file, has the name of an entry or a draft, and is reached from the root through no
symbolic link.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple

from jitgemm.jit.cache.files import DRAFT_SUFFIX
from jitgemm.jit.cache.folder import COMPILER_FOLDER, ENTRIES, ENTRY_NAME, KEY, Folder

ALLOWANCE_NAME = f"{ENTRIES}/allowance.json"

_DRAFT_NAME = re.compile(rf"{ENTRIES}/(?:{COMPILER_FOLDER.pattern}/{KEY}|allowance){DRAFT_SUFFIX}")

# A younger draft may have a live writer, on a host whose clock differs.
_STALE_SECONDS = 3600


class OwnFile(NamedTuple):
    last_used: float
    name: str
    size: int


@dataclass
class Pruned:
    removed: list[OwnFile] = field(default_factory=list)
    kept: list[OwnFile] = field(default_factory=list)
    drafts: int = 0
    failures: list[str] = field(default_factory=list)


def last_used(status: os.stat_result) -> float:
    return max(status.st_atime, status.st_mtime)


def total_size(files: Iterable[OwnFile]) -> int:
    return sum(file.size for file in files)


def prune(
    root: Path, limit: int | None, *, down_to: int | None = None, spared: Collection[str] = (), dry_run: bool = False
) -> Pruned:
    """Removes stale drafts, and if the entries exceed `limit` bytes, the least recently used. Raises `OSError`.

    What stays is at most `down_to` bytes, by default the limit, unless it is `spared` or cannot be removed.
    """
    result = Pruned()

    def removed(file: OwnFile) -> bool:
        try:
            if not dry_run:
                remove(root, file.name)
        except OSError as error:
            result.failures.append(f"cannot remove {root / file.name}: {error.strerror}")
            return False
        return True

    entries, drafts = own_files(root)
    result.drafts = sum(removed(draft) for draft in drafts if draft.last_used < time.time() - _STALE_SECONDS)
    size = total_size(entries)
    goal = size if limit is None or size <= limit else limit if down_to is None else down_to
    for entry in sorted(entries):
        if size > goal and entry.name not in spared and removed(entry):
            size -= entry.size
            result.removed.append(entry)
        else:
            result.kept.append(entry)
    return result


def clear(root: Path, *, dry_run: bool = False) -> Pruned:
    return prune(root, -1, dry_run=dry_run)  # not 0, which would keep an empty file


def own_files(root: Path) -> tuple[list[OwnFile], list[OwnFile]]:
    """The entries and the drafts. Raises `OSError`."""
    entries, drafts = [], []
    for folder in (ENTRIES, *(f"{ENTRIES}/nvrtc-{version}" for version in Folder(root).versions())):
        for name, status in _regular_files(root, folder):
            if ENTRY_NAME.fullmatch(name):
                entries.append(OwnFile(last_used(status), name, status.st_size))
            elif _DRAFT_NAME.fullmatch(name):
                drafts.append(OwnFile(status.st_mtime, name, status.st_size))
    return entries, drafts


def is_behind_no_link(root: Path, name: str) -> bool:
    return Path(os.path.realpath(root / name)) == root.resolve() / name and (root / name).is_file()


def remove(root: Path, name: str) -> None:
    """Raises `OSError`, also for a link on the way, but not if another process was first."""
    path = PurePath(name)
    with contextlib.suppress(FileNotFoundError), _entered(root, path.parent) as folder:
        os.unlink(path.name, dir_fd=folder)


def _regular_files(root: Path, folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), _entered(root, PurePath(folder)) as descriptor:
        for item in os.listdir(descriptor):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(item, dir_fd=descriptor, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    yield f"{folder}/{item}", status


@contextlib.contextmanager
def _entered(root: Path, folder: PurePath) -> Iterator[int]:
    """A descriptor, so that a link put in the folder's place later leads nowhere. A link is `NotADirectoryError`."""
    with contextlib.ExitStack() as cleanup:
        descriptor = os.open(root, os.O_DIRECTORY)
        cleanup.callback(os.close, descriptor)
        for part in folder.parts:
            descriptor = os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            cleanup.callback(os.close, descriptor)
        yield descriptor
