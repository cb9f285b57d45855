"""Routes a taken layer's calls to jitgemm. Each class is mixed into SGLang's own, so `isinstance` still holds."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from torch import Tensor

from jitgemm.integrations.serving.routing import Stock
from jitgemm.integrations.sglang.updates import refresh
from jitgemm.integrations.torch.activations import FUSED

BIASES = {"gate_up_bias": "w13_weight_bias", "down_bias": "w2_weight_bias"}


def _is_packed(layer: Any) -> bool:
    return hasattr(layer, "jitgemm") and bool(layer.jitgemm.weight.replaced)


class LinearMethod(Stock):  # type: ignore[misc]
    """SGLang lends a layer's method to copies that it makes later, which are not taken."""

    def restore_weights_before_loading(self, layer: Any) -> None:
        if not _is_packed(layer):
            super().restore_weights_before_loading(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not _is_packed(layer):
            super().process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
        if not hasattr(layer, "jitgemm"):
            return super().apply(layer, x, bias)
        if isinstance(x, Tensor) and x.dtype == layer.params_dtype:
            return layer.jitgemm(layer, x, bias)
        # Another of SGLang's kernels has quantised the input, in the layout that SGLang's own GEMM reads.
        result = super().apply(layer, x, bias)
        if not (activation := layer.jitgemm.problem.activation):
            return result
        gate, up = result.chunk(2, -1)
        return FUSED[activation][0](gate) * up

    def apply_into(self, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Any:
        return output.copy_(self.apply(layer, x, bias))

    def apply_with_addend(self, layer: Any, x: Tensor, addend: Tensor, bias: Tensor | None = None) -> Any:
        return self.apply(layer, x, bias).add_(addend)


class ExpertsMethod(Stock):  # type: ignore[misc]
    def restore_weights_before_loading(self, layer: Any) -> None:
        """They are still as they were loaded."""

    def process_weights_after_loading(self, layer: Any) -> None:
        refresh(layer)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """The dispatcher has already made the ids this rank's own, with -1 for the other ranks' experts."""
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        if padding := layer.jitgemm.problem.k - x.shape[-1]:  # which the layer cuts from the result
            x = torch.nn.functional.pad(x, (0, padding))
        weights = routes.topk_weights.float()
        if (factor := layer.moe_runner_config.routed_scaling_factor) not in (None, 1):
            weights = weights * factor
        biases = {term: getattr(layer, name, None) for term, name in BIASES.items()}
        return StandardCombineInput(layer.jitgemm(layer, x, routes.topk_ids.int(), weights, **biases))
