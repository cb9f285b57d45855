"""The weights of a transformer's parts, as one tensor-parallel rank holds them, both fused and apart."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from jitgemm.errors import ArgumentError
from jitgemm.spec import checks
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.traits import MAX_EXTENT

# vLLM and SGLang pad the vocabulary to a multiple of this before they shard it.
_VOCABULARY_PADDING = 64

Kind = Literal["dense", "unquantised", "expert", "moe", "router", "head", "per_head"]


class ModelConfig:
    """`defaults` stand for absent fields, and `prefix` is where these fields lie in the file."""

    def __init__(self, fields: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self._fields, self._prefix = {**defaults, **fields}, prefix

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def size(self, name: str, otherwise: int | None = None, least: int = 1) -> int:
        """`otherwise` stands for a field that is absent or null."""
        if (value := self.get(name)) is not None:
            return checks.integer(self._prefix + name, value, least, MAX_EXTENT)
        if otherwise is None:
            raise ArgumentError(f"{self._prefix}{name} is missing, and the layers' shapes depend on it")
        return otherwise

    def count(self, name: str) -> int:
        """Of something that a model need not have."""
        return self.size(name, otherwise=0, least=0)

    def flag(self, name: str) -> bool:
        return self.get(name) is not None and checks.flag(self._prefix + name, self.get(name))

    def share(self, name: str, tp: int, otherwise: int | None = None) -> int:
        """One rank's part of a size."""
        size = self.size(name, otherwise)
        if size % tp:
            raise ArgumentError(f"{self._prefix}{name} is {size}, which tp = {tp} does not divide; choose another tp")
        return size // tp


class Layer(NamedTuple):
    """A weight of [n, k]."""

    name: str
    n: int
    k: int
    kind: Kind = "dense"
    bias: bool = False
    gate: Literal["fused", "apart"] | None = None  # if it is an MLP's; a fused one has the up projection's rows next
    groups: int = 1  # experts, or heads, that have such a weight each
    # These describe a whole expert layer, whose gate_up weight this is.
    top_k: int | None = None
    global_experts: int | None = None  # if other ranks have some of them
    hidden_act: str = ""


def attention(config: ModelConfig, tp: int, qkv_bias: bool = False, out_bias: bool = False) -> Iterator[Layer]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if config.get("head_dim") is None and heads > hidden:
        raise ArgumentError(f"num_attention_heads is {heads}, which leaves nothing of hidden_size = {hidden} for each")
    head_dim = config.size("head_dim", hidden // heads)
    q = config.share("num_attention_heads", tp) * head_dim
    is_replicated = tp % config.size("num_key_value_heads", heads) == 0  # then each rank has one head's copy
    kv = head_dim * (1 if is_replicated else config.share("num_key_value_heads", tp, heads))
    yield Layer("qkv_proj", q + 2 * kv, hidden, bias=qkv_bias)
    yield Layer("q_proj", q, hidden, bias=qkv_bias)
    yield Layer("k_proj, v_proj", kv, hidden, bias=qkv_bias)
    yield from _summed_over_ranks(Layer("o_proj", hidden, q, bias=out_bias), tp)


def latent_attention(config: ModelConfig, tp: int) -> Iterator[Layer]:
    """DeepSeek's MLA. The projections into the latents are whole on every rank."""
    hidden, heads = config.size("hidden_size"), config.share("num_attention_heads", tp)
    plain, rotary, value = (config.size(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_rank, kv_rank, bias = config.count("q_lora_rank"), config.size("kv_lora_rank"), config.flag("attention_bias")
    if q_rank:
        yield Layer("fused_qkv_a_proj", q_rank + kv_rank + rotary, hidden, bias=bias)
        yield Layer("q_a_proj", q_rank, hidden, bias=bias)
    yield Layer("q_b_proj" if q_rank else "q_proj", heads * (plain + rotary), q_rank or hidden)
    yield Layer("kv_a_proj_with_mqa", kv_rank + rotary, hidden, bias=bias)
    yield Layer("kv_b_proj", heads * (plain + value), kv_rank)
    # Decoding absorbs the two halves of kv_b_proj into the query and the output.
    yield Layer("absorbed k_b_proj", kv_rank, plain, "per_head", groups=heads)
    yield Layer("absorbed v_b_proj", value, kv_rank, "per_head", groups=heads)
    yield from _summed_over_ranks(Layer("o_proj", hidden, heads * value, bias=bias), tp)


def mlp(config: ModelConfig, tp: int, bias: bool = False) -> Iterator[Layer]:
    return gated_mlp(Layer("", config.share("intermediate_size", tp), config.size("hidden_size"), bias=bias), tp)


def gated_mlp(up: Layer, tp: int) -> Iterator[Layer]:
    """From its up projection, whose name is the prefix of all."""
    yield up._replace(name=f"{up.name}gate_up_proj", n=2 * up.n, gate="fused")
    yield up._replace(name=f"{up.name}gate_proj, up_proj", gate="apart")
    yield from _summed_over_ranks(up._replace(name=f"{up.name}down_proj", n=up.k, k=up.n), tp)


def experts(config: ModelConfig, tp: int, ep: int, count: int, width_field: str) -> Iterator[Layer]:
    """`ep` ranks share the experts out. Where `tp` is a multiple of that, the factor left over cuts each of them."""
    if ep > count or (tp % ep and ep % tp):
        raise ArgumentError(
            f"ep = {ep} must be at most the model's {count} experts, and divide tp = {tp} or be a multiple of it"
        )
    hidden, cuts = config.size("hidden_size"), max(1, tp // ep)
    yield Layer("router", count, hidden, "router")
    up = Layer("experts.", config.share(width_field, cuts), hidden, "expert", groups=ceil_div(count, ep))
    yield from gated_mlp(up, cuts)
    if top_k := config.count("num_experts_per_tok"):
        whole = up._replace(name="moe", n=2 * up.n, kind="moe", top_k=top_k, global_experts=count if ep > 1 else None)
        yield whole._replace(hidden_act=str(config.get("hidden_act") or "silu"))


def head(config: ModelConfig, tp: int) -> Iterator[Layer]:
    """Padded as servers have it, and unpadded as transformers does."""
    words = config.size("vocab_size")
    padded = words + -words % _VOCABULARY_PADDING
    for rows in dict.fromkeys((padded, words)):
        if rows % tp == 0:
            yield Layer(
                "lm_head" if rows == words else "padded lm_head", rows // tp, config.size("hidden_size"), "head"
            )
    if padded % tp and words % tp:
        raise ArgumentError(
            f"tp = {tp} divides neither vocab_size = {words} nor its padded {padded}; choose another tp"
        )


def _summed_over_ranks(layer: Layer, tp: int) -> Iterator[Layer]:
    yield layer
    if layer.bias and tp > 1:  # only the first rank adds it
        yield layer._replace(bias=False)
