"""Every target compiles without spills, to the instructions that it should use."""

import re
from itertools import product

import pytest

from jitgemm import Config, Problem
from tests.configs import flawless, kernel_for, sampled

TYPES = {
    "fp16": ({"dtype": "fp16"}, "HMMA"),
    "bf16": ({"dtype": "bf16"}, "HMMA"),
    "tf32": ({"dtype": "fp32", "tf32": True}, "HMMA"),
    "fp32": ({"dtype": "fp32"}, "FFMA"),
    "fp64": ({"dtype": "fp64"}, "DMMA"),
    "int8": ({"dtype": "int8"}, "IMMA"),
}
ON_TURING = {"bf16": "FFMA", "tf32": "FFMA", "fp64": "DFMA"}
# With the type that the quick run compiles for each.
CARDS = {"t4": "fp16", "a100": "bf16", "a10": "tf32", "l40s": "int8", "h100": "fp64", "b200": "fp32", "rtx5090": "bf16"}


@pytest.mark.parametrize(("card", "name"), sampled(product(CARDS, TYPES), quick=CARDS.items()))
def test_a_large_gemm(sass, card, name):
    fields, instruction = TYPES[name]
    config = Config(kernel="mma") if card == "h100" and name != "fp32" else None
    code = sass(flawless(kernel_for(Problem(4096, 4096, 4096, **fields), card, config=config)))
    assert (ON_TURING.get(name, instruction) if card == "t4" else instruction) in code
    assert ("LDGSTS" in code) == (card != "t4")


@pytest.mark.parametrize(
    ("card", "name"),
    sampled(product(("t4", "a100", "h100"), TYPES), quick=[("t4", "int8"), ("a100", "fp32"), ("h100", "bf16")]),
)
def test_a_ragged_transposed_deep_gemm_with_an_epilogue(card, name):
    term = "int32" if name == "int8" else "fp32"
    extras = {"c_dtype": term, "bias_dtype": term, "activation": "relu" if name == "int8" else "gelu"}
    problem = Problem(77, 131, 30001, layout_a="col", layout_b="row", layout_out="col", **TYPES[name][0], **extras)
    kernel = kernel_for(problem, card)
    assert kernel.summing
    flawless(kernel)


@pytest.mark.parametrize("m", sampled([16, 4096], quick=[16]))
@pytest.mark.parametrize(("name", "instruction"), [("tf32", "HGMMA"), ("int8", "IGMMA")])
def test_tf32_and_int8_on_wgmma(sass, name, instruction, m):
    assert instruction in sass(flawless(kernel_for(Problem(m, 1280, 8192, **TYPES[name][0]))))


def bank_conflicts(code):
    """FFMAs that read no operand from one of the two register banks, and several from the other."""
    count, reusable = 0, {}
    for sources in re.findall(r"FFMA R\d+, (.*);", code):
        operands = list(enumerate(re.findall(r"R(\d+)(\.reuse)?", sources)))
        banks = [int(register) % 2 for slot, (register, _) in operands if reusable.get(slot) != register]
        reusable = {slot: register for slot, (register, reuse) in operands if reuse}
        count += len(banks) > 1 and len(set(banks)) == 1
    return count


@pytest.mark.parametrize(("a", "b"), sampled(product(("row", "col"), repeat=2), quick=[("row", "col")]))
def test_the_fp32_loop_has_few_bank_conflicts_and_computes_no_addresses(sass, a, b):
    code = sass(flawless(kernel_for(Problem(4096, 4096, 4096, "fp32", layout_a=a, layout_b=b))))
    loop = max(re.split(r"\n\.L_x_\d+:|BRA", code), key=lambda block: block.count("FFMA"))
    assert bank_conflicts(loop) < loop.count("FFMA") / 40
    assert loop.count(";") - loop.count("FFMA") - loop.count("LDS") < 10
