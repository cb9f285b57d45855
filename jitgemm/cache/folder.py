"""The cache folder: finding, reading and publishing entries."""

import contextlib
import functools
import logging
import os
import re
import stat
from pathlib import Path

from jitgemm.cache import counters
from jitgemm.cache.entry import FORMAT_VERSION, MAX_BYTES, DamagedEntry, Entry, decode, encode
from jitgemm.compiler import toolchain

_log = logging.getLogger("jitgemm")
_COMPILER_FOLDER = re.compile(r"nvrtc-([0-9]+)\.([0-9]+)")


def cache_root() -> Path | None:
    """None if no variable names a folder and the user has no home."""
    if chosen := os.environ.get("JITGEMM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):  # the XDG specification says to ignore a relative one
        base = os.path.expanduser("~/.cache")
    return Path(base, "jitgemm") if os.path.isabs(base) else None


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries = root / f"v{FORMAT_VERSION}"

    def path_of(self, key: str, nvrtc: str) -> Path:
        return self._entries / f"nvrtc-{nvrtc}" / f"{key}.kernel"

    def lock_path(self, key: str) -> Path:
        # Keys share 256 lock files, since deleting one safely is not possible.
        return self._entries / "locks" / f"{key[:2]}.lock"

    def paths(self) -> list[Path]:
        return sorted(self._entries.glob("nvrtc-*/*.kernel"))

    def find(self, key: str, newest_major: int, damaged: set[Path]) -> Entry | None:
        """The installed compiler's entry, or else the newest usable one. Takes no lock and writes nothing.

        Paths in `damaged` are reported once: a caller that looks twice passes the same set.
        """
        versions = [version for version in self._versions(newest_major) if os.path.exists(self.path_of(key, version))]
        if len(versions) > 1:
            installed = toolchain.installed_version()
            versions.sort(key=lambda version: version != installed)
        for version in versions:
            path = self.path_of(key, version)
            try:
                entry = decode(self._read(path))
                if (entry.key, entry.nvrtc) != (key, version):
                    raise DamagedEntry("it holds another kernel")
                return entry
            except OSError as error:
                warn_once(f"cannot read from the kernel cache {self.root}: {error.strerror}")
            except DamagedEntry as error:
                if path not in damaged:
                    damaged.add(path)
                    counters.repairs.append(key)
                    _log.warning("ignoring the cache entry %s: %s", path, error)
        return None

    def publish(self, entry: Entry) -> None:
        """Readers see the whole entry or none of it. Raises `OSError`."""
        path = self.path_of(entry.key, entry.nvrtc)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Not tempfile, whose mode 0600 would hide the entry from other users whatever the umask.
        draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o664)) as file:
                file.write(encode(entry))
            os.replace(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise

    def discard(self, key: str) -> None:
        for version in self._versions(max(toolchain.MAJORS)):
            with contextlib.suppress(OSError):
                self.path_of(key, version).unlink()

    def _versions(self, newest_major: int) -> list[str]:
        try:
            names = os.listdir(self._entries)
        except OSError:
            return []
        found = ((int(match[1]), int(match[2])) for name in names if (match := _COMPILER_FOLDER.fullmatch(name)))
        return [f"{major}.{minor}" for major, minor in sorted(found, reverse=True) if major <= newest_major]

    def _read(self, path: Path) -> bytes:
        # O_NONBLOCK, so that a pipe under an entry's name cannot hang the process.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
                raise DamagedEntry("it is not a jitgemm entry")
            # An entry is code that will run, and its checksum does not stop whoever can write the folder.
            if status.st_uid not in (0, os.geteuid()) and any(
                folder.stat().st_mode & stat.S_IWOTH for folder in (self.root, self._entries, path.parent)
            ):
                raise DamagedEntry(f"anyone may write its folder, and it belongs to user {status.st_uid}")
            return file.read()


@functools.cache
def warn_once(message: str) -> None:
    _log.warning("%s", message)
