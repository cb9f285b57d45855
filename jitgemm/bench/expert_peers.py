"""The peers of `moe`: vLLM's Triton layer, in bf16 or block FP8, and its layer on Marlin's expert kernel."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from jitgemm.bench.packed_peers import marlin_tensors
from jitgemm.bench.quantised import quantised
from jitgemm.bench.suites import Case
from jitgemm.dispatch.quantizing import Recipe, quantized
from jitgemm.spec.epilogues import epilogue_of
from jitgemm.spec.formats import SCALE_BLOCK

Weights = dict[str, Any]  # by their names in `moe`

_MARLIN_LOCKS_PER_SM = 4


class Contender(NamedTuple):
    """One library's form of one layer."""

    copy: Callable[[], Any]  # makes its weights, in memory of their own
    call: Callable[[Any, Any, Any, Any], Any]  # takes a copy, x, the ids and the router's weights
    hidden: int  # the columns that it wants in x


def fused_experts(case: Case, weights: Weights, sms: int) -> Contender:
    function, configs = _vllm("fused_moe").fused_experts, _vllm("config")
    weights = _padded(case, weights) if case.quantize_a else weights
    biases = {"w1_bias": weights.get("gate_up_bias"), "w2_bias": weights.get("down_bias")}
    matrices, config = (weights["gate_up"], weights["down"]), configs.biased_moe_quant_config(**biases)
    if case.quantize_a:
        matrices, scales = zip(*(quantized(each, Recipe("block", weight=True)) for each in matrices), strict=True)
        config = configs.fp8_w8a8_moe_quant_config(*scales, block_shape=[SCALE_BLOCK] * 2, **biases)
    fixed = {"activation": _activation(case), "quant_config": config}
    return Contender(
        lambda: [each.clone() for each in matrices],
        lambda copy, x, ids, factors: function(x, *copy, factors, ids, **fixed),
        matrices[0].shape[2],
    )


def marlin(case: Case, weights: Weights, sms: int) -> Contender:
    function, types = (
        _vllm("experts.marlin_moe").fused_marlin_moe,
        importlib.import_module("vllm.scalar_type").scalar_types,
    )
    permuted = importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils").marlin_permute_bias
    weights, tensors = _padded(case, weights), {}
    fixed = {"quant_type_id": (types.uint4 if case.b_format == "int4" else types.float4_e2m1f).id}
    fixed |= {
        "activation": _activation(case),
        "workspace": weights["down"].new_zeros(_MARLIN_LOCKS_PER_SM * sms, dtype=torch.int32),
    }
    for number, name in enumerate(("gate_up", "down"), 1):
        experts = [marlin_tensors(quantised(each, str(case.b_format))) for each in weights[name]]
        for suffix, theirs in (("", "b_q_weight"), ("_scale", "b_scales"), ("_zeros", "b_zeros")):
            if theirs in experts[0]:  # torch cannot stack e8m0
                stacked = torch.stack([each[theirs].view(torch.uint8) for each in experts])
                tensors[f"w{number}{suffix}"] = stacked.view(experts[0][theirs].dtype)
        fixed[f"bias{number}"] = None if (bias := weights.get(f"{name}_bias")) is None else permuted(bias)
    return Contender(
        lambda: {name: each.clone() for name, each in tensors.items()},
        lambda copy, x, ids, factors: function(x, topk_weights=factors, topk_ids=ids, **copy, **fixed),
        weights["down"].shape[1],
    )


def _padded(case: Case, weights: Weights) -> Weights:
    """With zeros, to whole blocks, as vLLM pads gpt-oss when it loads. Its x comes padded, at no cost."""
    hidden, width = (-size % SCALE_BLOCK for size in weights["down"].shape[1:])
    assert not width or epilogue_of(case.activation).form == "interleaved"
    after = {
        "gate_up": (0, hidden, 0, 2 * width),
        "down": (0, width, 0, hidden),
        "gate_up_bias": (0, 2 * width),
        "down_bias": (0, hidden),
    }
    return {name: pad(each, after[name]) for name, each in weights.items()} if hidden or width else weights


def _activation(case: Case) -> Any:
    return _vllm("activation").MoEActivation("silu" if case.activation == "swiglu" else "swigluoai")


def _vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{module}")
