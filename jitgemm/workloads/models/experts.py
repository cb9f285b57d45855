"""The calls of `moe` that serve a model's experts."""

from collections.abc import Iterable, Iterator
from typing import Any

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.process import warn_once
from jitgemm.spec.epilogues import is_gated
from jitgemm.spec.packing import ACTIVATIONS
from jitgemm.spec.request import Fields, Request
from jitgemm.spec.shapes import EVERY_M, Shape
from jitgemm.text import shown
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.scope import Scope

# By transformers' names: the function alone, and on a gate.
_FUNCTIONS: dict[str, tuple[str, str | None]] = {"relu": ("relu", None), "gelu": ("gelu", "geglu")}
_FUNCTIONS |= dict.fromkeys(("silu", "swish"), ("silu", "swiglu"))
_FUNCTIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), ("gelu_tanh", "geglu_tanh"))


def activation_after(layer: Layer) -> str | None:
    """None if it is not built in."""
    alone, gated = _FUNCTIONS.get(layer.hidden_act, (None, None))
    return gated if layer.gate == "fused" else alone


def layer_requests(
    formats: Iterable[tuple[Layer, dict[str, Any]]], label: str, scope: Scope, dtype: str
) -> Iterator[Request]:
    """All are optional, since the grouped GEMMs serve the same experts."""
    for layer, format in formats if dtype in ACTIVATIONS else ():
        own: dict[str, Any] = {"dtype": dtype, "batch": layer.groups, "top_k": layer.top_k, "quantize_out": False}
        own |= {"global_experts": layer.global_experts} if layer.global_experts else {}
        own |= {"bias_dtype": dtype, "down_bias_dtype": dtype} if layer.bias else {}
        for activation in _activations(layer, scope.fields):
            try:
                request = scope.request(Shape(EVERY_M, layer.n, layer.k), own | activation | format, label)
            except (ArgumentError, ArgumentTypeError) as error:  # the flags may be meant for the other layers
                warn_once(f"leaving out the model's moe calls: {error}")
            else:
                yield request._replace(layer=layer, optional=True)


def _activations(layer: Layer, given: Fields) -> Iterator[dict[str, Any]]:
    if own := activation_after(layer):
        yield {"activation": own, "operands": None}
    if given.get("activation") and is_gated(given["activation"]) == (layer.gate == "fused"):
        yield {}
    elif not own:
        kind = "a gated" if layer.gate == "fused" else "its"
        warn_once(f"leaving out the model's moe calls: hidden_act is {shown(layer.hidden_act)}; pass {kind} activation")
