"""Which patch configs are legal. A config that breaks none of these rules gives the right result."""

from typing import Any

from jitgemm.kernels import shared_rules
from jitgemm.kernels.patch.layout import STEP_BYTES, Layout
from jitgemm.kernels.portable import rules as portable
from jitgemm.kernels.shared_rules import RuleList

_MAX_STEPS = 64

# These read only what the two families' layouts both have.
_SHARED = ("warp-tile-divides", "instruction-shape", "whole-fragments", "threads", "stages", "registers", "no-cluster")
_mma_rules: list[Any] = portable.rules_for("mma")

RULES = RuleList[Layout](rule for rule in _mma_rules if rule.name in _SHARED)


@RULES.add("one-step", f"The K of the tile and of the warp tile is {STEP_BYTES} bytes: 16 in fp16")
def _one_step(layout: Layout) -> str | None:
    depths = (layout.tile[2], layout.warp_tile[2])
    return "they are {} and {}".format(*depths) if set(depths) != {STEP_BYTES // layout.size} else None


@RULES.add("short-filter", f"A filter is at most {_MAX_STEPS} such steps long, since they are unrolled")
def _short_filter(layout: Layout) -> str | None:
    return f"it has {layout.steps}" if layout.steps > _MAX_STEPS else None


@RULES.add("shared-memory", "The patches with their halos, and the tile's filters, fit in a CTA's shared memory")
def _shared_memory(layout: Layout) -> str | None:
    room = layout.target.smem_per_cta()
    if layout.smem_bytes <= room:
        return None
    return (
        f"{layout.stages} x {layout.stage_bytes:,} + {layout.filter_bytes:,} is {layout.smem_bytes:,} bytes, "
        f"and {layout.target.arch} has {room:,}"
    )


RULES.append(shared_rules.WHOLE_K)
RULES.append(shared_rules.FIXED_TILES)
