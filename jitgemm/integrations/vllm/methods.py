"""Routes a taken layer's calls to jitgemm. Each class is mixed into vLLM's own, so `isinstance` still holds."""

from typing import Any, NoReturn

from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from jitgemm.errors import UnsupportedError
from jitgemm.integrations.serving.routing import Stock
from jitgemm.integrations.serving.weights import InPlace, by_row
from jitgemm.integrations.vllm.forms import expert_widths
from jitgemm.integrations.vllm.releases import QUANT_KEYS


class LinearMethod(Stock):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        if isinstance(layer.jitgemm.weight.form, InPlace) and layer.weight.numel():
            super().process_weights_after_loading(layer)
            ask_for_plain_input(layer)
        load(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return layer.jitgemm(layer, x, bias)


class ExpertsMethod(Stock):  # type: ignore[misc]
    # The runner then routes, runs any shared experts, and sums over the ranks.
    is_monolithic = mk_can_overlap_shared_experts = accepts_quantized_input = False
    skip_forward_padding = has_unpadded_output = False
    supports_internal_mk = True

    def process_weights_after_loading(self, layer: Any) -> None:
        for weight, widths in zip(layer.jitgemm.weights, expert_widths(layer), strict=True):
            if isinstance(form := weight.form, InPlace) and form.is_widened:
                scales = getattr(layer, str(form.scale)).data
                replace_parameter(layer, form.scale, by_row(scales, widths)[..., None] if scales.dim() < 3 else scales)
        load(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Any:
        biases = {"gate_up_bias": getattr(layer, "w13_bias", None), "down_bias": getattr(layer, "w2_bias", None)}
        return layer.jitgemm(layer, x, topk_ids, topk_weights, expert_map=layer.expert_map, **biases)


def ask_for_plain_input(layer: Any) -> None:
    for name in QUANT_KEYS:
        vars(layer).pop(name, None)


def load(layer: Any) -> None:
    for weight in layer.jitgemm.weights:
        weight.load(layer)
        for name in weight.replaced:
            getattr(layer, name).weight_loader = _refuse_loading


def _refuse_loading(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "jitgemm has packed this weight, so it cannot be written in place; use vLLM's reload_weights or its weight "
        "transfer, which pack it again"
    )
