"""A packed weight's set of kernels: those that decode it in every tile, and plain ones for after it is unpacked."""

from typing import NamedTuple

from jitgemm.kernels.copies import packed_copy
from jitgemm.kernels.family import Kernel, Workload
from jitgemm.kernels.portable.cost import CYCLES_PER_MICROSECOND, chip_of
from jitgemm.planning.kernel_set import KernelSet
from jitgemm.planning.tuned_set import TunedSet, Winner
from jitgemm.spec.packing import Blocks
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

# With the two that copy, these make up a weight's 32.
MOST_DECODING, MOST_PLAIN = 24, 6

# Where there is a choice, the plain kernels are chosen for, and used from, this many rows of `a`.
LEAST_ROWS_TO_UNPACK = 1024

_UNPACKING_LAUNCH_US = 2

# Long GEMMs run at the power limit, where decoding slows the clock. The short races that the models are fitted to
# cannot see that. This is a share of the time, for each instruction that a pair of weights takes.
_POWER_PER_INSTRUCTION = 0.007


class PackedSet(NamedTuple):
    """Answers as a `KernelSet` does. Either of the two sets may be missing."""

    decoding: KernelSet | TunedSet | None
    plain: KernelSet | None
    traits: Traits
    blocks: Blocks
    target: Target
    gathers: bool

    @property
    def kernels(self) -> list[Kernel]:
        return self._with_copies([kernel for each in (self.decoding, self.plain) if each for kernel in each.kernels])

    def used_by(self, workloads: list[Workload]) -> list[Kernel]:
        """At least the kernels that are launched for these workloads."""
        large = [each for each in workloads if self._may_unpack(each)]
        decoding = self.decoding.used_by(workloads) if self.decoding else []
        return self._with_copies(decoding + (self.plain.used_by(large) if self.plain and large else []))

    def best(self, workload: Workload) -> Kernel:
        """The kernel that multiplies."""
        return self._way(workload)[0].best(workload)

    def microseconds(self, workload: Workload) -> float:
        return self._way(workload)[1]

    def winner_for(self, workload: Workload) -> Winner | None:
        return self.decoding.winner_for(workload) if isinstance(self.decoding, TunedSet) else None

    def copies_before(self, kernel: Kernel) -> list[Kernel]:
        operands = "a" * self.gathers + "b" * (not kernel.traits.b_format)
        return [packed_copy(operand, self.traits, self.target) for operand in operands]

    def _may_unpack(self, workload: Workload) -> bool:
        return not self.decoding or workload.m >= LEAST_ROWS_TO_UNPACK

    def _way(self, workload: Workload) -> tuple[KernelSet | TunedSet, float]:
        ways = [(self.decoding, self.decoding.microseconds(workload))] if self.decoding else []
        if self.plain and self._may_unpack(workload) and not self.winner_for(workload):
            _, n, k, batch, sms, *_ = workload
            moved = batch * (self.blocks.matrix_bytes(n, k) + 2 * n * k)
            unpacking = _UNPACKING_LAUNCH_US + moved / (chip_of(self.target).dram_bytes * CYCLES_PER_MICROSECOND * sms)
            ways.append((self.plain, self.plain.microseconds(workload) + unpacking))
        slowed = 1 + _POWER_PER_INSTRUCTION * self.blocks.known.instructions
        return min(ways, key=lambda way: way[1] * (slowed if way[0] is self.decoding else 1))

    def _with_copies(self, kernels: list[Kernel]) -> list[Kernel]:
        return list(dict.fromkeys([*kernels, *(each for kernel in kernels for each in self.copies_before(kernel))]))
