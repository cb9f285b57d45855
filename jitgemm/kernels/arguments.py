"""The `Arguments` struct that every kernel takes, defined once for the templates and for the host."""

import functools
import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jitgemm.kernels.epilogue import activation_constants
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import SCALE_BLOCK, epilogue_dtype
from jitgemm.spec.operand_kinds import Kind
from jitgemm.spec.operands import EXTRAS, OPERANDS, SLOTS, Images, Matrix, Operands
from jitgemm.spec.traits import Traits
from jitgemm.spec.window import Pair


class Sizes(NamedTuple):
    """The sizes that a kernel compiles in. None marks one that is an argument."""

    m: int | None
    n: int | None
    k: int | None


class Field(NamedTuple):
    type: str
    name: str
    meaning: str = ""


def _stride_names(name: str) -> list[str]:
    axes = OPERANDS[name].axes
    return [f"{name}_stride_{axis}" for axis in (*axes, "batch")] if axes else [f"{name}_stride"]


# These change from call to call, so they come first and are rewritten alone. Most calls change only the matrices.
_POINTERS = [Field(operand.pointer, name) for name, operand in OPERANDS.items()]
_MATRICES = tuple(_POINTERS[: -len(EXTRAS)])
_TERMS = (Field("void*", "workspace"), Field("double", "alpha"), Field("double", "beta"), *_POINTERS[-len(EXTRAS) :])
_PER_SHAPE = (
    *(Field("i64", stride) for name in OPERANDS if name not in SLOTS for stride in _stride_names(name)),  # in elements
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
    Field("u32", "wide_count", "the elastic tiles along their axis that are wide, and then the two widths"),
    Field("int", "wide"),
    Field("int", "narrow"),
    Field("u32", "group_count"),
    Field("Divisor", "group_alignment"),
    Field("bool", "a_read_once"),
    Field("bool", "b_read_once"),
    Field("bool", "constant_b", "whether b may be read before the previous kernel ends"),
    Field("bool", "overlap_next", "whether the next kernel may start before this one ends"),
    Field("u32", "max_utilization", "of the tensor cores, in percent; 0 for no cap"),
    Field("bool", "zeroes_unowned", "whether out is new and packed, and rows that no group owns must be cleared"),
    Field("bool", "power_of_two", "this and the next two are the quantiser's: whether scales are rounded up"),
    Field("bool", "like_helpers", "whether it follows DeepGEMM's helpers"),
    Field("bool", "square_blocks", "whether a block has as many rows as columns"),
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
# Only an expert layer's kernels have these. The addresses follow the terms, and change with them.
_ROUTES = tuple(Field("const void*", name) for name in ("expert_ids", "expert_weights", "expert_map"))
_ROUTING = (
    *(Field("i64", f"{array}_stride_{axis}") for array in ("ids", "weights") for axis in "mk"),
    Field("i64", "map_stride"),
    Field("u32", "global_experts", "the length of expert_map"),
    Field("u32", "routes"),
    Field("u32", "runs", "the most that can have rows"),
    Field("Divisor", "top_k"),
    *(
        Field("bool", name)
        for name in ("sorted", "weighted_input", "wide_ids", "wide_map", "wide_weights", "bf16_weights")
    ),
)
_CODES = {"double": "d", "i64": "q", "int": "i", "u32": "I", "bool": "?", "Divisor": "3I", "u64": "Q"}


@functools.cache
def struct_of(fields: tuple[Field, ...]) -> struct.Struct:
    # The closing "0q" pads to a multiple of 8 bytes, as C does.
    return struct.Struct("".join("Q" if "*" in field.type else _CODES[field.type] for field in fields) + "0q")


# What `terms_of` packs, with the bits of a number where an address could be.
TERMS, TERMS_OFFSET = struct_of(_TERMS), struct_of(_MATRICES).size
ROUTES = struct_of(_ROUTES)


def _terms(slots: Mapping[str, Kind | None]) -> tuple[Field, ...]:
    types = {name: f"const {kind.dtype}*" if kind else "double" for name, kind in slots.items()}
    return tuple(field._replace(type=types.get(field.name, field.type)) for field in _TERMS)


def terms_of(slots: Mapping[str, Kind | None]) -> struct.Struct:
    """Packs the workspace, alpha, beta and then each of `EXTRAS`: an address, or for an epilogue's number its value."""
    return struct_of(_terms(slots))


def terms_among(slots: Mapping[str, Kind | None], names: Collection[str]) -> struct.Struct:
    """Like `terms_of`, but it takes only these terms, and packs zeros for the others."""
    return struct.Struct("".join(struct_of((x,)).format[0] if x.name in names else "8x" for x in _terms(slots)))


def fields_for(slots: Mapping[str, Kind | None], convolves: bool, routes: bool = False) -> tuple[Field, ...]:
    strides = [Field("i64", stride) for name, kind in slots.items() if kind for stride in _stride_names(name)]
    return (
        *_MATRICES,
        *_terms(slots),
        *_ROUTES * routes,
        *_PER_SHAPE,
        *_IMAGES * convolves,
        *_ROUTING * routes,
        *strides,
    )


def problem_constants(traits: Traits, sizes: Sizes) -> dict[str, Any]:
    """What the shared templates need."""
    fields = fields_for(traits.slots, bool(traits.window), bool(traits.routing))
    return {
        "dtype": traits.dtype,
        "sum_dtype": traits.sum_dtype,
        "epilogue_dtype": epilogue_dtype(traits.out_dtype),
        "out_dtype": traits.out_dtype,
        "c_dtype": traits.c_dtype,
        "bias_dtype": traits.bias_dtype,
        "activation": activation_constants(traits),
        "gated": traits.gated,
        "interleaved": traits.interleaved,
        "halved": traits.halved,
        "staged": None,
        "elastic": None,
        "k_parts": traits.k_parts,
        "quantizes": None,
        "packed": traits.blocks and traits.blocks.constants() | {"gate_skew": traits.gate_skew},
        "scaling": traits.scaling,
        "scale_block": SCALE_BLOCK,
        "promotes": traits.promotes,
        "grouping": traits.grouping,
        "ragged": traits.ragged,
        "stacked": traits.stacked,
        "may_zero_unowned": traits.rows.clears_unowned and not traits.routing,
        "routing": traits.routing,
        "gathers": traits.gathers,
        "weighs_rows": traits.weighs_rows,
        "reads_routes_early": False,
        "sizes": sizes._asdict(),
        "window": traits.window,
        "arguments": fields,
        "arguments_bytes": struct_of(fields).size,
        "trace_sms": False,
    }


def operand_fields(matrices: Operands[Matrix]) -> dict[str, int]:
    fields = {"dynamic_m": matrices.out.rows, "dynamic_n": matrices.b.columns, "dynamic_k": matrices.a.columns}
    for name, matrix in matrices._asdict().items():
        if matrix:  # a vector is one row
            strides = (matrix.row_stride, matrix.column_stride, matrix.batch_stride)[len(OPERANDS[name].axes) < 2 :]
            fields.update(zip(_stride_names(name), strides, strict=False))
    return fields


def image_fields(images: Images, patch: Pair | None) -> dict[str, int]:
    _, height, width = images.shape
    results = images.window.results((height, width))
    values = (*images.strides, height, width, *results, *map(ceil_div, results, patch or (1, 1)))
    return {field.name: value for field, value in zip(_IMAGES, values, strict=True)}


def pack_arguments(layout: tuple[Field, ...], fields: Mapping[str, int]) -> bytes:
    """The whole struct. Fields that are not given are zero, or divide by one."""
    values: list[int] = []
    for field in layout:
        values += divisor(fields.get(field.name, 1)) if field.type == "Divisor" else (fields.get(field.name, 0),)
    return struct_of(layout).pack(*values)


def divisor(value: int) -> tuple[int, int, int]:
    """(value, multiplier, shift), such that `n * multiplier >> shift == n // value` for every n below 2**31."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift
