"""`moe`: an expert layer's call, from its arrays to its launches."""

from collections.abc import Mapping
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
from jitgemm.spec.operands import EXTRAS, SLOTS
from jitgemm.spec.options import OPTIONS, Options, options_from
from jitgemm.spec.packing import Packed, Packing

KEYWORDS = frozenset((*OPTIONAL, *FIELDS, *OPTIONS, "operands", "stream")) - {"constant_b"}

# For each part of a layer, the caller's arrays that it takes beside x and out.
_TAKES = {
    "sort": {},
    "gate_up": {"bias": "gate_up_bias", "scale_b": "gate_up_scale", **{slot: slot for slot in SLOTS}},
    "down": {"bias": "down_bias", "scale_b": "down_scale"},
    "combine": {"c": "addend"},
}


def layer_result(given: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """`given` has x, the weights, the routes and out, by their names in `moe`."""
    checks.keywords("moe", keywords, KEYWORDS)
    activation, library, out = keywords["activation"], library_of(given["x"]), given.pop("out")
    stream = None if (stream := keywords.pop("stream", None)) is None else stream_handle(stream)
    if keywords.get("sm_count") is not None:
        keywords["sm_count"] = checks.integer("sm_count", keywords["sm_count"], 1)
    optional = {name: keywords.pop(name, None) for name in OPTIONAL} | {"out": out}
    operands = by_slot(activation, keywords.pop("operands", None))
    numbers = {slot: operands.pop(slot) for slot, value in list(operands.items()) if is_number(value)}
    numbers = {slot: scalar(name_of(slot, activation), value, "fp32") for slot, value in numbers.items()}
    packings = {name: given[name].packing for name in WEIGHTS if isinstance(given[name], Packed)}
    arrays = given | {name: given[name].storage for name in packings} | operands
    arrays |= {name: each for name, each in optional.items() if each is not None}
    return (_on_copies if library.on_host else _on_gpu)(arrays, numbers, packings, keywords, stream)


def _on_gpu(
    arrays: dict[str, Any],
    numbers: dict[str, float],
    packings: dict[str, Packing],
    keywords: dict[str, Any],
    stream: int | None,
) -> Any:
    library, addresses, signatures = library_of(arrays["x"]), dict[str, Any](numbers), {}
    loans: list[Loan] = []
    for name, array in arrays.items():
        addresses[name], signatures[name] = library.describe(
            array, name_of(name, keywords["activation"]), stream, loans
        )
    key = (PreparedLayer, *signatures.items(), *packings.items(), *keywords.items())
    prepared: Any = process.current.calls.get(key, _prepare, signatures, packings, keywords)
    arguments = (addresses["x"], 0, addresses.get("out", 0), addresses, ONE, ONE, stream)
    return completed(prepared, library, arrays.get("out"), arguments, loans)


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
        self._launchers: dict[str, list[GemmLauncher]] | None = None

    def run(self, library: Library, x: int, _: int, out: int, addresses: dict[str, Any], *rest: Any) -> int | None:
        """`addresses` has the epilogue's numbers too. Returns the stream on which `out` is being written."""
        if not self._launches:
            return None
        (problem, views, matrices, fields), device, stream = self._arrays, self.out.device, rest[-1]
        self._check_addresses(addresses | {"out": out})
        if (launchers := self._launchers) is None:
            first_use.load_kernels(problem, self._options, self._launches, device)
            launchers = self._launchers = {
                part: [launcher_for(launch, matrices[part], device, None, **fields) for launch in launches]
                for part, launches in self._layer._asdict().items()
            }
        routes = ROUTES.pack(addresses["expert_ids"], addresses["expert_weights"], addresses.get("expert_map", 0))
        handle = library.stream_for(device, stream)
        with library.scratch(self._workspace_bytes, device, stream) as workspace:
            for part, taken in _TAKES.items():
                extras = list(NO_EXTRAS)
                for operand, name in taken.items():
                    if name in addresses:
                        extras[EXTRAS.index(operand)] = addresses[name]
                terms = self._pack_terms(workspace, ONE, ONE, *extras) + routes
                for launcher in launchers[part]:
                    launcher.launch(x, addresses.get(part, 0), out, terms, handle)
        return handed_over(bool((views["x"].flags | self.out.flags) & FOREIGN), device, stream, handle)

    def _check_addresses(self, addresses: Mapping[str, int]) -> None:
        views, out = self._arrays.views, addresses["out"]
        for name, view in views.items():
            if not addresses[name]:
                raise ArgumentError(f"{view.name} has a null address; pass an array that has memory of its own")
        for name, (low, high) in self._zones.items():
            is_in_place = name == "addend" and addresses[name] == out and overlap.same_elements(views[name], self.out)
            if low < out - addresses[name] < high and not is_in_place:
                overlap.check_disjoint(self.out, out, views[name], addresses[name], name == "addend")
