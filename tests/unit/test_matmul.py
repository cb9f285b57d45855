"""`gemm` takes the shapes that matmul takes."""

import numpy as np
import pytest

import jitgemm
from tests.unit import fake_packing

SHAPES = [
    ((8,), (8,)),
    ((8,), (8, 6)),
    ((3, 8), (8,)),
    ((8,), (2, 3, 8, 6)),
    ((2, 3, 4, 8), (8,)),
    ((2, 3, 4, 8), (8, 6)),
    ((2, 3, 4, 8), (2, 3, 8, 6)),
    ((5, 1, 4, 8), (3, 8, 6)),
    ((2, 1, 3, 1, 5, 7), (4, 1, 2, 7, 3)),
    ((0, 1, 4, 8), (3, 8, 6)),
    ((2, 1, 4, 0), (3, 0, 6)),
    ((0,), (0,)),
]


@jitgemm.epilogue
def scaled(y, gain, shift):
    return y * gain + shift


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(("of_a", "of_b"), SHAPES, ids=str)
def test_vectors_and_batches_with_every_term(gpu, of_a, of_b):
    a, b = integers(*of_a), integers(*of_b)
    exact = np.asarray(a @ b)
    assert (result := jitgemm.gemm(a, b)).shape == exact.shape
    assert (result == exact).all()
    for first in range(exact.ndim + 1):
        c, out = integers(*exact.shape[first:]), np.full(exact.shape, np.nan, np.float32)
        bias = integers(1 if b.ndim == 1 else b.shape[-1])
        jitgemm.gemm(a, b, c, bias=bias, beta=2, out=out, activation=scaled, operands={"gain": c + 1, "shift": 0.5})
        assert (out == (exact + 2 * c + (bias[0] if b.ndim == 1 else bias)) * (c + 1) + 0.5).all()


def test_a_vector_meets_a_gated_or_a_packed_weight(gpu, monkeypatch):
    fake_packing.install(gpu, monkeypatch.setattr)
    x, weight = integers(32, dtype=np.float16), integers(64, 32, dtype=np.float16)
    gated = jitgemm.gemm(x, weight.T, activation="swiglu")
    assert np.array_equal(gated, jitgemm.linear(x, weight, activation="swiglu"))
    assert np.array_equal(jitgemm.gemm(x, jitgemm.pack(weight, "int8")), weight @ x)
    rows, experts = integers(5, 1, 4, 32, dtype=np.float16), integers(3, 64, 32, dtype=np.float16)
    assert np.array_equal(jitgemm.gemm(rows, jitgemm.pack(experts, "int8")), rows @ experts.swapaxes(1, 2))


def test_only_the_shortest_dimension_that_does_not_merge_is_a_loop(gpu):
    for of_a, of_b, launches in (((2, 3), (2, 3), 1), ((2, 3), (2, 1), 1), ((5, 1), (1, 3), 3), ((2, 1), (1, 9), 2)):
        gpu.launches.clear()
        jitgemm.gemm(integers(*of_a, 4, 8), integers(*of_b, 8, 8), sm_count=2)
        assert len(gpu.launches) == launches
        assert max(launch.ctas for launch in gpu.launches) <= 2


@pytest.mark.parametrize(
    ("of_a", "of_b", "keywords", "message"),
    [
        ((8,), (7,), {}, r"a \[8\] has K = 8 but b \[7\] has K = 7"),
        ((2, 3, 4, 8), (2, 8, 4), {}, "a has a batch of 2x3 but b of 2"),
        ((3, 8), (8,), {"out": integers(3, 1)}, r"out must have the shape \[3\]"),
        ((3, 8), (8,), {"c": integers(3, 1)}, r"c must broadcast to the shape \[3\]"),
        ((3, 8), (8,), {"activation": "swiglu"}, "needs an even N"),
        ((8,), (8, 4), {"quantize_out": True}, "takes matrices"),
    ],
)
def test_what_does_not_fit_is_refused(gpu, of_a, of_b, keywords, message):
    with pytest.raises(jitgemm.ArgumentError, match=message):
        jitgemm.gemm(integers(*of_a), integers(*of_b), **keywords)
    assert not gpu.launches
