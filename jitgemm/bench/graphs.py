"""Times calls in torch's CUDA graphs, since some peers allocate."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from jitgemm.planning.roofline import LATENCY_US, SHARE_OF_PEAK, roofline
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.testing import timing

Name = TypeVar("Name")

_GUESSED_US = 100  # on a GPU whose peaks are not known


class Rotation(NamedTuple):
    call: Callable[[Any], Any]  # takes one of the copies
    copies: Sequence[Any]
    rough_us: float


def rough_us(problem: Problem, target: Target, expected_m: int | None = None, share_of_bytes: float = 1) -> float:
    if not (roof := roofline(problem, target, target.sm_count, expected_m)):
        return _GUESSED_US
    return LATENCY_US + max(roof.memory_us * share_of_bytes, roof.arithmetic_us) / SHARE_OF_PEAK


class Graphs(Generic[Name]):
    """A turn of each contender, captured once for any number of races."""

    def __init__(self, rotations: Mapping[Name, Rotation], turn_us: float = timing.TURN_US) -> None:
        self._rotations = rotations  # the graphs point into their memory
        self._graphs = {name: torch.cuda.CUDAGraph() for name in rotations}
        self._calls: dict[Name, int] = {}
        stream = torch.cuda.Stream()
        for name, (call, copies, us) in rotations.items():
            copies = copies[: timing.copies_in_turn(len(copies), us, turn_us)]
            self._calls[name] = timing.calls_per_turn(len(copies), us, turn_us)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                call(copies[0])
                self._graphs[name].capture_begin()
                for index in range(self._calls[name]):
                    call(copies[index % len(copies)])
                self._graphs[name].capture_end()
        torch.cuda.synchronize()
        for graph in self._graphs.values():
            graph.replay()  # the first uploads it

    def turns(
        self, rounds: int, conditions: AbstractContextManager[None] | None = None
    ) -> tuple[list[Name], list[float]]:
        """Whose each turn was, and its microseconds per call."""
        replays = {name: graph.replay for name, graph in self._graphs.items()}
        names, times = timing.timed_turns(replays, 0, 1, rounds, conditions)
        return names, [us / self._calls[name] for name, us in zip(names, times, strict=True)]


def times_of(rotations: Mapping[Name, Rotation], rounds: int) -> dict[Name, float]:
    """Each one's median microseconds per call."""
    return timing.medians(*Graphs(rotations).turns(rounds))
