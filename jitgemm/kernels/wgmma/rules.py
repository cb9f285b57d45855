"""Which wgmma configs are legal. A config that breaks none of these rules compiles and gives the right result."""

from jitgemm.kernels import shared_rules
from jitgemm.kernels.shared_rules import RuleList
from jitgemm.kernels.tma import LINE_BYTES
from jitgemm.kernels.wgmma.layout import MAX_STAGES, Layout, may_narrow, smem_limit
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.traits import GATE_RUN
from jitgemm.text import times

RULES = RuleList[Layout]()

_MAX_CLUSTER = 8
_INSTRUCTION_EXTRA_REGISTERS = 26


@RULES.add("tile-depth", "For a plain `b`, the tile's K is one to four 128-byte lines: 64, 128, 192 or 256 in bf16")
def _tile_depth(layout: Layout) -> str | None:
    depth = layout.tile[2] * layout.size
    is_legal = layout.packed or (depth % LINE_BYTES == 0 and depth <= 4 * LINE_BYTES)
    return None if is_legal else f"it is {layout.tile[2]}, or {depth} bytes"


@RULES.add(
    "packed-rows",
    f"For a packed `b`, `swap_ab` is on, the cluster's M is 1, and the warp tile's K is a multiple of {BLOCK_K}",
)
def _packed_rows(layout: Layout) -> str | None:
    if layout.packed and (not layout.swap_ab or layout.cluster[0] > 1 or layout.warp_tile[2] % BLOCK_K):
        return f"they are {layout.swap_ab}, {layout.cluster[0]} and {layout.warp_tile[2]}"
    return None


RULES.append(shared_rules.NO_SLICES_IF_INVARIANT)


@RULES.add("warp-tile-divides", "The warp tile divides the tile, and has the same K unless `b` is packed")
def _warp_tile_divides(layout: Layout) -> str | None:
    tile, part = layout.tile, layout.warp_tile
    if tile[0] % part[0] or tile[1] % part[1] or (tile[2] % part[2] if layout.packed else tile[2] != part[2]):
        return f"the tile is {times(tile)} and the warp tile {times(part)}"
    return None


@RULES.add("warpgroups", "A tile is shared by at most 3 warpgroups, or 4 if `b` is packed")
def _warpgroups(layout: Layout) -> str | None:
    count, most = (layout.consumers, 4) if layout.packed else (layout.warpgroups, 3)
    return f"{times(layout.tile)} / {times(layout.warp_tile)} makes {count}" if count > most else None


@RULES.add("instruction-rows", "The warp tile's M (its N with `swap_ab`) is a multiple of wgmma's 64 rows")
def _instruction_rows(layout: Layout) -> str | None:
    return f"it is {layout.warpgroup_rows}" if layout.warpgroup_rows % 64 else None


@RULES.add(
    "instruction-columns",
    "The warp tile's N (its M with `swap_ab`) is a multiple of 8 up to 256, and for int8 of 16 above 32",
)
def _instruction_columns(layout: Layout) -> str | None:
    unit = 16 if layout.traits.dtype == "int8" and layout.columns > 32 else 8
    return f"it is {layout.columns}" if layout.columns % unit or layout.columns > 256 else None


@RULES.add(
    "mn-major-panels", "For a column-major `a` the warp tile's M, and for a row-major `b` its N, is a multiple of 64"
)
def _mn_major_panels(layout: Layout) -> str | None:
    for letter, operand, extent in zip("MN", (layout.a, layout.b), layout.warp_tile, strict=False):
        if not operand.k_major and extent % 64:
            return f"its {letter} is {extent}"
    return None


@RULES.add("cluster-size", f"A cluster's M x N x `split_k` is at most {_MAX_CLUSTER} CTAs")
def _cluster_size(layout: Layout) -> str | None:
    if layout.cluster_size > _MAX_CLUSTER:
        return f"{times((*layout.cluster, layout.split_k))} is {layout.cluster_size}"
    return None


@RULES.add(
    "multicast-slices", "An operand's tile cuts into equal TMA boxes of a multiple of 8 lines, up to 256, per sharer"
)
def _multicast_slices(layout: Layout) -> str | None:
    for name, operand in (("a", layout.a), ("b", layout.b))[: 1 if layout.packed else 2]:
        if operand.lines % operand.sharers or operand.slice_lines % operand.box_lines or operand.box_lines % 8:
            boxes = operand.sharers * (operand.slice_lines // operand.box_lines)
            return f"{operand.lines} lines of {name} / {boxes} is {operand.lines / boxes:g}"
    return None


@RULES.add("gate-runs", "For a gated activation, the warp tile's N and each TMA box of `b` are multiples of 16")
def _gate_runs(layout: Layout) -> str | None:
    if layout.b.gated and (layout.warp_tile[1] % (2 * GATE_RUN) or layout.b.box_lines % (2 * GATE_RUN)):
        return f"they are {layout.warp_tile[1]} and {layout.b.box_lines}"
    return None


@RULES.add("gathered-rows", "For the first GEMM of an expert layer, whose rows are gathered, the cluster's N is 1")
def _gathered_rows(layout: Layout) -> str | None:
    return f"it is {layout.cluster[1]}" if layout.traits.gathers and layout.cluster[1] > 1 else None


@RULES.add(
    "elastic-problem",
    "An `elastic` tile narrows along N, which needs a column-major `b` and no groups, or with `swap_ab` along M, "
    "which needs a row-major `a`, no groups along K and no convolution",
)
def _elastic_problem(layout: Layout) -> str | None:
    if layout.elastic and not may_narrow(layout.traits, layout.swap_ab):
        return f"`swap_ab` is {'on' if layout.swap_ab else 'off'}, and this problem is not one of those"
    return None


@RULES.add(
    "elastic-width",
    "Along its axis, an `elastic` tile is one warp tile, and is a multiple of the step between its widths",
)
def _elastic_width(layout: Layout) -> str | None:
    extent = layout.tile[layout.column_axis]
    if layout.elastic and (extent != layout.columns or extent % layout.elastic.unit):
        return f"it is {extent}, the warp tile is {layout.columns}, and the unit is {layout.elastic.unit}"
    return None


RULES.append(shared_rules.stages(MAX_STAGES))


@RULES.add("shared-memory", f"Stages, output staging, split-K sums and barriers fit in {smem_limit(1):,} bytes")
def _shared_memory(layout: Layout) -> str | None:
    offsets = layout.offsets
    if offsets.end <= smem_limit(1):
        return None
    stage_bytes = layout.stage_bytes + layout.weight_bytes + layout.promotion.stage_bytes
    return (
        f"{layout.stages} x {stage_bytes:,} + {offsets.inbox - offsets.staging:,} + "
        f"{offsets.weights - offsets.inbox:,} + {offsets.end - offsets.full} is {offsets.end:,}"
    )


RULES.append(shared_rules.registers(lambda layout: f"{layout.consumers} warpgroups"))


@RULES.add("instruction-registers", "One wgmma's operands fit the registers that a thread is launched with")
def _instruction_registers(layout: Layout) -> str | None:
    if layout.columns // 2 + _INSTRUCTION_EXTRA_REGISTERS <= layout.launch_registers:
        return None
    return (
        f"{layout.columns} / 2 + {_INSTRUCTION_EXTRA_REGISTERS} exceeds the {layout.launch_registers} "
        f"that {layout.threads} threads get"
    )
