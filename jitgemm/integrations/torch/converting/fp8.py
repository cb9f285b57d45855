"""transformers' FP8 linear layers. Their weights are read in place, and each call quantises its input, as theirs do."""

from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch.converting import checkpoints
from jitgemm.integrations.torch.converting.change import (
    Adapter,
    Change,
    Context,
    Left,
    check_untouched,
    class_name,
    dtype_of,
)
from jitgemm.integrations.torch.converting.experts import has_block_scales
from jitgemm.integrations.torch.eager import needs_grad
from jitgemm.integrations.torch.functional import linear
from jitgemm.integrations.torch.layer import are_dense
from jitgemm.integrations.torch.served import HALVES, Served
from jitgemm.spec.problem import Problem

_SCALES = {"transformers.FP8Linear": "weight_scale_inv", "transformers.CompressedTensorsFP8Linear": "weight_scale"}


class Fp8Linear(Served, Adapter):
    _scale: str
    _scaling: str

    def forward(self, input: Tensor) -> Any:
        weight, scale = self.weight, getattr(self, self._scale)
        if not (are_dense(input, weight, scale) and input.is_cuda and input.dtype in HALVES) or needs_grad(input):
            return super().forward(input)
        if (weight.dtype, scale.dtype) != (torch.float8_e4m3fn, torch.float32):  # the model has been cast since
            return super().forward(input)
        scale = scale if self._scaling == "block" else scale.view(-1, 1)
        with torch.no_grad():  # their parameters may require grad, but never get one
            return linear(
                input, weight, self.bias, scale_b=scale, scaling=self._scaling, quantize_a=True, **self._options()
            )


def change_of(module: Any, context: Context) -> Change | None:
    if not (name := _SCALES.get(class_name(module))):
        return None
    check_untouched(module)
    weight, scale, block = module.weight, getattr(module, name), getattr(module, "block_size", None)
    if weight.dtype != torch.float8_e4m3fn:
        raise Left(f"it is an FP8 layer whose weight is {weight.dtype}")
    is_by_row = block is None and scale.dtype == torch.float32 and type(weight) is torch.nn.Parameter
    if not (is_by_row or (block and has_block_scales(module, [weight], [scale]))):
        config = {"quant_method": "fp8", "weight_block_size": block}
        return checkpoints.packed_change(module, checkpoints.FromCheckpoint, ("weight", name), config, context)
    scaling = "row" if is_by_row else "block"
    fields = {"b_dtype": "e4m3", "scaling": scaling, "quantize_a": True, "bias_dtype": dtype_of(module.bias)}
    n, k = weight.shape
    problem = Problem(1, n, k, context.dtype, **fields)
    return Change(module, Fp8Linear, [problem], weight, {"_scale": name, "_scaling": scaling})
