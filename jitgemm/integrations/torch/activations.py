"""What a backward pass knows of its call, and the gradient of the activation's input."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.expression import Expression, evaluate, parts_of

_aten = torch.ops.aten

# An expression needs no entry here. These are one kernel in torch, where the expression would take a dozen.
_FUSED = {
    EPILOGUES["silu"].expression: (_aten.silu, _aten.silu_backward),
    EPILOGUES["gelu"].expression: (_aten.gelu, _aten.gelu_backward),
    EPILOGUES["gelu_tanh"].expression: tuple(
        functools.partial(function, approximate="tanh") for function in (_aten.gelu, _aten.gelu_backward)
    ),
}


class Backward(NamedTuple):
    operator: Callable[..., Tensor]
    saved: dict[str, Tensor]
    shapes: dict[str, Any]  # of every tensor that the call had
    options: dict[str, Any]
    needs: set[str]

    def through_activation(self, grad: Tensor, axis: int = -1) -> Tensor:
        """With `axis`, the result's columns, last. It is packed, since a broadcast one would need a slow kernel."""
        epilogue, grad = EPILOGUES.get(self.options["activation"]), grad.movedim(axis, -1)
        if "out" in self.saved:
            grad = _aten.threshold_backward(grad, self.saved["out"].movedim(axis, -1), 0)
        elif epilogue:  # the fused kernel never stored its input
            before = self.operator(**self.saved, **self.options | {"activation": None, "constant_b": False})
            inputs = before.movedim(axis, -1).chunk(len(epilogue.inputs), -1)
            # torch's fused derivative of silu has no derivative of its own.
            fused = {} if torch.is_grad_enabled() else _FUSED
            if not any(part in fused for part in parts_of(epilogue.expression)):
                inputs = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in inputs]
            grads: dict[int, Tensor] = {}
            _propagate(epilogue.expression, grad, inputs, fused, grads)
            parts = [grads[index] for index in range(len(inputs))]
            grad = (torch.cat(parts, -1) if epilogue.gated else parts[0]).to(grad.dtype)
        return grad.contiguous()


def _propagate(
    node: Expression, grad: Tensor, inputs: Any, fused: dict[Expression, Any], grads: dict[int, Tensor]
) -> None:
    """The chain rule, from `node` down to the inputs, whose gradients are added up in `grads`."""
    if node in fused:
        node, grad = Expression(0), fused[node][1](grad, inputs[0])
    if isinstance(node.head, int):
        grads[node.head] = grads[node.head] + grad if node.head in grads else grad
        return
    known = {expression: functions[0] for expression, functions in fused.items()}
    for argument, slope in zip(node.arguments, node.head.slopes(*node.arguments), strict=True):
        if isinstance(argument, Expression):
            _propagate(argument, grad * evaluate(slope, torch, inputs, known), inputs, fused, grads)
