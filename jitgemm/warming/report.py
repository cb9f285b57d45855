"""What a warm-up did."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WarmReport:
    """Counts of kernels. `kernels` is the sum of the others."""

    kernels: int
    compiled: int = 0
    cached: int = 0
    failed: int = 0
    """Could not be compiled or saved. The `jitgemm` logger has the reasons."""
    missing: int = 0
    """Not in the cache, and left so by a dry run."""


def report_of(states: Iterable[str]) -> WarmReport:
    counts = Counter(states)
    return WarmReport(kernels=counts.total(), **counts)
