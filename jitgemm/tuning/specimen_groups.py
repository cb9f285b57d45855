"""Uneven groups for the tuner to race a problem on."""

from typing import NamedTuple

import numpy as np

from jitgemm.spec.basics import ceil_div
from jitgemm.spec.problem import Problem
from jitgemm.testing.groups import groups_of

_UNEVENNESS = 0.3
_INDEXED_BLOCK = 128  # as DeepGEMM's callers lay their rows out


class Grouped(NamedTuple):
    vector: list[int]
    alignment: int
    pieces: list[tuple[int, slice, slice]]  # each (group, rows, range of K) that has rows


def grouped(problem: Problem, expected_m: int | None) -> Grouped:
    grouping, count, m, k = str(problem.grouping), problem.batch, problem.m, problem.k
    shares = 1 + _UNEVENNESS * np.random.default_rng(count).uniform(-1, 1, count)
    alignment = _INDEXED_BLOCK if grouping == "indices" else 1
    typical = m if expected_m is None else max(1, expected_m)
    if grouping == "counts":
        vector = np.clip(np.rint(shares * typical), 1, m)
    else:
        total = k if grouping == "k" else ceil_div(min(m, typical * count), alignment)
        vector = np.rint(shares.cumsum() / shares.sum() * total)
    if grouping == "indices":
        owners = np.searchsorted(vector, np.arange(m) // alignment, side="right")
        vector = np.where(owners < count, owners, -1)
    entries = vector.astype(int).tolist()
    pieces = groups_of(grouping, entries, count, m, k, alignment)
    return Grouped(entries, alignment, [piece for piece in pieces if piece[1].stop > piece[1].start])
