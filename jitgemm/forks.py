"""Makes a fork wait for the imports, planning and compiles of other threads.

A child has only the thread that forked. Whatever another held, such as NVRTC's own locks, Jinja's or that of a module
half imported, would stay held for ever, and the child would hang at its first call.
"""

import concurrent.futures.thread  # noqa: F401
import contextlib
import logging
import os
import threading
from collections.abc import Iterator

# The forking thread may itself hold what a compile needs.
TIMEOUT_SECONDS = 30.0

_changed = threading.Condition()
_working: set[int] = set()  # threads inside `postponed`
_forking: set[int] = set()  # threads that wait to fork, and so keep new work from starting


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """No other thread forks during the block. Blocks nest, and run side by side in any number of threads."""
    thread = threading.get_ident()
    if thread in _working:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: _forking <= {thread}, TIMEOUT_SECONDS)
            _working.add(thread)
        yield
    finally:
        _leave(_working)


def _leave(threads: set[int]) -> None:
    with _changed:
        threads.discard(threading.get_ident())
        _changed.notify_all()


def _before_fork() -> None:
    thread = threading.get_ident()
    with _changed:
        _forking.add(thread)
        idle = _changed.wait_for(lambda: _working <= {thread}, TIMEOUT_SECONDS)
    if not idle:
        logging.getLogger("jitgemm").warning("forking, though another thread still compiles; the child may hang")


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _working.intersection_update({threading.get_ident()})
    _forking.clear()


# Later hooks run first, so this one waits before `logging` and the thread pools take locks that the work may need.
# Theirs must also be in place by now: one that is added during the wait would release a lock that it never took.
os.register_at_fork(before=_before_fork, after_in_parent=lambda: _leave(_forking), after_in_child=_in_child)
