"""`StandIn`, which takes the place of a layer's tensor whose values are kept in another form."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jitgemm.errors import UnsupportedError
from jitgemm.packing.packer import unpacked
from jitgemm.packing.weight import PackedWeight
from jitgemm.spec.formats import dtype_name


class Source(Protocol):
    def read(self) -> Tensor:
        """The values, contiguous and on any device."""

    def write(self, values: Tensor) -> None: ...


class PackedValues:
    """The `Source` of a packed weight. A transposed one stands for a parameter that has its inputs first."""

    def __init__(self, packed: PackedWeight, dtype: torch.dtype, is_transposed: bool) -> None:
        self.packed, self.dtype, self.is_transposed = packed, dtype, is_transposed
        # Or mode="reduce-overhead" might take it for an input, and copy it before each replay.
        torch._dynamo.mark_static_address(packed.storage, guard=False)

    def read(self) -> Tensor:
        values = unpacked(self.packed.storage, self.packed.packing, dtype_name("dtype", self.dtype), self.packed.device)
        return values.mT.contiguous() if self.is_transposed else values

    def write(self, values: Tensor) -> None:
        self.packed.update(values.mT if self.is_transposed else values)

    def __deepcopy__(self, memo: Any) -> "PackedValues":
        return PackedValues(packed_copy(self.packed), self.dtype, self.is_transposed)


def packed_copy(packed: PackedWeight) -> PackedWeight:
    """By its bytes, since packing its values again could round them again. An overflow area is never rewritten."""
    twin = object.__new__(PackedWeight)
    vars(twin).update(vars(packed), storage=packed.storage.clone())
    torch.cuda.synchronize(packed.device)  # kernels read a packed weight without waiting for queued work
    return twin


class _Attributes(dict[str, Any]):
    """A stand-in's `__dict__`, which is referred to weakly in its place. torch cannot swap a tensor that is."""


class StandIn(Tensor):  # type: ignore[misc]
    """Has the shape, dtype and device of the tensor that it replaces, and no memory of its own.

    So code that reads or writes a layer's weight keeps working: an operation runs on a temporary plain copy, and what
    it changes is written back. A view is a stand-in too, or a write through it would be lost.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    source: Any
    view_of: Callable[[Tensor], Tensor] | None  # from the source's values to this tensor's
    _sharers: weakref.WeakValueDictionary[int, _Attributes]  # of all that have this source, oldest first

    @staticmethod
    def __new__(cls: Any, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries such as accelerate make a parameter's replacement by calling its class."""
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def replacing(cls, tensor: Tensor, source: Source) -> "StandIn":
        like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        made = cls._made(like, tensor.device, source=source, view_of=None, _sharers=weakref.WeakValueDictionary())
        made._is_param = isinstance(tensor, torch.nn.Parameter)  # how torch marks a subclass as a parameter
        return made

    @classmethod
    def _made(cls, like: Tensor, device: Any, **attributes: Any) -> "StandIn":
        with torch.inference_mode(False):  # a view shares its base's version counter, which needs it to have one
            made: StandIn = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        made.__dict__ = own = _Attributes(attributes)
        made._sharers[id(own)] = own
        return made

    def _alias(self, like: Tensor, view_of: Callable[[Tensor], Tensor] | None) -> "StandIn":
        return self._made(like, self.device, source=self.source, view_of=view_of, _sharers=self._sharers)

    def plain(self) -> Tensor:
        """A copy of the kind that this replaces, on its device."""
        values = self.source.read().to(self.device, copy=not isinstance(self.source, PackedValues))
        values = self.view_of(values) if self.view_of else values
        return torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise UnsupportedError(
                "a packed parameter's data keeps its shape, dtype and device; move the module with .to(), or give it "
                "a new Parameter"
            )
        if not self._is_alias_of(values):
            self._part_from_aliases()
            self.detach().copy_(values.detach())

    def _part_from_aliases(self) -> None:
        """Assigning to `data` changes no other tensor. The oldest keeps the source, which its layer's kernels read."""
        oldest, *others = self._sharers.values()
        if leaving := others if self.__dict__ is oldest else [self.__dict__]:
            with torch.inference_mode(False):
                source = copy.deepcopy(self.source)
            sharers = weakref.WeakValueDictionary({id(each): self._sharers.pop(id(each)) for each in leaving})
            for each in leaving:
                each.update(source=source, _sharers=sharers)

    def _is_alias_of(self, other: Tensor) -> bool:
        places = {(each.shape, each.stride(), each.storage_offset()) for each in (self, other)}
        return type(self) is type(other) and other.source is self.source and len(places) == 1

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten.detach.default:  # still the whole weight, if it was
            return args[0]._alias(args[0], args[0].view_of)
        if function.is_view:
            # In inference mode `to` and `reshape` arrive whole, and only their parts tell whether they make a view.
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return args[0]._viewed(lambda values: function(values, *args[1:], **kwargs))
        if function is torch.ops.aten.set_.source_Tensor and type(args[0]) is cls:
            args[0].data = args[1]  # as when a parametrization is registered or removed
            return args[0]
        if torch.Tag.inplace_view in function.tags:
            raise UnsupportedError(f"a packed parameter keeps its shape and memory, which {function} would change")
        copies: dict[Any, Tensor] = {}

        def values_of(each: "StandIn") -> Tensor:
            if each.source not in copies:
                copies[each.source] = each.source.read().to(each.device)
            return each.view_of(copies[each.source]) if each.view_of else copies[each.source]

        result = function(*tree_map_only(cls, values_of, args), **tree_map_only(cls, values_of, kwargs))
        declared = function._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        for source in {each.source for each in tree_leaves(written) if type(each) is cls}:
            source.write(copies[source])
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        earlier = self.view_of or (lambda values: values)
        extent = (
            self.storage_offset() + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True))
        )
        memory = torch.empty(max(extent, 0), dtype=self.dtype, device="meta")
        shapes = view(memory.as_strided(self.shape, self.stride(), self.storage_offset()))
        if isinstance(shapes, Tensor):
            return self._alias(shapes, lambda values: view(earlier(values)))

        def part(at: int) -> "StandIn":
            return self._alias(shapes[at], lambda values: view(earlier(values))[at])

        return list(map(part, range(len(shapes))))

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __repr__(self) -> str:
        form = self.source.packed if isinstance(self.source, PackedValues) else "a checkpoint's tensor"
        return f"<{self.dtype} {list(self.shape)} on {self.device}, kept as {form}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if self.view_of:
            return self.plain()
        return StandIn.replacing(self, copy.deepcopy(self.source, memo)).requires_grad_(self.requires_grad)
