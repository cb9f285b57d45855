"""Ranks tcgen05 configs by counting an SM's cycles. Every rate is nominal or a guess: nothing here was measured.

As in the other models, only operations that every CPU rounds alike are used.
"""

from typing import Any

import numpy as np

from jitgemm.kernels.family import Features
from jitgemm.kernels.tcgen05.descriptors import ELEMENT_BYTES
from jitgemm.kernels.tcgen05.layout import ROWS, Layout
from jitgemm.spec.formats import DTYPES

_CYCLES_PER_MICROSECOND = 1800

# Bytes in each cycle, for one SM.
_SHARED_RATE = 128
_LOAD_RATE = 56
_STORE_RATE = 32
_DRAM_RATE = 25

# Cycles.
_LAUNCH = 4000
_PAIR_LAUNCH = 600  # its four meetings
_LATENCY = 1200
_STAGE = 30
_CHUNK = 100


def features(layout: Layout) -> Features:
    return Features(
        span_m=layout.tile[0] * layout.cluster[0],  # the cluster's tile
        span_n=layout.tile[1] * layout.cluster[1],
        tile_k=layout.tile[2],
        ctas=layout.cluster_size,
        swap_ab=layout.swap_ab,
        column_unit=layout.column_unit,
        cycles_per_column=layout.cycles_per_column,
        stages=layout.stages,
        stage_bytes=layout.stage_bytes,
        out_bytes=DTYPES[layout.traits.out_dtype].bytes,
        chunk_width=layout.staging.width,
    )


def microseconds(f: Features, w: Any, sm_count: int) -> Any:
    along_m, along_n = np.ceil(w.m / f.span_m), np.ceil(w.n / f.span_n)
    slots = np.floor(w.sms / f.ctas)
    waves = np.ceil(along_m * along_n * w.batch / np.maximum(slots, 1))

    # The last tile's MMAs are narrowed, so this is an average. Its loads are not.
    extent, tiles_across = np.where(f.swap_ab, w.m, w.n), np.where(f.swap_ab, along_m, along_n)
    columns = np.ceil(extent / f.column_unit) * f.column_unit / tiles_across
    reading = (ROWS + columns / f.ctas) * f.tile_k * ELEMENT_BYTES / _SHARED_RATE
    loading = np.maximum(f.stage_bytes / _LOAD_RATE, _LATENCY / (f.stages - 1))
    multiplying = np.maximum(columns * f.cycles_per_column, reading)
    summing = np.ceil(w.k / f.tile_k) * (_STAGE + _overlapped(multiplying, loading))
    storing = columns * (ROWS * f.out_bytes / _STORE_RATE + _CHUNK / f.chunk_width)

    # With two accumulators, one tile is stored while the next is summed.
    computing = summing + (waves - 1) * _overlapped(summing, storing) + storing
    moved = w.batch * (ELEMENT_BYTES * w.k * (w.m + w.n) + f.out_bytes * w.m * w.n)
    cycles = _LAUNCH + _PAIR_LAUNCH * (f.ctas - 1) + _overlapped(computing, moved / (_DRAM_RATE * sm_count))
    return np.where(slots < 1, np.float32(np.inf), cycles / _CYCLES_PER_MICROSECOND)


def _overlapped(first: Any, second: Any) -> Any:
    return np.maximum(first, second) + 0.1 * np.minimum(first, second)
