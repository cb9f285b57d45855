"""The choices that shape a call's kernel and launch."""

from dataclasses import dataclass
from typing import Any

from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.problem import MAX_EXTENT, Problem
from jitgemm.spec.quoting import shown


@dataclass(frozen=True, kw_only=True)
class Options:
    sm_count: int | None = None
    config: Config | None = None
    constant_b: bool = False
    batch_invariant: bool = False
    dynamic: str = "m"
    expected_m: int | None = None  # rows in a typical group; it only guides the planner

    def __post_init__(self) -> None:
        if self.sm_count is not None:
            try:
                object.__setattr__(self, "sm_count", checks.integer("sm_count", self.sm_count, 1, 2**64))
            except ArgumentError as error:
                raise ArgumentError(f"{error}; leave it out to use every SM") from None
        if self.expected_m is not None:
            object.__setattr__(self, "expected_m", checks.integer("expected_m", self.expected_m, 0, MAX_EXTENT))
        if self.config is not None and not isinstance(self.config, Config):
            raise ArgumentTypeError(f"config must be a jitgemm.Config, not {self.config!r}")
        for name in ("constant_b", "batch_invariant"):
            object.__setattr__(self, name, checks.flag(name, getattr(self, name)))
        if not isinstance(self.dynamic, str) or not set(self.dynamic) <= set("mnk"):
            raise ArgumentError(
                f"dynamic must name the dimensions that stay arguments, such as 'm', 'k' or '', not {self.dynamic!r}"
            )
        object.__setattr__(self, "dynamic", "".join(letter for letter in "mnk" if letter in self.dynamic))


def dynamic_for(grouping: object, given: str | None = None) -> str:
    """By default, the dimension that counts the tokens."""
    return given if given is not None else "k" if grouping == "k" else "m"


def options_for(problem: Problem, dynamic: str | None = None, **others: Any) -> Options:
    """For the functions that take a `Problem`, which this checks too."""
    if not isinstance(problem, Problem):
        raise ArgumentTypeError(f"problem must be a jitgemm.Problem, not {shown(problem)}")
    return Options(dynamic=dynamic_for(problem.grouping, dynamic), **others)
