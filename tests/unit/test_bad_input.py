"""Each mistake gets an error that names it, before anything is compiled or launched."""

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from tests.unit.arrays import integers

BUFFER = integers(8, 64)

MISTAKES = [
    ({"b": integers(24, 16)}, ValueError, r"a \[4, 8\] has K = 8 but b \[24, 16\] has K = 24"),
    ({"b": integers(16, 8)}, ValueError, "pass b.T or use linear"),
    ({"a": integers(1).reshape(())}, ValueError, r"a must be \[..., M, K\] or \[K\], but has shape \[\]"),
    ({"a": integers(2, 4, 8), "b": integers(3, 8, 16)}, ValueError, "a has a batch of 2 but b of 3"),
    ({"b": integers(8, 16, dtype="bf16")}, TypeError, "a is fp16 but b is bf16"),
    ({"out": integers(16, 4)}, ValueError, r"out must have the result's shape \[4, 16\], not \[16, 4\]"),
    ({"out": integers(4, 16), "out_dtype": "fp32"}, TypeError, "out is fp16 but out_dtype is fp32"),
    ({"out_dtype": "int4"}, TypeError, "out_dtype is int4"),
    ({"c": integers(3, 16)}, ValueError, "c must broadcast"),
    ({"bias": integers(4)}, ValueError, r"bias must have shape \[N\] = \[16\], not \[4\]"),
    ({"a": BUFFER[:4, :8], "out": BUFFER[3:7, :16]}, ValueError, "out overlaps a"),
    ({"b": BUFFER[:, :16], "out": BUFFER[:4, 8:24]}, ValueError, "out overlaps b"),
    ({"c": BUFFER[:4, :16], "out": BUFFER[1:5, :16]}, ValueError, "out overlaps c.*exactly the same view"),
    ({"c": BUFFER[0, :16], "out": BUFFER[:4, :16]}, ValueError, "out overlaps c"),
    ({"bias": BUFFER[3, :16], "out": BUFFER[:4, :16]}, ValueError, "out overlaps bias"),
    ({"sm_count": 0}, ValueError, "sm_count must be at least 1, not 0; leave it out"),
    ({"sm_count": 1.5}, TypeError, "sm_count must be an integer"),
    ({"sm_count": [1]}, TypeError, "sm_count must be an integer"),
    ({"alpha": 10**400}, ValueError, "alpha must fit in fp32"),
    ({"activation": ["relu"]}, ValueError, "activation must be one of"),
    ({"activation": "tanh); trap("}, ValueError, "activation must be one of 'relu'"),
    ({"dynamic": "x"}, ValueError, "dynamic must name"),
    ({"constant_b": "yes"}, TypeError, "constant_b must be True or False"),
    ({"config": {"stages": 3}}, TypeError, "config must be a jitgemm.Config"),
    ({"config": Config(cluster=(2, 2)), "sm_count": 3}, ValueError, "clusters of 4 SMs .* only 3 may be used"),
    ({"config": Config(split_k=2), "batch_invariant": True}, ValueError, "batch_invariant=True forbids"),
    ({"alpha": "2"}, TypeError, "alpha must be a real number"),
    ({"beta": 1e60}, ValueError, "beta must fit in fp32"),
    ({"stream": "default"}, TypeError, "stream must be"),
]


@pytest.mark.parametrize("on_gpu", [True, False], ids=["gpu", "numpy"])
@pytest.mark.parametrize(("change", "kind", "message"), MISTAKES, ids=[message[:24] for _, _, message in MISTAKES])
def test_gemm_refuses(gpu, change, kind, message, on_gpu):
    arguments = {"a": integers(4, 8), "b": integers(8, 16)} | change
    if on_gpu:
        arguments = {name: gpu.array(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    with pytest.raises(kind, match=message) as caught:
        jitgemm.gemm(**arguments)
    assert isinstance(caught.value, jitgemm.Error)
    assert (gpu.launches, jitgemm.stats().compiles) == ([], 0)


@pytest.mark.parametrize(
    ("a", "message"),
    [
        (integers(4, 12)[:, :8], r"TMA cannot address a: .* multiples of only 8"),
        (integers(4, 16)[:, 1:9], "TMA cannot address a: .* multiples of only 2"),
        (integers(4, 16)[:, ::2], "TMA cannot address a: .* multiples of only 2"),
        (integers(4, 8)[::-1], "TMA cannot address a: .* multiples of only 2"),
    ],
)
def test_wgmma_refuses_what_tma_cannot_address_by_name(gpu, a, message):
    b = gpu.array(integers(8, 16))
    wgmma = Config(kernel="wgmma")
    jitgemm.gemm(gpu.array(integers(4, 16)[:, :8]), b, config=wgmma)  # the same strides, aligned, must not vouch for it
    with pytest.raises(jitgemm.UnsupportedError, match=message):
        jitgemm.gemm(gpu.array(a), b, config=wgmma)


def test_an_out_that_overlaps_itself_is_refused(gpu):
    out = jitgemm.Array(4096, (4, 16), "fp16", strides=(8, 1), device=0)
    with pytest.raises(jitgemm.ArgumentError, match="may overlap itself"):
        jitgemm.gemm(gpu.array(integers(4, 8)), gpu.array(integers(8, 16)), out=out)


def test_operands_must_share_a_device(gpu):
    a, b = integers(4, 8), integers(8, 16)
    with pytest.raises(jitgemm.ArgumentError, match="a is on GPU 0 but b on GPU 1"):
        jitgemm.gemm(gpu.array(a), gpu.array(b, device=1))
    with pytest.raises(jitgemm.ArgumentError, match="b is on the CPU"):
        jitgemm.gemm(gpu.array(a), b)
    with pytest.raises(jitgemm.ArgumentError, match="first operand is a NumPy array"):
        jitgemm.gemm(a, gpu.array(b))


@pytest.mark.parametrize("a", [[[1.0]], None, 4096])
def test_what_is_no_array_is_refused(gpu, a):
    with pytest.raises(jitgemm.ArgumentTypeError, match=r"a must be a torch, CuPy, JAX or NumPy array"):
        jitgemm.gemm(a, gpu.array(integers(1, 8)))


def test_a_cpu_tensor_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(jitgemm.ArgumentError, match="x is on the CPU, and jitgemm has no CPU fallback"):
        jitgemm.linear(torch.ones(4, 8, dtype=torch.bfloat16), torch.ones(8, 8, dtype=torch.bfloat16))


def test_a_gpu_without_kernels_is_named(gpu):
    gpu.capability = (7, 0)
    with pytest.raises(jitgemm.UnsupportedError, match=r"needs a Turing GPU \(sm_75\) or later, not sm_70"):
        jitgemm.gemm(integers(4, 8), integers(8, 16))


def test_a_missing_driver_is_explained(gpu, monkeypatch):
    def no_libcuda(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(gpu, "cuInit", no_libcuda)
    with pytest.raises(jitgemm.DriverError, match="no NVIDIA driver was found"):
        jitgemm.gemm(integers(4, 8), integers(8, 16))
    with pytest.raises(jitgemm.DriverError, match="name a target"):
        jitgemm.plan(Problem(4, 16, 8))
    monkeypatch.setattr(gpu, "cuInit", lambda flags: (gpu.CUresult.CUDA_ERROR_NO_DEVICE,))
    with pytest.raises(jitgemm.DriverError, match="CUDA_ERROR_NO_DEVICE"):
        jitgemm.gemm(integers(4, 8), integers(8, 16))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Problem(-1, 8, 8), "m must be at least 0"),
        (lambda: Problem(8, 2**31, 8), "n must be at most 2147418112"),
        (lambda: Problem(8, 8, 8.0), "k must be an integer"),
        (lambda: Problem(8, 8, 8, "int4"), "dtype is int4"),
        (lambda: Problem(8, 8, 8, layout_a="T"), "layout_a must be one of 'row', 'col'"),
        (lambda: Problem(8, 8, 8, align_a=3), "align_a must be 1, 2, 4, 8 or 16"),
        (lambda: Config(tile=(128, 128)), r"tile must be 3 integers \(M, N, K\)"),
        (lambda: Config(tile=(128, "1; trap()", 64)), "tile's N must be an integer"),
        (lambda: Config(stages=np.array([4, 5])), "stages must be an integer"),
        (lambda: Config(swap_ab=np.array([1, 1])), "swap_ab must be True or False"),
        (lambda: jitgemm.Array(4096, 5, "fp16", device=0), "shape and strides must be sequences"),
        (lambda: Config(stages=0), "stages must be at least 1"),
        (lambda: Config(kernel="../x"), "kernel must be one of"),
        (lambda: jitgemm.plan(Problem(8, 8, 8), target="sm_90a; rm"), "target must be a card"),
        (lambda: jitgemm.plan((8, 8, 8), target="h100"), "problem must be a jitgemm.Problem"),
        (lambda: jitgemm.plan(Problem(2**30, 2**30, 8), target="h100"), "one launch takes at most 2,147,483,647"),
    ],
)
def test_bad_values_are_refused_where_they_are_made(make, message):
    with pytest.raises(jitgemm.Error, match=message):
        make()


@pytest.mark.parametrize(
    "call",
    [
        lambda wide, half: jitgemm.gemm(wide, wide),
        lambda wide, half: jitgemm.gemm(half, half, bias=wide[0]),
        lambda wide, half: jitgemm.gemm(half, half, out=wide),
        lambda wide, half: jitgemm.grouped_gemm(half, half[None], offsets=wide[0, :1]),
        lambda wide, half: jitgemm.quantize(wide, "row"),
        lambda wide, half: jitgemm.pack(wide, "int4"),
    ],
    ids=["inputs", "bias", "out", "offsets", "quantize", "pack"],
)
def test_int64_is_only_for_ids(gpu, call):
    with pytest.raises(jitgemm.ArgumentTypeError, match="int64"):
        call(np.ones((16, 16), np.int64), np.ones((16, 16), np.float16))
    assert not gpu.launches
