"""The table of packed formats, and how many bytes a packed weight's parts take. docs/packed-kernels.md draws them."""

from math import gcd, prod
from typing import Any, NamedTuple

from jitgemm.errors import ArgumentError
from jitgemm.spec import checks
from jitgemm.spec.basics import ceil_div

# A warp decodes a run of rows at a time, over one block of K. A panel's blocks follow each other in memory.
RUN_ROWS, PANEL_ROWS, BLOCK_K = 8, 32, 128

LEAST_GROUP = 16  # one instruction's K
WHOLE_ROW = -1  # as a group size, which is how checkpoints spell it

ACTIVATIONS = ("bf16", "fp16")


class PackedFormat(NamedTuple):
    """Its codes are read and written by templates/formats/<name>.cuh.j2."""

    bits: int  # of a weight's code
    group_size: int | None  # the default
    has_fixed_group: bool
    group_bytes: int  # for each row's group: its scale and zero point
    instructions: float  # roughly, to decode two weights; a slow one counts as more
    unscaled_instructions: float = 0  # likewise without the scale, if that is fp32 and could be applied to sums instead
    run_bytes: int = 0  # further ones, for each run's block
    has_row_factors: bool = False  # whether each row has an fp32 factor, which the epilogue applies
    halves_last_block: bool = False  # whether a block's second half is left out if K ends before it


PACKED_FORMATS = {
    "lossless": PackedFormat(12, None, True, 1, 6, run_bytes=24, halves_last_block=True),
    "int4": PackedFormat(4, 128, False, 5, 4.5, 3),
    "int8": PackedFormat(8, 128, False, 5, 7.25, 5),
    "e4m3": PackedFormat(8, WHOLE_ROW, False, 4, 7, 4.5),
    "mxfp4": PackedFormat(4, 32, True, 1, 4.5),
    "nvfp4": PackedFormat(4, 16, True, 1, 5, has_row_factors=True),
}


def group_size_for(format: str, wanted: Any, k: int) -> int | None:
    """The checked size, or the format's default. A group that covers all of K is `WHOLE_ROW`."""
    known = PACKED_FORMATS[checks.choice("format", format, PACKED_FORMATS)]
    size = known.group_size if wanted is None else checks.integer("group_size", wanted, WHOLE_ROW, 2**31)
    if known.has_fixed_group and size != known.group_size:
        groups = f"groups of {known.group_size}" if known.group_size else "no groups"
        raise ArgumentError(f"{format} has {groups}, so group_size cannot be {size}; leave it out")
    if size is None or size == WHOLE_ROW or (size and size % LEAST_GROUP == 0):
        return size
    if size == k:
        return WHOLE_ROW
    raise ArgumentError(f"group_size must be a multiple of {LEAST_GROUP}, or -1 for the whole row, not {size}")


def stored_group(group_size: int | None) -> int:
    """A block holds its own scales, so a longer group's scale is repeated in each block."""
    return gcd(BLOCK_K, max(0, group_size or 0))


class Blocks(NamedTuple):
    """The geometry that templates/common/packed.cuh.j2 follows."""

    format: str
    group: int  # as stored

    @property
    def known(self) -> PackedFormat:
        return PACKED_FORMATS[self.format]

    @property
    def header_bytes(self) -> int:
        known = self.known
        return PANEL_ROWS * BLOCK_K // self.group * known.group_bytes + PANEL_ROWS // RUN_ROWS * known.run_bytes

    @property
    def code_bytes(self) -> int:
        return PANEL_ROWS * BLOCK_K * self.known.bits // 8

    @property
    def bytes(self) -> int:
        """Of one panel's block."""
        return self.header_bytes + self.code_bytes

    def matrix_bytes(self, n: int, k: int) -> int:
        """Its panels and its row factors."""
        left_out = self.code_bytes // 2 * (self.known.halves_last_block and 0 < k % BLOCK_K <= BLOCK_K // 2)
        panel_bytes = ceil_div(k, BLOCK_K) * self.bytes - left_out + PANEL_ROWS * 4 * self.known.has_row_factors
        return ceil_div(n, PANEL_ROWS) * panel_bytes

    def constants(self) -> dict[str, Any]:
        sizes = {"header_bytes": self.header_bytes, "block_bytes": self.bytes}
        shape = {"run_rows": RUN_ROWS, "panel_rows": PANEL_ROWS, "block_k": BLOCK_K}
        return self._asdict() | self.known._asdict() | sizes | shape


class Packing(NamedTuple):
    """All that a call knows of a packed weight, beside its address."""

    format: str
    group_size: int | None
    shape: tuple[int, ...]  # [N, K] or [E, N, K]
    act_order_k: int | None = None

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.format, stored_group(self.group_size))

    @property
    def stored_k(self) -> int:
        return self.act_order_k or self.shape[-1]

    @property
    def order_offset(self) -> int:
        """After the matrices, an act-order weight has an int32 for each stored column: its column of `x`, or -1."""
        return prod(self.shape[:-2]) * self.blocks.matrix_bytes(self.shape[-2], self.stored_k)

    @property
    def nbytes(self) -> int:
        """Never 0, so that even an empty weight has an address."""
        return max(16, self.order_offset + 4 * (self.act_order_k or 0))

    @property
    def stacks(self) -> bool:
        """Whether it is whole panels and nothing else, so that such weights end to end are one with all their rows."""
        is_bare = not (self.act_order_k or self.blocks.known.has_row_factors)
        return is_bare and len(self.shape) == 2 and self.shape[0] % PANEL_ROWS == 0 and 0 not in self.shape

    @property
    def fields(self) -> dict[str, Any]:
        """As a `Problem` has them."""
        return {"b_format": self.format, "group_size": self.group_size, "act_order_k": self.act_order_k}


class Packed:
    """What a call takes from a `PackedWeight`. From there on, `storage` is an operand like any other."""

    storage: Any  # an int8 vector of some library
    packing: Packing
