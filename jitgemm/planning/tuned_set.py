"""A weight's set of kernels, with the winners of tuning among them."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from jitgemm.kernels.family import Kernel, Workload
from jitgemm.planning.kernel_set import KernelSet
from jitgemm.spec.basics import ceil_div

# The planner's first picks keep their places, so that every cap and every size that nobody tuned is still served well.
_RESERVED = 12


class Winner(NamedTuple):
    workload: Workload
    kernel: Kernel
    us: float
    untuned_us: float


class TunedSet:
    """Answers as a `KernelSet` does. It holds no kernel but winners and members of the untuned set."""

    def __init__(self, untuned: KernelSet, winners: Iterable[Winner]) -> None:
        winners = list(winners)
        gains: dict[Kernel, float] = defaultdict(float)
        for winner in winners:
            gains[winner.kernel] += winner.untuned_us / winner.us - 1
        planned = untuned.kernels  # in the order of the greedy choice, so the last are the least missed
        by_claim = (*planned[:_RESERVED], *sorted(gains, key=lambda kernel: -gains[kernel]), *planned[_RESERVED:])
        self.kernels = list(islice(dict.fromkeys(by_claim), untuned.most))
        self._untuned, self._modelled = untuned, untuned.with_members(kernel.config for kernel in self.kernels)
        self._winners = {winner: untuned.best(winner.workload) for winner in winners if winner.kernel in self.kernels}

    def winner_for(self, workload: Workload) -> Winner | None:
        """A result carries over to an M where it is the same race: the same two kernels, with as many tiles each."""
        near = [winner for winner in self._winners if self._has_same_tiles(winner, workload)]
        rival = self._untuned.best(workload) if near else None
        same = (winner for winner in near if self._winners[winner] is rival)
        return min(same, key=lambda winner: abs(winner.workload.m - workload.m), default=None)

    def best(self, workload: Workload) -> Kernel:
        winner = self.winner_for(workload)
        return winner.kernel if winner else self._modelled.best(workload)

    def used_by(self, workloads: list[Workload]) -> list[Kernel]:
        """At least the kernels that `best` gives for these workloads, with `constant_b` or without."""
        by_cap = defaultdict(list)
        for workload in workloads:
            by_cap[workload.sms].append(workload)
        won = (
            winner.kernel
            for winner in self._winners
            if any(
                self._has_same_tiles(winner, workload._replace(constant_b=winner.workload.constant_b))
                for workload in by_cap[winner.workload.sms]
            )
        )
        return list(dict.fromkeys((*self._modelled.used_by(workloads), *won)))

    def microseconds(self, workload: Workload) -> float:
        winner = self.winner_for(workload)
        return winner.us if winner else self._modelled.microseconds(workload)

    def _has_same_tiles(self, winner: Winner, workload: Workload) -> bool:
        heights = (kernel.cluster_tile[0] for kernel in (winner.kernel, self._winners[winner]))
        tuned_m = winner.workload.m
        return workload._replace(m=tuned_m) == winner.workload and all(
            ceil_div(workload.m, height) == ceil_div(tuned_m, height) for height in heights
        )
