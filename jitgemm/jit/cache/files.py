"""Opening and replacing files in folders that others use at the same time."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# What `replacing` puts in place of a file's own suffix.
DRAFT_SUFFIX = r"\.[0-9a-f]{16}\.tmp"


def open_quietly(path: Path) -> BinaryIO:
    """Opens to read. A pipe cannot hang the caller, and the access time, which pruning goes by, stays if it may."""

    def opener(name: str, flags: int) -> int:
        try:
            return os.open(name, flags | os.O_NONBLOCK | os.O_NOATIME)
        except PermissionError:  # O_NOATIME is for the owner alone
            return os.open(name, flags | os.O_NONBLOCK)

    return open(path, "rb", opener=opener)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see all that the block wrote or none of it, also after a power cut. Raises `OSError`."""
    # Not tempfile, whose mode 0600 would hide the file from other users whatever the umask.
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o664)) as file:
            yield file
            file.flush()
            _sync(file)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _sync(file: BinaryIO) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # the file system has no such thing
            raise
