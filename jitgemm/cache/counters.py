"""What this process has compiled and read."""

import os
import threading
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts since the process started. A kernel that is already loaded costs nothing and counts nowhere.

    Times are summed over threads.
    """

    compiles: int
    compile_seconds: float
    disk_hits: int
    repairs: int
    """Entries that were found damaged, or that the driver refused, and were not used."""
    read_seconds: float = 0.0
    """Spent looking for entries, reading and checking them, whether or not one was found."""
    lock_seconds: float = 0.0
    """Spent waiting for the locks of other threads and processes."""


_totals = Stats(compiles=0, compile_seconds=0.0, disk_hits=0, repairs=0)
_adding = threading.RLock()


def add(**amounts: float) -> None:
    """Takes the names of `Stats` fields."""
    global _totals
    with _adding:
        _totals = replace(_totals, **{name: getattr(_totals, name) + amount for name, amount in amounts.items()})


def stats() -> Stats:
    """A snapshot of this process's counters."""
    return _totals


def _in_child() -> None:
    global _adding
    _adding = threading.RLock()  # a thread that the fork left behind may hold the old one


os.register_at_fork(after_in_child=_in_child)
