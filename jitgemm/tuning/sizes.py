"""The single calls that stand for a request's range of M."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace

from jitgemm.errors import ArgumentError
from jitgemm.spec.request import Request
from jitgemm.spec.shapes import EVERY_M

MAX_PROBLEMS = 5000

# The sizes that servers pad to, closest together where the best config changes most often.
_RUNGS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_LARGEST_END = 65536  # a range that goes further stands for "any size"
_FEW = 8
_MOST_MASKED_ROWS = 32768  # of all groups together, or many experts would not fit in memory


def rungs_of(ms: range) -> list[int]:
    """All of a short range. Otherwise its ends, and the first value at or above each rung."""
    if len(ms) <= _FEW:
        return list(ms)
    inside = (ms[bisect_left(ms, rung)] for rung in _RUNGS if rung <= ms[-1])
    return sorted({ms[0], *inside, *([ms[-1]] if ms[-1] <= _LARGEST_END else [])})


def single_calls(requests: Iterable[Request]) -> list[Request]:
    calls: dict[object, Request] = {}
    for request in requests:
        problem, options = request.problem, request.options
        ms = request.ms
        if problem.grouping == "counts" and ms == EVERY_M:
            ms = ms[: max(1, _MOST_MASKED_ROWS // max(1, problem.batch))]
        if problem.window and len(ms) > _FEW:
            raise ArgumentError("a convolution is tuned for one size of input at a time; give its batch and its image")
        for m in () if problem.is_empty else rungs_of(ms):
            call = Request(replace(problem, m=m), range(m, m + 1), options, request.name)
            calls.setdefault((call.problem, options), call)
        if len(calls) > MAX_PROBLEMS:
            raise ArgumentError(f"the inputs make over {MAX_PROBLEMS} problems to tune, the limit for one run")
    return list(calls.values())
