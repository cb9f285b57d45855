"""`torch.nn.Linear`, its subclasses that compute the same thing, and transformers' `Conv1D`."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from jitgemm.integrations.torch.converting.assumptions import reads_only
from jitgemm.integrations.torch.converting.change import (
    Adapter,
    Change,
    Context,
    Left,
    check_untouched,
    checked_weight,
    class_name,
    dtype_of,
    format_for,
    stock_class,
    weight_fields,
)
from jitgemm.integrations.torch.functional import autocast_dtype
from jitgemm.integrations.torch.layer import Linear, project
from jitgemm.integrations.torch.operators import takes_tf32
from jitgemm.integrations.torch.served import HALVES, Format, Served, small_input
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import Problem

# All that a forward may name, if a few samples are to show what it computes for every input and at any later time.
_LINEAR_NAMES = {"weight", "bias", "T", "mT", "t", "transpose", "matmul", "linear", "F", "functional", "nn", "torch"}
_LINEAR_CONSTANTS = (None, 0, 1, -1, -2)  # for axes; a larger number may be a bound that no sample reaches


class Subclass(Served, Adapter):
    _matrices: ClassVar[Mapping[str, bool]] = {"weight": False}

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        (x,) = *arguments, *keywords.values()  # each class has its own name for it
        if self._trains_faster_in_torch(x):
            return super().forward(x)
        return project(x, self.weight, self.bias, self._options(), self._matrices["weight"])


class Conv1D(Subclass):
    _matrices: ClassVar[Mapping[str, bool]] = {"weight": True}


def change_of(module: Any, context: Context) -> Change | None:
    adapter: Any
    if type(module) in (torch.nn.Linear, Linear):
        adapter = Linear
    elif class_name(module) == "transformers.Conv1D":
        adapter = Conv1D
    elif isinstance(module, torch.nn.Linear):
        adapter = Subclass
    else:
        return None
    check_untouched(module)
    weight, format = checked_weight(module, "weight"), format_for(module, adapter._matrices, context)
    matrix = weight.mT if adapter is Conv1D else weight
    if adapter is Subclass and not _is_linear(module):
        raise Left(f"it is a {type(module).__name__}, which may compute something else")
    if adapter is not Linear and not format:
        check_fast(matrix, context)
    problem = problem_of(matrix, module.bias, format, module.activation if type(module) is Linear else None)
    attributes = {"_format": format, "_is_converted": True, "_small_input": 0 if format else small_input(problem.n)}
    return Change(module, adapter, [problem], weight, attributes)


def problem_of(weight: Tensor, bias: Tensor | None, format: Format | None, activation: Any = None) -> Problem:
    """What a layer asks for, given one packed row and the autocast and tf32 settings now in force."""
    (n, k), dtype, fields = weight.shape, autocast_dtype(weight.dtype), weight_fields(weight, format)
    return Problem(1, n, k, dtype, bias_dtype=dtype_of(bias), activation=activation, tf32=takes_tf32(dtype), **fields)


def check_fast(weight: Tensor, context: Context) -> None:
    dtype = autocast_dtype(weight.dtype)
    if context.needs_our_kernels:
        return
    if dtype not in HALVES and not takes_tf32(dtype):
        raise Left(f"torch is faster for {dtype}")
    if weight.shape[1] * dtype.itemsize % FULL_ALIGNMENT:
        raise Left(f"torch is faster for rows that are not a multiple of {FULL_ALIGNMENT} bytes")


def _is_linear(layer: Any) -> bool:
    kind = stock_class(layer)
    if kind.forward is torch.nn.Linear.forward:
        return True
    code = getattr(kind.forward, "__code__", None)
    inherits = sum("forward" in vars(each) for each in kind.__mro__) == 3  # its own, Linear's and Module's
    allowed = _LINEAR_NAMES | ({"super", "forward"} if inherits else set())
    if not code or code.co_argcount != 2 or code.co_kwonlyargcount or not allowed.issuperset(code.co_names):
        return False
    if set(code.co_freevars) - {"__class__"} or not reads_only(kind.forward, layer, ("weight", "bias", "forward")):
        return False
    if any(type(each) is not str and each not in _LINEAR_CONSTANTS for each in code.co_consts):
        return False
    probe, generator = copy.copy(layer), torch.Generator().manual_seed(0)

    def sample(*shape: int) -> Tensor:
        return torch.randint(-999, 1000, shape, generator=generator, dtype=torch.float64, device="cpu")

    probe.__class__ = kind
    probe._parameters = {"weight": sample(5, 7), "bias": None if layer.bias is None else sample(5)}
    try:
        return all(
            kind.forward(probe, x).equal(torch.nn.Linear.forward(probe, x)) for x in (sample(3, 7), sample(2, 3, 4, 7))
        )
    except Exception:  # whatever it is, it is not a linear layer's doing
        return False
