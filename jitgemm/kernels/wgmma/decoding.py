"""How a warpgroup takes a packed weight through its registers."""

from typing import NamedTuple, Self

from jitgemm.spec.basics import ceil_div
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.traits import Traits

_ROW_REGISTERS = 32  # a thread's share of 64 rows by one block
_MOST_COLUMNS_TO_SCALE = 32


class Decoding(NamedTuple):
    """All is 0 for a plain weight."""

    overlaps: bool = False  # whether half a block is decoded while the other half is multiplied
    scales_sums: bool = False  # whether a block's scales are applied to its sums, and not to its weights
    registers: int = 0
    instructions: float = 0  # a thread's, for one block

    @classmethod
    def of(cls, traits: Traits, columns: int, warpgroups: int) -> Self:
        if not (blocks := traits.blocks):
            return cls()
        known = blocks.known
        scales = ceil_div(BLOCK_K // blocks.group * known.group_bytes, 4)
        # Scaled sums are rounded otherwise than scaled weights, and not every tile could afford them.
        may_scale_sums = known.unscaled_instructions and blocks.group == BLOCK_K and not traits.batch_invariant
        if may_scale_sums and columns <= _MOST_COLUMNS_TO_SCALE:
            instructions = _ROW_REGISTERS * known.unscaled_instructions + columns / 2
            return cls(False, True, _ROW_REGISTERS + columns // 2, instructions)
        # Enough warpgroups fill each other's waits, and then a stage is better freed early.
        overlaps = columns > 64 or warpgroups <= (2 if columns > 16 else 1)
        codes = known.bits * (1 + overlaps) + 8 * bool(known.run_bytes) + 8 * (columns > 32)
        return cls(overlaps, False, _ROW_REGISTERS + codes + 2 * scales, _ROW_REGISTERS * known.instructions)
