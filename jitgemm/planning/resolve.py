"""The one road from a problem to its launches. Calls, plans and warming all take it."""

import contextlib
from dataclasses import replace

from jitgemm import process
from jitgemm.errors import ConfigError, UnsupportedError
from jitgemm.kernels.family import Kernel, Workload
from jitgemm.kernels.quantiser import MOST_QUANTISERS
from jitgemm.planning import copies, grid, verdict
from jitgemm.planning.demands import UNCONSTRAINED, demands_of, sizes_of
from jitgemm.planning.families import able_families, choose_family, search_space_of
from jitgemm.planning.kernel_set import MAX_KERNELS, KernelSet, kernel_of, kernel_set
from jitgemm.planning.launch import Launch, check_tiles
from jitgemm.planning.packed_set import LEAST_ROWS_TO_UNPACK, MOST_DECODING, MOST_PLAIN, PackedSet
from jitgemm.planning.results import Results, results_for
from jitgemm.planning.tuned_set import TunedSet, Winner
from jitgemm.process import warn_once
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config, launch_fields
from jitgemm.spec.fields import chosen_fields
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem, RoutedProblem
from jitgemm.spec.quantising import LARGEST_CODES
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits


def resolve(problem: Problem, target: Target, options: Options, shares_b: bool = False) -> tuple[Launch, ...]:
    """The launches that compute `problem`, in order; none if it is empty. `shares_b` says that a batch has one `b`.

    Depends on nothing but its arguments and the snapshot of tuning results and self-test verdicts.
    """
    if problem.top_k:
        raise UnsupportedError(
            "this is a whole expert layer, which has no one kernel; call jitgemm.moe, or warm or explain it"
        )
    if problem.is_empty:
        return ()
    workload = workload_of(problem, target, options)
    sm_cap = workload.sms if workload.sms < target.sm_count else None
    kernels = kernels_for(problem, target, options)
    kernel = kernels.best(workload)
    clusters = workload.sms // kernel.cluster_size * (1 if sm_cap else kernel.ctas_per_sm)
    swizzle, max_utilization = launch_fields(options.config).values()
    if (elastic := kernel.elastic) and not kernel.traits.ragged:
        slots = min(clusters, elastic.resident_clusters * kernel.ctas_per_sm)
        schedule = grid.narrowed(problem.m, problem.n, problem.batch, kernel.cluster_tile, elastic, slots, swizzle)
    else:
        schedule = grid.schedule(workload.m, problem.n, problem.batch, kernel.cluster_tile, clusters, swizzle)
    if kernel.patch:
        schedule = grid.patches(schedule, problem, kernel.patch, swizzle)
    if kernel.traits.ragged:
        schedule = grid.ragged(schedule, problem, kernel.cluster_tile, clusters, swizzle)
        schedule = schedule._replace(cut=elastic and grid.boxes_for_groups(workload.m, elastic))
    if kernel.summing and kernel.config.tile:
        steps = ceil_div(workload.k, kernel.config.tile[2])
        if kernel.config.stream_k:
            schedule = grid.stream(schedule, steps, clusters)
        else:
            schedule = grid.split_evenly(schedule, steps, kernel.config.split_k or 1)

    is_constant = bool(kernel.traits.b_format) if problem.b_format else options.constant_b
    first = Launch(
        kernel, schedule, sm_cap, is_constant and not problem.grouping, max_utilization, in_step=options.in_step
    )
    launches: copies.Launches = (first,)
    if kernel.summing and schedule.parts:
        launches += (first._replace(kernel=kernel.summing),)
    if isinstance(kernels, PackedSet):
        launches = copies.after_packed_copies(kernels.copies_before(kernel), launches, problem.multiplied, shares_b)
    if problem.quantize_a:
        launches = copies.after_quantising(launches, problem, target)
    if problem.quantize_out and not kernel.quantizes:
        launches = copies.before_quantising(launches, problem, target)
    check_tiles(launches, problem.batch, problem.m, problem.n)
    return launches


def kernels_for(problem: Problem, target: Target, options: Options) -> KernelSet | TunedSet | PackedSet:
    """Every kernel that `resolve` can give for this problem, whatever its dynamic sizes, batch and SM cap."""
    if not (blocks := problem.blocks):
        # A call with quantize_a takes the same set as one without, and so gives the same bits.
        may_quantise = problem.scaling and problem.multiplied.dtype in LARGEST_CODES
        spare = (MOST_QUANTISERS if may_quantise else 0) + problem.quantize_out + isinstance(problem, RoutedProblem)
        return _tuned_set(problem, target, options, MAX_KERNELS - spare)
    traits, wanted = demands_of(problem, target, options)
    decoding = plain = None
    with contextlib.suppress(UnsupportedError):  # the plain kernels serve what no family decodes
        decoding = _tuned_set(problem, target, options, MOST_DECODING - problem.quantize_out)
    # A config names a way to decode, and the two ways may round differently. Most experts see few rows.
    if not decoding or (wanted == UNCONSTRAINED and not problem.grouping):
        of_copy, sizes = demands_of(problem.unpacked, target, options).traits, sizes_of(problem, options)
        limits = (MOST_PLAIN, LEAST_ROWS_TO_UNPACK) if decoding else (MOST_DECODING + MOST_PLAIN - 1, 0)
        plain = kernel_set(
            choose_family(of_copy, target, wanted), of_copy, sizes, target, wanted, *limits, options.in_step
        )
    return PackedSet(decoding, plain, traits, blocks, target, bool(problem.act_order_k))


def _tuned_set(problem: Problem, target: Target, options: Options, most: int) -> KernelSet | TunedSet:
    (traits, wanted), sizes = demands_of(problem, target, options), sizes_of(problem, options)
    untuned = kernel_set(choose_family(traits, target, wanted), traits, sizes, target, wanted, most, 0, options.in_step)
    tuned = results_for(target, sizes)
    return _with_results(untuned, traits, target, wanted, tuned) if tuned else untuned


def workload_of(problem: Problem, target: Target, options: Options) -> Workload:
    sms = min(options.sm_count or target.sm_count, target.sm_count)
    m, n, k, batch = problem.m, problem.n, problem.multiplied.k, problem.batch
    if problem.grouping == "k":
        k = ceil_div(k, max(1, batch))
    elif problem.grouping:  # a typical group, and how many may have rows
        shared = problem.stacked
        typical = ceil_div(m, max(1, batch)) if shared else m
        m, batch = (
            min(m, max(1, typical if options.expected_m is None else options.expected_m)),
            min(batch, m if shared else batch),
        )
        batch = problem.expected_groups if isinstance(problem, RoutedProblem) else batch
    # Weights are read early only by launches that overlap, which none does under a cap, and that know which to read.
    # A packed weight needs no promise, and its copy gains nothing from one.
    is_early = options.constant_b and sms == target.sm_count and not (problem.grouping or problem.b_format)
    return Workload(m, n, k, batch, sms, is_early, options.in_step)


@process.once
def _with_results(
    untuned: KernelSet, traits: Traits, target: Target, wanted: Config, results: Results
) -> KernelSet | TunedSet:
    winners: dict[Workload, Winner] = {}
    for problem, options, config, us, untuned_us, _ in results:
        try:
            if demands_of(problem, target, options) == (traits, wanted):
                workload = workload_of(problem, target, options)
                if problem.b_format and not config.kernel:  # unpacking first has won, as the planner expected
                    winners.pop(workload, None)
                    continue
                winners[workload] = Winner(workload, _tuned_kernel(problem, target, options, config), us, untuned_us)
        except (ConfigError, UnsupportedError) as error:
            warn_once(f"ignoring the tuned config for {problem.m}x{problem.n}x{problem.k}; tune it again. {error}")
    return TunedSet(untuned, winners.values()) if winners else untuned


def _tuned_kernel(problem: Problem, target: Target, options: Options, config: Config) -> Kernel:
    """Raises unless this release could give such a call that config."""
    traits, wanted = demands_of(problem, target, options)
    config = replace(config, **chosen_fields(wanted), **launch_fields(None))
    if config.kernel == verdict.FAMILY and not wanted.kernel and not verdict.is_enabled(target):
        raise ConfigError(f"It is one of the {verdict.FAMILY} kernels, and {verdict.why_disabled(target)}")
    family = able_families(traits, target, config)[0]
    if options.batch_invariant and family is not choose_family(traits, target, wanted):
        raise ConfigError(f"batch_invariant keeps to one family, and {config} is of another")
    space, sms = search_space_of(family, traits, target, config), workload_of(problem, target, options).sms
    kernel = kernel_of(family, traits, sizes_of(problem, options), target, space.config(0))
    if kernel.cluster_size > sms:
        raise ConfigError(f"{config} needs more than {sms} SMs")
    return kernel
