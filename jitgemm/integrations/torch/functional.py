"""`linear` and `gemm`: through the dispatcher if anything in torch is watching, else straight to the launch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jitgemm.integrations.torch import gradients, ops
from jitgemm.spec.errors import UnsupportedError

gradients.register()

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforming = torch._C._are_functorch_transforms_active
_tracing = torch._C._is_tracing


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
    run = ops.run_linear if _unobserved(x, weight, bias) else ops.linear
    return run(x, weight, bias, activation, out_dtype, sm_count, constant_b, batch_invariant, dynamic)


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
    run = ops.run_gemm if _unobserved(a, b, bias, c) else ops.gemm
    return run(a, b, bias, c, alpha, beta, activation, out_dtype, sm_count, constant_b, batch_invariant, dynamic)


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a GPU tensor of this dtype is multiplied in, here and now."""
    is_cast = torch.is_autocast_enabled("cuda") and dtype.is_floating_point and dtype is not torch.float64
    return torch.get_autocast_dtype("cuda") if is_cast else dtype


def _autocast(*tensors: Any) -> list[Any]:
    return [
        each if each is None or autocast_dtype(each.dtype) == each.dtype else each.to(autocast_dtype(each.dtype))
        for each in tensors
    ]


def _unobserved(*tensors: Any) -> bool:
    """Whether the dispatcher would do no more than call the implementation, at several times the launch's cost."""
    if _is_compiling():
        return False
    if forward_ad._current_level >= 0:  # torch would drop the tangents without a word
        raise UnsupportedError("jitgemm has no forward-mode derivative; use reverse mode, or torch's own layers")
    if _dispatch_modes() or _function_modes() or _transforming() or _tracing():
        return False
    records = torch.is_grad_enabled()
    for each in tensors:
        if type(each) not in _PLAIN or (records and each is not None and each.requires_grad):
            return False
    return not tensors[0].is_meta
