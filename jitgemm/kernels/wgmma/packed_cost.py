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

    launch: float = 0.861
    launch_crowded: float = 0.581  # when the previous kernel's CTAs must leave first, so that nothing is read early
    first_stage_mb: float = 15.4
    # For one warpgroup's block.
    issue: float = 0.000701  # the SM's time for each of a thread's instructions
    issue_block: float = 0.0486  # and for those that are not decoding
    issue_column: float = 0.000996
    tensor_column: float = 0.0019
    tensor_instruction: float = 4.01e-05  # what decoding takes from the tensor cores
    tensor_weight_mb: float = 11.4
    wait: float = 0.211  # the warpgroup's own time, beside what it issues
    wait_instruction: float = 4.4e-05
    wait_column: float = 0.000557
    overlapped: float = 1.02  # ratio: what is left of that if decoding overlaps multiplying
    arriving_mb: float = 9.3  # one SM's port from the L2
    arriving_weight_mb: float = 14.0
    latency: float = 0.534  # of a load, spread over the stages in flight
    latency_mb: float = 3.57
    neighbour: float = 0.0726  # ratio: the risk of sharing an SM while others stand idle
    neighbour_cluster: float = 0.0296  # ratio: extra, for clusters of more than a pair
    neighbour_odd: float = 0.762  # ratio: and for those of an odd size
    # For the whole chip.
    dram_mb: float = 0.323
    dram_latency: float = 0.11
    dram_start: float = 1.48
    dram_crowded: float = 0.63
    unhidden: float = 0.000934  # ratio: how much of the shorter of decoding and reading does not overlap the other
    refetched_mb: float = 0.00318  # from the L2
    power_mflop: float = 0.00114
    # For one tile.
    store_chunk: float = 0.224
    store_mb: float = 0.445
    held_saving: float = 0.0148  # ratio
    slices_mb: float = 13.3
    push: float = 0.213
    push_part: float = 0.000348
    push_again: float = 0.122  # between tiles, where a cluster's CTAs wait for each other
    push_mb: float = 20.1


FITTED = Coefficients()


def features(layout: Layout, target: Target) -> Features:
    f = cost.features(layout, target)
    if layout.ctas_per_sm == 2:
        f.resident_clusters = max(1, _RESIDENT_CLUSTERS_AT_TWO[layout.cluster_size] * target.sm_count // 132 / 2)
    f.slices, f.consumers = layout.slices, layout.consumers * layout.blocks
    f.depth = layout.warp_tile[2] / BLOCK_K  # a warpgroup's blocks in a stage
    f.instructions, f.overlaps = layout.decoding.instructions, layout.decoding.overlaps
    f.weight_mb = 1e-6 * layout.weight_bytes
    f.slices_mb = 1e-6 * (layout.slices - 1) * layout.tile[0] * layout.tile[1] * 4
    return f


def _root_of_squares(first: Any, second: Any) -> Any:
    return np.sqrt(first * first + second * second)


def microseconds(f: Features, w: Any, sm_count: int, c: Coefficients = FITTED, in_service: bool = True) -> Any:
    rows, columns, tiles, _, steps, capped, slots, full_waves, clusters, last_clusters = cost.waves(f, w, sm_count)
    # A turn is one block for each warpgroup. The end of K may leave a stage part empty.
    turns = np.minimum(steps * f.depth, np.where(f.split_k > 1, np.float32(np.inf), np.ceil(w.k / BLOCK_K / f.slices)))
    a_mb = f.stage_a_mb * np.minimum(w.m / (rows * f.span_m), 1)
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
    time = soft_maximum(chain, on_chip) + c.unhidden * np.minimum(chain - start, moving)
    return cost.in_practice(time, f, w, clusters, sm_count, in_service)
