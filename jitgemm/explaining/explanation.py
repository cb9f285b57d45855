"""One problem's launch, as numbers and as a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from jitgemm.errors import ArgumentError
from jitgemm.explaining import choice
from jitgemm.explaining.occupancy import ctas_by_resource
from jitgemm.jit.cache.fetch import fetch
from jitgemm.jit.launcher import clusters_to_launch
from jitgemm.kernels.cluster import Role, roles
from jitgemm.kernels.elastic import Cut, Elastic
from jitgemm.kernels.epilogue import instructions_of
from jitgemm.kernels.family import Kernel
from jitgemm.planning.launch import Launch, multiplying, workspace_of
from jitgemm.planning.resolve import resolve
from jitgemm.planning.roofline import Roofline, roofline
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.config import Config, brief
from jitgemm.spec.formats import FP8
from jitgemm.spec.operand_kinds import kinds_in
from jitgemm.spec.options import Options
from jitgemm.spec.packing import WHOLE_ROW
from jitgemm.spec.problem import Problem, RoutedProblem
from jitgemm.spec.target import Target
from jitgemm.text import counted, times


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How a problem will run, and why. Made by `explain`; print it for the whole report."""

    config: Config
    reasons: tuple[str, ...]
    tuned: bool
    """Whether the config comes from a tuning result. `estimated_us` is then the time that was measured."""
    estimated_us: float
    grid: tuple[int, int, int]
    """In CTAs, from the planned occupancy. On a GPU the driver's count of resident clusters has the last word."""
    block: tuple[int, int, int]
    cluster: tuple[int, int, int]
    waves: int
    last_wave_fill: float
    """The share of the clusters that could run at once that have work in the last wave."""
    smem_bytes: int
    registers: int
    ctas_per_sm: int
    occupancy_limits: tuple[str, ...]
    """The resources that leave no room for one more CTA on an SM."""
    free_sms: int
    multicast_masks: tuple[tuple[int, int], ...]
    """For each rank in a cluster, the ranks that receive its loads of (a, b). Empty without multicast."""
    workspace_bytes: int
    packed_bytes: int | None
    """What a packed weight takes, apart from any overflow of "lossless". None for a plain one."""
    unpacks_first: bool
    """Whether an earlier launch unpacks the weight into the workspace. The config is then that of a plain kernel."""
    gathers: bool
    """Whether an earlier launch copies `a` into the order of an act-order weight's columns."""
    bound: str | None
    """Either "memory" or "arithmetic", or None for an architecture whose peak rates are unknown."""
    warnings: tuple[str, ...]
    launches: tuple[str, ...] = ()
    """For an expert layer, what each of its launches does, in order."""
    sorts_routes: bool = False
    gemms: tuple["Explanation", ...] = ()
    """An expert layer's two GEMMs. The layer's own fields are the first's, where they describe one kernel."""
    _report: str = field(repr=False)

    def __str__(self) -> str:
        return self._report


def check_not_empty(problem: Problem) -> None:
    if problem.is_empty:
        raise ArgumentError("the problem's m, n or batch is 0, so it launches no kernel and there is none to explain")


def launches_of(problem: Problem, target: Target, options: Options) -> tuple[Launch, ...]:
    check_not_empty(problem)
    return resolve(problem, target, options)


def explanation_of(problem: Problem, target: Target, options: Options) -> Explanation:
    launches = launches_of(problem, target, options)
    launch = multiplying(launches)
    kernel, copied = launch.kernel, [copy.operand for copy in launch.copies]
    registers = int(fetch(kernel.build).entry.about["registers"])
    allowed = ctas_by_resource(target, kernel.threads, registers, kernel.smem_bytes)
    ctas_per_sm = min(allowed.values())
    limits = tuple(resource for resource, count in allowed.items() if count == ctas_per_sm)

    # A wave is as many clusters as would be launched if there were no end of work.
    resident = max(1, target.sm_count // kernel.cluster_size * kernel.ctas_per_sm)
    wave = clusters_to_launch(resident, resident, kernel.cluster_size, launch.sm_cap)
    ctas = min(launch.units, wave) * kernel.cluster_size
    waves = ceil_div(launch.units, wave)
    last_wave = launch.units - (waves - 1) * wave
    free_sms = min(
        free_sms_of([each], target)
        if each.kernel.copies
        else max(0, target.sm_count - min(each.units, wave) * kernel.cluster_size)
        for each in launches
    )

    senders = _multicast_roles(kernel)
    roof = roofline(problem, target, launch.sm_cap or target.sm_count, options.expected_m)
    reasons = choice.reasons(problem, target, options, launch.config)
    warnings = choice.split_warnings(problem, target, options)
    unit = "cluster" if kernel.cluster_size > 1 else "CTA"
    sections = {
        "Problem": [_problem_line(problem, target, launch.sm_cap)],
        "Weight": _weight_lines(problem, kernel),
        "Epilogue": _epilogue_lines(problem),
        "Quantising": _quantising_lines(problem, launches),
        "Config": [f"{brief(launch.config)}, swizzle {launch.config.swizzle}"],
        "Why": reasons,
        "Grid": [
            f"{counted(ctas, 'CTA')}, from the planned {kernel.ctas_per_sm} per SM; on a GPU the driver's count decides"
        ],
        "Block": [counted(kernel.threads, "thread")],
        "Cluster": [counted(kernel.cluster_size, "CTA")],
        "Work": [_work_line(launch)],
        "Waves": [f"{waves:,}; the last is {last_wave / wave:.0%} full, with {last_wave} of {counted(wave, unit)}"],
        "Shared memory": [f"{kernel.smem_bytes:,} of the {target.smem_per_cta():,} bytes that a CTA may have"],
        "Registers": [f"{registers} per thread at launch"],
        "Occupancy": [
            f"{counted(ctas_per_sm, 'CTA')} per SM, limited by {' and '.join(limits)} "
            f"({', '.join(f'{resource}: {count}' for resource, count in allowed.items())})"
        ],
        "Free SMs": [f"at least {free_sms} of {target.sm_count}" if free_sms else "none"],
        "Multicast": _multicast_lines(senders),
        "Workspace": [] if isinstance(problem, RoutedProblem) else [_workspace_line(problem, launches)],
        "Bound": _bound_lines(roof, target),
        "Warning": warnings,
    }
    return Explanation(
        config=launch.config,
        reasons=tuple(line.strip() for line in reasons),
        tuned=choice.winner_of(problem, target, options) is not None,
        estimated_us=choice.estimate(problem, target, options),
        grid=(ctas, 1, 1),
        block=(kernel.threads, 1, 1),
        cluster=(kernel.cluster_size, 1, 1),
        waves=waves,
        last_wave_fill=last_wave / wave,
        smem_bytes=kernel.smem_bytes,
        registers=registers,
        ctas_per_sm=ctas_per_sm,
        occupancy_limits=limits,
        free_sms=free_sms,
        multicast_masks=tuple((role.a_receivers, role.b_receivers) for role in senders),
        workspace_bytes=workspace_of(launches),
        packed_bytes=problem.packing.nbytes if problem.packing else None,
        unpacks_first="b" in copied,
        gathers=bool(problem.act_order_k),
        bound=roof.bound if roof else None,
        warnings=tuple(warnings),
        _report=formatted(sections),
    )


def free_sms_of(copies: Sequence[Launch], target: Target) -> int:
    """While launches that do not multiply run, if each CTA takes an SM."""
    return target.sm_count - max(min(each.units, each.sm_cap or target.sm_count) for each in copies)


def formatted(sections: Mapping[str, Sequence[str]]) -> str:
    return "\n".join(
        f"{'' if index else label:<15}{line}" for label, lines in sections.items() for index, line in enumerate(lines)
    )


def _problem_line(problem: Problem, target: Target, sm_cap: int | None) -> str:
    batch = f"{problem.batch} of " * (problem.batch > 1)
    if problem.grouping:
        batch = f"{counted(problem.batch, 'group')} {problem.rows.wording} "
    if isinstance(problem, RoutedProblem):
        batch = f"about {counted(problem.expected_groups, 'group')} within "
    if window := problem.convolution:
        x, weight = map(problem.array_shape, "ab")
        steps = ", ".join(f"{name} {times(getattr(window, name))}" for name in ("stride", "padding", "dilation"))
        batch = f"{times(x)} convolved with {times(weight)} ({steps}), as "
    dtype = "tf32" if problem.traits.tf32 else " by ".join(filter(None, (problem.dtype, problem.b_dtype)))
    dtype += f" with {problem.scaling} scales" * bool(problem.scaling)
    dtype += ", accumulated fast," * (problem.dtype in FP8 and problem.fast_accumulation)
    cap = f", capped at {counted(sm_cap, 'SM')}" if sm_cap else ""
    return f"{batch}{times((problem.m, problem.n, problem.k))} in {dtype} on {target}{cap}"


def _weight_lines(problem: Problem, kernel: Kernel) -> list[str]:
    if not (packing := problem.packing):
        return []
    groups = {None: "", WHOLE_ROW: " with a scale for each row"}.get(
        packing.group_size, f" in groups of {packing.group_size}"
    )
    bits = f", {8 * packing.nbytes / prod(packing.shape):.2f} bits a weight" if problem.k else ""
    lines = [f"{packing.format}{groups}: {packing.nbytes:,} bytes{bits}"]
    if packing.act_order_k:
        lines.append(f"act-order: a launch first gathers a into {packing.act_order_k:,} sorted columns")
    if not kernel.traits.b_format:
        return [*lines, f"unpacked first, to {problem.dtype} in the workspace, for a plain kernel"]
    tile, warp_tile = kernel.config.tile, kernel.config.warp_tile
    slices = tile[2] // warp_tile[2] if tile and warp_tile else 1
    return [*lines, "decoded in each tile" + f", whose K is cut into {slices} slices within the CTA" * (slices > 1)]


def _epilogue_lines(problem: Problem) -> list[str]:
    if not (epilogue := problem.epilogue):
        return []
    kinds = kinds_in(problem.operands)
    operands = [
        f"{name} is " + (f"{kinds[name].dtype} for each {kinds[name].per}" if name in kinds else "a number")
        for name in epilogue.slots
    ]
    return [
        f"{problem.activation}, about {counted(instructions_of(problem.traits), 'instruction')} a result",
        *operands,
    ]


def _quantising_lines(problem: Problem, launches: Sequence[Launch]) -> list[str]:
    launch = multiplying(launches)
    of_a = f"a becomes {problem.multiplied.dtype} in {counted(launches.index(launch), 'kernel')} before the GEMM"
    of_out = "the result is quantised " + ("in the epilogue" if launch.kernel.quantizes else "by a launch after it")
    return [of_a] * problem.quantize_a + [of_out] * problem.quantize_out


def _workspace_line(problem: Problem, launches: Sequence[Launch]) -> str:
    size, is_summed, copies = (
        workspace_of(launches),
        any(each.adds_up for each in launches),
        multiplying(launches).copies,
    )
    if not copies:
        return f"{size:,} bytes, which a second launch adds up" if is_summed else "none"
    of_a = "the quantised a" if problem.quantize_a else "the gathered a"
    names = {"a": of_a, "scale_a": "its scales", "b": "the unpacked weight", "out": "the 16-bit result"}
    return (
        f"{size:,} bytes, for {' and '.join([names[each.operand] for each in copies] + ['partial sums'] * is_summed)}"
    )


def _work_line(launch: Launch) -> str:
    schedule = launch.schedule
    line = f"{counted(schedule.tiles, 'tile')} of {times(launch.kernel.cluster_tile)}"
    if (cut := schedule.cut) and (elastic := launch.kernel.elastic):
        line += _widths(cut, elastic, launch.kernel.traits.ragged)
    if launch.kernel.patch:
        line += f", each a patch of {times(launch.kernel.patch)} pixels"
    if launch.kernel.traits.ragged:
        line = f"at most {line}; the GPU counts them, so the waves below are a bound too"
    if schedule.parts:
        line += f"; the K of {schedule.shared_tiles:,} of them is cut into {schedule.parts:,} parts in all"
    return line


def _widths(cut: Cut, elastic: Elastic, is_ragged: bool) -> str:
    if is_ragged:
        return ", narrowed to fit each group"
    counts = {cut.narrow: cut.count - cut.wide_count, cut.wide: cut.wide_count}
    parts = (f"{count:,} of {width * elastic.ctas}" for width, count in reversed(counts.items()) if count)
    return f" at most, with {'MN'[elastic.axis]} cut into {' and '.join(parts)}"


def _multicast_roles(kernel: Kernel) -> tuple[Role, ...]:
    along_m, along_n = kernel.config.cluster or (1, 1)
    sharers = along_m * along_n
    return roles(along_m, along_n, kernel.cluster_size // sharers) if kernel.constants.get("multicast") else ()


def _multicast_lines(senders: tuple[Role, ...]) -> list[str]:
    width = len(senders) + len("0b")
    return [
        f"rank {rank} sends its slice of a to {role.a_receivers:#0{width}b} and of b to {role.b_receivers:#0{width}b}"
        for rank, role in enumerate(senders)
    ] or ["none"]


def _bound_lines(roof: Roofline | None, target: Target) -> list[str]:
    if roof is None:
        return [f"unknown: there are no peak rates for {target.arch}"]
    return [
        f"{roof.bound}: the bytes take at least {roof.memory_us:.1f} us and the arithmetic {roof.arithmetic_us:.1f} us",
        f"(estimates, from the {roof.card}'s nominal peaks scaled by SM count)",
    ]
