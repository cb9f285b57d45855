"""FP8 and grouped kernels compile with no spills and no serialised wgmma."""

import pytest

from jitgemm import Config, Problem
from jitgemm.planning.resolve import kernels_for, resolve
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS
from tests.nvrtc.test_kernels import flawless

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


@pytest.mark.parametrize("name", KERNELS)
def test_the_planners_choice_is_flawless(name):
    card, m, fields = KERNELS[name]
    problem = Problem(m, 4096, 7168, batch=8 if "grouping" in fields else 1, **fields)
    options = Options(dynamic="k" if problem.grouping == "k" else "m")
    assert flawless(resolve(problem, CARDS[card], options)[0].kernel)


@pytest.mark.parametrize(
    ("fields", "tile", "swap_ab"),
    [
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
    ],
    ids=str,
)
def test_an_epilogue_that_is_short_of_registers_is_flawless(fields, tile, swap_ab):
    options = Options(config=Config(tile=tile, swap_ab=swap_ab, split_k=1))
    assert flawless(resolve(Problem(4096, 7168, 4096, **fields), CARDS["h100"], options)[0].kernel)


@pytest.mark.parametrize("tile_m", [192, 256])
def test_the_scale_warp_fits_the_registers_that_a_large_tile_leaves(tile_m):
    options = Options(config=Config(tile=(tile_m, 128, 128), stages=4, cluster=(1, 2), swap_ab=False))
    assert flawless(resolve(Problem(4096, 4096, 7168, **BLOCK), CARDS["h100"], options)[0].kernel)


@pytest.mark.parametrize(("tile", "blocks", "copies"), [((128, 128, 128), 1, 1), ((256, 128, 128), 2, 4)])
def test_only_the_loop_that_all_warps_take_in_step_is_unrolled(sass, tile, blocks, copies):
    options = Options(config=Config(tile=tile, swap_ab=False, split_k=1))
    code = sass(flawless(resolve(Problem(4096, 7168, 4096, **BLOCK), CARDS["h100"], options)[0].kernel))
    assert code.count("QGMMA") == 4 * blocks * copies


@pytest.mark.parametrize("fast_accumulation", [False, True])
def test_every_fp8_kernel_of_a_weight_is_flawless_on_ada(fast_accumulation):
    problem = Problem(1, 4096, 7168, dtype="e4m3", scaling="row", fast_accumulation=fast_accumulation)
    kernels = kernels_for(problem, CARDS["l40s"], Options()).kernels
    assert len(kernels) > 1
    assert all(map(flawless, kernels))
