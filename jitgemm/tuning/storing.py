"""Adds a tuning result to the writable cache folder."""

import contextlib
import time

from jitgemm.jit.cache import pruning
from jitgemm.jit.cache.kinds import TUNED
from jitgemm.planning import results
from jitgemm.planning.demands import demands_of, sizes_of
from jitgemm.planning.resolve import workload_of
from jitgemm.settings import cache_root
from jitgemm.spec.request import Request
from jitgemm.spec.target import Target
from jitgemm.tuning.report import Tuned


def store(request: Request, outcome: Tuned, target: Target) -> None:
    """Replaces the earlier results for the same call. Of two tuners that do so at once, the later one's holds."""

    def call_of(each: Request | results.Result) -> object:
        problem, options = each.problem, each.options
        return demands_of(problem, target, options), workload_of(problem, target, options)

    gpu, sizes = results.gpu_name(target), sizes_of(request.problem, request.options)
    earlier = [each for each in results.stored(gpu, sizes) if call_of(each.result) == call_of(request)]
    # A read-only layer's result cannot be deleted, and may come from a machine whose clock is ahead.
    now = max([time.time(), *(each.result.tuned_at + 0.01 for each in earlier)])
    numbers = (round(number, 3) for number in (outcome.us, outcome.untuned_us, now))
    result = results.Result(request.problem, request.options, outcome.config, *numbers)
    TUNED.write(result.content(), f"{gpu}/{results.sizes_name(sizes)}-")
    for each in earlier:
        if each.root == cache_root():
            with contextlib.suppress(OSError):  # it is outdated all the same
                pruning.remove(each.root, each.name)
