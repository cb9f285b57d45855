"""The folders that a look-up passes through: the writable one, and then the read-only ones."""

import os
from pathlib import Path

from jitgemm.jit import toolchain
from jitgemm.jit.cache.entry import Entry
from jitgemm.jit.cache.folder import Damage, Folder
from jitgemm.process import warn_once
from jitgemm.settings import cache_root, read_only_roots


def roots() -> list[Path]:
    """Every layer, in the order of a look-up."""
    return [root for root in (cache_root(), *read_only_roots()) if root is not None]


def look_up(key: str, newest_major: int, damage: Damage) -> tuple[Folder, Entry] | None:
    """The first entry from the installed compiler in any layer, or else the first that is usable."""
    folders, first = [Folder(root) for root in roots()], None
    for folder in folders:
        if entry := folder.find(key, newest_major, damage):
            if len(folders) == 1 or entry.nvrtc == toolchain.installed_version():
                return folder, entry
            first = first or (folder, entry)
    return first


def warn_of_missing() -> None:
    """A misspelt layer would otherwise show only as compiles."""
    for root in read_only_roots():
        if not os.path.isdir(root):
            warn_once(f"JITGEMM_READ_ONLY_CACHES names {root}, which is not a folder")
