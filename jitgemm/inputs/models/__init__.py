"""The GEMMs of a language model, from its Hugging Face config.json."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jitgemm.inputs.files import within
from jitgemm.inputs.models.architectures import describe
from jitgemm.inputs.models.layers import Layer
from jitgemm.inputs.request import Request
from jitgemm.inputs.scope import Scope
from jitgemm.inputs.shapes import EVERY_M, Shape
from jitgemm.spec.problem import is_gated

_log = logging.getLogger("jitgemm")


def config_file(path: Path) -> Path:
    return path / "config.json" if os.path.isdir(path) else path


def requests_for(config: Mapping[str, Any], name: str, scope: Scope) -> Iterator[Request]:
    model = describe(config)
    dtype = scope.fields.get("dtype") or model.dtype()
    if method := model.quantisation():
        _log.warning(
            "this model is quantised (%s), and jitgemm has no kernels for such weights; its layers are taken as %s, "
            "which serves those that stay unquantised or are dequantised",
            method,
            dtype,
        )
    if dtype == "fp32" and "dtype" not in scope.fields:
        _log.warning("this model is stored in fp32 and is taken as such; if it is served in bf16, pass that dtype")
    for tp in scope.tp:
        for layer in model.layers(tp):
            label = " ".join(filter(None, (name, layer.name, f"(tp {tp})" * (tp > 1))))
            with within(layer.name):
                for fields in _variants(layer, dtype, scope.fields.get("activation")):
                    yield scope.request(Shape(EVERY_M, layer.n, layer.k), fields, label)._replace(layer=layer)


def _variants(layer: Layer, dtype: str, activation: Any) -> Iterator[dict[str, Any]]:
    """The fields of each way in which servers call the layer. Only an MLP's gate has an activation to fuse."""
    fields = {"dtype": dtype, "activation": None} | ({"bias_dtype": dtype} if layer.bias else {})
    if layer.kind == "per_head":
        # The weight is a view of kv_b_proj's, or a transposed copy of one.
        yield from ({**fields, "batch": layer.groups, "layout_b": layout} for layout in ("col", "row"))
        return
    yield fields
    if activation is not None and layer.gate == ("fused" if is_gated(activation) else "apart"):
        yield fields | {"activation": activation}
    if layer.kind in ("router", "head") and dtype != "fp64":
        yield fields | {"out_dtype": "fp32"}
