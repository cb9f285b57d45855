"""An expert layer's kernels compile for every target, with no spills."""

from itertools import product

import pytest

from jitgemm import Problem
from jitgemm.planning.experts import resolve_layer
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS
from tests.configs import flawless, sampled

WEIGHTS = {
    "plain": {},
    "int4": {"b_format": "int4"},
    "block": {"b_dtype": "e4m3", "scaling": "block"},
    "row": {"b_dtype": "e4m3", "scaling": "row", "weighted_input": True},
}
SERVED = [
    *product(["h100"], WEIGHTS),
    *product(("t4", "a100", "b200", "rtx5090"), ("plain", "int4")),
    ("l40s", "row"),
]


@pytest.mark.parametrize(
    ("card", "weights", "tokens"),
    sampled(
        [(*each, tokens) for each in SERVED for tokens in (1, 256, 4096)],
        quick=[("h100", "plain", 4096), ("h100", "block", 1), ("h100", "int4", 256), ("t4", "plain", 256)],
    ),
)
def test_each_launch_of_a_layer(card, weights, tokens):
    layer = Problem.moe(tokens, 2048, 768, 128, 8, "fp16" if card == "t4" else "bf16", **WEIGHTS[weights])
    for launch in sum(resolve_layer(layer, CARDS[card], Options()), ()):
        flawless(launch.kernel)
