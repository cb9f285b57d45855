"""The forms in which a server holds a weight. Tensors have the checkpoint's names, and experts' have a prefix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitgemm.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from jitgemm.packing.checkpoints import read_layers
from jitgemm.packing.fields import Quantised
from jitgemm.packing.weight import packing_of
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.packing import Packing
from jitgemm.workloads.served import Left

Shape = tuple[int, ...]


class InPlace(NamedTuple):
    """A plain or an FP8 weight, which stays where the server keeps it. Each call looks it up, since servers rebind."""

    name: str = "weight"
    scale: str | None = None
    scaling: str | None = None
    is_transposed: bool = False
    is_widened: bool = False  # whether its scales are of whole projections, and the plugin makes them those of rows

    def tensors(self, layer: Any) -> tuple[Tensor, Tensor | None]:
        weight = getattr(layer, self.name)
        return weight.mT if self.is_transposed else weight, getattr(layer, self.scale) if self.scale else None

    def described(self, layer: Any, dtype: torch.dtype) -> tuple[Shape, dict[str, Any]]:
        """The weight's shape, and the fields of its `Problem`."""
        weight, scale = self.tensors(layer)
        if weight.dtype != (dtype if scale is None else torch.float8_e4m3fn):
            raise Left(f"its weight is {weight.dtype}")
        if not weight.is_contiguous() or weight.data_ptr() % FULL_ALIGNMENT or weight.dim() < 2:
            raise Left("the server has changed its weight's layout")
        if scale is None:
            return tuple(weight.shape), {}
        *experts, n, k = weight.shape
        blocks = [(*experts, ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK))]
        rows = [(*experts, *rest) for rest in ((n,), (n, 1), (1, 1))] + [(), (1,)]
        fits = self.is_widened or scale.shape in (blocks if self.scaling == "block" else rows)
        if scale.dtype != torch.float32 or not fits:
            raise Left(f"its scales are {scale.dtype} of {list(scale.shape)}")
        return tuple(weight.shape), {"b_dtype": "e4m3", "scaling": self.scaling}


class Coded(NamedTuple):
    """A quantised weight, still as its checkpoint has it. `config` is as for `PackedWeight.from_checkpoint`."""

    config: dict[str, Any]
    names: dict[str, str]  # of the layer's tensor, for each that the checkpoint's format has
    is_transposed: bool = False
    fused_scale: str | None = None  # which of them has one value for each of the layers that were fused into this one
    widths: Sequence[int] = ()  # of those layers

    def parts(self, layer: Any) -> list[Quantised]:
        tensors = {name: getattr(layer, held).data for name, held in self.names.items()}
        if self.is_transposed:
            tensors = {name: tensor.mT for name, tensor in tensors.items()}
        if self.fused_scale:
            has_experts = any(each.dim() == 3 for each in tensors.values())
            tensors[self.fused_scale] = by_row(tensors[self.fused_scale], self.widths, has_experts)
        return read_layers(tensors, self.config)

    def described(self, layer: Any, dtype: torch.dtype) -> tuple[Shape, dict[str, Any]]:
        try:
            packing: Packing = packing_of(self.parts(layer))[0]
        except (ArgumentError, ArgumentTypeError, UnsupportedError) as error:
            raise Left(str(error)) from None
        return packing.shape, packing.fields

    def with_prefix(self, prefix: str) -> "Coded":
        return self._replace(names={name: prefix + held for name, held in self.names.items()})


Form = InPlace | Coded


def by_row(scales: Tensor, widths: Sequence[int], has_experts: bool = True) -> Tensor:
    """From a value for each fused layer, along the last axis. Keeping the largest alone would not be exact."""
    scales = scales.reshape(*scales.shape[:has_experts], len(widths))
    return torch.cat([scales[..., at, None].expand(*scales.shape[:-1], n) for at, n in enumerate(widths)], -1)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def awq(group_size: int) -> Coded:
    return Coded({"quant_method": "awq", "bits": 4, "group_size": group_size}, _same("qweight", "qzeros", "scales"))


def gptq(bits: int, group_size: int, act_order: bool) -> Coded:
    """Symmetric, since the servers' own kernels take no other. They may leave g_idx unwritten without act-order."""
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": True, "desc_act": act_order}
    return Coded(config, _same("qweight", "scales", *["g_idx"] * act_order))


def _compressed(format: str, **weights: Any) -> dict[str, Any]:
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": {"weights": weights}}}


def compressed_integers(bits: int, group_size: int, symmetric: bool, act_order: bool) -> Coded:
    names = _same("weight_packed", "weight_scale", *["weight_zero_point"] * (not symmetric))
    config = _compressed("pack-quantized", num_bits=bits, group_size=group_size, symmetric=symmetric)
    return Coded(config, names | _same(*["weight_g_idx"] * act_order))


def mxfp4(codes: str = "weight_packed") -> Coded:
    config = _compressed("mxfp4-pack-quantized", type="float", num_bits=4)
    return Coded(config, {"weight_packed": codes, "weight_scale": "weight_scale"})


def compressed_nvfp4(widths: Sequence[int]) -> Coded:
    config, factor = _compressed("nvfp4-pack-quantized", type="float", num_bits=4), "weight_global_scale"
    return Coded(config, _same("weight_packed", "weight_scale", factor), fused_scale=factor, widths=widths)


def modelopt_nvfp4(widths: Sequence[int]) -> Coded:
    config, factor = {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "weight_scale_2"
    return Coded(config, _same("weight", "weight_scale", factor), fused_scale=factor, widths=widths)


def weight_only_fp8(block: Sequence[int] | None, widths: Sequence[int] = ()) -> Coded:
    """`widths` are for a scale of each fused layer."""
    config = {"quant_method": "fp8", "weight_block_size": block and list(block)}
    return Coded(config, _same("weight", "weight_scale"), fused_scale="weight_scale" if widths else None, widths=widths)


def gptq_of(config: Any) -> Coded:
    """From the server's object for the checkpoint's settings."""
    if not config.is_sym:
        raise Left("it is asymmetric GPTQ")
    return gptq(config.weight_bits, config.group_size, getattr(config, "desc_act", False))


def fp8(layer: Any, prefix: str, block: Any) -> InPlace:
    if block and list(block) != [SCALE_BLOCK] * 2:
        raise Left(f"its FP8 blocks are {list(block)}")
    scale = f"{prefix}weight_scale" + "_inv" * (getattr(layer, f"{prefix}weight_scale_inv", None) is not None)
    is_transposed = getattr(layer, f"{prefix}weight").stride(-1) != 1
    return InPlace(f"{prefix}weight", scale, "block" if block else "row", is_transposed)


def not_covered(name: str) -> Left:
    return Left(f"jitgemm does not cover {name}")
