"""Repeats a call after one check in its library's C code, instead of taking each array's signature.

Every frame and look-up here costs a fiftieth of a launch, so the plainest call is written out in one function.
"""

from collections.abc import Callable, Mapping
from typing import Any

from jitgemm.arrays.library import Loan, settle
from jitgemm.dispatch.prepared import NO_EXTRAS, ONE, PLAIN_TERMS, Prepared
from jitgemm.spec.operands import EXTRAS

# Takes (a, b, out, extras, alpha, beta, stream), where `extras` has the names that it had in the first call.
# Returns the result, or None, having done nothing, for a call that is not like that one.
Shortcut = Callable[[Any, Any, Any, Mapping[str, Any], Any, Any, int | None], Any]


def never(*arguments: Any) -> None:
    return None


def shortcut_for(prepared: Prepared, library: Any, a: Any, b: Any, out: Any, extras: Mapping[str, Any]) -> Shortcut:
    """For a torch call that has just run. A guard does not see addresses, so a, b and out must be fully aligned."""
    arrays = [array for array in (a, b, out, *extras.values()) if array is not None]
    guard = library.guard(arrays) if prepared.is_aligned and prepared.launchers else None
    if not guard or not prepared.launchers:
        return never
    allocates, packed, (a_low, a_high, b_low, b_high) = out is None, prepared.out, prepared.zones
    tracked, forward_ad = any(array.requires_grad for array in arrays), library.forward_ad
    # Kernels read the other operands element by element, so those need only an element's alignment.
    places = [(name, EXTRAS.index(name), array.itemsize - 1) for name, array in extras.items()]
    is_plain = not extras and not prepared.workspace_bytes
    launch, device = prepared.launchers[0].launch, packed.device
    current_stream, changed = library.current_stream, library.changed

    def repeat(a: Any, b: Any, out: Any, extras: Mapping[str, Any], alpha: Any, beta: Any, stream: int | None) -> Any:
        addresses: Any = NO_EXTRAS
        if not extras:
            if not (guard(a, b) if allocates else guard(a, b, out)):
                return None
        elif guard(a, b, *extras.values()) if allocates else guard(a, b, out, *extras.values()):
            addresses = list(NO_EXTRAS)
            for name, index, mask in places:
                addresses[index] = address = extras[name].data_ptr()
                if address & mask:
                    return None
        else:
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
            _lend(library, device, stream, (a, b, *extras.values()), out, allocates)
        if not allocates:
            changed((out,))
        return out

    return repeat


def _lend(library: Any, device: int, stream: int, inputs: tuple[Any, ...], out: Any, allocates: bool) -> None:
    loans: list[Loan] = []
    for array in inputs if allocates else (*inputs, out):
        library.lend_to_stream(array, device, stream, loans)
    if allocates:
        library.lend_result(out, stream, loans)
    if loans:
        settle(loans, device, stream)
