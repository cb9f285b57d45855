"""The releases of vLLM that the plugin supports, what it needs of them, and all that differs between them."""

from typing import NamedTuple

_LAYERS = "vllm.model_executor.layers"
NEEDED = {
    "linear": f"{_LAYERS}.linear:LinearBase",
    "qkv": f"{_LAYERS}.linear:QKVParallelLinear",
    "merged": f"{_LAYERS}.linear:MergedColumnParallelLinear",
    "row": f"{_LAYERS}.linear:RowParallelLinear",
    "head": f"{_LAYERS}.vocab_parallel_embedding:ParallelLMHead",
    "embedding": f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding",
    "experts": f"{_LAYERS}.fused_moe.routed_experts:RoutedExperts",
    "norm": f"{_LAYERS}.layernorm:RMSNorm",
    "add_and_norm": "vllm.ir.ops:fused_add_rms_norm.set_default",
    "silu": f"{_LAYERS}.activation:SiluAndMul",
    "gelu": f"{_LAYERS}.activation:GeluAndMul",
    "replace_parameter": "vllm.model_executor.utils:replace_parameter",
    "config": "vllm.config:get_current_vllm_config",
    "is_multimodal": "vllm.model_executor.models.interfaces:supports_multimodal",
}

PLAIN_EXPERTS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")  # which differ only in loading
QUANT_KEYS = ("input_quant_key", "_input_quant_key")  # the attribute by which a layer asks for quantised input


class Release(NamedTuple):
    sm_control: str  # the class that leaves SMs to communication
    swept_linear: str  # the function that tells DeepGEMM's warm-up whether to sweep a linear layer
    transposes_integers: bool  # whether compressed-tensors' experts are loaded as [E, K, N]
    gemm_pass: str | None = None  # the compiler's pass that fuses a collective with a GEMM
    direct_refusal: str | None = None  # the function that says why weights cannot be reloaded into their own memory
    pre_processed: str | None = None  # the one that says whether they came in the format of vLLM's kernels


_WARMUP = "vllm.model_executor.warmup.deep_gemm_warmup"

RELEASES = {
    "0.26": Release(
        sm_control="vllm.v1.worker.gpu_ubatch_wrapper:SMControlContextManager",
        swept_linear=f"{_WARMUP}:_fp8_linear_may_use_deep_gemm",
        transposes_integers=True,
        gemm_pass="fuse_gemm_comms",
    ),
    "0.36": Release(
        sm_control="vllm.v1.worker.ubatch_utils:SMControlContextManager",
        swept_linear=f"{_WARMUP}:_deep_gemm_linear_data",
        transposes_integers=False,
        direct_refusal="vllm.model_executor.model_loader.reload.direct:_module_refusal",
        pre_processed="vllm.model_executor.utils:is_weights_pre_processed",
    ),
}
