"""What `gemm` and `linear` hand to the driver computes the right thing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jitgemm
from tests.unit.arrays import integers, laid_out, product

sizes = st.sampled_from([1, 2, 8, 13, 24])
orders = st.sampled_from([(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)])
pads = st.sampled_from([0, 8])


@settings(max_examples=150)
@given(st.sampled_from([1, 3]), sizes, sizes, sizes, orders, orders, orders, pads, st.sampled_from(["", "a", "b"]))
def test_any_layout_and_batch(gpu, batch, m, n, k, order_a, order_b, order_out, pad, shared):
    a = laid_out(integers(1 if shared == "a" else batch, m, k), order_a, pad)
    b = laid_out(integers(1 if shared == "b" else batch, k, n, seed=1), order_b, pad)
    out = laid_out(np.zeros((batch, m, n), np.float32), order_out, pad)
    jitgemm.gemm(gpu.array(a), gpu.array(b), out=gpu.array(out))
    assert_array_equal(out, product(a, b))
    assert np.isnan(out.base).sum() == out.base.size - out.size


@pytest.mark.parametrize("c_shape", [(5, 16), (16,), (5, 1), (), (2, 5, 16)])
def test_epilogue_terms_broadcast(gpu, c_shape):
    a, b, c, bias = (
        integers(2, 5, 8),
        integers(8, 16),
        integers(*c_shape, dtype="fp32"),
        integers(32, dtype="bf16")[::2],
    )
    c = np.asarray(c)
    result = jitgemm.gemm(*map(gpu.array, (a, b, c)), alpha=2, beta=-0.5, bias=gpu.array(bias), activation="relu")
    assert_array_equal(gpu.read(result), np.maximum(2 * product(a, b) - 0.5 * c + bias.astype(np.float32), 0))


def test_c_may_be_out_itself(gpu):
    a, b, c = integers(4, 8), integers(8, 16), integers(4, 16)
    expected = product(a, b) + c
    jitgemm.gemm(gpu.array(a), gpu.array(b), gpu.array(c), out=gpu.array(c))
    assert_array_equal(c, expected)


def test_out_may_interleave_with_an_input(gpu):
    buffer, b = integers(4, 24), integers(8, 16)
    jitgemm.gemm(gpu.array(buffer[:, :8]), gpu.array(b), out=gpu.array(buffer[:, 8:]))
    assert_array_equal(buffer[:, 8:], product(buffer[:, :8], b))


@pytest.mark.parametrize("view", [np.s_[:, 1:17], np.s_[:, ::2], np.s_[::-1, :16]])
def test_out_may_have_strides_that_tma_cannot_address(gpu, view):
    a, b, out = integers(4, 8), integers(8, 16), np.zeros((4, 32), np.float16)[view]
    jitgemm.gemm(gpu.array(a), gpu.array(b), out=gpu.array(out))
    assert_array_equal(out, product(a, b))


@pytest.mark.parametrize(
    ("x", "batch", "m"),
    [
        (integers(8), 1, 1),
        (integers(2, 3, 5, 8), 1, 30),
        (integers(3, 5, 8)[:, -1:], 1, 3),
        (integers(3, 5, 8).transpose(1, 0, 2), 5, 3),
        (integers(2, 3, 5, 8)[:, :, :4], 6, 4),
    ],
)
def test_linear_stacks_leading_dimensions_into_m_where_it_can(gpu, x, batch, m):
    weight, bias = integers(16, 8), integers(16)
    result = jitgemm.linear(gpu.array(x), gpu.array(weight), gpu.array(bias))
    assert_array_equal(gpu.read(result), product(x, weight.T) + bias)
    fields = gpu.launches[-1].fields
    assert (fields.tiles // fields.group_tiles, fields.dynamic_m) == (batch, m)


@pytest.mark.parametrize(("batch", "m", "n"), [(2, 0, 8), (2, 8, 0), (0, 8, 8)])
def test_an_empty_result_needs_no_compile_or_launch(gpu, batch, m, n):
    before = jitgemm.stats().compiles
    result = jitgemm.gemm(gpu.array(integers(batch, m, 7)), gpu.array(integers(batch, 7, n)))
    assert (result.shape, gpu.launches, jitgemm.stats().compiles) == ((batch, m, n), [], before)


def test_k_of_zero_gives_the_epilogue_of_zero(gpu):
    a, b, bias = jitgemm.Array(0, (3, 0), "fp16"), jitgemm.Array(0, (0, 8), "fp16"), integers(8)
    result = jitgemm.gemm(a, b, bias=gpu.array(bias), activation="relu")
    assert_array_equal(gpu.read(result), np.broadcast_to(np.maximum(bias, 0), (3, 8)))


def test_a_warm_call_follows_new_addresses_and_scalars(gpu):
    for seed in range(4):
        a, b = integers(4, 8, seed=seed), integers(8, 16, seed=seed)
        assert_array_equal(gpu.read(jitgemm.gemm(gpu.array(a), gpu.array(b), alpha=seed)), seed * product(a, b))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 5, 7), (1, 1, 1), (16, 8, 24), (4, 8, 0), (0, 8, 8)])
def test_numpy_arrays_of_any_size_are_copied_there_and_back(gpu, dtype, m, n, k):
    x, weight, bias = integers(2, m, 2 * k, dtype=dtype)[..., ::2], integers(n, k, dtype=dtype), integers(n)
    expected = product(x, weight.T) + bias
    result = jitgemm.linear(x, weight, bias)
    assert (type(result), result.dtype) == (np.ndarray, x.dtype)
    assert_array_equal(result.astype(np.float32), expected)
    out = np.zeros((2, m, n), np.float32)
    assert jitgemm.gemm(x, weight.T, bias, out=out) is out
    assert_array_equal(out, expected)
