"""Times calls in torch's CUDA graphs, since some peers allocate."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch

from jitgemm.planning.roofline import roofline
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.testing import timing

Name = TypeVar("Name")

_SHARE_OF_PEAK = 0.85  # about the most that a GPU sustains
_GUESSED_US = 100  # on a GPU whose peaks are not known


class Rotation(NamedTuple):
    call: Callable[[Any], Any]  # takes one of the copies
    copies: Sequence[Any]
    rough_us: float


def rough_us(problem: Problem, target: Target, expected_m: int | None = None, share_of_bytes: float = 1) -> float:
    roof = roofline(problem, target, target.sm_count, expected_m)
    return max(roof.memory_us * share_of_bytes, roof.arithmetic_us) / _SHARE_OF_PEAK if roof else _GUESSED_US


def times_of(
    rotations: Mapping[Name, Rotation], rounds: int, conditions: AbstractContextManager[None] | None = None
) -> dict[Name, float]:
    """Each one's median microseconds per call."""
    graphs, calls, stream = {name: torch.cuda.CUDAGraph() for name in rotations}, {}, torch.cuda.Stream()
    for name, (call, copies, us) in rotations.items():
        copies = copies[: timing.copies_in_turn(len(copies), us, timing.TURN_US)]
        calls[name] = timing.calls_per_turn(len(copies), us, timing.TURN_US)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            call(copies[0])
            graphs[name].capture_begin()
            for index in range(calls[name]):
                call(copies[index % len(copies)])
            graphs[name].capture_end()
    torch.cuda.synchronize()
    for graph in graphs.values():
        graph.replay()  # the first uploads it
    replays = {name: graph.replay for name, graph in graphs.items()}
    turns = timing.medians(*timing.timed_turns(replays, 0, 1, rounds, conditions))
    return {name: us / calls[name] for name, us in turns.items()}
