"""The architectures whose layers are known without transformers, and which of them a config.json describes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError
from jitgemm.text import shown
from jitgemm.workloads.models.layers import (
    MLP,
    Layer,
    ModelConfig,
    activation_of,
    attention,
    experts,
    gated_mlp,
    latent_attention,
    mlp,
)


def _llama(config: ModelConfig, tp: int, ep: int) -> Iterator[Layer]:
    bias = config.flag("attention_bias")
    yield from attention(config, tp, bias, bias)
    yield from mlp(config, tp, config.flag("mlp_bias"))


def _qwen2(config: ModelConfig, tp: int, ep: int) -> Iterator[Layer]:
    yield from attention(config, tp, qkv_bias=True)
    yield from mlp(config, tp)


def _mixtral(config: ModelConfig, tp: int, ep: int) -> Iterator[Layer]:
    yield from attention(config, tp)
    yield from experts(config, tp, ep, config.size("num_local_experts"), "intermediate_size")


def _qwen2_moe(config: ModelConfig, tp: int, ep: int) -> Iterator[Layer]:
    yield from attention(config, tp, qkv_bias=config.flag("qkv_bias"))
    yield from _qwen_experts(config, tp, ep)
    if config.count("shared_expert_intermediate_size"):
        width, hidden = config.share("shared_expert_intermediate_size", tp), config.size("hidden_size")
        up = Layer("shared_expert.", width, hidden, hidden_act=activation_of(config))
        yield from gated_mlp(up, tp, MLP + up.name)
        yield Layer("shared_expert_gate", 1, hidden, "unquantised")


def _qwen3_moe(config: ModelConfig, tp: int, ep: int) -> Iterator[Layer]:
    bias = config.flag("attention_bias")
    yield from attention(config, tp, bias, bias)
    yield from _qwen_experts(config, tp, ep)


def _qwen_experts(config: ModelConfig, tp: int, ep: int) -> Iterator[Layer]:
    count = config.count("num_local_experts") or config.size("num_experts")  # transformers 5 saves the first
    yield from experts(config, tp, ep, count, "moe_intermediate_size")
    if config.get("mlp_only_layers") or config.size("decoder_sparse_step", 1) > 1:
        yield from mlp(config, tp)


def _deepseek(config: ModelConfig, tp: int, ep: int) -> Iterator[Layer]:
    hidden = config.size("hidden_size")
    yield from latent_attention(config, tp)
    if config.count("first_k_dense_replace") or config.size("moe_layer_freq", 1) > 1:
        yield from mlp(config, tp)
    yield from experts(config, tp, ep, config.size("n_routed_experts"), "moe_intermediate_size")
    if shared := config.count("n_shared_experts"):
        width = shared * config.share("moe_intermediate_size", tp)
        up = Layer("shared_experts.", width, hidden, hidden_act=activation_of(config))
        yield from gated_mlp(up, tp, MLP + up.name)
        if tp > 1:  # sequence parallelism leaves them whole
            yield from gated_mlp(up._replace(name=f"whole {up.name}", n=tp * width, is_served=False), 1, MLP + up.name)
    if config.count("num_nextn_predict_layers"):
        yield Layer("eh_proj", hidden, 2 * hidden, "unquantised", is_served=False)


class Architecture(NamedTuple):
    class_stem: str  # of the names under "architectures"
    layers: Callable[[ModelConfig, int, int], Iterator[Layer]]
    # transformers' defaults. It leaves a field out of a nested config when it has that value.
    defaults: Mapping[str, Any] = {}
    nested_defaults: Mapping[str, Any] = {}


def _sizes(hidden: int, intermediate: int, heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    }


def _heads(key_value: int, width: int | None = None) -> dict[str, int | None]:
    return {"num_key_value_heads": key_value, "head_dim": width}


_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}


def _top(k: int) -> dict[str, int]:
    return {"num_experts_per_tok": k}


# By model_type.
ARCHITECTURES = {
    "llama": Architecture("Llama", _llama, {}, _sizes(4096, 11008, 32, 32000)),
    "mistral": Architecture("Mistral", _llama, _heads(8), _sizes(4096, 14336, 32, 32000)),
    "mixtral": Architecture(
        "Mixtral", _mixtral, _heads(8) | _top(2), _sizes(4096, 14336, 32, 32000) | {"num_local_experts": 8}
    ),
    "qwen2": Architecture("Qwen2", _qwen2, _heads(32), _sizes(4096, 22016, 32, 151936)),
    "qwen2_moe": Architecture(
        "Qwen2Moe", _qwen2_moe, _heads(16) | _top(4) | {"qkv_bias": True, "shared_expert_intermediate_size": 5632}
    ),
    "qwen3": Architecture("Qwen3", _llama, _heads(32, 128), _sizes(4096, 22016, 32, 151936)),
    "qwen3_moe": Architecture("Qwen3Moe", _qwen3_moe, _heads(4) | _top(8)),
    "gemma": Architecture("Gemma", _llama, _heads(16, 256) | _GEMMA, _sizes(3072, 24576, 16, 256000)),
    "gemma2": Architecture("Gemma2", _llama, _heads(4, 256) | _GEMMA, _sizes(2304, 9216, 8, 256000)),
    "gemma3_text": Architecture("Gemma3", _llama, _heads(4, 256) | _GEMMA, _sizes(2304, 9216, 8, 262208)),
    "deepseek_v3": Architecture(
        "DeepseekV3", _deepseek, _top(8) | {"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3}
    ),
}

_BY_TYPE = ARCHITECTURES | {"gemma3": ARCHITECTURES["gemma3_text"]}
_BY_CLASS = {
    f"{architecture.class_stem}{ending}".lower(): architecture
    for architecture in ARCHITECTURES.values()
    for ending in ("ForCausalLM", "ForConditionalGeneration", "Model")
}


def known_by_hand(fields: Mapping[str, Any], by_class: bool = False) -> tuple[Architecture | None, str]:
    """The architecture, or else the names that are not known. Every name that the config gives must be.

    Servers go by the class, so with `by_class` that is enough.
    """
    classes, model_type = fields.get("architectures") or [], fields.get("model_type")
    names = [("architectures", name, _BY_CLASS) for name in (classes if isinstance(classes, list) else [classes])]
    names += [("model_type", model_type, _BY_TYPE)] if model_type and not (by_class and names) else []
    if not names:
        raise ArgumentError("it has neither model_type nor architectures, so it is not a Hugging Face config.json")
    found = [known.get(str(name).strip().lower()) for _, name, known in names]
    unknown = (f"{field} {shown(name)}" for (field, name, _), match in zip(names, found, strict=True) if not match)
    return (found[0], "") if all(found) else (None, " and ".join(unknown))
