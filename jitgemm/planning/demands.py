"""What a problem and a call's options demand of the kernel."""

from dataclasses import replace
from typing import NamedTuple

from jitgemm.errors import ArgumentError, ConfigError
from jitgemm.kernels import wgmma
from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.wgmma.parts import parts_for
from jitgemm.planning.families import can_complete, search_space_of
from jitgemm.spec.config import Config, launch_fields
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

UNCONSTRAINED = Config()


class Demands(NamedTuple):
    traits: Traits
    wanted: Config  # without the arguments of the launch


def sizes_of(problem: Problem, options: Options) -> Sizes:
    multiplied = problem.multiplied
    return Sizes(*(None if letter in options.dynamic else getattr(multiplied, letter) for letter in "mnk"))


def demands_of(problem: Problem, target: Target, options: Options) -> Demands:
    traits, wanted = problem.multiplied.traits, options.config or UNCONSTRAINED
    if any(launch_fields(wanted).values()):
        wanted = replace(wanted, **launch_fields(None))
    return _invariant(problem, target, options, wanted) if options.batch_invariant else Demands(traits, wanted)


def _invariant(problem: Problem, target: Target, options: Options, wanted: Config) -> Demands:
    """Every kernel of the weight must add in one order: in the weight's own parts of K if it can, and else in one."""
    if problem.quantize_a and problem.scaling == "tensor":
        raise ArgumentError(
            "a tensor's scale depends on all its rows, which batch_invariant=True forbids; quantise by 'row' or 'block'"
        )
    traits = replace(problem.multiplied.traits, batch_invariant=True)
    in_parts = replace(traits, k_parts=parts_for(traits, sizes_of(problem, options)))
    may_cut = in_parts.k_parts > 1 and wanted.kernel in (None, "wgmma") and not wgmma.refusal(traits, target)
    if may_cut and (wanted.split_k == in_parts.k_parts or _can_do_without_a_split(in_parts, target, wanted)):
        return Demands(in_parts, wanted)
    if (wanted.split_k or 1) > 1 or wanted.stream_k:
        advice = "drop one" + f", or use this weight's split_k={in_parts.k_parts}" * may_cut
        raise ConfigError(
            f"split_k and stream_k change the order of a row's sum, which batch_invariant=True forbids; {advice}",
            ("batch-invariant",),
        )
    return Demands(traits, replace(wanted, split_k=1, stream_k=False))


def _can_do_without_a_split(traits: Traits, target: Target, wanted: Config) -> bool:
    """A small cap will need that."""
    if not can_complete(wgmma, traits, target, wanted):
        return False
    space = search_space_of(wgmma, traits, target, wanted)
    return any(space.config(index).split_k == 1 for index in range(len(space)))
