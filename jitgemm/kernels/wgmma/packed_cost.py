"""Predicts the time of a config that decodes a packed weight. It is built, and fitted, as cost.py is."""

from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.family import Features
from jitgemm.kernels.wgmma import cost
from jitgemm.kernels.wgmma.cost import soft_maximum
from jitgemm.kernels.wgmma.layout import Layout
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.target import Target

# As measured at two CTAs on each of 132 SMs, which strands fewer of them than one does.
_RESIDENT_CLUSTERS_AT_TWO = {1: 264, 2: 132, 3: 79, 4: 62, 5: 47, 6: 39, 7: 32, 8: 30}


class Coefficients(NamedTuple):
    """Microseconds for each event, instruction, column or MB, but for those marked as ratios."""

    launch: float = 0.852
    launch_crowded: float = 0.529  # when the previous kernel's CTAs must leave first, so that nothing is read early
    first_stage_mb: float = 15.9
    # For one warpgroup's block.
    issue: float = 0.000872  # the SM's time for each of a thread's instructions
    issue_block: float = 0.0255  # and for those that are not decoding
    issue_column: float = 0.00102
    tensor_column: float = 0.00196
    tensor_instruction: float = 1.42e-05  # what decoding takes from the tensor cores
    tensor_weight_mb: float = 11.0
    wait: float = 0.193  # the warpgroup's own time, beside what it issues
    wait_instruction: float = 0.000179
    wait_column: float = 0.000486
    overlapped: float = 1.04  # ratio: what is left of that if decoding overlaps multiplying
    arriving_mb: float = 9.44  # one SM's port from the L2
    arriving_weight_mb: float = 13.8
    latency: float = 0.54  # of a load, spread over the stages in flight
    latency_mb: float = 3.5
    neighbour: float = 0.0688  # ratio: the risk of sharing an SM while others stand idle
    neighbour_cluster: float = 0.0268  # ratio: extra, for clusters of more than a pair
    neighbour_odd: float = 0.76  # ratio: and for those of an odd size
    # For the whole chip.
    dram_mb: float = 0.322
    dram_latency: float = 0.108
    dram_start: float = 1.5
    dram_crowded: float = 0.664
    unhidden: float = 0.00119  # ratio: how much of the shorter of decoding and reading does not overlap the other
    refetched_mb: float = 0.00389  # from the L2
    power_mflop: float = 0.00114
    # For one tile.
    store_chunk: float = 0.214
    store_mb: float = 0.459
    held_saving: float = 0.015  # ratio
    slices_mb: float = 13.0
    push: float = 0.205
    push_part: float = 0.000381
    push_again: float = 0.141  # between tiles, where a cluster's CTAs wait for each other
    push_mb: float = 20.4


FITTED = Coefficients()


def features(layout: Layout, target: Target) -> Features:
    f = cost.features(layout, target)
    if layout.ctas_per_sm == 2:
        resident = _RESIDENT_CLUSTERS_AT_TWO[layout.cluster_size] * target.sm_count // cost.H100_SMS
        f.resident_clusters = max(1, resident / 2)
    f.slices, f.consumers = layout.slices, layout.consumers * layout.blocks
    f.depth = layout.warp_tile[2] / BLOCK_K  # a warpgroup's blocks in a stage
    f.instructions, f.overlaps = layout.decoding.instructions, layout.decoding.overlaps
    f.weight_mb = 1e-6 * layout.weight_bytes
    f.slices_mb = 1e-6 * (layout.slices - 1) * layout.tile[0] * layout.tile[1] * 4
    return f


def _root_of_squares(first: Any, second: Any) -> Any:
    return np.sqrt(first * first + second * second)


def microseconds(f: Features, w: Any, sm_count: int, c: Coefficients = FITTED, in_service: bool = True) -> Any:
    f = cost.narrowed(f, w, sm_count, cost.FITTED.elastic_mixed)
    rows, columns, tiles, _, steps, capped, slots, full_waves, clusters, last_clusters = cost.waves(f, w, sm_count)
    # A turn is one block for each warpgroup. The end of K may leave a stage part empty.
    turns = np.minimum(steps * f.depth, np.where(f.split_k > 1, np.float32(np.inf), np.ceil(w.k / BLOCK_K / f.slices)))
    a_mb = f.stage_a_mb * np.maximum(np.minimum(w.m / (rows * f.span_m), 1), f.elastic)
    stage_mb, width = a_mb + f.weight_mb, f.wgmma_columns

    issue = c.issue * f.instructions + c.issue_block + c.issue_column * width
    tensor = c.tensor_column * width + in_service * cost.POWER_PER_FETCHED_MB * stage_mb / (f.depth * f.consumers)
    tensor = tensor + c.tensor_instruction * f.instructions + c.tensor_weight_mb * f.weight_mb / (f.depth * f.consumers)
    on_sm = f.consumers * soft_maximum(issue, tensor)
    on_warpgroup = c.wait + c.wait_instruction * f.instructions + c.wait_column * width
    on_warpgroup = on_warpgroup * (1 + f.overlaps * (c.overlapped - 1))
    arriving = (c.arriving_mb * a_mb + c.arriving_weight_mb * f.weight_mb) / f.depth
    in_flight = (f.stages - 1 - 0.5 * f.overlaps) * f.depth
    latency = (c.latency + c.latency_mb * stage_mb) / in_flight

    risk = c.neighbour + c.neighbour_cluster * (f.split_k > 2) + c.neighbour_odd * (f.split_k % 2) * (f.split_k > 2)

    def own_time(clusters: Any) -> Any:
        load = clusters / f.resident_clusters
        per_sm = np.ceil(load)
        per_sm += risk * (f.ctas_per_sm - per_sm) * load
        # Warpgroups queue for the SM at random, so they hide each other's waits only in part.
        working = _root_of_squares(on_sm * per_sm, on_warpgroup)
        return turns * soft_maximum(soft_maximum(working, arriving * per_sm), latency)

    store = c.store_chunk * f.chunks + c.store_mb * f.stored_mb
    finish = store + c.slices_mb * f.slices_mb
    finish = finish + c.push * (f.split_k > 1) + c.push_part * (f.split_k - 1) + c.push_mb * f.pushed_mb
    between = finish - c.held_saving * store * f.held_chunks / f.chunks + c.push_again * (f.split_k > 1)

    # The next kernel reads its weights early only if its CTAs fit beside this one's.
    share = clusters / (f.resident_clusters * f.ctas_per_sm)
    crowded = np.maximum(np.clip(4 * share - 2, 0, 1), capped)
    start = c.launch + c.launch_crowded * crowded + c.first_stage_mb * (a_mb + crowded * f.weight_mb)
    chain = start + full_waves * (own_time(slots) + between) + own_time(last_clusters) + finish

    weights_mb = w.batch * w.n * w.k * f.weight_mb / (f.span_n * f.tile_k)
    dram_mb = weights_mb + 1e-6 * w.batch * w.m * (f.in_bytes * w.k + f.out_bytes * w.n)
    refetched_mb = weights_mb * (rows - 1) + 1e-6 * w.batch * w.m * w.k * f.in_bytes * (columns - 1)
    moving = c.dram_mb * dram_mb
    # The DRAM is only as busy as the rings of all the CTAs can keep it.
    in_flight_mb = clusters * f.cluster_size * in_flight / f.depth * f.weight_mb
    moving += c.dram_latency * weights_mb / in_flight_mb + c.refetched_mb * refetched_mb
    on_chip = soft_maximum(moving, c.power_mflop * f.mflop * tiles * w.k / f.tile_k)
    on_chip = on_chip + c.dram_start + crowded * c.dram_crowded
    chain = chain * (1 + cost.FITTED.elastic_stage * f.elastic)
    time = soft_maximum(chain, on_chip) + c.unhidden * np.minimum(chain - start, moving)
    return cost.in_practice(time, f, w, clusters, sm_count, in_service)
