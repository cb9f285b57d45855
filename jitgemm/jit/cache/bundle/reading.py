"""Reads a bundle that nothing is known about. Limits are checked on its index, before any member is unpacked."""

import contextlib
import io
import json
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jitgemm.errors import ArgumentError
from jitgemm.jit.cache.bundle import format
from jitgemm.jit.cache.entry import DamagedEntry
from jitgemm.text import format_size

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


class _Refused(Exception):
    pass


class Member(NamedTuple):
    kind: format.Kind
    name: str
    size: int


class _BoundedFile(io.FileIO):
    """zipfile reads the index in one piece, however long the archive says that it is, and then parses all of it."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > format.MAX_INDEX_BYTES:
            raise _Refused(f"its index is larger than the limit of {format.MAX_INDEX_BYTES >> 20} MiB")
        return super().read(size)


class Bundle:
    """Raises `ArgumentError` for whatever is wrong with the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explaining_refusals(), contextlib.ExitStack() as cleanup:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise _Refused("it is not a regular file")
            self._archive = zipfile.ZipFile(cleanup.enter_context(_BoundedFile(path)))
            self._check_version()
            self.members = self._index(status.st_size)
            self.close = cleanup.pop_all().close

    def read(self, member: Member) -> bytes:
        """The member's content, verified."""
        with self._explaining_refusals():
            data = self._unpack(member.name)
            try:
                member.kind.verify(member.name, data)
            except DamagedEntry as error:
                raise _Refused(f"{member.name} is damaged ({error}); export the bundle again") from None
        return data

    def _check_version(self) -> None:
        if format.HEADER_NAME not in self._archive.namelist():
            raise _Refused(f"it has no {format.HEADER_NAME}, so `jitgemm cache export` did not write it")
        _check_size(self._archive.getinfo(format.HEADER_NAME), format.MAX_HEADER_BYTES)
        header = json.loads(self._unpack(format.HEADER_NAME))
        version = header.get("version") if isinstance(header, dict) else None
        if type(version) is not int or version < 1:
            raise _Refused(f"its {format.HEADER_NAME} gives no valid version")
        if version > format.VERSION:
            raise _Refused(f"its version is {version}, and this jitgemm reads up to {format.VERSION}; upgrade jitgemm")

    def _index(self, file_size: int) -> list[Member]:
        infos = [info for info in self._archive.infolist() if info.filename != format.HEADER_NAME]
        # zipfile does not count the records, so a damaged length would hide the later ones inside an earlier one.
        if any(_RECORD_MARK in info.extra + info.comment for info in self._archive.infolist()):
            raise zipfile.BadZipFile("the records of its index overlap")
        # Folders are what `zip -r` adds to a bundle that was unpacked and packed again. They have no content.
        infos = [info for info in infos if info.file_size or not info.filename.endswith("/")]
        if len(infos) > format.MAX_MEMBERS:
            raise _Refused(f"it holds {len(infos):,} files, and the limit is {format.MAX_MEMBERS:,}")
        members: dict[str, Member] = {}
        for info in infos:
            kind = format.kind_of(info.filename)
            if kind is None:
                raise _Refused(f"it holds {info.filename[:200]!r}, which is no part of a cache")
            if info.filename in members:
                raise _Refused(f"it holds {info.filename} twice")
            _check_size(info, kind.max_bytes)
            members[info.filename] = Member(kind, info.filename, info.file_size)
        if sum(info.compress_size for info in infos) > file_size:
            raise _Refused("its members overlap")
        size = sum(member.size for member in members.values())
        if size > format.MAX_BYTES:
            raise _Refused(f"it unpacks to {format_size(size)}, and the limit is {format_size(format.MAX_BYTES)}")
        if size > format.MAX_EXPANSION * file_size:
            raise _Refused(
                f"it unpacks to {size // file_size:,} times its size, and the limit is {format.MAX_EXPANSION}"
            )
        return list(members.values())

    def _unpack(self, name: str) -> bytes:
        # In pieces, since a plain read inflates all that there is before it looks at the declared size.
        with self._archive.open(name) as stream:
            return b"".join(iter(lambda: stream.read(1 << 20), b""))

    @contextlib.contextmanager
    def _explaining_refusals(self) -> Iterator[None]:
        try:
            yield
        except _Refused as error:
            raise ArgumentError(f"cannot import {self._path}: {error}") from None
        except _BAD_ARCHIVE as error:
            if isinstance(error, OSError) and error.filename:
                raise ArgumentError(f"cannot import {self._path}: {error.strerror}") from None
            raise ArgumentError(
                f"cannot import {self._path}: it is damaged or no bundle ({error}); `jitgemm cache export` writes one"
            ) from None


def _check_size(info: zipfile.ZipInfo, most: int) -> None:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks others without bound
        raise _Refused(f"{info.filename} is neither stored nor deflated")
    if info.file_size > most:
        raise _Refused(f"{info.filename} is {info.file_size:,} bytes, and the limit is {most:,}")
