"""The calls that any program may make on a model's layers: each way in which servers and transformers run them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from jitgemm.spec.config import Config
from jitgemm.spec.epilogues import is_gated
from jitgemm.spec.experts import LAYER_FIELDS
from jitgemm.spec.formats import FP8
from jitgemm.spec.request import Fields, Request
from jitgemm.spec.shapes import EVERY_M, Shape
from jitgemm.workloads.models.experts import layer_requests
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.schemes import Scheme
from jitgemm.workloads.models.storage import Storage
from jitgemm.workloads.scope import Scope

_FUSED = ("activation", "operands", "quantize_out")
_UNPACKED = {"b_format": None, "group_size": None, "act_order_k": None}
_UNSCALED = {"scaling": None, "b_dtype": None, "fast_accumulation": False, "quantize_a": False}

Call = tuple[Layer, dict[str, Any], bool]  # the layer's shape, the call's fields, and whether it is optional


def every_request(layer: Layer, label: str, storage: Storage, scope: Scope) -> Iterator[Request]:
    ways = list(_covered(layer, storage))
    if layer.kind == "moe":
        yield from layer_requests(_formats_of_moe(layer, ways, storage), label, scope, storage.dtype)
        return
    of_gemms = scope._replace(fields={name: value for name, value in scope.fields.items() if name not in LAYER_FIELDS})
    calls = _calls(layer, ways, storage, scope.fields)
    for (shaped, fields, optional), packing in product(calls, _packings(layer) if storage.is_packed else [{}]):
        request = of_gemms.request(Shape(EVERY_M, shaped.n, shaped.k), fields | packing, label)
        yield request._replace(layer=shaped, optional=optional)
        if _is_like_deep_gemm(layer, request):
            invariant = replace(request.options, batch_invariant=True)
            yield request._replace(options=invariant, layer=shaped, optional=True)


def _covered(layer: Layer, storage: Storage) -> Iterator[tuple[Layer, Scheme | None]]:
    """The rest is taken as unquantised, which serves a program that dequantises it."""
    for shaped, way in storage.ways(layer):
        if reason := isinstance(way, Scheme) and storage.obstacle(layer, way):
            storage.report(reason)
        yield shaped, way if isinstance(way, Scheme) and not reason else None


def _packings(layer: Layer) -> list[dict[str, Any]]:
    """Checkpoints often leave routers and the LM head plain. MLA's per-head weights are views, and always are."""
    may_be_packed = layer.kind != "per_head" and layer.layout == "col"
    return [{}] * may_be_packed + [_UNPACKED] * (layer.kind not in ("dense", "expert") or not may_be_packed)


def _is_like_deep_gemm(layer: Layer, request: Request) -> bool:
    """Whether DeepGEMM's interface could make this call. Its calls are batch-invariant by default."""
    problem, config = request.problem, request.options.config or Config()
    is_plain = not (
        problem.bias_dtype or problem.activation or problem.b_format or problem.quantize_a or layer.kind == "per_head"
    )
    splits_k = (config.split_k or 1) > 1 or config.stream_k
    is_read = layer.layout == "col" and (problem.dtype == "bf16" or problem.scaling == "block")
    return is_plain and not splits_k and is_read


def _quantised(layer: Layer, ways: list[tuple[Layer, Scheme | None]]) -> list[tuple[Layer, Scheme]]:
    """A quantised weight is [N, K], however the plain one is stored."""
    return [(shaped, scheme) for shaped, scheme in ways if scheme and layer.layout == "col"]


def _is_often_plain(ways: list[tuple[Layer, Scheme | None]], storage: Storage) -> bool:
    """Whether experts are worth their many unquantised kernels."""
    return storage.asked == storage.dtype or not all(scheme and scheme.scalings for _, scheme in ways)


def _formats_of_moe(
    layer: Layer, ways: list[tuple[Layer, Scheme | None]], storage: Storage
) -> Iterator[tuple[Layer, dict[str, Any]]]:
    unscaled = _UNSCALED if storage.has_scales else {}
    for shaped, scheme in _quantised(layer, ways):
        yield from ((shaped, {"b_dtype": scheme.codes, "scaling": each}) for each in scheme.scalings)
        if not scheme.scalings:
            yield shaped, unscaled | scheme.packed(layer.k)
    if _is_often_plain(ways, storage):
        yield layer, unscaled | ({"layout_b": layer.layout} | _UNPACKED if layer.layout == "row" else {})


def _calls(layer: Layer, ways: list[tuple[Layer, Scheme | None]], storage: Storage, given: Fields) -> Iterator[Call]:
    dtype, only_fp8 = storage.dtype, storage.asked in FP8 and layer.kind in ("dense", "expert")
    fused = {name: given[name] for name in _FUSED if name in given}
    for fields in _variants(layer, dtype, fused):
        plain = fields | (_UNSCALED if storage.has_scales else {})
        for shaped, scheme in _quantised(layer, ways):
            for scaling in scheme.scalings:
                scaled = fields | {"dtype": scheme.codes, "scaling": scaling}
                if dtype in ("fp16", "fp32") or scheme.codes not in FP8:
                    scaled = {"out_dtype": dtype} | scaled
                if given.get("quantize_a"):
                    scaled |= {"dtype": dtype, "b_dtype": scheme.codes}
                yield from ((shaped, each, not only_fp8) for each in (scaled, *_grouped(layer, scaled)))
            if not scheme.scalings:
                packed = plain | scheme.packed(layer.k)
                yield from ((shaped, each, True) for each in (packed, *_grouped(layer, packed)))
        # A checkpoint may leave any layer unquantised, and a server may dequantise the rest.
        if not only_fp8:
            yield layer, plain, False
            if dtype in ("bf16", "fp16") and _is_often_plain(ways, storage):
                yield from ((layer, each, True) for each in _grouped(layer, plain))


def _grouped(layer: Layer, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The forms of `grouped_gemm`, and the one more that DeepGEMM's interface has for the weights that servers keep."""
    if layer.kind == "expert":
        like_deep_gemm = (fields["dtype"] == "bf16" or fields.get("scaling") == "block") and layer.layout == "col"
        is_plain = not (fields["activation"] or fields.get("b_dtype") or fields.get("b_format"))
        indexed = like_deep_gemm and layer.gate != "apart" and is_plain
        for grouping in ("offsets", "counts", *["indices"] * indexed):
            yield fields | {"grouping": grouping, "batch": layer.groups}


def _variants(layer: Layer, dtype: str, fused: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The fields of each way in which servers call the layer. Only an MLP's gate has an activation to fuse."""
    fields: dict[str, Any] = {"dtype": dtype, "activation": None, "operands": None, "quantize_out": False}
    fields |= {"bias_dtype": dtype} if layer.bias else {}
    fields |= {"layout_b": "row"} if layer.layout == "row" else {}
    if layer.kind == "per_head":
        # The weight is a view of kv_b_proj's, or a transposed copy of one.
        yield from ({**fields, "batch": layer.groups, "layout_b": layout} for layout in ("col", "row"))
        return
    yield fields
    if fused.get("activation") and layer.gate == ("fused" if is_gated(fused["activation"]) else "apart"):
        yield fields | fused
    if layer.kind in ("router", "head") and dtype != "fp64":
        yield fields | {"out_dtype": "fp32"}
