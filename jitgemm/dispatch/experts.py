"""`moe`: an expert layer's call, from its arrays to its launches."""

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from jitgemm import process
from jitgemm.arrays.host import upload
from jitgemm.arrays.library import Library, Loan, library_of
from jitgemm.arrays.view import FOREIGN, HOST, Signature
from jitgemm.dispatch import first_use, overlap
from jitgemm.dispatch.calls import completed
from jitgemm.dispatch.epilogue_operands import by_slot, is_number, name_of
from jitgemm.dispatch.expert_arrays import FIELDS, OPTIONAL, WEIGHTS, LayerArrays, layer_arrays
from jitgemm.dispatch.host_arrays import filled, host_signature, new_on_host
from jitgemm.dispatch.launcher import GemmLauncher, launcher_for
from jitgemm.dispatch.prepared import NO_EXTRAS, ONE, handed_over, scalar
from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver
from jitgemm.gpu.streams import stream_handle
from jitgemm.kernels.arguments import ROUTES, terms_of
from jitgemm.planning.experts import Layer, resolve_layer
from jitgemm.planning.launch import workspace_of
from jitgemm.spec import checks
from jitgemm.spec.operands import SLOTS, Operands
from jitgemm.spec.options import OPTIONS, Options, options_from
from jitgemm.spec.packing import Packed, Packing

KEYWORDS = frozenset((*OPTIONAL, *FIELDS, *OPTIONS, "operands", "stream")) - {"constant_b"}

# For each part of a layer, the caller's arrays that it takes beside x and out.
_TAKES = {
    "sort": {},
    "gate_up": {"b": "gate_up", "bias": "gate_up_bias", "scale_b": "gate_up_scale", **{slot: slot for slot in SLOTS}},
    "down": {"b": "down", "bias": "down_bias", "scale_b": "down_scale"},
    "combine": {"c": "addend"},
}


def layer_result(given: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """`given` has x, the weights, the routes and out, by their names in `moe`."""
    checks.keywords("moe", keywords, KEYWORDS)
    activation, library, out = keywords["activation"], library_of(given["x"]), given.pop("out")
    stream = None if (stream := keywords.pop("stream", None)) is None else stream_handle(stream)
    if keywords.get("sm_count") is not None:
        keywords["sm_count"] = checks.integer("sm_count", keywords["sm_count"], 1)
    arrays, numbers, packings = dict(given), {}, {}
    for slot, value in by_slot(activation, keywords.pop("operands", None)).items():
        if is_number(value):
            numbers[slot] = scalar(name_of(slot, activation), value, "fp32")
        else:
            arrays[slot] = value
    for name in WEIGHTS:
        if isinstance(weight := given[name], Packed):
            arrays[name], packings[name] = weight.storage, weight.packing
    for name in OPTIONAL:
        if (array := keywords.pop(name, None)) is not None:
            arrays[name] = array
    if out is not None:
        arrays["out"] = out
    return (_on_copies if library.on_host else _on_gpu)(arrays, numbers, packings, keywords, stream)


def _on_gpu(
    arrays: dict[str, Any],
    numbers: dict[str, float],
    packings: dict[str, Packing],
    keywords: dict[str, Any],
    stream: int | None,
) -> Any:
    library, calls = library_of(arrays["x"]), process.current.calls
    kind, guess = (PreparedLayer, *arrays, *packings.items(), *keywords.items()), None
    loans: list[Loan] = []
    if library.has_guards and stream is None:
        guess = (kind, arrays["x"].numel())
    if guess and (repeated := _repeated(guess, library, arrays)):
        prepared, addresses = repeated
    else:
        addresses, signatures = {}, {}
        for name, array in arrays.items():
            label = name_of(name, keywords["activation"]) if name in SLOTS else name
            addresses[name], signatures[name] = library.describe(array, label, stream, loans)
        prepared = calls.get((kind, *signatures.values()), _prepare, signatures, packings, keywords)
        if guess and _are_aligned(addresses) and (guard := library.guard(list(arrays.values()))):
            calls.keep(guess, (guard, prepared))
    arguments = (addresses["x"], 0, addresses.get("out", 0), addresses | numbers, ONE, ONE, stream)
    return completed(prepared, library, arrays.get("out"), arguments, loans)


def _repeated(guess: Any, library: Any, arrays: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The last call that was like this one, and the addresses. One guard costs less than one array's signature."""
    try:
        guard, prepared = process.current.calls.recent[guess]
    except (KeyError, TypeError):
        return None
    if not guard(*arrays.values()) or library.modes() or library.forward_ad._current_level >= 0:
        return None
    if library.records_gradients() and any(each.requires_grad for each in arrays.values()):
        return None
    addresses = {name: each.data_ptr() for name, each in arrays.items()}
    return (prepared, addresses) if _are_aligned(addresses) else None


def _are_aligned(addresses: dict[str, Any]) -> bool:
    """A guard does not see addresses."""
    return not functools.reduce(operator.or_, addresses.values()) & 15


def _on_copies(
    arrays: dict[str, Any],
    numbers: dict[str, float],
    packings: dict[str, Packing],
    keywords: dict[str, Any],
    stream: int | None,
) -> Any:
    """Mistakes are reported before anything is copied. Packed weights are on the call's GPU already."""
    hosted = {name: each for name, each in arrays.items() if name not in packings}
    signatures = {name: host_signature(name_of(name, keywords["activation"]), each) for name, each in hosted.items()}
    signatures |= {name: ((each.nbytes,), None, "int8", HOST, 0, 0) for name, each in packings.items()}
    view = layer_arrays(signatures, packings, keywords).views["out"]
    overlap.check_distinct_elements(view)
    out = hosted.pop("out") if "out" in hosted else new_on_host(view)
    device = (
        library_of(arrays["down"]).describe(arrays["down"], "down", None, [])[1][3]
        if packings
        else driver.current_device()
    )
    copies = {name: upload(each, device) for name, each in hosted.items()} | {name: arrays[name] for name in packings}
    return filled((out,), _on_gpu(copies, numbers, packings, keywords, stream))


def _prepare(
    signatures: Mapping[str, Signature], packings: Mapping[str, Packing], keywords: Mapping[str, Any]
) -> "PreparedLayer":
    arrays, options = layer_arrays(signatures, packings, keywords), options_from(keywords)
    return PreparedLayer(
        arrays, options, resolve_layer(arrays.problem, driver.device(arrays.views["x"].device).target, options)
    )


class PreparedLayer:
    """As `Prepared` is for a GEMM."""

    scales = None

    def __init__(self, arrays: LayerArrays, options: Options, layer: Layer) -> None:
        self._arrays, self._options, self._layer = arrays, options, layer
        self.out, self._launches = arrays.views["out"], layer.launches
        overlap.check_distinct_elements(self.out)
        # Only the last launch writes out, and by then x has been read.
        self._zones = {
            name: overlap.danger_zone(self.out, view) for name, view in arrays.views.items() if name not in ("x", "out")
        }
        self._pack_terms, self._workspace_bytes = terms_of(arrays.problem.slots).pack, workspace_of(self._launches)
        self._is_foreign = bool((arrays.views["x"].flags | self.out.flags) & FOREIGN)
        # Each launch, with the index in `Operands` and the name of each array or number that it takes from the call.
        self._steps: list[tuple[GemmLauncher, list[tuple[int, str]]]] | None = None

    def run(self, library: Library, x: int, _: int, out: int, addresses: dict[str, Any], *rest: Any) -> int | None:
        """`addresses` has the epilogue's numbers too. Returns the stream on which `out` is being written."""
        if not self._launches:
            return None
        device, stream = self.out.device, rest[-1]
        self._check_addresses(addresses | {"out": out})
        if (steps := self._steps) is None:
            steps = self._steps = list(self._loaded())
        routes = ROUTES.pack(addresses["expert_ids"], addresses["expert_weights"], addresses.get("expert_map", 0))
        handle = library.stream_for(device, stream)
        with library.scratch(self._workspace_bytes, device, stream) as workspace:
            for launcher, taken in steps:
                at = [x, 0, out, *NO_EXTRAS]
                for index, name in taken:
                    at[index] = addresses[name]
                launcher.place(at, workspace)
                terms = self._pack_terms(workspace, ONE, ONE, *at[3:]) + routes
                launcher.launch_placed(at[0], at[1], at[2], terms[: launcher.terms_bytes], handle)
        return handed_over(self._is_foreign, device, stream, handle)

    def _loaded(self) -> Iterator[tuple[GemmLauncher, list[tuple[int, str]]]]:
        (problem, views, matrices, fields), device = self._arrays, self.out.device
        first_use.load_kernels(problem, self._options, self._launches, device)
        given = {*views, *problem.slots}
        for part, takes in _TAKES.items():
            taken = [(Operands._fields.index(operand), name) for operand, name in takes.items() if name in given]
            for launch in getattr(self._layer, part):
                yield launcher_for(launch, matrices[part], device, None, **fields), taken

    def _check_addresses(self, addresses: Mapping[str, int]) -> None:
        views, out = self._arrays.views, addresses["out"]
        for name, view in views.items():
            if not addresses[name]:
                raise ArgumentError(f"{view.name} has a null address; pass an array that has memory of its own")
        for name, (low, high) in self._zones.items():
            is_in_place = name == "addend" and addresses[name] == out and overlap.same_elements(views[name], self.out)
            if low < out - addresses[name] < high and not is_in_place:
                overlap.check_disjoint(self.out, out, views[name], addresses[name], name == "addend")
