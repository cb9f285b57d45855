"""The table of the kinds of file that a cache holds. docs/cache.md, tuning.md and blackwell.md give their formats."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.errors import Error
from jitgemm.jit.cache import entry, pruning
from jitgemm.jit.cache.entry import DamagedEntry, Entry, NewerFormat
from jitgemm.jit.cache.folder import ENTRY_NAME, Folder, UntrustedEntry, decode_as, listing, writable_folder

_GPU = r"[a-z0-9-]{1,64}\.sm_[0-9]{2,3}a?-[0-9]{1,4}"


class Kernels:
    label, noun, max_bytes = "kernels", "kernel", entry.MAX_BYTES
    pattern = ENTRY_NAME  # matches a whole name, and nothing that could lead out of the root
    names_in, decode = staticmethod(Folder.names), staticmethod(decode_as)


class Records:
    """JSON files that belong to one model of GPU, under `top/gpu/prefix-digest.json`."""

    version = 1

    def __init__(
        self, label: str, noun: str, top: str, mark: str, max_bytes: int, ending: Callable[[dict[str, Any]], str]
    ) -> None:
        """`mark` is the field that holds the version. `ending` gives the end of some content's name."""
        self.label, self.noun, self.top, self.mark = label, noun, top, mark
        self.max_bytes, self._ending = max_bytes, ending
        self.pattern = re.compile(rf"{top}/{_GPU}/[a-z0-9]{{1,32}}-[0-9a-f]{{16}}\.json")

    def gpus_in(self, folder: Folder) -> list[str]:
        """Raises `OSError`, as `names_in` does."""
        return [gpu for gpu in listing(folder.root / self.top) if re.fullmatch(_GPU, gpu)]

    def names_in(self, folder: Folder, gpus: list[str] | None = None) -> list[str]:
        folders = (f"{self.top}/{gpu}" for gpu in (self.gpus_in(folder) if gpus is None else gpus))
        names = (f"{each}/{item}" for each in folders for item in listing(folder.root / each))
        return list(filter(self.pattern.fullmatch, names))

    def write(self, content: dict[str, Any], start: str = "") -> None:
        folder, content = writable_folder(), {self.mark: self.version, **content}
        try:
            folder.write(f"{self.top}/{start}{self._ending(content)}", f"{json.dumps(content, indent=2)}\n".encode())
        except OSError as error:
            reason = f"cannot write a {self.noun} to {folder.root}: {error.strerror}"
            raise Error(f"{reason}; set JITGEMM_CACHE_DIR") from error

    def decode(self, name: str, data: bytes) -> dict[str, Any]:
        """Raises `DamagedEntry` unless `data` is the whole record that belongs under `name`."""
        try:
            content = json.loads(data) if len(data) <= self.max_bytes else None
        except (ValueError, RecursionError):
            raise DamagedEntry("it is not valid JSON") from None
        if not isinstance(content, dict) or type(version := content.get(self.mark)) is not int:
            raise DamagedEntry(f"it is not a {self.noun}")
        if version > self.version:
            raise NewerFormat(
                f"its format is version {version}, but this release reads up to {self.version}; upgrade jitgemm"
            )
        if not re.search(f"[/-]{re.escape(self._ending(content))}$", name):
            raise DamagedEntry("its content does not match its name")
        return content


def _digest(content: dict[str, Any]) -> str:
    """Of the values rather than the bytes, which a checkout or a formatter may change."""
    return f"{hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]}.json"


def _subject(content: dict[str, Any]) -> str:
    is_whole = isinstance(content.get("passed"), bool)
    return "{}/{}-{}.json".format(*map(content.get, ("gpu", "family", "sources"))) if is_whole else "?"


Kind = Kernels | Records
KERNELS = Kernels()
# A result is named after its content and never changes, so tuners and imports need neither a lock nor a merge.
TUNED = Records("tuned", "tuning result", "tuned", "jitgemm_tuning", 1 << 16, _digest)
VERDICTS = Records("verdicts", "self-test verdict", "selftest", "jitgemm_selftest", 1 << 12, _subject)
KINDS: tuple[Kind, ...] = (KERNELS, TUNED, VERDICTS)


_STATUSES: dict[type[DamagedEntry], str] = {UntrustedEntry: "untrusted", NewerFormat: "newer"}


class Surveyed(NamedTuple):
    root: Path
    name: str
    nvrtc: str = ""  # this, `key` and `about` are a kernel's
    key: str = ""
    size: int = 0
    last_used: float | None = None
    about: dict[str, Any] | None = None
    status: str = "ok"  # or "damaged"; or "untrusted", "unreadable" or "newer", which others may find whole
    reason: str | None = None


def survey(root: Path, kind: Kind = KERNELS) -> Iterator[Surveyed]:
    """Does not count as using the entries. Raises `OSError` if the folder cannot be listed."""
    folder = Folder(root)
    for name in kind.names_in(folder):
        match = ENTRY_NAME.fullmatch(name)
        found = Surveyed(root, name, nvrtc=match[1], key=match[2]) if match else Surveyed(root, name)
        try:
            status = (root / name).stat()
            found = found._replace(size=status.st_size, last_used=pruning.last_used(status))
            content = kind.decode(name, folder.read(name))
            yield found._replace(about=content.about if isinstance(content, Entry) else None)
        except FileNotFoundError:
            continue  # pruned meanwhile
        except OSError as error:
            yield found._replace(status="unreadable", reason=error.strerror)
        except DamagedEntry as error:
            yield found._replace(status=_STATUSES.get(type(error), "damaged"), reason=str(error))
