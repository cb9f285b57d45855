"""Writes checkpoints of tiny models in each format, and gives their weights' exact values."""

import json
import zlib

import numpy as np
import torch
from safetensors.torch import save_file

from tests import checkpoints
from tests.checkpoints import Case, to_torch

HIDDEN, WIDTH, EXPERTS, TOP_K, WORDS = 512, 256, 8, 2, 512
_COMMON = {
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "head_dim": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 256,
    "vocab_size": WORDS,
    "tie_word_embeddings": False,
}
DENSE = _COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
SPARSE = _COMMON | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
SPARSE |= {"moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
SHARED = SPARSE | {"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe", "qkv_bias": True}
SHARED |= {"shared_expert_intermediate_size": WIDTH}

_UNQUANTISED = ["lm_head", "re:.*mlp.gate$"]


def _plain(n, k, seed):
    values = np.random.default_rng(seed).normal(0, k**-0.5, (n, k)).astype(checkpoints.BF16)
    return Case({"weight": values}, None, values.astype("f4"), None)


def _fp8(strategy, activations):
    def make(n, k, seed):
        case = checkpoints.compressed_fp8(strategy, n=n, k=k, block=(128, 128), seed=seed)
        scales = case.tensors["weight_scale"] / 32
        case.config["config_groups"]["group_0"]["input_activations"] = activations
        return case._replace(expected=case.expected / 32).given(weight_scale=scales)

    return make


_DYNAMIC = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}


def _native_fp8(blocks):
    def make(n, k, seed):
        case = _fp8("block" if blocks else "tensor", None)(n, k, seed)
        scales, config = case.tensors.pop("weight_scale"), {"quant_method": "fp8", "activation_scheme": "dynamic"}
        if blocks:
            return case._replace(config=config | {"weight_block_size": [128, 128]}).given(weight_scale_inv=scales)
        return case._replace(config=config).given(weight_scale=scales.reshape(()))

    return make


def _nvfp4(is_modelopt):
    def make(n, k, seed):
        case = checkpoints.nvfp4(is_modelopt, (n, k), seed)
        if is_modelopt:
            return case.given(input_scale=np.float32(0.01).reshape(())).set(group_size=16, ignore=["lm_head", "*.gate"])
        return case

    return make


def _gptq(**how):
    """With fewer scales, vLLM's reload would count a fused layer as complete too early, for its repeated g_idx."""
    return lambda n, k, seed: checkpoints.gptq(size=64, sym=True, n=n, k=k, seed=seed, **how)


SCHEMES = {
    "bf16": _plain,
    "awq": lambda n, k, seed: checkpoints.awq(n=n, k=k, seed=seed),
    "gptq": _gptq(),
    "gptq-8": _gptq(bits=8),
    "gptq-act-order": _gptq(desc_act=True),
    "w4a16": lambda n, k, seed: checkpoints.compressed_integers(n=n, k=k, seed=seed),
    "w4a16-asymmetric": lambda n, k, seed: checkpoints.compressed_integers(symmetric=False, n=n, k=k, seed=seed),
    "w8a16-fp8": _fp8("tensor", None),
    "fp8-tensor": _native_fp8(False),
    "fp8-row": _fp8("channel", _DYNAMIC),
    "fp8-block": _native_fp8(True),
    "mxfp4": lambda n, k, seed: checkpoints.mxfp4((n, k), seed),
    "nvfp4": _nvfp4(False),
    "modelopt-nvfp4": _nvfp4(True),
}


def write(folder, scheme="bf16", config=DENSE, seed=0):
    """Returns each parameter of the model in fp32, by transformers' names."""
    tensors, exact, quantisation = {}, {}, None

    def add(name, n, k, make=SCHEMES[scheme]):
        case = make(n, k, zlib.crc32(name.encode()) + seed)
        tensors.update({f"{name}.{part}": to_torch(np.asarray(array)) for part, array in case.tensors.items()})
        exact[f"{name}.weight"] = torch.from_numpy(np.ascontiguousarray(case.expected, "f4"))
        return case.config

    def add_vector(name, length):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
        tensors[name] = (0.5 + torch.rand(length, generator=generator)).bfloat16()
        exact[name] = tensors[name].float()

    add("model.embed_tokens", WORDS, HIDDEN, _plain)
    if not config["tie_word_embeddings"]:
        add("lm_head", WORDS, HIDDEN, _plain)
    add_vector("model.norm.weight", HIDDEN)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name, n in {"q": HIDDEN, "k": 256, "v": 256, "o": HIDDEN}.items():
            quantisation = add(f"{layer}.self_attn.{name}_proj", n, HIDDEN)
            if config.get("attention_bias") or (config.get("qkv_bias") and name != "o"):
                add_vector(f"{layer}.self_attn.{name}_proj.bias", n)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            add_vector(f"{layer}.{norm}.weight", HIDDEN)
        mlps = [f"{layer}.mlp"]
        if "num_experts" in config:
            mlps = [f"{layer}.mlp.experts.{expert}" for expert in range(EXPERTS)]
            add(f"{layer}.mlp.gate", EXPERTS, HIDDEN, _plain)
        if "shared_expert_intermediate_size" in config:
            mlps.append(f"{layer}.mlp.shared_expert")
            add(f"{layer}.mlp.shared_expert_gate", 1, HIDDEN, _plain)
        elif "num_experts" in config:
            for name in "qk":
                add_vector(f"{layer}.self_attn.{name}_norm.weight", 128)
        for mlp in mlps:
            for name, shape in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
                add(f"{mlp}.{name}_proj", *shape)

    if quantisation and quantisation["quant_method"] == "compressed-tensors":
        quantisation["ignore"] = _UNQUANTISED
    elif quantisation and quantisation["quant_method"] in ("fp8", "awq") and "num_experts" in config:
        quantisation["modules_to_not_convert"] = [
            f"model.layers.{i}.mlp.gate" for i in range(config["num_hidden_layers"])
        ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantisation} if quantisation else {}))
    )
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return exact


def write_gpt_oss_experts(folder):
    """The checkpoint has nothing else. Returns the two weights, each [E, N, K], and their biases."""
    tensors, exact = {}, {}
    for name, shape in {"gate_up": (EXPERTS, 2 * WIDTH, HIDDEN), "down": (EXPERTS, HIDDEN, WIDTH)}.items():
        case = checkpoints.gpt_oss(prefix := f"model.layers.0.mlp.experts.{name}_proj_", shape)
        bias = 3 * torch.randn(shape[:2], generator=torch.Generator().manual_seed(0)).bfloat16()
        tensors |= case.given(**{f"{prefix}scales": case.tensors[f"{prefix}scales"] - 5}).converted(to_torch).tensors
        tensors[f"{prefix}bias"] = bias
        exact |= {name: torch.from_numpy(case.expected / 32), f"{name}_bias": bias.float()}
    unquantised = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = _COMMON | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "head_dim": 64}
    config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K, "swiglu_limit": 7.0}
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": unquantised}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return exact
