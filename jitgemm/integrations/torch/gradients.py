"""The operators with their backward passes, which are made of the operators and so compile and differentiate too."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from jitgemm.integrations.torch import ops
from jitgemm.integrations.torch.routing import route
from jitgemm.spec.errors import UnsupportedError

# The gradient of a is M x K summed over N, and that of b is K x N summed over M: a dynamic M becomes a dynamic K.
FOR_A, FOR_B, TRANSPOSED = (str.maketrans("mnk", letters) for letters in ("mkn", "knm", "nmk"))


class Options(NamedTuple):
    activation: str | None
    out_dtype: Any
    sm_count: int | None
    constant_b: bool
    batch_invariant: bool
    dynamic: str


def linear(*inputs: Any) -> Tensor:
    """Takes the operator's arguments, as `gemm` does."""
    return route(inputs[:3], ops.linear, _recorded_linear, ops.run_linear)(*inputs)


def gemm(*inputs: Any) -> Tensor:
    return route(inputs[:4], ops.gemm, _recorded_gemm, ops.run_gemm)(*inputs)


def scaled_linear(*inputs: Any) -> Tensor:
    return route(inputs[:5], ops.scaled_linear, ops.scaled_linear, ops.run_scaled_linear)(*inputs)


def scaled_gemm(*inputs: Any) -> Tensor:
    return route(inputs[:6], ops.scaled_gemm, ops.scaled_gemm, ops.run_scaled_gemm)(*inputs)


def _no_backward(ctx: Any, grad: Tensor) -> NoReturn:
    raise UnsupportedError("a GEMM with FP8 or scales has no backward pass; call it under torch.no_grad(), or detach")


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_gemm(ctx, (*inputs[:3], None, 1.0, 1.0, *inputs[3:]), output)


def _save_gemm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, c, ctx.alpha, ctx.beta, *options = inputs
    ctx.options = Options(*options)
    ctx.c_shape = None if c is None else c.shape
    # The rest is saved only if it will be read, so that the caller may otherwise change it in place.
    if ctx.options.activation is None:
        ctx.save_for_backward(a, b)
    elif ctx.options.activation == "relu":
        ctx.save_for_backward(a, b, output)
    else:
        ctx.save_for_backward(a, b, bias, c)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, *rest = ctx.saved_tensors
    grad = _as_rows(through_activation(ctx, grad, rest, lambda bias, _, options: linear(x, weight, bias, *options)))
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    narrow = grad.to(x.dtype)
    return (
        _for_a(ctx, narrow, weight.mT).view(x.shape) if needs_x else None,
        _for_b(ctx, narrow, _as_rows(x), weight.mT).mT if needs_weight else None,
        grad.sum(0) if needs_bias else None,
        *[None] * len(ctx.options),
    )


def _gemm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *rest = ctx.saved_tensors
    grad = through_activation(
        ctx, grad, rest, lambda bias, c, options: gemm(a, b, bias, c, ctx.alpha, ctx.beta, *options)
    )
    needs_a, needs_b, needs_bias, needs_c = ctx.needs_input_grad[:4]
    narrow = grad.to(a.dtype)
    # Where a batch shares b, stacking it into the rows lets the GEMM do the sum.
    stacked = (_as_rows(narrow), _as_rows(a)) if b.dim() == 2 else (narrow, a)
    return (
        _for_a(ctx, narrow, b).sum_to_size(a.shape) if needs_a else None,
        _for_b(ctx, *stacked, b).sum_to_size(b.shape) if needs_b else None,
        _as_rows(grad).sum(0) if needs_bias else None,
        ctx.beta * grad.sum_to_size(ctx.c_shape) if needs_c else None,
        *[None] * (2 + len(ctx.options)),
    )


def _for_a(ctx: Any, grad: Tensor, b: Tensor) -> Tensor:
    return _product(ctx, grad, b.mT, ctx.options.dynamic.translate(FOR_A), ctx.options.batch_invariant)


def _for_b(ctx: Any, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Laid out as `b` is, which spares autograd a copy."""
    dynamic = ctx.options.dynamic.translate(FOR_B)
    if b.stride(-2) == 1:
        return _product(ctx, grad.mT, a, dynamic.translate(TRANSPOSED)).mT
    return _product(ctx, a.mT, grad, dynamic)


def _product(ctx: Any, a: Tensor, b: Tensor, dynamic: str, batch_invariant: bool = False) -> Tensor:
    # The caller's constant_b was about the forward pass, so it is not passed on.
    options = Options(None, None, ctx.options.sm_count, False, batch_invariant, dynamic)
    return gemm(a, b, None, None, ctx.alpha, 1.0, *options)


def through_activation(ctx: Any, grad: Tensor, saved: list[Any], forward: Callable[..., Tensor]) -> Tensor:
    """The gradient of the activation's input, packed: a broadcast one, as `sum` gives, would need a slow kernel."""
    activation = ctx.options.activation
    if activation is None:
        return grad.contiguous()
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, saved[0], 0).contiguous()
    # The fused kernel never stored that input.
    before = forward(*saved, ctx.options._replace(activation=None, constant_b=False))
    if activation == "silu":
        return _through_silu(grad, before).contiguous()
    if activation == "swiglu":
        gate, up = before.chunk(2, -1)
        return torch.cat([_through_silu(grad * up, gate), grad * torch.nn.functional.silu(gate)], -1)
    approximate = {"gelu": "none", "gelu_tanh": "tanh"}[activation]
    return torch.ops.aten.gelu_backward(grad, before, approximate=approximate).contiguous()


def _through_silu(grad: Tensor, before: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(grad, before)
    sigmoid = before.sigmoid()  # written out, since the fused form has no derivative of its own
    return grad * sigmoid * (1 + before * (1 - sigmoid))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def register(name: str, operator: Any, run: Any, save: Any, backward: Any) -> Any:
    """Gives the operator its backward, and returns a call that records the same one without the dispatcher."""

    def forward(ctx: Any, *inputs: Any) -> Tensor:
        save(ctx, inputs, output := run(*inputs))
        return output

    torch.library.register_autograd(operator, backward, setup_context=save, lib=ops.library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    return function.apply


_recorded_linear = register("JitgemmLinear", ops.linear, ops.run_linear, _save_linear, _linear_backward)
_recorded_gemm = register("JitgemmGemm", ops.gemm, ops.run_gemm, _save_gemm, _gemm_backward)
for _operator in (ops.scaled_linear, ops.scaled_gemm):
    torch.library.register_autograd(_operator, _no_backward, lib=ops.library)
