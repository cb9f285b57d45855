"""FP8 and grouped kernels compile with no spills and no serialised wgmma."""

import pytest

from jitgemm import Config, Problem
from tests.configs import flawless, kernel_for, kernel_set, sampled

BLOCK = {"dtype": "e4m3", "scaling": "block"}
ROW = {"dtype": "e4m3", "scaling": "row"}
KERNELS = {
    "block": ("h100", 4096, BLOCK),
    "block-decode": ("h100", 16, BLOCK | {"activation": "swiglu"}),
    "row-mixed": ("h100", 512, {"dtype": "e5m2", "b_dtype": "e4m3", "scaling": "row", "bias_dtype": "bf16"}),
    "tensor-fast": ("h100", 4096, {"dtype": "e4m3", "scaling": "tensor", "fast_accumulation": True}),
    "offsets": ("h100", 16384, {"grouping": "offsets"}),
    "indices-block": ("h100", 16384, BLOCK | {"grouping": "indices"}),
    "counts-block": ("h100", 32, BLOCK | {"grouping": "counts"}),
    "k": (
        "h100",
        4096,
        {"grouping": "k", "layout_a": "col", "layout_b": "row", "out_dtype": "fp32", "c_dtype": "fp32"},
    ),
    "turing-offsets": ("t4", 4096, {"dtype": "fp16", "grouping": "offsets"}),
    "ampere-counts": ("a100", 512, {"grouping": "counts"}),
    "ampere-k": ("a100", 512, {"grouping": "k"}),
}


@pytest.mark.parametrize(
    "name",
    sampled(list(KERNELS), quick=["block-decode", "row-mixed", "indices-block", "counts-block", "k", "turing-offsets"]),
)
def test_the_planners_choice_is_flawless(name):
    card, m, fields = KERNELS[name]
    problem = Problem(m, 4096, 7168, batch=8 if "grouping" in fields else 1, **fields)
    assert flawless(kernel_for(problem, card, dynamic="k" if problem.grouping == "k" else "m"))


SHORT_OF_REGISTERS = [
    ({"activation": "swiglu", "bias_dtype": "bf16"}, (128, 176, 64), False),
    ({"activation": "silu", "bias_dtype": "bf16"}, (128, 224, 64), False),
    ({"activation": "swiglu", "grouping": "offsets", "batch": 8}, (128, 256, 64), False),
    ({"dtype": "int8", "out_dtype": "bf16"}, (256, 128, 128), True),
    ({"dtype": "int8", "out_dtype": "bf16", "scaling": "tensor", "activation": "gelu"}, (256, 128, 128), True),
    ({"dtype": "int8", "out_dtype": "fp32"}, (128, 256, 128), False),
    (ROW | {"bias_dtype": "bf16"}, (192, 128, 128), False),
    (ROW | {"fast_accumulation": True}, (240, 128, 128), True),
    (ROW | {"dtype": "int8", "out_dtype": "bf16"}, (176, 192, 128), True),
    (ROW | {"activation": "silu", "fast_accumulation": True}, (160, 128, 128), True),
    (ROW | {"activation": "silu", "fast_accumulation": True}, (240, 128, 128), True),
]


@pytest.mark.parametrize(("fields", "tile", "swap_ab"), sampled(dict(enumerate(SHORT_OF_REGISTERS)), quick=[0, 4, 10]))
def test_an_epilogue_that_is_short_of_registers_is_flawless(fields, tile, swap_ab):
    config = Config(tile=tile, swap_ab=swap_ab, split_k=1)
    assert flawless(kernel_for(Problem(4096, 7168, 4096, **fields), config=config))


@pytest.mark.parametrize("tile_m", sampled([192, 256], quick=[256]))
def test_the_scale_warp_fits_the_registers_that_a_large_tile_leaves(tile_m):
    config = Config(tile=(tile_m, 128, 128), stages=4, cluster=(1, 2), swap_ab=False)
    assert flawless(kernel_for(Problem(4096, 4096, 7168, **BLOCK), config=config))


@pytest.mark.parametrize(
    ("tile", "blocks", "copies"),
    sampled({"one": ((128, 128, 128), 1, 1), "two": ((256, 128, 128), 2, 4)}, quick=["one"]),
)
def test_only_the_loop_that_all_warps_take_in_step_is_unrolled(sass, tile, blocks, copies):
    config = Config(tile=tile, swap_ab=False, split_k=1)
    code = sass(flawless(kernel_for(Problem(4096, 7168, 4096, **BLOCK), config=config)))
    assert code.count("QGMMA") == 4 * blocks * copies


@pytest.mark.parametrize(
    ("fast_accumulation", "step"), sampled([(False, 5), (False, 1), (True, 1)], quick=[(False, 5)])
)
def test_every_fp8_kernel_of_a_weight_is_flawless_on_ada(fast_accumulation, step):
    problem = Problem(1, 4096, 7168, dtype="e4m3", scaling="row", fast_accumulation=fast_accumulation)
    kernels = kernel_set(problem, "l40s")
    assert len(kernels) > 1
    assert all(map(flawless, kernels[::step]))
