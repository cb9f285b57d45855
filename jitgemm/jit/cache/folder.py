"""The cache's folders: the writable one and then the read-only ones. Finds, reads and publishes entries."""

import contextlib
import os
import re
import stat
import time
from pathlib import Path

from jitgemm.errors import Error
from jitgemm.jit import toolchain
from jitgemm.jit.cache import files
from jitgemm.jit.cache.entry import FORMAT_VERSION, MAX_BYTES, DamagedEntry, Entry, decode, encode
from jitgemm.process import warn_once
from jitgemm.settings import cache_root, read_only_roots

# A file's name is its path below the root, which is the same in every layer and in a bundle.
ENTRIES = f"v{FORMAT_VERSION}"
COMPILER_FOLDER = re.compile(r"nvrtc-((?:0|[1-9][0-9]{0,2})\.(?:0|[1-9][0-9]{0,2}))")
KEY = "[0-9a-f]{32}"
ENTRY_NAME = re.compile(rf"{ENTRIES}/{COMPILER_FOLDER.pattern}/({KEY})\.kernel")

Damage = dict[Path, str]  # why each entry was not used


class UntrustedEntry(DamagedEntry):
    """May be whole, and of use to its owner."""


def name_of(key: str, nvrtc: str) -> str:
    return f"{ENTRIES}/nvrtc-{nvrtc}/{key}.kernel"


def decode_as(name: str, data: bytes) -> Entry:
    """Raises `DamagedEntry` unless `data` is the whole entry that belongs under `name`."""
    entry = decode(data)
    if name_of(entry.key, entry.nvrtc) != name:
        raise DamagedEntry("it holds another kernel")
    return entry


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def lock_path(self, name: str) -> Path:
        return self.root / ENTRIES / "locks" / name

    def path_of(self, key: str, nvrtc: str) -> Path:
        return self.root / name_of(key, nvrtc)

    def names(self) -> list[str]:
        """Of all entries, whole or not. Raises `OSError`."""
        folders = (f"{ENTRIES}/nvrtc-{version}" for version in self.versions())
        names = (f"{folder}/{item}" for folder in folders for item in listing(self.root / folder))
        return sorted(filter(ENTRY_NAME.fullmatch, names))

    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names()]

    def versions(self) -> list[str]:
        """The NVRTCs that have a folder, newest first. Raises `OSError`."""
        found = (match[1] for item in listing(self.root / ENTRIES) if (match := COMPILER_FOLDER.fullmatch(item)))
        return sorted(found, key=_numbers, reverse=True)

    def find(self, key: str, newest_major: int, damage: Damage) -> Entry | None:
        """The installed compiler's entry, or else the newest usable one. Takes no lock and writes nothing."""
        try:
            versions = [version for version in self.versions() if _numbers(version)[0] <= newest_major]
            if len(versions) > 1:
                installed = toolchain.installed_version()
                versions.sort(key=lambda version: version != installed)
        except OSError as error:
            self._warn_unreadable(error)
            return None
        for name in (name_of(key, version) for version in versions):
            try:
                return decode_as(name, self.read(name))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                self._warn_unreadable(error)
            except DamagedEntry as error:
                damage[self.root / name] = str(error)
        return None

    def read(self, name: str) -> bytes:
        """Raises `OSError`, or `DamagedEntry` for a file that jitgemm cannot have written or must not trust."""
        path = self.root / name
        with files.open_quietly(path) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
                raise DamagedEntry("it is not a jitgemm entry")
            # An entry is code that will run, and its checksum does not stop whoever can write the folder.
            if status.st_uid not in (0, os.geteuid()) and any(
                (self.root / folder).stat().st_mode & stat.S_IWOTH for folder in Path(name).parents
            ):
                raise UntrustedEntry(f"anyone may write its folder, and it belongs to user {status.st_uid}")
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        """Readers see the whole file or none of it. Raises `OSError`."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(data)

    def publish(self, entry: Entry) -> int:
        """Returns the bytes written. Raises `OSError`."""
        data = encode(entry)
        self.write(name_of(entry.key, entry.nvrtc), data)
        return len(data)

    def mark_used(self, name: str) -> None:
        """Sets the access time, which most mounts would update once a day at best. The rest stays, for backups."""
        with contextlib.suppress(OSError):
            os.utime(self.root / name, ns=(time.time_ns(), (self.root / name).stat().st_mtime_ns))

    def discard(self, key: str) -> None:
        with contextlib.suppress(OSError):
            for version in self.versions():
                self.path_of(key, version).unlink(missing_ok=True)

    def _warn_unreadable(self, error: OSError) -> None:
        warn_once(f"cannot read from the kernel cache {self.root}: {error.strerror}")


def listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def cache_roots() -> list[Path]:
    """Every layer, in the order of a look-up."""
    return [root for root in (cache_root(), *read_only_roots()) if root is not None]


def look_up(key: str, newest_major: int, damage: Damage) -> tuple[Folder, Entry] | None:
    """The first entry from the installed compiler in any layer, or else the first that is usable."""
    folders, first = [Folder(root) for root in cache_roots()], None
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


def writable_folder() -> Folder:
    if (root := cache_root()) is None:
        raise Error("there is no home folder for the kernel cache; set JITGEMM_CACHE_DIR")
    return Folder(root)
