"""Small networks that correct the cost model's estimates for dense GEMMs on an H100: one for 16 bits, one for FP8.

Beyond a few rows, dozens of configs come within a few percent by the physical model. Their real order hangs on how the
L2 merges requests and how clusters fall on the GPCs, which no formula that was tried could capture. The networks'
weights are fitted by tools/fit_correction.py.

They compute in whole numbers that fp32 holds exactly, so every CPU and every order of summing gives the same result.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitgemm.kernels.family import Features, Floats, Workload, rows_of
from jitgemm.kernels.wgmma import cost
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

Layers = list[Floats]  # each is [inputs + 1, outputs], with the biases last

ONE = 256  # in inputs, weights and activations
MOST_ACTIVATION = 8
GAIN = 0.125  # of the network's output, as a share of the time
LEAST, MOST = 0.93, 1.25  # of the factor

# What the networks were fitted to.
LEAST_SIDE, FEWEST_SMS = 256, 96

_POINTS_AT_ONCE = 4096  # which bounds the memory when a range of M is warmed
_ROWS_FOR_ONE_THREAD = 64  # BLAS shares out a larger product, and its threads would then spin


class Network(NamedTuple):
    name: str
    fewest_rows: int

    @property
    def path(self) -> Path:
        return Path(__file__).with_name("networks") / f"{self.name}.json"


NETWORKS = SIXTEEN_BIT, FP8 = Network("16-bit", 129), Network("fp8", 65)


def network_for(traits: Traits, target: Target) -> Network | None:
    """The one whose races were like such problems."""
    is_dense = not (traits.b_format or traits.grouping or traits.window or traits.quantize_out)
    is_usual = DTYPES[traits.out_dtype].bytes == 2 and traits.layout_a == "row" and target.sm_count == cost.H100_SMS
    size = DTYPES[traits.dtype].bytes
    return {(2, False): SIXTEEN_BIT, (1, True): FP8}.get((size, traits.promotes)) if is_dense and is_usual else None


def may_win(times: Floats) -> Any:
    """Whether some factors could make each config the fastest."""
    return times < times.min(axis=0) * np.float32(MOST / LEAST)


def corrected(network: Network, columns: Features, w: Any, times: Floats) -> Floats:
    """`times` is [config, workload]. Only the configs that may win are worth the network's time."""
    is_large = (w.m >= network.fewest_rows) & (np.minimum(w.n, w.k) >= LEAST_SIDE)
    is_known = is_large & (w.batch == 1) & (w.sms >= FEWEST_SMS)
    points, table = np.argwhere(may_win(times) & is_known), np.array(w)
    for start in range(0, len(points), _POINTS_AT_ONCE):
        configs, workloads = points[start : start + _POINTS_AT_ONCE].T
        values = inputs(rows_of(columns, configs), Workload(*table[:, workloads]), times[configs, workloads])
        times[configs, workloads] *= factors(values, layers_of(network))
    return times


@functools.cache
def layers_of(network: Network) -> Layers:
    return [np.array(layer, np.float32) for layer in json.loads(network.path.read_text(encoding="utf-8"))]


def factors(values: Floats, layers: Layers) -> Floats:
    count = len(values)
    values = np.resize(values, (ceil_div(count, _ROWS_FOR_ONE_THREAD), _ROWS_FOR_ONE_THREAD, values.shape[1]))
    for layer in layers:
        sums = values @ layer[:-1] + ONE * layer[-1]
        values = np.rint(sums / ONE).clip(0, MOST_ACTIVATION * ONE)
    result: Floats = (1 + sums.ravel()[:count] * (GAIN / ONE**2)).clip(LEAST, MOST)
    return result


def _share(value: Any, half: float) -> Any:
    """Rises from 0 to 1, and is a half at `half`. A logarithm would not round alike on every CPU."""
    return value / (value + half)


def inputs(whole: Features, w: Any, time: Floats) -> Floats:
    """[point, input], from flat arrays. Each input lies between 0 and `ONE`."""
    f = cost.narrowed(whole, w, cost.H100_SMS, cost.FITTED.elastic_mixed)
    rows, columns, tiles, _, steps, capped, slots, full_waves, clusters, last = cost.waves(f, w, cost.H100_SMS)
    along_n = whole.span_n / whole.tile_n
    along_m = f.cluster_size / (f.split_k * along_n)
    k, tile_k = w.k * f.in_bytes / 2, f.tile_k * f.in_bytes / 2  # as 16-bit work, so that FP8 can learn from its races
    a_mb, b_mb, out_mb = 2e-6 * w.m * k, 2e-6 * w.n * k, 2e-6 * w.m * w.n
    rate = tiles * f.cluster_size * steps / time  # of stages, over the whole GPU
    of_config = (
        *(f.swap_ab, f.elastic, f.multicast, f.ctas_per_sm - 1, f.warpgroups / 3, _share(f.stages, 5)),
        *(1 - 1 / along_m, 1 - 1 / along_n, 1 - 1 / f.split_k, f.cluster_size > 2, f.cluster_size == 1),
        *(f.span_m / along_m / 320, f.span_n / along_n / 320, tile_k / 256, f.wgmma_columns / 256),
        *(f.mflop / whole.mflop, f.held_chunks / f.chunks, _share(f.chunks, 4), f.cluster_size / 8),
        *(_share(f.tensor_mflop, 1.5), 25 * f.pushed_mb, _share(f.stored_mb / f.store_boxes, 0.004)),
        *(_share(mb / f.mflop, 0.01) for mb in (f.fetched_a_mb, f.fetched_b_mb, f.stage_mb)),
    )
    of_workload = (
        *(_share(w.m, 400), _share(w.m, 3000), _share(w.n, 1500), _share(w.n, 10000)),
        *(_share(k, 1000), _share(k, 8000), _share(a_mb, 12), _share(b_mb, 25), _share(out_mb, 12)),
        *(k % 64 == 0, k % 512 == 0, k % 2048 == 0, capped, 3 - 3 * w.sms / cost.H100_SMS, w.constant_b),
    )
    of_schedule = (
        *(1 / rows, _share(rows, 10), rows % 2, 1 / columns, _share(columns, 20), columns % 2),
        *(full_waves == 0, 1 / (1 + full_waves), _share(full_waves, 6), last / slots),
        clusters * f.cluster_size / (w.sms * f.ctas_per_sm),
        *(2 - 2 * w.m / (rows * f.span_m), 2 - 2 * w.n / (columns * f.span_n)),
        *(rows - w.m / f.span_m, columns - w.n / f.span_n),
        *(_share(steps, 24), steps * f.split_k - w.k / f.tile_k),
    )
    of_time = (
        *(_share(time, 15), _share(time, 150), (a_mb + b_mb + out_mb) / time / 3, rate * f.mflop / 900),
        *(rate * f.fetched_a_mb / 8, rate * f.fetched_b_mb / 8, rate * f.stage_mb / 14),
    )
    is_fp8 = f.in_bytes == 1
    of_promotion = is_fp8, f.scale_spans > 0, f.drains / 4, _share(f.factors, 50), is_fp8 * (f.wgmma_columns % 32 > 0)
    table = np.array([*of_config, *of_workload, *of_schedule, *of_time, *of_promotion], np.float32)
    result: Floats = np.rint(table.clip(0, 1) * ONE).T
    return result
