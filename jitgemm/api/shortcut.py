"""Repeats a call after one check in its library's C code, instead of taking each array's signature.

Every frame and look-up here costs a fiftieth of a launch, so the plainest call is written out in one function.
"""

from collections.abc import Callable, Sequence
from operator import and_
from typing import Any

from jitgemm.api.prepared import NO_EXTRAS, ONE, PLAIN_TERMS, Prepared
from jitgemm.runtime.arrays.library import Loan, settle

# Takes (a, b, out, extras, alpha, beta, stream), where `extras` is None if they all are. Returns the result, or None,
# having done nothing, for a call that is not like the one it was made from.
Shortcut = Callable[[Any, Any, Any, Sequence[Any] | None, Any, Any, int | None], Any]


def never(*arguments: Any) -> None:
    return None


def shortcut_for(prepared: Prepared, library: Any, a: Any, b: Any, out: Any, extras: Sequence[Any] | None) -> Shortcut:
    """For a torch call that has just run. A guard does not see addresses, so a, b and out must be fully aligned."""
    arrays = [array for array in (a, b, out, *(extras or ())) if array is not None]
    guard = library.guard(arrays) if prepared.is_aligned and prepared.launchers else None
    if not guard or not prepared.launchers:
        return never
    allocates, absent = out is None, extras and [array is None for array in extras]
    packed, (a_low, a_high, b_low, b_high) = prepared.out, prepared.zones
    tracked, forward_ad = any(array.requires_grad for array in arrays), library.forward_ad
    masks = prepared.extra_masks
    is_plain = not extras and not prepared.workspace_bytes
    launch, device = prepared.launchers[0].launch, packed.device
    current_stream, changed = library.current_stream, library.changed

    def lend(stream: int, out: Any, *inputs: Any) -> None:
        loans: list[Loan] = []
        for array in (*inputs, None if allocates else out):
            if array is not None:
                library.lend_to_stream(array, device, stream, loans)
        if allocates:
            library.lend_result(out, stream, loans)
        if loans:
            settle(loans, device, stream)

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
        if forward_ad._current_level >= 0 or (tracked and library.records_gradients()):
            return None
        a_address, b_address = a.data_ptr(), b.data_ptr()
        if allocates:
            out, address = library.empty(packed, stream)
        else:
            address = out.data_ptr()
        if (a_address | b_address | address) & 15:
            return None

        if (
            is_plain
            and alpha is ONE
            and beta is ONE
            and a_address
            and b_address
            and address
            and not (a_low < address - a_address < a_high or b_low < address - b_address < b_high)
        ):
            launch(a_address, b_address, address, PLAIN_TERMS, current_stream(device) if stream is None else stream)
        else:
            prepared.run(library, a_address, b_address, address, addresses, alpha, beta, stream)
        if stream is not None and stream != current_stream(device):
            lend(stream, out, a, b, *(extras or ()))
        if not allocates:
            changed((out,))
        return out

    return repeat
