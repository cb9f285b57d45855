"""The formats of compressed-tensors."""

import functools
from collections.abc import Collection
from typing import Any

from jitgemm.errors import ArgumentError, UnsupportedError
from jitgemm.packing.checkpoints import floats
from jitgemm.packing.checkpoints.config import Config
from jitgemm.packing.checkpoints.layer import WORDS, Layer, check_whole, groups_of, only_reading
from jitgemm.packing.fields import FLOATS, Field, Quantised
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import Shape
from jitgemm.spec.packing import PACKED_FORMATS, WHOLE_ROW, group_size_for
from jitgemm.text import shown

# The types of weight that each holds.
_FORMATS = {
    "pack-quantized": ["int"],
    "int-quantized": ["int"],
    "float-quantized": ["float"],
    "naive-quantized": ["int", "float"],
    "mxfp4-pack-quantized": ["float"],
    "nvfp4-pack-quantized": ["float"],
}


def read(layer: Layer, config: Config) -> Quantised:
    listed = config.section("config_groups")
    groups = {str(name): group for name in listed.values if (group := listed.section(name)).get("weights")}
    if not groups:
        raise ArgumentError("quantization_config has no config_groups that quantise weights")
    format = config.get("format")
    packed = [group for group in groups.values() if group.get("format", format) == "pack-quantized"]
    bits = [group.section("weights").get("num_bits") for group in packed]
    # Half the bits in groups twice as long make tensors of the same shapes.
    needs_shape = any(each != bits[0] for each in bits)
    readers = {name: functools.partial(_read, layer, group, format, needs_shape) for name, group in groups.items()}
    return only_reading("config_groups", readers)


def _read(layer: Layer, group: Config, default_format: Any, needs_shape: bool) -> Quantised:
    format, weights = group.choice("format", _FORMATS, default_format), group.section("weights")
    is_float = weights.choice("type", _FORMATS[format], "int") == "float"
    if is_float:
        weights.choice("num_bits", [4 if "fp4" in format else 8])
        weights.choice("symmetric", [True], True)
    if weights.flag("symmetric", True) and "weight_zero_point" in layer.names:
        _check_unused(layer)
    if "fp4" in format:
        return _fp4(layer, weights, format)
    if is_float:
        shape = layer.matrix("weight", ["e4m3"])
        return _scaled(layer, weights, "e4m3", shape, layer.codes("weight", ["e4m3"], shape, "nk"))
    bits = weights.choice("num_bits", (4, 8), 8)
    if format == "pack-quantized":
        shape = _packed_shape(layer, 32 // bits, needs_shape)
        codes = layer.codes("weight_packed", WORDS, shape, "nk", 32 // bits)
    else:  # two's complement, which the addend makes unsigned
        shape = layer.matrix("weight", ["int8"])
        codes = layer.codes("weight", ["int8"], shape, "nk")._replace(addend=1 << bits - 1)
    return _scaled(layer, weights, f"int{bits}", shape, codes)


def _check_unused(layer: Layer) -> None:
    """Older checkpoints store a symmetric layer's zero points."""
    if layer.values("weight_zero_point").any():
        raise ArgumentError("weight_zero_point is not all 0, but the config says that the weights are symmetric")


def _fp4(layer: Layer, weights: Config, format: str) -> Quantised:
    size = 32 if format.startswith("mx") else 16
    weights.choice("group_size", [size], size)
    if "weight_g_idx" in layer.names:
        raise UnsupportedError(f"the layer has a weight_g_idx, which is not covered for {format}")
    if size == 32:
        return floats.mxfp4(layer, "weight_packed")
    return floats.nvfp4(layer, "weight_packed", "weight_global_scale", is_reciprocal=True)


def _packed_shape(layer: Layer, per_word: int, needs_shape: bool) -> Shape:
    """A row's last word may be padded, which only weight_shape tells."""
    *leading, words = layer.matrix("weight_packed", WORDS)
    if "weight_shape" not in layer.names and not needs_shape:
        return (*leading, words * per_word)
    given = layer.values("weight_shape")
    if given.ndim == 2 and len(given) and (given == given[0]).all():  # stacked with the experts
        given = given[0]
    if given.dtype.kind == "i" and given.ndim == 1:
        *rows, k = given.tolist()
        if rows in (leading, leading[-1:]) and ceil_div(k, per_word) == words:
            return (*leading, k)
    raise ArgumentError(
        f"weight_shape is {shown(given.tolist())}, but weight_packed holds {[*leading, words * per_word]}; give a "
        "shard's or a concatenation's own shape"
    )


def _scaled(layer: Layer, weights: Config, format: str, shape: Shape, codes: Field) -> Quantised:
    """Adds the scales and zero points, whose shapes follow the strategy."""
    k, given = shape[-1], weights.get("group_size")
    implied = "tensor" if given is None else "channel" if given == WHOLE_ROW else "group"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    rows, size = floats.block_of(weights, "block_structure", k) if strategy == "block" else (1, WHOLE_ROW)
    groups = groups_of(k, size)
    if strategy == "group":
        size = group_size_for(format, weights.need("group_size"), k) or WHOLE_ROW
        held = layer.matrix("weight_scale", floats.FP8_SCALES)[-1]
        groups = layer.groups("weight_g_idx", shape, size, "weight_scale", held, may_be_unsorted=True)
        if weights.get("actorder") in ("group", "dynamic", True):
            layer.need_index("weight_g_idx", "actorder")
        if "weight_g_idx" not in layer.names:
            check_whole(groups, k, "the weight")

    def like_scales(name: str, dtypes: Collection[str], **how: Any) -> Field:
        if strategy == "tensor":
            return layer.by_row(name, dtypes, shape, **how)
        return layer.field(name, dtypes, shape, "nk", groups=groups, **{"rows_per_element": rows} | how)

    scales = like_scales("weight_scale", floats.FP8_SCALES if format == "e4m3" else FLOATS)
    part = Quantised(format, size, shape, codes, scales, group_of_column=groups.of_column)
    if format == "e4m3":
        return part
    middle, per_word = 1 << PACKED_FORMATS[format].bits - 1, codes.columns_per_element
    if weights.flag("symmetric", True):
        return part._replace(zeros=Field(None, addend=middle))
    if per_word > 1 and strategy in ("channel", "group"):
        return part._replace(zeros=like_scales("weight_zero_point", WORDS, rows_per_element=per_word, packed_axis="n"))
    return part._replace(zeros=like_scales("weight_zero_point", ["int8"], addend=middle))
