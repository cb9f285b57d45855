"""Gets many kernels into the disk cache at once."""

import random
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple, TypeVar

from jitgemm.errors import CompileError
from jitgemm.jit import toolchain
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import fetch, find
from jitgemm.jit.jobs import default_jobs

Item = TypeVar("Item")
Result = TypeVar("Result")


class Outcome(NamedTuple):
    build: Build
    state: str  # "compiled", "cached", "failed" or "missing"
    reason: str | None = None


def fetch_all(builds: Collection[Build], jobs: int | None = None) -> Iterator[Outcome]:
    """Outcomes as they arrive. Each kernel is saved as soon as it is built, so a run that is cut short resumes."""
    majors = _majors(builds)
    return in_parallel(lambda build: _fetch(build, majors[build.arch]), builds, jobs)


def find_all(builds: Collection[Build]) -> Iterator[Outcome]:
    """Compiles and writes nothing."""
    majors = _majors(builds)
    return (Outcome(build, "cached" if find(build, majors[build.arch]) else "missing") for build in builds)


def confirmed(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Fails the kernels that later ones pushed out of the cache, so that success means that all are there."""
    if not any(outcome.state == "compiled" for outcome in outcomes):
        return list(outcomes)
    majors = _majors([outcome.build for outcome in outcomes])
    reason = "kernels were pruned as others were warmed; raise JITGEMM_CACHE_LIMIT"
    return [
        outcome
        if outcome.reason or find(outcome.build, majors[outcome.build.arch])
        else Outcome(outcome.build, "failed", reason)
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


def _majors(builds: Collection[Build]) -> dict[str, int]:
    return {arch: toolchain.chosen_major(arch) for arch in {build.arch for build in builds}}


def _fetch(build: Build, major: int) -> Outcome:
    try:
        fetched = fetch(build, major)
    except CompileError as error:
        return Outcome(build, "failed", str(error))
    except MemoryError:
        return Outcome(build, "failed", "a compile ran out of memory; run again with fewer jobs")
    if fetched.unsaved:
        return Outcome(build, "failed", fetched.unsaved)
    return Outcome(build, "compiled" if fetched.compiled else "cached")
