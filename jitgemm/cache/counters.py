"""What this process has compiled and read."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts since the process started. A kernel that is already loaded costs nothing and counts nowhere."""

    compiles: int
    compile_seconds: float
    disk_hits: int
    repairs: int
    """Entries that were found damaged, or that the driver refused, and were not used."""


# Appending is atomic, so these need no lock, which a fork could leave held. They grow by the kernel, not by the call.
compile_times: list[float] = []
disk_hits: list[str] = []
repairs: list[str] = []


def stats() -> Stats:
    """A snapshot of this process's counters."""
    return Stats(
        compiles=len(compile_times),
        compile_seconds=sum(compile_times, 0.0),
        disk_hits=len(disk_hits),
        repairs=len(repairs),
    )
