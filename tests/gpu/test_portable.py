"""The mma and simt families, and the other dtypes, through `gemm`."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

import jitgemm
from jitgemm import Config
from jitgemm.gpu import driver
from jitgemm.jit.build import Build
from jitgemm.spec.target import Target
from tests.gpu.exact import check, dtype_of, integers
from tests.gpu.test_sm_count import sms_used
from tests.gpu.test_streams import result_after_a_slow_producer

RESULTS = {"fp16": "fp16", "bf16": "bf16", "fp32": "fp32", "fp64": "fp64", "int8": "int32"}
TRANSPOSED = ("col", "row", "col")


def pose_as(arch, monkeypatch):
    """The driver builds their PTX for this GPU, so it is the same code that an older one would be given."""
    real = driver.device(0)
    monkeypatch.setattr(driver, "device", lambda _: real._replace(target=Target(arch, real.target.sm_count)))
    monkeypatch.setattr(Build, "compile", functools.partialmethod(Build.compile, "PTX"))


@pytest.mark.parametrize("dtype", RESULTS)
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86"])
def test_kernels_for_older_gpus(cache_dir, monkeypatch, arch, dtype):
    pose_as(arch, monkeypatch)
    options = {"dtype": dtype, "out_dtype": RESULTS[dtype], "tf32": arch == "sm_80"}
    check(1500, 1416, 333, **options)
    check(77, 130, 4099, layouts=TRANSPOSED, bias_dtype=RESULTS[dtype], alpha=-2, **options)
    check(70, 50, 101, in_pad=1, out_pad=1, **options)


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        *(("bf16", (16, 8, 8)), ("fp32", (16, 8, 4)), ("int8", (16, 8, 16)), ("int8", (8, 8, 16))),
        *(("fp64", (8, 8, 4)), ("fp64", (16, 8, 8)), ("fp64", (16, 8, 16))),
    ],
    ids=str,
)
def test_each_other_instruction_shape(dtype, instruction):
    for layouts in (("row", "col", "row"), TRANSPOSED):
        config = Config(instruction=instruction)
        check(200, 136, 333, dtype=dtype, out_dtype=RESULTS[dtype], tf32=True, layouts=layouts, config=config)


@pytest.mark.parametrize("dtype", ["bf16", "fp32", "fp64", "int8"])
def test_what_tma_cannot_address(torch, dtype):
    a, b = integers(3, 90, 203, dtype=dtype), integers(203, 71, dtype=dtype)
    for x, y in ((a, b), (a[0, :, 1:], b[1:]), (a[:, :, :1], b[:1]), (a[0, ::2, ::2], b[::2, ::3].expand(4, -1, -1))):
        result = jitgemm.gemm(x, y, dynamic="mnk")
        assert torch.equal(result, (x.double() @ y.double()).to(dtype_of(RESULTS[dtype])))


@pytest.mark.parametrize("layouts", [("row", "col", "row"), ("row", "row", "row"), TRANSPOSED])
@pytest.mark.parametrize(
    ("tile", "warp_tile", "more"),
    [
        ((128, 128, 32), (32, 128, 32), {"stream_k": True}),
        ((96, 160, 24), (48, 80, 24), {"stream_k": False}),
        ((64, 128, 32), (32, 128, 16), {"split_k": 2, "stages": 2}),
    ],
    ids=["planned", "uneven", "sliced"],
)
def test_fp32_outer_products(layouts, tile, warp_tile, more):
    config = Config(kernel="simt", tile=tile, warp_tile=warp_tile, **more)
    options = {"dtype": "fp32", "out_dtype": "fp32", "layouts": layouts, "config": config}
    check(300, 392, 768, sm_count=5, **options)
    for k in (3, 71, 197):
        check(131, 261, k, batch=2, in_pad=1, dynamic="mnk", **options)


def test_negative_strides():
    cupy = pytest.importorskip("cupy")
    a, b = (cupy.random.randint(-2, 3, shape).astype("float32") for shape in ((70, 90), (90, 50)))
    assert (jitgemm.gemm(a[::-1, ::-1], b[::-1]).get() == a.get()[::-1] @ b.get()).all()


@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_tf32_rounds_its_inputs_and_is_used_only_when_asked(torch, kernel):
    x, weight = (torch.rand(rows, 512, device="cuda") + 1 for rows in (256, 384))
    exact = x.double() @ weight.double().T
    rounded = jitgemm.linear(x, weight, tf32=True, config=Config(kernel=kernel)) / exact - 1
    assert rounded.abs().max() > 1e-5
    assert rounded.mean().abs() < 3e-5  # truncating would bias these positive inputs by 7e-4
    assert (jitgemm.linear(x, weight) / exact - 1).abs().max() < 3e-6


def test_int8_at_full_range_and_scaled_to_floats(torch):
    x, weight = (torch.randint(-128, 128, (rows, 4096), device="cuda", dtype=torch.int8) for rows in (33, 520))
    exact = x.double() @ weight.double().T
    for kernel in ("wgmma", "mma"):
        assert torch.equal(jitgemm.linear(x, weight, config=Config(kernel=kernel)).double(), exact)
    assert torch.equal(jitgemm.linear(x, weight, alpha=2**-10, out_dtype="bf16"), (exact / 1024).float().bfloat16())


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_fp64_is_fp64_through_the_epilogue(torch, activation):
    a, b = (torch.randn(shape, device="cuda", dtype=torch.float64) for shape in ((70, 300), (300, 90)))
    functional = torch.nn.functional
    reference = getattr(functional, activation, lambda x: functional.gelu(x, approximate="tanh"))(0.1 * (a @ b))
    torch.testing.assert_close(jitgemm.gemm(a, b, alpha=0.1, activation=activation), reference, rtol=0, atol=1e-13)


def test_streams_and_graphs_never_share_a_workspace(torch):
    pairs = [(integers(64, 8192, dtype="fp64"), integers(8192, 64, dtype="fp64")) for _ in range(2)]
    assert jitgemm.plan(jitgemm.Problem(64, 64, 8192, "fp64", layout_b="row")).workspace_bytes
    graphs, results, streams = [torch.cuda.CUDAGraph() for _ in pairs], [], [torch.cuda.Stream() for _ in pairs]
    for graph, pair in zip(graphs, pairs, strict=True):
        with torch.cuda.graph(graph):
            results.append(jitgemm.gemm(*pair))
    torch.cuda.empty_cache()
    errors = []
    for _ in range(300):
        for graph, result, stream, (a, b) in zip(graphs, results, streams, pairs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                errors.append((result != a @ b).sum() + (jitgemm.gemm(a, b) != result).sum())
    torch.cuda.synchronize()
    assert sum(errors) == 0


def test_shared_k_repeats_bit_for_bit(torch):
    a, b = (torch.randn(shape, device="cuda") for shape in ((200, 5000), (5000, 300)))
    first = jitgemm.gemm(a, b, config=Config(stream_k=True))
    assert sum((jitgemm.gemm(a, b, config=Config(stream_k=True)) != first).sum() for _ in range(300)) == 0


@pytest.mark.parametrize("kernel", ["mma", "simt"])
def test_a_launch_never_touches_more_sms_than_allowed(torch, kernel):
    for sm_count in (1, 3, 7, 64, 113):
        assert 0 < len(set(sms_used(torch, sm_count, Config(kernel=kernel, stream_k=False)))) <= sm_count


@pytest.mark.parametrize("late", ["x", "weight", "c", "bias", "out"])
def test_nothing_is_touched_before_the_previous_kernel_ends(torch, late):
    for split_k in (1, 2):
        assert result_after_a_slow_producer(torch, late, config=Config(kernel="mma", split_k=split_k))


def test_more_than_two_to_the_31_elements(torch):
    big, b = integers(2**21 + 300, 1025), integers(1025, 1031)
    assert torch.equal(jitgemm.gemm(big, b)[-500:], (big[-500:].float() @ b.float()).bfloat16())


@pytest.mark.parametrize("example", ["dgemm.py", "beside.py"])
def test_the_examples_run(example):
    pytest.importorskip("cupy")
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", f"examples.{example.removesuffix('.py')}"], cwd=root, check=True)
