"""A cache's contents in one file, to carry to another machine. docs/cache.md gives the format."""

import contextlib
import io
import json
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jitgemm import settings
from jitgemm.errors import ArgumentError, Error
from jitgemm.jit.cache import files, limit
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.jit.cache.folder import Folder
from jitgemm.jit.cache.kinds import KERNELS, KINDS, Kind
from jitgemm.spec.documents import check_version
from jitgemm.text import format_size

VERSION = 1
HEADER_NAME = "jitgemm-bundle.json"

MAX_MEMBERS = 100_000
MAX_BYTES = 4 * 10**9  # of the members together, unpacked
MAX_EXPANSION = 100  # cubins deflate to about a fifth
MAX_HEADER_BYTES = 1 << 16
MAX_INDEX_BYTES = 16 << 20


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
    counts, size = {kind.label: 0 for kind in KINDS}, 0
    skipped: list[str] = []
    try:
        with files.replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
            _add(archive, HEADER_NAME, json.dumps({"version": VERSION}).encode())
            for kind in KINDS:
                for name, data in _whole_files(folders, kind, skipped):
                    counts[kind.label] += 1
                    size += len(data)
                    if sum(counts.values()) > MAX_MEMBERS or size > MAX_BYTES:
                        raise ArgumentError(
                            f"a bundle holds at most {MAX_MEMBERS:,} files and {format_size(MAX_BYTES)}, "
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
            start = file.read(_FIRST_NAME_OFFSET + len(HEADER_NAME))
        if not start or start[_FIRST_NAME_OFFSET:] == HEADER_NAME.encode():
            return True
        with zipfile.ZipFile(path) as archive:  # one that was packed again, in another order
            return HEADER_NAME in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
    except OSError as error:
        raise Error(f"cannot export to {path}: {error}") from error


def _whole_files(folders: Sequence[Folder], kind: Kind, skipped: list[str]) -> Iterator[tuple[str, bytes]]:
    for name in sorted({name for folder in folders for name in kind.names_in(folder)}):
        for folder in folders:
            try:
                data = folder.read(name)
                kind.decode(name, data)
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


# All that zipfile lets through from a bad archive. RuntimeError is for encryption and for unknown features.
_BAD_ARCHIVE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)

_RECORD_MARK = b"PK\1\2"


class Member(NamedTuple):
    kind: Kind
    name: str
    size: int


class _BoundedFile(io.FileIO):
    """zipfile reads the index in one piece, however long the archive says that it is, and then parses all of it."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            raise ArgumentError(f"its index is larger than the limit of {MAX_INDEX_BYTES >> 20} MiB")
        return super().read(size)


class Bundle:
    """Raises `ArgumentError` for whatever is wrong with the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explaining_refusals(), contextlib.ExitStack() as cleanup:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ArgumentError("it is not a regular file")
            self._archive = zipfile.ZipFile(cleanup.enter_context(_BoundedFile(path)))
            self._check_version()
            self.members = self._index(status.st_size)
            self.close = cleanup.pop_all().close

    def read(self, member: Member) -> bytes:
        """The member's content, verified."""
        with self._explaining_refusals():
            data = self._unpack(member.name)
            try:
                member.kind.decode(member.name, data)
            except DamagedEntry as error:
                raise ArgumentError(f"{member.name} is damaged ({error}); export the bundle again") from None
        return data

    def _check_version(self) -> None:
        if HEADER_NAME not in self._archive.namelist():
            raise ArgumentError(f"it has no {HEADER_NAME}, so `jitgemm cache export` did not write it")
        _check_size(self._archive.getinfo(HEADER_NAME), MAX_HEADER_BYTES)
        header = json.loads(self._unpack(HEADER_NAME))
        check_version(header.get("version") if isinstance(header, dict) else None, VERSION)

    def _index(self, file_size: int) -> list[Member]:
        infos = [info for info in self._archive.infolist() if info.filename != HEADER_NAME]
        # zipfile does not count the records, so a damaged length would hide the later ones inside an earlier one.
        if any(_RECORD_MARK in info.extra + info.comment for info in self._archive.infolist()):
            raise zipfile.BadZipFile("the records of its index overlap")
        # Folders are what `zip -r` adds to a bundle that was unpacked and packed again. They have no content.
        infos = [info for info in infos if info.file_size or not info.filename.endswith("/")]
        if len(infos) > MAX_MEMBERS:
            raise ArgumentError(f"it holds {len(infos):,} files, and the limit is {MAX_MEMBERS:,}")
        members: dict[str, Member] = {}
        for info in infos:
            kind = next((kind for kind in KINDS if kind.pattern.fullmatch(info.filename)), None)
            if kind is None:
                raise ArgumentError(f"it holds {info.filename[:200]!r}, which is no part of a cache")
            if info.filename in members:
                raise ArgumentError(f"it holds {info.filename} twice")
            _check_size(info, kind.max_bytes)
            members[info.filename] = Member(kind, info.filename, info.file_size)
        if sum(info.compress_size for info in infos) > file_size:
            raise ArgumentError("its members overlap")
        size = sum(member.size for member in members.values())
        if size > MAX_BYTES:
            raise ArgumentError(f"it unpacks to {format_size(size)}, and the limit is {format_size(MAX_BYTES)}")
        if size > MAX_EXPANSION * file_size:
            raise ArgumentError(f"it unpacks to {size // file_size:,} times its size, and the limit is {MAX_EXPANSION}")
        return list(members.values())

    def _unpack(self, name: str) -> bytes:
        # In pieces, since a plain read inflates all that there is before it looks at the declared size.
        with self._archive.open(name) as stream:
            return b"".join(iter(lambda: stream.read(1 << 20), b""))

    @contextlib.contextmanager
    def _explaining_refusals(self) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            raise ArgumentError(f"cannot import {self._path}: {error}") from None
        except _BAD_ARCHIVE as error:
            if isinstance(error, OSError) and error.filename:
                raise ArgumentError(f"cannot import {self._path}: {error.strerror}") from None
            raise ArgumentError(
                f"cannot import {self._path}: it is damaged or no bundle ({error}); `jitgemm cache export` writes one"
            ) from None


def _check_size(info: zipfile.ZipInfo, most: int) -> None:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others without bound
        raise ArgumentError(f"{info.filename} is neither stored nor deflated")
    if info.file_size > most:
        raise ArgumentError(f"{info.filename} is {info.file_size:,} bytes, and the limit is {most:,}")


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
    counts = {kind.label: sum(member.kind is kind for member in bundle.members) for kind in KINDS}
    return Imported(counts, len(added), len(names) - len(added))


def _check_room(path: Path, members: list[Member]) -> None:
    size, most = sum(member.size for member in members if member.kind is KERNELS), settings.cache_limit()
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
        member.kind.decode(member.name, folder.read(member.name))
    except (OSError, DamagedEntry):
        return False
    return True
