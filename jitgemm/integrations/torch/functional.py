"""`linear`, `gemm` and `grouped_gemm`, as torch's own functions behave."""

from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch import gradients, grouped_gradients
from jitgemm.integrations.torch.ops import FP8
from jitgemm.spec.options import dynamic_for


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scaling: str | None = None,
    fast_accumulation: bool = False,
    sm_count: int | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Tensor:
    """`jitgemm.linear`, with a backward pass, autocast, torch's tf32 switch and support for `torch.compile`."""
    if torch.is_autocast_enabled("cuda"):
        original = weight
        x, weight, bias = autocast_all(x, weight, bias)
        constant_b = constant_b and weight is original  # a cast is queued work that writes the weight
    options = (activation, out_dtype, sm_count, constant_b, batch_invariant, dynamic)
    if scale_a is None and scale_b is None and scaling is None and not _is_fp8(x.dtype):
        return gradients.linear(x, weight, bias, *options)
    return gradients.scaled_linear(x, weight, bias, scale_a, scale_b, scaling, fast_accumulation, *options)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scaling: str | None = None,
    fast_accumulation: bool = False,
    sm_count: int | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Tensor:
    """`jitgemm.gemm`, with all that `linear` adds."""
    if torch.is_autocast_enabled("cuda"):
        original = b
        a, b, bias, c = autocast_all(a, b, bias, c)
        constant_b = constant_b and b is original
    options = (activation, out_dtype, sm_count, constant_b, batch_invariant, dynamic)
    if scale_a is None and scale_b is None and scaling is None and not _is_fp8(a.dtype):
        return gradients.gemm(a, b, bias, c, alpha, beta, *options)
    return gradients.scaled_gemm(a, b, bias, c, scale_a, scale_b, scaling, fast_accumulation, alpha, beta, *options)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    *,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    axis: str = "m",
    expected_m: int | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scaling: str | None = None,
    fast_accumulation: bool = False,
    sm_count: int | None = None,
    batch_invariant: bool = False,
    dynamic: str | None = None,
) -> Tensor:
    """`jitgemm.grouped_gemm`, with all that `linear` adds. Only unscaled `offsets` along M have a backward pass."""
    if torch.is_autocast_enabled("cuda"):
        a, b, bias = autocast_all(a, b, bias)
    inputs = (a, b, bias, offsets, counts, scale_a, scale_b, scaling, fast_accumulation, axis, expected_m)
    dynamic = dynamic_for(axis, dynamic)
    return grouped_gradients.grouped_gemm(*inputs, activation, out_dtype, sm_count, False, batch_invariant, dynamic)


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a GPU tensor of this dtype is multiplied in, here and now."""
    is_cast = torch.is_autocast_enabled("cuda") and dtype.is_floating_point and dtype not in (torch.float64, *FP8)
    return torch.get_autocast_dtype("cuda") if is_cast else dtype


def _is_fp8(dtype: Any) -> bool:
    return dtype is FP8[0] or dtype is FP8[1]  # by identity, since torch.fx cannot branch on a proxy's `==`


def autocast_all(*tensors: Any) -> list[Any]:
    return [
        each if each is None or autocast_dtype(each.dtype) == each.dtype else each.to(autocast_dtype(each.dtype))
        for each in tensors
    ]
