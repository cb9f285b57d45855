"""Predicts a config's time on an H100, for many configs and workloads at once.

The form is physical: a stage takes as long as the slowest of the resources that it needs. The coefficients are
fitted by tools/fit_cost_model.py. Only +, -, *, / and sqrt are used, which every CPU rounds alike, so a build machine
and a server choose the same kernels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.wgmma.layout import LINE_BYTES, Layout
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.target import Target

# Clusters must sit inside one GPC, so large ones strand some SMs. Measured on 132 SMs, by cluster size.
_RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
_H100_SMS = 132


# Sustained work runs at the power limit, where every byte moved slows the clock. Contenders that take short turns
# share one clock, so a fit cannot see this; it is set to break ties.
_POWER_PER_FETCHED_MB = 0.008


class Coefficients(NamedTuple):
    """Microseconds for each event, MFLOP or MB, but for those marked as ratios."""

    launch: float = 1.46
    first_stage_mb: float = 14.3
    doubled_up: float = 0.384  # when some SMs get two CTAs, and the next kernel's settle unevenly
    stage: float = 0.0622  # its barriers
    tensor_mflop: float = 0.145  # one SM's tensor cores
    arriving_mb: float = 4.15  # one SM's port from the L2
    arriving_unshared_mb: float = 8.31  # extra, for lines that another cluster is also fetching from DRAM
    neighbour: float = 0.254  # ratio: the risk of sharing an SM while others stand idle
    latency_mb: float = 21.2  # of a load, spread over the stages in flight
    latency_multicast: float = 0.243
    latency_dram: float = 0.88
    power_mflop: float = 0.00104  # the whole chip's
    dram_mb: float = 0.318
    dram_shallow_mb: float = 0.0122  # extra, for stages that read only 128 bytes of each row
    dram_uneven_mb: float = 0.0279  # extra, when some SMs share their pair's bandwidth and others do not
    dram_doubled_up_mb: float = 0.0208
    unshared_mb: float = 0.0769
    unshared_alone: float = 0.21  # ratio: without clusters, neighbouring SMs ask for the same lines of b together
    store_chunk: float = 0.0782
    store_box: float = 0.0168
    store_mb: float = 19.5
    push_mb: float = 21.5  # split-K sums, through one SM's port


FITTED = Coefficients()


class Features(NamedTuple):
    """Facts about one config, or a column of them for many."""

    span_m: Any  # the cluster's tile
    span_n: Any
    tile_k: Any
    split_k: Any
    cluster_size: Any
    resident_clusters: Any  # at one CTA per SM
    ctas_per_sm: Any
    multicast: Any
    stages: Any
    in_bytes: Any
    out_bytes: Any
    # For one stage of one CTA.
    mflop: Any
    tensor_mflop: Any  # a narrow wgmma takes as long as a wider one
    stage_mb: Any
    fetched_a_mb: Any
    fetched_b_mb: Any
    # For one tile of one CTA.
    stored_mb: Any
    chunks: Any
    store_boxes: Any
    pushed_mb: Any

    @classmethod
    def of(cls, layout: Layout, target: Target) -> Features:
        tile_m, tile_n, tile_k = layout.tile
        a, b, staging = layout.a, layout.b, layout.staging
        out_bytes = DTYPES[layout.traits.out_dtype].bytes
        own_bytes = layout.inbox_slot_bytes // 4 * out_bytes
        mflop = 1e-6 * tile_m * tile_n * tile_k * layout.size  # as 16-bit work: the rate is the same in bytes
        return cls(
            span_m=tile_m * layout.cluster[0],
            span_n=tile_n * layout.cluster[1],
            tile_k=tile_k,
            split_k=layout.split_k,
            cluster_size=layout.cluster_size,
            resident_clusters=max(1, _RESIDENT_CLUSTERS[layout.cluster_size] * target.sm_count // _H100_SMS),
            ctas_per_sm=layout.ctas_per_sm,
            multicast=layout.multicast,
            stages=layout.stages,
            in_bytes=layout.size,
            out_bytes=out_bytes,
            mflop=mflop,
            tensor_mflop=mflop * max(1, 32 / layout.columns + 0.5),
            stage_mb=1e-6 * layout.stage_bytes,
            fetched_a_mb=1e-6 * LINE_BYTES * a.panels * a.slice_lines,
            fetched_b_mb=1e-6 * LINE_BYTES * b.panels * b.slice_lines,
            stored_mb=1e-6 * own_bytes,
            chunks=staging.chunks,
            store_boxes=own_bytes / (staging.box_lines * staging.line_bytes),
            pushed_mb=1e-6 * (layout.split_k - 1) * layout.inbox_slot_bytes,
        )


def _eighth_power(time: Any) -> Any:
    time = time * time
    time *= time
    time *= time
    return time


def _eighth_root(total: Any) -> Any:
    """Of summed eighth powers, this is a soft maximum: resources that are both nearly busy do not overlap perfectly."""
    return np.sqrt(np.sqrt(np.sqrt(total)))


def microseconds(f: Features, w: Any, sm_count: int, c: Coefficients = FITTED) -> Any:
    """`f` holds columns of features and `w` is a `Workload` of rows, or any arrays that broadcast."""
    rows, columns = np.ceil(w.m / f.span_m), np.ceil(w.n / f.span_n)
    tiles = rows * columns * w.batch
    steps = np.ceil(np.ceil(w.k / f.tile_k) / f.split_k)
    allowed = np.floor(w.sms / f.cluster_size)
    slots = np.where(w.sms < sm_count, np.minimum(allowed, f.resident_clusters), f.resident_clusters * f.ctas_per_sm)
    slots = np.maximum(slots, 1)
    full_waves = np.ceil(tiles / slots) - 1
    clusters = np.minimum(tiles, slots)
    doubled_up = np.minimum(np.ceil(clusters / f.resident_clusters) - 1, 1)
    ctas, sm_pairs = clusters * f.cluster_size, sm_count / 2
    uneven = np.ceil(ctas / sm_pairs) * sm_pairs / np.maximum(ctas, sm_pairs) - 1

    # Bytes for one stage of one CTA: its share of what leaves DRAM, and what it fetches of that along with others.
    dram_mb = 1e-6 * w.batch * (f.in_bytes * (w.k * (w.m + w.n)) + f.out_bytes * (w.m * w.n))
    dram_mb = dram_mb / (tiles * f.cluster_size * np.maximum(steps, 1))
    share_of_a = w.m / (w.m + w.n)
    unshared_b_mb = f.fetched_b_mb * np.where(f.cluster_size == 1, c.unshared_alone, 1).astype(rows.dtype)
    unshared_mb = f.fetched_a_mb * share_of_a * (1 - 1 / columns) + unshared_b_mb * (1 - share_of_a) * (1 - 1 / rows)

    # What that stage costs its SM, its CTA, and the whole chip.
    arriving = c.stage + c.arriving_mb * f.stage_mb + c.arriving_unshared_mb * unshared_mb
    on_sm = _eighth_power(c.tensor_mflop * f.tensor_mflop) + _eighth_power(arriving)
    latency = (c.latency_mb * f.stage_mb + c.latency_multicast * f.multicast) / (f.stages - 1)
    on_cta = _eighth_power(latency + c.latency_dram / (f.stage_mb * (f.stages - 1)) * dram_mb)
    power = c.power_mflop * f.mflop + _POWER_PER_FETCHED_MB * (f.fetched_a_mb + f.fetched_b_mb)
    per_dram_mb = c.dram_mb + c.dram_shallow_mb * 128 / (f.tile_k * f.in_bytes) + c.dram_uneven_mb * uneven
    dram = (per_dram_mb + c.dram_doubled_up_mb * doubled_up * uneven) * dram_mb + c.unshared_mb * unshared_mb
    on_chip = _eighth_power(power * f.cluster_size) + _eighth_power(dram * f.cluster_size)

    finish = c.store_chunk * f.chunks + c.store_box * f.store_boxes + c.store_mb * f.stored_mb + c.push_mb * f.pushed_mb

    def wave(clusters: Any) -> Any:
        load = clusters / f.resident_clusters
        per_sm = np.ceil(load)
        per_sm += c.neighbour * (f.ctas_per_sm - per_sm) * load
        return steps * _eighth_root(on_sm * _eighth_power(per_sm) + on_cta + on_chip * _eighth_power(clusters))

    start = c.launch + c.first_stage_mb * f.stage_mb + finish
    time = start + c.doubled_up * doubled_up
    time = time + full_waves * (wave(slots) + finish) + wave(np.maximum(tiles - full_waves * slots, 1))
    return np.where(allowed < 1, np.float32(np.inf), time)
