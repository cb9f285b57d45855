"""The one reference, against formulas that are written out here."""

import math
from itertools import product

import ml_dtypes
import numpy as np
import pytest

from jitgemm import Problem
from jitgemm.spec.formats import DTYPES, FORMATS, FP8
from jitgemm.testing.groups import groups_of, vector_for
from jitgemm.testing.reference import Reference
from jitgemm.testing.values import from_bits, normal_bits, normalisation, to_bits

UNWRITTEN = -777.0

erf = np.vectorize(math.erf)
FORMULAS = {
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y / 2 * (1 + erf(y / math.sqrt(2))),
    "gelu_tanh": lambda y: y / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))),
    "silu": lambda y: y / (1 + np.exp(-y)),
    "swiglu": lambda y: FORMULAS["silu"](y[..., :5]) * y[..., 5:],
    "geglu": lambda y: FORMULAS["gelu"](y[..., :5]) * y[..., 5:],
    "geglu_tanh": lambda y: FORMULAS["gelu_tanh"](y[..., :5]) * y[..., 5:],
}


def integers(**shapes):
    generator = np.random.default_rng(0)
    return {name: generator.integers(-3, 4, shape).astype(float) for name, shape in shapes.items()}


def whole(problem, operands, exact_sums=True, **keywords):
    before = np.full(problem.shape_of("out"), UNWRITTEN)
    return Reference(problem, operands, exact_sums=exact_sums, **keywords).whole(before)


def exactly(problem, operands, **keywords):
    expected = whole(problem, operands, **keywords)
    assert (expected.low == expected.high).all()
    return expected.low


@pytest.mark.parametrize(("m", "n", "k"), [(7, 10, 9), (300, 5, 9000), (3, 4, 0)])
def test_a_batch_with_every_term(m, n, k):
    x = integers(a=(2, m, k), b=(k, n), c=(2, 1, n), bias=(n,))
    found = exactly(Problem(m, n, k, "fp32", batch=2), x, alpha=0.5, beta=-2)
    assert (found == 0.5 * x["a"] @ x["b"] - 2 * x["c"] + x["bias"]).all()


def test_c_is_not_read_when_beta_is_zero():
    x = integers(a=(2, 3), b=(3, 4)) | {"c": np.full((2, 4), np.nan)}
    assert (exactly(Problem(2, 4, 3), x, beta=0) == x["a"] @ x["b"]).all()


@pytest.mark.parametrize(("dtype", "precision"), [("fp64", 1e-12), ("fp32", 1e-4)])
@pytest.mark.parametrize("activation", FORMULAS)
def test_an_activation_has_a_tight_tolerance(activation, dtype, precision):
    x = integers(a=(40, 16), b=(16, 10))
    expected = whole(Problem(40, 10, 16, dtype, activation=activation), x, alpha=0.125)
    right = FORMULAS[activation](x["a"] @ x["b"] / 8)
    assert expected.fault_in(right.astype(DTYPES[dtype].long_name)) is None
    assert expected.wrong_in(right + precision * (1 + abs(right))).all()


@pytest.mark.parametrize(
    ("scaling", "of_a", "of_b"), [("tensor", (1, 1), (1, 1)), ("row", (5, 1), (1, 200)), ("block", (5, 3), (3, 2))]
)
def test_scales(scaling, of_a, of_b):
    x = integers(a=(5, 300), b=(300, 200), scale_a=of_a, scale_b=of_b)
    scale_a, scale_b = x["scale_a"], x["scale_b"]
    if scaling == "block":
        scale_a, scale_b = scale_a.repeat(128, 1)[:, :300], np.kron(scale_b, np.ones((128, 128)))[:300, :200]
    found = exactly(Problem(5, 200, 300, "e4m3", scaling=scaling, out_dtype="fp32"), x)
    assert (found == (x["a"] * scale_a) @ (x["b"] * scale_b)).all()


@pytest.mark.parametrize(
    ("grouping", "groups", "alignment", "owners"),
    [
        ("offsets", [2, 2, 5], 1, "00222---"),
        ("offsets", [1, 6, 99], 4, "0---11--"),
        ("offsets", [3, -1, 4], 1, "0002----"),
        ("indices", [2, -1, 0, 0, -1, -1, 1, 7], 2, "2200--11"),
        ("indices", [2, 1, 0, 0, -1, -1, 1, 7], 2, "2100--1-"),
    ],
)
def test_groups_that_share_the_rows(grouping, groups, alignment, owners):
    x = integers(a=(8, 4), b=(3, 4, 5), bias=(3, 5))
    (found,) = exactly(Problem(8, 5, 4, batch=3, grouping=grouping), x, groups=groups, alignment=alignment)
    for row, owner in enumerate(owners):
        assert (
            found[row] == (UNWRITTEN if owner == "-" else x["a"][row] @ x["b"][int(owner)] + x["bias"][int(owner)])
        ).all()


def test_groups_by_counts():
    x, counts = integers(a=(3, 4, 6), b=(3, 6, 5)), np.array([2, 0, 9])
    found = exactly(Problem(4, 5, 6, batch=3, grouping="counts"), x, groups=counts)
    assert (found == np.where(np.arange(4)[:, None] < counts[:, None, None], x["a"] @ x["b"], UNWRITTEN)).all()


def test_groups_along_k():
    x = integers(a=(4, 9), b=(9, 5))
    found = exactly(Problem(4, 5, 9, batch=3, grouping="k"), x, groups=[2, 2, 7])
    assert (found == [x["a"][:, ks] @ x["b"][ks] for ks in (slice(2), slice(0), slice(2, 7))]).all()


@pytest.mark.parametrize(("grouping", "alignment"), [("offsets", 4), ("indices", 1), ("counts", 1)])
def test_a_vector_that_is_made_for_some_sizes_means_them(grouping, alignment):
    parts = groups_of(grouping, vector_for(grouping, [3, 9, 1], alignment), 3, 13 + 4 * (alignment > 1), 1, alignment)
    assert [rows.stop - rows.start for _, rows, _ in parts] == [3, 9, 1]


@pytest.mark.parametrize("channels", [3, 1500])  # the second takes K in two pieces, which part inside a tap
def test_a_convolution(channels):
    shapes = {"a": (2, 6, 5, channels), "b": (4, 3, 2, channels)}
    problem = Problem.conv2d(*shapes.values(), "fp32", stride=(2, 1), padding=1, dilation=(1, 2))
    x = integers(**shapes, c=(2, 3, 5, 4))
    padded, right = np.pad(x["a"], ((0, 0), (1, 1), (1, 1), (0, 0))), x["c"].copy()
    for row, column, r, s in product(range(3), range(5), range(3), range(2)):
        right[:, row, column] += padded[:, 2 * row + r, column + 2 * s] @ x["b"][:, r, s].T
    assert whole(problem, x).fault_in(right) is None
    assert "out[0, 0, 0] is" in whole(problem, x).fault_in(right + 1)


def test_a_sample_is_part_of_the_whole_and_has_its_edges():
    problem, x = Problem(50, 80, 6, batch=9, activation="swiglu"), integers(a=(9, 50, 6), b=(6, 80))
    samples, everything = Reference(problem, x, exact_sums=True).sample(3, 5, 7), whole(problem, x)
    assert [each.low.shape for each in samples] == [(1, 5, 7)] * 3
    assert [[places[-1] for places in each.places] for each in samples[::2]] == [[0, 49, 39], [8, 49, 39]]
    assert all((each.low == everything.low[np.ix_(*each.places)]).all() for each in samples)


@pytest.mark.parametrize("dtype", FORMATS)
def test_random_operands_give_sums_of_about_one_in_which_a_missing_product_shows(dtype):
    problem = Problem(32, 32, 1024, dtype, out_dtype="fp32" if dtype == "int8" else None)
    a, b = (from_bits(normal_bits(problem, name, 32 * 1024), dtype).astype(float) for name in "ab")
    a, b, (carrier, factor) = a.reshape(32, -1), b.reshape(-1, 32), normalisation(problem)
    alpha = factor if carrier == "alpha" else 1
    expected = whole(problem, {"a": a, "b": b}, exact_sums=False, alpha=alpha)

    def stored(sums):
        return (alpha * sums).astype(np.dtype(DTYPES[problem.traits.out_dtype].long_name)).astype(float)

    assert 0.5 < stored(a @ b).std() < 2
    assert expected.fault_in(stored(a @ b)) is None
    assert expected.wrong_in(stored(a[:, 1:] @ b[1:])).mean() > 0.3
    assert expected.wrong_in(np.full((32, 32), np.nan), slack=1).all()


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_small_integers_have_the_fp8_bits_that_ml_dtypes_gives(name, dtype):
    values = np.arange(-8.0, 9.0)
    assert (to_bits(values, name) == values.astype(dtype).view(np.uint8)).all()


def test_bf16_rounds_as_ml_dtypes_does():
    values = np.arange(-5000, 5000) / 2
    expected = values.astype(ml_dtypes.bfloat16)
    assert (to_bits(values, "bf16") == expected.view(np.uint16)).all()
    assert (from_bits(expected.view(np.uint16), "bf16") == expected.astype(np.float32)).all()


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_is_decoded_without_ml_dtypes_as_it_would(dtype):
    bits = np.arange(256, dtype=np.uint8)
    expected = bits.view(getattr(ml_dtypes, DTYPES[dtype].long_name)).astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(from_bits(bits[finite], dtype), expected[finite])


def test_a_tiny_sum_may_be_rounded_beside_a_c_that_the_bias_cancels():
    problem = Problem(1, 1, 1, out_dtype="fp32", c_dtype="bf16", bias_dtype="bf16")
    operands = {"a": np.ones((1, 1)), "b": np.full((1, 1), 5e-8), "c": np.ones((1, 1)), "bias": -np.ones(1)}
    expected = Reference(problem, operands).whole(np.zeros((1, 1)))
    in_fp32 = np.float32(5e-8) + np.float32(1) - np.float32(1)
    assert in_fp32 == 0
    assert not expected.fault_in(np.array([in_fp32]))
    assert expected.fault_in(np.array([1e-4]))
