"""Offers each layer of a model that vLLM has loaded to jitgemm."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config

from jitgemm import settings
from jitgemm.integrations.serving.hooks import Server
from jitgemm.integrations.serving.routing import route
from jitgemm.integrations.serving.takeover import Takeover
from jitgemm.integrations.serving.weights import Coded, Form
from jitgemm.integrations.vllm import forms, methods, norms
from jitgemm.integrations.vllm.releases import NEEDED, PLAIN_EXPERTS
from jitgemm.spec.formats import dtype_name
from jitgemm.workloads.served import CLAMPED_SWIGLU, INTERLEAVED_SWIGLU, SQUARED_RELU, Left

_EXPERT_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": SQUARED_RELU}

# The names of the RMSNorms that add the residual.
_RESIDUAL_NORMS = ("input_layernorm", "post_attention_layernorm", "norm")


def take_over(server: Server, model: Any, model_config: Any, process_all: Callable[[], None]) -> str:
    """Runs vLLM's processing of the loaded weights too. Returns the table for the log."""
    offers = _Offers(server, model, model_config)
    takeover, kinds = offers.takeover, offers.kinds
    head = getattr(offers.language_model, "lm_head", None)  # which some models make of their embeddings
    linear = [each for each in model.modules() if isinstance(each, kinds.linear | kinds.head)]
    linear += [head] if type(head) is kinds.embedding else []
    processed = []
    for layer in linear:
        with takeover.deciding(layer):
            if coded := forms.coded_linear(layer):
                offers.linear(layer, coded)
            else:
                processed.append(layer)
    for layer in model.modules():
        if isinstance(layer, kinds.experts):
            with takeover.deciding(layer):
                offers.experts(layer)
    taken = [layer.jitgemm for layer in model.modules() if hasattr(layer, "jitgemm")]
    model.jitgemm_packs = bool(settings.plugin_pack()) or any(each.problem.b_format for each in taken)

    process_all()
    takeover.count_holders()

    for layer in processed:
        with takeover.deciding(layer):
            offers.linear(layer, forms.processed_linear(layer))
            methods.load(layer)
    for name, layer in model.named_modules():
        if isinstance(layer, kinds.norm) and name.rpartition(".")[2] in _RESIDUAL_NORMS:
            with takeover.deciding(layer):
                offers.norm(layer)
    if not offers.config.lora_config:  # whose adapters add to a projection's result
        takeover.fuse_activations(offers.activation_of)
    return takeover.finish("vLLM")


class _Offers:
    """Each method takes a layer, or raises `Left`."""

    def __init__(self, server: Server, model: Any, model_config: Any) -> None:
        self.kinds = SimpleNamespace(**{kind: server.find(path) for kind, path in NEEDED.items()})
        self.config, self._model_config, self._release = get_current_vllm_config(), model_config, server.release
        self.takeover = Takeover(model, bool(envs.VLLM_BATCH_INVARIANT))
        self.language_model = model.get_language_model() if self.kinds.is_multimodal(model) else model
        self._language = {*self.language_model.modules(), getattr(model, "lm_head", None)}
        self._keeps_weights = _why_weights_stay(server, self.config)
        speculative = self.config.speculative_config
        self._is_draft = bool(speculative and model_config is not speculative.target_model_config)

    def linear(self, layer: Any, form: Form) -> None:
        config, kinds, dtype = self.config, self.kinds, self._model_config.dtype
        self._check(layer, config.kernel_config.linear_backend, isinstance(form, Coded))
        if isinstance(layer, kinds.linear):
            if self._release.gemm_pass and getattr(config.compilation_config.pass_config, self._release.gemm_pass):
                raise Left("vLLM fuses its GEMM with a collective")
            sizes = ("output_size", "input_size")
            n, k = (getattr(layer, f"{size}_per_partition", getattr(layer, size)) for size in sizes)
            adds_bias = not layer.skip_bias_add and not (isinstance(layer, kinds.row) and layer.tp_rank > 0)
            # Some drafts read their projections' weights themselves.
            may_pack = type(layer) in (kinds.qkv, kinds.merged, kinds.row) and not self._is_draft
            dtype = layer.params_dtype
        else:
            if self._model_config.head_dtype != dtype:
                raise Left(f"vLLM computes the logits in {self._model_config.head_dtype}")
            n, k, adds_bias = layer.num_embeddings_per_partition, layer.embedding_dim, True
            may_pack = type(layer) is kinds.head and not (config.speculative_config or config.lora_config)
        bias = getattr(layer, "bias", None) if adds_bias else None
        self.takeover.take_linear(layer, form, (n, k), dtype, bias, may_pack and not self._keeps_weights)
        route(layer, methods.LinearMethod)
        methods.ask_for_plain_input(layer)

    def experts(self, layer: Any) -> None:
        config, moe = self.config, layer.moe_config
        self._check(layer, config.kernel_config.moe_backend, True)
        if config.lora_config:
            raise Left("LoRA's adapters run inside vLLM's expert kernels")
        if (parallel := moe.moe_parallel_config).dp_size > 1 or parallel.pcp_size > 1 or parallel.use_all2all_kernels:
            raise Left("vLLM's expert kernels exchange its tokens between ranks")
        if type(layer).__name__ not in PLAIN_EXPERTS or getattr(moe, "require_partial_expert_execution", False):
            raise Left("the model has changed how its experts run")
        held = forms.experts(layer, self._release)
        if parallel.enable_eplb and isinstance(held[0], Coded):
            raise Left("vLLM moves its experts between ranks")
        activation, operands = _expert_activation(layer)
        fields = {"top_k": layer.top_k, "activation": activation, "weighted_input": layer.apply_router_weight_on_input}
        if layer.expert_map is not None:
            fields["global_experts"] = len(layer.expert_map)
        for field, name in (("bias_dtype", "w13_bias"), ("down_bias_dtype", "w2_bias")):
            if (bias := getattr(layer, name, None)) is not None:
                fields[field] = dtype_name(name, bias.dtype)
        self.takeover.take_experts(layer, held, layer.params_dtype, not parallel.enable_eplb, operands, **fields)
        route(layer, methods.ExpertsMethod)

    def norm(self, layer: Any) -> None:
        self._check(layer, "auto", False)
        if not layer.has_weight or layer.variance_size_override or layer.weight.dtype != self._model_config.dtype:
            raise Left("it is not a plain RMSNorm")
        if layer.hidden_size != self._model_config.get_hidden_size():
            raise Left("it does not norm the residual")
        self.takeover.take_norm(layer)
        norms.route(layer.weight)

    def activation_of(self, module: Any) -> str | None:
        if type(module) is self.kinds.gelu:
            return "geglu_tanh" if module.approximate == "tanh" else "geglu"
        return "swiglu" if type(module) is self.kinds.silu else None

    def _check(self, layer: Any, backend: str, needs_checkpoint_form: bool) -> None:
        offload = self.config.offload_config
        if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
            raise Left("vLLM offloads weights to the CPU")
        if layer not in self._language:
            raise Left("it is outside the language model")
        if backend != "auto":
            raise Left(f"vLLM was told to use {backend}")
        if needs_checkpoint_form and self._keeps_weights:
            raise Left(self._keeps_weights)


def _why_weights_stay(server: Server, config: Any) -> str:
    """In the form of vLLM's kernels, because something that the plugin does not see reads or writes them."""
    is_pre_processed = server.release.pre_processed and server.find(server.release.pre_processed)()
    if is_pre_processed or getattr(config, "model_share_config", None):
        return "its weights are shared with another process"
    if config.weight_transfer_config and config.weight_transfer_config.backend == "sparse_nccl":
        return "a trainer patches its weights in place"
    return ""


def _expert_activation(layer: Any) -> tuple[str, dict[str, float]]:
    """With its operands."""
    name, limit = layer.activation.value, layer.swiglu_limit
    if name == "swigluoai":
        return INTERLEAVED_SWIGLU, {"limit": 7.0, "alpha": 1.702, "beta": 1.0}
    if name == "silu" and limit is not None and layer.swiglu_alpha is layer.swiglu_beta is None:
        return CLAMPED_SWIGLU, {"limit": float(limit), "alpha": 1.0, "beta": 0.0}
    if name not in _EXPERT_ACTIVATIONS or (limit, layer.swiglu_alpha, layer.swiglu_beta) != (None, None, None):
        raise Left(f"jitgemm does not cover its activation, {name}")
    return _EXPERT_ACTIVATIONS[name], {}
