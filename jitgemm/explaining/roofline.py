"""Whether memory or arithmetic bounds a problem, from nominal peak rates. These are estimates, never measured."""

from typing import NamedTuple

from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target


class _Card(NamedTuple):
    name: str
    sm_count: int
    gb_per_second: float
    # Dense, in 10**12 operations a second.
    fp16: float
    bf16: float
    tf32: float
    fp32: float
    fp64: float
    int8: float


# One card stands for each compute capability. Turing has no bf16 or tf32 instructions, so those run as fp32 does.
_CARDS = {
    75: _Card("T4", 40, 320, 65, 8.1, 8.1, 8.1, 0.25, 130),
    80: _Card("A100", 108, 2039, 312, 312, 156, 19.5, 19.5, 624),
    86: _Card("A10", 72, 600, 125, 125, 62.5, 31.2, 0.49, 250),
    89: _Card("L40S", 142, 864, 362, 362, 183, 91.6, 1.4, 733),
    90: _Card("H100 SXM", 132, 3350, 989, 989, 495, 67, 67, 1979),
    100: _Card("B200", 148, 7700, 2250, 2250, 1100, 75, 37, 4500),
    120: _Card("RTX 5090", 170, 1792, 210, 210, 105, 105, 1.6, 838),
}


class Roofline(NamedTuple):
    card: str
    memory_us: float
    arithmetic_us: float

    @property
    def bound(self) -> str:
        return "memory" if self.memory_us >= self.arithmetic_us else "arithmetic"


def roofline(problem: Problem, target: Target, sms: int) -> Roofline | None:
    """The least time for each, on `sms` of the target's SMs. None for an architecture that has no figures."""
    card = _CARDS.get(target.capability)
    if card is None:
        return None
    traits = problem.traits
    # Smaller cards of a kind have less of both. A cap on SMs leaves the whole memory system in use.
    bytes_per_us = card.gb_per_second * 1e3 * target.sm_count / card.sm_count
    operations_per_us = getattr(card, "tf32" if traits.tf32 else traits.dtype) * 1e6 * sms / card.sm_count
    operations = 2 * problem.batch * problem.m * problem.n * problem.k
    return Roofline(card.name, _least_bytes(problem) / bytes_per_us, operations / operations_per_us)


def _least_bytes(problem: Problem) -> int:
    """With every element moved once."""

    def size(dtype: str | None) -> int:
        return DTYPES[dtype].bytes if dtype else 0

    m, n, k, traits = problem.m, problem.n, problem.k, problem.traits
    each = (m + n) * k * size(traits.dtype) + m * (
        problem.out_columns * size(traits.out_dtype) + n * size(traits.c_dtype)
    )
    return problem.batch * each + n * size(traits.bias_dtype)
