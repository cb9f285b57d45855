"""What a config means on the chip. Everything is computed for illegal configs too, so that rules can quote it."""

from dataclasses import replace
from math import gcd, prod

from jitgemm.kernels.family import register_limit
from jitgemm.kernels.portable.layout import MAX_PLANNED_CTAS_PER_SM, MAX_PLANNED_THREADS_PER_SM
from jitgemm.spec.basics import cached_property, ceil_div
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

PATCH_WIDTH = 16
WORD_BYTES = 8  # what a lane takes of a pixel
STEP_BYTES = 4 * WORD_BYTES
_BANK_BYTES = 128

# Addresses and counters, as ptxas allots them.
_BOOKKEEPING_REGISTERS = 64


class Layout:
    """`config` is complete."""

    cluster_size = 1

    def __init__(self, traits: Traits, target: Target, config: Config) -> None:
        if not (config.tile and config.warp_tile and config.instruction and config.stages and traits.window):
            raise AssertionError("the config is incomplete")
        self.traits, self.target, self.wanted, self.window = traits, target, config, traits.window
        self.tile, self.warp_tile = config.tile, config.warp_tile
        self.instruction, self.stages = config.instruction, config.stages
        self.size, self.asynchronous = DTYPES[traits.dtype].bytes, target.capability >= 80
        self.warps = prod(map(ceil_div, self.tile[:2], self.warp_tile[:2]))
        self.threads = 32 * self.warps

        pixel_bytes, out_size = self.window.channels * self.size, DTYPES[traits.out_dtype].bytes
        self.pixel_words = ceil_div(pixel_bytes, WORD_BYTES)
        self.steps = ceil_div(self.window.taps * self.pixel_words, 4)
        self.a_vector = max(1, traits.align_a // self.size)
        b_bytes = gcd(traits.align_b, pixel_bytes, WORD_BYTES) if traits.layout_b == "col" else 0
        self.b_vector = max(1, b_bytes // self.size)
        self.out_vector = (
            gcd(FULL_ALIGNMENT // out_size, self.warp_tile[1] // 8) if traits.align_out == FULL_ALIGNMENT else 1
        )

        self.patch = (ceil_div(self.tile[0], PATCH_WIDTH), PATCH_WIDTH)
        self.halo = tuple(
            (side - 1) * stride + span
            for side, stride, span in zip(self.patch, self.window.stride, self.window.span, strict=True)
        )
        least, unit = self.pixel_words * WORD_BYTES, max(WORD_BYTES, traits.align_a)
        self.pitch = min(range(least, least + STEP_BYTES + 1, unit), key=self._bank_conflicts)
        self.bank_conflicts = self._bank_conflicts(self.pitch)
        self.stage_bytes = ceil_div(prod(self.halo) * self.pitch, _BANK_BYTES) * _BANK_BYTES
        self.filter_bytes = self.steps * STEP_BYTES * self.tile[1]
        self.smem_bytes = self.stages * self.stage_bytes + self.filter_bytes

        warp_m, warp_n, _ = self.warp_tile
        self.accumulators = warp_m * warp_n // 32
        self.registers_needed = self.accumulators + (warp_m + warp_n) // 4 + _BOOKKEEPING_REGISTERS
        self.register_limit = register_limit(self.warps)
        self.ctas_per_sm = max(filter(self._fit, range(1, MAX_PLANNED_CTAS_PER_SM + 1)), default=1)

    @cached_property
    def config(self) -> Config:
        return replace(self.wanted, kernel="patch")

    def _bank_conflicts(self, pitch: int) -> int:
        """The passes that half a warp takes to read the first step of four neighbouring windows."""
        window = self.window
        places = {
            (result * window.stride[1] + tap * window.dilation[1]) * pitch + word * WORD_BYTES
            for result in range(4)
            for tap, word in (divmod(lane, self.pixel_words) for lane in range(4))
        }
        banks = [place % _BANK_BYTES for place in places]
        return max(map(banks.count, banks))

    def _fit(self, ctas: int) -> bool:
        return (
            self.smem_bytes <= self.target.smem_per_cta(ctas)
            and self.registers_needed <= register_limit(ctas * self.warps)
            and ctas * self.threads <= MAX_PLANNED_THREADS_PER_SM
        )
