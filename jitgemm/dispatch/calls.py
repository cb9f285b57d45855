"""The way that every call takes: by a shortcut, by its arrays' signatures, or on copies of its arrays."""

from typing import Any

from jitgemm import process
from jitgemm.arrays.library import LIBRARIES, Library, Loan, library_of, settle
from jitgemm.dispatch.forms import PER_CALL, Form
from jitgemm.dispatch.host_arrays import on_copies
from jitgemm.dispatch.layouts import Scattered
from jitgemm.dispatch.prepared import NO_EXTRAS, ONE
from jitgemm.dispatch.shortcut import shortcut_for
from jitgemm.gpu.streams import stream_handle
from jitgemm.spec import checks
from jitgemm.spec.operands import EXTRAS

NOTHING: dict[str, Any] = {}  # never written


def per_call(keywords: dict[str, Any]) -> tuple[dict[str, Any], Any, Any, int | None]:
    """Takes the optional operands, alpha, beta and the stream out of a call's keywords."""
    extras = {}
    for name in EXTRAS:
        if name in keywords and (array := keywords.pop(name)) is not None:
            extras[name] = array
    if not keywords:
        return extras, ONE, ONE, None
    stream = keywords.pop("stream", None)
    return (
        extras,
        keywords.pop("alpha", ONE),
        keywords.pop("beta", ONE),
        stream if stream is None else stream_handle(stream),
    )


def execute(form: Form, a: Any, b: Any, out: Any, keywords: dict[str, Any]) -> Any:
    """`keywords` are the call's own dict, which this changes."""
    library = LIBRARIES.get(type(a)) or library_of(a)
    extras, alpha, beta, stream = NOTHING, ONE, ONE, None
    kind: Any = form
    if keywords:
        if not PER_CALL.isdisjoint(keywords):
            extras, alpha, beta, stream = per_call(keywords)
        if (sm_count := keywords.get("sm_count")) is not None and type(sm_count) is not int:
            keywords["sm_count"] = checks.integer("sm_count", sm_count, 1)  # a tensor, say, whose value can change
        kind = (form, *extras, *keywords, *keywords.values())

    calls, guess = process.current.calls, None
    if library.has_guards:
        try:
            guess = (a.numel(), b.numel(), out is None, kind)
            repeat = calls.recent[guess]
        except (KeyError, TypeError, AttributeError):
            pass
        else:
            if (result := repeat(a, b, out, extras, alpha, beta, stream)) is not None:
                return result
    elif library.on_host:
        again = keywords | {"alpha": alpha, "beta": beta, "stream": stream}
        return on_copies(execute, form, {"a": a, "b": b, "out": out, **extras}, again)

    loans: list[Loan] = []
    describe = library.describe
    a_address, a_signature = describe(a, "x" if form.is_linear else "a", stream, loans)
    b_address, b_signature = describe(b, "weight" if form.is_linear else "b", stream, loans)
    out_address, out_signature = (0, None) if out is None else describe(out, "out", stream, loans)
    key: tuple[Any, ...] = (kind, a_signature, b_signature, out_signature)
    addresses: Any = NO_EXTRAS
    if extras:
        addresses = list(NO_EXTRAS)
        for name, array in extras.items():
            addresses[EXTRAS.index(name)], signature = describe(array, form.name_of(name, keywords), stream, loans)
            key += (signature,)
    try:
        prepared = calls.recent[key]
    except (KeyError, TypeError):
        prepared = None
    if prepared is None:
        signatures = {name: each for name, each in zip(("a", "b", "out", *extras), key[1:], strict=True) if each}
        try:
            prepared = calls.get(key, form.prepare, signatures, keywords)
        except Scattered as refusal:
            a, b = _repacked(refusal, library, a, b, stream, keywords, loans)
            return execute(form, a, b, out, keywords | extras | {"alpha": alpha, "beta": beta, "stream": stream})

    result = out
    if out is None:
        result, out_address = library.empty(prepared.out, stream)
        library.lend_result(result, stream, loans)
    used = prepared.run(library, a_address, b_address, out_address, addresses, alpha, beta, stream)
    if loans and used is not None:
        settle(loans, prepared.out.device, used)
    if guess:
        calls.keep(guess, shortcut_for(prepared, library, a, b, out, extras))
    if out is None:
        return library.deliver(result, used)
    (LIBRARIES.get(type(out)) or library_of(out)).wrote(out, used)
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
