"""Reads through the files of a folder, for the commands that list and verify them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.jit.cache.bundle.format import KERNELS, Kind
from jitgemm.jit.cache.entry import DamagedEntry, Entry, NewerFormat
from jitgemm.jit.cache.folder import ENTRY_NAME, Folder, UntrustedEntry
from jitgemm.jit.cache.pruning import last_used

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
            found = found._replace(size=status.st_size, last_used=last_used(status))
            content = kind.verify(name, folder.read(name))
            yield found._replace(about=content.about if isinstance(content, Entry) else None)
        except FileNotFoundError:
            continue  # pruned meanwhile
        except OSError as error:
            yield found._replace(status="unreadable", reason=error.strerror)
        except DamagedEntry as error:
            yield found._replace(status=_STATUSES.get(type(error), "damaged"), reason=str(error))
