"""What a config means on the chip: warps, registers, shared memory and barrier counts.

Everything is computed for illegal configs too, so that the rules can quote the numbers.
"""

from math import gcd
from typing import NamedTuple, Self

from jitgemm.kernels.cluster import receivers_per_cta
from jitgemm.kernels.family import ceil_div
from jitgemm.spec.config import Config, chosen_fields
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.problem import Traits

SMEM_PER_SM = 233_472
SMEM_RESERVED_PER_CTA = 1024
MAX_STAGES = 32
LINE_BYTES = 128  # the widest swizzle
LINE_ELEMENTS = 64
MAX_BOX_LINES = 256


def smem_limit(ctas_per_sm: int) -> int:
    return SMEM_PER_SM // ctas_per_sm - SMEM_RESERVED_PER_CTA


def register_limit(warps_per_sm: int) -> int:
    """Registers per thread. Each quarter of an SM has 512 per lane, and hands them out in eights."""
    return min(255, 512 // ceil_div(warps_per_sm, 4) // 8 * 8)


class OperandTile(NamedTuple):
    """An operand's part of a stage: panels of 128-byte lines, fetched in slices by the CTAs that share it."""

    k_major: bool
    offset: int
    panels: int
    lines: int
    panel_bytes: int
    sharers: int
    slice_lines: int
    box_lines: int

    @classmethod
    def of(cls, k_major: bool, extent: int, depth: int, sharers: int, offset: int) -> Self:
        along, lines = (depth, extent) if k_major else (extent, depth)
        slice_lines = ceil_div(lines, sharers)
        box_lines = slice_lines // ceil_div(slice_lines, MAX_BOX_LINES)
        panels = ceil_div(along, LINE_ELEMENTS)
        return cls(k_major, offset, panels, lines, lines * LINE_BYTES, sharers, slice_lines, box_lines)

    @property
    def end(self) -> int:
        return self.offset + self.panels * self.panel_bytes


class Staging(NamedTuple):
    """One warpgroup's output buffers, each for 64 of wgmma's rows by `chunk_columns`."""

    transposed: bool
    buffers: int
    chunks: int
    chunk_columns: int
    chunk_bytes: int
    line_bytes: int
    box_lines: int


class Offsets(NamedTuple):
    """Shared memory after the ring of stages. Swizzled buffers come first, since they need 1024-byte alignment."""

    staging: int
    inbox: int
    full: int
    empty: int
    inbox_full: int
    inbox_empty: int
    end: int


class RegisterSplit(NamedTuple):
    producer: int
    consumer: int


# By consumer warpgroups. A pair that exceeded the CTA's registers would compile, and then hang in setmaxnreg.
REGISTER_SPLITS = {2: RegisterSplit(40, 232), 3: RegisterSplit(32, 160)}


class Layout:
    """A complete config, worked out. `stages=None` takes as many as leave room for `ctas_per_sm` CTAs on an SM."""

    def __init__(
        self,
        traits: Traits,
        tile: tuple[int, int, int],
        warp_tile: tuple[int, int, int],
        cluster: tuple[int, int],
        split_k: int,
        swap_ab: bool,
        stages: int | None,
        ctas_per_sm: int = 1,
    ) -> None:
        self.traits, self.tile, self.warp_tile, self.cluster = traits, tile, warp_tile, cluster
        self.split_k, self.swap_ab = split_k, swap_ab
        self.cluster_size = cluster[0] * cluster[1] * split_k
        self.multicast = cluster != (1, 1)

        row_axis, column_axis = (1, 0) if swap_ab else (0, 1)
        self.group_rows, self.columns = warp_tile[row_axis], warp_tile[column_axis]
        self.blocks = ceil_div(self.group_rows, 64)
        self.row_groups = ceil_div(tile[row_axis], self.group_rows)
        self.groups = self.row_groups * ceil_div(tile[column_axis], self.columns)
        self.accumulators = self.blocks * self.columns // 2

        self.a = OperandTile.of(traits.layout_a == "row", tile[0], tile[2], sharers=cluster[1], offset=0)
        self.b = OperandTile.of(traits.layout_b == "col", tile[1], tile[2], sharers=cluster[0], offset=self.a.end)
        self.stage_bytes = self.b.end
        self.empty_arrivals = 4 * self.groups * receivers_per_cta(*cluster)

        # Owners take equal shares of the columns, in wgmma's units of 8.
        units = ceil_div(self.columns, 8)
        self.owners = next(count for count in range(min(split_k, units), 0, -1) if units % count == 0)
        self.own_columns = units // self.owners * 8
        self.inbox_slot_bytes = self.groups * self.blocks * 64 * self.own_columns * 4
        self.inbox_arrivals = 4 * self.groups * self.owners

        self._lay_out_shared_memory(stages, ctas_per_sm)
        self._assign_registers()

    @classmethod
    def of(cls, traits: Traits, config: Config) -> Self:
        fields = chosen_fields(config)
        del fields["kernel"]
        return cls(traits, **fields)

    @property
    def config(self) -> Config:
        return Config(
            kernel="wgmma",
            tile=self.tile,
            warp_tile=self.warp_tile,
            stages=self.stages,
            cluster=self.cluster,
            split_k=self.split_k,
            swap_ab=self.swap_ab,
        )

    def _lay_out_shared_memory(self, stages: int | None, ctas_per_sm: int) -> None:
        out_bytes = DTYPES[self.traits.out_dtype].bytes
        transposed = self.swap_ab == (self.traits.layout_out == "row")
        if transposed:
            chunk_columns = min(self.own_columns, 64 // out_bytes)
            line_bytes, box_lines = LINE_BYTES, gcd(chunk_columns, self.own_columns)
        else:
            chunk_columns = gcd(self.own_columns, LINE_BYTES // out_bytes)
            line_bytes, box_lines = chunk_columns * out_bytes, 64
        chunk_bytes = 64 * chunk_columns * out_bytes
        bytes_per_buffer = self.groups * chunk_bytes
        inbox_bytes = (self.split_k - 1) * self.inbox_slot_bytes

        # Two buffers are the least that lets a store overlap the next chunk. More take only what the ring leaves.
        fixed, per_stage = 2 * bytes_per_buffer + inbox_bytes + 16, self.stage_bytes + 16
        self.stages = stages or max(2, min(MAX_STAGES, (smem_limit(ctas_per_sm) - fixed) // per_stage))
        needed = fixed + self.stages * per_stage
        self._ctas_by_smem = 2 if needed <= smem_limit(2) else 1
        spare = max(0, smem_limit(self._ctas_by_smem) - needed) // bytes_per_buffer
        chunks = self.blocks * ceil_div(self.own_columns, chunk_columns)
        buffers = min(2 + spare, chunks + 1)
        self.staging = Staging(transposed, buffers, chunks, chunk_columns, chunk_bytes, line_bytes, box_lines)

        staging = self.stages * self.stage_bytes
        inbox = staging + buffers * bytes_per_buffer
        full = inbox + inbox_bytes
        inbox_full = full + 16 * self.stages
        self.offsets = Offsets(
            staging, inbox, full, full + 8 * self.stages, inbox_full, inbox_full + 8, inbox_full + 16
        )

    def _assign_registers(self) -> None:
        # Beside the accumulators: addresses, the scheduler and the epilogue's temporaries, as ptxas allots them.
        values = self.staging.chunk_columns // 2
        loaded = values if self.traits.c_dtype else values // 2 if self.traits.bias_dtype else 0
        overhead = 24 + values + loaded
        self.registers_needed = self.accumulators + overhead

        # The producer needs one warp, but only a whole warpgroup can hand its registers to the consumers.
        warps = 4 * self.groups + 1
        short_of_registers = self.registers_needed > register_limit(warps)
        self.register_split = REGISTER_SPLITS.get(self.groups) if short_of_registers else None
        self.threads = 32 * (warps + 3 if self.register_split else warps)
        two_fit = self._ctas_by_smem == 2 and self.registers_needed <= register_limit(2 * warps)
        self.ctas_per_sm = 2 if two_fit else 1
        self.launch_registers = register_limit(self.ctas_per_sm * warps)
        self.consumer_registers = self.register_split.consumer if self.register_split else self.launch_registers
