"""Which tcgen05 configs are legal."""

from jitgemm.kernels import shared_rules
from jitgemm.kernels.shared_rules import RuleList
from jitgemm.kernels.tcgen05.layout import MAX_COLUMNS, MAX_STAGES, ROWS, Layout
from jitgemm.text import times

RULES = RuleList[Layout]()

DEPTHS = (64, 128, 192, 256)


@RULES.add("tile-depth", "The tile's K is 64, 128, 192 or 256")
def _tile_depth(layout: Layout) -> str | None:
    return None if layout.tile[2] in DEPTHS else f"it is {layout.tile[2]}"


@RULES.add("instruction-rows", f"The tile's M (its N with `swap_ab`) is the {ROWS} lanes of tensor memory")
def _instruction_rows(layout: Layout) -> str | None:
    return None if layout.rows == ROWS else f"it is {layout.rows}"


@RULES.add(
    "instruction-columns",
    "The tile's N (its M with `swap_ab`) is a multiple of 16 for each CTA of the cluster, or of 64 if that operand's "
    "lines do not run along K",
)
def _instruction_columns(layout: Layout) -> str | None:
    return (
        f"{layout.columns} is not a multiple of {layout.column_unit}" if layout.columns % layout.column_unit else None
    )


@RULES.add("tensor-memory", f"Two accumulators fit in tensor memory's {2 * MAX_COLUMNS} columns")
def _tensor_memory(layout: Layout) -> str | None:
    return f"2 x {layout.columns} is {2 * layout.columns}" if layout.columns > MAX_COLUMNS else None


@RULES.add("pair", "`cluster` is 1x1, or a pair along the instruction's rows: 2x1, or 1x2 with `swap_ab`")
def _pair(layout: Layout) -> str | None:
    if layout.cluster in ((1, 1), (1, 2) if layout.swap_ab else (2, 1)):
        return None
    return f"it is {times(layout.cluster)} with swap_ab {'on' if layout.swap_ab else 'off'}"


@RULES.add(
    "whole-tile", "One thread multiplies the whole tile, so `warp_tile` is the tile and `instruction` is left out"
)
def _whole_tile(layout: Layout) -> str | None:
    part, instruction = layout.wanted.warp_tile or layout.tile, layout.wanted.instruction
    if part != layout.tile:
        return f"the tile is {times(layout.tile)} and the warp tile {times(part)}"
    return f"the instruction is {times(instruction)}" if instruction else None


RULES.append(shared_rules.WHOLE_K)
RULES.append(shared_rules.FIXED_TILES)


RULES.append(shared_rules.stages(MAX_STAGES))


@RULES.add("shared-memory", "Stages, output staging and barriers fit in a CTA's shared memory")
def _shared_memory(layout: Layout) -> str | None:
    offsets, room = layout.offsets, layout.target.smem_per_cta()
    if offsets.end <= room:
        return None
    return (
        f"{layout.stages} x {layout.stage_bytes:,} + {offsets.full - offsets.staging:,} + "
        f"{offsets.end - offsets.full} is {offsets.end:,}, and {layout.target.arch} has {room:,}"
    )
