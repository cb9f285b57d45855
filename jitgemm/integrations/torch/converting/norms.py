"""RMSNorm modules that are written out in eight or more operations, which run through torch's fused `rms_norm`.

A class's `forward` is run on terms that record each operation and each cast. So two that give one term are the same
function with the same roundings, apart from the order in which they sum the squares.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitgemm.integrations.torch.converting.assumptions import is_straight
from jitgemm.integrations.torch.converting.change import Adapter, Change, is_overlaid, stock_class
from jitgemm.integrations.torch.eager import needs_grad
from jitgemm.integrations.torch.layer import is_usual
from jitgemm.integrations.torch.operator import PLAIN, is_watched, may_be_recomputed

# Before this release `rms_norm` is several kernels too, and in the oldest it does not compute in fp32.
_IS_FUSED = torch.__version__ >= "2.9"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOST_ELEMENTS = 2**31  # torch's kernel finds a row with 32-bit arithmetic


class _Term:
    """Has only what these norms use, so any other operation raises."""

    def __init__(self, name: str, *operands: Any) -> None:
        texts = [each.text if isinstance(each, _Term) else repr(float(each)) for each in operands]
        self.text: str = f"{name}({', '.join(sorted(texts))})"  # those with two operands commute

    def __add__(self, other: Any) -> "_Term":
        return _Term("add", self, other)

    def __mul__(self, other: Any) -> "_Term":
        return _Term("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__
    __iadd__ = __imul__ = __bool__ = None

    def pow(self, exponent: Any) -> "_Term":
        return {2: self * self}[exponent]

    __pow__ = pow

    def square(self) -> "_Term":
        return self * self

    def rsqrt(self) -> "_Term":
        return _Term("rsqrt", self)

    def mean(self, dim: Any, keepdim: Any) -> "_Term":
        return {(-1, True): _Term("mean", self)}[dim, keepdim]

    def to(self, dtype: Any) -> "_Term":
        return _Term({torch.float32: "widen", _INPUT.dtype: "round"}[dtype], self)

    def type_as(self, other: Any) -> "_Term":
        return self.to(other.dtype)

    def float(self) -> "_Term":
        return self.to(torch.float32)


_INPUT: Any = _Term("input")
_INPUT.dtype = object()  # no other term tells its dtype
_TORCH = SimpleNamespace(
    float32=torch.float32,
    float=torch.float32,
    **{name: getattr(_Term, name) for name in ("pow", "square", "rsqrt", "mean")},
)


def _safe_to_save(x: Tensor, weight: Tensor) -> Tensor:
    """`rms_norm` saves its input for the backward pass, and a model may go on to change `x` in place."""
    return x.clone() if needs_grad(x, weight) else x


def _rounded_first(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    unit = torch.rms_norm(_safe_to_save(x, weight), weight.shape, None, eps)
    return unit * weight if torch.is_grad_enabled() else unit.mul_(weight)


def _rounded_last(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(_safe_to_save(x, weight), weight.shape, weight, eps)


def _offset_by_one(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = _safe_to_save(x, weight) if x.dtype is torch.float32 else x.float()
    return torch.rms_norm(wide, weight.shape, 1.0 + weight.float(), eps).to(x.dtype)


def _known(weight: _Term, eps: _Term) -> dict[str, Callable[..., Tensor]]:
    """What to run for each term, given a weight of the input's dtype."""
    unit = _INPUT.float() * (_INPUT.float().square().mean(-1, True) + eps).rsqrt()
    return {
        (weight * unit.type_as(_INPUT)).text: _rounded_first,
        (weight * unit).type_as(_INPUT).text: _rounded_last,
        (weight.float() * unit).type_as(_INPUT).text: _rounded_last,
        ((1 + weight.float()) * unit).type_as(_INPUT).text: _offset_by_one,
    }


class _Form(NamedTuple):
    run: Callable[..., Tensor]
    weight: str  # the names of two attributes
    eps: str
    methods: tuple[tuple[str, Any], ...]  # those that the forward calls, by name


@functools.cache
def _form_of(kind: type, forward: Any) -> _Form | None:
    attributes: dict[str, _Term] = {}
    methods: dict[str, Any] = {}

    def call(function: Any, x: Any) -> Any:
        if not is_straight(function):
            raise TypeError("one run would not show all that it does")
        # With no other globals, the code can neither read nor change anything else.
        names = {name: _TORCH for name in function.__code__.co_names if function.__globals__.get(name) is torch}
        return FunctionType(function.__code__, {**names, "__builtins__": {}})(Probe(), x)

    class Probe:
        def __getattribute__(self, name: str) -> Any:
            if inspect.isfunction(member := inspect.getattr_static(kind, name, None)):
                return functools.partial(call, methods.setdefault(name, member))
            return attributes.setdefault(name, _Term(f"self.{name}"))

    try:
        text = call(forward, _INPUT).text
    except Exception:  # the model's code raises what it will when a term lacks something
        return None
    for weight, eps in itertools.permutations(attributes, 2):
        if _IS_FUSED and (run := _known(attributes[weight], attributes[eps]).get(text)):
            return _Form(run, weight, eps, tuple(methods.items()))
    return None


class Norm(Adapter):
    _is_fused: bool

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        is_plain = len(arguments) == 1 and not (keywords or is_watched() or may_be_recomputed())
        if is_plain and self._is_fused and is_usual(x := arguments[0]):
            stock: Any = self._classes[1]
            form = _form_of(stock, stock.forward)
            if form and (operands := _operands(self, form)) and _takes(x, operands[0]):
                return form.run(x, *operands)
        return super().forward(*arguments, **keywords)

    def _unfuse(self) -> None:
        self._is_fused = False
        if not is_overlaid(self):
            del self._is_fused
            self.__class__ = stock_class(self)


def _operands(module: Any, form: _Form) -> tuple[Tensor, float] | None:
    """The weight and eps as they are now, if the form still describes the module."""
    for name, function in form.methods:
        if getattr(getattr(module, name), "__func__", None) is not function:
            return None
    weight, eps = module._parameters.get(form.weight), module.__dict__.get(form.eps)
    return (weight, eps) if type(weight) in PLAIN and weight.dim() == 1 and type(eps) is float else None


def _takes(x: Tensor, weight: Tensor) -> bool:
    if x.dtype is not weight.dtype or x.dtype not in _DTYPES or not 1 < x.numel() < _MOST_ELEMENTS:
        return False
    if x.shape[-1] != weight.shape[0]:
        return False
    # The fused result is contiguous, whereas the module's own has its axes in the order of the input's strides.
    return bool(x.is_contiguous() or (strides := list(x.stride())) == sorted(strides, reverse=True))


def change_of(module: Any) -> Change | None:
    if is_overlaid(module) or (isinstance(module, Adapter) and not isinstance(module, Norm)):
        return None
    forward = inspect.getattr_static(kind := stock_class(module), "forward")
    form = _form_of(kind, forward) if inspect.isfunction(forward) else None
    if not (form and (operands := _operands(module, form))):
        return None
    change = Change(module, Norm, [], operands[0], {"_is_fused": True})
    return None if change.clashes() else change
