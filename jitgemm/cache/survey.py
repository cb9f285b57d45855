"""Reads through every entry of a folder, for the commands that list and verify them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.cache.entry import DamagedEntry
from jitgemm.cache.folder import ENTRY_NAME, Folder, UntrustedEntry, decode_as
from jitgemm.cache.pruning import last_used


class Surveyed(NamedTuple):
    root: Path
    name: str
    nvrtc: str
    key: str
    size: int = 0
    last_used: float | None = None
    about: dict[str, Any] | None = None
    status: str = "ok"  # or "damaged"; or "untrusted" or "unreadable", which another user may find whole
    reason: str | None = None


def survey(root: Path) -> Iterator[Surveyed]:
    """Does not count as using the entries. Raises `OSError` if the folder cannot be listed."""
    folder = Folder(root)
    for match in filter(None, map(ENTRY_NAME.fullmatch, folder.names())):
        found = Surveyed(root, name=match[0], nvrtc=match[1], key=match[2])
        try:
            status = (root / found.name).stat()
            found = found._replace(size=status.st_size, last_used=last_used(status))
            yield found._replace(about=decode_as(found.name, folder.read(found.name)).about)
        except FileNotFoundError:
            continue  # pruned meanwhile
        except OSError as error:
            yield found._replace(status="unreadable", reason=error.strerror)
        except DamagedEntry as error:
            yield found._replace(
                status="untrusted" if isinstance(error, UntrustedEntry) else "damaged", reason=str(error)
            )
