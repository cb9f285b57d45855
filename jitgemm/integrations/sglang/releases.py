"""The releases of SGLang that the plugin supports, what it needs of them, and all that differs between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

_LAYERS = "sglang.srt.layers"
NEEDED = {
    "linear": f"{_LAYERS}.linear:LinearBase",
    "qkv": f"{_LAYERS}.linear:QKVParallelLinear",
    "merged": f"{_LAYERS}.linear:MergedColumnParallelLinear",
    "row": f"{_LAYERS}.linear:RowParallelLinear",
    "embedding": f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding",
    "logits": f"{_LAYERS}.logits_processor:LogitsProcessor",
    "attention": f"{_LAYERS}.radix_attention:RadixAttention",
    "experts": f"{_LAYERS}.moe.fused_moe_triton.layer:FusedMoE",
    "expert_backend": f"{_LAYERS}.moe.utils:get_moe_runner_backend",
    "silu": f"{_LAYERS}.activation:SiluAndMul",
    "gelu": f"{_LAYERS}.activation:GeluAndMul",
    "combined": f"{_LAYERS}.moe.token_dispatcher.standard:StandardCombineInput",
    "settings": "sglang.srt.runtime_context:get_exec",
}

# By their paths in SGLang's runtime context, each with the value at which it is off, if that value is true.
Settings = dict[str, Any]

# Under these, SGLang moves or slices a layer's weight, bypasses the layer, or promises a trainer's exact bits.
_KEEP_ALL: Settings = {
    "exec.offload.cpu_offload_gb": None,
    "exec.offload.offload_group_size": -1,
    "exec.deterministic.rl_on_policy_target": None,
    "parallel.enable_cp_decode_attn_tp": None,
}
# Its expert kernels then also exchange tokens between ranks, run adapters, or fetch weights.
_KEEP_EXPERTS: Settings = {
    "exec.moe.moe_a2a_backend": "none",
    "exec.moe.elastic_ep_backend": None,
    "parallel.dwdp_size": 1,
    "lora.enable_lora": None,
}
# It then discards the weights' memory, or shares it with another process.
_KEEP_WEIGHTS: Settings = {
    "exec.features.enable_memory_saver": None,
    "model.weight_cache_mode": "off",
    "model.remote_instance_weight_loader_start_seed_via_transfer_engine": None,
}


class Release(NamedTuple):
    keep_all: Settings
    keep_experts: Settings
    keep_weights: Settings
    keep_loading: Settings  # under which it processes weights before they have their values
    distributed_update: str  # the method that writes the weights that other ranks have sent
    rank_of: Callable[[Any], int]  # a row-parallel layer
    static_scale: str | None = None  # the function that tells a norm to quantise its result for the next layer


RELEASES = {
    "0.5.17": Release(
        keep_all=_KEEP_ALL | {"exec.graph.torchao_config": None},
        keep_experts=_KEEP_EXPERTS,
        keep_weights=_KEEP_WEIGHTS,
        keep_loading={},
        distributed_update="update_weights_from_distributed",
        rank_of=lambda layer: layer.tp_rank,
    ),
    "1.0.1": Release(
        keep_all=_KEEP_ALL
        | {
            "exec.kernel.enable_nvidia_megakernel": None,
            "parallel.enable_layernorm_sp": None,
            "parallel.dense_dwdp_size": 1,
            "parallel.shared_experts_dwdp_size": 1,
        },
        keep_experts=_KEEP_EXPERTS | {"exec.moe.enable_paged_experts": None},
        keep_weights=_KEEP_WEIGHTS,
        keep_loading={"model.is_startup_weight_load_overlap": None},
        distributed_update="load_weights_from_distributed",
        rank_of=lambda layer: layer.tp_group.rank_in_group if layer.tp_group else 0,
        static_scale="sglang.srt.layers.layernorm:_fp8_static_input_scale",
    ),
}
