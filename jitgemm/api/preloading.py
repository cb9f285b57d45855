"""Gets many kernels into a device's context at once."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from jitgemm.cache import misses
from jitgemm.cache.fetch import Fetched, fetch, find
from jitgemm.inputs.request import Request
from jitgemm.kernels.family import Kernel
from jitgemm.runtime import driver, modules
from jitgemm.warming.compiling import in_parallel
from jitgemm.warming.kernels import covering_command, kernels_to_warm


def load_all(requests: Iterable[Request], device: int, jobs: int | None) -> Iterator[str]:
    """Yields "compiled" or "cached" for each kernel."""
    target, major = driver.device(device).target, driver.cuda_version()[0]
    needs = kernels_to_warm(requests, target)
    misses.policy()  # a mistyped one should show at start-up

    def missed(*kernels: Kernel) -> None:
        commands = dict.fromkeys(covering_command(kernel, needs[kernel][0], target) for kernel in kernels)
        misses.missed(f"{len(kernels)} of the {len(needs)} kernels to preload", " && ".join(commands))

    # Looked for first, so that one message covers them all.
    absent = dict.fromkeys(kernel for kernel in needs if not modules.has_cubin(kernel) and not find(kernel, major))
    if absent:
        missed(*absent)

    def get(kernel: Kernel) -> tuple[Kernel, Fetched | None]:
        if modules.has_cubin(kernel):
            return kernel, None
        return kernel, fetch(kernel, major, None if kernel in absent else functools.partial(missed, kernel))

    # Loaded on this thread, since the context that is meant is the caller's.
    with contextlib.closing(in_parallel(get, needs, jobs)) as results:
        for kernel, fetched in results:
            for entry_point in filter(None, (kernel, kernel.summing)):
                modules.load(entry_point, device, functools.partial(missed, kernel), fetched)
            yield "compiled" if fetched and fetched.compiled else "cached"
