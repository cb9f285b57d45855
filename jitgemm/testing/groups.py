"""What a vector of groups means, and how to make one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from random import Random

from jitgemm.spec.basics import ceil_div

_UNEVENNESS = 0.3


def groups_of(
    grouping: str | None, vector: Sequence[int], count: int, m: int, k: int, alignment: int = 1
) -> list[tuple[int, slice, slice]]:
    """Each (group, rows, range of K) to be multiplied. Entries that are out of range mean what they do to a kernel."""
    if grouping is None:
        return [(index, slice(0, m), slice(0, k)) for index in range(count)]
    if grouping == "indices":
        labels = [vector[row - row % alignment] for row in range(m)]
        if any(0 <= own < count and own != of_block for own, of_block in zip(vector, labels, strict=True)):
            labels = list(vector)
        starts = [row for row in range(m) if row == 0 or labels[row] != labels[row - 1]]
        runs = ((labels[start], slice(start, end)) for start, end in pairwise([*starts, m]))
        return [(group, rows, slice(0, k)) for group, rows in runs if 0 <= group < count]
    ends = [max(0, min(entry, k if grouping == "k" else m)) for entry in vector]
    if grouping == "counts":
        return [(group, slice(0, end), slice(0, k)) for group, end in enumerate(ends)]
    if grouping == "k":
        return [(group, slice(0, m), slice(*bounds)) for group, bounds in enumerate(pairwise([0, *ends]))]
    return [
        (group, slice(ceil_div(before, alignment) * alignment, end), slice(0, k))
        for group, (before, end) in enumerate(pairwise(accumulate(ends, max, initial=0)))
    ]


def uneven_shares(count: int, seed: int) -> list[float]:
    """Factors of about 1, for the sizes of groups."""
    random = Random(seed)
    return [1 + _UNEVENNESS * (2 * random.random() - 1) for _ in range(count)]


def vector_for(grouping: str | None, sizes: Sequence[int], alignment: int = 1) -> list[int]:
    """For groups of these sizes, each of which begins on a multiple of `alignment`."""
    if grouping == "indices":
        return [label for group, size in enumerate(sizes) for label in [group] * size + [-1] * (-size % alignment)]
    if grouping == "counts":
        return list(sizes)
    return list(accumulate(sizes, lambda end, size: end + -end % alignment + size)) if grouping else []
