"""Whether memory or arithmetic bounds a problem, from nominal peak rates. These are estimates, never measured."""

from math import prod
from typing import NamedTuple

from jitgemm.planning.resolve import workload_of
from jitgemm.spec.formats import DTYPES, FP8, scale_shapes
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target

# What the best kernels reach: a share of the nominal peaks, after a fixed time for the launch and the first loads.
SHARE_OF_PEAK = 0.85
LATENCY_US = 3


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
    103: _Card("B300", 148, 7700, 2250, 2250, 1100, 75, 1.2, 150),
    120: _Card("RTX 5090", 170, 1792, 210, 210, 105, 105, 1.6, 838),
}

# Those that differ from the card that stands for their compute capability, other than in their count of SMs.
_OTHER_CARDS = {
    "h100-nvl": _Card("H100 NVL", 132, 3900, 835, 835, 417, 60, 60, 1670),
    "h100-pcie": _Card("H100 PCIe", 114, 2000, 756, 756, 378, 51, 51, 1513),
    "h200": _Card("H200", 132, 4800, 989, 989, 495, 67, 67, 1979),
    "gh200": _Card("GH200", 132, 4000, 989, 989, 495, 67, 67, 1979),
    "h800": _Card("H800", 132, 3350, 989, 989, 495, 67, 1, 1979),
    "h20": _Card("H20", 78, 4000, 148, 148, 74, 44, 1, 296),
    "l4": _Card("L4", 58, 300, 121, 121, 60, 30.3, 0.47, 242),
    "gb200": _Card("GB200", 152, 8000, 2500, 2500, 1250, 80, 40, 5000),
}


class Roofline(NamedTuple):
    card: str
    memory_us: float
    arithmetic_us: float

    @property
    def bound(self) -> str:
        return "memory" if self.memory_us >= self.arithmetic_us else "arithmetic"


def roofline(problem: Problem, target: Target, sms: int, expected_m: int | None = None) -> Roofline | None:
    """The least time for each, on `sms` of the target's SMs. None for an architecture that has no figures."""
    card = _OTHER_CARDS.get(target.card or "") or _CARDS.get(target.capability)
    if card is None:
        return None
    traits = problem.multiplied.traits
    # Smaller cards of a kind have less of both. A cap on SMs leaves the whole memory system in use.
    bytes_per_us = card.gb_per_second * 1e3 * target.sm_count / card.sm_count
    rate = 2 * card.fp16 if traits.dtype in FP8 else getattr(card, "tf32" if traits.tf32 else traits.dtype)
    operations_per_us = rate * 1e6 * sms / card.sm_count
    m, _, k, count, *_ = workload_of(problem, target, Options(expected_m=expected_m))  # of a typical group
    operations = 2 * count * m * problem.n * k
    return Roofline(card.name, _least_bytes(problem, count, m, k) / bytes_per_us, operations / operations_per_us)


def _least_bytes(problem: Problem, count: int, m: int, k: int) -> float:
    """With every element moved once."""

    def size(dtype: str | None) -> int:
        return DTYPES[dtype].bytes if dtype else 0

    n, traits = problem.n, problem.traits
    distinct = traits.window.distinct_share if traits.window else 1
    weight = blocks.matrix_bytes(n, k) if (blocks := problem.blocks) else n * k * size(traits.b_dtype)
    row = distinct * k * size(traits.dtype) + problem.out_columns * size(traits.dtype_of("out"))
    row += n * size(traits.c_dtype)
    arrays = [kind for kind in traits.slots.values() if kind]
    operands = sum(size(x.dtype) * m ** ("m" in x.axes) * problem.out_columns ** ("n" in x.axes) for x in arrays)
    each = weight + m * row + operands
    scales = traits.scaling and sum(map(prod, scale_shapes(traits.scaling, (m,), n, k)))
    return count * (each + (scales or 0) * size("fp32")) + n * size(traits.bias_dtype)
