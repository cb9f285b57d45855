"""FP8, MXFP4 and NVFP4."""

import re

from jitgemm.errors import ArgumentError, UnsupportedError
from jitgemm.packing.checkpoints.config import Config
from jitgemm.packing.checkpoints.layer import Layer, check_whole, groups_of
from jitgemm.packing.fields import BLOCK_BYTES, FLOATS, Field, Quantised
from jitgemm.spec import checks
from jitgemm.spec.formats import Shape
from jitgemm.spec.packing import WHOLE_ROW, group_size_for
from jitgemm.spec.traits import MAX_EXTENT

FP8_SCALES = (*FLOATS, "e8m0")
_FP4_PAIRS = ("uint8", "int8", "e2m1x2")


def read_fp8(layer: Layer, config: Config) -> Quantised:
    shape = layer.matrix("weight", ["e4m3"])
    codes = layer.codes("weight", ["e4m3"], shape, "nk")
    # Despite its name, weight_scale_inv multiplies too.
    names = [name for name in ("weight_scale", "weight_scale_inv") if name in layer.names]
    if len(names) != 1:
        raise ArgumentError(f"tensors must have either weight_scale or weight_scale_inv, but has {len(names)} of them")
    if config.get("weight_block_size") is None:
        return Quantised("e4m3", WHOLE_ROW, shape, codes, layer.by_row(names[0], FP8_SCALES, shape))
    rows, size = block_of(config, "weight_block_size", shape[-1])
    scales = layer.field(names[0], FP8_SCALES, shape, "nk", groups=groups_of(shape[-1], size), rows_per_element=rows)
    return Quantised("e4m3", size, shape, codes, scales)


def block_of(config: Config, key: str, k: int) -> tuple[int, int]:
    """The rows of a block, and its columns as a group size."""
    rows, columns = checks.integers(key, config.need(key), "NK", MAX_EXTENT)
    return rows, group_size_for("e4m3", columns, k) or WHOLE_ROW


def read_gpt_oss(layer: Layer, config: Config) -> Quantised:
    names = [name for name in layer.names if re.fullmatch(r"(.*[_.])?blocks", name)]
    if len(names) > 1:
        raise ArgumentError(f"tensors has several weights, {' and '.join(names)}; pass one, with its scales")
    blocks = layer.tensor(names[0] if names else "blocks", _FP4_PAIRS)
    if len(blocks.shape) not in (3, 4) or blocks.shape[-1] != BLOCK_BYTES or 0 in blocks.shape:
        raise ArgumentError(f"{blocks.name} must be [E, N, K / 32, 16], but has shape {list(blocks.shape)}")
    shape = (*blocks.shape[:-2], 32 * blocks.shape[-2])
    codes = Field(blocks, "enbk"[-len(blocks.shape) :], columns_per_element=2, packed_axis="k")
    return Quantised("mxfp4", 32, shape, codes, _e8m0(layer, blocks.name.removesuffix("blocks") + "scales", shape))


def read_modelopt(layer: Layer, config: Config) -> Quantised:
    if config.get("quantization") is not None:  # as in hf_quant_config.json
        config = config.section("quantization")
    config.choice("quant_algo", ("nvfp4", "w4a16_nvfp4"))
    config.choice("group_size", [16], 16)
    if "pre_quant_scale" in layer.names:
        raise UnsupportedError("the layer has a pre_quant_scale, which is not covered; leave it out, and scale x by it")
    return nvfp4(layer, "weight", "weight_scale_2", is_reciprocal=False)


def mxfp4(layer: Layer, name: str) -> Quantised:
    shape, codes = _fp4(layer, name, 32)
    return Quantised("mxfp4", 32, shape, codes, _e8m0(layer, "weight_scale", shape))


def nvfp4(layer: Layer, name: str, global_scale: str, is_reciprocal: bool) -> Quantised:
    shape, codes = _fp4(layer, name, 16)
    scales = layer.field("weight_scale", ["e4m3"], shape, "nk", columns_per_element=16)
    factors = layer.by_row(global_scale, FLOATS, shape, is_reciprocal=is_reciprocal)
    return Quantised("nvfp4", 16, shape, codes, scales, factors=factors)


def _fp4(layer: Layer, name: str, group_size: int) -> tuple[Shape, Field]:
    *leading, pairs = layer.matrix(name, _FP4_PAIRS)
    shape = (*leading, k := 2 * pairs)
    check_whole(groups_of(k, group_size), k, name)
    return shape, layer.codes(name, _FP4_PAIRS, shape, "nk", 2)


def _e8m0(layer: Layer, name: str, shape: Shape) -> Field:
    field = layer.field(name, ("uint8", "e8m0"), shape, "nk", columns_per_element=32)
    return field._replace(tensor=field.tensor and field.tensor._replace(dtype="e8m0"))
