"""The way that every call takes: by a shortcut, by its arrays' signatures, or on copies of its arrays."""

from typing import Any

from jitgemm import process
from jitgemm.arrays.library import LIBRARIES, Library, Loan, library_of, settle
from jitgemm.dispatch.epilogue_operands import by_slot, is_number
from jitgemm.dispatch.forms import PACKING, PER_CALL, Form
from jitgemm.dispatch.host_arrays import on_copies
from jitgemm.dispatch.layouts import Scattered
from jitgemm.dispatch.prepared import NO_EXTRAS, ONE, SCALES, Prepared
from jitgemm.dispatch.shortcut import never, shortcut_for
from jitgemm.errors import ArgumentTypeError
from jitgemm.gpu.streams import stream_handle
from jitgemm.spec import checks
from jitgemm.spec.operands import EXTRAS, OPERANDS, SLOTS
from jitgemm.spec.packing import Packed

# For calls whose operands have as many elements, but other layouts or keywords.
_MOST_SHORTCUTS = 8


def split(keywords: dict[str, Any], activation: Any) -> tuple[dict[str, Any], dict[str, Any], Any, Any, int | None]:
    """A call's options, its optional operands, alpha, beta and its stream. An epilogue's operands may be numbers."""
    options, extras, stream = {}, {}, keywords.get("stream")
    for name, value in keywords.items():
        if name not in PER_CALL:
            options[name] = value
        elif value is not None and name in OPERANDS:
            extras[name] = value
    extras |= by_slot(activation, keywords.get("operands"))
    if (sm_count := options.get("sm_count")) is not None and type(sm_count) is not int:
        options["sm_count"] = checks.integer("sm_count", sm_count, 1)  # a tensor, say, whose value can change
    alpha, beta = keywords.get("alpha", ONE), keywords.get("beta", ONE)
    return options, extras, alpha, beta, None if stream is None else stream_handle(stream)


def execute(form: Form, a: Any, b: Any, out: Any, keywords: dict[str, Any]) -> Any:
    library = LIBRARIES.get(type(a)) or library_of(a)
    calls, guess = process.current.calls, None
    if type(b) is not type(a) and isinstance(b, Packed):
        b, keywords = b.storage, {**keywords, PACKING: b.packing}
    if library.has_guards:
        try:
            cap = keywords.get("sm_count")
            guess = (a.numel(), b.numel(), out is None, form, len(keywords), cap, type(cap))
            shortcuts = calls.recent[guess]
        except (KeyError, TypeError, AttributeError):
            shortcuts = ()
        for repeat in shortcuts:
            if (result := repeat(a, b, out, keywords)) is not None:
                return result

    options, extras, alpha, beta, stream = (
        split(keywords, keywords.get("activation")) if keywords else (keywords, keywords, ONE, ONE, None)
    )
    given_out = out
    if out is not None and options and options.get("quantize_out"):
        out, extras["scale_out"] = codes_and_scales(out)
    if library.on_host:
        again = options | {"alpha": alpha, "beta": beta, "stream": stream, "operands": keywords.get("operands")}
        return on_copies(execute, form, {"a": a, "b": b, "out": out, **extras}, again)
    loans: list[Loan] = []
    describe = library.describe
    a_address, a_signature = describe(a, "x" if form.is_linear else "a", stream, loans)
    b_address, b_signature = describe(b, "weight" if form.is_linear else "b", stream, loans)
    out_address, out_signature = (0, None) if out is None else describe(out, "out", stream, loans)
    kind = (form, *extras, *options.items()) if keywords else form
    key: tuple[Any, ...] = (kind, a_signature, b_signature, out_signature)
    addresses: Any = NO_EXTRAS
    if extras:
        addresses = list(NO_EXTRAS)
        for name, value in extras.items():
            is_array = name not in SLOTS or not is_number(value)
            described = describe(value, form.name_of(name, options), stream, loans) if is_array else (value, None)
            addresses[EXTRAS.index(name)], signature = described
            key += (signature,)
    try:
        prepared = calls.recent[key]
    except (KeyError, TypeError):
        prepared = None
    if prepared is None:
        signatures = {name: each for name, each in zip(("a", "b", "out", *extras), key[1:], strict=True) if each}
        try:
            prepared = calls.get(key, form.prepare, signatures, options)
        except Scattered as refusal:
            a, b = _repacked(refusal, library, a, b, stream, keywords := dict(keywords), loans)
            return execute(form, a, b, given_out, keywords)

    result = completed(
        prepared, library, given_out, (a_address, b_address, out_address, addresses, alpha, beta, stream), loans
    )
    if guess and (repeat := shortcut_for(prepared, library, a, b, out, keywords)) is not never:
        calls.keep(guess, (repeat, *shortcuts[: _MOST_SHORTCUTS - 1]))
    return result


def codes_and_scales(out: Any) -> tuple[Any, Any]:
    if not isinstance(out, tuple | list) or len(out) != 2 or any(each is None for each in out):
        raise ArgumentTypeError("a quantised result is two arrays, so out must be a pair: (values, scales)")
    return out[0], out[1]


def completed(prepared: Prepared, library: Library, out: Any, arguments: tuple[Any, ...], loans: list[Loan]) -> Any:
    """Allocates the result unless `out` is given, launches, and returns it. `arguments` are those of `Prepared.run`."""
    a, b, out_address, extras, alpha, beta, stream = arguments
    if out is None:
        result, out_address = library.empty(prepared.out, stream)
        library.lend_result(result, stream, loans)
        if prepared.scales:
            extras = list(extras)
            scales, extras[SCALES] = library.empty(prepared.scales, stream)
            library.lend_result(scales, stream, loans)
    used = prepared.run(library, a, b, out_address, extras, alpha, beta, stream)
    if loans and used is not None:
        settle(loans, prepared.out.device, used)
    if out is None:
        result = library.deliver(result, used)
        return (result, library.deliver(scales, used)) if prepared.scales else result
    for written in out if prepared.scales else (out,):
        (LIBRARIES.get(type(written)) or library_of(written)).wrote(written, used)
    return out


def _repacked(
    refusal: Scattered,
    library: Library,
    a: Any,
    b: Any,
    stream: int | None,
    keywords: dict[str, Any],
    loans: list[Loan],
) -> tuple[Any, Any]:
    """`a` and `b`, with a packed copy for one of them. The library's copy would not keep to a cap on SMs."""
    source, axes = (b, (0, 2, 3, 1)) if refusal.operand == "b" else (a, None)
    may_copy = refusal.operand and keywords.get("sm_count") is None and library_of(source) is library
    if (copy := library.packed_copy(source, axes, stream) if may_copy else None) is None:
        raise refusal
    if loans:
        device = library.describe(copy, "the copy", None, [])[1][3]
        settle(loans, device, library.stream_for(device, stream))
    if refusal.operand == "a":
        return copy, b
    keywords.update(weight_layout="krsc", constant_b=False)  # the copy is queued work that writes b
    return a, copy
