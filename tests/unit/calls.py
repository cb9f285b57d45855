"""Calls that between them use every kind of option that changes a kernel."""

import numpy as np

import jitgemm
from jitgemm import Config, Problem
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import GROUPED
from tests.unit.arrays import integers


def _linear(m=24, n=64, k=256, dtype="fp16", **options):
    return lambda gpu: jitgemm.linear(integers(m, k, dtype=dtype), integers(n, k, dtype=dtype), **options)


def _gemm(a, b, out=None, **options):
    return lambda gpu: jitgemm.gemm(gpu.array(a), gpu.array(b), out=None if out is None else gpu.array(out), **options)


def _conv2d(x, weight, **options):
    return lambda gpu: jitgemm.conv2d(gpu.array(x), gpu.array(weight), **options)


def _planned(gpu):
    a, b, out = (gpu.array(array) for array in (integers(24, 256), integers(256, 64), integers(24, 64)))
    jitgemm.plan(Problem(24, 64, 256, "fp16", layout_b="row"), sm_count=7)(a, b, out)


def _grouped(a, b, **options):
    return lambda gpu: jitgemm.grouped_gemm(a, b, **options)


def _scales(scaling, of_a, of_b):
    return {"scaling": scaling, "scale_a": np.ones(of_a, np.float32), "scale_b": np.ones(of_b, np.float32)}


_SIZES = np.array([5, 5, 24], np.int32)

CALLS = {
    "plain": _linear(dtype="bf16"),
    "one row": _linear(m=1),
    "epilogue": _linear(bias=integers(64, dtype="fp32"), c=integers(24, 64), activation="relu", out_dtype="fp32"),
    "tf32": _linear(dtype="fp32", tf32=True),
    "int8": _linear(dtype="int8"),
    "ragged": _linear(n=61, k=63),
    "capped and constant": _linear(sm_count=3, constant_b=True),
    "batch invariant": _linear(batch_invariant=True),
    "static": _linear(dynamic=""),
    "dynamic k": _linear(dynamic="k"),
    "split": _linear(config=Config(kernel="mma", tile=(64, 64, 32), split_k=2, stream_k=False, swizzle=2)),
    "cluster": _linear(config=Config(cluster=(1, 2), swap_ab=False), n=256),
    "column-major": _gemm(integers(256, 20).T, integers(256, 64), integers(64, 20).T),
    "offset": _gemm(integers(24, 264)[:, 1:257], integers(64, 256).T),
    "padded": _gemm(integers(24, 64)[:, :60], integers(64, 64)[:, :60].T),
    "empty k": _gemm(integers(24, 8)[:, :0], integers(64, 8)[:, :0].T),
    "empty dynamic k": _gemm(integers(8, 24).T[:, :0], integers(8, 72)[:0], dynamic="k"),
    "batched": _gemm(integers(3, 24, 64), integers(3, 64, 64)),
    "planned": _planned,
    "few channels": _conv2d(integers(2, 9, 8, 3), integers(8, 3, 2, 3), stride=(2, 1), padding=1, dilation=(1, 2)),
    "wide convolution": _conv2d(integers(1, 6, 6, 64), integers(16, 3, 3, 64), padding=(0, 1)),
    "cropped pointwise": _conv2d(integers(2, 6, 6, 9)[:, :5, :5, 1:], integers(16, 1, 1, 8)),
    "block scales": _linear(dtype="e4m3", **_scales("block", (24, 2), (1, 2))),
    "fast row scales": _linear(dtype="e5m2", fast_accumulation=True, **_scales("row", 24, 64)),
    "mixed fp8": _gemm(integers(24, 64, dtype="e5m2"), integers(64, 64, dtype="e4m3").T),
    "offsets": _grouped(integers(24, 64), integers(3, 64, 64), offsets=_SIZES),
    "counts": _grouped(integers(3, 200, 64), integers(3, 64, 64), counts=_SIZES, expected_m=8),
    "groups of k": _grouped(integers(24, 64).T, integers(24, 64), offsets=_SIZES, axis="k"),
}


def grouped_call(a, b, groups, out=None, **keywords):
    """By any row layout, also those that only DeepGEMM's interface reaches."""
    return execute(GROUPED, a, b, out, {"groups": groups, **keywords})
