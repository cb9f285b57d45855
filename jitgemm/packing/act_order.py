"""Sorts an act-order weight's columns, so that each group's lie together."""

from typing import Any, NamedTuple

import numpy as np

from jitgemm.spec.packing import BLOCK_K, LEAST_GROUP, Blocks


class Sorted(NamedTuple):
    group_size: int
    order: Any  # the source's column for each stored one, or -1 for padding
    groups: Any  # the source's group for each stored one


def sorted_columns(format: str, group_of_column: Any) -> Sorted:
    """A tensor-parallel shard has an uneven part of each group, which is padded to the size that costs least."""
    groups, counts = np.unique(group_of_column, return_counts=True)
    sizes = [size for size in range(BLOCK_K, 0, -LEAST_GROUP) if BLOCK_K % size == 0]
    size = min(sizes, key=lambda size: int((-(-counts // size)).sum()) * size * Blocks(format, size).bytes)
    stored = -(-counts // size)
    padding = stored * size - counts
    places = np.arange(len(group_of_column)) + np.repeat(np.cumsum(padding) - padding, counts)
    order = np.full(places[-1] + 1, -1, np.int32)
    order[places] = np.argsort(group_of_column, kind="stable")
    return Sorted(size, order, np.repeat(groups, stored).astype(np.int32))
