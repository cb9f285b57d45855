"""Writes a bundle."""

import json
import os
import stat
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jitgemm.errors import ArgumentError, Error
from jitgemm.jit.cache import files
from jitgemm.jit.cache.bundle import format
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.jit.cache.folder import Folder
from jitgemm.text import format_size

_FIRST_NAME_OFFSET = 30  # in a ZIP file


class Exported(NamedTuple):
    counts: dict[str, int]  # by the label of each kind
    size: int
    skipped: list[str]  # each file that was left out, and why


def export_bundle(roots: Sequence[Path], path: Path) -> Exported:
    """Takes each file from the first of `roots` that has it whole. The same files always give the same bytes."""
    target = Path(os.path.realpath(path))  # replacing a link would leave the file that it names stale
    if not target.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: there is no folder {target.parent}")
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path} is not a regular file; name the bundle to write, such as kernels.zip")
    if path.exists() and not _is_replaceable(path):
        raise ArgumentError(f"{path} exists and is not a bundle, so it is left alone; name another file, or delete it")
    folders = [Folder(root) for root in roots]
    counts, size = {kind.label: 0 for kind in format.KINDS}, 0
    skipped: list[str] = []
    try:
        with files.replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
            _add(archive, format.HEADER_NAME, json.dumps({"version": format.VERSION}).encode())
            for kind in format.KINDS:
                for name, data in _whole_files(folders, kind, skipped):
                    counts[kind.label] += 1
                    size += len(data)
                    if sum(counts.values()) > format.MAX_MEMBERS or size > format.MAX_BYTES:
                        raise ArgumentError(
                            f"a bundle holds at most {format.MAX_MEMBERS:,} files and {format_size(format.MAX_BYTES)}, "
                            "and the cache has more; shrink it with `jitgemm cache prune --limit SIZE`"
                        )
                    _add(archive, name, data)
            if not any(counts.values()):  # raised here, so that the file is not replaced
                causes = "".join(f"; left out {reason}" for reason in skipped[:3])
                raise ArgumentError(
                    f"there is nothing to export in {', '.join(map(str, roots))}{causes}. Fill the cache with `jitgemm "
                    "warm`, or to fill it from a bundle, use `jitgemm cache import`"
                )
    except OSError as error:
        raise Error(f"cannot export to {path}: {error}") from error
    return Exported(counts, target.stat().st_size, skipped)


def _is_replaceable(path: Path) -> bool:
    """An earlier bundle is, even one cut short, and so is an empty file such as `mktemp` makes."""
    try:
        with path.open("rb") as file:
            start = file.read(_FIRST_NAME_OFFSET + len(format.HEADER_NAME))
        if not start or start[_FIRST_NAME_OFFSET:] == format.HEADER_NAME.encode():
            return True
        with zipfile.ZipFile(path) as archive:  # one that was packed again, in another order
            return format.HEADER_NAME in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
    except OSError as error:
        raise Error(f"cannot export to {path}: {error}") from error


def _whole_files(folders: Sequence[Folder], kind: format.Kind, skipped: list[str]) -> Iterator[tuple[str, bytes]]:
    for name in sorted({name for folder in folders for name in kind.names_in(folder)}):
        for folder in folders:
            try:
                data = folder.read(name)
                kind.verify(name, data)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, DamagedEntry) as error:
                skipped.append(f"{folder.root / name}: {getattr(error, 'strerror', error)}")
                continue
            yield name, data
            break


def _add(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    # A fixed date and mode, and no compression, whose output differs between builds of zlib.
    member = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    member.external_attr = (stat.S_IFREG | 0o644) << 16
    archive.writestr(member, data)
