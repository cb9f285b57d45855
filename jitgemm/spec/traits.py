"""What a kernel compiles in about a problem, and the table of the fields that the two share."""

from dataclasses import dataclass
from typing import Any

from jitgemm.errors import ArgumentError
from jitgemm.spec import checks, quantising
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.epilogues import EPILOGUES, Epilogue, activation_text, epilogue_of, is_gated
from jitgemm.spec.fields import between, option
from jitgemm.spec.formats import FORMATS, SCALINGS, dtype_name
from jitgemm.spec.operand_kinds import Kind, kinds_in, kinds_text
from jitgemm.spec.operands import FULL_ALIGNMENT, OPERANDS, SLOTS
from jitgemm.spec.packing import (
    PACKED_FORMATS,
    PANEL_ROWS,
    WHOLE_ROW,
    Blocks,
    stored_group,
)
from jitgemm.spec.rows import GROUPINGS, ROW_LAYOUTS, RowLayout
from jitgemm.spec.window import Window
from jitgemm.text import shown

LAYOUTS = ("row", "col")

FEW_FILTERS = 64

# Gated kernels like to take the gate and up halves of b in turns of this many columns.
GATE_RUN = 8

# Coordinates are signed 32-bit on the GPU, and the last cluster's tiles may overhang the matrix.
MAX_EXTENT = 2**31 - 2**16


def checked_alignment(name: str, value: Any) -> int:
    if FULL_ALIGNMENT % (alignment := checks.integer(name, value, 1)):
        raise ArgumentError(f"{name} must be 1, 2, 4, 8 or 16 bytes, not {shown(alignment)}")
    return alignment


@dataclass(frozen=True, kw_only=True)
class SharedFields:
    """The table of the fields that a problem passes on to its kernels."""

    out_dtype: str | None = option(
        None, "by default the inputs'; int32 for int8; bf16 for FP8", dtype_name, keyword=True
    )
    layout_a: str = option("row", "by default row", LAYOUTS)
    layout_b: str = option("col", "by default col, which is an [N, K] weight", LAYOUTS)
    layout_out: str = option("row", "by default row", LAYOUTS)
    c_dtype: str | None = option(None, "add a c of this dtype", dtype_name)
    bias_dtype: str | None = option(None, "add a bias of this dtype", dtype_name)
    activation: str | None = option(
        None, f"{', '.join(EPILOGUES)}, or an epilogue; a gated one halves N", activation_text, keyword=True
    )
    operands: str | None = option(
        None, "the epilogue's arrays, as in gain=column:bf16,residual=element:bf16", kinds_text, metavar="KINDS"
    )
    tf32: bool = option(False, "let fp32 inputs be rounded to tf32, for the tensor cores", checks.flag, keyword=True)
    align_a: int | None = option(None, "16 if padded; by default as if packed", checked_alignment, metavar="BYTES")
    align_b: int | None = option(None, "likewise", checked_alignment, metavar="BYTES")
    align_out: int | None = option(None, "likewise", checked_alignment, metavar="BYTES")
    b_dtype: str | None = option(None, "where b is the other kind of FP8, or with quantize_a", dtype_name)
    scaling: str | None = option(None, "what one value of scale_a or scale_b covers", SCALINGS, keyword=True)
    fast_accumulation: bool = option(False, "leave FP8 sums in the tensor cores' precision", checks.flag, keyword=True)
    quantize_a: bool = option(False, "quantise a first, for a b in FP8 or int8", checks.flag, keyword=True)
    quantize_out: bool = option(False, "give the result as e4m3 and its block scales", checks.flag, keyword=True)
    grouping: str | None = option(None, "how the groups are described", GROUPINGS)
    b_format: str | None = option(None, "b is a packed weight of this format", PACKED_FORMATS)
    group_size: int | None = option(None, "weights that share a scale; -1 for a row", between(WHOLE_ROW, 2**31))
    act_order_k: int | None = option(
        None, "for a GPTQ act-order weight, the K of its sorted columns", between(1, MAX_EXTENT), metavar="K"
    )

    @property
    def blocks(self) -> Blocks | None:
        return Blocks(self.b_format, stored_group(self.group_size)) if self.b_format else None

    @property
    def rows(self) -> RowLayout:
        return ROW_LAYOUTS[self.grouping]

    @property
    def epilogue(self) -> Epilogue | None:
        return epilogue_of(self.activation) if self.activation else None

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def interleaved(self) -> bool:
        """Whether it is gated, with the two factors of a result side by side in b."""
        return bool(self.activation) and epilogue_of(self.activation).form == "interleaved"

    @property
    def halved(self) -> bool:
        """Whether it is gated, with the gate in the first half of b."""
        return self.gated and not self.interleaved

    @property
    def slots(self) -> dict[str, Kind | None]:
        """The epilogue's operands, by their names among `OPERANDS`. A number has no kind."""
        names = epilogue_of(self.activation).slots if self.activation else ()
        return dict(zip(SLOTS, map(kinds_in(self.operands).get, names), strict=False))

    @property
    def ragged(self) -> bool:
        """Whether the GPU says how many rows each group has."""
        return self.rows.cuts == "m"

    @property
    def stacked(self) -> bool:
        """Whether the groups' rows lie in one matrix, so that a tile may begin at any row."""
        return "G" not in self.rows.out


@dataclass(frozen=True, kw_only=True)
class Traits(SharedFields):
    """All that a kernel compiles in about a problem, apart from its sizes. Every default has been settled."""

    dtype: str
    b_dtype: str
    out_dtype: str
    align_a: int
    align_b: int
    align_out: int
    promotes: bool  # whether products move into wider sums as they go: FP8 into fp32, or int8 into fp64
    whole_gate_runs: bool  # whether b is gated, and each half is a multiple of GATE_RUN columns
    gate_skew: int  # for a gated packed b, how many runs into a panel its second half begins
    window: Window | None
    few_filters: bool  # whether it is a convolution with at most FEW_FILTERS
    batch_invariant: bool = False  # from the options: all kernels of a weight must add in one order
    k_parts: int = 1  # for that order: K has this many parts, each summed from zero, and their sums are added in turn
    routing: str | None = None  # its part in an expert layer: "gate_up", "down", or "routes" if it is no GEMM
    weighs_rows: bool = False  # whether the router's weights scale its sums

    @property
    def gathers(self) -> bool:
        """Whether each row of `a` is its token's."""
        return self.routing == "gate_up"

    @property
    def sum_dtype(self) -> str:
        return "fp64" if self.promotes and self.dtype == "int8" else FORMATS[self.dtype].sums

    @property
    def gating(self) -> str:
        """For a family's refusal."""
        return self.activation if self.activation in EPILOGUES else "gated epilogues"

    def panels_for(self, tile_n: int) -> int:
        """Those of a packed `b` that a tile loads."""
        return ceil_div(tile_n, PANEL_ROWS) + bool(self.gate_skew)

    def dtype_of(self, name: str) -> str | None:
        """None for an operand that such problems lack."""
        operand = OPERANDS[name]
        if name in SLOTS:
            return kind.dtype if (kind := self.slots.get(name)) else None
        if name == "out" and self.quantize_out:
            return quantising.RESULT_CODES
        if name == "scale_a" and self.quantize_a:
            return None
        return (
            None if operand.needs and not getattr(self, operand.needs) else vars(self).get(operand.dtype, operand.dtype)
        )
