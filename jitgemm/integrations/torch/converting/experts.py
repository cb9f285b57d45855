"""The experts of transformers' models, which run as one `moe` call. Its experts interface describes their weights."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.integrations.torch.converting.assumptions import Assumed, assumed_of, still_holds
from jitgemm.integrations.torch.converting.change import (
    Adapter,
    Change,
    Context,
    Left,
    check_untouched,
    checked_weight,
    class_name,
    dtype_of,
    format_for,
    is_intercepted,
    makes_promises,
    stock_class,
    weight_fields,
)
from jitgemm.integrations.torch.converting.symbols import activation_of, gate_of
from jitgemm.integrations.torch.eager import needs_grad
from jitgemm.integrations.torch.experts import moe
from jitgemm.integrations.torch.functional import autocast_dtype
from jitgemm.integrations.torch.layer import are_dense, is_usual
from jitgemm.integrations.torch.operator import is_watched
from jitgemm.integrations.torch.served import HALVES, Served, operand_of
from jitgemm.spec.experts import MAX_TOP_K
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.spec.packing import Packed
from jitgemm.spec.problem import Problem

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")

# The names that modules and configs have for it.
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_experts_per_token")


class Routed(Served, Adapter):
    """Experts that another module calls through `_moe_for`."""

    _activation: str | None
    _assumed: Assumed
    _is_fp8 = False

    def _moe_for(self, x: Tensor, *routing: Tensor) -> Callable[..., Tensor] | None:
        """Takes the ids and their weights, which come from `routing`. None if the module's own forward should run."""
        (first, is_transposed), (second, _) = self._matrices.items()
        gate_up, down = (
            operand_of(getattr(self, first), is_transposed),
            operand_of(getattr(self, second), is_transposed),
        )
        biases = getattr(self, f"{first}_bias", None), getattr(self, f"{second}_bias", None)
        if isinstance(x, torch.fx.Proxy) or not (x.is_cuda and are_dense(x, *routing, gate_up, down, *biases)):
            return None
        if (dtype := autocast_dtype(x.dtype)) not in HALVES or not still_holds(self, self._assumed):
            return None
        keywords: dict[str, Any] = {"gate_up_bias": biases[0], "down_bias": biases[1], "activation": self._activation}
        keywords |= self._options()
        keywords.pop("constant_b", None)
        if self._is_fp8:
            if needs_grad(x, *routing) or gate_up.dtype is not torch.float8_e4m3fn:
                return None
            scales = (getattr(self, f"{name}_scale_inv").detach() for name in (first, second))
            keywords |= dict(zip(("gate_up_scale", "down_scale"), scales, strict=True), scaling="block")
            gate_up, down = gate_up.detach(), down.detach()
        elif not (isinstance(gate_up, Packed) and isinstance(down, Packed)):
            if isinstance(gate_up, Packed) or isinstance(down, Packed):
                return None
            if autocast_dtype(gate_up.dtype) != dtype:
                return None
            # Our backward pass computes the first GEMM again, to save memory that transformers' spends.
            if needs_grad(x, *routing, gate_up, down, *biases) and not makes_promises(keywords):
                return None
        # With nothing to cast, trace or differentiate, the operator would only pass the call on.
        is_direct = not (is_watched() or torch.is_grad_enabled()) and is_usual(x)
        return functools.partial(jitgemm.moe if is_direct else moe, x, gate_up, down, **keywords)


def fits(x: Tensor, ids: Tensor, weights: Tensor) -> bool:
    is_routed = x.dim() == ids.dim() == 2 and ids.shape == weights.shape and ids.shape[0] == x.shape[0]
    return bool(is_routed and 0 < ids.shape[1] <= MAX_TOP_K)


class Experts(Routed):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        named = _ARGUMENTS[len(arguments) :]
        if len(arguments) + len(keywords) == len(_ARGUMENTS) and all(name in keywords for name in named):
            x, ids, weights = *arguments, *(keywords[name] for name in named)
            if (call := self._moe_for(x, ids, weights)) is not None and fits(x, ids, weights):
                result = call(ids, weights)
                return result if result.dtype is x.dtype else result.to(x.dtype)
        return super().forward(*arguments, **keywords)


class Llama4Block(Adapter):
    """Its own forward runs every expert on every token, and gives those that are not chosen an input of zero."""

    def forward(self, hidden_states: Tensor) -> Any:
        experts, x = self.experts, hidden_states.reshape(-1, self.hidden_dim)
        is_ours = isinstance(experts, Routed) and not is_intercepted(experts)
        # Decided before the router runs, or its hooks would run twice.
        if not is_ours or (call := experts._moe_for(x, *self.router.parameters())) is None:
            return super().forward(hidden_states)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + call(ids, weights, weighted_input=True).to(x.dtype), logits


def change_of(module: Any, context: Context) -> Change | None:
    parent = context.parents.get(module)
    if class_name(module) == "transformers.Llama4TextExperts" and class_name(parent) == "transformers.Llama4TextMoe":
        check_untouched(parent)
        activation = activation_of(lambda gate, up: module.act_fn(gate) * up, "gated")
        change = _change(module, Routed, {"gate_up_proj": True, "down_proj": True}, activation, context, True)
        change.companions = [Change(parent, Llama4Block, [], change.like)]
        return change
    forward = inspect.getattr_static(stock_class(module), "forward")  # a subclass may have one of its own
    if getattr(forward, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
        return None
    if getattr(module, "has_post_expert_norm", False):
        raise Left("it normalises each expert's output")
    if getattr(getattr(module, "act_fn", None), "_forward_hooks", None):
        raise Left("its activation has a hook")
    matrices = dict.fromkeys(("gate_up_proj" if module.has_gate else "up_proj", "down_proj"), module.is_transposed)
    activation = gate_of(module._apply_gate) if module.has_gate else activation_of(module.act_fn, "plain")
    return _change(module, Experts, matrices, activation, context)


def _change(
    module: Any,
    adapter: type,
    matrices: Mapping[str, bool],
    activation: str | None,
    context: Context,
    weighted_input: bool = False,
) -> Change:
    check_untouched(module)
    if not activation:
        raise Left("its activation is not a pointwise function that an epilogue can hold")
    fields: dict[str, Any]
    weights: list[Any] = [getattr(module, name, None) for name in matrices]
    gate = getattr(getattr(module, "_apply_gate", None), "__code__", None)
    assumed = assumed_of(module, ("act_fn", *(gate.co_names if gate else ())))
    attributes: dict[str, Any] = {"_matrices": matrices, "_activation": activation, "_assumed": assumed}
    if class_name(module) == "transformers.FP8Experts" and weights[0].itemsize == 1:
        scales = [getattr(module, f"{name}_scale_inv") for name in matrices]
        if not has_block_scales(module, weights, scales):
            raise Left("its FP8 weights do not have fp32 scales for blocks of 128 by 128")
        dtype, fields = context.dtype, {"b_dtype": "e4m3", "scaling": "block"}
        attributes["_is_fp8"] = True
    else:
        weights = [checked_weight(module, name) for name in matrices]
        attributes["_format"] = format = format_for(module, matrices, context)
        weights = [each.mT if matrices["down_proj"] else each for each in weights]
        dtype = autocast_dtype(weights[0].dtype)
        fields = weight_fields(weights[0], format) | weight_fields(weights[1], format, "down")
    if dtype not in HALVES:
        raise Left(f"an expert layer takes bf16 or fp16, not {dtype}")
    biases = (dtype_of(getattr(module, f"{name}_bias", None)) for name in matrices)
    fields |= dict(zip(("bias_dtype", "down_bias_dtype"), biases, strict=True), weighted_input=weighted_input)
    experts, n, k = weights[0].shape
    problems = [
        Problem(1, n, k, dtype, batch=experts, top_k=top_k, activation=activation, **fields)
        for top_k in _top_k(module, context.parents.get(module))
    ]
    return Change(module, adapter, problems, weights[0], attributes)


def has_block_scales(module: Any, weights: list[Any], scales: list[Any]) -> bool:
    """Whether the FP8 kernels read them as they are."""
    return list(module.block_size or ()) == [SCALE_BLOCK] * 2 and all(
        (type(weight), weight.dtype, scale.dtype) == (torch.nn.Parameter, torch.float8_e4m3fn, torch.float32)
        and list(scale.shape[-2:]) == [-(-size // SCALE_BLOCK) for size in weight.shape[-2:]]
        for weight, scale in zip(weights, scales, strict=True)
    )


def _top_k(module: Any, parent: Any) -> list[int]:
    """Empty if nothing tells it, which leaves the kernels to the first call."""
    nearby = [module, parent, *(parent.children() if parent is not None else ())]
    # A config's own top_k is for sampling.
    places = [*((each, _TOP_K) for each in nearby), (getattr(module, "config", None), _TOP_K[1:])]
    found = (getattr(each, name, None) for each, names in places for name in names)
    return [each for each in found if type(each) is int and each > 0][:1]
