"""`conv2d`, as torch's own behaves on channels_last tensors, and the operator `jitgemm::conv2d` behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import jitgemm
from jitgemm.dispatch.epilogue_operands import broadcasts
from jitgemm.errors import ArgumentError, UnsupportedError
from jitgemm.integrations.torch.activations import Backward
from jitgemm.integrations.torch.functional import with_autocast
from jitgemm.integrations.torch.operator import Operator
from jitgemm.integrations.torch.operators import fake_result, takes_tf32
from jitgemm.spec import checks
from jitgemm.spec.window import STEPS, Window, grouped_advice, implied_groups, pair


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.conv2d` for tensors in `torch.channels_last`, which are not copied.

    It follows autocast and cuDNN's tf32 switch, and works under `torch.compile`. The backward pass is torch's own.
    """
    if groups != 1:
        raise UnsupportedError(grouped_advice(checks.integer("groups", groups, 1)))
    stride, dilation = _both(stride), _both(dilation)
    padding = _named_padding(padding, weight, stride, dilation) if isinstance(padding, str) else _both(padding)
    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    return with_autocast(_operator, x, weight, {"bias": bias, **steps, **options})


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


def _channels_last(name: str, operand: Any, result: Any, may_copy: bool) -> Any:
    """An epilogue's operand. One that differs among the pixels is copied, unless it lies as the `result` does."""
    if not isinstance(operand, Tensor) or not operand.dim():
        return operand
    if not broadcasts(operand.shape, result):
        raise ArgumentError(
            f"the operand {name} has shape {list(operand.shape)}, but must broadcast to the result's shape "
            f"{list(result)}; for a value in each channel, make it [K, 1, 1]"
        )
    moved = operand[(None,) * (4 - operand.dim())].permute(0, 2, 3, 1)
    if moved.shape[:3] == (1, 1, 1):
        return moved[0, 0, 0] if operand.dim() < 4 else moved
    return moved.expand(result[0], *result[2:], -1).contiguous() if may_copy else moved


def _run(x: Tensor, weight: Tensor, **keywords: Any) -> Tensor:
    _check_shapes(x, weight)
    x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    for name, tensor in (("x", x), ("weight", weight)):
        if tensor.stride(3) != 1 and tensor.shape[3] > 1 and tensor.numel():
            raise UnsupportedError(
                f"{name} is laid out as NCHW, and jitgemm needs the channels last; convert the model and its input "
                "with .to(memory_format=torch.channels_last)"
            )
    if "operands" in keywords:
        steps = [keywords[name] for name in STEPS]
        torchs = (each.permute(0, 3, 1, 2).to("meta") for each in (x, weight))
        shape = _fake(*torchs, *steps, activation=keywords.get("activation"), out_dtype=None).shape
        operands, may_copy = keywords["operands"].items(), keywords.get("sm_count") is None
        keywords["operands"] = {name: _channels_last(name, value, shape, may_copy) for name, value in operands}
    result = jitgemm.conv2d(x, weight, weight_layout="krsc", tf32=takes_tf32(x.dtype, convolves=True), **keywords)
    # Detached, since autograd forbids changing in place a view that a custom function returns.
    return result.permute(0, 3, 1, 2).detach()


def _fake(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, **keywords: Any) -> Tensor:
    _check_shapes(x, weight)
    steps = pair("stride", stride, 1), pair("padding", padding, 0), pair("dilation", dilation, 1)
    sides = Window(x.shape[1], (weight.shape[2], weight.shape[3]), *steps).results((x.shape[2], x.shape[3]))
    return fake_result(x, (x.shape[0], *sides), weight.shape[0], **keywords).permute(0, 3, 1, 2)


def _backward(call: Backward, grad: Tensor) -> dict[str, Tensor | None]:
    x, weight = call.saved["a"], call.saved["b"]
    steps, needs = [call.options[name] for name in STEPS], ["a" in call.needs, "b" in call.needs, False]
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        grad.to(x.dtype), x, weight, None, *steps, False, [0, 0], 1, needs
    )
    return {"a": of_x, "b": of_weight, "bias": grad.sum((0, 2, 3)) if "bias" in call.needs else None}


_operator = Operator("conv2d", "x weight bias stride padding dilation", _run, _fake, _backward, axis=1)
