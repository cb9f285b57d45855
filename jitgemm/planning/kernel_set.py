"""The bounded set of kernels that serves one weight at every size and every SM cap."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from jitgemm import process
from jitgemm.errors import ConfigError
from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.family import Family, Floats, Kernel, Workload
from jitgemm.planning.families import search_space_of
from jitgemm.spec.config import Config
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

MAX_KERNELS = 32

# Regret is counted in whole parts of this, so that every machine adds it up alike and chooses the same set.
_UNIT = 4096
_WORST_LOSS = 2  # which keeps the sums within 32 bits

# One large loss is worse than several small ones, which are within the cost model's error.
_STEEPNESS = 50

# Another kernel is worth its compile if it takes this much off the regret, for each distinct probe.
_LEAST_GAIN = 7
_ELASTIC_SURCHARGE = 1  # it takes about twice as long
_INVARIANT_SURCHARGE = 3  # such a set is warmed beside the default one, whose kernels it should reuse

# Few rows are what a weight is packed for, so those probes are counted this many more times.
_PACKED_EMPHASIS = 5
_ONE_TOKEN_EMPHASIS = 6

# Sizes for a dynamic dimension: the round ones that servers pad to, ragged ones 3% apart, and large ones 7%.
_ROUND_SIZES = (1, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_RAGGED_SIZES = tuple(265 * 103**step // 100**step for step in range(84))
_LARGE_SIZES = (*(3300 * 107**step // 100**step for step in range(24)), 65536)
_OVERHANGING_SIZES = tuple(range(129, 2050, 128))  # one row into another tile, which is the worst case for most
_BETWEEN_SIZES = (40, 72, 100, 140, 150, 168, 180, 200, 212, 240)  # where the round ones lie far apart
_DECODE_SIZES = (1, 16, 32, 64, 128, 256)
_GRAPH_SIZES, _GRAPH_EMPHASIS = (1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512), 2
_COARSE_SIZES = (16, 64, 128, 256, 512, 1024, 2048, 4096)
_PIXEL_COUNTS = (*(49 * 112**step // 100**step for step in range(72)), *(49 << step for step in range(18)))

# What servers leave to a GEMM beside a communication kernel, out of 132 SMs.
_SERVER_CAPS = (100, 112, 120, 129)


class KernelSet:
    """Up to `most` kernels, chosen together to stay close to the search space's best at every M from `least_m`."""

    def __init__(
        self,
        family: Family,
        traits: Traits,
        sizes: Sizes,
        target: Target,
        wanted: Config,
        most: int = MAX_KERNELS,
        least_m: int = 0,
        in_step: bool = False,
    ) -> None:
        self.most = most
        self._build = functools.partial(kernel_of, family, traits, sizes, target)
        self._space = space = search_space_of(family, traits, target, wanted)
        dense = functools.partial(_probes, in_step=in_step)
        probes_for = _image_probes if traits.window else _grouped_probes if traits.grouping else dense
        first, *others = probes_for(sizes, space.smallest_cluster, target.sm_count)
        probes = [first, *(probe for probe in others if probe.m >= least_m)]
        if traits.routing:
            probes += _routed_probes(sizes, target.sm_count)
        if traits.b_format:
            probes += [each for each in others if each.m <= 256 and each.sms == target.sm_count] * _PACKED_EMPHASIS
        prices = 1 + _ELASTIC_SURCHARGE * space.elastic
        if traits.batch_invariant and not traits.b_format:
            usual = replace(traits, batch_invariant=False), sizes, target, replace(wanted, split_k=None, stream_k=None)
            shared = set() if traits.k_parts > 1 else kernel_set(family, *usual, most, least_m, in_step).configs
            prices *= np.array([1 + _INVARIANT_SURCHARGE * (space.config(i) not in shared) for i in range(len(space))])
        least_gain = _LEAST_GAIN * len(set(probes)) * prices
        self._members = space.subset(_choose(space.microseconds(probes), most, least_gain.astype(np.int32)))

    @property
    def kernels(self) -> list[Kernel]:
        return [self._member(index) for index in range(len(self._members))]

    @property
    def configs(self) -> set[Config]:
        return {self._members.config(index) for index in range(len(self._members))}

    def used_by(self, workloads: list[Workload]) -> list[Kernel]:
        """The kernels that `best` gives for any of these workloads."""
        times = self._members.microseconds(workloads)
        served = times.min(axis=0) < float("inf")
        return [self._member(index) for index in sorted(set(times.argmin(axis=0)[served].tolist()))]

    def best(self, workload: Workload) -> Kernel:
        times = self._members.microseconds([workload])[:, 0]
        index = int(times.argmin())
        if times[index] == float("inf"):
            smallest = self._members.smallest_cluster
            raise ConfigError(
                f"config needs clusters of {smallest} SMs (cluster M x N x split_k), but only {workload.sms} may be "
                "used; raise sm_count, leave cluster and split_k to the planner, or split K outside a cluster "
                "with kernel='mma'",
                ("cluster-within-sm-count",),
            )
        return self._member(index)

    def microseconds(self, workload: Workload) -> float:
        """The estimate for the kernel that `best` gives."""
        return float(self._members.microseconds([workload]).min())

    def with_members(self, configs: Iterable[Config]) -> Self:
        """A set of those of `configs` that are in this one's search space."""
        indices = {self._space.config(index): index for index in range(len(self._space))}
        other = copy.copy(self)
        other._members = self._space.subset([indices[config] for config in configs if config in indices])
        return other

    def _member(self, index: int) -> Kernel:
        return self._build(self._members.config(index))


kernel_set = functools.cache(KernelSet)


@process.once  # since a kernel keeps the templates that it was first built from
def kernel_of(family: Family, traits: Traits, sizes: Sizes, target: Target, config: Config) -> Kernel:
    return family.kernel(traits, sizes, config, target)


def _probes(sizes: Sizes, fewest_sms: int, sm_count: int, in_step: bool) -> list[Workload]:
    """The workloads that a set is judged on. The first has the fewest SMs that any config can run on."""

    def at(values: tuple[int, ...], batch: int, sms: int) -> list[Workload]:
        ms = values if sizes.m is None else (sizes.m,)
        others = (256, 4096) if sizes.m is None else values
        shapes = {(m, sizes.n or other, other if sizes.k is None else sizes.k): None for m in ms for other in others}
        return [Workload(*shape, batch, max(1, sms)) for shape in shapes]

    if in_step:  # which has no batches and seldom a cap, and whose small sizes run in graphs
        in_graphs = [probe._replace(constant_b=True, in_step=True) for probe in at(_GRAPH_SIZES, 1, sm_count)]
        prompts = _COARSE_SIZES[4:] + _OVERHANGING_SIZES[3:] + _RAGGED_SIZES[22::2] + _LARGE_SIZES[::6]
        return [
            *at((512,), 1, fewest_sms),
            *in_graphs * _GRAPH_EMPHASIS,
            *at(_DECODE_SIZES + prompts, 1, sm_count),
            *at(_COARSE_SIZES, 1, sm_count * _SERVER_CAPS[1] // 132),
        ]
    return [
        *at((512,), 1, fewest_sms),
        *at(_ROUND_SIZES + _BETWEEN_SIZES + _OVERHANGING_SIZES + _RAGGED_SIZES + _LARGE_SIZES, 1, sm_count),
        *(probe._replace(constant_b=True) for probe in at(_DECODE_SIZES, 1, sm_count)),
        *(
            probe
            for turn, cap in enumerate(_SERVER_CAPS)
            for probe in at(_COARSE_SIZES + _RAGGED_SIZES[4 * turn : 72 : 16], 1, sm_count * cap // 132)
        ),
        *at((16, 512), 1, sm_count // 4),
        *at((16, 512), 32, sm_count),
    ]


def _grouped_probes(sizes: Sizes, fewest_sms: int, sm_count: int) -> list[Workload]:
    """Many groups blur the waves of tiles, so fewer sizes tell the configs apart."""
    ms = _ROUND_SIZES if sizes.m is None else (sizes.m,)
    ks = (sizes.k or 4096,) if sizes.m is None else (128, 1024, 8192)
    settings = ((4, sm_count), (32, sm_count), (8, max(1, sm_count * _SERVER_CAPS[1] // 132)))
    shapes = [(m, sizes.n or 4096, k) for m in ms for k in ks]
    return [Workload(*shapes[0], 1, fewest_sms), *(Workload(*shape, *each) for shape in shapes for each in settings)]


def _routed_probes(sizes: Sizes, sm_count: int) -> list[Workload]:
    """One token's few experts are what a layer's latency hangs on, so they count several times."""
    one_token = [(1, experts) for experts in (1, 2, 4, 6, 8, 10)] * _ONE_TOKEN_EMPHASIS
    more = [(m, experts) for m in (2, 4, *_ROUND_SIZES[:-3]) for experts in (8, 128)]
    return [Workload(m, sizes.n or 4096, sizes.k or 4096, experts, sm_count) for m, experts in (*one_token, *more)]


def _image_probes(sizes: Sizes, fewest_sms: int, sm_count: int) -> list[Workload]:
    """A convolution's M counts pixels, so it runs to millions, and is seldom round."""
    ms = _PIXEL_COUNTS if sizes.m is None else (sizes.m,)
    n, k, capped = sizes.n or 256, sizes.k or 2304, max(1, sm_count * _SERVER_CAPS[1] // 132)
    settings = ((ms[len(ms) // 2 :][:1], fewest_sms), (ms, sm_count), (ms[::6], capped))
    return [Workload(m, n, k, 1, sms) for values, sms in settings for m in values]


def _choose(times: Floats, most: int, least_gain: NDArray[np.int32]) -> list[int]:
    """Greedily, the rows of [config, probe] that leave the least regret: time lost against each probe's best row."""
    times = times[:, np.isfinite(times).any(axis=0)]
    lost = np.minimum(times / times.min(axis=0) - 1, _WORST_LOSS)
    regret = (lost * (1 + _STEEPNESS * lost) * _UNIT).astype(np.int32)

    # The first pick serves the probe with the fewest SMs, so that no cap is left without a kernel.
    chosen = [int(regret[:, 0].argmin())]
    contenders = np.flatnonzero(lost.min(axis=1) < 0.06)
    by_probe = regret[contenders].T.copy()  # NumPy adds rows far faster than it sums along one
    prices = least_gain[contenders]

    def add_best() -> bool:
        """Unless none is worth its price."""
        left = regret[chosen].min(axis=0)
        totals = np.minimum(by_probe, left[:, None]).sum(axis=0, dtype=np.int32) + prices
        if is_worth_it := bool(totals.min() <= left.sum()):
            chosen.append(int(contenders[totals.argmin()]))
        return is_worth_it

    while len(chosen) < most and add_best():
        pass

    # The early picks were compromises, which the later ones may have made needless. Each is replaced, kept or dropped.
    for member in chosen[1:]:
        chosen.remove(member)
        add_best()
    return chosen
