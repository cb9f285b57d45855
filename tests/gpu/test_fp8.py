"""FP8 and scales."""

import pytest

import jitgemm
from jitgemm import Config
from tests.gpu.exact import integers
from tests.gpu.exact_call import Call, check, wgmma
from tools.measure_fp8_accuracy import DEPTHS, errors

WGMMA = {
    "one-warpgroup": wgmma((64, 128, 128)),
    "two-warpgroups": wgmma((128, 128, 128), (64, 128, 128)),
    "three-warpgroups": wgmma((192, 96, 128), (64, 96, 128)),
    "side-by-side": wgmma((64, 192, 128), (64, 96, 128)),
    "two-blocks": wgmma((256, 96, 128), (128, 96, 128)),
    "160-wide": wgmma((128, 160, 128), (64, 160, 128)),
    "192-wide": wgmma((128, 192, 128), (64, 192, 128)),
    "deep": wgmma((64, 64, 256)),
    "cluster-2x1": wgmma((128, 128, 128), (64, 128, 128), cluster=(2, 1)),
    "cluster-2x2": wgmma((64, 48, 128), cluster=(2, 2)),
    "split": wgmma((64, 128, 128), split_k=3),
    "swapped-deep": wgmma((16, 64, 256), swap_ab=True),
    "swapped-two-warpgroups": wgmma((72, 128, 128), (72, 64, 128), swap_ab=True),
    "swapped-three-warpgroups": wgmma((32, 192, 128), (32, 64, 128), swap_ab=True),
    "swapped-two-blocks": wgmma((32, 256, 128), (32, 128, 128), swap_ab=True, cluster=(1, 2)),
    "swapped-split": wgmma((32, 64, 256), swap_ab=True, split_k=2),
}
MMA = {
    "mma": Config(kernel="mma", tile=(64, 64, 64), split_k=1, stream_k=False),
    "mma-split": Config(kernel="mma", tile=(64, 64, 64), split_k=3),
}
CONFIGS = WGMMA | MMA
SOME = ["two-warpgroups", "swapped-deep"]


def check_sizes(config, **options):
    """From one tile and one step, where a fault is easiest to read, to many ragged tiles on a few SMs."""
    m, n, k = config.tile
    check(m, n, k, config=config, **options)
    check(1, 16, 16, config=config, **options)
    check(2 * m + 5, 3 * n + 16, 9 * k + 48, config=config, **options)
    check(3 * m + 1, 656, 3 * k + 7, batch=2, scale_layout="col", sm_count=4, config=config, **options)


@pytest.mark.parametrize("name", WGMMA)
def test_block_scales(name):
    check_sizes(CONFIGS[name], scaling="block", out_dtype="bf16")


@pytest.mark.parametrize("name", CONFIGS)
def test_row_scales(name):
    check_sizes(CONFIGS[name], scaling="row")


@pytest.mark.parametrize("name", [*SOME, "192-wide", "swapped-split", "mma"])
@pytest.mark.parametrize("fast", [False, True])
def test_tensor_scales_and_mixed_kinds(name, fast):
    dtype, b_dtype = ("e5m2", "e4m3") if fast else ("e4m3", "e5m2")
    check_sizes(CONFIGS[name], scaling="tensor", dtype=dtype, b_dtype=b_dtype, fast_accumulation=fast)


@pytest.mark.parametrize("dtype", ["e5m2", "bf16", "int8"])
def test_row_scales_on_other_inputs(dtype):
    check(150, 272, 400, dtype=dtype, scaling="row", junk=None)


def test_operands_that_do_not_run_along_k():
    check(150, 272, 400, layouts=("col", "row", "row"), scaling="row")


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("activation", ["relu", "swiglu"])
def test_the_epilogue_follows_the_scales(name, scaling, activation):
    terms = {"c_dtype": "bf16", "bias_dtype": "fp32", "alpha": 0.5, "beta": -2.0, "activation": activation}
    check(150, 400, 400, scaling=scaling, config=CONFIGS[name], **terms)


@pytest.mark.parametrize("name", [*SOME, "split", "cluster-2x1"])
def test_every_count_of_steps_with_and_without_a_tail(name):
    config = CONFIGS[name]
    stages = jitgemm.plan(jitgemm.Problem(64, 64, 256, "e4m3", scaling="block"), config=config).config.stages
    for steps in range(2 * stages + 2):
        for tail in (0, 1, 128, 144):
            check(40, 16, steps * config.tile[2] + tail, scaling="block", out_dtype="bf16", config=config)


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("m", [1, 128, 4096])
def test_the_planners_choice(scaling, m):
    check(m, 2112, 1152, scaling=scaling, out_dtype="bf16", dynamic="m")


@pytest.mark.parametrize(("name", "scaling"), [("two-warpgroups", "block"), ("swapped-deep", "row"), ("mma", "row")])
@pytest.mark.parametrize("late", ["scale_a", "scale_b"])
def test_scales_are_not_read_before_the_previous_kernel_ends(name, scaling, late):
    call = Call(32, 256, 256, scaling=scaling, out_dtype="bf16" if scaling == "block" else "fp32", config=CONFIGS[name])
    scales = call.arrays[late] = call.arrays[late].contiguous()
    call.verify_after_a_slow_producer(scales, 2 * scales)


def test_a_rows_bits_do_not_depend_on_the_batch(torch):
    x, weight = (torch.randn(rows, 1024, device="cuda").to(torch.float8_e4m3fn) for rows in (700, 384))
    of_x, of_weight = torch.rand(700, 8, device="cuda"), torch.rand(3, 8, device="cuda")
    options = {"scale_b": of_weight, "scaling": "block", "batch_invariant": True, "out_dtype": "fp32"}
    whole = jitgemm.linear(x, weight, scale_a=of_x, **options)
    for rows, sm_count in ((slice(5, 6), None), (slice(40, 140), 7), (slice(700), 3)):
        part = jitgemm.linear(x[rows], weight, scale_a=of_x[rows], sm_count=sm_count, **options)
        assert torch.equal(part, whole[rows]), (rows, sm_count)


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_the_error_on_positive_inputs_does_not_grow_with_k(kernel):
    largest = {k: errors(k, "all-positive", False, kernel)[1] for k in DEPTHS}
    assert max(largest.values()) < 2**-9, largest  # as good as rounding to bf16


def test_fast_accumulation_fails_that_bound():
    assert errors(DEPTHS[-1], "all-positive", True, "wgmma")[1] > 2**-9


def test_fp8_travels_by_dlpack(torch):
    x = integers(32, 64, dtype="fp32").to(torch.float8_e4m3fn)
    array = jitgemm.Array(x.data_ptr(), tuple(x.shape), "e4m3", device=0, owner=x)
    assert torch.equal(torch.from_dlpack(array).float(), x.float())
