"""Repeats a call after one check in its library's C code, instead of taking each array's signature.

Every frame and look-up here costs a fiftieth of a launch, so the plainest call is written out in one function.
"""

from collections.abc import Callable
from typing import Any

from jitgemm.arrays.library import Loan, settle
from jitgemm.dispatch.forms import PER_CALL
from jitgemm.dispatch.prepared import NO_EXTRAS, ONE, PLAIN_TERMS, Prepared
from jitgemm.gpu.streams import stream_handle
from jitgemm.spec.operands import EXTRAS

# Takes (a, b, out, keywords). Returns the result, or None, having done nothing, for a call that is not like the one
# that it was made from.
Shortcut = Callable[[Any, Any, Any, dict[str, Any]], Any]


def never(*arguments: Any) -> None:
    return None


def shortcut_for(prepared: Prepared, library: Any, a: Any, b: Any, out: Any, keywords: dict[str, Any]) -> Shortcut:
    """For a torch call that has just run. A guard does not see addresses, so a, b and out must be fully aligned."""
    extras = {name: keywords[name] for name in EXTRAS if keywords.get(name) is not None}
    options = {name: value for name, value in keywords.items() if name not in PER_CALL and value is not None}
    arrays = [array for array in (a, b, out, *extras.values()) if array is not None]
    guard = library.guard(arrays) if prepared.is_aligned and prepared.launchers else None
    if not guard or not prepared.launchers or type(options.get("sm_count", 0)) is not int:
        return never
    allocates, packed, (a_low, a_high, b_low, b_high) = out is None, prepared.out, prepared.zones
    tracked, forward_ad = any(array.requires_grad for array in arrays), library.forward_ad
    # Kernels read the other operands element by element, so those need only an element's alignment.
    places = [(name, EXTRAS.index(name), array.itemsize - 1) for name, array in extras.items()]
    names = tuple(extras)  # and not the arrays, which this must not keep alive
    absent = [name for name, value in keywords.items() if value is None and name != "stream"]
    spelling, has_only_options = tuple(keywords), len(options) == len(keywords)
    has_scalars = not keywords.keys().isdisjoint(("alpha", "beta", "stream"))
    is_plain = not extras and not prepared.workspace_bytes
    launch, device = prepared.launchers[0].launch, packed.device
    current_stream, changed, modes = library.current_stream, library.changed, library.modes

    def repeat(a: Any, b: Any, out: Any, keywords: dict[str, Any]) -> Any:
        alpha = beta = ONE
        stream = None
        if has_only_options:
            if keywords != options:
                return None
        else:
            if tuple(keywords) != spelling or (options and not options.items() <= keywords.items()):
                return None
            for name in absent:
                if keywords[name] is not None:
                    return None
            if has_scalars:
                alpha, beta = keywords.get("alpha", ONE), keywords.get("beta", ONE)
                if (stream := keywords.get("stream")) is not None:
                    stream = stream_handle(stream)
        given: Any = ()
        addresses: Any = NO_EXTRAS
        if places:
            given, addresses = list(map(keywords.get, names)), list(NO_EXTRAS)
            if not (guard(a, b, *given) if allocates else guard(a, b, out, *given)):
                return None
            for name, index, mask in places:
                addresses[index] = address = keywords[name].data_ptr()
                if address & mask:
                    return None
        elif not (guard(a, b) if allocates else guard(a, b, out)):
            return None
        if modes() or forward_ad._current_level >= 0 or (tracked and library.records_gradients()):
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
            loans: list[Loan] = []
            library.lend_to_stream((a, b, *given, *[out] * (not allocates)), device, stream, loans)
            if allocates:
                library.lend_result(out, stream, loans)
            if loans:
                settle(loans, device, stream)
        if not allocates:
            changed((out,))
        return out

    return repeat
