"""Small models of many families, from transformers' own classes."""

import json

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_hidden_layers": 2}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 200, "pad_token_id": 0}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
LATENT |= SIZES | {"num_key_value_heads": 4, "vocab_size": 200, "first_k_dense_replace": 1, "n_routed_experts": 8}
LATENT |= ROUTED | {"n_group": 1, "topk_group": 1}
TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
TOWER |= {"image_size": 32, "patch_size": 8}
HEADS = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
HYBRID = HEADS | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 96}
CODERS = {"vocab_size": 200, "d_model": 128}

# By the name of the model's class.
FAMILIES = {
    "LlamaForCausalLM": DECODER,
    "Qwen2ForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER,
    "Phi3ForCausalLM": DECODER,
    "GPT2LMHeadModel": {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 201},
    "FalconForCausalLM": {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 200},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 8},
    "Qwen3MoeForCausalLM": DECODER | ROUTED | {"num_experts": 8},
    "Qwen3NextForCausalLM": DECODER | ROUTED | HYBRID | {"num_experts": 8},
    "DeepseekV3ForCausalLM": LATENT,
    "GptOssForCausalLM": DECODER | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "Llama4ForCausalLM": DECODER | {"num_local_experts": 8, "intermediate_size_mlp": 256},
    "BertModel": SIZES | {"vocab_size": 200},
    "T5ForConditionalGeneration": CODERS | {"d_ff": 192, "num_layers": 1, "num_heads": 4, "d_kv": 16},
    "Gemma3ForConditionalGeneration": {"text_config": DECODER, "vision_config": TOWER, "mm_tokens_per_image": 4},
}


def config_of(name, **changes):
    """As `save_pretrained` writes it."""
    import transformers

    fields = json.loads(json.dumps(FAMILIES.get(name, {}) | changes))  # a copy, since transformers changes it
    config = getattr(transformers, name).config_class(architectures=[name], dtype="bfloat16", **fields)
    return json.loads(config.to_json_string())


def model_of(config):
    import transformers

    kind = getattr(transformers, config["architectures"][0])
    return kind._from_config(kind.config_class.from_dict(json.loads(json.dumps(config)))).eval()


def forward(model):
    """Runs every part of the model, and returns its first output."""
    import torch

    tokens = torch.arange(1, 9, device=model.device)[None]
    if hasattr(model.config, "vision_config"):
        model.model.vision_tower(torch.zeros(1, 3, 32, 32, dtype=model.dtype, device=model.device))
    return model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})[0]
