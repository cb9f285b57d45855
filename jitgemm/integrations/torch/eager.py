"""A layer's eager call with no epilogue, forwards and backwards.

A small model's training step is bound by the host, and an `Operator`'s generality costs more than its launches.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.integrations.torch import operators
from jitgemm.integrations.torch.operator import PLAIN, is_batched, is_watched, may_be_recomputed
from jitgemm.spec.packing import Packed

OPTIONS = ("sm_count", "constant_b", "batch_invariant")

_OPTIONS = frozenset(OPTIONS)
FLOATS = frozenset((torch.bfloat16, torch.float16, torch.float32, torch.float64))


def takes(x: Any, weight: Any, bias: Any, options: dict[str, Any]) -> bool:
    if type(x) not in PLAIN or x.is_meta or x.dtype not in FLOATS or not _OPTIONS.issuperset(options):
        return False
    if bias is not None and type(bias) not in PLAIN:
        return False
    if type(weight) in PLAIN:
        return not weight.is_meta
    is_packed = isinstance(weight, Packed) and type(weight.storage) is Tensor
    return is_packed and not needs_grad(x, bias) and not torch.is_autocast_enabled("cuda")


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def linear(x: Tensor, weight: Any, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
    if x.dtype is torch.float32:
        options = {**options, "tf32": operators.takes_tf32(x.dtype)}
    if torch.is_grad_enabled() and type(weight) in PLAIN:
        saves_x = weight.requires_grad or may_be_recomputed()  # perhaps by the operator, which always saves it
        if bias is None:
            if x.requires_grad or weight.requires_grad:
                return _apply((weight, None, options, 1, saves_x), x, weight)
        elif x.requires_grad or weight.requires_grad or bias.requires_grad:
            return _apply((weight, bias, options, 1, saves_x), x, weight, bias)
    return jitgemm.linear(x, weight, bias, **options)


def stacked_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any], parts: Sequence[Tensor], count: int
) -> Tensor:
    """The gradients go to `parts`: the `count` weights that lie end to end in `weight`, and then their biases."""
    if x.dtype is torch.float32:
        options = {**options, "tf32": operators.takes_tf32(x.dtype)}
    return _apply((weight, bias, options, count, any(each.requires_grad for each in parts[:count])), x, *parts)


class JitgemmLayer(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, *parts: Tensor) -> Tensor:
        weight, bias, options, count, saves_x = call
        # Only what the backward pass reads is kept. A lone weight is left to autograd, which a hook may move or free.
        ctx.call = (weight if count > 1 else None), options, count
        ctx.save_for_backward(x if saves_x else None, *parts[:count])
        return jitgemm.linear(x, weight, bias, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, options, count), (x, *weights), needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        multiply: Any = jitgemm.gemm
        if torch.is_grad_enabled() or type(grad) is not Tensor or is_batched(grad) or is_watched():
            multiply, weight = operators.gemm, torch.cat(weights) if count > 1 else None
            options = {name: value for name, value in options.items() if name != "tf32"}
        if weight is None:
            weight = weights[0]
        for_weight = options
        if options:  # constant_b was about the forward pass, and a weight's gradient sums over the batch
            options = {name: value for name, value in options.items() if name != "constant_b"}
            for_weight = {name: value for name, value in options.items() if name != "batch_invariant"}
        grad = grad.contiguous()
        of_x = multiply(grad, weight, **options) if needs[1] else None
        of_weight = of_bias = None
        if (for_weights := True in needs[2 : 2 + count]) or len(needs) > 2 + count:
            rows = grad.view(count_of_rows := math.prod(grad.shape[:-1]), grad.shape[-1])
            if for_weights:
                x = x.reshape(count_of_rows, x.shape[-1])
                if weight.stride(1) == 1:  # laid out as the weight is, which spares autograd a copy
                    of_weight = multiply(rows.t(), x, dynamic="k", **for_weight)
                else:
                    of_weight = multiply(x.t(), rows, dynamic="k", **for_weight).t()
            if True in needs[2 + count :]:
                of_bias = rows.sum(0)
        if count == 1:
            return (None, of_x, of_weight, of_bias)[: len(needs)]
        sizes = [each.shape[0] for each in weights]
        return (None, of_x, *_parts(of_weight, sizes), *_parts(of_bias, sizes))[: len(needs)]


def _parts(whole: Tensor | None, sizes: list[int]) -> Any:
    if whole is None:
        return [None] * len(sizes)
    if is_batched(whole) or is_watched():  # vmap has no rule for the other
        return whole.split_with_sizes(sizes)
    return whole.unsafe_split_with_sizes(sizes)


# Function.apply's own Python is for transforms, which do not come this way.
_apply = super(torch.autograd.Function, JitgemmLayer).apply
