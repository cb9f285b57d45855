"""What a tuning run found."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from jitgemm.errors import ArgumentError
from jitgemm.spec.config import Config, brief
from jitgemm.spec.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One config's microseconds per call. Heats may use kernels with no size compiled in, which are a little slower."""

    config: Config
    estimated_us: float
    heat_us: float | None = None
    final_us: float | None = None
    fault: str | None = None
    """Why it was not timed: it gave a wrong result, or could not be compiled or loaded."""


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """A problem's winner and the planner's untuned choice, with their times from the same final race.

    A config with no `kernel` stands for unpacking a packed weight first.
    """

    problem: Problem
    name: str
    flags: str
    """The problem and its options, as the command line spells them."""
    config: Config
    us: float
    untuned_config: Config
    untuned_us: float
    timings: tuple[Timing, ...]
    """Of every config that was tried, in the cost model's order."""

    @property
    def speedup(self) -> float:
        return self.untuned_us / self.us


@dataclass(frozen=True, kw_only=True)
class TuneReport:
    gpu: str
    results: tuple[Tuned, ...]
    skipped: int
    """Problems that the budget did not reach."""
    left_out: int
    """Expert layers among the problems. Those are not tuned."""
    failures: tuple[str, ...]
    """Each config that had a fault, problem that could not be raced, and result or kernel that could not be saved."""
    seconds: float

    @property
    def speedup(self) -> float | None:
        """The geometric mean over `results`, or None if there are none."""
        results = self.results
        return math.prod(result.speedup ** (1 / len(results)) for result in results) if results else None


def contender_name(config: Config) -> str:
    return brief(config) if config.kernel else "unpack first"


def checked_budget(name: str, seconds: Any) -> float | None:
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ArgumentError(f"{name} must be a positive number of seconds, not {seconds!r}")
    return float(seconds)
