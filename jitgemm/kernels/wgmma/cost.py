"""Predicts a config's time on an H100, for many configs and workloads at once.

The form is physical: a stage takes as long as the slowest of the resources that it needs. The coefficients are
fitted by tools/fit_cost_model.py. Only +, -, *, / and sqrt are used, which every CPU rounds alike, so a build machine
and a server choose the same kernels.
"""

from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.elastic import Widths, cut
from jitgemm.kernels.family import Features
from jitgemm.kernels.tma import LINE_BYTES
from jitgemm.kernels.wgmma.layout import Layout
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.target import Target

# Clusters must sit inside one GPC, so large ones strand some SMs. Measured at one CTA on each of 132 SMs.
_RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
H100_SMS = 132


# Sustained work runs at the power limit, where every byte fetched slows the clock. Contenders that take short turns
# share one clock, so a fit cannot see this. It is set so that multicast gains 3% on a 128 x 256 tile.
POWER_PER_FETCHED_MB = 1.2

# A race on an idle GPU cannot see this either. It is a share of the whole time.
_LATE_CLUSTER = 0.5

# Groups are taken to differ from the expected size by up to this share, and by the luck of routing.
_GROUP_SPREAD = 0.25

# Skewed routing may make this share more tiles than expected. And while a popular expert's further tiles read its
# weight again from the L2, the DRAM stands partly idle, which costs this share of what the first tile took.
_ROUTED_SURPLUS, _REREAD = 0.15, 0.5

# What a config loses between other kernels, fitted to 250 timings of a served step at M of 1 and 32. If one wave
# fills the GPU, the next kernel's loads all begin at once and hold up the norm. The others are shares of the time.
_STEP_MOST_M, _STEP_ONE_WAVE_US = 64, 0.8
_STEP_EMPTY_ROW, _STEP_SHALLOW, _STEP_LARGE_CLUSTER, _STEP_WIDE = 0.00023, 0.011, 0.011, 0.024

_STEPS_TO_DRIFT = 48
_GATHERED_LINE_US = 0.004  # for the producers to copy 128 bytes of a token
_OVERLAPPED_LAUNCH_US = 0.9

_WITH_WIDTH = ("wgmma_columns", "mflop", "tensor_mflop", "stored_mb", "store_boxes")


class Coefficients(NamedTuple):
    """Microseconds for each event, MFLOP or MB, but for those marked as ratios."""

    launch: float = 1.51
    launch_alone: float = 0.441  # extra, under a cap, where launches do not overlap
    launch_cluster: float = 0.231  # extra for clusters, under a cap
    launch_multicast: float = 0.0231  # the cluster meets before its first load
    launch_uneven_mb: float = 2.58  # CTAs that share a TPC finish late, the more so the deeper the rings
    first_stage_mb: float = 0.475
    empty_rows: float = 0.363  # when M leaves wgmma's 64 rows part empty
    doubled_up: float = 0.705  # when some SMs get two CTAs, and the next kernel's settle unevenly
    stage: float = 0.126  # the least, for its barriers and its loads' instructions
    tensor_mflop: float = 0.153  # one SM's tensor cores
    tensor_narrow_mflop: float = 0.661  # extra, over wgmma's columns: its rows are read again by every instruction
    zero_filled_mb: float = 14.7  # what TMA makes up beyond the end of K
    drain: float = 0.0996  # a wait for the tensor cores, and the promotion after it
    factor: float = 0.00274  # reading and multiplying a pair of block scales
    factor_shared: float = 0.00174  # what that takes from the other warpgroups
    scale_span: float = 0.105  # the scale warp's copies
    latency_mb: float = 13.8  # of a load, spread over the stages in flight
    latency_multicast: float = 0.376
    latency_dram: float = 1.16
    power_mflop: float = 0.0011  # the whole chip's
    dram_mb: float = 0.291
    dram_shallow_mb: float = 0.00494  # extra, for stages that read only 128 bytes of each row
    dram_uneven_mb: float = 0.000948  # extra, when some SMs share their pair's bandwidth and others do not
    dram_doubled_up_mb: float = 0.0421
    dram_in_step_mb: float = 0.0143  # extra, when all CTAs read at one offset in K, which can favour some channels
    dram_idle_sms_mb: float = 0.0378
    unshared_mb: float = 0.117
    refetched_mb: float = 0.00315  # of a, from the L2
    refetched_split_mb: float = 0.0021  # extra, when neighbouring SMs are at different places in K
    unshared_alone: float = 0.497  # ratio: without clusters, neighbouring SMs ask for the same lines of b together
    crossbar_mb: float = 0.0689  # all that arrives in the SMs, also by multicast
    crossbar_rows_mb: float = 0.00809  # extra, when tiles in several rows fetch b, and drift apart over a long K
    crossbar_split: float = 0.253  # ratio: extra, when neighbouring SMs are at different places in K
    last_wave: float = 0.0192  # ratio: the clock does not rise in time for a part-empty last wave
    store_chunk: float = 0.129
    store_box: float = 0.00794
    store_mb: float = 16.3
    held_saving: float = 0.29  # ratio: what holding a chunk saves of the time to store it
    staged_saving: float = 0.239  # ratio: and what having a buffer for it does
    between_tiles: float = 0.187  # ratio: how much of the time between tiles the loads do not hide
    elastic_stage: float = 0.0086  # ratio: extra, of the tensor cores' time
    elastic_tile: float = 0.264  # the last chunk, which threads store
    elastic_mixed: float = 0.341  # ratio: how little narrow tiles help when they lie among wide ones in every wave
    push: float = 0.135  # split-K's exchange
    push_mb: float = 28.5  # its sums, through one SM's port
    # With constant weights, one kernel's loads run on into the next one's.
    early_launch: float = 1.86
    early_chip: float = 0.966  # ratio
    early_finish: float = 0.923  # ratio
    early_large_cluster: float = 0.238  # the next kernel's must wait until all their SMs are free
    early_shallow: float = 0.149  # ratio: a short ring is soon full
    early_one_wave: float = 0.387  # all its CTAs end at once, and leave the DRAM idle
    early_idle_mb: float = 115.0  # a part-empty last wave starts the next kernel unevenly


FITTED = Coefficients()


def resident_clusters(layout: Layout, target: Target) -> int:
    """At one CTA on each SM."""
    return max(1, _RESIDENT_CLUSTERS[layout.cluster_size] * target.sm_count // H100_SMS)


def features(layout: Layout, target: Target) -> Features:
    tile_m, tile_n, tile_k = layout.tile
    a, b, staging = layout.a, layout.b, layout.staging
    out_bytes = DTYPES[layout.traits.out_dtype].bytes
    own_bytes = layout.inbox_slot_bytes // 4 * out_bytes // (1 + layout.traits.gated)
    mflop = 1e-6 * tile_m * tile_n * tile_k * layout.size  # as 16-bit work: the rate is the same in bytes
    promotion, products = layout.promotion, layout.promotion.spans * layout.blocks
    # What a thread reads from shared memory and multiplies, for each product.
    factors = products and promotion.registers / promotion.products_at_once - layout.columns / 2
    extent = layout.tile[layout.column_axis]
    least, most, unit = layout.elastic or (extent, extent, extent)
    return Features(
        least_width=least,
        most_width=most,
        width_unit=unit,
        elastic=bool(layout.elastic),
        span_m=tile_m * layout.cluster[0],  # the cluster's tile
        span_n=tile_n * layout.cluster[1],
        tile_n=tile_n,
        tile_k=tile_k,
        split_k=layout.split_k,
        cluster_size=layout.cluster_size,
        resident_clusters=resident_clusters(layout, target),
        ctas_per_sm=layout.ctas_per_sm,
        multicast=layout.multicast,
        stages=layout.stages,
        swap_ab=layout.swap_ab,
        ragged=layout.traits.ragged,
        routed=bool(layout.traits.routing),
        gathered_lines=layout.traits.gathers * a.panels * a.lines,
        warpgroups=layout.warpgroups,
        wgmma_columns=layout.columns,
        in_bytes=layout.size,
        out_bytes=out_bytes,
        # For one stage of one CTA.
        mflop=mflop,
        tensor_mflop=mflop * max(1, 32 / layout.columns + 0.5),  # a narrow wgmma takes as long as a wider one
        drains=products and products / promotion.products_at_once,  # waits for the tensor cores, in order to promote
        factors=layout.loads_scales and products * factors,
        scale_spans=promotion.spans * layout.loads_scales,
        stage_mb=1e-6 * layout.stage_bytes,
        stage_a_mb=1e-6 * a.end,
        fetched_a_mb=1e-6 * LINE_BYTES * a.panels * a.slice_lines,
        fetched_b_mb=1e-6 * LINE_BYTES * b.panels * b.slice_lines,
        # For one tile of one CTA.
        stored_mb=1e-6 * own_bytes,
        chunks=staging.chunks,
        held_chunks=layout.held_chunks,
        staged_chunks=staging.chunks * layout.stages_whole_tile,  # all of them, if they all have a buffer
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


def soft_maximum(first: Any, second: Any) -> Any:
    larger = np.maximum(first, second)  # whose own eighth power could overflow
    return larger * _eighth_root(1 + _eighth_power(np.minimum(first, second) / np.maximum(larger, 1e-9)))


def _slots(f: Features, w: Any, sm_count: int) -> Any:
    allowed = np.minimum(np.floor(w.sms / f.cluster_size), f.resident_clusters)
    return np.maximum(np.where(w.sms < sm_count, allowed, f.resident_clusters * f.ctas_per_sm), 1)


def narrowed(f: Features, w: Any, sm_count: int, mixed: float) -> Features:
    """The features at the width that a launch gives an elastic tile: the mean of those of its busiest CTA."""
    if not f.elastic.any():
        return f
    along_m, slots = f.swap_ab, _slots(f, w, sm_count)
    ctas = np.where(along_m, f.span_m, f.span_n) / f.most_width
    strips = w.batch * np.ceil(np.where(along_m, w.n / f.span_n, w.m / f.span_m))
    widths = Widths(f.least_width, f.most_width, f.width_unit)
    count, wide_count, wide, narrow = cut(np.where(along_m, w.m, w.n), ctas, strips, slots, widths)
    wide_waves = np.ceil(wide_count * strips / slots) / np.ceil(count * strips / slots)
    width = narrow + (wide - narrow) * (wide_waves + along_m * min(mixed, 1) * (1 - wide_waves))
    # A little more than the mean, so that rounding cannot add a tile.
    span = ctas * (narrow + (wide - narrow) * wide_count / count) * (1 + 1e-6 * f.elastic)
    if f.ragged.any():  # each group's rows are shared evenly among as many tiles as the widest would take
        of_groups = np.clip(w.m / (waves(f, w, sm_count)[0] * ctas) + f.width_unit / 2, f.least_width, f.most_width)
        width, span = np.where(f.ragged, of_groups, width), np.where(f.ragged, ctas * f.most_width, span)
    spans = {"span_m": np.where(along_m, span, f.span_m), "span_n": np.where(along_m, f.span_n, span)}
    share = width / f.most_width
    of_a, of_b = np.where(along_m, share, 1), np.where(along_m, 1, share)
    changed = {name: getattr(f, name) * share for name in _WITH_WIDTH} | spans
    changed |= {name: getattr(f, name) * of_a for name in ("stage_a_mb", "fetched_a_mb")}
    # Exact for a fixed tile, whose estimate must not depend on whether it is made beside elastic ones.
    changed["stage_mb"] = f.stage_mb - (1 - share) * np.where(along_m, f.stage_a_mb, f.stage_mb - f.stage_a_mb)
    changed["fetched_b_mb"] = f.fetched_b_mb * of_b
    return Features(**vars(f) | changed)


def waves(f: Features, w: Any, sm_count: int) -> tuple[Any, ...]:
    """How the tiles and their steps fall on the clusters that can run at once."""
    rows, columns = np.ceil(w.m / f.span_m), np.ceil(w.n / f.span_n)
    if f.routed.any():  # as likely to be even, but for the luck of routing, as to be spread exponentially
        spread = np.minimum(np.sqrt(w.m), w.m - 0.5)
        even = sum(np.ceil((w.m + spread * step) / f.span_m) for step in (-1.4, -0.7, -0.2, 0.2, 0.7, 1.4)) / 6
        rows = np.where(w.m > 1, (np.maximum(even, 1) + soft_maximum(w.m / f.span_m + 0.5, np.float32(1))) / 2, rows)
    elif f.ragged.any():
        spread = np.minimum(_GROUP_SPREAD * w.m + np.sqrt(w.m), w.m - 0.5) * f.ragged
        rows = sum(np.ceil((w.m + spread * step) / f.span_m) for step in (-1, -0.6, -0.2, 0.2, 0.6, 1)) / 6
    tiles = rows * columns * w.batch
    whole_steps = np.ceil(w.k / f.tile_k)
    steps = np.ceil(whole_steps / f.split_k)
    capped, slots = np.minimum(sm_count - w.sms, 1), _slots(f, w, sm_count)
    full_waves = np.ceil(tiles / slots) - 1
    if f.ragged.any():  # nobody knows how full the last wave will be, unless each group is one row
        spills = f.ragged * (tiles * (1 + _ROUTED_SURPLUS * f.routed) > slots) * (w.m - 1)
        full_waves = np.where(spills > 0, tiles / slots - 0.5, full_waves)
    clusters, last_clusters = np.minimum(tiles, slots), np.maximum(tiles - full_waves * slots, 1)
    return rows, columns, tiles, whole_steps, steps, capped, slots, full_waves, clusters, last_clusters


def in_practice(time: Any, f: Features, w: Any, clusters: Any, sm_count: int, in_service: bool) -> Any:
    """The kernel that a cap makes room for breaks up the GPCs further. A cluster that then finds no place runs late."""
    placed = f.resident_clusters - np.ceil((sm_count - w.sms) / f.cluster_size)
    time = time * (1 + in_service * _LATE_CLUSTER * np.minimum(sm_count - w.sms, 1) * (clusters > placed))
    return np.where(w.sms < f.cluster_size, np.float32(np.inf), time)


def quantising(f: Features, w: Any, is_gated: bool) -> Any:
    """The launch that quantises a result, for the configs whose epilogue cannot. It reads two bytes and writes one."""
    moved_mb = 3e-6 * w.batch * w.m * w.n / (1 + is_gated)
    return (1 - f.quantizes) * (_OVERLAPPED_LAUNCH_US + FITTED.dram_mb * moved_mb)


def microseconds(
    f: Features,
    w: Any,
    sm_count: int,
    c: Coefficients = FITTED,
    in_service: bool = True,
    distinct_a: Any = 1,
    fetching: Any = None,
) -> Any:
    """`f` holds columns of features and `w` is a `Workload` of rows, or any arrays that broadcast.

    Without `in_service`, this leaves out what a race cannot see. For a convolution, `distinct_a` is the share of `a`
    that is in memory, and `fetching` the time that an SM's TMA takes over a stage.
    """
    f = narrowed(f, w, sm_count, c.elastic_mixed)
    rows, columns, tiles, whole_steps, steps, capped, slots, full_waves, clusters, last_clusters = waves(f, w, sm_count)
    doubled_up = np.minimum(np.ceil(clusters / f.resident_clusters) - 1, 1)
    splits = np.minimum(f.split_k - 1, 1)
    ctas, sm_pairs = clusters * f.cluster_size, sm_count / 2
    uneven = np.ceil(ctas / sm_pairs) * sm_pairs / np.maximum(ctas, sm_pairs) - 1
    empty_rows = np.maximum(1 - w.m / (rows * f.span_m), 0)

    # Bytes for one stage of one CTA: what arrives, its share of what leaves DRAM, and what it fetches with others.
    # Empty rows are trimmed, but in an elastic operand they are filled with zeros, which is slow.
    stage_mb = f.stage_mb + f.stage_a_mb * empty_rows * (2 * f.elastic * f.swap_ab - 1)
    dram_mb = 1e-6 * w.batch * (f.in_bytes * (w.k * (distinct_a * w.m + w.n)) + f.out_bytes * (w.m * w.n))
    dram_mb = dram_mb / (tiles * f.cluster_size * np.maximum(steps, 1))
    if f.routed.any():
        dram_mb *= 1 + _REREAD * np.minimum(rows - 1, _ROUTED_SURPLUS)
    share_of_a = w.m / (w.m + w.n)
    unshared_b_mb = f.fetched_b_mb * np.where(f.cluster_size == 1, c.unshared_alone, 1).astype(rows.dtype)
    unshared_mb = f.fetched_a_mb * share_of_a * (1 - 1 / columns) + unshared_b_mb * (1 - share_of_a) * (1 - 1 / rows)

    # What that stage costs its SM, its CTA, and the whole chip.
    tensor = (
        c.tensor_mflop * (1 + c.elastic_stage * f.elastic) * f.tensor_mflop
        + c.tensor_narrow_mflop * f.mflop / f.wgmma_columns
    )
    throttled = in_service * POWER_PER_FETCHED_MB * (f.fetched_a_mb + f.fetched_b_mb)
    tensor = tensor + throttled
    on_sm = _eighth_power(tensor) + _eighth_power(c.stage)
    if f.gathered_lines.any():
        fetching = _GATHERED_LINE_US * f.gathered_lines * (1 - empty_rows)
    if fetching is not None:
        on_sm = on_sm + _eighth_power(fetching)
    latency = c.latency_mb * stage_mb + c.latency_multicast * f.multicast + c.latency_dram / f.stage_mb * dram_mb
    on_cta = _eighth_power(latency / (f.stages - 1))
    if f.drains.any():  # a warpgroup multiplies, waits and promotes in turn; only the others can fill the gap
        promoting = c.drain * f.drains + c.factor * f.factors
        on_cta = on_cta + _eighth_power(tensor / f.warpgroups + promoting) * np.minimum(f.drains, 1)
        unhidden = c.factor_shared * f.factors * f.warpgroups
        on_sm = on_sm + _eighth_power(tensor + unhidden) - _eighth_power(tensor)
        on_cta += _eighth_power(c.scale_span * f.scale_spans)
    per_dram_mb = c.dram_mb + c.dram_shallow_mb * 128 / (f.tile_k * f.in_bytes) + c.dram_in_step_mb / f.split_k
    per_dram_mb = per_dram_mb + (c.dram_uneven_mb + c.dram_doubled_up_mb * doubled_up) * uneven
    per_dram_mb += c.dram_idle_sms_mb * (1 - ctas / (sm_count * f.ctas_per_sm))
    refetched_mb = f.fetched_a_mb * (1 - empty_rows) * (1 - 1 / columns)
    dram = per_dram_mb * dram_mb + c.unshared_mb * unshared_mb
    dram += (c.refetched_mb + c.refetched_split_mb * splits) * refetched_mb
    crossbar = c.crossbar_mb + c.crossbar_rows_mb * (1 - 1 / rows) * steps / (steps + _STEPS_TO_DRIFT)
    crossbar = crossbar * (1 + c.crossbar_split * splits) * stage_mb * (sm_count / w.sms)
    power = c.power_mflop * f.mflop + throttled / H100_SMS
    on_chip = steps * f.cluster_size * soft_maximum(soft_maximum(power, dram), crossbar)

    # What a tile costs beyond its stages.
    store = c.store_chunk * f.chunks + c.store_box * f.store_boxes + c.store_mb * f.stored_mb
    push = c.push * splits + c.push_mb * f.pushed_mb
    finish = store + push + c.elastic_tile * f.elastic + c.zero_filled_mb * stage_mb * (whole_steps - w.k / f.tile_k)
    between = finish - store * (c.held_saving * f.held_chunks + c.staged_saving * f.staged_chunks) / f.chunks

    def own_time(clusters: Any) -> Any:
        per_sm = np.ceil(clusters / f.resident_clusters)
        return steps * _eighth_root(on_sm * _eighth_power(per_sm) + on_cta)

    full_wave, last_wave = own_time(slots) + between, own_time(last_clusters)
    last_wave = last_wave * (1 + c.last_wave * np.minimum(full_waves, 1))
    start = c.launch + c.launch_multicast * f.multicast + c.first_stage_mb * stage_mb + c.doubled_up * doubled_up
    start += capped * (c.launch_alone + c.launch_cluster * np.minimum(f.cluster_size - 1, 1))
    start += (1 - capped) * uneven * c.launch_uneven_mb * stage_mb * f.stages
    time = start + full_waves * (soft_maximum(full_wave, on_chip * slots) + c.between_tiles * between)
    time += soft_maximum(last_wave, on_chip * last_clusters) + finish

    if np.any(w.constant_b):
        early = soft_maximum(c.early_launch + full_waves * full_wave + last_wave, c.early_chip * on_chip * tiles)
        idle_mb = (1 - last_clusters / slots) * (f.stage_mb - f.stage_a_mb) * 128 / (f.tile_k * f.in_bytes)
        early += np.where(full_waves > 0, c.early_idle_mb * idle_mb, c.early_one_wave)
        early += c.early_large_cluster * (f.cluster_size > 4) + c.early_shallow / f.stages * early
        if np.any(w.in_step):
            share = _STEP_EMPTY_ROW * f.swap_ab * (rows * f.span_m - w.m) + _STEP_WIDE * (f.tile_n > 64)
            share += _STEP_SHALLOW * (f.tile_k * f.in_bytes <= LINE_BYTES) + _STEP_LARGE_CLUSTER * (f.split_k > 2)
            one_wave = _STEP_ONE_WAVE_US * (full_waves == 0) * (4 * ctas > 3 * sm_count)
            early += w.in_step * (w.m <= _STEP_MOST_M) * (share * early + one_wave)
        time = np.where(w.constant_b, early + c.early_finish * finish, time)
    time += c.empty_rows * empty_rows * (1 - f.swap_ab)
    return in_practice(time, f, w, clusters, sm_count, in_service)
