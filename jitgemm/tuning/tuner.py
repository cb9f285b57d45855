"""Runs many problems' contests within a budget: compile, check, race, race the finalists, store."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, zip_longest
from typing import NamedTuple

from jitgemm import process
from jitgemm.errors import CompileError, DriverError, Error
from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import Fetched, fetch
from jitgemm.jit.parallel import default_jobs, fetch_all
from jitgemm.kernels.family import Kernel
from jitgemm.planning.demands import sizes_of
from jitgemm.planning.launch import Launch, multiplying, workspace_of
from jitgemm.planning.ranking import described_by_config
from jitgemm.planning.resolve import kernels_for, resolve
from jitgemm.planning.results import results_on
from jitgemm.process import RecentCalls, log
from jitgemm.spec.config import Config
from jitgemm.spec.documents import within
from jitgemm.spec.request import Request, flags_of
from jitgemm.testing import timing
from jitgemm.testing.operands import RandomOperands
from jitgemm.text import counted
from jitgemm.tuning.contest import FINALISTS, Contest, single_calls, uneven_groups
from jitgemm.tuning.report import TuneReport, contender_name
from jitgemm.tuning.storing import store
from jitgemm.workloads.warming import servable

Field = dict[Config, tuple[Launch, ...]]


class Length(NamedTuple):
    rounds: int
    turn_us: float


HEAT, FINAL = Length(3, timing.TURN_US / 2), Length(21, timing.TURN_US)

_SAMPLE = (3, 32, 48)  # the matrices, rows and columns of a result that are checked


class Stage(NamedTuple):
    """Work that is done by iterating over `steps`."""

    label: str
    total: int
    steps: Iterable[object]


def operands_for(request: Request, field: Field, device: int) -> RandomOperands:
    workspace_bytes = max(map(workspace_of, field.values()))
    return RandomOperands(request.problem, device, _SAMPLE, *uneven_groups(request), workspace_bytes=workspace_bytes)


class Tuner:
    def __init__(
        self,
        requests: Iterable[Request],
        device: int,
        *,
        budget: float | None,
        exhaustive: bool,
        stores: bool,
        jobs: int | None,
    ) -> None:
        self._start = time.monotonic()
        self._deadline, self._widens = self._start + (budget or math.inf), budget is not None
        self._device, self._target = device, driver.device(device).target
        self._stores, self._jobs = stores, jobs or default_jobs()
        self._contests = []
        self._failures: dict[str, None] = {}
        named = list(requests)
        self._left_out = sum(bool(request.problem.top_k) for request in named)
        for request in single_calls(servable((each for each in named if not each.problem.top_k), self._target)):
            with within(request.name):
                if described_by_config(request.problem, self._target, request.options) == request.problem:
                    self._contests.append(Contest(request, self._target, exhaustive))
                else:
                    self._failures[f"{flags_of(request)}: no kernel decodes this weight, so none can be tuned"] = None
        # Kernels that take every size as an argument let several weights share their heats' compiles.
        self._shares = len({sizes_of(each.request.problem, each.request.options) for each in self._contests}) > 1
        self._abandoned: set[Contest] = set()
        self._stored: dict[Contest, None] = {}

    def stages(self) -> Iterator[Stage]:
        """Every problem gets its first heat before any gets a second."""
        label = "tuning"
        while self._has_time() and (contests := [c for c in self._contests if c.is_open and c not in self._abandoned]):
            yield Stage(label, len(contests), self._pass(sorted(contests, key=lambda contest: -contest.promise)))
            label = "trying more configs"
            if not self._widens:
                break
        if kernels := self._changed_kernels():
            yield Stage("warming", len(kernels), self._warm(kernels))

    def report(self) -> TuneReport:
        """What has been found so far."""
        contests = self._contests
        faults = (
            f"{flags_of(contest.request)} with {contender_name(config)}: {fault}"
            for contest in contests
            for config, fault in contest.faults.items()
        )
        unraced = (contest for contest in contests if contest.outcome is None and contest not in self._abandoned)
        return TuneReport(
            gpu=str(self._target.card),
            results=tuple(filter(None, (contest.outcome for contest in contests))),
            skipped=sum(contest.untuned not in contest.faults for contest in unraced),
            left_out=self._left_out,
            failures=(*faults, *self._failures),
            seconds=time.monotonic() - self._start,
        )

    def logged_report(self) -> TuneReport:
        report = self.report()
        for failure in report.failures:
            log.error("%s", failure)
        if report.left_out:
            log.warning("left out %s: the cost model chooses moe's kernels", counted(report.left_out, "expert layer"))
        for request in self._unplaced():
            log.warning("the winner for %s is not used: others that gain more fill its weight's set", request.shape)
        return report

    def _unplaced(self) -> list[Request]:
        """The stored problems whose winners found no place in their weight's set of kernels."""
        return [
            contest.request
            for contest in self._stored
            if multiplying(resolve(contest.request.problem, self._target, contest.request.options)).kernel
            is not multiplying(contest.launches(contest.winner)).kernel
        ]

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _pass(self, contests: Sequence[Contest]) -> Iterator[Contest]:
        """A few at once, whose finalists fill the cores. Nothing compiles during a race, which it would disturb."""
        size = max(1, self._jobs // FINALISTS)
        for some in (contests[start : start + size] for start in range(0, len(contests), size)):
            if not self._has_time():
                return
            heats = {contest: contest.next_heat() for contest in some}
            fields = self._loaded(heats, self._shares, self._deadline)
            finals = {contest: contest.finalists_after(self._race(contest, fields[contest], HEAT)) for contest in some}
            for contest, field in self._loaded(finals, False, math.inf).items():
                times = self._race(contest, field, FINAL)
                if contest.decide(times) and contest.untuned in times and self._stores:
                    self._store(contest)
                yield contest

    def _loaded(self, entries: Mapping[Contest, list[Config]], any_size: bool, deadline: float) -> dict[Contest, Field]:
        """The launches of the configs that compile before the deadline, and load. Best estimates go first."""
        fields = {
            contest: {config: contest.launches(config, any_size) for config in configs}
            for contest, configs in entries.items()
        }
        in_turn = filter(None, chain.from_iterable(zip_longest(*(field.values() for field in fields.values()))))
        builds = (launch.kernel.build for launches in in_turn for launch in launches if not launch.adds_up)
        kernels = {build.key: build for build in builds if not modules.has_cubin(build)}
        major = driver.cuda_version()[0]

        def compiled(build: Build) -> Fetched | CompileError | None:
            try:
                return fetch(build, major) if time.monotonic() < deadline else None
            except CompileError as error:
                return error

        with ThreadPoolExecutor(self._jobs, thread_name_prefix="jitgemm") as pool:
            cubins = dict(zip(kernels, pool.map(compiled, kernels.values()), strict=True))

        def loads(contest: Contest, config: Config, launches: Sequence[Launch]) -> bool:
            try:
                for launch in launches:
                    cubin = cubins.get(key := launch.kernel.build.key)
                    if key in cubins and cubin is None:
                        return False
                    if isinstance(cubin, CompileError):
                        raise cubin
                    modules.load(launch.kernel.function, self._device, fetched=cubin)
            except (CompileError, DriverError) as error:
                contest.faults[config] = str(error)
                return False
            return True

        return {
            contest: {config: launches for config, launches in field.items() if loads(contest, config, launches)}
            for contest, field in fields.items()
        }

    def _race(self, contest: Contest, field: Field, length: Length) -> dict[Config, float]:
        """The times of the configs whose results are right."""
        if not field:
            return {}
        with driver.on_device(self._device):
            try:
                operands = operands_for(contest.request, field, self._device)
            except DriverError as error:  # most likely, it does not fit in the free memory
                self._abandoned.add(contest)
                self._failures[f"{flags_of(contest.request)}: cannot make its operands: {error}"] = None
                return {}
            right = {}
            for config, launches in field.items():
                call = operands.call_of(launches)
                if fault := operands.fault_in(call):
                    contest.faults[config] = fault
                else:
                    right[config] = call
            calls = timing.calls_per_turn(operands.copies, contest.rough_us, length.turn_us)
            return timing.race(right, operands.copies, calls, length.rounds)

    def _store(self, contest: Contest) -> None:
        assert contest.outcome
        try:
            store(contest.request, contest.outcome, self._target)
        except Error as error:
            self._failures[str(error)] = None
        else:
            self._stored[contest] = None
            results_on.forget()
            process.current.calls = RecentCalls()  # so that this process's own calls are planned again

    def _changed_kernels(self) -> list[Kernel]:
        """A winner can take another kernel's place, whose calls then go to a third that may not be in the cache."""
        sets = (kernels_for(each.request.problem, self._target, each.request.options) for each in self._stored)
        return list(dict.fromkeys(kernel for each in sets for kernel in each.kernels))

    def _warm(self, kernels: list[Kernel]) -> Iterator[object]:
        for outcome in fetch_all([kernel.build for kernel in kernels], self._jobs):
            if outcome.reason:
                self._failures[outcome.reason] = None
            yield outcome
