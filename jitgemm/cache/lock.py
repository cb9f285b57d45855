"""Keeps processes that miss together from all compiling. Nothing else depends on the lock."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

_log = logging.getLogger("jitgemm")

# Many times a compile. A holder that was stopped, unlike one that was killed, never lets go.
TIMEOUT_SECONDS = 20.0


@contextlib.contextmanager
def held_if_possible(path: Path) -> Iterator[None]:
    import filelock  # slow, and may add an audit hook, so a hit never imports it

    lock = filelock.FileLock(path, timeout=TIMEOUT_SECONDS)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(poll_interval=0.02)
    except filelock.Timeout:
        _log.warning("another process has held %s for %g s; compiling without it", path, TIMEOUT_SECONDS)
    except (OSError, NotImplementedError) as error:
        _log.debug("cannot lock %s (%s); compiling without it", path, error)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()
