"""Finds the weights in a model that transformers has built. Importing this module imports torch."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from jitgemm.workloads.models.layers import Layer
from jitgemm.workloads.models.weights import Weight

_ROUTERS = ("Router", "Gate", "Gating")
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts")
_GATES: dict[str, Any] = {"gate_proj": "apart", "up_proj": "apart", "gate_up_proj": "fused"}

# What stands for an expert's function when its class has one that no config names, such as gpt-oss's clamped one.
_OWN_FUNCTION = "the model's own"


def weights_in(model: Any) -> Iterator[Weight]:
    modules, plan, head = dict(model.named_modules()), model.tp_plan or {}, model.get_output_embeddings()
    text_config = model.config.get_text_config()
    roots = [path for path, each in modules.items() if getattr(each, "config", None) is text_config]
    language = "" if text_config is model.config or not roots else f"{roots[0]}."
    for path, module in modules.items():
        parent = modules[path.rpartition(".")[0]]
        style, head_dim = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", path)), getattr(parent, "head_dim", None)
        is_in_tower = module is not head and not path.startswith(language)
        for layer in _layers_of(path, module, parent, text_config):
            layer = layer._replace(kind="head") if module is head else layer
            yield Weight(path, layer._replace(modules=layer.modules or (path,)), style, head_dim, is_in_tower)


def _layers_of(path: str, module: Any, parent: Any, config: Any) -> Iterator[Layer]:
    name, class_name = path.rpartition(".")[2], type(module).__name__
    own = dict(module.named_parameters(recurse=False))
    bias, weight = "bias" in own, own.get("weight")
    if isinstance(module, torch.nn.MultiheadAttention):  # it multiplies by the whole weight, or by its thirds
        for n, k in (each.shape for each in own.values() if each.ndim == 2):
            for rows in dict.fromkeys((n, module.embed_dim, max(module.embed_dim, n - module.embed_dim))):
                yield Layer(name, rows, k, bias="in_proj_bias" in own, is_served=False)
    elif ("Experts" in class_name or name == "experts") and any(each.ndim == 3 for each in own.values()):
        yield from _experts(path, module, own, parent, config)
    elif weight is None or weight.ndim != 2 or not weight.numel():
        return
    elif isinstance(module, Conv1D):
        yield Layer(name, weight.shape[1], weight.shape[0], bias=bias, layout="row")
    elif class_name.endswith(_ROUTERS) or (isinstance(module, torch.nn.Linear) and _is_router(name, parent)):
        yield Layer("router", weight.shape[0], weight.shape[1], "router", bias)
    elif isinstance(module, torch.nn.Linear):
        n, k = weight.shape
        if groups := getattr(module, "n_groups", None):  # block-diagonal
            yield Layer(name, n // groups, k, "per_head", groups=groups)
        else:
            gate = _GATES.get(name) if hasattr(parent, "gate_proj") == hasattr(parent, "up_proj") else None
            kind: Any = "unquantised" if n == 1 or name == "weights_proj" else "dense"
            yield Layer(name, n, k, kind, bias, gate, hidden_act=_function_of(parent, config) if gate else "")


def _is_router(name: str, parent: Any) -> bool:
    return type(parent).__name__.endswith(_ROUTERS) or (name in ("gate", "router") and hasattr(parent, "experts"))


def _experts(path: str, module: Any, own: dict[str, Any], parent: Any, config: Any) -> Iterator[Layer]:
    stacked = {name: each.shape for name, each in own.items() if each.ndim == 3}
    first, down = stacked.get("gate_up_proj", stacked.get("up_proj")), stacked.get("down_proj")
    # Llama 4 stores [experts, in, out] without saying so.
    is_transposed = getattr(
        module, "is_transposed", bool(first and down and first[2] == 2 * down[1] and first[1] == down[2])
    )
    is_whole = bool(first and down and len(stacked) == 2)
    for name, (count, *sides) in stacked.items():
        n, k = sides[::-1] if is_transposed else sides
        layer = Layer(f"experts.{name}", n, k, "expert", f"{name}_bias" in own, groups=count)
        layer = layer._replace(layout="row" if is_transposed else "col")
        # Checkpoints hold each expert's projections as modules of their own.
        parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        layer = layer._replace(modules=tuple(f"{path}.0.{part}" for part in parts))
        if name != "down_proj" and is_whole:
            gate: Any = "fused" if name == "gate_up_proj" else None
            layer = layer._replace(gate=gate, hidden_act=_function_of(module, config), top_k=_top_k(parent, config))
            layer = layer._replace(is_interleaved=not getattr(module, "is_concatenated", True))
        yield layer


def _top_k(block: Any, config: Any) -> int | None:
    values = (getattr(holder, name, None) for holder in (block, *block.children(), config) for name in _TOP_K)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _function_of(module: Any, config: Any) -> str:
    gate = getattr(type(module), "_apply_gate", None)
    if gate and gate.__name__ != "_default_apply_gate":
        return _OWN_FUNCTION
    config = getattr(module, "config", config)
    names = (getattr(config, name, None) for name in ("mlp_hidden_act", "hidden_activation", "hidden_act"))
    return next((name for name in names if isinstance(name, str)), _OWN_FUNCTION)
