"""Gets the kernels of many requests into the disk cache, or into a device's context."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jitgemm import settings
from jitgemm.dispatch.first_use import covering_command
from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.jit.cache.fetch import Fetched, fetch, find, missed
from jitgemm.jit.parallel import in_parallel
from jitgemm.kernels.family import Kernel
from jitgemm.spec import checks
from jitgemm.spec.request import Request
from jitgemm.workloads.kernels import kernels_to_warm


def load_all(requests: Iterable[Request], device: int, jobs: int | None) -> Iterator[str]:
    """Yields "compiled" or "cached" for each kernel."""
    target, major = driver.device(device).target, driver.cuda_version()[0]
    needs = kernels_to_warm(requests, target)
    settings.on_miss()  # a mistyped one should show at start-up

    def note_miss(*kernels: Kernel) -> None:
        commands = dict.fromkeys(covering_command(kernel, needs[kernel][0], target) for kernel in kernels)
        missed(f"{len(kernels)} of the {len(needs)} kernels to preload", " && ".join(commands))

    # Looked for first, so that one message covers them all.
    absent = dict.fromkeys(each for each in needs if not modules.has_cubin(each.build) and not find(each.build, major))
    if absent:
        note_miss(*absent)

    def get(kernel: Kernel) -> tuple[Kernel, Fetched | None]:
        if modules.has_cubin(kernel.build):
            return kernel, None
        return kernel, fetch(kernel.build, major, None if kernel in absent else functools.partial(note_miss, kernel))

    # Loaded on this thread, since the context that is meant is the caller's.
    with contextlib.closing(in_parallel(get, needs, jobs)) as results:
        for kernel, fetched in results:
            for entry_point in filter(None, (kernel, kernel.summing)):
                modules.load(entry_point.function, device, functools.partial(note_miss, kernel), fetched)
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
