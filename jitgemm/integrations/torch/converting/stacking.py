"""Lays several layers' weights end to end in memory, so that one GEMM multiplies by them all.

Each parameter keeps a storage of its own over its part. Views of one storage would pass for tied weights, which
checkpoint writers refuse or drop. Nothing else holds the whole, so it is freed when the parameters are moved or
replaced, and each call checks that they still lie in it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from jitgemm.integrations.torch.converting.change import is_intercepted
from jitgemm.integrations.torch.layer import Linear
from jitgemm.integrations.torch.operator import PLAIN
from jitgemm.integrations.torch.served import operand_of
from jitgemm.spec.packing import Packed, Packing


class Stack(NamedTuple):
    weight: Any
    bias: Tensor | None
    options: dict[str, Any]
    weights: list[Tensor]
    biases: list[Tensor]


class _PackedStack(Packed):
    def __init__(self, storage: Tensor, packing: Packing) -> None:
        self.storage, self.packing = storage, packing


def stack(layers: Sequence[Any]) -> None:
    """Does nothing to layers that cannot be stacked, or that are already."""
    if any(type(layer) is not Linear or "weight" not in layer._parameters for layer in layers) or is_pinned(layers):
        return
    with torch.no_grad():
        weights, biases = [operand_of(layer.weight) for layer in layers], [layer.bias for layer in layers]
    if all(isinstance(each, Packed) for each in weights):
        if (packing := _stacked_packing(weights)) and _lay_end_to_end(storages := [each.storage for each in weights]):
            (whole := _whole_of(storages)).jitgemm_packing = packing
            # A graph keeps only the memory, which may point into these.
            whole.untyped_storage().jitgemm_overflow = [each._overflow for each in weights]
    else:
        _lay_end_to_end(weights)
    _lay_end_to_end(biases)


def is_pinned(layers: Sequence[Any]) -> bool:
    """Whether a parameter that would move has an alias, as in a state dict, which would then stop following it."""
    alone = _holders(torch.empty(1, device="meta"))
    columns = [[layer._parameters.get(name) for layer in layers] for name in ("weight", "bias")]
    return any(
        all(owns_its_memory(each) and each.is_cuda for each in parts)
        and _whole_of(parts) is None
        and max(map(_holders, parts)) > alone
        for parts in columns
    )


def _holders(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata))


def stack_of(layers: Sequence[Any]) -> Stack | None:
    """None unless one GEMM would do all that calling each of the layers does."""
    weights, biases, options = [], [], None
    for layer in layers:
        if type(layer) is not Linear or layer.activation is not None or has_hooks(layer):
            return None
        own, parameters = layer._options(), layer._parameters
        if options is not None and own != options:
            return None
        options = own
        weights.append(parameters.get("weight"))
        if (bias := parameters.get("bias", layer)) is not None:  # a computed one is no parameter, and fails below
            biases.append(bias)
    if len(layers) == 1:  # gate and up in one layer
        weight, bias = operand_of(weights[0]), biases[0] if biases else None
        is_plain = (type(weight) in PLAIN or isinstance(weight, Packed)) and (bias is None or type(bias) in PLAIN)
        return Stack(weight, bias, options or {}, weights, biases) if is_plain else None
    weight = _whole_of(weights) if type(weights[0]) in PLAIN else _packed_whole(list(map(operand_of, weights)))
    bias = _whole_of(biases) if len(biases) == len(layers) else None
    if weight is None or (biases and bias is None):
        return None
    return Stack(weight, bias, options or {}, weights, biases)


def has_hooks(module: Any) -> bool:
    return bool(is_intercepted(module) or modules._global_forward_hooks or modules._global_forward_pre_hooks)


def _packed_whole(weights: list[Any]) -> Packed | None:
    """A weight's packing never changes, so those that `stack` laid end to end still have the one that it found."""
    storages = [each.storage for each in weights if isinstance(each, Packed)]
    whole = _whole_of(storages) if len(storages) == len(weights) else None
    return None if whole is None else _PackedStack(whole, whole.jitgemm_packing)


def _stacked_packing(weights: list[Any]) -> Packing | None:
    format, group_size, (*_, k), _ = weights[0].packing
    for each in weights:
        if each.packing[:2] != (format, group_size) or each.packing.shape[-1] != k or not each.packing.stacks:
            return None
    return Packing(format, group_size, (sum(each.packing.shape[0] for each in weights), k))


def _whole_of(parts: Sequence[Any]) -> Any:
    whole = getattr(parts[0].untyped_storage(), "jitgemm_whole", None) if type(parts[0]) in PLAIN else None
    if whole is None:
        return None
    first = address = whole.data_ptr()
    dtype, width = whole.dtype, whole.shape[1:]
    for each in parts:
        if type(each) not in PLAIN or each.data_ptr() != address or each.dtype is not dtype:
            return None
        if each.shape[1:] != width or not each.is_contiguous():
            return None
        address += each.nbytes
    return whole if address - first == whole.nbytes else None


def owns_its_memory(tensor: Any) -> bool:
    """A view into a larger buffer belongs to whatever made that buffer."""
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided or not tensor.is_contiguous():
        return False
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes() > 0)


def _lay_end_to_end(parts: Sequence[Any]) -> bool:
    if not all(owns_its_memory(each) and each.is_cuda for each in parts) or _whole_of(parts) is not None:
        return False
    if len({(each.dtype, each.device, each.shape[1:], each.is_inference()) for each in parts}) > 1:
        return False
    with torch.inference_mode(parts[0].is_inference()):
        whole, start = torch.cat([each.detach() for each in parts]), 0
        torch.cuda.synchronize(whole.get_device())  # kernels may read a weight without waiting for queued work
        for each in parts:
            memory = whole.untyped_storage()[start : (start := start + each.nbytes)]
            memory.jitgemm_whole = whole
            each.data = whole.new_empty(0).set_(memory, 0, each.shape)
    return True
