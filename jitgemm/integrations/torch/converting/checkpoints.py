"""GPTQ, AWQ and compressed-tensors layers, which run from a `PackedWeight` of the same codes and scales.

A packed weight cannot give those back. So the layer's own tensors wait in host memory, for state dicts and moves.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitgemm.integrations.torch.converting.change import (
    Adapter,
    Change,
    Context,
    Left,
    check_untouched,
    class_name,
    dtype_of,
)
from jitgemm.integrations.torch.functional import autocast_dtype, linear
from jitgemm.integrations.torch.layer import are_dense
from jitgemm.integrations.torch.operator import PLAIN
from jitgemm.integrations.torch.served import HALVES, Served
from jitgemm.integrations.torch.stand_in import StandIn
from jitgemm.packing.act_order import sorted_columns
from jitgemm.packing.checkpoints import read_layers
from jitgemm.packing.weight import PackedWeight
from jitgemm.spec.problem import Problem

# The layers that keep the checkpoint's layout. Those of other back ends reorder it as they load.
_GPTQ = ("gptqmodel.TorchLinear", "gptqmodel.TritonV2Linear")
_AWQ = ("gptqmodel.AwqTorchLinear", "gptqmodel.AwqGEMMLinear", "gptqmodel.AwqGEMMTritonLinear")

_COMPRESSED = ("weight_packed", "weight", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale")


class OnHost:
    """The `Source` of one of a layer's tensors."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.is_written = values, False

    def read(self) -> Tensor:
        return self.values

    def write(self, values: Tensor) -> None:
        self.values, self.is_written = values.cpu(), True


class FromCheckpoint(Served, Adapter):
    _names: Sequence[str]  # of the tensors that the weight is packed from, with the codes first
    _config: dict[str, Any]
    _packed: PackedWeight | None = None
    _sources: Sequence[OnHost] = ()
    _has_fallback = False

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        (x,) = *arguments, *keywords.values()
        if not torch.compiler.is_compiling() and any(each.is_written for each in self._sources):
            self._settle()
        return self._multiplied(x)

    def _multiplied(self, x: Tensor) -> Any:
        if self._packed is None:
            return self._without_gpu(x)
        if are_dense(x) and autocast_dtype(x.dtype) in HALVES:
            return linear(x, self._packed, self.bias, **self._options())
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return torch.nn.functional.linear(x, self._packed.unpack().to(x.dtype), bias)

    def _without_gpu(self, x: Tensor) -> Any:
        return super().forward(x)

    def _settle(self) -> None:
        tensors = {name: getattr(self, name) for name in self._names}
        is_current = [getattr(each, "source", None) for each in tensors.values()] == list(self._sources)
        if self._packed is not None and is_current and not any(each.is_written for each in self._sources):
            return
        with torch.inference_mode(False):
            tensors = {name: each.plain() if type(each) is StandIn else each for name, each in tensors.items()}
            self._packed = self._repacked(tensors) if tensors[self._names[0]].is_cuda else None
            self._sources = []
            for name, each in tensors.items():
                if self._packed is not None:
                    self._sources.append(source := OnHost(each.detach().cpu().contiguous()))
                    each = StandIn.replacing(each, source)
                (self._parameters if name in self._parameters else self._buffers)[name] = each

    def _repacked(self, tensors: dict[str, Tensor]) -> PackedWeight:
        """In the same memory if it fits, so that captured graphs stay valid."""
        old, new = self._packed, PackedWeight.from_checkpoint(_detached(tensors), self._config)
        if old is None or (old.packing, old.device) != (new.packing, new.device):
            return new
        torch.cuda.synchronize(old.device)
        old.storage.copy_(new.storage)
        torch.cuda.synchronize(old.device)
        return old

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self).get("_names", ()) and self._sources:
            self._sources[0].is_written = True

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": None, "_sources": ()}


class Compressed(FromCheckpoint):
    """Its scheme may round the input and the output too, which compressed-tensors does as before."""

    def _multiplied(self, x: Tensor) -> Any:
        scheme = self.quantization_scheme
        result = super()._multiplied(self._rounded(x, "input", scheme.input_activations))
        return self._rounded(result, "output", scheme.output_activations)

    def _rounded(self, values: Tensor, name: str, how: Any) -> Any:
        if how is None or not getattr(self, "quantization_enabled", True):
            return values
        from compressed_tensors.quantization.lifecycle.forward import forward_quantize

        return forward_quantize(self, values, name, how)

    def _without_gpu(self, x: Tensor) -> Any:
        from compressed_tensors.compressors import BaseCompressor

        compressor = BaseCompressor.get_value_from_registry(self._config["format"])
        weight = compressor.decompress(dict(self.named_parameters()), self.quantization_scheme)["weight"]
        return torch.nn.functional.linear(x, weight.to(x.dtype), self.bias)

    def _settle(self) -> None:
        self.__dict__.pop("forward", None)  # compressed-tensors' own, which needs the weight decompressed
        super()._settle()


def is_compressed(module: Any) -> bool:
    return getattr(getattr(module, "quantization_status", None), "value", None) == "compressed"


def change_of(module: Any, context: Context) -> Change | None:
    kind = class_name(module)
    if is_compressed(module) and isinstance(module, torch.nn.Linear):
        return _compressed_change(module, context)
    if kind not in (*_GPTQ, *_AWQ):
        if kind.startswith("gptqmodel.") and hasattr(module, "qweight"):
            raise Left("its back end has reordered the weight; load the model with a torch, triton or gemm back end")
        return None
    check_untouched(module)
    if module.adapter or getattr(module, "online_full_had", False) or getattr(module, "online_partial_had", False):
        raise Left("it has an adapter or a rotation of its own")
    config = {"bits": module.bits, "group_size": module.group_size}
    if kind in _AWQ:
        return packed_change(
            module, FromCheckpoint, ("qweight", "qzeros", "scales"), config | {"quant_method": "awq"}, context
        )
    # Whatever the checkpoint was, the layer subtracts the zero points that it now holds, and follows its g_idx.
    config |= {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False, "desc_act": True}
    return packed_change(module, FromCheckpoint, ("qweight", "qzeros", "scales", "g_idx"), config, context)


def _compressed_change(module: Any, context: Context) -> Change:
    own = getattr(getattr(vars(module).get("forward"), "__code__", None), "co_name", None) == "quantized_forward"
    check_untouched(module, has_own_forward=own)
    if class_name(module) != "torch.Linear":
        raise Left(f"it is a {type(module).__name__}, which may compute something else")
    scheme = module.quantization_scheme.model_dump(mode="json")
    config = {"quant_method": "compressed-tensors", "format": scheme["format"], "config_groups": {"its own": scheme}}
    names = [name for name in (*_COMPRESSED, "weight_shape") if getattr(module, name, None) is not None]
    return packed_change(module, Compressed, names, config, context)


def packed_change(module: Any, adapter: type, names: Sequence[str], config: dict[str, Any], context: Context) -> Change:
    tensors = {name: getattr(module, name) for name in names}
    if any(type(each) not in (*PLAIN, StandIn) or each.is_meta for each in tensors.values()):
        raise Left("its tensors are sharded, or not loaded")
    if context.dtype not in HALVES:
        raise Left(f"a packed weight takes bf16 or fp16, not {context.dtype}")
    values = {name: each.plain() if type(each) is StandIn else each for name, each in tensors.items()}
    (layer,) = read_layers(_detached(values), config)
    fields: dict[str, Any] = {"b_format": layer.format, "group_size": layer.group_size}
    if layer.group_of_column is not None:
        columns = sorted_columns(layer.format, layer.group_of_column)
        fields |= {"group_size": columns.group_size, "act_order_k": len(columns.order)}
    n, k = layer.shape
    problem = Problem(1, n, k, context.dtype, bias_dtype=dtype_of(module.bias), **fields)
    return Change(module, adapter, [problem], tensors[names[0]], {"_names": tuple(names), "_config": config})


def _detached(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: each.detach() for name, each in tensors.items()}
