"""Every legal config for one problem, in the cost model's order."""

from dataclasses import replace
from math import isfinite

from jitgemm.errors import ConfigError
from jitgemm.planning.demands import demands_of
from jitgemm.planning.families import able_families, announce_if_held_back, search_space_of
from jitgemm.planning.packed_set import PackedSet
from jitgemm.planning.resolve import kernels_for, resolve, workload_of
from jitgemm.spec.config import Config, launch_fields
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target


def described_by_config(problem: Problem, target: Target, options: Options) -> Problem:
    """`problem`, unless its weight is packed and no family decodes it. Configs are then for the unpacked copy."""
    kernels = kernels_for(problem, target, options) if problem.b_format else None
    return problem.unpacked if isinstance(kernels, PackedSet) and not kernels.decoding else problem


def ranked(problem: Problem, target: Target, options: Options) -> dict[Config, float]:
    """Estimated microseconds for each config in the able families' search spaces, fastest first."""
    if problem.is_empty:
        return {}
    problem = described_by_config(problem, target, options)
    traits, wanted = demands_of(problem, target, options)
    workload, settings = workload_of(problem, target, options), launch_fields(options.config)
    announce_if_held_back(traits, target, wanted)
    timed = []
    for family in able_families(traits, target, wanted):
        try:
            space = search_space_of(family, traits, target, wanted)
        except ConfigError:
            continue
        times = space.microseconds([workload])[:, 0].tolist()
        timed += [(replace(space.config(i), **settings), time) for i, time in enumerate(times) if isfinite(time)]
    if not timed:
        resolve(problem, target, options)  # raises with the reason, in the words that a call would get
    fastest: dict[Config, float] = {}
    for config, time in sorted(timed, key=lambda pair: pair[1]):
        fastest.setdefault(config, time)
    return fastest
