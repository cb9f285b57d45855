"""`linear` and `gemm`, as torch's own functions behave."""

from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch import gradients


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    sm_count: int | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Tensor:
    """`jitgemm.linear`, with a backward pass, autocast, torch's tf32 switch and support for `torch.compile`."""
    if torch.is_autocast_enabled("cuda"):
        original = weight
        x, weight, bias = _autocast(x, weight, bias)
        constant_b = constant_b and weight is original  # a cast is queued work that writes the weight
    return gradients.linear(x, weight, bias, activation, out_dtype, sm_count, constant_b, batch_invariant, dynamic)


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
    sm_count: int | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Tensor:
    """`jitgemm.gemm`, with all that `linear` adds."""
    if torch.is_autocast_enabled("cuda"):
        original = b
        a, b, bias, c = _autocast(a, b, bias, c)
        constant_b = constant_b and b is original
    options = (activation, out_dtype, sm_count, constant_b, batch_invariant, dynamic)
    return gradients.gemm(a, b, bias, c, alpha, beta, *options)


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a GPU tensor of this dtype is multiplied in, here and now."""
    is_cast = torch.is_autocast_enabled("cuda") and dtype.is_floating_point and dtype is not torch.float64
    return torch.get_autocast_dtype("cuda") if is_cast else dtype


def _autocast(*tensors: Any) -> list[Any]:
    return [
        each if each is None or autocast_dtype(each.dtype) == each.dtype else each.to(autocast_dtype(each.dtype))
        for each in tensors
    ]
