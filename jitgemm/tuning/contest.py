"""Which problems are tuned, and each one's search: the configs that race next, and the winner so far."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

from jitgemm.errors import ArgumentError
from jitgemm.planning.launch import Launch, multiplying
from jitgemm.planning.ranking import ranked
from jitgemm.planning.resolve import kernels_for, resolve, workload_of
from jitgemm.planning.roofline import roofline
from jitgemm.spec.config import Config, launch_fields
from jitgemm.spec.request import Request, flags_of, request_for_call
from jitgemm.spec.shapes import EVERY_M
from jitgemm.spec.target import Target
from jitgemm.testing.groups import uneven_shares, vector_for
from jitgemm.tuning.report import Timing, Tuned

FIRST_FIELD = 32
FINALISTS = 4

# The cost model is not wrong by this factor, so a config estimated so much slower than the best is not worth a compile.
_HOPELESS = 2.0

# A smaller lead is noise, and not worth a place in the weight's set of kernels.
_LEAST_LEAD = 1.01

# A heat is short, so a config that trails by less than this may still win a final.
_CLOSE = 1.05

MAX_PROBLEMS = 5000

# The sizes that servers pad to, closest together where the best config changes most often.
_USUAL_MS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_LARGEST_END = 65536  # a range that goes further stands for "any size"
_FEW = 8
_MOST_MASKED_ROWS = 32768  # of all groups together, or many experts would not fit in memory
_INDEXED_BLOCK = 128  # as DeepGEMM's callers lay their rows out


def sampled_ms(ms: range) -> list[int]:
    """All of a short range. Otherwise its ends, and the first value at or above each usual one."""
    if len(ms) <= _FEW:
        return list(ms)
    inside = (ms[bisect_left(ms, m)] for m in _USUAL_MS if m <= ms[-1])
    return sorted({ms[0], *inside, *([ms[-1]] if ms[-1] <= _LARGEST_END else [])})


def single_calls(requests: Iterable[Request]) -> list[Request]:
    """Those that stand for each request's range of M."""
    calls: dict[object, Request] = {}
    for request in requests:
        problem, options = request.problem, request.options
        ms = request.ms
        if problem.grouping == "counts" and ms == EVERY_M:
            ms = ms[: max(1, _MOST_MASKED_ROWS // max(1, problem.batch))]
        if problem.window and len(ms) > _FEW:
            raise ArgumentError("a convolution is tuned for one size of input at a time; give its batch and its image")
        for m in () if problem.is_empty else sampled_ms(ms):
            call = request_for_call(replace(problem, m=m), options)._replace(name=request.name)
            calls.setdefault((call.problem, options), call)
        if len(calls) > MAX_PROBLEMS:
            raise ArgumentError(f"the inputs make over {MAX_PROBLEMS} problems to tune, the limit for one run")
    return list(calls.values())


def uneven_groups(request: Request) -> tuple[list[int], int]:
    """A vector of groups to race the problem on, and their alignment."""
    problem, expected_m = request.problem, request.options.expected_m
    shares = uneven_shares(problem.batch, seed=problem.batch)
    typical = problem.m if expected_m is None else max(1, expected_m)
    if problem.grouping == "counts":
        return [max(1, min(round(share * typical), problem.m)) for share in shares], 1
    block = _INDEXED_BLOCK if problem.grouping == "indices" else 1
    blocks = problem.k if problem.grouping == "k" else math.ceil(min(problem.m, typical * problem.batch) / block)
    scale = blocks / sum(shares)
    ends = (round(share * scale) * block for share in accumulate(shares, initial=0.0))
    vector = vector_for(problem.grouping, [end - start for start, end in pairwise(ends)])
    return (vector + [-1] * problem.m)[: problem.m] if problem.grouping == "indices" else vector, block


class Contest:
    def __init__(self, request: Request, target: Target, exhaustive: bool) -> None:
        self.request, self._target = request, replace(target, tuned=False)
        problem, options = request.problem, request.options
        kernel = multiplying(resolve(problem, self._target, options)).kernel
        # A forced config decodes a packed weight, so the empty one stands for the planner's choice to unpack it first.
        planned = Config() if problem.b_format and not kernel.traits.b_format else kernel.config
        self.untuned = self.winner = replace(planned, **launch_fields(options.config))
        self._needs_sizes = kernel.traits.k_parts > 1  # which say where K is cut
        self._estimates = ranked(problem, self._target, options)
        self.rough_us = min(self._estimates.values())
        self._waiting = [
            config
            for place, (config, us) in enumerate(self._estimates.items())
            if exhaustive or place < FIRST_FIELD or us < self.rough_us * _HOPELESS
            # Another family may add in another order, and a row's bits would then depend on M.
            if config.kernel == planned.kernel or not options.batch_invariant
        ]
        if not planned.kernel:
            us = kernels_for(problem, self._target, options).microseconds(workload_of(problem, self._target, options))
            self._estimates = {self.untuned: us} | self._estimates
        self._field = len(self._waiting) if exhaustive else FIRST_FIELD
        self._heats: dict[Config, float] = {}
        self._final: dict[Config, float] = {}
        self.faults: dict[Config, str] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._waiting) and self.untuned not in self.faults

    @property
    def promise(self) -> float:
        """How much more racing may gain: the room above the roofline, and then how wrong the model has proved."""
        if self._final:
            return self._final[self.untuned] / self._final[self.winner]
        problem, options = self.request.problem, self.request.options
        roof = roofline(problem, self._target, workload_of(problem, self._target, options).sms, options.expected_m)
        return self.rough_us / max(roof.memory_us, roof.arithmetic_us) if roof else math.inf

    def launches(self, config: Config, any_size: bool = False) -> tuple[Launch, ...]:
        options = self.request.options
        any_size = any_size and bool(config.kernel) and not self._needs_sizes
        options = replace(options, config=config, dynamic="mnk" if any_size else options.dynamic)
        return resolve(self.request.problem, self._target, options)

    def next_heat(self) -> list[Config]:
        """The leader, as a yardstick, and the best estimates that have not raced. Each heat is twice the last."""
        field, self._waiting = self._waiting[: self._field], self._waiting[self._field :]
        self._field *= 2
        return list(dict.fromkeys((self.winner, *field)))

    def finalists_after(self, heat: Mapping[Config, float]) -> list[Config]:
        """Empty if the heat gives no reason for a final, or another one."""
        self._heats |= heat
        challengers = sorted((config for config in heat if config != self.winner), key=heat.__getitem__)[:FINALISTS]
        if self._final:
            challengers = [config for config in challengers if heat[config] < heat.get(self.winner, 0) * _CLOSE]
        if not heat or self.untuned in self.faults or (self._final and not challengers):
            return []
        return list(dict.fromkeys((self.untuned, self.winner, *challengers)))

    def decide(self, final: Mapping[Config, float]) -> Tuned | None:
        if self.untuned in final:
            fastest = min(final, key=final.__getitem__)
            self.winner = fastest if final[fastest] * _LEAST_LEAD < final[self.untuned] else self.untuned
            self._final = dict(final)
        return self.outcome

    @property
    def outcome(self) -> Tuned | None:
        if not self._final:
            return None
        heats, final, faults = self._heats, self._final, self.faults
        return Tuned(
            problem=self.request.problem,
            name=self.request.name,
            flags=flags_of(self.request),
            config=self.winner,
            us=final[self.winner],
            untuned_config=self.untuned,
            untuned_us=final[self.untuned],
            timings=tuple(
                Timing(config=c, estimated_us=us, heat_us=heats.get(c), final_us=final.get(c), fault=faults.get(c))
                for c, us in self._estimates.items()
                if c in heats or c in faults
            ),
        )
