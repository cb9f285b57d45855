"""Which wgmma configs are legal. A config that breaks none of these rules compiles and gives the right result."""

from collections.abc import Callable

from jitgemm.kernels.family import Rule
from jitgemm.kernels.wgmma.layout import LINE_ELEMENTS, MAX_STAGES, Layout, smem_limit

Check = Callable[[Layout], str | None]

RULES: list[Rule[Layout]] = []

_MAX_CLUSTER = 8
_INSTRUCTION_EXTRA_REGISTERS = 26


def _rule(name: str, statement: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        RULES.append(Rule(name, statement, check))
        return check

    return register


def _times(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


@_rule("tile-depth", "The tile's K is 64, 128, 192 or 256: whole 128-byte lines")
def _tile_depth(layout: Layout) -> str | None:
    return None if layout.tile[2] in (64, 128, 192, 256) else f"it is {layout.tile[2]}"


@_rule("warp-tile-divides", "The warp tile divides the tile in M and N, and has the same K")
def _warp_tile_divides(layout: Layout) -> str | None:
    tile, part = layout.tile, layout.warp_tile
    if tile[0] % part[0] or tile[1] % part[1] or tile[2] != part[2]:
        return f"the tile is {_times(tile)} and the warp tile {_times(part)}"
    return None


@_rule("warpgroups", "A tile is shared by at most 3 warpgroups")
def _warpgroups(layout: Layout) -> str | None:
    return f"{_times(layout.tile)} / {_times(layout.warp_tile)} makes {layout.groups}" if layout.groups > 3 else None


@_rule("instruction-rows", "The warp tile's M (its N with `swap_ab`) is a multiple of wgmma's 64 rows")
def _instruction_rows(layout: Layout) -> str | None:
    return f"it is {layout.group_rows}" if layout.group_rows % 64 else None


@_rule("instruction-columns", "The warp tile's N (its M with `swap_ab`) is a multiple of 8, up to 256")
def _instruction_columns(layout: Layout) -> str | None:
    return f"it is {layout.columns}" if layout.columns % 8 or layout.columns > 256 else None


@_rule(
    "mn-major-panels", "For a column-major `a` the warp tile's M, and for a row-major `b` its N, is a multiple of 64"
)
def _mn_major_panels(layout: Layout) -> str | None:
    for letter, operand, extent in zip("MN", (layout.a, layout.b), layout.warp_tile, strict=False):
        if not operand.k_major and extent % LINE_ELEMENTS:
            return f"its {letter} is {extent}"
    return None


@_rule("cluster-size", f"A cluster's M x N x `split_k` is at most {_MAX_CLUSTER} CTAs")
def _cluster_size(layout: Layout) -> str | None:
    if layout.cluster_size > _MAX_CLUSTER:
        return f"{_times((*layout.cluster, layout.split_k))} is {layout.cluster_size}"
    return None


@_rule(
    "multicast-slices", "An operand's tile cuts into equal TMA boxes of a multiple of 8 lines, up to 256, per sharer"
)
def _multicast_slices(layout: Layout) -> str | None:
    for name, operand in (("a", layout.a), ("b", layout.b)):
        if operand.lines % operand.sharers or operand.slice_lines % operand.box_lines or operand.box_lines % 8:
            boxes = operand.sharers * (operand.slice_lines // operand.box_lines)
            return f"{operand.lines} lines of {name} / {boxes} is {operand.lines / boxes:g}"
    return None


@_rule("stages", f"There are 2 to {MAX_STAGES} stages")
def _stages(layout: Layout) -> str | None:
    return None if 2 <= layout.stages <= MAX_STAGES else f"there are {layout.stages}"


@_rule("shared-memory", f"Stages, output staging, split-K sums and barriers fit in {smem_limit(1):,} bytes")
def _shared_memory(layout: Layout) -> str | None:
    offsets = layout.offsets
    if offsets.end <= smem_limit(1):
        return None
    return (
        f"{layout.stages} x {layout.stage_bytes:,} + {offsets.inbox - offsets.staging:,} + "
        f"{offsets.full - offsets.inbox:,} + {offsets.end - offsets.full} is {offsets.end:,}"
    )


@_rule("registers", "A thread's accumulators and working registers fit its share of the SM's registers")
def _registers(layout: Layout) -> str | None:
    if layout.registers_needed <= layout.consumer_registers:
        return None
    return (
        f"{layout.accumulators} + {layout.registers_needed - layout.accumulators} exceeds the "
        f"{layout.consumer_registers} that {layout.groups} warpgroups get"
    )


@_rule("instruction-registers", "One wgmma's operands fit the registers that a thread is launched with")
def _instruction_registers(layout: Layout) -> str | None:
    if layout.columns // 2 + _INSTRUCTION_EXTRA_REGISTERS <= layout.launch_registers:
        return None
    return (
        f"{layout.columns} / 2 + {_INSTRUCTION_EXTRA_REGISTERS} exceeds the {layout.launch_registers} "
        f"that {layout.threads} threads get"
    )
