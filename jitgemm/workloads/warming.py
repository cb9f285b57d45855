"""Finds the kernels that requests need, without a GPU, and loads them ahead of traffic."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from jitgemm import settings
from jitgemm.dispatch.first_use import covering_command
from jitgemm.errors import ArgumentError, ConfigError, UnsupportedError
from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import Fetched, fetch, find, missed
from jitgemm.jit.parallel import in_parallel
from jitgemm.kernels.family import Kernel
from jitgemm.planning.copies import quantisers_of_a, quantisers_of_out
from jitgemm.planning.demands import demands_of
from jitgemm.planning.experts import layer_kernels, resolve_layer
from jitgemm.planning.families import choose_family
from jitgemm.planning.ranking import described_by_config
from jitgemm.planning.resolve import kernels_for, resolve, workload_of
from jitgemm.planning.results import variants_of
from jitgemm.process import warn_once
from jitgemm.spec import checks
from jitgemm.spec.documents import within
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import without_window
from jitgemm.spec.request import Request, is_alike_at_every_m
from jitgemm.spec.shapes import EVERY_M
from jitgemm.spec.target import Target
from jitgemm.workloads.packers import packer_builds


def load_all(requests: Iterable[Request], device: int, jobs: int | None) -> Iterator[str]:
    """Yields "compiled" or "cached" for each kernel."""
    target, major = driver.device(device).target, driver.cuda_version()[0]
    of_kernels = kernels_to_warm(requests, target)
    needs, kernels = _with_packers(of_kernels, target), {kernel.build: kernel for kernel in of_kernels}
    settings.on_miss()  # a mistyped one should show at start-up

    def command_for(build: Build) -> str:
        request = needs[build][0]
        if request.companions and build.key in (each.key for each in _companion_builds(request, target)):
            return f"jitgemm warm --target {target} {request.companions.flags}"
        return covering_command(kernels[build].sizes.m if build in kernels else None, request, target)

    def note_miss(*builds: Build) -> None:
        commands = dict.fromkeys(map(command_for, builds))
        missed(f"{len(builds)} of the {len(needs)} kernels to preload", " && ".join(commands))

    # Looked for first, so that one message covers them all.
    absent = dict.fromkeys(each for each in needs if not modules.has_cubin(each) and not find(each, major))
    if absent:
        note_miss(*absent)

    def get(build: Build) -> tuple[Build, Fetched | None]:
        if modules.has_cubin(build):
            return build, None
        return build, fetch(build, major, None if build in absent else functools.partial(note_miss, build))

    # Loaded on this thread, since the context that is meant is the caller's.
    with contextlib.closing(in_parallel(get, needs, jobs)) as results:
        for build, fetched in results:
            modules.module_of(build, device, functools.partial(note_miss, build), fetched)
            if kernel := kernels.get(build):
                for entry_point in filter(None, (kernel, kernel.summing)):
                    modules.load(entry_point.function, device)
            yield "compiled" if fetched and fetched.compiled else "cached"


@dataclass(frozen=True, kw_only=True)
class WarmReport:
    """Counts of kernels. `kernels` is the sum of the others."""

    kernels: int
    compiled: int = 0
    cached: int = 0
    failed: int = 0
    """Could not be compiled or saved. The `jitgemm` logger has the reasons."""
    missing: int = 0
    """Not in the cache, and left so by a dry run."""


def report_of(states: Iterable[str]) -> WarmReport:
    counts = Counter(states)
    return WarmReport(kernels=counts.total(), **counts)


_MAX_JOBS = 1024


def checked_jobs(name: str, jobs: int | None) -> int | None:
    return None if jobs is None else checks.integer(name, jobs, 1, _MAX_JOBS)


# Beyond this many pairs of M and sm_count, taking the weight's whole set is quicker than asking which of it they use.
_MAX_WORKLOADS = 40_000

# Each M has kernels of its own when it is compiled in.
_MAX_STATIC_MS = 256


def builds_to_warm(requests: Iterable[Request], target: Target) -> dict[Build, list[Request]]:
    """All that the cache must hold, each with the requests that need it."""
    return _with_packers(kernels_to_warm(requests, target), target)


def _with_packers(kernels: dict[Kernel, list[Request]], target: Target) -> dict[Build, list[Request]]:
    found = {kernel.build.key: (kernel.build, users) for kernel, users in kernels.items()}
    for request in {id(user): user for users in kernels.values() for user in users}.values():
        for build in (*packer_builds(request.problem, target.arch), *_companion_builds(request, target)):
            found.setdefault(build.key, (build, []))[1].append(request)
    return dict(found.values())


def _companion_builds(request: Request, target: Target) -> list[Build]:
    return [program.build_for(target.arch) for program in request.companions.programs] if request.companions else []


def kernels_to_warm(requests: Iterable[Request], target: Target) -> dict[Kernel, list[Request]]:
    """Each distinct kernel that a call may launch, with the requests that need it."""
    found: dict[str, tuple[Kernel, list[Request]]] = {}
    for request, variant in product(servable(requests, target), variants_of(target)):
        with within(request.name):
            for kernel in _kernels(request, variant):
                users = found.setdefault(kernel.build.key, (kernel, []))[1]
                if not users or users[-1] is not request:
                    users.append(request)
    return dict(found.values())


def servable(requests: Iterable[Request], target: Target) -> Iterator[Request]:
    """Leaves out the optional requests that no kernel serves on this target."""
    for request in requests:
        try:
            if request.optional and request.problem.top_k:
                resolve_layer(request.problem, target, request.options)
            elif request.optional and request.problem.b_format:  # which plain kernels serve if none decodes it
                resolve(request.problem, target, request.options)
            elif request.optional:
                problem = described_by_config(request.problem, target, request.options)
                traits, wanted = demands_of(problem, target, request.options)
                choose_family(traits, target, wanted)
        except (ConfigError, UnsupportedError):
            warn_once(f"leaving out the model's {_kind_of(request)} calls, which no kernel serves as asked on {target}")
        else:
            yield request


def _kind_of(request: Request) -> str:
    problem = request.problem
    if problem.top_k:
        return f"{problem.b_format or problem.b_dtype or problem.dtype} moe"
    if problem.b_format:
        return f"packed {problem.b_format}"
    return f"{problem.scaling}-scaled {problem.dtype}" if problem.scaling else f"grouped {problem.dtype}"


def _kernels(request: Request, target: Target) -> Iterator[Kernel]:
    problem, ms, options = request.problem, request.ms, request.options
    if problem.is_empty:
        yield from () if problem.n else quantisers_of_a(problem, target)
        return
    if problem.top_k:
        yield from layer_kernels(problem, target, options)
        return
    if "m" not in options.dynamic and len(ms) > _MAX_STATIC_MS:
        raise ArgumentError(
            f"dynamic={options.dynamic!r} compiles M in, so a range may hold at most {_MAX_STATIC_MS} values of it, "
            f"not {'all' if ms == EVERY_M else len(ms)}; add m to dynamic"
        )
    if problem.m == 1 and not is_alike_at_every_m(problem):
        single_row = replace(problem, layout_a="row", layout_out="row")
        yield from _kernels(request._replace(problem=single_row, ms=ms[:1]), target)

    if (window := problem.convolution) and window.is_pointwise and not request.recording:
        # Only cropped images need the window. Whole ones make a plain GEMM, unless the config is for patches.
        with contextlib.suppress(ConfigError, UnsupportedError):
            yield from _kernels(request._replace(problem=without_window(problem)), target)

    caps = [min(options.sm_count, target.sm_count)] if options.sm_count else range(1, target.sm_count + 1)
    any_size = request.recording or problem.grouping or options.dynamic not in ("", "m")
    whole_set = any_size or len(ms) * len(caps) > _MAX_WORKLOADS
    # Each remainder of M may have an alignment, and so kernels, of its own.
    period = len(ms) if "m" not in options.dynamic else 1 if is_alike_at_every_m(problem) else FULL_ALIGNMENT
    for alike in (ms[first::period] for first in range(min(period, len(ms)))):
        first = replace(problem, m=alike[0])
        resolve(first, target, options)  # raises what a call would
        yield from (*quantisers_of_a(first, target), *quantisers_of_out(first, target))
        kernel_set, workload = kernels_for(first, target, options), workload_of(first, target, options)
        if whole_set:
            yield from kernel_set.kernels
        else:
            # constant_b is a promise about one call, so a cache must serve calls with it and without.
            settings = [*((cap, False) for cap in caps), (caps[-1], caps[-1] == target.sm_count)]
            yield from kernel_set.used_by(
                [workload._replace(m=m, sms=cap, constant_b=early) for m in alike for cap, early in settings]
            )
