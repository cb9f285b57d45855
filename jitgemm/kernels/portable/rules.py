"""Which mma and simt configs are legal. A config that breaks none of these rules gives the right result."""

from jitgemm.kernels import shared_rules
from jitgemm.kernels.portable import instructions
from jitgemm.kernels.portable.layout import MAX_COPIES, MAX_STAGES, Layout
from jitgemm.kernels.shared_rules import Rule, RuleList
from jitgemm.spec.packing import BLOCK_K, PANEL_ROWS
from jitgemm.text import times

_MAX_THREADS = 1024

_rules = RuleList[Layout]()


def rules_for(family: str) -> list[Rule[Layout]]:
    of_the_other = ("no-instruction",) if family == "mma" else ("instruction-shape", "whole-blocks")
    return [rule for rule in _rules if rule.name not in of_the_other]


@_rules.add("warp-tile-divides", "The warp tile divides the tile in M, N and K")
def _warp_tile_divides(layout: Layout) -> str | None:
    if any(whole % part for whole, part in zip(layout.tile, layout.warp_tile, strict=True)):
        return f"the tile is {times(layout.tile)} and the warp tile {times(layout.warp_tile)}"
    return None


@_rules.add("instruction-shape", "The GPU has an mma.sync of this shape for the dtype")
def _instruction_shape(layout: Layout) -> str | None:
    shapes = instructions.available(layout.traits.dtype, layout.target)
    if layout.instruction in shapes:
        return None
    return f"{layout.target.arch} has {', '.join(map(times, shapes))} for {layout.traits.dtype}"


@_rules.add("no-instruction", "`instruction` is left out")
def _no_instruction(layout: Layout) -> str | None:
    return f"it is {times(layout.wanted.instruction)}" if layout.wanted.instruction else None


@_rules.add("whole-fragments", "The warp tile's M and N are multiples of 16")
def _whole_fragments(layout: Layout) -> str | None:
    warp_m, warp_n, _ = layout.warp_tile
    return f"they are {warp_m} and {warp_n}" if warp_m % 16 or warp_n % 16 else None


@_rules.add("whole-substeps", "The warp tile's K is a multiple of 32 bytes, and of the instruction's K")
def _whole_substeps(layout: Layout) -> str | None:
    least = max(layout.substep_k, 32 // layout.size)
    return f"{layout.warp_tile[2]} is not a multiple of {least}" if layout.warp_tile[2] % least else None


@_rules.add(
    "whole-blocks",
    f"With a packed weight, the warp tile's K is a multiple of {BLOCK_K}, and the tile's N of {PANEL_ROWS}, "
    f"or of {2 * PANEL_ROWS} if gated",
)
def _whole_blocks(layout: Layout) -> str | None:
    warp_k, tile_n = layout.warp_tile[2], layout.tile[1]
    if layout.traits.b_format and (warp_k % BLOCK_K or tile_n % (PANEL_ROWS * layout.sums_per_result)):
        return f"they are {warp_k} and {tile_n}"
    return None


@_rules.add("threads", f"A CTA has at most {_MAX_THREADS} threads")
def _threads(layout: Layout) -> str | None:
    if layout.threads <= _MAX_THREADS:
        return None
    return f"{times(layout.tile)} / {times(layout.warp_tile)} is {layout.warps} warps, or {layout.threads} threads"


@_rules.add("loads-per-thread", f"A thread makes at most {MAX_COPIES} copies for a stage; spare threads stand idle")
def _loads_per_thread(layout: Layout) -> str | None:
    a, b = layout.a, layout.b
    if a.copies + b.copies <= MAX_COPIES:
        return None
    copies = (f"{x.copies} of {x.vector * layout.size} bytes for {name}" for name, x in (("a", a), ("b", b)))
    return f"each of {layout.threads} threads makes {' and '.join(copies)}"


_rules.append(shared_rules.stages(MAX_STAGES))


@_rules.add("shared-memory", "The stages fit in a CTA's shared memory, and so do the tile's sums for every slice of K")
def _shared_memory(layout: Layout) -> str | None:
    room = layout.target.smem_per_cta()
    if layout.smem_bytes <= room:
        return None
    return (
        f"{layout.stages} x {layout.stage_bytes:,} is {layout.stages * layout.stage_bytes:,} bytes, the sums take "
        f"{layout.staging_bytes:,}, and {layout.target.arch} has {room:,}"
    )


_rules.append(shared_rules.registers(lambda layout: f"{layout.threads} threads"))


_rules.append(shared_rules.FIXED_TILES)


@_rules.add("no-cluster", "`cluster` is 1x1 and `swap_ab` is off")
def _no_cluster(layout: Layout) -> str | None:
    config = layout.wanted
    return f"they are {config.cluster} and {config.swap_ab}" if config.cluster != (1, 1) or config.swap_ab else None


@_rules.add("one-way-to-share-k", "`split_k` and `stream_k` are not both used")
def _one_way_to_share_k(layout: Layout) -> str | None:
    split_k = layout.wanted.split_k or 1
    return f"split_k is {split_k} with stream_k on" if layout.wanted.stream_k and split_k > 1 else None


@_rules.add("no-sharing-if-grouped", "A grouped GEMM uses neither `split_k` nor `stream_k`")
def _no_sharing_if_grouped(layout: Layout) -> str | None:
    config = layout.wanted
    return f"they are {config.split_k} and {config.stream_k}" if layout.traits.grouping and layout.shares_k else None


_rules.append(shared_rules.NO_SLICES_IF_INVARIANT)
