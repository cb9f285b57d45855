"""The calls of `moe` that serve a model's experts."""

from collections.abc import Iterator
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.process import warn_once
from jitgemm.spec.epilogues import is_gated
from jitgemm.spec.packing import ACTIVATIONS
from jitgemm.spec.request import Fields, Request
from jitgemm.spec.shapes import EVERY_M, Shape
from jitgemm.text import shown
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.quantisation import WITHOUT_FP8, Fp8
from jitgemm.workloads.scope import Scope

# By transformers' names for the gate's function.
_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
_GATED |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "geglu_tanh")


def layer_requests(
    layer: Layer, label: str, scope: Scope, dtype: str, fp8: Fp8 | None, asked: str | None
) -> Iterator[Request]:
    """All are optional, since the grouped GEMMs serve the same experts. `asked` is the dtype that the caller named."""
    if dtype not in ACTIVATIONS:
        return
    formats: list[dict[str, Any]] = [{"b_dtype": fp8.dtype, "scaling": each} for each in fp8.scalings] if fp8 else [{}]
    formats += [WITHOUT_FP8] * bool(fp8 and asked == dtype)
    own: dict[str, Any] = {"dtype": dtype, "batch": layer.groups, "top_k": layer.top_k, "quantize_out": False}
    own |= {"global_experts": layer.global_experts} if layer.global_experts else {}
    own |= {"bias_dtype": dtype, "down_bias_dtype": dtype} if layer.bias else {}
    for activation in _activations(layer, scope.fields):
        for format in formats:
            try:
                request = scope.request(Shape(EVERY_M, layer.n, layer.k), own | activation | format, label)
            except (ArgumentError, ArgumentTypeError) as error:  # the flags may be meant for the other layers
                warn_once(f"leaving out the model's moe calls: {error}")
            else:
                yield request._replace(layer=layer, optional=True)


def _activations(layer: Layer, given: Fields) -> Iterator[dict[str, Any]]:
    if own := _GATED.get(layer.hidden_act):
        yield {"activation": own, "operands": None}
    if is_gated(given.get("activation")):
        yield {}
    elif not own:
        warn_once(
            f"leaving out the model's moe calls: hidden_act is {shown(layer.hidden_act)}; pass a gated activation"
        )
