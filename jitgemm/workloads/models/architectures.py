"""The architectures whose layers are known, and which of them a config.json describes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.formats import dtype_name
from jitgemm.text import clipped, shown
from jitgemm.workloads.models.layers import (
    Layer,
    ModelConfig,
    attention,
    experts,
    gated_mlp,
    head,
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
        yield from gated_mlp(Layer("shared_expert.", width, hidden), tp)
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
        yield from gated_mlp(Layer("shared_experts.", shared * config.share("moe_intermediate_size", tp), hidden), tp)
        if tp > 1:  # sequence parallelism leaves them whole
            yield from gated_mlp(
                Layer("whole shared_experts.", shared * config.size("moe_intermediate_size"), hidden), 1
            )
    if config.count("num_nextn_predict_layers"):
        yield Layer("eh_proj", hidden, 2 * hidden, "unquantised")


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
    "gemma": Architecture("Gemma", _llama, _heads(16, 256), _sizes(3072, 24576, 16, 256000)),
    "gemma2": Architecture("Gemma2", _llama, _heads(4, 256), _sizes(2304, 9216, 8, 256000)),
    "gemma3_text": Architecture("Gemma3", _llama, _heads(4, 256), _sizes(2304, 9216, 8, 262208)),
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


class Model(NamedTuple):
    architecture: Architecture
    config: ModelConfig  # of the language model
    levels: tuple[Mapping[str, Any], ...]  # the file's top, and its text_config if it has one

    def layers(self, tp: int, ep: int = 1) -> list[Layer]:
        return [*self.architecture.layers(self.config, tp, ep), *head(self.config, tp)]

    def dtype(self) -> str:
        stated = ((name, level.get(name)) for level in self.levels for name in ("dtype", "torch_dtype"))
        name, value = next(((name, value) for name, value in stated if value is not None), ("dtype", "bf16"))
        try:
            return dtype_name(name, value)
        except ArgumentTypeError:
            raise ArgumentTypeError(
                f"{name} is {shown(value)}, which jitgemm does not multiply; name the dtype that the model is served "
                "in, as in --dtype bf16"
            ) from None

    def quantisation(self) -> Mapping[str, Any] | None:
        scheme = next(filter(None, (level.get("quantization_config") for level in self.levels)), None)
        return scheme if isinstance(scheme, Mapping) else None


def describe(fields: Any) -> Model:
    if not isinstance(fields, Mapping):
        raise ArgumentTypeError(f"a model's config must be a JSON object, not a {type(fields).__name__}")
    nested = fields.get("text_config")
    if nested is None:
        architecture = _architecture(fields, "")
        return Model(architecture, ModelConfig(fields, architecture.defaults), (fields,))
    if not isinstance(nested, Mapping):
        raise ArgumentTypeError(f"text_config must be a JSON object, not {shown(nested)}")
    is_named = nested.get("model_type") or nested.get("architectures")
    architecture = _architecture(nested, "text_config.") if is_named else _architecture(fields, "")
    defaults = {**architecture.nested_defaults, **architecture.defaults}
    return Model(architecture, ModelConfig(nested, defaults, "text_config."), (fields, nested))


def _architecture(fields: Mapping[str, Any], prefix: str) -> Architecture:
    """Every name that the config gives must be known. Servers go by the class, so that comes first."""
    classes, model_type = fields.get("architectures") or [], fields.get("model_type")
    names = [("architectures", name, _BY_CLASS) for name in (classes if isinstance(classes, list) else [classes])]
    names += [("model_type", model_type, _BY_TYPE)] if model_type else []
    if not names:
        raise ArgumentError("it has neither model_type nor architectures, so it is not a Hugging Face config.json")
    found = [known.get(str(name).strip().lower()) for _, name, known in names]
    if found[0] and all(found):
        return found[0]
    unknown = " and ".join(
        f"{prefix}{field} {shown(name)}" for (field, name, _), match in zip(names, found, strict=True) if not match
    )
    raise ArgumentError(
        f"jitgemm does not know the layers of {clipped(unknown)}, only those of {', '.join(ARCHITECTURES)}; list the "
        "shapes in a manifest, or record a run with JITGEMM_RECORD"
    )
