"""The arithmetic of the timing method, which needs neither torch nor a GPU. docs/performance.md describes it."""

import random
from collections.abc import Collection
from typing import TypeVar

Name = TypeVar("Name")

TURN_US = 1500

_ROTATED_BYTES = 200 << 20
_MOST_COPIES = 256
_MOST_CALLS = 1000


def copies_of(weight_bytes: int) -> int:
    """Enough distinct weights that none is still in the L2 when its turn comes again."""
    return max(2, min(_MOST_COPIES, -(-_ROTATED_BYTES // max(1, weight_bytes))))


def calls_per_turn(copies: int, rough_us: float, turn_us: float) -> int:
    """Whole rotations, so that a turn never starts on a weight that the last one has just read."""
    return copies * max(1, min(round(turn_us / rough_us / copies), _MOST_CALLS // copies))


def turns(names: Collection[Name], rounds: int) -> list[Name]:
    """One round to warm up and `rounds` more, each in an order of its own."""
    return [name for number in range(rounds + 1) for name in random.Random(number).sample(list(names), len(names))]
