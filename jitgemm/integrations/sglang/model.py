"""Offers each layer of a model to jitgemm, as SGLang loads it."""

import functools
import re
from types import SimpleNamespace
from typing import Any

from sglang.srt import runtime_context

from jitgemm.integrations.serving.hooks import Server
from jitgemm.integrations.serving.routing import route
from jitgemm.integrations.serving.takeover import Takeover
from jitgemm.integrations.serving.weights import Coded, Form, InPlace
from jitgemm.integrations.sglang import forms, methods
from jitgemm.integrations.sglang.releases import NEEDED, Settings
from jitgemm.integrations.sglang.updates import refresh
from jitgemm.spec.formats import dtype_name
from jitgemm.workloads.served import CLAMPED_SWIGLU, INTERLEAVED_SWIGLU, SQUARED_RELU, Left

# Their loaders give each layer the checkpoint's tensors, and then have it process them.
_LOAD_FORMATS = ("auto", "dummy", "fastsafetensors", "mistral", "npcache", "pt", "runai_streamer", "safetensors")
# These take plain ids and weights, and hold the experts as the checkpoint does until they process them.
_EXPERT_BACKENDS = ("auto", "marlin", "triton")
_EXPERT_ACTIVATIONS = {("silu", True): "swiglu", ("gelu", True): "geglu", ("relu2", False): SQUARED_RELU}
_PROCESS = "process_weights_after_loading"


def _setting(path: str) -> Any:
    section, *names = path.split(".")
    return functools.reduce(getattr, names, getattr(runtime_context, f"get_{section}")())


def _first_on(settings: Settings) -> str:
    """As a reason to leave a layer."""
    found = ((path, value) for path, off in settings.items() if (value := _setting(path)) and value != off)
    return next((f"SGLang's {path.rpartition('.')[2]} is {value}" for path, value in found), "")


def _leave_if(reason: str) -> None:
    if reason:
        raise Left(reason)


class Loading:
    """Begins once the model is built, since each of SGLang's loaders processes the layers in a loop of its own."""

    def __init__(self, server: Server, model: Any, model_config: Any, load_format: str, is_draft: bool) -> None:
        self._kinds = kinds = SimpleNamespace(**{kind: server.find(path) for kind, path in NEEDED.items()})
        self._model, self._dtype, self._release, self._is_draft = model, model_config.dtype, server.release, is_draft
        self._takeover = Takeover(model, bool(_setting("exec.deterministic.enable_deterministic_inference")))
        # Some models are built with their towers even where SGLang serves only their text.
        has_towers = model_config.is_multimodal or model_config.hf_config is not model_config.hf_text_config
        self._language = set(self._blocks() if has_towers else model.modules())
        self._keeps_loading = _first_on(self._release.keep_loading)
        if load_format not in _LOAD_FORMATS:
            self._keeps_loading = f"SGLang's load_format is {load_format}"
        self._keeps_weights = self._keeps_loading or _first_on(self._release.keep_weights)

        layers = (each for each in model.modules() if isinstance(each, kinds.linear | kinds.experts))
        self._methods = {layer: layer.quant_method for layer in layers if layer.quant_method is not None}
        self._offered: set[Any] = set()
        for method in self._methods.values():
            vars(method)[_PROCESS] = self._process

    def finish(self) -> str:
        """Once the loader has returned. Gives the table for the log."""
        takeover, kinds = self._takeover, self._kinds
        for layer, method in self._methods.items():
            for each in filter(None, (method, layer.quant_method)):
                vars(each).pop(_PROCESS, None)
        takeover.count_holders()
        for layer in self._model.modules():
            if layer in self._methods and layer not in self._offered:
                with takeover.deciding(layer):
                    if isinstance(layer, kinds.experts):
                        raise Left(self._keeps_loading or "SGLang did not process its weights")
                    if layer.quant_method is None:
                        raise Left("the model has merged it into a layer of its own")
                    self._take_linear(layer, forms.processed_linear(layer))
        for layer in self._model.modules():
            if isinstance(head := getattr(layer, "lm_head", None), kinds.embedding) and "jitgemm" not in vars(head):
                with takeover.deciding(head):
                    self._take_head(head)
        if not _setting("lora.enable_lora"):  # whose adapters add to a projection's result
            takeover.fuse_activations(self._activation_of)
        return takeover.finish("SGLang")

    def _process(self, layer: Any) -> None:
        """Stands in for the processing of each layer, which would put its tensors in the order of SGLang's kernels."""
        if layer in self._methods and layer not in self._offered:
            with self._takeover.deciding(layer):
                self._offered.add(layer)
                if isinstance(layer, self._kinds.experts):
                    self._take_experts(layer)
                elif coded := forms.coded_linear(layer):
                    self._take_linear(layer, coded)
                else:  # it is offered once it has been processed
                    self._offered.remove(layer)
        if "jitgemm" not in vars(layer):
            getattr(type(layer.quant_method), _PROCESS)(layer.quant_method, layer)

    def _take_linear(self, layer: Any, form: Form) -> None:
        kinds = self._kinds
        self._check(layer, form)
        if isinstance(form, InPlace):
            _leave_if(_first_on({f"exec.kernel.{'fp8_gemm_runner' if form.scale else 'bf16_gemm'}_backend": "auto"}))
        n, k = (getattr(layer, f"{size}_per_partition", getattr(layer, size)) for size in ("output_size", "input_size"))
        bias = getattr(layer, "bias", None)
        if layer.skip_bias_add or (isinstance(layer, kinds.row) and self._release.rank_of(layer) > 0):
            bias = None
        may_pack = type(layer) in (kinds.qkv, kinds.merged, kinds.row) and self._may_pack()
        self._takeover.take_linear(layer, form, (n, k), layer.params_dtype, bias, may_pack)
        route(layer, methods.LinearMethod)
        vars(layer.quant_method).pop("apply", None)  # where SGLang logs its kernels' calls, this is the old method's
        refresh(layer)

    def _take_head(self, head: Any) -> None:
        """The logits processor multiplies by its weight, and adds no bias."""
        self._language.add(head)
        self._check(head, form := forms.processed_linear(head))
        if form.scale:
            raise Left("it is quantised")
        if self._is_draft:
            raise Left("SGLang may give it the target model's weight")
        processors = [vars(each) for each in self._model.modules() if isinstance(each, self._kinds.logits)]
        if any(each.get("use_fp32_lm_head") or each.get("use_fp32_lm_head_output") for each in processors):
            raise Left("SGLang computes the logits in fp32")
        is_shared = _first_on({"spec.speculative_algorithm": None, "lora.enable_lora": None})
        is_tied = sum(each is head.weight for _, each in self._model.named_parameters(remove_duplicate=False)) > 1
        may_pack = self._may_pack() and not (is_shared or is_tied)
        shape = head.num_embeddings_per_partition, head.embedding_dim
        self._takeover.take_linear(head, form, shape, self._dtype, None, may_pack)
        refresh(head)

    def _take_experts(self, layer: Any) -> None:
        config = layer.moe_runner_config
        _leave_if(self._keeps_loading or _first_on(self._release.keep_experts))
        backend = (getattr(config, "runner_backend", None) or self._kinds.expert_backend()).value
        if backend not in _EXPERT_BACKENDS:
            raise Left(f"SGLang's moe_runner_backend is {backend}")
        if type(layer) is not self._kinds.experts or config.no_combine or not config.top_k:
            raise Left("the model has changed how its experts run")
        held = forms.experts(layer)
        self._check(layer, held[0])
        is_moved = _first_on({"exec.moe.enable_eplb": None})  # by copying each parameter's part
        if isinstance(held[0], Coded) or str(held[0].scale).endswith(forms.ROW_SCALE):
            _leave_if(is_moved)
        if config.routed_scaling_factor not in (None, 1) and (
            layer.should_fuse_routed_scaling_factor_in_topk
            or config.apply_router_weight_on_input
            or forms.is_mxfp4(held[0])
        ):
            raise Left("SGLang applies its routed scaling factor elsewhere")

        activation, operands = _expert_activation(layer)
        fields = {"top_k": config.top_k, "activation": activation}
        fields["weighted_input"] = config.apply_router_weight_on_input
        for field, name in zip(("bias_dtype", "down_bias_dtype"), methods.BIASES.values(), strict=True):
            if (bias := getattr(layer, name, None)) is not None:
                fields[field] = dtype_name(name, bias.dtype)
        may_pack = self._may_pack() and not is_moved
        self._takeover.take_experts(layer, held, layer.params_dtype, may_pack, operands, **fields)
        route(layer, methods.ExpertsMethod)
        refresh(layer)

    def _may_pack(self) -> bool:
        """Some drafts read their layers' weights themselves."""
        return not (self._keeps_weights or self._is_draft)

    def _check(self, layer: Any, form: Form) -> None:
        _leave_if(_first_on(self._release.keep_all))
        if layer not in self._language:
            raise Left("it is outside the language model")
        if isinstance(form, Coded):
            _leave_if(self._keeps_weights)

    def _blocks(self) -> list[Any]:
        """All that is in the lists of blocks that attend through the KV cache, which encoders do not."""
        modules = dict(self._model.named_modules())
        attending = (name for name, each in modules.items() if isinstance(each, self._kinds.attention))
        lists = {re.split(r"\.\d+\.", name)[0] for name in attending}
        return [module for name in lists for module in modules[name].modules()]

    def _activation_of(self, module: Any) -> str | None:
        if type(module) is self._kinds.gelu:
            return {"tanh": "geglu_tanh", "none": "geglu"}.get(module.approximate)
        return "swiglu" if type(module) is self._kinds.silu else None


def _expert_activation(layer: Any) -> tuple[str, dict[str, float]]:
    """With its operands. SGLang's back ends read the other combinations of these in different ways."""
    config = layer.moe_runner_config
    name = _EXPERT_ACTIVATIONS.get((config.activation, config.is_gated))
    alpha, beta, clamp = config.gemm1_alpha, getattr(config, "gemm1_beta", None), config.gemm1_clamp_limit
    match name, alpha, beta, clamp, config.swiglu_limit:
        case str(), None, None, None, None:
            return name, {}
        case "swiglu", None, None, None, limit:
            return CLAMPED_SWIGLU, {"limit": float(limit), "alpha": 1.0, "beta": 0.0}
        case "swiglu", float(), None | 1.0, float() | int(), None if config.gate_up_interleaved and layer.with_bias:
            return INTERLEAVED_SWIGLU, {"limit": float(clamp), "alpha": alpha, "beta": 1.0}
    raise Left(f"jitgemm does not cover its activation, a form of {config.activation}")
