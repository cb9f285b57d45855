"""Repeats a call after one check in its library's C code, instead of taking each array's signature.

Every frame and look-up here costs a fiftieth of a launch, so the plainest call is written out in one function.
"""

from collections.abc import Callable
from typing import Any

from jitgemm.arrays.library import Loan, settle
from jitgemm.dispatch.epilogue_operands import is_number, slot_names
from jitgemm.dispatch.forms import PER_CALL
from jitgemm.dispatch.prepared import NO_EXTRAS, ONE, PLAIN_TERMS, Prepared
from jitgemm.gpu.streams import stream_handle
from jitgemm.spec.epilogues import epilogue_of
from jitgemm.spec.operands import EXTRAS, NAMED_EXTRAS

# Takes (a, b, out, keywords). Returns the result, or None, having done nothing, for a call that is not like the one
# that it was made from.
Shortcut = Callable[[Any, Any, Any, dict[str, Any]], Any]

_PLAIN_NUMBERS = (float, int)


def never(*arguments: Any) -> None:
    return None


def shortcut_for(prepared: Prepared, library: Any, a: Any, b: Any, out: Any, keywords: dict[str, Any]) -> Shortcut:
    """For a torch call that has just run. A guard does not see addresses, so a, b and out must be fully aligned."""
    named = [name for name in NAMED_EXTRAS if keywords.get(name) is not None]
    operands = keywords.get("operands")
    if prepared.scales or (operands is not None and type(operands) is not dict):
        return never
    # Of the epilogue's operands, these are arrays, these are numbers, and the others are left to their defaults.
    slots = {name: EXTRAS.index(slot) for slot, name in slot_names(prepared.activation).items()}
    of_operands = tuple(name for name in slots if (slots[name], name) not in prepared.numbers)
    numbers = [(index, name) for index, name in prepared.numbers if operands and name in operands]
    defaults: list[Any] = list(NO_EXTRAS)
    for index, name in prepared.numbers:
        defaults[index] = epilogue_of(prepared.activation).defaults.get(name)
    extras: list[Any] = [*map(keywords.get, named), *(operands[name] for name in of_operands if operands)]

    options = {name: value for name, value in keywords.items() if name not in PER_CALL and value is not None}
    arrays = [array for array in (a, b, out, *extras) if array is not None]
    guard = library.guard(arrays) if prepared.is_aligned and prepared.launchers else None
    if not guard or not prepared.launchers or type(options.get("sm_count", 0)) is not int:
        return never
    allocates, packed, (a_low, a_high, b_low, b_high) = out is None, prepared.out, prepared.zones
    tracked, forward_ad = any(array.requires_grad for array in arrays), library.forward_ad
    # Kernels take the other operands at any address, so those need only an element's alignment.
    indices = [*map(EXTRAS.index, named), *map(slots.get, of_operands)]
    zones = {index: zone for index, *zone in prepared.extra_zones}
    # These hold names, and not the arrays, which this must not keep alive.
    places = [
        (at, index, extras[at].itemsize - 1, *zones[index]) for at, index in enumerate(indices) if index is not None
    ]
    absent = [name for name, value in keywords.items() if value is None and name != "stream"]
    spelling, has_only_options = tuple(keywords), len(options) == len(keywords)
    operand_names, chosen = None if operands is None else tuple(operands), tuple(options.items())
    has_scalars = not keywords.keys().isdisjoint(("alpha", "beta", "stream"))
    has_terms, is_one_launch = bool(places or prepared.numbers), not prepared.workspace_bytes
    launch, pack, limit, device = prepared.launchers[0].launch, prepared.pack_terms, prepared.plain_limit, packed.device
    current_stream, changed, modes = library.current_stream, library.changed, library.modes

    def repeat(a: Any, b: Any, out: Any, keywords: dict[str, Any]) -> Any:
        alpha = beta = ONE
        stream = None
        given: Any = ()
        if has_only_options:
            if keywords != options or not (guard(a, b) if allocates else guard(a, b, out)):
                return None
        else:
            if tuple(keywords) != spelling:
                return None
            for name, value in chosen:
                if keywords[name] is not value and keywords[name] != value:
                    return None
            for name in absent:
                if keywords[name] is not None:
                    return None
            if has_scalars:
                alpha, beta = keywords.get("alpha", ONE), keywords.get("beta", ONE)
                if (stream := keywords.get("stream")) is not None:
                    stream = stream_handle(stream)
            given = []
            for name in named:
                given.append(keywords[name])
            if operand_names is not None:
                operands = keywords["operands"]
                if type(operands) is not dict or tuple(operands) != operand_names:
                    return None
                for name in of_operands:
                    given.append(operands[name])
            if not (guard(a, b, *given) if allocates else guard(a, b, out, *given)):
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

        # Whatever is in doubt is left to `prepared.run`, which looks closer.
        is_sure = (
            is_one_launch
            and alpha is ONE
            and beta is ONE
            and a_address
            and b_address
            and address
            and not (a_low < address - a_address < a_high or b_low < address - b_address < b_high)
        )
        terms: Any = NO_EXTRAS
        if has_terms:
            terms = defaults.copy()
            for place, index, mask, low, high in places:
                terms[index] = at = given[place].data_ptr()
                if at & mask:
                    return None
                if not at or low < address - at < high:
                    is_sure = False
            for index, name in numbers:
                terms[index] = value = operands[name]
                if type(value) not in _PLAIN_NUMBERS or not abs(value) < limit:
                    if not is_number(value):
                        return None
                    is_sure = False
        if is_sure:
            packed_terms = pack(0, ONE, ONE, *terms) if has_terms else PLAIN_TERMS
            launch(a_address, b_address, address, packed_terms, current_stream(device) if stream is None else stream)
        else:
            prepared.run(library, a_address, b_address, address, terms, alpha, beta, stream)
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
