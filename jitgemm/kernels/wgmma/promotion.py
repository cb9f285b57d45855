"""How FP8 products are moved from the tensor cores' short sums into fp32 ones, and scaled on the way."""

from math import gcd
from typing import NamedTuple, Self

from jitgemm.kernels.elastic import Widths
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.spec.traits import GATE_RUN, Traits

# A stage whose products all fit in this many registers waits for the tensor cores once, not once for each.
_MOST_AT_ONCE = 64

# Unrolling gains a large block-scaled tile 2 to 4%, and doubles its time to compile. A swapped one would spill.
_UNROLLED_STEPS = 4
_LEAST_TO_UNROLL = 192 * 112


class Promotion(NamedTuple):
    """A product is one of a warpgroup's blocks over one span of `SCALE_BLOCK` of K. All is 0 without promotion."""

    spans: int = 0  # in a stage
    products_at_once: int = 0
    registers: int = 0  # for those products and their factors
    segment: int = 0  # columns of b that are sure to share a block scale
    span_scales: int = 0  # the floats staged for a span: one for each row of a, then for each segment of b
    unrolled_steps: int = 1

    @classmethod
    def of(
        cls,
        traits: Traits,
        tile: tuple[int, int, int],
        warp_n: int,
        blocks: int,
        columns: int,
        swap_ab: bool,
        elastic: Widths | None,
    ) -> Self:
        if not traits.promotes:
            return cls()
        spans = ceil_div(tile[2], SCALE_BLOCK)
        at_once = spans * blocks if spans * blocks * columns // 2 <= _MOST_AT_ONCE else 1
        if traits.scaling != "block":
            return cls(spans, at_once, at_once * columns // 2)
        segment = GATE_RUN if traits.gated else gcd(SCALE_BLOCK, elastic.unit if elastic and not swap_ab else warp_n)
        factors = columns // 4 * (1 + traits.gated) if swap_ab else 2 * ceil_div(columns, segment)
        span_scales = ceil_div(tile[0] + ceil_div(tile[1], segment), 4) * 4
        unrolled = _UNROLLED_STEPS if tile[0] * tile[1] >= _LEAST_TO_UNROLL and not swap_ab else 1
        return cls(spans, at_once, at_once * (columns // 2 + factors), segment, span_scales, unrolled)

    @property
    def stage_bytes(self) -> int:
        return 4 * self.spans * self.span_scales
