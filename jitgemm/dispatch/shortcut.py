"""Repeats a call after one check in its library's C code, instead of taking each array's signature.

Every frame, loop and look-up here costs a fiftieth of a launch. So, as `dataclasses` does for `__init__`, this writes a
function with just the lines that one kind of call needs. A caller's names and values are bound to it, never written in.
"""

import functools
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, NamedTuple

from jitgemm.arrays.library import Loan, settle
from jitgemm.dispatch.epilogue_operands import is_number, slot_names
from jitgemm.dispatch.forms import PER_CALL
from jitgemm.dispatch.prepared import ONE, PLAIN_TERMS, Prepared
from jitgemm.gpu.streams import stream_handle
from jitgemm.kernels.arguments import terms_among
from jitgemm.spec.epilogues import epilogue_of
from jitgemm.spec.operands import EXTRAS, NAMED_EXTRAS, SLOTS

# Takes (a, b, out, keywords). Returns the result, or None, having done nothing, for a call that is not like the one
# that it was made from.
Shortcut = Callable[[Any, Any, Any, dict[str, Any]], Any]

_SCALARS = ("alpha", "beta", "stream")


def never(*arguments: Any) -> None:
    return None


class _Kind(NamedTuple):
    """All that the function's source depends on."""

    allocates: bool
    tracked: bool  # whether an array requires grad
    is_one_launch: bool
    has_only_options: bool
    options: int  # how many keywords must have the values that they had
    scalars: tuple[str, ...]
    has_operands: bool
    arrays: tuple[str, ...]  # among EXTRAS, like the next two
    numbers: tuple[str, ...]
    defaults: tuple[str, ...]


def shortcut_for(prepared: Prepared, library: Any, a: Any, b: Any, out: Any, keywords: dict[str, Any]) -> Shortcut:
    """For a torch call that has just run. A guard does not see addresses, so a, b and out must be fully aligned."""
    operands, names = keywords.get("operands"), slot_names(prepared.activation)
    is_usual = type(operands) in (dict, NoneType) and type(keywords.get("sm_count")) in (int, NoneType)
    has_unread = any(name not in names.values() for name in operands) if is_usual and operands else False
    if not (is_usual and prepared.is_aligned and prepared.launchers) or prepared.scales or has_unread:
        return never
    given = {name: keywords[name] for name in NAMED_EXTRAS if keywords.get(name) is not None}
    given |= {slot: operands[name] for slot, name in names.items() if operands and name in operands}
    numbers = {EXTRAS[index] for index, _ in prepared.numbers}
    extras = {name: array for name, array in given.items() if name not in numbers}
    arrays = [array for array in (a, b, out, *extras.values()) if array is not None]
    if not (guard := library.guard(arrays)):
        return never

    changing = {*given, *_SCALARS, *["operands"] * (operands is not None)}
    options = {name: value for name, value in keywords.items() if name not in changing}
    kind = _Kind(
        allocates=out is None,
        tracked=any(array.requires_grad for array in arrays),
        is_one_launch=not (prepared.workspace_bytes or prepared.is_looped),
        has_only_options=PER_CALL.isdisjoint(keywords),
        options=len(options),
        scalars=tuple(name for name in _SCALARS if name in keywords),
        has_operands=operands is not None,
        arrays=tuple(extras),
        numbers=tuple(name for name in given if name in numbers),
        defaults=tuple(name for name in names if name not in given),
    )
    # None of these is an array, which a shortcut must not keep alive.
    bound: dict[str, Any] = dict(zip(("a_low", "a_high", "b_low", "b_high"), prepared.zones, strict=True))
    bound |= {f"{slot}_name": name for slot, name in names.items()}
    bound |= {slot: epilogue_of(prepared.activation).defaults[names[slot]] for slot in kind.defaults}
    for place, (name, value) in enumerate(options.items()):
        bound |= {f"name{place}": name, f"value{place}": value}
    for index, low, high in prepared.extra_zones:  # kernels take these at any address that suits an element
        name = EXTRAS[index]
        bound |= {f"{name}_low": low, f"{name}_high": high, f"{name}_mask": extras[name].itemsize - 1}
    bound |= {name: getattr(library, name) for name in ("current_stream", "changed", "modes", "forward_ad")}
    bound |= {"guard": guard, "options": options, "keyword_count": len(keywords), "operand_count": len(operands or ())}
    bound |= {"library": library, "prepared": prepared, "launch": prepared.launchers[0].launch}
    bound |= {"pack": terms_among(prepared.slots, ("alpha", "beta", *extras, *numbers)).pack}
    bound |= {"result": prepared.out, "device": prepared.out.device, "limit": prepared.plain_limit, **_HELPERS}
    exec(_code_for(kind), bound)
    return bound.pop("repeat")  # type: ignore[no-any-return]


@functools.cache
def _code_for(kind: _Kind) -> Any:
    return compile("\n    ".join(("def repeat(a, b, out, keywords):", *_lines(kind))), "<jitgemm shortcut>", "exec")


def _lines(kind: _Kind) -> Iterator[str]:
    if kind.has_only_options:
        yield "if keywords != options: return None" if kind.options else "if keywords: return None"
    else:
        yield "if len(keywords) != keyword_count: return None"
        yield "try:"
        yield from (f"    {line}" for line in _reading_keywords(kind))
        yield "except KeyError: return None"
    arrays = ", ".join(("a", "b", *["out"] * (not kind.allocates), *kind.arrays))
    yield f"if not guard({arrays}) or modes() or forward_ad._current_level >= 0: return None"
    if kind.tracked:
        yield "if library.records_gradients(): return None"
    stream = "stream" if "stream" in kind.scalars else "None"
    if "stream" in kind.scalars:
        yield "if stream is not None: stream = stream_handle(stream)"
    yield from (f"{name}_at = {name}.data_ptr()" for name in ("a", "b", *kind.arrays))
    yield f"out, at = library.empty(result, {stream})" if kind.allocates else "at = out.data_ptr()"
    yield f"if (a_at | b_at | at) & 15{''.join(f' or {x}_at & {x}_mask' for x in kind.arrays)}: return None"

    # Whatever is in doubt is left to `prepared.run`, which looks closer.
    sure = ["at", *(f"{x}_at and not {x}_low < at - {x}_at < {x}_high" for x in ("a", "b", *kind.arrays))]
    sure += [f"{name} is ONE" for name in kind.scalars if name != "stream"]
    sure += [f"type({name}) in PLAIN_NUMBERS and -limit < {name} < limit" for name in kind.numbers]
    terms = {x: f"{x}_at" if x in kind.arrays else x for x in EXTRAS if x in kind.arrays + kind.numbers + kind.defaults}
    packed = f"pack(ONE, ONE, {', '.join(terms.values())})" if terms else "PLAIN_TERMS"
    handle = "current_stream(device)" + " if stream is None else stream" * ("stream" in kind.scalars)
    yield f"if {' and '.join(sure) if kind.is_one_launch else False}: launch(a_at, b_at, at, {packed}, {handle})"
    yield from (f"elif not is_number({name}): return None" for name in kind.numbers)
    factors = ", ".join(name if name in kind.scalars else "ONE" for name in ("alpha", "beta"))
    extras = ", ".join(terms.get(name, "0") for name in EXTRAS)
    yield f"else: prepared.run(library, a_at, b_at, at, [{extras}], {factors}, {stream})"
    if "stream" in kind.scalars:
        new = "out" if kind.allocates else "None"
        yield f"if stream not in (None, current_stream(device)): lend(library, [{arrays}], {new}, device, stream)"
    if not kind.allocates:
        yield "changed((out,))"
    yield "return out"


def _reading_keywords(kind: _Kind) -> Iterator[str]:
    for place in range(kind.options):
        value = f"value{place}"
        yield f"given = keywords[name{place}]"
        yield f"if given is not {value} and ({value} is None or given != {value}): return None"
    if kind.has_operands:
        yield "if type(operands := keywords['operands']) is not dict or len(operands) != operand_count: return None"
    for name in (*kind.scalars, *kind.arrays, *kind.numbers):
        yield f"{name} = operands[{name}_name]" if name in SLOTS else f"{name} = keywords['{name}']"


def _lend(library: Any, arrays: list[Any], result: Any, device: int, stream: int) -> None:
    """For a launch on another stream than the current one."""
    loans: list[Loan] = []
    library.lend_to_stream(arrays, device, stream, loans)
    if result is not None:
        library.lend_result(result, stream, loans)
    if loans:
        settle(loans, device, stream)


_HELPERS: dict[str, Any] = {"ONE": ONE, "PLAIN_TERMS": PLAIN_TERMS, "PLAIN_NUMBERS": (float, int)}
_HELPERS |= {"stream_handle": stream_handle, "is_number": is_number, "lend": _lend}
