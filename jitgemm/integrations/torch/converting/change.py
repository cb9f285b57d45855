"""How `convert` changes one module: it stays the same object, and its class gains a base."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from jitgemm.integrations.torch.eager import FLOATS
from jitgemm.integrations.torch.functional import autocast_dtype
from jitgemm.integrations.torch.layer import Linear
from jitgemm.integrations.torch.served import Format, Served, packs
from jitgemm.integrations.torch.stand_in import StandIn
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.packing import Packing, group_size_for
from jitgemm.spec.problem import Problem


class Left(Exception):
    """Why a layer stays as it is."""


@dataclass(frozen=True)
class Context:
    """What a layer's conversion depends on, beside the layer."""

    options: Mapping[str, Any]
    format: Format | None
    dtype: torch.dtype  # of the model's activations
    tied: frozenset[int]  # the ids of the parameters whose memory has another owner too
    parents: Mapping[Any, Any]

    @property
    def needs_our_kernels(self) -> bool:
        return makes_promises(self.options)


def makes_promises(options: Mapping[str, Any]) -> bool:
    """Whether they ask for what torch's kernels do not give, so that speed does not decide."""
    return options.get("sm_count") is not None or bool(options.get("batch_invariant"))


@dataclass
class Change:
    module: Any
    adapter: type
    problems: list[Problem]
    like: Tensor  # has the device, dtype and rank of the module's weight
    attributes: dict[str, Any] = field(default_factory=dict)
    companions: Sequence["Change"] = ()  # of other modules, which must change with it

    def __post_init__(self) -> None:
        like = self.like  # not kept, or packing could not free it
        self.like = torch.empty((0,) * like.dim(), dtype=like.dtype, device=like.device)

    def clashes(self) -> list[str]:
        """The module's own attributes that the change would hide."""
        added = {*dir(self.adapter), *self.attributes} - {*dir(torch.nn.Conv2d), *dir(torch.nn.Linear)}
        own = [] if isinstance(self.module, (Served, Adapter)) else [x for x in added if hasattr(self.module, x)]
        return [*sorted(own), *(name for each in self.companions for name in each.clashes())]

    def apply(self, options: Mapping[str, Any]) -> None:
        module = self.module
        module.__class__ = Linear if self.adapter is Linear else adapted(self.adapter, stock_class(module))
        vars(module).update(self.attributes | (dict(options) if issubclass(self.adapter, Served) else {}))
        module._settle()
        for each in self.companions:
            each.apply(options)


class Adapter(torch.nn.Module):  # type: ignore[misc]
    """The base that is added to a module's class. `super().forward` is the module's own."""

    _classes: tuple[type, type]  # the adapter, and the class that the module had
    _has_fallback: ClassVar[bool] = True  # whether the module's own forward still works

    def _settle(self) -> None:
        """As `Served` has it."""

    def _get_name(self) -> str:
        return f"jitgemm.{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank, self._classes, self.__getstate__()


def adapted(adapter: type, stock: Any) -> Any:
    return _adapted(adapter, stock, stock.forward)


@functools.cache
def _adapted(adapter: Any, stock: Any, original: Any) -> Any:
    """It keeps the name, by which libraries tell modules apart, and the signature, which tracers read."""
    members = {"_classes": (adapter, stock), "__module__": stock.__module__}
    if adapter._has_fallback and (ours := adapter.forward) is not Adapter.forward:

        @functools.wraps(original)
        def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
            # Ours is known to match only the original, and libraries patch classes.
            return (ours if stock.forward is original else stock.forward)(self, *arguments, **keywords)

        members["forward"] = forward
    return type(stock.__name__, (adapter, stock), members)


def blank(adapter: type, stock: type) -> Any:
    """For pickles, which cannot name a class that is made at run time."""
    return object.__new__(adapted(adapter, stock))


def stock_class(module: Any) -> Any:
    classes = vars(type(module)).get("_classes")
    return classes[1] if classes else type(module)


def class_name(module: Any) -> str:
    """Tells another library's layer without importing that library."""
    kind = stock_class(module)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def check_untouched(module: Any, has_own_forward: bool = False) -> None:
    if "forward" in vars(module) and not has_own_forward:
        raise Left("its forward has been replaced")
    if isinstance(module, Adapter) and stock_class(module) is type(module):
        raise Left("its class has changed since it was converted")
    home: Any = next(each for each in stock_class(module).__mro__ if "forward" in vars(each))
    if home not in (torch.nn.Linear, Linear) and getattr(home.forward, "__module__", None) != home.__module__:
        raise Left("its class's forward has been replaced")


def is_overlaid(module: Any) -> bool:
    """Whether it has a forward of its own, or a class that was put over ours. Either may go on calling our forward."""
    return "forward" in vars(module) or (isinstance(module, Adapter) and stock_class(module) is type(module))


def is_intercepted(module: Any) -> bool:
    """Whether a call of this module runs more than its class's forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def checked_weight(module: Any, name: str) -> Tensor:
    weight = module._parameters.get(name)
    if type(weight) not in (torch.nn.Parameter, StandIn) or weight.layout is not torch.strided:
        raise Left("its weight is computed, sharded, sparse or quantised")
    if weight.dtype not in FLOATS:
        raise Left(f"its weight is {weight.dtype}")
    return weight


def format_for(module: Any, matrices: Mapping[str, bool], context: Context) -> Format | None:
    """A tied weight stays plain, because its other owner needs the plain memory."""
    if not (chosen := context.format):
        return getattr(module, "_format", None)
    for name, is_transposed in matrices.items():
        weight = getattr(module, name)
        shape = tuple((weight.mT if is_transposed else weight).shape)
        packing = Packing(chosen[0], group_size_for(*chosen, shape[-1]), shape)
        if id(weight) in context.tied or not packs(chosen[0], weight.dtype) or packing.nbytes >= weight.nbytes:
            return getattr(module, "_format", None)
    return chosen[0], group_size_for(*chosen, 0)


def weight_fields(weight: Tensor, format: Format | None, suffix: str = "b") -> dict[str, Any]:
    """A `Problem`'s, for a weight with its outputs first, under the autocast setting now in force."""
    if format and packs(format[0], weight.dtype):
        return {"b_format": format[0], "group_size": format[1]}
    dtype, transposed = autocast_dtype(weight.dtype), weight.shape[-1] > 1 and weight.stride(-1) != 1
    # A weight may be a view into a larger buffer. Autocast's copy of it is packed.
    pitch = weight.stride(-1 if transposed else -2) * dtype.itemsize
    alignment = math.gcd(FULL_ALIGNMENT, weight.data_ptr(), pitch) if dtype == weight.dtype else None
    return {f"layout_{suffix}": "row" if transposed else "col", f"align_{suffix}": alignment}


def dtype_of(bias: Tensor | None) -> Any:
    return None if bias is None else autocast_dtype(bias.dtype)
