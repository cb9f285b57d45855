"""The host's side of other dtypes, any strides, other GPUs and workspaces."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from jitgemm.spec.packing import PACKED_FORMATS
from tests.configs import kernel_for, kernel_set, launches_for
from tests.unit.arrays import integers, product

SPLIT = Config(kernel="mma", split_k=4)


def planned(problem, target="h100", **options):
    return jitgemm.plan(problem, target=target, **options)


@pytest.mark.parametrize(
    ("dtype", "extra", "target", "family"),
    [
        ("bf16", {}, "h100", "wgmma"),
        ("bf16", {"align_a": 2}, "h100", "mma"),
        ("bf16", {}, "a100", "mma"),
        ("bf16", {}, "t4", "simt"),
        ("fp16", {}, "t4", "mma"),
        ("fp16", {}, "b200", "mma"),
        ("fp32", {}, "h100", "simt"),
        ("fp32", {"tf32": True}, "h100", "wgmma"),
        ("fp32", {"tf32": True, "layout_b": "row"}, "h100", "mma"),
        ("fp32", {"tf32": True}, "t4", "simt"),
        ("int8", {}, "h100", "wgmma"),
        ("int8", {}, "t4", "mma"),
        ("fp64", {}, "h100", "mma"),
        ("fp64", {}, "t4", "simt"),
    ],
)
def test_which_family_serves(dtype, extra, target, family):
    problem = Problem(512, 512, 512, dtype, **extra)
    assert planned(problem, target).config.kernel == family
    assert len(kernel_set(problem, target)) <= 32


@pytest.mark.parametrize("view", [np.s_[:4, 1:9], np.s_[:4, :16:2], np.s_[3::-1, 7::-1], np.s_[:4, :8]])
@pytest.mark.parametrize(("dtype", "result"), [("fp16", "fp16"), ("fp32", "fp32"), ("fp64", "fp64"), ("int8", "int32")])
def test_any_strides_and_dtype(gpu, dtype, result, view):
    a, b = integers(5, 19, dtype=dtype)[view], integers(8, 5, dtype=dtype)
    out = jitgemm.gemm(gpu.array(a), gpu.array(b), alpha=3)
    assert out.dtype == result
    assert_array_equal(gpu.read(out), 3 * product(a, b))


def test_fp64_scalars_keep_their_precision(gpu):
    one = np.ones((1, 1))
    assert jitgemm.gemm(one, one, one, alpha=1e200, beta=0.1).item() == 1e200
    assert jitgemm.gemm(one, one, alpha=0.1).item() == 0.1


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("int8", {"alpha": 0.5}, "alpha must fit in int32.*floating-point out_dtype"),
        ("int8", {"activation": "gelu"}, "an int32 result cannot hold gelu"),
        ("int8", {"bias": integers(8)}, "bias is fp16, but this result's epilogue is in int32"),
        ("fp64", {"out_dtype": "fp32"}, "fp64 inputs give a result in fp64, not fp32"),
        ("fp32", {"config": Config(kernel="mma")}, "only with tf32=True"),
        ("int32", {}, "the inputs are int32"),
    ],
)
def test_dtypes_that_do_not_combine_are_refused(gpu, dtype, options, message):
    with pytest.raises(jitgemm.Error, match=message):
        jitgemm.gemm(integers(8, 8, dtype=dtype), integers(8, 8, dtype=dtype), **options)
    assert not gpu.launches


def test_before_hopper_launches_have_no_attributes(gpu):
    gpu.capability = (8, 0)
    a, b = integers(40, 8), integers(8, 16)
    assert_array_equal(jitgemm.gemm(a, b), product(a, b))
    assert (gpu.launches[0].pdl, gpu.launches[0].cluster) == (False, 1)


def test_the_planner_shares_k_only_where_sms_would_idle():
    deep, square = planned(Problem(64, 64, 262144, "fp64")), planned(Problem(1024, 1024, 64, "fp64"))
    assert (deep.config.stream_k, deep.workspace_bytes > 0, square.workspace_bytes) == (True, True, 0)
    assert planned(deep.problem, batch_invariant=True).workspace_bytes == 0


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (3000, 3080, 2052), (256, 4096, 4096), (1024, 1024, 1024)])
def test_fp32_takes_the_tile_that_was_fastest_on_an_h100(shape):
    config = planned(Problem(*shape, "fp32")).config
    assert (config.tile, config.warp_tile, config.stages) == ((128, 128, 32), (32, 128, 32), 3)


def test_both_launches_get_one_workspace_and_keep_to_the_cap(gpu):
    a, b = integers(200, 2048), integers(2048, 200)
    result = jitgemm.gemm(gpu.array(a), gpu.array(b), config=SPLIT, sm_count=5, out_dtype="fp32")
    first, second = gpu.launches
    assert (first.ctas, second.ctas, second.fields.workspace) == (5, 5, first.fields.workspace)
    assert_array_equal(gpu.read(result), product(a, b))


def test_a_plans_workspace_is_checked_and_used(gpu):
    plan = jitgemm.plan(Problem(8, 8, 2048, "fp16"), config=SPLIT)
    arrays = [gpu.array(x) for x in (integers(8, 2048), integers(8, 2048).T, integers(8, 8))]
    workspace = np.zeros(plan.workspace_bytes, np.int8)
    plan(*arrays, workspace=gpu.array(workspace))
    assert gpu.launches[-1].fields.workspace == workspace.ctypes.data
    for bad, message in (
        (workspace[:-16], "workspace holds"),
        (workspace[1:], "aligned"),
        (workspace[::2], "contiguous"),
    ):
        with pytest.raises(jitgemm.ArgumentError, match=message):
            plan(*arrays, workspace=gpu.array(bad))
    with pytest.raises(jitgemm.ArgumentError, match="workspace overlaps out"):
        plan(*arrays[:2], gpu.array(workspace[256:384].view(np.float16).reshape(8, 8)), workspace=gpu.array(workspace))


@pytest.mark.parametrize(("dtype", "target"), [("fp32", "h100"), ("fp64", "h100"), ("bf16", "a100")])
def test_batch_invariant_kernels_each_make_one_sum(dtype, target):
    kernels = kernel_set(Problem(1, 4096, 4096, dtype), target, batch_invariant=True)
    assert {(k.config.tile[2] // k.config.warp_tile[2], k.summing) for k in kernels} == {(1, None)}


@pytest.mark.parametrize(("n", "k", "layout_a"), [(64, 100, "row"), (1, 95, "row"), (64, 1, "row"), (64, 64, "col")])
def test_a_warmed_weight_serves_single_rows_and_columns_too(gpu, n, k, layout_a):
    assert main(["warm", "--shape", f"1-20x{n}x{k}", "--dtype", "fp16", "--layout-a", layout_a]) == 0
    compiles = jitgemm.stats().compiles
    for m in range(1, 21):
        x = integers(m, k) if layout_a == "row" else integers(k, m).T
        jitgemm.linear(gpu.array(x), gpu.array(integers(n, k)))
    assert jitgemm.stats().compiles == compiles


def test_a_forced_tile_finds_its_warp_tile_and_a_refusal_names_the_families_ruled_out():
    assert planned(Problem(512, 512, 512), "a100", config=Config(tile=(160, 160, 32))).config.tile == (160, 160, 32)
    with pytest.raises(jitgemm.ConfigError, match=r"(?s)no-cluster.*TMA cannot address a"):
        planned(Problem(512, 512, 511), config=Config(cluster=(2, 1)))


def test_swizzle_changes_the_launch_and_not_the_kernel(gpu):
    a, b = gpu.array(integers(1024, 8)), gpu.array(integers(8, 256))
    jitgemm.gemm(a, b, config=Config(tile=(64, 64, 64), cluster=(1, 1), swizzle=1))
    compiles = jitgemm.stats().compiles
    jitgemm.gemm(a, b, config=Config(tile=(64, 64, 64), cluster=(1, 1), swizzle=4))
    assert ([launch.fields.band_rows for launch in gpu.launches], jitgemm.stats().compiles) == ([1, 4], compiles)


@pytest.mark.parametrize("b_format", PACKED_FORMATS)
@pytest.mark.parametrize("target", ["a100", "l4", "rtx5090"])
@pytest.mark.parametrize("extra", [{}, {"activation": "swiglu"}, {"align_a": 2}, {"grouping": "offsets", "batch": 8}])
def test_mma_decodes_every_format_from_ampere_on(b_format, target, extra):
    kernel = kernel_for(Problem(16, 4096, 2880, b_format=b_format, **extra), target)
    assert (kernel.config.kernel, kernel.traits.b_format, kernel.copies) == ("mma", b_format, "")


@pytest.mark.parametrize(("n", "activation", "target"), [(4096, None, "t4"), (4096 + 8, "swiglu", "a100")])
def test_what_mma_cannot_decode_is_unpacked_first(n, activation, target):
    unpacking, multiplying, *_ = launches_for(
        Problem(16, n, 512, "fp16", b_format="int4", activation=activation), target
    )
    assert (unpacking.kernel.copies, multiplying.kernel.traits.b_format) == ("b", None)


@pytest.mark.parametrize(
    ("activation", "tile", "warp_tile", "numbers"),
    [
        (None, (16, 32, 128), (16, 32, 64), "64 and 32"),
        (None, (16, 48, 128), (16, 16, 128), "128 and 48"),
        ("swiglu", (16, 96, 128), (16, 32, 128), "128 and 96"),
    ],
)
def test_a_packed_weights_tiles_are_whole_blocks(activation, tile, warp_tile, numbers):
    problem = Problem(16, 4096, 4096, b_format="int4", activation=activation)
    with pytest.raises(jitgemm.ConfigError, match=f"whole-blocks: .* they are {numbers}"):
        planned(problem, "a100", config=Config(kernel="mma", tile=tile, warp_tile=warp_tile))


@pytest.mark.parametrize("m", [1, 16])
def test_few_rows_of_int4_fill_the_gpu_in_one_launch_with_dram_kept_busy(m):
    (launch,) = launches_for(Problem(m, 4096, 4096, b_format="int4"), config=Config(kernel="mma"))
    panels = launch.kernel.constants["panels"]
    assert launch.units == 128
    assert (launch.config.stages - 1) * panels.panels * panels.bytes >= 32 * 1024


def test_batch_invariant_decoding_kernels_each_make_one_sum():
    kernels = kernel_set(Problem(1, 4096, 4096, b_format="int4"), "a100", batch_invariant=True)
    assert {(k.config.tile[2] // k.config.warp_tile[2], k.summing, k.traits.b_format) for k in kernels} == {
        (1, None, "int4")
    }
