"""The arithmetic of the timing method, which needs neither torch nor a GPU. docs/performance.md describes it."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import median
from typing import TypeVar

Name = TypeVar("Name")

TURN_US = 1500

_ROTATED_BYTES = 200 << 20
_MOST_COPIES = 256
_MOST_CALLS = 1000
_NEIGHBOURS = 3  # on each side of a turn
_POLISHES = 10
_LEAST_TIME = 1e-3  # where a turn was too short for the events to tell


def copies_of(weight_bytes: int) -> int:
    """Enough distinct weights that none is still in the L2 when its turn comes again."""
    return max(2, min(_MOST_COPIES, -(-_ROTATED_BYTES // max(1, weight_bytes))))


def calls_per_turn(copies: int, rough_us: float, turn_us: float) -> int:
    """Whole rotations, so that a turn never starts on a weight that the last one has just read."""
    return copies * max(1, min(round(turn_us / rough_us / copies), _MOST_CALLS // copies))


def turns(names: Collection[Name], rounds: int) -> list[Name]:
    """One round to warm up and `rounds` more, each in an order of its own."""
    return [name for number in range(rounds + 1) for name in random.Random(number).sample(list(names), len(names))]


def at_one_clock(names: Sequence[Name], times: Sequence[float]) -> dict[Name, float]:
    """Each contender's typical time, from consecutive turns during which the GPU's clock has moved.

    At the power limit it moves by several percent within a race, far more than good configs differ by. So each turn
    is measured against how slow its neighbours were for their own contenders, and the two are refined in turn.
    """
    times = [max(time, _LEAST_TIME) for time in times]
    typical = plain = _medians(names, times)
    for _ in range(_POLISHES):
        seen = [time / typical[name] for name, time in zip(names, times, strict=True)]
        around = (seen[max(0, at - _NEIGHBOURS) : at] + seen[at + 1 : at + 1 + _NEIGHBOURS] for at in range(len(seen)))
        better = _medians(names, [time / median(each or [1]) for time, each in zip(times, around, strict=True)])
        # Only halfway, or two contenders that judge each other would swing back and forth.
        typical = {name: (typical[name] + better[name]) / 2 for name in typical}
    # Neighbours settle only the ratios.
    level = median([plain[name] / typical[name] for name in typical] or [1])
    return {name: time * level for name, time in typical.items()}


def _medians(names: Sequence[Name], times: Sequence[float]) -> dict[Name, float]:
    by_name = defaultdict(list)
    for name, time in zip(names, times, strict=True):
        by_name[name].append(time)
    return {name: median(each) for name, each in by_name.items()}
