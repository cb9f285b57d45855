"""The models that are served, and random weights that behave as real ones do."""

from typing import Any

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "vocab_size": 128256,
}
_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_hidden_layers": 24,  # of 48, so that two copies fit on one GPU
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "vocab_size": 151936,
}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP8_BY_ROW = {
    "targets": ["Linear"],
    "weights": _FP8 | {"strategy": "channel"},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
_QUANTISED = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    # With no list of modules and no checkpoint to look at, vLLM would quantise none.
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    | {"modules_in_block_to_quantize": ["_proj"]},
    "fp8-row": {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    | {"config_groups": {"all": _FP8_BY_ROW}},
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}

MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": _LLAMA,
    **{f"llama-3-8b-{name}": _LLAMA | {"quantization_config": scheme} for name, scheme in _QUANTISED.items()},
    "qwen3-30b-a3b": _QWEN,
}

_DEVIATION, _FP8_DEVIATION, _INT4_DEVIATION = 0.02, 100, 5


def fill(model: Any) -> None:
    """Weights are normal, so they pack and draw power as real ones do.

    Embeddings outweigh what the layers add. So each token chooses its own experts.
    """
    import torch

    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        values, kind = tensor.data, name.rpartition(".")[2]
        if kind == "g_idx":
            values.copy_(torch.arange(len(values)) // 128)
        elif values.dtype == torch.int32:
            values.random_(-(2**31), 2**31)
        elif values.dtype == torch.float8_e4m3fn:
            values.copy_(torch.randn_like(values, dtype=torch.bfloat16).mul_(_FP8_DEVIATION).clamp_(-448, 448))
        elif "scale" in kind:
            values.fill_(_DEVIATION / (_INT4_DEVIATION if kind == "scales" else _FP8_DEVIATION))
        elif values.dim() == 1:
            values.fill_(1)
        else:
            values.normal_(0, 30 if "embed" in name else _DEVIATION)
