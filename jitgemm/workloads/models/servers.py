"""A model's layers as vLLM and SGLang hold them, and so the calls that jitgemm's plugin makes there."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from itertools import product
from typing import Any

from jitgemm.errors import ArgumentError, UnsupportedError
from jitgemm.jit.program import Program
from jitgemm.process import warn_once
from jitgemm.spec.formats import FP8
from jitgemm.spec.request import Companions, Request, options_of
from jitgemm.spec.target import Target
from jitgemm.workloads import served
from jitgemm.workloads.models.experts import activation_after
from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.model import Model
from jitgemm.workloads.models.schemes import Scheme, Uncovered
from jitgemm.workloads.models.storage import Storage
from jitgemm.workloads.scope import Scope
from jitgemm.workloads.served import Left, ServedLayer

# The server decides everything else, and the plugin preloads the kernels of every M and every cap.
_SETTINGS = ("dtype", "scaling", "batch_invariant")

_PACKED = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "moe")
_NEVER_PACKED = ("fused_qkv_a_proj", "q_b_proj", "q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "router")
# Whether these are packed depends on the class that a server gives them, which is known only for the models by hand.
_PACKED_BY_CLASS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "fused_qkv_a_proj")

# The multiples that the servers' kernels for MXFP4 experts pad their width and the hidden size to. Which kernel a
# server picks depends on the packages beside it, and the weights are padded before the plugin sees them.
_MXFP4_PADDINGS = ((64, 1), (128, 128), (128, 256))


def served_requests(config: Any, name: str, scope: Scope) -> Iterator[Request]:
    scope.allow_only(_SETTINGS)
    model, target, options = Model(config, by_class=True), scope.target(), options_of(scope.fields)
    storage = Storage(model, scope, _dtype_for_fp32(model, scope))
    if "scaling" in scope.fields and storage.asked not in FP8:
        raise ArgumentError("scaling says how the server quantises a model as it loads, so it needs an FP8 dtype too")
    try:
        served.check_served(target, storage.dtype)
    except Left as reason:
        raise UnsupportedError(f"the plugin for {scope.engine} would take no layer: {reason}") from None
    flags = shlex.join(("--model", scope.origin, "--for", str(scope.engine), "--dtype", storage.dtype))
    companions: Companions | None = Companions(tuple(_programs(model, storage.dtype, target, scope)), flags)
    for tp, ep in product(scope.tp, scope.ep):
        layers = model.layers(tp, ep, with_towers=False)
        kinds = {layer.kind for layer in layers}
        if "expert" in kinds and "moe" not in kinds and not scope.lora:
            scope.on_uncovered("no kernels are warmed for the experts, since jitgemm cannot tell how they are routed")
        for layer in layers:
            for held in _offered(layer, model, storage, scope, tp == 1 < max(scope.tp)):
                try:
                    problem = served.served_problem(held, target, options)
                except Left as reason:
                    _note_left(layer, reason)
                else:
                    request = served.served_request(problem, options, layer.label(name, tp, ep))
                    yield request._replace(layer=layer, companions=companions)
                    companions = None


def _note_left(layer: Layer, reason: Left) -> None:
    if layer.kind not in ("unquantised", "router"):  # which are too small to matter
        warn_once(f"the plugin leaves {layer.name} to the server: {reason}")


def _dtype_for_fp32(model: Model, scope: Scope) -> str:
    is_gemma = str(model.fields.get("model_type")).startswith("gemma")
    # vLLM runs embedding and classifying models in fp16.
    is_pooling = re.search(r"(?<!LMHead)Model\b|Classification\b", str(model.fields.get("architectures")))
    return "bf16" if is_gemma or (scope.engine == "vllm" and not is_pooling) else "fp16"


def _programs(model: Model, dtype: str, target: Target, scope: Scope) -> Iterator[Program]:
    if scope.engine == "vllm" and (width := model.config.count("hidden_size")):
        with contextlib.suppress(Left):
            yield served.served_norm(width, dtype, target)


def _offered(layer: Layer, model: Model, storage: Storage, scope: Scope, is_replicated: bool) -> Iterator[ServedLayer]:
    if not layer.is_served or layer.kind in ("expert", "per_head") or (scope.lora and layer.kind == "moe"):
        return
    ways = list(storage.ways(layer))
    if layer.kind == "router" and model.config.get("model_type") == "qwen3_moe":  # which vLLM may quantise
        ways = list(dict.fromkeys((*ways, *((layer, way) for _, way in storage.ways(layer._replace(kind="dense"))))))
    for shaped, way in ways:
        try:
            if isinstance(way, Scheme) and (obstacle := storage.obstacle(layer, way)):
                raise Left(obstacle)
            if not isinstance(way, Uncovered):
                yield from _as_held(shaped, way, model, storage.dtype, scope, is_replicated)
        except Left as reason:
            _note_left(layer, reason)


def _as_held(
    layer: Layer, way: Scheme | None, model: Model, dtype: str, scope: Scope, is_replicated: bool
) -> Iterator[ServedLayer]:
    """For a model that is not known by hand, each form that a server might give the layer."""
    adds_bias = layer.bias and not (layer.kind == "head" and scope.engine == "sglang")
    fields = _format(layer, way, model) | ({"bias_dtype": dtype} if adds_bias else {})
    shapes = [layer]
    activations: list[str | None] = [None]
    if layer.kind == "moe":
        fields |= {"batch": layer.groups, "top_k": layer.top_k, "activation": _expert_activation(layer, model, scope)}
        fields |= {"global_experts": layer.global_experts} if layer.global_experts else {}
        if layer.bias:
            is_wide = scope.engine == "sglang" and fields.get("b_format") != "mxfp4"
            fields |= dict.fromkeys(("bias_dtype", "down_bias_dtype"), "fp32" if is_wide else dtype)
        fields |= {"weighted_input": True} if model.config.get("model_type") == "llama4_text" else {}
        if fields.get("b_format") == "mxfp4":
            shapes = [layer.padded(*multiples) for multiples in _MXFP4_PADDINGS]
    elif layer.gate == "fused" and not scope.lora:  # whose adapters add to the projection's result
        # An MLP that SGLang keeps whole on every rank may branch on its number of tokens, and so cannot be traced.
        may_stay_apart = not model.architecture or (scope.engine == "sglang" and is_replicated)
        # SGLang runs the first Gemma with the exact GELU, whatever its config says.
        is_exact = (scope.engine, model.config.get("model_type")) == ("sglang", "gemma")
        activations = ["geglu" if is_exact else activation_after(layer), *[None] * may_stay_apart]
    for shaped, may_pack, activation in product(shapes, _may_pack(layer, model, scope), activations):
        yield ServedLayer(shaped.n, shaped.k, dtype, fields, may_pack, activation)


def _format(layer: Layer, way: Scheme | None, model: Model) -> dict[str, Any]:
    if way is None:
        return {}
    if not way.scalings:
        return way.packed(layer.k)
    if way.codes != "e4m3" or model.quantisation.method == "fbgemm_fp8":
        raise Left(f"it does not take {way.codes} layers of {model.quantisation.method or 'the server'}")
    return {"b_dtype": way.codes, "scaling": "block" if "block" in way.scalings else "row"}


def _expert_activation(layer: Layer, model: Model, scope: Scope) -> str:
    if layer.is_interleaved:
        return served.INTERLEAVED_SWIGLU
    if layer.gate and model.config.get("swiglu_limit"):
        return served.CLAMPED_SWIGLU
    if not layer.gate and layer.hidden_act == "relu2":
        return served.SQUARED_RELU
    if not (layer.gate and (activation := activation_after(layer))):
        raise Left(f"its activation is {layer.hidden_act}")
    # SGLang's experts have the exact GELU alone.
    return "geglu" if (scope.engine, activation) == ("sglang", "geglu_tanh") else activation


def _may_pack(layer: Layer, model: Model, scope: Scope) -> tuple[bool, ...]:
    name = layer.name.rpartition(".")[2]
    if layer.kind == "head":
        return (False,) if scope.lora else tuple(not is_tied for is_tied in model.ties_head())
    if name in _PACKED_BY_CLASS and not model.architecture:
        return True, False
    return (True,) if name in _PACKED else (False,) if name in _NEVER_PACKED else (True, False)
