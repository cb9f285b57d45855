"""Predicts a patch config's time by counting an SM's cycles. tools/fit_convolution_models.py fits it to an H100."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.family import Features
from jitgemm.kernels.patch.layout import PATCH_WIDTH, STEP_BYTES, Layout
from jitgemm.kernels.portable.cost import CYCLES_PER_MICROSECOND, chip_of
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.target import Target


class Coefficients(NamedTuple):
    """Cycles, but for those marked as ratios."""

    launch: float = 3530.0
    filter_byte: float = 0.0285  # for each CTA
    first_byte: float = 0.0138
    patch: float = 20.1  # a warp's barrier and coordinates
    tensor: float = 0.537  # ratio
    shared_byte: float = 0.00243
    copy: float = 3.5  # one warp's
    store: float = 1.55  # one warp's
    latency: float = 137.0  # what a CTA waits for each patch
    blocking: float = 322.0  # extra
    alone: float = 2.73  # ratio: what a single warp on an SM would lose to its own stalls
    dram: float = 0.86  # ratio
    overlap: float = 0.457  # ratio: how much of the lesser of computing and moving shows


FITTED = Coefficients()
_USUAL_HEIGHT = 160


def features(layout: Layout) -> Features:
    (tile_m, tile_n, tile_k), (warp_m, warp_n, _), window = layout.tile, layout.warp_tile, layout.window
    direct = layout.asynchronous and layout.a_vector * layout.size >= 4
    # A warp loads a line of the image once, for all its lines of results.
    lines = warp_m // PATCH_WIDTH
    reused = min(1, ((lines - 1) * window.stride[0] + window.span[0]) / (lines * window.size[0]))
    pixels = warp_m * layout.bank_conflicts * (1 if window.size[1] * layout.pixel_words % 4 else reused)
    read = layout.warps * layout.steps * STEP_BYTES * (pixels + warp_n)
    return Features(
        tile_m=tile_m,
        tile_n=tile_n,
        warps=layout.warps,
        ctas_per_sm=layout.ctas_per_sm,
        first_bytes=(layout.stages - 1) * layout.stage_bytes,  # that a CTA asks for before it multiplies
        blocks=not direct,  # whether the loads hold up the threads
        filter_bytes=layout.filter_bytes,
        pixel_bytes=window.channels * layout.size * prod(window.stride),  # that one result brings in from DRAM
        out_bytes=DTYPES[layout.traits.out_dtype].bytes,
        # For one patch.
        tensor_cycles=tile_m * tile_n * tile_k * layout.steps * layout.size / 2 / chip_of(layout.target).mma_16_bit,
        shared_bytes=read + layout.stage_bytes,
        copies=prod(layout.halo) * window.channels / layout.a_vector / 32,
        stores=tile_m * tile_n / layout.out_vector / 32,
    )


def model_for(target: Target) -> Callable[[Any, Any], Any]:
    def with_edges(f: Features, w: Any) -> Any:
        # The image is not known. On average, half a patch overhangs its last line.
        overhang = f.tile_m / PATCH_WIDTH / 2 / np.minimum(np.sqrt(w.m), _USUAL_HEIGHT)
        return microseconds(target, f, w._replace(m=w.m * (1 + overhang)))

    return with_edges


def microseconds(target: Target, f: Features, w: Any, c: Coefficients = FITTED) -> Any:
    passes = np.ceil(w.n / f.tile_n)
    per_sm = np.ceil(np.ceil(w.m / f.tile_m) * passes / w.sms)
    together = np.minimum(per_sm, np.where(w.sms < target.sm_count, 1, f.ctas_per_sm))
    busy = c.tensor * f.tensor_cycles + c.shared_byte * f.shared_bytes + c.copy * f.copies + c.store * f.stores
    patch = (c.patch * f.warps + busy) * (1 + c.alone / (f.warps * together))
    patch = patch + (c.latency + c.blocking * f.blocks) / (together * together)
    computing = per_sm * patch
    moving = (
        c.dram * w.m * (passes * f.pixel_bytes + w.n * f.out_bytes) / (chip_of(target).dram_bytes * target.sm_count)
    )
    slower = np.maximum(computing, moving) + c.overlap * np.minimum(computing, moving)
    start = c.launch + together * (c.filter_byte * passes * f.filter_bytes + c.first_byte * f.first_bytes)
    return (start + slower) / CYCLES_PER_MICROSECOND
