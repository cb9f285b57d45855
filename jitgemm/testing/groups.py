"""What a vector of groups means, worked out on the host."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from jitgemm.spec.basics import ceil_div


def groups_of(
    grouping: str, vector: Sequence[int], count: int, m: int, k: int, alignment: int = 1
) -> list[tuple[int, slice, slice]]:
    """Each (group, rows, range of K) to be multiplied. Entries that are out of range mean what they do to a kernel."""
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
