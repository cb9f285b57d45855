"""The legal configs that are most like one that was refused."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice
from math import log2
from typing import Any

from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields

_SUGGESTIONS = 3

# These never break a rule, and batch_invariant=True sets them, so a suggestion keeps them.
_HARMLESS = (("split_k", 1), ("stream_k", False))

# Changing a field at all counts as this many doublings, so that one larger change beats several small ones.
_PER_FIELD = 0.5
_UNLIKE = 2.0  # the distance between values that have no ratio

_LARGEST_STEP = 1024  # above anything legal, and within what a Config holds

Completions = Callable[[Config], Sequence[Config]]


def nearest_legal(wanted: Config, completions: Completions) -> list[Config]:
    """`wanted` with the least changed, nearest first. `completions` gives a config's legal completions, if any."""
    fields = chosen_fields(wanted)
    loose = [name for name, value in fields.items() if name != "kernel" and (name, value) not in _HARMLESS]
    # Each try builds a search space, so more fields are freed only if fewer were not enough.
    for count in sorted({1, 2, len(loose)} - {0}):
        found = dict.fromkeys(
            replace(wanted, **{name: getattr(config, name) for name in freed})
            for freed in combinations(loose, count)
            for config in completions(replace(wanted, **dict.fromkeys(freed)))
        )
        found |= dict.fromkeys(_neighbours(wanted))
        ranked = sorted(found, key=lambda other: _distance(wanted, other))
        # Checked as written, since a family need not offer the same shapes once more fields are fixed.
        if legal := list(islice(filter(completions, ranked), _SUGGESTIONS)):
            return legal
    return []


def _neighbours(wanted: Config) -> Iterator[Config]:
    """Steps that may be in no search space: a stage more or less, or a dimension halved or doubled in both tiles."""
    if wanted.stages:
        steps = (wanted.stages - 1, wanted.stages + 1)
        yield from (replace(wanted, stages=stages) for stages in steps if 0 < stages <= _LARGEST_STEP)
    shapes = {name: shape for name, shape in chosen_fields(wanted).items() if name in ("tile", "warp_tile")}
    for axis in range(3) if shapes else ():
        for times, over in ((2, 1), (1, 2)):
            if all(shape[axis] % over == 0 and shape[axis] * times <= _LARGEST_STEP for shape in shapes.values()):
                resized: dict[str, Any] = {
                    name: (*shape[:axis], shape[axis] * times // over, *shape[axis + 1 :])
                    for name, shape in shapes.items()
                }
                yield replace(wanted, **resized)


def _distance(wanted: Config, other: Config) -> float:
    pairs = ((value, getattr(other, name)) for name, value in chosen_fields(wanted).items())
    return sum(_PER_FIELD + _doublings(asked, given) for asked, given in pairs if asked != given)


def _doublings(asked: Any, given: Any) -> float:
    if given is None or isinstance(asked, bool):
        return _UNLIKE
    if isinstance(asked, tuple):
        return sum(map(_doublings, asked, given))
    return abs(log2(given / asked))
