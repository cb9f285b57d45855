"""The one road from a problem to its launches. Calls, plans and warming all take it."""

from dataclasses import replace
from typing import NamedTuple

from jitgemm.kernels import FAMILIES
from jitgemm.kernels.family import Family, Kernel, Sizes, Workload
from jitgemm.planning import grid
from jitgemm.planning.kernel_set import KernelSet, kernel_set
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ConfigError, UnsupportedError
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem, Traits
from jitgemm.spec.target import Target

_NO_WISHES = Config()


class Launch(NamedTuple):
    kernel: Kernel
    schedule: grid.Schedule
    sm_cap: int | None  # None when the whole GPU may be used
    constant_b: bool


def resolve(problem: Problem, target: Target, options: Options) -> tuple[Launch, ...]:
    """The launches that compute `problem`, in order; none if it is empty. Depends on nothing but its arguments."""
    if problem.is_empty:
        return ()
    sms = min(options.sm_count or target.sm_count, target.sm_count)
    kernel = kernels_for(problem, target, options).best(Workload(problem.m, problem.n, problem.k, problem.batch, sms))
    schedule = grid.schedule(problem.m, problem.n, problem.batch, kernel.cluster_tile, sms // kernel.cluster_size)
    if schedule.tiles > grid.MAX_TILES:
        raise UnsupportedError(
            f"{problem.batch} x {problem.m} x {problem.n} makes {schedule.tiles:,} tiles, and one launch takes at "
            f"most {grid.MAX_TILES:,}; cut the problem up"
        )
    return (Launch(kernel, schedule, sms if sms < target.sm_count else None, options.constant_b),)


def kernels_for(problem: Problem, target: Target, options: Options) -> KernelSet:
    """Every kernel that `resolve` can give for this problem, whatever its dynamic sizes, batch and SM cap."""
    wanted = options.config or _NO_WISHES
    if options.batch_invariant:
        if (wanted.split_k or 1) > 1:
            raise ConfigError(
                f"split_k={wanted.split_k} changes the order of a row's sum, which batch_invariant=True forbids; "
                "drop one of them",
                ("batch-invariant",),
            )
        wanted = replace(wanted, split_k=1)
    traits = problem.traits
    sizes = Sizes(*(None if letter in options.dynamic else getattr(problem, letter) for letter in "mnk"))
    return kernel_set(_family(traits, target, wanted), traits, sizes, target, wanted)


def _family(traits: Traits, target: Target, wanted: Config) -> Family:
    reasons = []
    for family in (FAMILIES[wanted.kernel],) if wanted.kernel else FAMILIES.values():
        if (reason := family.refusal(traits, target)) is None:
            return family
        reasons.append(reason)
    raise UnsupportedError("; ".join(reasons))
