"""What this process has compiled and read."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass

from jitgemm import process
from jitgemm.spec.fields import fields_of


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


@process.once
def _by_thread() -> dict[int, Counter[str]]:
    """Each thread adds to its own, and so needs no lock that a fork could leave held."""
    return defaultdict(Counter)


def add(**amounts: float) -> None:
    """Takes the names of `Stats` fields."""
    _by_thread()[threading.get_ident()].update(amounts)


def stats() -> Stats:
    """A snapshot of this process's counters."""
    counts = list(_by_thread().values())
    return Stats(**{name: sum(each[name] for each in counts) for name in fields_of(Stats)})
