"""Finds the kernels that some problems will need, and gets them into the disk cache. Needs no GPU."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import NamedTuple

from jitgemm.cache.fetch import fetch
from jitgemm.cache.key import key_of
from jitgemm.compiler import toolchain
from jitgemm.kernels.family import Kernel, Workload
from jitgemm.planning.resolve import kernels_for, resolve
from jitgemm.spec.errors import ArgumentError, CompileError
from jitgemm.spec.options import Options
from jitgemm.spec.problem import FULL_ALIGNMENT, Problem
from jitgemm.spec.target import Target

_MAX_DEFAULT_JOBS = 16

# Beyond this many pairs of M and sm_count, taking the weight's whole set is quicker than asking which of it they use.
_MAX_WORKLOADS = 40_000

# Each M has kernels of its own when it is compiled in.
_MAX_STATIC_MS = 256


class Outcome(NamedTuple):
    state: str  # "compiled", "cached" or "failed"
    reason: str | None = None


def kernels_to_warm(problems: Iterable[tuple[Problem, int]], target: Target, options: Options) -> list[Kernel]:
    """Each problem comes with the last M of a range. With no `sm_count` in the options, every cap is covered."""
    kernels = (kernel for problem, last_m in problems for kernel in _kernels(problem, last_m, target, options))
    return list({key_of(kernel): kernel for kernel in kernels}.values())


def fetch_all(kernels: Sequence[Kernel], jobs: int | None = None) -> Iterator[Outcome]:
    """Outcomes as they arrive. NVRTC releases the GIL, so threads compile in parallel."""
    major = toolchain.chosen_major()
    pool = ThreadPoolExecutor(jobs or min(_MAX_DEFAULT_JOBS, len(os.sched_getaffinity(0))))
    try:
        for future in as_completed([pool.submit(_fetch, kernel, major) for kernel in kernels]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _kernels(problem: Problem, last_m: int, target: Target, options: Options) -> Iterator[Kernel]:
    if problem.m == 1 and "col" in (problem.layout_a, problem.layout_out):  # a single row is read as row-major
        yield from _kernels(replace(problem, layout_a="row", layout_out="row"), 1, target, options)
    ms = range(problem.m, last_m + 1)
    if "m" not in options.dynamic and len(ms) > _MAX_STATIC_MS:
        raise ArgumentError(
            f"dynamic={options.dynamic!r} compiles M in, so a range may hold at most {_MAX_STATIC_MS} values of it, "
            f"not {len(ms)}; add m to dynamic"
        )
    caps = [min(options.sm_count, target.sm_count)] if options.sm_count else range(1, target.sm_count + 1)
    # A column-major array's alignment depends on M, so each remainder of M may have kernels of its own.
    period = FULL_ALIGNMENT if "m" in options.dynamic else len(ms)
    for alike in (ms[first::period] for first in range(min(period, len(ms)))):
        first = replace(problem, m=alike[0])
        resolve(first, target, options)  # raises what a call would
        kernel_set = kernels_for(first, target, options)
        if len(ms) * len(caps) > _MAX_WORKLOADS:
            yield from kernel_set.kernels
        else:
            yield from kernel_set.used_by(
                [Workload(m, first.n, first.k, first.batch, cap) for m in alike for cap in caps]
            )


def _fetch(kernel: Kernel, major: int) -> Outcome:
    try:
        fetched = fetch(kernel, major)
    except CompileError as error:
        return Outcome("failed", str(error))
    if fetched.unsaved:
        return Outcome("failed", fetched.unsaved)
    return Outcome("compiled" if fetched.compiled else "cached")
