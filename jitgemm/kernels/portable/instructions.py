"""The mma.sync instructions, and how one 16 x 8 product over a substep is made of them."""

from typing import Any

from jitgemm.spec.config import Triple
from jitgemm.spec.formats import DTYPES, FORMATS
from jitgemm.spec.target import Target

# For each dtype, preferred first: (M, N, K), and the first compute capability that has it.
_SHAPES: dict[str, dict[Triple, int]] = {
    "fp16": {(16, 8, 16): 80, (16, 8, 8): 75},
    "bf16": {(16, 8, 16): 80, (16, 8, 8): 80},
    "fp32": {(16, 8, 8): 80, (16, 8, 4): 80},
    "int8": {(16, 8, 32): 80, (16, 8, 16): 80, (8, 8, 16): 75},
    "e4m3": {(16, 8, 32): 89},
    "e5m2": {(16, 8, 32): 89},
    "fp64": {(16, 8, 4): 90, (16, 8, 8): 90, (16, 8, 16): 90, (8, 8, 4): 80},
}


def available(dtype: str, target: Target) -> list[Triple]:
    return [shape for shape, oldest in _SHAPES.get(dtype, {}).items() if target.capability >= oldest]


def unit_k(dtype: str) -> int:
    """The K that one register of each of four lanes spans."""
    return 4 if dtype == "fp64" else 16 // DTYPES[dtype].bytes


def substep_k(dtype: str, instruction: Triple) -> int:
    """ldmatrix reads two units at a time. fp64 is read by plain loads."""
    return instruction[2] if dtype == "fp64" else 2 * unit_k(dtype)


def constants(dtype: str, b_dtype: str, instruction: Triple) -> dict[str, Any]:
    m, n, k = instruction
    units, halves, spanned = substep_k(dtype, instruction) // unit_k(dtype), m // 8, k // unit_k(dtype)
    steps = []
    for first_unit in range(0, units, spanned):
        for first_half in range(0, 2, halves):
            d = list(range(2 * first_half, 2 * (first_half + halves)))
            b = list(range(first_unit, first_unit + spanned))
            a = [half + 2 * unit for unit in b for half in range(first_half, first_half + halves)]
            numbers = iter(range(len(d + a + b)))
            lists = ["{" + ", ".join(f"%{next(numbers)}" for _ in registers) + "}" for registers in (d, a, b)]
            steps.append({"d": d, "a": a, "b": b, "operands": ", ".join([*lists, lists[0]])})
    elements = ".".join(FORMATS[name].ptx for name in (dtype, b_dtype))
    total = DTYPES[FORMATS[dtype].sums].ptx
    return {
        "units": units,
        "instructions": steps,
        "mnemonic": f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{total}.{elements}.{total}",
        "constraint": "d" if dtype == "fp64" else "r",
        "sum_constraint": {"f32": "f", "f64": "d", "s32": "r"}[total],
    }
