"""Gets many kernels into the disk cache at once, in as many threads as the container has room for."""

import contextlib
import math
import os
import random
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from jitgemm.errors import CompileError
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import fetch, find

Item = TypeVar("Item")
Result = TypeVar("Result")


class Outcome(NamedTuple):
    build: Build
    state: str  # "compiled", "cached", "failed" or "missing"
    reason: str | None = None


def fetch_all(builds: Collection[Build], jobs: int | None = None) -> Iterator[Outcome]:
    """Outcomes as they arrive. Each kernel is saved as soon as it is built, so a run that is cut short resumes."""
    return in_parallel(_fetch, builds, jobs)


def find_all(builds: Collection[Build]) -> Iterator[Outcome]:
    """Compiles and writes nothing."""
    return (Outcome(build, "cached" if find(build) else "missing") for build in builds)


def confirmed(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Fails the kernels that later ones pushed out of the cache, so that success means that all are there."""
    if not any(outcome.state == "compiled" for outcome in outcomes):
        return list(outcomes)
    reason = "kernels were pruned as others were warmed; raise JITGEMM_CACHE_LIMIT"
    return [
        outcome if outcome.reason or find(outcome.build) else Outcome(outcome.build, "failed", reason)
        for outcome in outcomes
    ]


def in_parallel(
    work: Callable[[Item], Result], builds: Collection[Item], jobs: int | None
) -> Generator[Result, None, None]:
    """NVRTC releases the GIL, so threads compile in parallel."""
    # Ranks that took the kernels in the same order would all wait on one lock after another.
    shuffled = random.SystemRandom().sample(list(builds), len(builds))
    pool = ThreadPoolExecutor(jobs or default_jobs(), thread_name_prefix="jitgemm")
    try:
        for future in as_completed([pool.submit(work, build) for build in shuffled]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _fetch(build: Build) -> Outcome:
    try:
        fetched = fetch(build)
    except CompileError as error:
        return Outcome(build, "failed", str(error))
    except MemoryError:
        return Outcome(build, "failed", "a compile ran out of memory; run again with fewer jobs")
    if fetched.unsaved:
        return Outcome(build, "failed", fetched.unsaved)
    return Outcome(build, "compiled" if fetched.compiled else "cached")


MAX_DEFAULT_JOBS = 16

# What the process holds with NVRTC loaded, and what each compile in flight adds, both rounded well up.
_BASE_BYTES = 256 << 20
_JOB_BYTES = 64 << 20

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def default_jobs() -> int:
    """A container sees the host's CPUs and memory, but may not use them."""
    by_memory = ((limit - _BASE_BYTES) // _JOB_BYTES for limit in _memory_limits())
    return max(1, min(MAX_DEFAULT_JOBS, len(os.sched_getaffinity(0)), *_cpu_limits(), *by_memory))


def _cpu_limits() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def _memory_limits() -> Iterator[int]:
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from _numbers(folder / name)


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's control group and all above it, in either version. In a container, only the top may exist."""
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, inside = _CGROUPS / (controller if controllers else ""), PurePosixPath(group.lstrip("/"))
                yield from (mount / part for part in (inside, *inside.parents))


def _numbers(*paths: Path) -> list[int]:
    """Empty if a file is absent or says "max"."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
