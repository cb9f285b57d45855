"""Predicts a patch config's time by counting an SM's cycles. The rates are nominal, and the overheads an H100's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.patch.layout import STEP_BYTES, Layout
from jitgemm.kernels.portable.cost import chip_of
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.target import Target


class Coefficients(NamedTuple):
    """Cycles, but for those marked as ratios."""

    launch: float = 4000
    filter_byte: float = 0.05  # for each CTA
    patch: float = 150  # its barrier and its coordinates
    tensor: float = 1.2  # ratio
    shared_byte: float = 0.008
    copy: float = 6  # one warp's
    store: float = 3  # one warp's
    latency: float = 1500
    alone: float = 2.0  # ratio: what a single warp on an SM would lose to its own stalls
    overlap: float = 0.3  # ratio: how much of the lesser of computing and moving shows


FITTED = Coefficients()
_CYCLES_PER_MICROSECOND = 1700


class Features(NamedTuple):
    tile_m: Any
    tile_n: Any
    warps: Any
    ctas_per_sm: Any
    in_flight: Any  # patches
    filter_bytes: Any
    pixel_bytes: Any  # that one result brings in from DRAM
    out_bytes: Any
    # For one patch.
    tensor_cycles: Any
    shared_bytes: Any
    copies: Any
    stores: Any

    @classmethod
    def of(cls, layout: Layout) -> Features:
        (tile_m, tile_n, tile_k), (warp_m, warp_n, _), window = layout.tile, layout.warp_tile, layout.window
        direct = layout.asynchronous and layout.a_vector * layout.size >= 4
        read = layout.warps * layout.steps * STEP_BYTES * (warp_m * layout.bank_conflicts + warp_n)
        return cls(
            tile_m,
            tile_n,
            layout.warps,
            layout.ctas_per_sm,
            layout.stages - 1 if direct else 0.5,
            layout.filter_bytes,
            window.channels * layout.size * prod(window.stride),
            DTYPES[layout.traits.out_dtype].bytes,
            tile_m * tile_n * tile_k * layout.steps * layout.size / 2 / chip_of(layout.target).mma_16_bit,
            read + layout.stage_bytes,
            prod(layout.halo) * window.channels / layout.a_vector / 32,
            tile_m * tile_n / layout.out_vector / 32,
        )


def model_for(target: Target) -> Callable[[Any, Any], Any]:
    return functools.partial(microseconds, target)


def microseconds(target: Target, columns: Any, w: Any, c: Coefficients = FITTED) -> Any:
    f = Features(*columns)
    passes = np.ceil(w.n / f.tile_n)
    per_sm = np.ceil(np.ceil(w.m / f.tile_m) * passes / w.sms)
    together = np.minimum(per_sm, np.where(w.sms < target.sm_count, 1, f.ctas_per_sm))
    busy = c.tensor * f.tensor_cycles + c.shared_byte * f.shared_bytes + c.copy * f.copies + c.store * f.stores
    patch = (c.patch + busy) * (1 + c.alone / (f.warps * together)) + c.latency / (f.in_flight * together)
    computing = per_sm * patch + together * passes * c.filter_byte * f.filter_bytes
    moving = w.m * (passes * f.pixel_bytes + w.n * f.out_bytes) / (chip_of(target).dram_bytes * target.sm_count)
    slower = np.maximum(computing, moving) + c.overlap * np.minimum(computing, moving)
    return (c.launch + slower) / _CYCLES_PER_MICROSECOND
