"""The `Arguments` struct that every kernel takes, defined once for the templates and for the host."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from jitgemm.kernels.family import Sizes, ceil_div
from jitgemm.spec.dtypes import epilogue_dtype
from jitgemm.spec.matrix import Images, Operands
from jitgemm.spec.problem import SCALE_BLOCK, Traits
from jitgemm.spec.window import Pair


class Field(NamedTuple):
    type: str
    name: str
    meaning: str = ""


# These change from call to call, so they come first and are rewritten alone. Most calls change only the first three.
_MATRICES = (Field("const void*", "a"), Field("const void*", "b"), Field("void*", "out"))
_TERMS = (
    Field("void*", "workspace"),
    Field("double", "alpha"),
    Field("double", "beta"),
    Field("const void*", "c"),
    Field("const void*", "bias"),
    Field("const float*", "scale_a"),
    Field("const float*", "scale_b"),
    Field("const int*", "groups"),
)
_PER_SHAPE = (
    Field("i64", "a_stride_m", "strides count elements"),
    Field("i64", "a_stride_k"),
    Field("i64", "a_stride_batch"),
    Field("i64", "b_stride_k"),
    Field("i64", "b_stride_n"),
    Field("i64", "b_stride_batch"),
    Field("i64", "out_stride_m"),
    Field("i64", "out_stride_n"),
    Field("i64", "out_stride_batch"),
    Field("i64", "c_stride_m"),
    Field("i64", "c_stride_n"),
    Field("i64", "c_stride_batch"),
    Field("i64", "bias_stride"),
    Field("i64", "bias_stride_batch"),
    Field("i64", "scale_a_stride_m"),
    Field("i64", "scale_a_stride_k"),
    Field("i64", "scale_a_stride_batch"),
    Field("i64", "scale_b_stride_k"),
    Field("i64", "scale_b_stride_n"),
    Field("i64", "scale_b_stride_batch"),
    Field("i64", "groups_stride"),
    Field("u32*", "sm_trace", "debug builds record each CTA's SM here"),
    Field("int", "dynamic_m"),
    Field("int", "dynamic_n"),
    Field("int", "dynamic_k"),
    Field("u32", "whole_tiles", "the tiles after these have their K shared out; see Pieces"),
    Field("u32", "parts"),
    Field("u32", "tiles", "this and the next six count cluster tiles; see Scheduler"),
    Field("u32", "last_column"),
    Field("u32", "last_band"),
    Field("Divisor", "group_tiles"),
    Field("Divisor", "band_tiles"),
    Field("Divisor", "band_rows"),
    Field("Divisor", "last_band_rows"),
    Field("u32", "group_count"),
    Field("Divisor", "group_alignment"),
    Field("bool", "a_read_once"),
    Field("bool", "b_read_once"),
    Field("bool", "constant_b", "whether b may be read before the previous kernel ends"),
    Field("bool", "overlap_next", "whether the next kernel may start before this one ends"),
    Field("u32", "max_utilization", "of the tensor cores, in percent; 0 for no cap"),
    Field("bool", "zeroes_unowned", "whether out is new and packed, and rows that no group owns must be cleared"),
)
# Only convolutions have these.
_IMAGES = (
    Field("i64", "image_stride"),
    Field("i64", "y_stride"),
    Field("i64", "x_stride"),
    Field("int", "height"),
    Field("int", "width"),
    Field("Divisor", "out_height"),
    Field("Divisor", "out_width"),
    Field("Divisor", "patches_down", "in one image"),
    Field("Divisor", "patches_across"),
)
_CODES = {"double": "d", "i64": "q", "int": "i", "u32": "I", "bool": "?", "Divisor": "3I"}


def _struct(fields: tuple[Field, ...]) -> struct.Struct:
    # The closing "0q" pads to a multiple of 8 bytes, as C does.
    return struct.Struct("".join("Q" if "*" in field.type else _CODES[field.type] for field in fields) + "0q")


FIELDS = _MATRICES + _TERMS + _PER_SHAPE
TERMS, TERMS_OFFSET = _struct(_TERMS), _struct(_MATRICES).size
ARGUMENTS = _struct(FIELDS)
CONVOLUTION_FIELDS = FIELDS + _IMAGES
CONVOLUTION_ARGUMENTS = _struct(CONVOLUTION_FIELDS)


def problem_constants(traits: Traits, sizes: Sizes) -> dict[str, Any]:
    """What the shared templates need."""
    return {
        "dtype": traits.dtype,
        "sum_dtype": traits.sum_dtype,
        "epilogue_dtype": epilogue_dtype(traits.out_dtype),
        "out_dtype": traits.out_dtype,
        "c_dtype": traits.c_dtype,
        "bias_dtype": traits.bias_dtype,
        "activation": "silu" if traits.gated else traits.activation,
        "gated": traits.gated,
        "scaling": traits.scaling,
        "scale_block": SCALE_BLOCK,
        "promotes": traits.promotes,
        "grouping": traits.grouping,
        "ragged": traits.ragged,
        "may_zero_unowned": traits.grouping in ("offsets", "counts"),  # by indices, the caller always brings `out`
        "sizes": sizes._asdict(),
        "window": traits.window and traits.window._asdict(),
        "arguments": CONVOLUTION_FIELDS if traits.window else FIELDS,
        "arguments_bytes": (CONVOLUTION_ARGUMENTS if traits.window else ARGUMENTS).size,
        "trace_sms": False,
    }


def operand_fields(operands: Operands) -> dict[str, int]:
    a, b, out, c, bias, scale_a, scale_b, groups, _ = operands
    return {
        "a_stride_m": a.row_stride,
        "a_stride_k": a.column_stride,
        "a_stride_batch": a.batch_stride,
        "b_stride_k": b.row_stride,
        "b_stride_n": b.column_stride,
        "b_stride_batch": b.batch_stride,
        "out_stride_m": out.row_stride,
        "out_stride_n": out.column_stride,
        "out_stride_batch": out.batch_stride,
        "c_stride_m": c.row_stride if c else 0,
        "c_stride_n": c.column_stride if c else 0,
        "c_stride_batch": c.batch_stride if c else 0,
        "bias_stride": bias.column_stride if bias else 0,
        "bias_stride_batch": bias.batch_stride if bias else 0,
        "scale_a_stride_m": scale_a.row_stride if scale_a else 0,
        "scale_a_stride_k": scale_a.column_stride if scale_a else 0,
        "scale_a_stride_batch": scale_a.batch_stride if scale_a else 0,
        "scale_b_stride_k": scale_b.row_stride if scale_b else 0,
        "scale_b_stride_n": scale_b.column_stride if scale_b else 0,
        "scale_b_stride_batch": scale_b.batch_stride if scale_b else 0,
        "groups_stride": groups.stride if groups else 0,
        "group_alignment": groups.alignment if groups else 1,
        "dynamic_m": out.rows,
        "dynamic_n": b.columns,
        "dynamic_k": a.columns,
    }


def image_fields(images: Images, patch: Pair | None) -> dict[str, int]:
    _, height, width = images.shape
    results = images.window.results((height, width))
    values = (*images.strides, height, width, *results, *map(ceil_div, results, patch or (1, 1)))
    return {field.name: value for field, value in zip(_IMAGES, values, strict=True)}


def pack_arguments(fields: Mapping[str, int]) -> bytes:
    """The whole struct. Fields that are not given are zero, or divide by one."""
    values: list[int] = []
    layout, packing = (CONVOLUTION_FIELDS, CONVOLUTION_ARGUMENTS) if "height" in fields else (FIELDS, ARGUMENTS)
    for field in layout:
        values += divisor(fields.get(field.name, 1)) if field.type == "Divisor" else (fields.get(field.name, 0),)
    return packing.pack(*values)


def divisor(value: int) -> tuple[int, int, int]:
    """(value, multiplier, shift), such that `n * multiplier >> shift == n // value` for every n below 2**31."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift
