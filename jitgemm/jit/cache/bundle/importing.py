"""Adds a bundle's contents to a cache folder."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from jitgemm import settings
from jitgemm.errors import ArgumentError, Error
from jitgemm.jit.cache import limit
from jitgemm.jit.cache.bundle import format
from jitgemm.jit.cache.bundle.reading import Bundle, Member
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.jit.cache.folder import Folder
from jitgemm.text import format_size


class Imported(NamedTuple):
    counts: dict[str, int]  # the bundle's members, by the label of each kind
    added: int
    present: int


def import_bundle(path: Path, root: Path) -> Imported:
    """Writes nothing until the whole bundle is verified, and replaces no file that is whole."""
    folder = Folder(root)
    with contextlib.closing(Bundle(path)) as bundle:
        _check_room(path, bundle.members)
        _check_for_links(root, bundle.members)
        for member in bundle.members:
            bundle.read(member)
        added = [member for member in bundle.members if not _is_present(folder, member)]
        try:
            for member in added:
                folder.write(member.name, bundle.read(member))
        except OSError as error:
            raise Error(f"cannot write to the kernel cache {root}: {error.strerror}") from error
    names = {member.name for member in bundle.members}
    for name in names:
        folder.mark_used(name)
    if added:
        limit.account_for(folder, sum(member.size for member in added), spared=names)
    counts = {kind.label: sum(member.kind is kind for member in bundle.members) for kind in format.KINDS}
    return Imported(counts, len(added), len(names) - len(added))


def _check_room(path: Path, members: list[Member]) -> None:
    size, most = sum(member.size for member in members if member.kind is format.KERNELS), settings.cache_limit()
    if most is not None and size > most:
        raise ArgumentError(
            f"cannot import {path}: its kernels take {format_size(size)}, and the cache's limit is "
            f"{format_size(most)}; raise JITGEMM_CACHE_LIMIT"
        )


def _check_for_links(root: Path, members: list[Member]) -> None:
    for folder in sorted({folder for member in members for folder in Path(member.name).parents[:-1]}):
        if (root / folder).is_symlink():
            raise Error(f"{root / folder} is a symbolic link, which may lead out of the cache; make it a folder")


def _is_present(folder: Folder, member: Member) -> bool:
    try:
        member.kind.verify(member.name, folder.read(member.name))
    except (OSError, DamagedEntry):
        return False
    return True
