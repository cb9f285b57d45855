"""The backward pass of `jitgemm::grouped_gemm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitgemm.integrations.torch import ops
from jitgemm.integrations.torch.gradients import FOR_A, FOR_B, TRANSPOSED, Options, register, through_activation
from jitgemm.integrations.torch.routing import route
from jitgemm.spec.errors import UnsupportedError

_ALIGNED_ROWS = 8


class Inputs(NamedTuple):
    """The operator's arguments before its options."""

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    offsets: Tensor | None = None
    counts: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    scaling: str | None = None
    fast_accumulation: bool = False
    axis: str = "m"
    expected_m: int | None = None


def grouped_gemm(*inputs: Any) -> Tensor:
    """Takes the operator's arguments."""
    return route(inputs[:7], ops.grouped_gemm, _recorded, ops.run_grouped_gemm)(*inputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    given, ctx.options = Inputs(*inputs[: len(Inputs._fields)]), Options(*inputs[len(Inputs._fields) :])
    ctx.has_backward = given.counts is None and given.axis == "m" and not given.scaling and given.a.itemsize > 1
    ctx.expected_m, ctx.bias_rank = given.expected_m, None if given.bias is None else given.bias.dim()
    activation = ctx.options.activation
    extra = () if activation is None else (output,) if activation == "relu" else (given.bias,)
    ctx.save_for_backward(given.a, given.b, given.offsets, *extra)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.has_backward:
        raise UnsupportedError("grouped_gemm has a backward pass only by offsets along M, with no FP8 and no scales")
    a, b, offsets, *rest = ctx.saved_tensors

    def product(left: Tensor, right: Tensor, axis: str, dynamic: str, out_dtype: Any = None) -> Tensor:
        along_m = axis == "m"
        inputs = Inputs(left, right, None, offsets, axis=axis, expected_m=ctx.expected_m if along_m else None)
        invariant = along_m and ctx.options.batch_invariant
        return grouped_gemm(*inputs, *Options(None, out_dtype, ctx.options.sm_count, False, invariant, dynamic))

    def forward(bias: Tensor | None, options: Options) -> Tensor:
        return grouped_gemm(*Inputs(a, b, bias, offsets, expected_m=ctx.expected_m), *options)

    grad = through_activation(ctx, grad, rest, forward).to(a.dtype)
    needs_a, needs_b, needs_bias = ctx.needs_input_grad[:3]
    dynamic, for_a, for_b, for_bias = ctx.options.dynamic, None, None, None
    if needs_a:
        for_a = product(grad, b.mT, "m", dynamic.translate(FOR_A))
    if needs_b and b.stride(-2) == 1:  # laid out as b is, which spares autograd a copy
        for_b = product(grad.mT, a, "k", dynamic.translate(FOR_B).translate(TRANSPOSED)).mT
    elif needs_b:
        for_b = product(a.mT, grad, "k", dynamic.translate(FOR_B))
    if needs_bias:
        ones = grad.new_ones(grad.shape[0], _ALIGNED_ROWS).mT
        by_group = product(ones, grad, "k", "k", torch.promote_types(a.dtype, torch.float32))[:, 0]
        for_bias = by_group if ctx.bias_rank == 2 else by_group.sum(0)
    return for_a, for_b, for_bias, *[None] * (len(Inputs._fields) - 3 + len(ctx.options))


_recorded = register("JitgemmGroupedGemm", ops.grouped_gemm, ops.run_grouped_gemm, _save, _backward)
