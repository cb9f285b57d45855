"""The table of row layouts: how a call's matrices are stacked, or cut into groups."""

from typing import NamedTuple


class RowLayout(NamedTuple):
    """Shapes have a letter for each dimension. G counts the groups, or the matrices of a plain batch."""

    a: str
    b: str
    out: str
    groups: str = ""  # the int32 vector that describes the groups
    wording: str = ""  # follows "8 groups", and precedes MxNxK
    cuts: str = ""  # the dimension whose share each group reads on the GPU
    alignments: range = range(1, 2)  # the rows of a block, on whose multiples groups begin
    clears_unowned: bool = False  # whether a call may allocate a result with rows that no group owns


ROW_LAYOUTS = {
    None: RowLayout("GMK", "GKN", "GMN"),
    "offsets": RowLayout("MK", "GKN", "MN", "G", "by offsets, sharing the rows of", "m", range(1, 4097), True),
    "counts": RowLayout("GMK", "GKN", "GMN", "G", "by counts, each at most", "m", clears_unowned=True),
    "indices": RowLayout("MK", "GKN", "MN", "M", "by indices, sharing the rows of", "m", range(8, 4097)),
    "k": RowLayout("MK", "KN", "GMN", "G", "sharing the K of", "k"),
}

GROUPINGS = tuple(filter(None, ROW_LAYOUTS))


def dynamic_for(grouping: str | None) -> str:
    """The dimension that counts the tokens, and so by default stays an argument of the kernel."""
    return ROW_LAYOUTS.get(grouping, ROW_LAYOUTS[None]).cuts or "m"
