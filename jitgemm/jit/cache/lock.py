"""Keeps threads and processes from repeating each other's work. Nothing else depends on a lock."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from jitgemm import forks
from jitgemm.jit.cache import counters
from jitgemm.process import log

# Many times a compile. A holder that was stopped, unlike one that was killed, never lets go.
TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.01


@contextlib.contextmanager
def held_if_possible(path: Path, purpose: str, timeout: float | None = None) -> Iterator[None]:
    with forks.postponed():
        import filelock  # here, since it is slow to import and a hit takes no lock

    # A soft lock is held by its file's existence, and these files are never deleted.
    lock, start = filelock.FileLock(path, fallback_to_soft=False), time.monotonic()
    try:
        lock.acquire(TIMEOUT_SECONDS if timeout is None else timeout, _POLL_SECONDS)
    except filelock.Timeout:
        log.warning("another process or thread has held the lock on %s for too long; going on without it", purpose)
    except OSError as error:
        log.debug("cannot lock %s in %s (%s); going on without the lock", purpose, path, error)
    try:
        if (seconds := time.monotonic() - start) >= _POLL_SECONDS:
            counters.add(lock_seconds=seconds)
            log.info("waited %.2f s while another process or thread held the lock on %s", seconds, purpose)
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()
