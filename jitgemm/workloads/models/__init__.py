"""The GEMMs of a language model, from its Hugging Face config.json."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from jitgemm.process import log
from jitgemm.spec.config import Config
from jitgemm.spec.documents import within
from jitgemm.spec.epilogues import is_gated
from jitgemm.spec.experts import LAYER_FIELDS
from jitgemm.spec.formats import FP8, dtype_name
from jitgemm.spec.request import Fields, Request
from jitgemm.spec.shapes import EVERY_M, Shape
from jitgemm.text import clipped
from jitgemm.workloads.models.architectures import describe
from jitgemm.workloads.models.experts import layer_requests
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.quantisation import UNBLOCKED, WITHOUT_FP8, Fp8, fp8_of
from jitgemm.workloads.scope import Scope

_FUSED = ("activation", "operands", "quantize_out")
_UNPACKED = {"b_format": None, "group_size": None, "act_order_k": None}


def config_file(path: Path) -> Path:
    return path / "config.json" if os.path.isdir(path) else path


def requests_for(config: Mapping[str, Any], name: str, scope: Scope) -> Iterator[Request]:
    model = describe(config)
    asked = dtype_name("dtype", scope.fields["dtype"]) if "dtype" in scope.fields else None
    dtype = asked if asked and asked not in FP8 else model.dtype()
    if dtype in FP8:  # which says how the weights are stored, and not what lies between the layers
        asked, dtype = asked or dtype, "bf16"
    is_packed = bool(scope.fields.get("b_format"))
    fp8 = _fp8(None if is_packed else model.quantisation(), asked, scope.fields.get("scaling"), dtype)
    if dtype == "fp32" and not asked:
        log.warning("this model is stored in fp32 and is taken as such; if it is served in bf16, pass that dtype")
    of_gemms = scope._replace(fields={name: value for name, value in scope.fields.items() if name not in LAYER_FIELDS})
    for tp, ep in product(scope.tp, scope.ep):
        for layer in model.layers(tp, ep):
            ranks = (f"(tp {tp})" * (tp > 1), f"(ep {ep})" * (ep > 1 and layer.kind in ("expert", "moe")))
            label = " ".join(filter(None, (name, layer.name, *ranks)))
            with within(layer.name):
                if layer.kind == "moe":
                    yield from layer_requests(layer, label, scope, dtype, fp8, asked)
                    continue
                calls = _calls(layer, dtype, fp8, asked, scope.fields)
                for (fields, optional), packing in product(calls, _packings(layer) if is_packed else [{}]):
                    request = of_gemms.request(Shape(EVERY_M, layer.n, layer.k), fields | packing, label)
                    yield request._replace(layer=layer, optional=optional)
                    if _is_like_deep_gemm(layer, request):
                        invariant = replace(request.options, batch_invariant=True)
                        yield request._replace(options=invariant, layer=layer, optional=True)


def _packings(layer: Layer) -> list[dict[str, Any]]:
    """Checkpoints often leave routers and the LM head plain. MLA's per-head weights are views, and always are."""
    return [{}] * (layer.kind != "per_head") + [_UNPACKED] * (layer.kind not in ("dense", "expert"))


def _is_like_deep_gemm(layer: Layer, request: Request) -> bool:
    """Whether DeepGEMM's interface could make this call. Its calls are batch-invariant by default."""
    problem, config = request.problem, request.options.config or Config()
    is_plain = not (
        problem.bias_dtype or problem.activation or problem.b_format or problem.quantize_a or layer.kind == "per_head"
    )
    splits_k = (config.split_k or 1) > 1 or config.stream_k
    return is_plain and not splits_k and (problem.dtype == "bf16" or problem.scaling == "block")


def _fp8(scheme: Mapping[str, Any] | None, asked: str | None, scaling: str | None, dtype: str) -> Fp8 | None:
    """What the caller asks for wins over what the checkpoint says."""
    stored = fp8_of(scheme) if scheme else None
    if asked and asked in FP8:
        stored = Fp8(asked, stored.scalings if stored else UNBLOCKED)
    elif scheme and not stored:
        log.warning(
            "this model is quantised (%s); its layers are taken as %s, which serves those that stay unquantised or are "
            "dequantised. For packed weights, pass their b_format and group_size",
            clipped(str(scheme.get("quant_method", "by an unnamed method"))),
            dtype,
        )
    return stored._replace(scalings=(scaling,)) if stored and scaling else stored


def _calls(
    layer: Layer, dtype: str, fp8: Fp8 | None, asked: str | None, given: Fields
) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each call's fields, and whether it is optional."""
    is_quantised, only_fp8 = bool(fp8) and layer.kind in ("dense", "expert"), asked in FP8
    fused = {name: given[name] for name in _FUSED if name in given}
    for fields in _variants(layer, dtype, fused):
        if fp8 and is_quantised:
            for scaling in fp8.scalings:
                scaled = fields | {"dtype": fp8.dtype, "scaling": scaling}
                scaled |= {"out_dtype": dtype} if dtype in ("fp16", "fp32") else {}
                if given.get("quantize_a"):
                    scaled |= {"dtype": dtype, "b_dtype": fp8.dtype}
                yield from ((each, not only_fp8) for each in (scaled, *_grouped(layer, scaled)))
        # A checkpoint may leave any layer unquantised, and a server may dequantise the rest.
        if not (is_quantised and only_fp8):
            plain = fields | (WITHOUT_FP8 if fp8 else {})
            yield plain, False
            if dtype in ("bf16", "fp16") and (asked or not fp8):
                yield from ((each, True) for each in _grouped(layer, plain))


def _grouped(layer: Layer, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The forms of `grouped_gemm`, and the one more that DeepGEMM's interface has for the weights that servers keep."""
    if layer.kind == "expert":
        like_deep_gemm = fields["dtype"] == "bf16" or fields.get("scaling") == "block"
        indexed = like_deep_gemm and layer.gate != "apart" and not (fields["activation"] or fields.get("b_dtype"))
        for grouping in ("offsets", "counts", *["indices"] * indexed):
            yield fields | {"grouping": grouping, "batch": layer.groups}


def _variants(layer: Layer, dtype: str, fused: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The fields of each way in which servers call the layer. Only an MLP's gate has an activation to fuse."""
    fields = {"dtype": dtype, "activation": None, "operands": None, "quantize_out": False} | (
        {"bias_dtype": dtype} if layer.bias else {}
    )
    if layer.kind == "per_head":
        # The weight is a view of kv_b_proj's, or a transposed copy of one.
        yield from ({**fields, "batch": layer.groups, "layout_b": layout} for layout in ("col", "row"))
        return
    yield fields
    if fused.get("activation") and layer.gate == ("fused" if is_gated(fused["activation"]) else "apart"):
        yield fields | fused
    if layer.kind in ("router", "head") and dtype != "fp64":
        yield fields | {"out_dtype": "fp32"}
