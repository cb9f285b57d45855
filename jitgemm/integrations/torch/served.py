"""What the layers that run on jitgemm share: options as attributes, and packed weights that follow the module."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import jitgemm
from jitgemm.integrations.torch.eager import OPTIONS as NAMES
from jitgemm.integrations.torch.stand_in import PackedValues, StandIn
from jitgemm.spec import checks
from jitgemm.spec.options import OPTIONS, Options

HALVES = (torch.bfloat16, torch.float16)

_HOST_BOUND = 3 * 10**10  # multiply-adds

Format = tuple[str, int | None]  # a packed format and its group size


class Served(torch.nn.Module):  # type: ignore[misc]
    """Comes before a layer's own class among the bases."""

    _format: Format | None = None  # what to pack the weights as, whenever they are on a GPU
    _has_packed = False  # only the first packing freezes the weights
    _small_input = 0  # below this many elements, training is left to torch
    _matrices: ClassVar[Mapping[str, bool]] = {}  # the weights by name, and whether each has its inputs first

    def _options(self) -> dict[str, Any]:
        """Those that are set. Most calls have none, and each one costs a call some time."""
        if self.sm_count is None and self.constant_b is False and self.batch_invariant is False:
            return {}
        return {name: value for name in NAMES if (value := getattr(self, name)) is not OPTIONS[name].default}

    def _trains_faster_in_torch(self, x: Any) -> bool:
        """A small layer's training is bound by the host, where torch's backward pass has no Python to run."""
        if not self.training or type(x) is not Tensor or self.sm_count is not None or self.batch_invariant:
            return False
        return bool(torch.is_grad_enabled() and not is_dynamo_compiling() and x.numel() < self._small_input)

    def _settle(self) -> None:
        """Puts the weights in the form that the kernels read. Runs after anything that may have replaced them."""
        if not self._format:
            return
        format, group_size = self._format
        weights = {name: self._parameters.get(name) for name in self._matrices}
        if any(type(each) not in (torch.nn.Parameter, StandIn) for each in weights.values()):
            return
        if not all(each.is_cuda and packs(format, each.dtype) for each in weights.values()):
            return
        for name, is_transposed in self._matrices.items():
            weight = weights.pop(name)
            if type(weight) is StandIn and weight.source.packed.packing[:2] == self._format:
                continue
            with torch.inference_mode(False), torch.no_grad():
                values = weight.plain() if type(weight) is StandIn else weight
                packed = jitgemm.pack(values.mT if is_transposed else values, format, group_size=group_size)
            stand_in = StandIn.replacing(weight, PackedValues(packed, weight.dtype, is_transposed))
            self._parameters[name] = stand_in.requires_grad_(self._has_packed and weight.requires_grad)
        self._has_packed = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for table in (self._parameters, self._buffers):
            for name, each in table.items():
                if type(each) is StandIn:
                    moved = fn(torch.empty(0, dtype=each.dtype, device=each.device))
                    if (moved.dtype, moved.device) != (each.dtype, each.device):
                        with torch.inference_mode(False):
                            table[name] = each.plain()
        super()._apply(fn, recurse)
        self._settle()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, each in (self._parameters | self._buffers).items():
            if type(each) is StandIn and not keep_vars and prefix + name in destination:
                destination[prefix + name] = each.source.read().cpu()  # the GPU may have no room for the plain model

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._settle()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle()


# On the class, so that a layer has them however it was made: converted, or unpickled from an earlier release.
for _name in NAMES:
    setattr(Served, _name, OPTIONS[_name].default)


def layer_options(function: str, given: dict[str, Any]) -> dict[str, Any]:
    """Checked, and with the defaults of those that are not given."""
    checks.keywords(function, given, NAMES)
    return {name: getattr(Options(**given), name) for name in NAMES}


def small_input(outputs: int) -> int:
    """For a layer with this many, the elements of an input whose GEMMs take an H100 about as long as queueing them."""
    return _HOST_BOUND // max(1, outputs)


def packs(format: str, dtype: torch.dtype) -> bool:
    return dtype is torch.bfloat16 if format == "lossless" else dtype in HALVES


def operand_of(weight: Any, is_transposed: bool = False) -> Any:
    """What a kernel takes for a layer's weight, with its outputs first."""
    if type(weight) is StandIn and type(weight.source) is PackedValues:
        is_whole = weight.view_of is None and weight.source.is_transposed == is_transposed
        if is_whole and not (weight.requires_grad and torch.is_grad_enabled()):
            return weight.source.packed
    return weight.mT if is_transposed else weight
