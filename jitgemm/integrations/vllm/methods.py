"""Routes a taken layer's calls to jitgemm. Each class is mixed into vLLM's own, so `isinstance` still holds."""

import copy
import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from jitgemm.errors import UnsupportedError
from jitgemm.integrations.serving.layers import add_and_norm
from jitgemm.integrations.serving.weights import InPlace, by_row
from jitgemm.integrations.vllm.forms import expert_widths

Stock: Any = object  # whichever class of vLLM's comes next


class LinearMethod(Stock):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        if isinstance(layer.jitgemm.weight.form, InPlace) and layer.weight.numel():
            super().process_weights_after_loading(layer)
        load(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return layer.jitgemm(layer, x, bias)


class ExpertsMethod(Stock):  # type: ignore[misc]
    # The runner then routes, runs any shared experts, and sums over the ranks.
    is_monolithic = mk_can_overlap_shared_experts = accepts_quantized_input = False
    skip_forward_padding = has_unpadded_output = False
    supports_internal_mk = True

    def process_weights_after_loading(self, layer: Any) -> None:
        widen_expert_scales(layer)
        load(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Any:
        biases = {"gate_up_bias": getattr(layer, "w13_bias", None), "down_bias": getattr(layer, "w2_bias", None)}
        return layer.jitgemm(layer, x, topk_ids, topk_weights, expert_map=layer.expert_map, **biases)


class Norm(Stock):  # type: ignore[misc]
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None or not x.dtype == residual.dtype == self.weight.dtype:
            return super().forward(x, residual)
        return add_and_norm(x, residual, self.weight, self.variance_epsilon)


@functools.cache
def _mixed(mixin: Any, stock: Any) -> type:
    return type(stock.__name__, (mixin, stock), {})


def mix_into(instance: Any, mixin: type) -> Any:
    instance.__class__ = _mixed(mixin, instance.__class__)
    return instance


def route(layer: Any, mixin: type) -> None:
    layer.quant_method = mix_into(copy.copy(layer.quant_method), mixin)  # layers may share one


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


def widen_expert_scales(layer: Any) -> None:
    """FP8 scales of whole projections become those of rows."""
    for prefix, widths in zip(("w13_", "w2_"), expert_widths(layer), strict=True):
        weight, scales = (getattr(layer, prefix + name, None) for name in ("weight", "weight_scale"))
        if scales is not None and scales.dim() < 3 and weight is not None and weight.dtype == torch.float8_e4m3fn:
            replace_parameter(layer, f"{prefix}weight_scale", by_row(scales.data, widths)[..., None])
