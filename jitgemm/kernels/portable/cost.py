"""Predicts an mma or simt config's time by counting an SM's cycles.

The rates are nominal, and the overheads were set on an H100. As in the wgmma model, only operations
that every CPU rounds alike are used.
"""

from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.family import LEAST_STREAMED_STEPS, Features
from jitgemm.kernels.portable.layout import Layout
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.packing import BLOCK_K, PANEL_ROWS
from jitgemm.spec.target import Target


class Chip(NamedTuple):
    """For one SM: multiply-adds or bytes in each cycle."""

    mma_16_bit: float
    mma_fp64: float
    fp32: float
    fp64: float
    dram_bytes: float


_CHIPS = {75: Chip(512, 2, 64, 2, 5), 80: Chip(1024, 64, 64, 32, 11), 90: Chip(1340, 128, 128, 64, 13)}
_CHIPS[100] = _CHIPS[103] = Chip(1340, 64, 128, 64, 25)
_GRAPHICS_CHIP = Chip(512, 2, 128, 2, 4)

CYCLES_PER_MICROSECOND = 1700
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 32
_LATENCY_CYCLES = 1000
_BARRIER_CYCLES = 100
_LAUNCH_CYCLES = 3000
_SHORT_READ_BYTES = 32  # what DRAM loses on each run of a line that a stage reads
_DECODING_WARPS = 6  # with fewer on an SM, the latencies of decoding show
_DECODES_PER_CYCLE = 3  # of an SM's four issue slots, since shifts and masks run at half rate


def chip_of(target: Target) -> Chip:
    return _CHIPS.get(target.capability, _GRAPHICS_CHIP)


def features(layout: Layout) -> Features:
    chip = chip_of(layout.target)
    (tile_m, tile_n, tile_k), (warp_m, warp_n, warp_k), size = layout.tile, layout.warp_tile, layout.size
    blocks = layout.traits.blocks
    weight_bytes = blocks.bytes / (PANEL_ROWS * BLOCK_K) if blocks else size
    if not layout.instruction:
        rate = chip.fp64 if size == 8 else chip.fp32
        read = layout.warps * (warp_m / 4 + warp_n / 8) * warp_k * size * 16
    else:
        rate = chip.mma_16_bit * 2 / size if size < 8 else min(chip.mma_fp64, 8 * layout.instruction[0])
        read = layout.warps * (warp_m * size + warp_n * weight_bytes) * warp_k
    multiplying = tile_m * tile_n * tile_k / rate * max(1, 4 / layout.warps)
    copying = layout.warps * (layout.a.copies + layout.b.copies) * 2
    shared = (read + layout.stage_bytes) / _SHARED_BYTES_PER_CYCLE
    # Beside a packed weight, only the rows of `a` that exist are loaded, so the L2's share depends on M.
    issuing = _issuing(layout, blocks.known.instructions) if blocks else 0
    units = (multiplying, shared, copying, issuing if blocks else layout.stage_bytes / _L2_BYTES_PER_CYCLE)
    # On the CUDA cores, loads compete with arithmetic for issue slots. Outer products make the fewest.
    competing = 0.05 if layout.instruction else 0.1 if layout.outer_products else 0.3
    busy = max(units) + competing * (sum(units) - max(units)) + _BARRIER_CYCLES / 2
    blocking = any(not layout.asynchronous or operand.vector * size < 4 for operand in (layout.a, layout.b))
    stalls = _BARRIER_CYCLES + busy * (0.4 if layout.reads_ahead or layout.outer_products else 1.4) / layout.warps
    # A packed weight's stages are few and deep, so the time that DRAM takes to deliver one counts too.
    arrival = _LATENCY_CYCLES + (layout.b_bytes / chip.dram_bytes if blocks else 0)
    return Features(
        tile_m=tile_m,
        tile_n=tile_n,
        tile_k=tile_k,
        split_k=layout.wanted.split_k,
        stream_k=layout.wanted.stream_k,
        ctas_per_sm=layout.ctas_per_sm,
        in_bytes=size,
        weight_share=weight_bytes / size,  # of a plain weight's bytes
        run_bytes=tile_k * (PANEL_ROWS * weight_bytes if blocks else size),  # that a stage reads in one piece
        loading=layout.b_bytes / _L2_BYTES_PER_CYCLE if blocks else 0,  # cycles of a step, beside those for each row
        loading_row=tile_k * size / _L2_BYTES_PER_CYCLE if blocks else 0,
        out_bytes=DTYPES[layout.traits.out_dtype].bytes,
        partial_bytes=tile_m * tile_n * layout.sum_bytes,
        busy=busy,  # cycles for which one step keeps the SM's busiest unit occupied
        stalls=stalls
        + blocking
        * _LATENCY_CYCLES
        * (layout.a.copies + layout.b.copies)
        / 8,  # further cycles that a step takes when no other CTA fills them
        latency=arrival / (layout.stages - 1),  # the least time between steps
        finish=_LATENCY_CYCLES + layout.staging_bytes / _L2_BYTES_PER_CYCLE + issuing / 2,
    )


def _issuing(layout: Layout, per_pair: float) -> float:
    """Cycles to issue a step's decoding, and the multiplies and loads of fragments between."""
    warp_m, warp_n, warp_k = layout.warp_tile
    per_substep = warp_n / 4 * per_pair + warp_m / 16 * (warp_n / 8 + 1)
    return max(layout.warps, _DECODING_WARPS / layout.ctas_per_sm) * warp_k / 16 * per_substep / _DECODES_PER_CYCLE


def microseconds(target: Target, distinct_a: float, f: Features, w: Any) -> Any:
    tiles = np.ceil(w.m / f.tile_m) * np.ceil(w.n / f.tile_n) * w.batch
    steps = np.maximum(np.ceil(w.k / f.tile_k), 1)
    slots = np.where(w.sms < target.sm_count, w.sms, w.sms * f.ctas_per_sm)

    # As planning.grid cuts K: into `parts`, over the last `shared` tiles.
    left = tiles - np.floor(tiles / slots) * slots
    streamed = np.minimum(slots, np.floor(left * steps / LEAST_STREAMED_STEPS)) * f.stream_k
    pieces = np.minimum(f.split_k, steps)
    shared = np.where(streamed > left, left, np.where(pieces > 1, tiles, 0))
    parts = np.where(streamed > left, streamed, shared * pieces)

    busy = np.maximum(f.busy, f.loading + f.loading_row * np.minimum(w.m, f.tile_m))

    def cycles(units: Any, steps_each: Any) -> Any:
        per_sm = np.ceil(units / w.sms)
        together = np.maximum(np.minimum(per_sm, slots / w.sms), 1)
        step = np.maximum(busy + f.stalls / (together * together), (f.latency + f.stalls) / together)
        return per_sm * (steps_each * step + f.finish / together)

    computing = cycles(tiles - shared, steps) + cycles(parts, np.ceil(shared * steps / np.maximum(parts, 1)))
    moved = w.batch * (f.in_bytes * w.k * (distinct_a * w.m + f.weight_share * w.n) + f.out_bytes * w.m * w.n)
    moving = moved / (chip_of(target).dram_bytes * target.sm_count)
    moving *= 1 + _SHORT_READ_BYTES / f.run_bytes
    summing = (parts + shared) * f.partial_bytes * 2 / (_L2_BYTES_PER_CYCLE * w.sms) + 40 * parts / np.maximum(
        shared, 1
    )
    summing += np.minimum(parts, 1) * (2 * _LAUNCH_CYCLES + 2 * f.finish) + f.stream_k
    slower = np.maximum(computing, moving) + 0.1 * np.minimum(computing, moving)
    return (_LAUNCH_CYCLES + slower + summing) / CYCLES_PER_MICROSECOND
