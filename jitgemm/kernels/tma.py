"""What the families that load by TMA have in common."""

from typing import NamedTuple, Self

from jitgemm.spec.basics import ceil_div
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.traits import Traits

LINE_BYTES = 128  # the widest swizzle
MAX_BOX_LINES = 256


class OperandTile(NamedTuple):
    """An operand's part of a stage: panels of 128-byte lines, fetched in slices by the CTAs that share it."""

    k_major: bool
    trimmed: bool  # whether lines beyond M or N are left out, rather than filled with zeros
    offset: int
    panels: int
    lines: int
    panel_bytes: int
    sharers: int
    slice_lines: int
    box_lines: int
    gated: bool = False
    elastic: bool = False  # whether a launch chooses how many of the lines are fetched

    @classmethod
    def of(cls, k_major: bool, may_trim: bool, extent: int, depth: int, size: int, sharers: int, offset: int) -> Self:
        along, lines = (depth, extent) if k_major else (extent, depth)
        slice_lines = ceil_div(lines, sharers)
        box_lines = slice_lines // ceil_div(slice_lines, MAX_BOX_LINES)
        panels = ceil_div(along * size, LINE_BYTES)
        return cls(
            k_major, k_major and may_trim, offset, panels, lines, lines * LINE_BYTES, sharers, slice_lines, box_lines
        )

    @property
    def end(self) -> int:
        return self.offset + self.panels * self.panel_bytes


def alignment_refusal(traits: Traits) -> str | None:
    for name, alignment in (("a", traits.align_a), ("b", traits.align_b)):
        if alignment < FULL_ALIGNMENT:
            return (
                f"TMA cannot address {name}: its address and strides must be multiples of {FULL_ALIGNMENT} bytes, "
                f"and are multiples of only {alignment}; copy it into an array whose leading dimension is padded to "
                f"a multiple of 16 bytes, which a Problem describes as align_{name}=16"
            )
    return None
