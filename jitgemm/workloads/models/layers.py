"""The weights of a transformer's parts, as one tensor-parallel rank holds them, both fused and apart."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jitgemm.errors import ArgumentError
from jitgemm.spec import checks
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.traits import MAX_EXTENT

# vLLM and SGLang pad the vocabulary to a multiple of this before they shard it.
_VOCABULARY_PADDING = 64

ATTENTION, MLP = "model.layers.*.self_attn.", "model.layers.*.mlp."

Kind = Literal["dense", "unquantised", "expert", "moe", "router", "head", "per_head"]


class ModelConfig:
    """`defaults` stand for absent fields, and `prefix` is where these fields lie in the file."""

    def __init__(self, fields: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> None:
        self._fields, self._prefix = {**defaults, **fields}, prefix
        if "hidden_activation" in defaults:  # Gemma's first configs have null there, and a wrong hidden_act
            self._fields["hidden_activation"] = fields.get("hidden_activation") or defaults["hidden_activation"]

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
        return share(self._prefix + name, self.size(name, otherwise), tp)


def share(name: str, size: int, tp: int) -> int:
    """One rank's part of a size."""
    if size % tp:
        raise ArgumentError(f"{name} is {size}, which tp = {tp} does not divide; choose another tp")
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
    modules: tuple[str, ...] = ()  # those of the checkpoint that it stands for; * is each layer's number
    layout: str = "col"  # or row, if it is stored as [k, n]
    is_served: bool = True  # if servers hold it so, with their default settings
    is_cut_along_k: bool = False
    hidden_act: str = ""  # transformers' name for the function that follows it
    is_interleaved: bool = False  # if a fused gate's rows take turns with the up projection's
    # These describe a whole expert layer, whose gate_up weight this is.
    top_k: int | None = None
    global_experts: int | None = None  # if other ranks have some of them

    @property
    def width(self) -> int:
        return self.n // 2 if self.gate == "fused" else self.n

    def with_width(self, width: int) -> "Layer":
        return self._replace(n=2 * width if self.gate == "fused" else width)

    def padded(self, width_multiple: int, k_multiple: int) -> "Layer":
        return self.with_width(self.width + -self.width % width_multiple)._replace(k=self.k + -self.k % k_multiple)

    def label(self, model: str, tp: int, ep: int) -> str:
        ranks = (f"(tp {tp})" * (tp > 1), f"(ep {ep})" * (ep > 1 and self.kind in ("expert", "moe")))
        return " ".join(filter(None, (model, self.name, *ranks)))


def named(prefix: str, *names: str) -> tuple[str, ...]:
    return tuple(prefix + name for name in names)


def attention(config: ModelConfig, tp: int, qkv_bias: bool = False, out_bias: bool = False) -> Iterator[Layer]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if config.get("head_dim") is None and heads > hidden:
        raise ArgumentError(f"num_attention_heads is {heads}, which leaves nothing of hidden_size = {hidden} for each")
    head_dim = config.size("head_dim", hidden // heads)
    q = config.share("num_attention_heads", tp) * head_dim
    is_replicated = tp % config.size("num_key_value_heads", heads) == 0  # then each rank has one head's copy
    kv = head_dim * (1 if is_replicated else config.share("num_key_value_heads", tp, heads))
    qkv = Layer("qkv_proj", q + 2 * kv, hidden, bias=qkv_bias, modules=named(ATTENTION, "q_proj", "k_proj", "v_proj"))
    yield qkv
    yield qkv._replace(name="q_proj", n=q, modules=qkv.modules[:1], is_served=False)
    yield qkv._replace(name="k_proj, v_proj", n=kv, modules=qkv.modules[1:], is_served=False)
    yield from summed_over_ranks(_of_attention("o_proj", hidden, q, out_bias), tp)


def latent_attention(config: ModelConfig, tp: int) -> Iterator[Layer]:
    """DeepSeek's MLA. The projections into the latents are whole on every rank."""
    hidden, heads = config.size("hidden_size"), config.share("num_attention_heads", tp)
    plain, rotary, value = (config.size(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_rank, kv_rank, bias = config.count("q_lora_rank"), config.size("kv_lora_rank"), config.flag("attention_bias")
    kv_a = _of_attention("kv_a_proj_with_mqa", kv_rank + rotary, hidden, bias)
    if q_rank:
        q_a = _of_attention("q_a_proj", q_rank, hidden, bias)
        yield fused("fused_qkv_a_proj", (q_a, kv_a))
        yield q_a._replace(is_served=False)
    yield _of_attention("q_b_proj" if q_rank else "q_proj", heads * (plain + rotary), q_rank or hidden)
    yield kv_a._replace(is_served=not q_rank)
    yield _of_attention("kv_b_proj", heads * (plain + value), kv_rank)
    yield from absorbed(config, tp)
    yield from summed_over_ranks(_of_attention("o_proj", hidden, heads * value, bias), tp)


def absorbed(config: ModelConfig, tp: int) -> Iterator[Layer]:
    """Decoding absorbs the two halves of MLA's kv_b_proj into the query and the output."""
    heads, kv_rank = config.share("num_attention_heads", tp), config.size("kv_lora_rank")
    yield Layer("absorbed k_b_proj", kv_rank, config.size("qk_nope_head_dim"), "per_head", groups=heads)
    yield Layer("absorbed v_b_proj", config.size("v_head_dim"), kv_rank, "per_head", groups=heads)


def fused(name: str, parts: Sequence[Layer]) -> Layer:
    modules = tuple(module for part in parts for module in part.modules)
    return parts[0]._replace(
        name=name,
        n=sum(part.n for part in parts),
        kind=parts[-1].kind,
        bias=any(part.bias for part in parts),
        gate="fused" if parts[0].gate else None,
        modules=modules,
    )


def activation_of(config: ModelConfig) -> str:
    """Gemma's configs have both fields, and its layers read the first."""
    return str(config.get("hidden_activation") or config.get("hidden_act") or "silu")


def mlp(config: ModelConfig, tp: int, bias: bool = False) -> Iterator[Layer]:
    width, hidden = config.share("intermediate_size", tp), config.size("hidden_size")
    return gated_mlp(Layer("", width, hidden, bias=bias, hidden_act=activation_of(config)), tp, MLP)


def gated_mlp(up: Layer, tp: int, prefix: str) -> Iterator[Layer]:
    """From its up projection, whose name is the prefix of all."""
    up = up._replace(modules=named(prefix, "gate_proj", "up_proj"))
    yield up._replace(name=f"{up.name}gate_up_proj", n=2 * up.n, gate="fused")
    yield up._replace(name=f"{up.name}gate_proj, up_proj", gate="apart", is_served=False)
    down = up._replace(name=f"{up.name}down_proj", n=up.k, k=up.n, modules=named(prefix, "down_proj"), hidden_act="")
    yield from summed_over_ranks(down, tp)


def experts(config: ModelConfig, tp: int, ep: int, count: int, width_field: str) -> Iterator[Layer]:
    hidden, cuts = config.size("hidden_size"), cuts_of_experts(count, tp, ep)
    yield Layer("router", count, hidden, "router", modules=named(MLP, "gate"))
    up = Layer("experts.", config.share(width_field, cuts), hidden, "expert", groups=ceil_div(count, ep))
    gate_up, *others = gated_mlp(up._replace(hidden_act=activation_of(config)), cuts, f"{MLP}experts.0.")
    yield from (gate_up, *others)
    if top_k := config.count("num_experts_per_tok"):
        yield whole_layer(gate_up, top_k, count)


def cuts_of_experts(count: int, tp: int, ep: int) -> int:
    """`ep` ranks share the experts out. Where `tp` is a multiple of that, the factor left over cuts each of them."""
    if ep > count or (tp % ep and ep % tp):
        raise ArgumentError(
            f"ep = {ep} must be at most the model's {count} experts, and divide tp = {tp} or be a multiple of it"
        )
    return max(1, tp // ep)


def whole_layer(gate_up: Layer, top_k: int, count: int) -> Layer:
    return gate_up._replace(
        name="moe", kind="moe", top_k=top_k, global_experts=count if count > gate_up.groups else None
    )


def head(whole: Layer, tp: int) -> Iterator[Layer]:
    """Padded as servers have it, and unpadded as transformers does."""
    words = whole.n
    padded = words + -words % _VOCABULARY_PADDING
    for rows in dict.fromkeys((padded, words)):
        if rows % tp == 0:
            name = whole.name if rows == words else f"padded {whole.name}"
            yield whole._replace(name=name, n=rows // tp, is_served=rows == padded)
    if padded % tp and words % tp:
        raise ArgumentError(
            f"tp = {tp} divides neither vocab_size = {words} nor its padded {padded}; choose another tp"
        )


def summed_over_ranks(layer: Layer, tp: int) -> Iterator[Layer]:
    yield (layer := layer._replace(is_cut_along_k=tp > 1))
    if layer.bias and tp > 1:  # only the first rank adds it
        yield layer._replace(bias=False)


def _of_attention(name: str, n: int, k: int, bias: bool = False) -> Layer:
    return Layer(name, n, k, bias=bias, modules=named(ATTENTION, name))
