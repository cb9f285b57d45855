"""What a config means on the chip: warps, registers, shared memory and barrier counts.

Everything is computed for illegal configs too, so that the rules can quote the numbers.
"""

import functools
from math import lcm
from typing import NamedTuple, Self

from jitgemm.kernels.cluster import receivers_per_cta
from jitgemm.kernels.elastic import Widths
from jitgemm.kernels.family import register_limit
from jitgemm.kernels.tma import OperandTile
from jitgemm.kernels.wgmma.decoding import Decoding
from jitgemm.kernels.wgmma.promotion import Promotion
from jitgemm.kernels.wgmma.staging import (
    BOOKKEEPING_REGISTERS,
    Staging,
    arrays_along,
    held_chunks,
    registers_holding,
    staged_operand,
    staging_options,
)
from jitgemm.spec.basics import cached_property, ceil_div
from jitgemm.spec.config import Config, launch_fields
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.formats import DTYPES, SCALE_BLOCK
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.target import CARDS
from jitgemm.spec.traits import GATE_RUN, Traits

MAX_STAGES = 32
INSTRUCTION_BYTES = 32  # of K
PRODUCER_WARPS = 2  # one for each operand
_LEAST_LARGE_TILE = 96  # in accumulators, over one thread of each warpgroup
_MOST_LEAD = 3
_MOST_WIDTHS, _FEW_WIDTHS = 5, 3
_ROWS_FOR_ONE_WARP = 32  # to gather
_QUANTISING = 56  # registers
_GATING_REGISTERS = 18  # beside held chunks, unless those that another feature sets aside can serve
_RAGGED_REGISTERS = 6  # a lane's share of the groups
_ELASTIC_REGISTERS, _CLIPPING_REGISTERS = 2, 12  # for the width, and with an epilogue that leaves none to store its end

smem_limit = functools.cache(CARDS["h100"].smem_per_cta)  # every Hopper GPU has as much


class Offsets(NamedTuple):
    """Shared memory after the ring of stages. Swizzled buffers come first, since they need 1024-byte alignment."""

    staging: int
    inbox: int
    slices: int
    weights: int
    scales: int
    full: int
    empty: int
    inbox_full: int
    inbox_empty: int
    end: int


class Group(NamedTuple):
    """The wgmma instructions that a warpgroup commits together."""

    products: int
    instructions: int  # for each product, along K


class RegisterSplit(NamedTuple):
    producer: int
    consumer: int


# By consumer warpgroups. A pair that exceeded the CTA's registers would compile, and then hang in setmaxnreg.
REGISTER_SPLITS = {2: RegisterSplit(40, 232), 3: RegisterSplit(32, 160), 4: RegisterSplit(32, 112)}


def may_narrow(traits: Traits, swap_ab: bool) -> bool:
    """Whether tiles can be elastic. Only the GPU can count groups' tiles, so it fits them to a group's rows."""
    if traits.window or traits.grouping == "k":
        return False
    return traits.layout_a == "row" if swap_ab else traits.layout_b == "col" and not traits.grouping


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
        elastic: bool = False,
    ) -> None:
        self.traits, self.tile, self.warp_tile, self.cluster = traits, tile, warp_tile, cluster
        self.split_k, self.swap_ab, self.size = split_k, swap_ab, DTYPES[traits.dtype].bytes
        self.cluster_size = cluster[0] * cluster[1] * split_k
        self.multicast = cluster != (1, 1)
        self.in_turn = traits.k_parts > split_k  # whether one CTA sums the parts of K

        row_axis, self.column_axis = (1, 0) if swap_ab else (0, 1)
        self.warpgroup_rows, self.columns = warp_tile[row_axis], warp_tile[self.column_axis]
        self.blocks = ceil_div(self.warpgroup_rows, 64)
        self.row_warpgroups = ceil_div(tile[row_axis], self.warpgroup_rows)
        self.warpgroups = self.row_warpgroups * ceil_div(tile[self.column_axis], self.columns)
        self.slices = ceil_div(tile[2], warp_tile[2])
        self.consumers = self.warpgroups * self.slices
        self.accumulators = self.blocks * self.columns // 2

        # A CTA that expects no bytes from a neighbour could run a lap ahead of it. In a single row or column of CTAs
        # the empty barriers hold everyone together, but in a grid they do not.
        # And an edge map holds only the last box of a grid that starts at row 0.
        may_trim, narrows_a, narrows_b = 1 in cluster, elastic and swap_ab, elastic and not swap_ab
        self.a = OperandTile.of(
            traits.layout_a == "row",
            may_trim and not (narrows_a or traits.stacked),
            tile[0],
            tile[2],
            self.size,
            sharers=cluster[1],
            offset=0,
        )._replace(elastic=narrows_a)
        self.b = OperandTile.of(
            traits.layout_b == "col",
            may_trim and not narrows_b,
            tile[1],
            tile[2],
            self.size,
            sharers=cluster[0],
            offset=self.a.end,
        )._replace(gated=traits.gated, elastic=narrows_b)
        self.elastic = self._widths(self.a if swap_ab else self.b) if elastic else None
        self.packed = packed = traits.blocks
        self.stage_bytes = self.a.end if packed else self.b.end
        self.panels = traits.panels_for(tile[1])
        self.weight_bytes = self.panels * ceil_div(tile[2], BLOCK_K) * packed.bytes if packed else 0
        self.promotion = Promotion.of(traits, tile, warp_tile[1], self.blocks, self.columns, swap_ab, self.elastic)
        self.decoding = Decoding.of(traits, self.columns, self.consumers)
        self.loads_scales = traits.scaling == "block"
        self.gather_warps = traits.gathers * (1 + (tile[0] > _ROWS_FOR_ONE_WARP))
        self.full_arrivals = PRODUCER_WARPS - traits.gathers + 32 * (self.loads_scales + self.gather_warps)
        self.empty_arrivals = 4 * self.consumers * receivers_per_cta(*cluster)

        # Owners take equal shares of the columns, in wgmma's units of 8. Both factors of a gated result stay together.
        self.column_unit = 2 * GATE_RUN if traits.gated and not swap_ab else 8
        units = ceil_div(self.columns, self.column_unit)
        self.owners = next(count for count in range(min(split_k, units), 0, -1) if units % count == 0)
        self.own_columns = units // self.owners * self.column_unit
        self.inbox_slot_bytes = self.warpgroups * self.blocks * 64 * self.own_columns * 4
        self.inbox_arrivals = 4 * self.warpgroups * self.owners

        # A row's block of gated results must lie in one CTA, which keeps all its tile's results in shared memory.
        is_one_block = traits.gated and tile[1] == 2 * SCALE_BLOCK and (swap_ab or split_k == 1)
        self.quantizes = traits.quantize_out and is_one_block and not elastic and self.row_warpgroups == self.warpgroups
        self.staged = staged_operand(traits)

        self._share_out_the_sm(stages, ctas_per_sm)

    @classmethod
    def of(cls, traits: Traits, config: Config) -> Self:
        fields = chosen_fields(config)
        for name in ("kernel", "stream_k", *launch_fields(config)):
            fields.pop(name, None)
        return cls(traits, **fields)

    @cached_property
    def config(self) -> Config:
        return Config(
            kernel="wgmma",
            tile=self.tile,
            warp_tile=self.warp_tile,
            stages=self.stages,
            cluster=self.cluster,
            split_k=self.split_k,
            stream_k=False,
            elastic=bool(self.elastic) or None,
            swap_ab=self.swap_ab,
        )

    @property
    def group(self) -> Group:
        if self.packed:
            return Group(1, BLOCK_K * self.size // INSTRUCTION_BYTES // (1 + self.decoding.overlaps))
        instructions = self.tile[2] * self.size // INSTRUCTION_BYTES // (self.promotion.spans or 1)
        return Group(self.promotion.products_at_once or self.blocks, instructions)

    @property
    def tma_store(self) -> bool:
        return self.traits.align_out == FULL_ALIGNMENT and not self.quantizes

    @property
    def stages_whole_tile(self) -> bool:
        """Promotion leaves a large tile no registers to hold results in, so it may keep them in shared memory."""
        return (
            self.traits.promotes
            and self.tma_store
            and not self.staged
            and self.staging.buffers >= self.staging.chunks > 1
        )

    @property
    def passes_over(self) -> bool:
        """Whether a warpgroup whose rows all lie beyond its group's end skips the multiplying."""
        return self.traits.ragged and self.warpgroups > 1 and not self.swap_ab

    @property
    def may_overwrite(self) -> bool:
        """Whether a tile's first wgmma may overwrite its sums, whose registers then never come free."""
        by_column = ("m" if self.swap_ab else "n") in arrays_along(self.traits)
        needs_them = self.traits.scaling == "row" or by_column or self.quantizes or self.staged
        adds_on = self.traits.promotes or self.packed or self.in_turn
        return self._overlaps_tiles() and not (adds_on or self.passes_over or needs_them)

    @property
    def lead(self) -> int:
        """By how many steps each warpgroup ends a tile before the next one does. Only a slow epilogue repays this."""
        slow = self.traits.epilogue and not self.traits.epilogue.is_exact
        staggers = slow and self.warpgroups > 1 and self._overlaps_tiles() and not self.in_turn
        staggers = staggers and not (self.traits.promotes or self.packed or (self.quantizes and self.swap_ab))
        return min(_MOST_LEAD, self.stages - 1) if staggers else 0

    def _widths(self, operand: OperandTile) -> Widths:
        """Below half its width, a tile would have too few bytes in flight. Long main loops get fewer copies."""
        count = _FEW_WIDTHS if self.traits.promotes or self.traits.b_format else _MOST_WIDTHS
        # wgmma's least step is 8, or 16 for int8. A few widths need the longer one, and so do groups, which differ.
        is_coarse = count == _FEW_WIDTHS or self.traits.ragged or self.traits.dtype == "int8"
        unit = lcm(8 << is_coarse, operand.sharers * (2 * GATE_RUN if operand.gated else 8))
        least = max(ceil_div(self.columns, 2 * unit) * unit, self.columns - (count - 1) * unit)
        return Widths(least, self.columns, unit)

    def _overlaps_tiles(self) -> bool:
        """Small tiles have little to store, and a second CTA on the SM already fills the gap between tiles."""
        if self.traits.grouping == "k":  # a tile may have few steps, and all warpgroups meet to mask its last one
            return False
        is_whole = self.split_k == self.slices == 1
        return is_whole and self.ctas_per_sm == 1 and self.warpgroups * self.accumulators >= _LEAST_LARGE_TILE

    def _share_out_the_sm(self, stages: int | None, ctas_per_sm: int) -> None:
        """The ring comes first. Output staging gets its least, and then what the ring and the accumulators leave."""
        options = staging_options(self.traits, self.swap_ab, self.blocks, self.own_columns, bool(self.elastic))
        if self.quantizes:
            options = tuple(option._replace(buffers=option.chunks) for option in options)
        inbox_bytes = (self.split_k - 1) * self.inbox_slot_bytes
        slice_bytes = (self.slices - 1) * self.warpgroups * 128 * self.accumulators * 4
        per_stage = self.stage_bytes + self.weight_bytes + self.promotion.stage_bytes + 16
        warps = 4 * self.consumers + PRODUCER_WARPS + self.loads_scales + (self.gather_warps > 1)
        # A thread keeps these throughout. Beside them, the main loop and the epilogue take turns.
        kept = self.accumulators + _RAGGED_REGISTERS * self.traits.ragged
        kept += bool(self.elastic) * (_CLIPPING_REGISTERS if self.traits.gated or self.staged else _ELASTIC_REGISTERS)
        looping = BOOKKEEPING_REGISTERS + self.promotion.registers + self.decoding.registers
        looping += self.in_turn * self.accumulators

        def smem(staging: Staging, stages: int) -> int:
            buffers = self.warpgroups * staging.buffers * staging.chunk_bytes
            return stages * per_stage + buffers + inbox_bytes + slice_bytes + 16

        least = options[-1]
        self.stages = stages or max(2, min(MAX_STAGES, (smem_limit(ctas_per_sm) - smem(least, 0)) // per_stage))
        two_fit = smem(least, self.stages) <= smem_limit(2)
        self.ctas_per_sm = 2 if two_fit and kept + max(least.registers, looping) <= register_limit(2 * warps) else 1
        self.launch_registers = register_limit(self.ctas_per_sm * warps)
        split = REGISTER_SPLITS.get(self.consumers) if self.ctas_per_sm == 1 else None
        spare_registers = (split.consumer if split else self.launch_registers) - kept
        room = smem_limit(self.ctas_per_sm)

        staging = next((o for o in options if o.registers <= spare_registers and smem(o, self.stages) <= room), least)
        spare_buffers = max(0, room - smem(staging, self.stages)) // (self.warpgroups * staging.chunk_bytes)
        most_buffers = staging.chunks + (not self.quantizes)
        self.staging = staging._replace(buffers=min(staging.buffers + spare_buffers, most_buffers))

        self.smem_bytes = end = smem(self.staging, self.stages)
        full = end - 16 * self.stages - 16
        scales = full - self.stages * self.promotion.stage_bytes
        ring_bytes = self.stages * self.stage_bytes
        weights = scales - self.stages * self.weight_bytes
        slices, barriers = weights - slice_bytes, (full, full + 8 * self.stages, end - 16, end - 8)
        self.offsets = Offsets(ring_bytes, slices - inbox_bytes, slices, weights, scales, *barriers, end)

        self.registers_needed = kept + max(staging.registers, looping)
        has_room = self.traits.promotes and self.staging.buffers >= staging.chunks
        holds = self._overlaps_tiles() and not has_room and not self.quantizes
        has_slack = (
            (self.elastic and not arrays_along(self.traits)) or self.traits.ragged or looping > BOOKKEEPING_REGISTERS
        )
        for_chunks = spare_registers - looping - _GATING_REGISTERS * (self.traits.gated and not has_slack)
        self.held_chunks = held_chunks(self.traits, self.swap_ab, staging, for_chunks) if holds else 0
        self.defers_quantising = self.quantizes and self._overlaps_tiles() and spare_registers - looping >= _QUANTISING
        aside = registers_holding(self.traits, self.swap_ab, staging, self.held_chunks)
        wanted = max(self.registers_needed, kept + looping + aside + _QUANTISING * self.defers_quantising)

        # The producers need a few warps, but only a whole warpgroup can hand its registers to the consumers.
        self.register_split = split if wanted > self.launch_registers else None
        self.threads = 128 * (self.consumers + 1) if self.register_split else 32 * warps
        self.register_limit = self.register_split.consumer if self.register_split else self.launch_registers
