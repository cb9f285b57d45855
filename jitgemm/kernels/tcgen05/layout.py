"""What a config means on the chip: tensor memory, shared memory and barrier counts.

Everything is computed for illegal configs too, so that the rules can quote the numbers.
"""

from dataclasses import replace
from itertools import accumulate
from math import gcd
from typing import NamedTuple, Self

from jitgemm.kernels.tcgen05.descriptors import ELEMENT_BYTES
from jitgemm.kernels.tma import LINE_BYTES, OperandTile
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config, launch_fields
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

ROWS = 128  # one for each lane of tensor memory
ACCUMULATORS = 2
MAX_COLUMNS = 256
MAX_STAGES = 32

_MULTIPLY_ADDS_PER_CYCLE = 4096  # of one SM, nominally
_LEAST_ALLOCATION = 32
_BARRIER_BYTES = 8


class Staging(NamedTuple):
    """One epilogue warp's output buffers. A chunk is its 32 rows by `width` columns, and is one TMA box."""

    transposed: bool  # whether the output's lines run along the MMA's rows
    width: int
    lines: int
    line_bytes: int
    buffers: int = 2

    @classmethod
    def of(cls, traits: Traits, swap_ab: bool, columns: int) -> Self:
        size = DTYPES[traits.out_dtype].bytes
        transposed = swap_ab == (traits.layout_out == "row")
        # Each element of c, and each scale or operand, takes registers for its address too.
        loads_many = traits.c_dtype or traits.operands or (traits.scaling == "row" and traits.activation)
        width = gcd(columns, 32 if transposed or loads_many else LINE_BYTES // size)
        return cls(True, width, width, 32 * size) if transposed else cls(False, width, 32, width * size)


class Arrivals(NamedTuple):
    """What ends a phase of each kind of barrier. docs/blackwell.md says who arrives and who waits."""

    full: int
    empty: int
    summed: int
    drained: int
    landed: int


class Offsets(NamedTuple):
    """Shared memory after the ring of stages. Swizzled buffers come first, since they need 1024-byte alignment."""

    staging: int
    full: int
    empty: int
    summed: int
    drained: int
    landed: int
    allocation: int
    end: int


class Layout:
    """`wanted` has its tile, cluster and swap_ab. If it leaves out the stages, there are as many as fit."""

    threads, ctas_per_sm = 192, 1  # four warps for the epilogue, one to load and one to multiply

    def __init__(self, traits: Traits, target: Target, wanted: Config) -> None:
        assert wanted.tile
        assert wanted.cluster
        self.traits, self.target, self.wanted = traits, target, wanted
        self.tile, self.cluster, self.swap_ab = wanted.tile, wanted.cluster, bool(wanted.swap_ab)
        self.cluster_size = ctas = self.cluster[0] * self.cluster[1]
        tile_m, tile_n, depth = self.tile
        self.rows, self.columns = (tile_n, tile_m) if self.swap_ab else (tile_m, tile_n)

        share = ceil_div(self.columns, ctas)
        of_a, of_b = (share, self.rows) if self.swap_ab else (self.rows, share)
        self.a = OperandTile.of(traits.layout_a == "row", False, of_a, depth, ELEMENT_BYTES, 1, 0)
        self.b = OperandTile.of(traits.layout_b == "col", False, of_b, depth, ELEMENT_BYTES, 1, self.a.end)
        self.row_operand, self.column_operand = (self.b, self.a) if self.swap_ab else (self.a, self.b)
        self.stage_bytes = self.b.end

        # Later editions of the ISA allow half of this for K-major columns. MN-major ones keep to whole panels.
        self.column_unit = ctas * (16 if self.column_operand.k_major else LINE_BYTES // ELEMENT_BYTES)
        self.cycles_per_column = ROWS * depth // _MULTIPLY_ADDS_PER_CYCLE
        self.accumulators = ACCUMULATORS
        self.allocated_columns = max(_LEAST_ALLOCATION, 1 << (ACCUMULATORS * self.columns - 1).bit_length())
        self.arrivals = Arrivals(full=ctas, empty=1, summed=1, drained=ROWS * ctas, landed=1)

        self.staging = Staging.of(traits, self.swap_ab, self.columns)
        room = (target.smem_per_cta() - self._offsets(0).end) // (self.stage_bytes + 2 * _BARRIER_BYTES)
        self.stages = wanted.stages or max(2, min(MAX_STAGES, room))
        self.offsets = self._offsets(self.stages)
        # Two CTAs on one SM would compete for its tensor memory, so each asks for more than half of its shared memory.
        self.smem_bytes = max(self.offsets.end, target.smem_per_sm // 2)

    @property
    def config(self) -> Config:
        settled = {"split_k": 1, "stream_k": False, "swap_ab": self.swap_ab, "instruction": None, **launch_fields(None)}
        return replace(self.wanted, kernel="tcgen05", warp_tile=self.tile, stages=self.stages, **settled)

    def _offsets(self, stages: int) -> Offsets:
        staging = ROWS // 32 * self.staging.buffers * self.staging.lines * self.staging.line_bytes
        words = (_BARRIER_BYTES * count for count in (stages, stages, ACCUMULATORS, ACCUMULATORS, 1, 1))
        return Offsets(*accumulate((stages * self.stage_bytes, staging, *words)))
