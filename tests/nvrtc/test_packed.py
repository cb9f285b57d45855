"""The kernels that decode, pack, unpack and gather compile for every target, with no spills."""

from itertools import product

import pytest

from jitgemm import Config, Problem
from jitgemm.kernels.copies import packed_copy
from jitgemm.spec.packing import ACTIVATIONS, PACKED_FORMATS
from jitgemm.spec.target import CARDS
from jitgemm.workloads.packers import packer_builds
from tests.configs import flawless, kernel_for, sampled

# With the format that the quick run compiles for each. On Blackwell, NVRTC 12.8 gives nvfp4 an unused stack frame.
FORMAT_OF = {"t4": "nvfp4", "a100": "int4", "l40s": "e4m3", "h100": "lossless", "b200": "int8", "rtx5090": "mxfp4"}
DECODING = {card: format for card, format in FORMAT_OF.items() if card != "t4"}


def problem_for(card, format, m=16, **fields):
    """Cards and formats take the two dtypes in turn."""
    dtype = ACTIVATIONS[(list(FORMAT_OF).index(card) + list(PACKED_FORMATS).index(format) // 2) % 2]
    return Problem(m, 4096, 4096, dtype, b_format=format, **fields)


@pytest.mark.parametrize(
    ("card", "format", "m"),
    sampled(
        product(DECODING, PACKED_FORMATS, (16, 512)),
        quick=[*((*each, 16) for each in DECODING.items()), ("a100", "nvfp4", 512)],
    ),
)
def test_the_mma_kernels_decode(sass, card, format, m):
    kernel = kernel_for(problem_for(card, format, m), card, config=Config(kernel="mma"))
    assert kernel.traits.b_format == format
    assert "HMMA" in sass(flawless(kernel))


VARIANTS = {
    "gated": ("int4", {"activation": "swiglu", "bias_dtype": "bf16"}),
    "experts": ("mxfp4", {"grouping": "offsets", "batch": 8}),
    "row-factors": ("nvfp4", {"c_dtype": "fp32", "out_dtype": "fp32"}),
    "small-groups": ("int8", {"group_size": 16}),
}


@pytest.mark.parametrize(
    ("card", "variant"),
    sampled(
        product(("h100", "a100"), VARIANTS), quick=[("h100", "gated"), ("h100", "experts"), ("a100", "row-factors")]
    ),
)
def test_the_planners_choice_under_each_option(card, variant):
    format, fields = VARIANTS[variant]
    kernel = kernel_for(problem_for(card, format, 64, **fields), card)
    assert (kernel.traits.b_format, kernel.config.kernel) == (format, "wgmma" if card == "h100" else "mma")
    flawless(kernel)


@pytest.mark.parametrize(("card", "format"), sampled(product(FORMAT_OF, PACKED_FORMATS), quick=FORMAT_OF.items()))
def test_packing_and_unpacking(card, format):
    problem, target = problem_for(card, format), CARDS[card]
    flawless(packed_copy("b", problem.traits, target))
    for build in packer_builds(problem, target.arch):
        assert build.compile().flaws == (), build.entry


@pytest.mark.parametrize("card", FORMAT_OF)
def test_gathering(card):
    kernel = kernel_for(problem_for(card, "int4", act_order_k=4224), card)
    assert kernel.copies == "a"
    flawless(kernel)
