"""Predicts a config's time on an H100, for many configs and workloads at once.

The form is physical: a stage takes as long as the slowest of the resources that it needs. The coefficients are
fitted by tools/fit_cost_model.py. Only +, -, *, / and sqrt are used, which every CPU rounds alike, so a build machine
and a server choose the same kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitgemm.kernels.family import Workload
from jitgemm.kernels.wgmma.layout import LINE_BYTES, Layout
from jitgemm.spec.config import Config
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.target import Target

if TYPE_CHECKING:
    from jitgemm.kernels.family import Floats

# Clusters must sit inside one GPC, so large ones strand some SMs. Measured on 132 SMs, by cluster size.
_RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
_H100_SMS = 132


class Coefficients(NamedTuple):
    """Microseconds: for each event, each MFLOP or each MB."""

    launch: float = 2.5
    launch_alone: float = 0.4  # a CTA that fills its SM cannot start until the previous kernel's has left
    launch_multicast: float = 0.3
    tensor_mflop: float = 0.135  # one SM's tensor cores
    shared_mb: float = 4.4  # one SM's shared memory, read by wgmma
    arriving_mb: float = 8.0  # one SM's port from the L2
    lone_warpgroup: float = 0.02  # per stage, with no second warpgroup to cover its waits
    issue: float = 0.03  # per TMA box
    latency: float = 0.6  # of a load, shared among the stages in flight
    latency_mb: float = 5.0
    latency_multicast: float = 0.2
    l2_mb: float = 0.15  # the whole chip's
    power_mflop: float = 0.0011  # at the power limit, every FLOP and byte slows the clock
    power_padding_mflop: float = 0.0005
    power_l2_mb: float = 0.02
    power_shared_mb: float = 0.002
    power_dram_mb: float = 0.05
    dram_mb: float = 0.325
    dram_crowding: float = 0.002  # per MB in flight: too many requests at once cost row-buffer hits
    dram_shallow: float = 0.01  # for stages that read only 128 bytes of each row
    tile: float = 0.2
    store_mb: float = 15.0
    store_chunk: float = 0.03
    store_box: float = 0.01
    reduce: float = 0.4
    reduce_mb: float = 15.0
    reduce_part: float = 0.03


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
    groups: Any
    stages: Any
    boxes: Any
    mflop: Any  # these five are for one stage of one CTA
    tensor_mflop: Any  # a narrow wgmma takes as long as a wider one
    shared_mb: Any
    stage_mb: Any
    fetched_mb: Any
    out_bytes: Any
    stored_mb: Any  # these four are for one tile of one CTA
    chunks: Any
    store_boxes: Any
    pushed_mb: Any

    @classmethod
    def of(cls, layout: Layout, target: Target) -> Features:
        tile_m, tile_n, tile_k = layout.tile
        a, b, staging = layout.a, layout.b, layout.staging
        instructions = layout.groups * layout.blocks * tile_k // 16
        out_bytes = DTYPES[layout.traits.out_dtype].bytes
        own_bytes = layout.inbox_slot_bytes // 4 * out_bytes
        return cls(
            tile_m * layout.cluster[0],
            tile_n * layout.cluster[1],
            tile_k,
            layout.split_k,
            layout.cluster_size,
            max(1, _RESIDENT_CLUSTERS[layout.cluster_size] * target.sm_count // _H100_SMS),
            layout.ctas_per_sm,
            layout.multicast,
            layout.groups,
            layout.stages,
            a.panels * a.slice_lines // a.box_lines + b.panels * b.slice_lines // b.box_lines,
            2e-6 * tile_m * tile_n * tile_k,
            2e-6 * instructions * 64 * 16 * max(layout.columns, 32 + layout.columns / 2),
            1e-6 * (instructions * 32 * (64 + layout.columns) + layout.stage_bytes),
            1e-6 * layout.stage_bytes,
            1e-6 * LINE_BYTES * (a.panels * a.slice_lines + b.panels * b.slice_lines),
            out_bytes,
            1e-6 * own_bytes,
            staging.chunks,
            own_bytes / (staging.box_lines * staging.line_bytes),
            1e-6 * (layout.split_k - 1) * layout.inbox_slot_bytes,
        )


def _slowest(*times: Any) -> Any:
    """A soft maximum (the 8-norm), since two resources that are both nearly busy do not overlap perfectly."""
    total = sum(np.square(np.square(np.square(time))) for time in times)
    return np.sqrt(np.sqrt(np.sqrt(total)))


def microseconds(f: Features, w: Any, sm_count: int, c: Coefficients = FITTED) -> Any:
    """`f` holds columns of features and `w` a `Workload` of rows, or any arrays that broadcast."""
    rows, columns = np.ceil(w.m / f.span_m), np.ceil(w.n / f.span_n)
    tiles = rows * columns * w.batch
    steps = np.ceil(np.ceil(w.k / f.tile_k) / f.split_k)
    capped = w.sms < sm_count
    allowed = np.floor(w.sms / f.cluster_size)
    slots = np.where(capped, np.clip(allowed, 1, f.resident_clusters), f.resident_clusters * f.ctas_per_sm)
    full_waves = np.ceil(tiles / slots) - 1

    # What one stage costs its SM, its CTA, and the whole chip.
    on_sm = _slowest(c.tensor_mflop * f.tensor_mflop, c.shared_mb * f.shared_mb, c.arriving_mb * f.stage_mb)
    on_sm = on_sm + c.lone_warpgroup * (f.groups == 1).astype(np.float32)
    latency = c.latency + c.latency_mb * f.stage_mb + c.latency_multicast * f.multicast
    on_cta = _slowest(latency / (f.stages - 1), c.issue * f.boxes)
    filled = w.m * w.n / (rows * columns * (f.span_m * f.span_n))
    unique_mb = 1e-6 * w.batch * (2 * w.k * (w.m + w.n) + f.out_bytes * (w.m * w.n))
    dram_mb = unique_mb / (tiles * f.cluster_size * np.maximum(steps, 1))
    power = (
        f.mflop * (c.power_padding_mflop + (c.power_mflop - c.power_padding_mflop) * filled)
        + (c.power_l2_mb * f.fetched_mb + c.power_shared_mb * f.shared_mb)
        + c.power_dram_mb * dram_mb
    )
    in_flight_mb = f.stages * f.stage_mb * f.cluster_size * np.minimum(tiles, slots)
    dram = dram_mb * (c.dram_mb + c.dram_shallow * (64 / f.tile_k) + c.dram_crowding * 0.1 * in_flight_mb)
    on_chip = _slowest(c.l2_mb * f.fetched_mb, power, dram) * f.cluster_size

    finish = c.tile + c.store_mb * f.stored_mb + c.store_chunk * f.chunks + c.store_box * f.store_boxes
    finish = (
        finish + np.minimum(f.split_k - 1, 1) * c.reduce + c.reduce_mb * f.pushed_mb + c.reduce_part * (f.split_k - 1)
    )

    def wave(clusters: Any) -> Any:
        return steps * _slowest(on_sm * np.ceil(clusters / f.resident_clusters), on_cta, on_chip * clusters) + finish

    start = c.launch + c.launch_alone * (2 - f.ctas_per_sm) + c.launch_multicast * f.multicast
    time = start + full_waves * wave(slots) + wave(tiles - full_waves * slots)
    return np.where(allowed < 1, np.float32(np.inf), time)


class CostedMenu:
    def __init__(self, layouts: Sequence[Layout], target: Target, table: Floats | None = None) -> None:
        self._layouts, self._target = layouts, target
        rows = [Features.of(layout, target) for layout in layouts] if table is None else table
        self._table = np.asarray(rows, np.float32)
        self._features = Features(*self._table.T.copy()[:, :, None])

    @functools.cached_property
    def configs(self) -> list[Config]:
        return [layout.config for layout in self._layouts]

    def microseconds(self, workloads: Sequence[Workload]) -> Floats:
        columns = Workload(*np.array(workloads, np.float32).T.copy())
        times: Floats = microseconds(self._features, columns, self._target.sm_count)
        return times

    def subset(self, indices: Sequence[int]) -> CostedMenu:
        return CostedMenu([self._layouts[index] for index in indices], self._target, self._table[list(indices)])
