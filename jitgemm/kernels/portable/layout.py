"""What a config means on the chip. Everything is computed for illegal configs too, so that rules can quote it."""

from dataclasses import replace
from math import gcd, prod
from typing import Any, NamedTuple

from jitgemm.kernels.family import register_limit
from jitgemm.kernels.portable import instructions
from jitgemm.spec.basics import cached_property, ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.packing import BLOCK_K, RUN_ROWS, Blocks
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

MAX_STAGES = 8
MAX_COPIES = 128  # by one thread, for one stage
_PARKING_BYTES = 48  # for the piece of work in hand
_ORIGIN_BYTES = 16  # for each of a convolution's rows
MAX_PLANNED_THREADS_PER_SM = 1024  # which every architecture allows
MAX_PLANNED_CTAS_PER_SM = 4

# Addresses and counters, as ptxas allots them.
_BOOKKEEPING_REGISTERS = 48
_DECODING_REGISTERS = 8  # and as many again with groups, or ptxas spills

_LOOP_MULTIPLY_ADDS = 1024  # a longer loop would outgrow the instruction cache
_FEW_SUMS = 64  # for each thread; with no more, outer products do not repay transposing as they copy


class OperandTile(NamedTuple):
    """An operand's part of a stage. Its lines run as they do in global memory, unless it has a `pitch`."""

    k_major: bool
    offset: int
    lines: int
    length: int
    panel_bytes: int
    swizzle_bytes: int
    vector: int
    threads_along: int
    copies: int  # by each thread, for each stage
    bytes: int
    contiguous: bool  # whether a line's elements are known to be neighbours in global memory
    pitch: int  # for outer products, the bytes from one K to the next; otherwise 0, and the lines are swizzled


class PanelTile(NamedTuple):
    """A packed weight's part of a stage: `bytes` of each of its panels, as they are stored."""

    offset: int
    panels: int
    bytes: int
    vector: int
    threads_along: int
    copies: int
    k_major: bool = True


class Layout:
    """`config` is complete, but for `stages`: None takes as many as leave room for the CTAs that registers allow."""

    cluster_size = 1

    def __init__(self, family: str, traits: Traits, target: Target, config: Config) -> None:
        if not (config.tile and config.warp_tile):
            raise AssertionError("the config is incomplete")
        self.family, self.traits, self.target, self.wanted = family, traits, target, config
        self.tile, self.warp_tile = config.tile, config.warp_tile
        self.instruction = config.instruction if family == "mma" else None
        self.size, self.sum_bytes = DTYPES[traits.dtype].bytes, DTYPES[traits.sum_dtype].bytes
        self.shares_k = bool(config.stream_k) or (config.split_k or 1) > 1
        self.asynchronous = target.capability >= 80

        tile_m, tile_n, tile_k = self.tile
        self.warps = prod(ceil_div(whole, part) for whole, part in zip(self.tile, self.warp_tile, strict=True))
        self.threads, self.slices = 32 * self.warps, ceil_div(tile_k, self.warp_tile[2])
        self.accumulators = self.warp_tile[0] * self.warp_tile[1] * self.sum_bytes // 128
        self.outer_products = self._suits_outer_products()
        if self.instruction:
            self.substep_k = instructions.substep_k(traits.dtype, self.instruction)
        else:
            self.substep_k = 1 if self.outer_products else 16 // self.size
        self.a = self._operand(traits.layout_a == "row", tile_m, traits.align_a, offset=0, lanes=4)
        a_bytes = self.a.bytes
        self.b: OperandTile | PanelTile
        if blocks := traits.blocks:
            self.b = self._panels(blocks, a_bytes)
            self.b_bytes = ceil_div(self.b.panels * self.b.bytes, 128) * 128  # so that every stage starts in bank 0
        else:
            self.b = self._operand(traits.layout_b == "col", tile_n, traits.align_b, a_bytes, 8, traits.halved)
            self.b_bytes = self.b.bytes
        self.stage_bytes = a_bytes + self.b_bytes

        # The padding keeps a warp's fragments in different banks.
        self.staging_row_major = traits.layout_out == "row" or traits.gated
        lines, length, padding = (tile_m, tile_n, 8) if self.staging_row_major else (tile_n, tile_m, 4)
        self.staging_pitch = length + padding
        self.staging_bytes = self.slices * lines * self.staging_pitch * self.sum_bytes
        whole_vectors = traits.align_out == FULL_ALIGNMENT and self.staging_row_major == (traits.layout_out == "row")
        self.sums_per_result = 1 + traits.gated
        self.out_vector = (16 // DTYPES[traits.out_dtype].bytes if whole_vectors else 1) * self.sums_per_result
        if blocks and self.slices > 2:  # more threads then share the adding up, and none holds so much that it spills
            self.out_vector = min(self.out_vector, 4)

        self._count_registers()
        self._fit_stages(config.stages)

    @cached_property
    def config(self) -> Config:
        return replace(self.wanted, kernel=self.family, stages=self.stages)

    def _suits_outer_products(self) -> bool:
        """Whether stages hold both operands K by K, which takes asynchronous copies of single elements."""
        tile_m, tile_n, tile_k = self.tile
        return (
            self.family == "simt"
            and self.size == 4
            and self.asynchronous
            and not (self.traits.window or self.traits.gathers)
            and self.accumulators > _FEW_SUMS
            and (tile_m + tile_n) * tile_k <= MAX_COPIES // 2 * self.threads  # half, as threads may stand idle
        )

    def _operand(
        self, k_major: bool, extent: int, alignment: int, offset: int, lanes: int, gated: bool = False
    ) -> OperandTile:
        lines, length = (extent, self.tile[2]) if k_major else (self.tile[2], extent)
        panel_bytes = gcd(length * self.size, 128)
        # A warp reads eight lines 16 bytes wide, or four lines 32 bytes wide, or a single line.
        if self.family == "simt":
            unit = 128 // lanes if k_major else 128
        else:
            unit = 32 if self.size == 8 or (self.size == 4 and not k_major) else 16
        # The halves of a gated b alternate column by column, and each thread must keep to one of them.
        # A group's range of K may begin at any element.
        by_element = self.traits.grouping == "k" if k_major else gated
        vector = 1 if by_element else max(1, alignment // self.size)
        contiguous, most_along = vector > 1, 16 if gated and k_major else 32
        pitch = extent * self.size * self.outer_products
        if self.outer_products and k_major:
            # A warp copies a 32-byte sector from each of four lines, and the padding spreads those over all the banks.
            vector, most_along, pitch = 1, 8, pitch + 16
        vectors = ceil_div(length, vector)
        threads_along = gcd(vectors, most_along)
        copies = ceil_div(lines, self.threads // threads_along) * vectors // threads_along
        unit, size = min(unit, panel_bytes), (pitch or extent * self.size) * self.tile[2]
        return OperandTile(
            k_major, offset, lines, length, panel_bytes, unit, vector, threads_along, copies, size, contiguous, pitch
        )

    def _panels(self, blocks: Blocks, offset: int) -> PanelTile:
        panels, each = self.traits.panels_for(self.tile[1]), ceil_div(self.tile[2], BLOCK_K) * blocks.bytes
        threads_along = max(1, self.threads // panels)
        return PanelTile(offset, panels, each, 16 // self.size, threads_along, ceil_div(each, 16 * threads_along))

    def _count_registers(self) -> None:
        warp_m, warp_n, warp_k = self.warp_tile
        if self.family == "mma":
            fragments = (warp_m + warp_n) * self.substep_k * self.size // 128
        else:
            fragments = (warp_m // 4 + warp_n // 8) * (2 if self.outer_products else 8 if self.size == 2 else 5)
        narrow = any(operand.vector * self.size < 16 for operand in (self.a, self.b)) or not self.asynchronous
        narrow &= not self.outer_products
        # What ldmatrix cannot transpose is gathered through several addresses, and for int8 byte by byte.
        gathered = sum(not operand.k_major for operand in (self.a, self.b)) * (self.family == "mma")
        gathering = gathered * {1: 32, 2: 0, 4: 16, 8: 32}[self.size]
        self.registers_needed = self.accumulators + fragments + _BOOKKEEPING_REGISTERS + 24 * narrow + gathering
        self.registers_needed += 24 * self.traits.promotes
        if blocks := self.traits.blocks:
            self.registers_needed += warp_n // RUN_ROWS * _run_registers(blocks)
            self.registers_needed += _DECODING_REGISTERS * (2 if self.traits.grouping else 1)
        self.register_limit = register_limit(self.warps)
        has_room = self.registers_needed + fragments <= self.register_limit
        self.reads_ahead = self.family == "mma" and has_room and not blocks
        self._registers_wanted = self.registers_needed + fragments * self.reads_ahead

        substeps = ceil_div(warp_k, self.substep_k)
        per_substep = max(1, warp_m * warp_n * self.substep_k // 32)
        most = substeps if self.family == "mma" else max(1, min(substeps, _LOOP_MULTIPLY_ADDS // per_substep))
        self.substeps_unrolled = gcd(substeps, 1 << most.bit_length() - 1) if self.outer_products else most

    def _fit_stages(self, stages: int | None) -> None:
        most, enough = (4 if self.stage_bytes <= 32768 else 3, 3) if self.asynchronous else (2, 2)
        beside = _PARKING_BYTES + _ORIGIN_BYTES * self.tile[0] * bool(self.traits.window or self.traits.gathers)
        for ctas in range(MAX_PLANNED_CTAS_PER_SM, 0, -1):
            room = self.target.smem_per_cta(ctas)
            self.ctas_per_sm, self.stages = (
                ctas,
                stages or max(2, min(most, (room - beside) // self.stage_bytes)),
            )
            self.parking = max(self.stages * self.stage_bytes, self.staging_bytes)
            self.smem_bytes = self.parking + beside
            if (
                self.smem_bytes <= room
                and (stages or self.stages >= enough)
                and self._registers_wanted <= register_limit(ctas * self.warps)
                and ctas * self.threads <= MAX_PLANNED_THREADS_PER_SM
            ):
                return


def _run_registers(blocks: Blocks) -> int:
    """A lane holds a block of each run: codes, scales as stored and as factors, and what the run's header leads to."""
    known, groups = blocks.known, BLOCK_K // blocks.group
    return known.bits + ceil_div(groups * known.group_bytes, 4) + groups // 2 + known.run_bytes * 3 // 4


def completed(wanted: Config, **fields: Any) -> Config:
    """With `fields`, and the plain choice for any way of sharing work that is still open."""
    plain: dict[str, Any] = {"cluster": (1, 1), "split_k": 1, "stream_k": False, "swap_ab": False}
    return Config(**plain | chosen_fields(wanted) | fields)
