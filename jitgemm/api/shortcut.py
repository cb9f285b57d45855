"""Repeats a call after one check in its library's C code, instead of taking each array's signature.

Every frame and look-up here costs a fiftieth of a launch, so the plainest call is written out in one function.
"""

from collections.abc import Callable, Sequence
from operator import and_
from typing import Any

from jitgemm.api.prepared import NO_EXTRAS, ONE, PLAIN_TERMS, Prepared
from jitgemm.runtime.arrays.library import Library

# Takes (a, b, out, extras, alpha, beta, stream), where `extras` is None if they all are. Returns the result, or None,
# having done nothing, for a call that is not like the one it was made from.
Shortcut = Callable[[Any, Any, Any, Sequence[Any] | None, Any, Any, int | None], Any]


def never(*arguments: Any) -> None:
    return None


def shortcut_for(
    prepared: Prepared, library: Library, a: Any, b: Any, out: Any, extras: Sequence[Any] | None
) -> Shortcut:
    """For a call that has just run. A guard does not see addresses, so a, b and out must be fully aligned."""
    arrays = [array for array in (a, b, out, *(extras or ())) if array is not None]
    guard = library.guard(arrays) if prepared.is_aligned and prepared.launchers else None
    if not guard or not prepared.launchers:
        return never
    allocates, absent = out is None, extras and [array is None for array in extras]
    packed, tracked, (a_low, a_high, b_low, b_high) = prepared.out, prepared.tracked, prepared.zones
    masks = prepared.extra_masks
    is_plain = not extras and not prepared.workspace_bytes
    launch, device = prepared.launchers[0].launch, packed.device

    def repeat(
        a: Any, b: Any, out: Any, extras: Sequence[Any] | None, alpha: Any, beta: Any, stream: int | None
    ) -> Any:
        addresses: Sequence[int] = NO_EXTRAS
        if extras is None:
            if absent or not (guard(a, b) if allocates else guard(a, b, out)):
                return None
        else:
            given = [array for array in extras if array is not None]
            if [array is None for array in extras] != absent or not (
                guard(a, b, *given) if allocates else guard(a, b, out, *given)
            ):
                return None
            addresses = [0 if array is None else array.data_ptr() for array in extras]
            if any(map(and_, addresses, masks)):
                return None
        a, b = a.data_ptr(), b.data_ptr()
        if allocates:
            out, address = library.empty(packed, stream)
        else:
            address = out.data_ptr()
        if (a | b | address) & 15:
            return None

        if (
            is_plain
            and alpha is ONE
            and beta is ONE
            and a
            and b
            and address
            and not (a_low < address - a < a_high or b_low < address - b < b_high)
            and not (tracked and library.records_gradients())
        ):
            launch(a, b, address, PLAIN_TERMS, library.current_stream(device) if stream is None else stream)
        else:
            prepared.run(library, a, b, address, addresses, alpha, beta, stream)
        if not allocates:
            library.changed((out,))
        return out

    return repeat
