"""`conv2d`, as torch's own behaves on channels_last tensors, and the operator `jitgemm::conv2d` behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.integrations.torch import gradients, ops
from jitgemm.integrations.torch.functional import autocast_all
from jitgemm.integrations.torch.routing import route
from jitgemm.spec import checks
from jitgemm.spec.errors import ArgumentError, UnsupportedError
from jitgemm.spec.window import Window, grouped_advice, implied_groups, pair


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    sm_count: int | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Tensor:
    """`torch.nn.functional.conv2d` for tensors in `torch.channels_last`, which are not copied.

    It follows autocast and cuDNN's tf32 switch, and works under `torch.compile`. The backward pass is torch's own.
    """
    if groups != 1:
        raise UnsupportedError(grouped_advice(checks.integer("groups", groups, 1)))
    if torch.is_autocast_enabled("cuda"):
        original = weight
        x, weight, bias = autocast_all(x, weight, bias)
        constant_b = constant_b and weight is original
    stride, dilation = _both(stride), _both(dilation)
    padding = _named_padding(padding, weight, stride, dilation) if isinstance(padding, str) else _both(padding)
    options = (activation, out_dtype, sm_count, constant_b, batch_invariant, dynamic)
    return _routed(x, weight, bias, stride, padding, dilation, *options)


def _both(sides: Any) -> list[Any]:
    given = list(sides) if isinstance(sides, (tuple, list)) else [sides]  # Dynamo before 2.10 breaks on `|`
    return given * 2 if len(given) == 1 else given


def _named_padding(name: str, weight: Tensor, stride: list[int], dilation: list[int]) -> list[int]:
    if checks.choice("padding", name, ("valid", "same")) == "valid":
        return [0, 0]
    totals = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=False)]
    if stride != [1, 1] or any(total % 2 for total in totals):
        raise UnsupportedError(
            "padding='same' needs a stride of 1, and a filter that can be padded equally on both sides; give the "
            "padding as numbers, or pad x first"
        )
    return [total // 2 for total in totals]


def _routed(*inputs: Any) -> Tensor:
    return route(inputs[:3], _operator, _recorded, _run)(*inputs)


def _check_shapes(x: Tensor, weight: Tensor) -> None:
    """In torch's order of dimensions, which `jitgemm.conv2d` would not quote."""
    if x.dim() != 4 or weight.dim() != 4:
        raise ArgumentError(
            f"x must be [batch, C, height, width] and weight [K, C, height, width], but their shapes are "
            f"{list(x.shape)} and {list(weight.shape)}"
        )
    if x.shape[1] != weight.shape[1]:
        groups = implied_groups(x.shape[1], weight.shape[1], weight.shape[0])
        raise ArgumentError(
            f"x {list(x.shape)} has {x.shape[1]} channels but weight {list(weight.shape)} has {weight.shape[1]}; the "
            f"second dimension of each counts them, so make them equal"
            + (f". Note that {grouped_advice(groups)}" if groups else "")
        )


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Tensor:
    _check_shapes(x, weight)
    x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    for name, tensor in (("x", x), ("weight", weight)):
        if tensor.stride(3) != 1 and tensor.shape[3] > 1 and tensor.numel():
            raise UnsupportedError(
                f"{name} is laid out as NCHW, and jitgemm needs the channels last; convert the model and its input "
                "with .to(memory_format=torch.channels_last)"
            )
    steps: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "weight_layout": "krsc"}
    result = jitgemm.conv2d(x, weight, bias, tf32=_takes_tf32(x.dtype), **steps, **gradients.Options(*rest)._asdict())
    # Detached, since autograd forbids changing in place a view that a custom function returns.
    return result.permute(0, 3, 1, 2).detach()


def _takes_tf32(dtype: Any) -> bool:
    if dtype is not torch.float32:
        return False
    cudnn = torch.backends.cudnn
    # From torch 2.9 on, reading the older switch raises once the newer one has been set.
    return bool(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)


def _fake(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Tensor:
    _check_shapes(x, weight)
    steps = pair("stride", stride, 1), pair("padding", padding, 0), pair("dilation", dilation, 1)
    window = Window(x.shape[1], (weight.shape[2], weight.shape[3]), *steps)
    sides = window.results((x.shape[2], x.shape[3]))
    options = gradients.Options(*rest)
    channels = weight.shape[0] // 2 if options.activation == "swiglu" else weight.shape[0]
    return x.new_empty((x.shape[0], *sides, channels), dtype=options.out_dtype or x.dtype).permute(0, 3, 1, 2)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias = inputs[:3]
    ctx.steps, ctx.options = inputs[3:6], gradients.Options(*inputs[6:])
    activation = ctx.options.activation
    ctx.save_for_backward(x, weight, output if activation == "relu" else bias if activation else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, other = ctx.saved_tensors

    def forward(bias: Tensor | None, options: gradients.Options) -> Tensor:
        return _routed(x, weight, bias, *ctx.steps, *options).permute(0, 2, 3, 1)

    saved = other.permute(0, 2, 3, 1) if ctx.options.activation == "relu" else other
    grad = gradients.through_activation(ctx, grad.permute(0, 2, 3, 1), [saved], forward).permute(0, 3, 1, 2)
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        grad.to(x.dtype), x, weight, None, *ctx.steps, False, [0, 0], 1, [needs_x, needs_weight, False]
    )
    return of_x, of_weight, grad.sum((0, 2, 3)) if needs_bias else None, *[None] * (3 + len(ctx.options))


_operator = ops.define(
    "conv2d", "Tensor x, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, int[2] dilation", _run, _fake
)
_recorded = gradients.register("JitgemmConv2d", _operator, _run, _save, _backward)
