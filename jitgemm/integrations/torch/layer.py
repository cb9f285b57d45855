"""A drop-in `torch.nn.Linear`."""

import threading
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from jitgemm.integrations.torch import eager
from jitgemm.integrations.torch.functional import linear
from jitgemm.integrations.torch.operator import PLAIN, is_watched
from jitgemm.integrations.torch.served import Served, layer_options, operand_of
from jitgemm.integrations.torch.sharding import is_distributed, sharded_linear
from jitgemm.spec.epilogues import Epilogue, activation_text
from jitgemm.spec.packing import Packed

_TRACED = (FakeTensor, FunctionalTensor, torch.fx.Proxy)


class _Scope(threading.local):
    fused: Any = None  # while a module runs whose projections are one GEMM, that GEMM


scope = _Scope()


class Linear(Served, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with its parameters and state dict. The options are those of `linear`, and are attributes."""

    __module__ = "jitgemm.integrations.torch"  # pickles name the public place

    activation: str | None = None
    _is_converted = False  # if so, it ran on the CPU before, and still must
    _matrices: ClassVar[Mapping[str, bool]] = {"weight": False}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | Epilogue | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = None if activation is None else activation_text("activation", activation)
        self.__dict__.update(layer_options("Linear", options))

    def forward(self, input: Tensor, *, operands: Mapping[str, Any] | None = None) -> Tensor:
        if self.activation is not None or operands is not None:
            epilogue = {"activation": self.activation, "operands": operands}
            return linear(input, operand_of(self.weight), self.bias, **epilogue, **self._options())
        fused = None if is_dynamo_compiling() else scope.fused
        if fused is not None and (result := fused.result_of(self, input)) is not None:
            return result
        if self._trains_faster_in_torch(input):
            return torch.nn.functional.linear(input, self.weight, self.bias)
        weight, bias, options = self.weight, self.bias, self._options()
        if not is_watched() and is_usual(input) and eager.takes(input, operand := operand_of(weight), bias, options):
            return eager.linear(input, operand, bias, options)
        return project(input, weight, bias, options, on_any_device=self._is_converted)

    def extra_repr(self) -> str:
        chosen = {"activation": self.activation, **self._options(), "pack": self._format and self._format[0]}
        return ", ".join([super().extra_repr(), *(f"{name}={value!r}" for name, value in chosen.items() if value)])

    def _get_name(self) -> str:
        return "jitgemm.Linear"  # so that printing a model shows what was converted


def is_usual(x: Any) -> bool:
    """Whether it is a dense GPU tensor that autocast leaves alone."""
    if type(x) not in PLAIN or not x.is_cuda or x.is_nested or x.layout is not torch.strided:
        return False
    return not torch.is_autocast_enabled("cuda") or x.dtype is torch.float64


def are_dense(*tensors: Any) -> bool:
    """Whether jitgemm's operators take these, under the transforms now in force."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    for each in tensors:
        if type(each) in PLAIN:
            if each.is_nested or each.layout is not torch.strided:
                return False
        elif each is not None and not isinstance(each, (Packed, *_TRACED)):
            return False
    return True


def project(
    x: Any, weight: Any, bias: Any, options: dict[str, Any], is_transposed: bool = False, on_any_device: bool = True
) -> Tensor:
    """`torch.nn.functional.linear`, on jitgemm's kernels for all that they take."""
    operand = operand_of(weight, is_transposed)
    if not on_any_device or isinstance(x, torch.fx.Proxy) or x.is_cuda:
        if are_dense(x, operand, bias):
            return linear(x, operand, bias, **options)
        if is_distributed(x) and is_distributed(operand):
            return sharded_linear(x, operand, bias, options)
    return torch.nn.functional.linear(x, weight.mT if is_transposed else weight, bias)
