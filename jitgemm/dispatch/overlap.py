"""Refuses an `out` that shares memory with itself or with an input."""

import numpy as np

from jitgemm.arrays.view import View, numpy_stand_in
from jitgemm.errors import ArgumentError
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import OPERANDS, SLOTS, Operands

# Bounds NumPy's search for a shared element, which is exponential at worst.
_MAX_WORK = 100_000


def check_distinct_elements(out: View) -> None:
    if 0 in out.shape:
        return
    reach = 0
    for stride, extent in sorted((abs(s), e) for s, e in zip(out.strides, out.shape, strict=True) if e > 1):
        if stride <= reach:
            raise ArgumentError(f"{out}, so it may overlap itself; pass an array whose elements are distinct")
        reach += stride * (extent - 1)


def danger_zone(out: View, source: View) -> tuple[int, int]:
    """The open interval of (out's address - source's address) in which their byte ranges meet."""
    if 0 in out.shape or 0 in source.shape:
        return 0, 0
    (out_start, out_end), (start, end) = _byte_range(out), _byte_range(source)
    return start - out_end, end - out_start


def same_elements(one: View, other: View) -> bool:
    """Whether the views are identical when their addresses are."""
    return (one.shape, one.dtype) == (other.shape, other.dtype) and all(
        extent == 1 or x == y for extent, x, y in zip(one.shape, one.strides, other.strides, strict=True)
    )


def check_disjoint(out: View, out_address: int, source: View, source_address: int, may_be_same: bool = False) -> None:
    """Exact, since views whose ranges meet may only interleave, as two column slices of one buffer do."""
    arrays = [
        numpy_stand_in(at, v.shape, v.strides, v.dtype) for v, at in ((out, out_address), (source, source_address))
    ]
    if np.may_share_memory(arrays[0], arrays[1], max_work=_MAX_WORK):  # type: ignore[arg-type]
        but = ", unless it is exactly the same view" * may_be_same
        raise ArgumentError(f"{out.name} overlaps {source.name}, which it must not{but}; pass a separate array")


def _byte_range(view: View) -> tuple[int, int]:
    size = DTYPES[view.dtype].bytes
    reaches = [stride * (extent - 1) * size for stride, extent in zip(view.strides, view.shape, strict=True)]
    return sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches) + size


def may_be_out(name: str, view: View, out: View) -> bool:
    """Whether each of its elements is read only for the result that then replaces it."""
    return name in ("c", *SLOTS) and same_elements(view, out)


def check_out_is_separate(views: Operands[View], *addresses: int) -> None:
    placed = [(name, view, at) for name, view, at in zip(OPERANDS, views, addresses, strict=True) if view]
    for target, out, out_address in (each for each in placed if each[0] in ("out", "scale_out")):
        for name, view, address in placed:
            in_place = target == "out" and address == out_address and may_be_out(name, view, out)
            if name != target and not in_place:
                check_disjoint(out, out_address, view, address, name in ("c", *SLOTS) and target == "out")
