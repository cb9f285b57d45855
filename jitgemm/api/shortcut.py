"""Recognises a repeated call by one check in its library's C code, instead of by each array's signature.

The table's key is only a guess at which call this is. The guard decides.
"""

from typing import Any

from jitgemm.api.prepared import Prepared, Remembered
from jitgemm.runtime.arrays.library import Library


def recognise(
    table: Remembered, settings: Any, a: Any, b: Any, out: Any, c: Any, bias: Any
) -> tuple[Prepared, int, int, int, int, int] | None:
    """The prepared call and the addresses of a, b, out, c and bias, or None to take the long way."""
    try:
        prepared = table.recent[a.numel(), b.numel(), out is None, c is None, bias is None, settings]
    except (KeyError, TypeError, AttributeError):
        return None
    arrays: tuple[Any, ...] = (a, b) if out is None else (a, b, out)
    if c is not None:
        arrays += (c,)
    if bias is not None:
        arrays += (bias,)
    if not prepared.guard(*arrays):
        return None
    a, b = a.data_ptr(), b.data_ptr()
    out = 0 if out is None else out.data_ptr()
    c = 0 if c is None else c.data_ptr()
    bias = 0 if bias is None else bias.data_ptr()
    return None if (a | b | out | c | bias) & 15 else (prepared, a, b, out, c, bias)


def memorise(table: Remembered, settings: Any, library: Library, prepared: Prepared, *arrays: Any) -> None:
    """`arrays` are those of `recognise`. A guard does not see addresses, so only fully aligned calls are kept."""
    a, b, out, c, bias = arrays
    guard = library.guard([array for array in arrays if array is not None]) if prepared.is_aligned else None
    if guard:
        prepared.guard = guard
        table.keep((a.numel(), b.numel(), out is None, c is None, bias is None, settings), prepared)
