"""Convolutions compile without spills for every generation, to the loads that they should use."""

from itertools import product

import pytest

from jitgemm import Problem
from tests.configs import flawless, kernel_for, sampled

FRAME = Problem.conv2d((1, 540, 960, 16), (16, 3, 3, 16), "fp16", padding=1)
STEM = Problem.conv2d((32, 224, 224, 3), (64, 7, 7, 3), "bf16", stride=2, padding=3, bias_dtype="bf16")
WIDE = Problem.conv2d((32, 28, 28, 128), (128, 3, 3, 128), "fp16", padding=1, c_dtype="fp16", activation="relu")
ODD = Problem.conv2d((2, 30, 30, 5), (7, 3, 2, 5), "fp32", tf32=True, dilation=2)
LAYERS = {"frame": FRAME, "stem": STEM, "wide": WIDE, "odd": ODD}
QUICK = [("t4", "odd"), ("a100", "stem"), ("a100", "wide"), ("h100", "wide")]


@pytest.mark.parametrize(("card", "name"), sampled(product(("t4", "a100", "h100"), LAYERS), QUICK))
def test_a_layer(sass, card, name):
    problem = LAYERS[name]
    code = sass(flawless(kernel_for(problem, card)))
    assert ("IM2COL" in code) == (problem is WIDE and card == "h100")
    assert ("LDGSTS" in code) == (card != "t4" and problem is not STEM)  # beside im2col, they fetch c


def test_a_patch_loads_a_tap_once_for_all_the_lines_that_share_it(sass):
    code = sass(flawless(kernel_for(FRAME, "h100")))
    assert code.count("LDS.64") < code.count("HMMA")
