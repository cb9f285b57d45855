"""Keeps threads and processes from repeating each other's work. Nothing else depends on a lock.

Each name locks a byte of its own in one empty file. So keys never wait for each other, and there are no lock files to
delete, which cannot be done safely. The locks belong to the open file rather than to the process: they hold between
threads too, and end with their holder.
"""

import contextlib
import fcntl
import hashlib
import io
import logging
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from jitgemm.cache import counters
from jitgemm.compiler import forks

_log = logging.getLogger("jitgemm")

# Many times a compile. A holder that was stopped, unlike one that was killed, never lets go.
TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.01

_F_OFD_SETLK = 37  # Linux's number, which a Python built against old headers has no name for
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_open_files: set[io.FileIO] = set()


@contextlib.contextmanager
def held_if_possible(path: Path, name: str, timeout: float | None = None) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(_opened(path))
            _acquire(file, name, TIMEOUT_SECONDS if timeout is None else timeout)
        except OSError as error:
            _log.debug("cannot lock %s in %s (%s); going on without the lock", name, path, error)
        yield


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.FileIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with forks.postponed():
        file = io.FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o666))
        _open_files.add(file)
    try:
        yield file
    finally:
        # Closing is not enough while a child that C code forked has a copy. ValueError: this process is a child.
        with contextlib.suppress(OSError, ValueError):
            _set(file, fcntl.F_UNLCK, start=0, length=0)
        with contextlib.suppress(OSError):
            file.close()
        _open_files.discard(file)


def _acquire(file: io.FileIO, name: str, timeout: float) -> None:
    byte = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) >> 1  # some file servers have 31-bit offsets
    if _take(file, byte):
        return
    start, taken = time.monotonic(), False
    while not taken and time.monotonic() - start < timeout:
        time.sleep(_POLL_SECONDS)
        taken = _take(file, byte)
    seconds = time.monotonic() - start
    counters.add(lock_seconds=seconds)
    if taken:
        _log.info("waited %.2f s while another process or thread held the lock on %s", seconds, name)
    else:
        _log.warning("another process or thread has held the lock on %s for %g s; going on without it", name, timeout)


def _take(file: io.FileIO, byte: int) -> bool:
    try:
        _set(file, fcntl.F_WRLCK, start=byte, length=1)
    except (BlockingIOError, PermissionError):  # either means that it is held
        return False
    return True


def _set(file: io.FileIO, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(file, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


def _in_child() -> None:
    """A child's copy would keep its parent's lock held after the parent was killed."""
    while _open_files:
        with contextlib.suppress(OSError):
            _open_files.pop().close()


os.register_at_fork(after_in_child=_in_child)
