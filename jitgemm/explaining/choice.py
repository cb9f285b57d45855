"""Why the planner chose one config over the others."""

from dataclasses import replace

from jitgemm.errors import ConfigError, UnsupportedError
from jitgemm.kernels.family import Kernel
from jitgemm.planning.demands import demands_of
from jitgemm.planning.families import able_families, passed_over
from jitgemm.planning.kernel_set import KernelSet
from jitgemm.planning.packed_set import PackedSet
from jitgemm.planning.ranking import ranked
from jitgemm.planning.resolve import kernels_for, resolve, workload_of
from jitgemm.planning.tuned_set import Winner
from jitgemm.spec.config import Config, brief, launch_fields
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.text import counted

_RUNNERS_UP = 3

# A smaller ratio between two estimates is within the cost model's error.
_NOTICEABLE = 1.03


def estimate(problem: Problem, target: Target, options: Options) -> float:
    """Microseconds for what `resolve` chooses: the cost model's, or as measured if it is tuned."""
    return kernels_for(problem, target, options).microseconds(workload_of(problem, target, options))


def candidates(problem: Problem, target: Target, options: Options) -> dict[Config, float]:
    """What `configs` lists, with estimates in microseconds."""
    if problem.top_k:
        resolve(problem, target, options)  # refuses a layer, in the words that `plan` gets
    return ranked(problem, target, options)


def winner_of(problem: Problem, target: Target, options: Options) -> Winner | None:
    kernels = kernels_for(problem, target, options)
    return None if isinstance(kernels, KernelSet) else kernels.winner_for(workload_of(problem, target, options))


def reasons(problem: Problem, target: Target, options: Options, chosen: Config) -> list[str]:
    if winner := winner_of(problem, target, options):
        untuned = kernels_for(problem, replace(target, tuned=False), options).best(winner.workload)
        measured = f"tuned on {target.card} at M = {winner.workload.m}: measured at {winner.us:.1f} us"
        if untuned is winner.kernel:
            return [f"{measured}, and also the cost model's choice"]
        return [measured, f"the cost model's choice took {winner.untuned_us:.1f} us: {_name_of(untuned, problem)}"]
    time = estimate(problem, target, options)
    kernels, workload = kernels_for(problem, target, options), workload_of(problem, target, options)
    if isinstance(kernels, PackedSet) and not kernels.best(workload).traits.b_format:
        return [f"estimated at {time:.1f} us with the unpacking", _why_not_decoded(problem, target, options)]
    traits, wanted = demands_of(problem, target, options)
    lines = [f"{name} is passed over: {why}" for name, why in passed_over(traits, target, wanted)]
    if fixed := chosen_fields(options.config or Config()):
        lines.append(f"config fixes {', '.join(fixed)}")
    if traits.k_parts > 1:
        lines.append(f"batch_invariant sums K in {traits.k_parts} parts, by as many CTAs or by one in turn")
    elif options.batch_invariant:
        lines.append("batch_invariant rules out split-K, stream-K and sliced-K")

    # The planner compares configs within one family only.
    everyone = ranked(problem, target, options)
    best, least = next(iter(everyone.items()))
    if best.kernel != chosen.kernel and least * _NOTICEABLE < time:
        lines.append(f"a later family is estimated faster, at {least:.1f} us, and needs forcing: {brief(best)}")
    rivals = [
        (config, other)
        for config, other in everyone.items()
        if config.kernel == chosen.kernel and replace(config, **launch_fields(chosen)) != chosen
    ]
    if not rivals:
        return [*lines, f"estimated at {time:.1f} us, and the only {chosen.kernel} config on offer"]
    space = counted(len(rivals) + 1, f"{chosen.kernel} config")
    if rivals[0][1] >= time * (1 - 1e-5):  # the two estimates come from float32 arrays of different shapes
        lines.append(f"estimated at {time:.1f} us, the fastest of {space}; next come")
    else:
        kept = counted(len(kernels.kernels), "kernel")
        lines.append(f"estimated at {time:.1f} us, the fastest of the {kept} that serve every size and SM cap")
        lines.append(f"of all {space}, the best others are")
    return lines + [f"  {other:.1f} us ({other / time - 1:+.1%}): {brief(c)}" for c, other in rivals[:_RUNNERS_UP]]


def _why_not_decoded(problem: Problem, target: Target, options: Options) -> str:
    traits, wanted = demands_of(problem, target, options)
    try:
        able_families(traits, target, wanted)
    except UnsupportedError as error:
        return f"no kernel decodes it in each tile: {error}"
    config, time = next(iter(ranked(problem, target, options).items()))
    return f"decoding in each tile is estimated at {time:.1f} us at best: {brief(config)}"


def _name_of(kernel: Kernel, problem: Problem) -> str:
    return "unpacking first, then " * (kernel.traits.b_format != problem.b_format) + brief(kernel.config)


def split_warnings(problem: Problem, target: Target, options: Options) -> list[str]:
    """Says so if the planner would share out K better than the caller has."""
    wanted, target = options.config or Config(), replace(target, tuned=False)  # estimates only, which compare
    forced = [f"{name}={value}" for name, value in chosen_fields(wanted).items() if name in ("split_k", "stream_k")]
    if not forced:
        return []
    free = replace(options, config=replace(wanted, split_k=None, stream_k=None))
    try:
        better = estimate(problem, target, free)
    except ConfigError:  # the other fields are legal only with this split
        return []
    time = estimate(problem, target, options)
    if time < better * _NOTICEABLE:
        return []
    instead = kernels_for(problem, target, free).best(workload_of(problem, target, free))
    return [
        f"{' with '.join(forced)} is estimated {time / better - 1:.0%} slower than leaving it to the planner: "
        f"{time:.1f} us against {better:.1f} us for {_name_of(instead, problem)}"
    ]
