"""Gets many kernels into the disk cache at once."""

import random
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple, TypeVar

from jitgemm.cache import limit
from jitgemm.cache.fetch import fetch, find
from jitgemm.compiler import toolchain
from jitgemm.kernels.family import Kernel
from jitgemm.spec.errors import CompileError
from jitgemm.warming.limits import default_jobs

Result = TypeVar("Result")


class Outcome(NamedTuple):
    kernel: Kernel
    state: str  # "compiled", "cached", "failed" or "missing"
    reason: str | None = None


def fetch_all(kernels: Collection[Kernel], jobs: int | None = None) -> Iterator[Outcome]:
    """Outcomes as they arrive. Each kernel is saved as soon as it is built, so a run that is cut short resumes."""
    majors = _majors(kernels)
    return in_parallel(lambda kernel: _fetch(kernel, majors[kernel.arch]), kernels, jobs)


def find_all(kernels: Collection[Kernel]) -> Iterator[Outcome]:
    """Compiles and writes nothing."""
    majors = _majors(kernels)
    return (Outcome(kernel, "cached" if find(kernel, majors[kernel.arch]) else "missing") for kernel in kernels)


def confirmed(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Fails the kernels that later ones pushed out of the cache, so that success means that all are there."""
    if not any(outcome.state == "compiled" for outcome in outcomes):
        return list(outcomes)
    majors = _majors([outcome.kernel for outcome in outcomes])
    reason = f"kernels were pruned as others were warmed; raise {limit.VARIABLE}"
    return [
        outcome
        if outcome.reason or find(outcome.kernel, majors[outcome.kernel.arch])
        else Outcome(outcome.kernel, "failed", reason)
        for outcome in outcomes
    ]


def in_parallel(
    work: Callable[[Kernel], Result], kernels: Collection[Kernel], jobs: int | None
) -> Generator[Result, None, None]:
    """NVRTC releases the GIL, so threads compile in parallel."""
    # Ranks that took the kernels in the same order would all wait on one lock after another.
    shuffled = random.SystemRandom().sample(list(kernels), len(kernels))
    pool = ThreadPoolExecutor(jobs or default_jobs(), thread_name_prefix="jitgemm")
    try:
        for future in as_completed([pool.submit(work, kernel) for kernel in shuffled]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _majors(kernels: Collection[Kernel]) -> dict[str, int]:
    return {arch: toolchain.chosen_major(arch) for arch in {kernel.arch for kernel in kernels}}


def _fetch(kernel: Kernel, major: int) -> Outcome:
    try:
        fetched = fetch(kernel, major)
    except CompileError as error:
        return Outcome(kernel, "failed", str(error))
    except MemoryError:
        return Outcome(kernel, "failed", "a compile ran out of memory; run again with fewer jobs")
    if fetched.unsaved:
        return Outcome(kernel, "failed", fetched.unsaved)
    return Outcome(kernel, "compiled" if fetched.compiled else "cached")
