"""`torch.nn.Conv2d`, for the layers on which jitgemm beats cuDNN."""

from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.integrations.torch.converting.change import (
    Adapter,
    Change,
    Context,
    Left,
    check_untouched,
    checked_weight,
    dtype_of,
    stock_class,
)
from jitgemm.integrations.torch.convolution import conv2d
from jitgemm.integrations.torch.eager import needs_grad
from jitgemm.integrations.torch.functional import autocast_dtype
from jitgemm.integrations.torch.layer import are_dense, is_usual
from jitgemm.integrations.torch.operator import is_watched
from jitgemm.integrations.torch.served import HALVES, Served
from jitgemm.spec.problem import Problem

# The edges of the measured wins, which docs/performance.md lists.
_MOST_CHANNELS, _MOST_TAPS, _MOST_STRIDE = 256, 7, 2


class Convolution(Served, Adapter):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The backward pass would be torch's own, and reached more slowly.
        takes = not isinstance(input, torch.fx.Proxy) and input.is_cuda and not needs_grad(input, weight, bias)
        takes = takes and are_dense(input, weight, bias) and autocast_dtype(input.dtype) in HALVES
        if not (
            takes and _is_channels_last(input) and _asks_for_channels_last(weight) and self.padding_mode == "zeros"
        ):
            return super()._conv_forward(input, weight, bias)
        steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, **self._options()}
        if is_watched() or not is_usual(input):
            return conv2d(input, weight, bias, **steps)
        x, filters = input.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
        return jitgemm.conv2d(x, filters, bias, weight_layout="krsc", **steps).permute(0, 3, 1, 2)


def _is_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last))


def _asks_for_channels_last(weight: Tensor) -> bool:
    """With one channel or one tap it counts as both layouts, and torch goes by its strides for that of the result."""
    strides = weight.stride()
    return _is_channels_last(weight) and bool(strides[0] > strides[1] == 1 and strides[3] == weight.shape[1])


def change_of(module: Any, context: Context) -> Change | None:
    if stock_class(module) is not torch.nn.Conv2d:
        return None
    check_untouched(module)
    weight = checked_weight(module, "weight")
    (filters, channels, *taps), dtype = weight.shape, autocast_dtype(weight.dtype)
    if module.groups != 1 or module.padding_mode != "zeros" or isinstance(module.padding, str):
        raise Left("it has groups, or padding that is not a number of zeros")
    if not _asks_for_channels_last(weight):
        raise Left("it is not channels_last")
    if dtype not in HALVES:
        raise Left(f"torch is faster for {dtype}")
    is_large = (channels > _MOST_CHANNELS and taps != [1, 1]) or max(taps) > _MOST_TAPS
    if (is_large or max(module.stride) > _MOST_STRIDE or max(module.dilation) > 1) and not context.needs_our_kernels:
        raise Left("jitgemm is not known to be faster for such a filter")
    steps = {name: getattr(module, name) for name in ("stride", "padding", "dilation")}
    height, width = (2 * count * step for count, step in zip(taps, module.dilation, strict=True))  # any image will do
    problem = Problem.conv2d(
        (1, height, width, channels), (filters, *taps, channels), dtype, bias_dtype=dtype_of(module.bias), **steps
    )
    return Change(module, Convolution, [problem], weight)
