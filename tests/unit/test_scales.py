"""FP8 and scales, through the fake driver."""

import numpy as np
import pytest

import jitgemm
from jitgemm import Problem
from tests.unit.arrays import integers, product
from tests.unit.test_exchange import DLPackOnly, posing_as_gpu_memory

M, N, K = 5, 144, 272


def powers(*shape):
    return np.asarray(2.0 ** np.random.default_rng([7, *shape]).integers(-2, 3, shape), np.float32)


def operands(*batch, m=M):
    return integers(*batch, m, K, dtype="e4m3"), integers(*batch, N, K, dtype="e5m2").swapaxes(-1, -2)


def by_block(a, b, scale_a, scale_b):
    return product(a * scale_a.repeat(128, -1)[..., :K], b * scale_b.repeat(128, -1).repeat(128, -2)[..., :K, :N])


def gemm(gpu, a, b, scale_a, scale_b, scaling, call=jitgemm.gemm):
    scales = {"scale_a": gpu.array(scale_a), "scale_b": gpu.array(scale_b)}
    return gpu.read(call(gpu.array(a), gpu.array(b), **scales, scaling=scaling, out_dtype="fp32"))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("scaling", [None, "tensor", "row"])
def test_one_value_each(gpu, shape, scaling):
    a, b = operands()
    found = gemm(gpu, a, b, np.full(shape, 2, np.float32), np.full(shape, 3, np.float32), scaling)
    assert (found == 6 * product(a, b)).all()


@pytest.mark.parametrize("of_a", [(M, 1), (M,), (3, M, 1), (3, M), (1, M, 1), (3, 1, 1)])
@pytest.mark.parametrize("of_b", [(1, N), (N,), (3, 1, N), (3, N)])
@pytest.mark.parametrize("shares_b", [False, True])
def test_row_scales_in_each_form(gpu, of_a, of_b, shares_b):
    a, b = operands(3)
    b, scale_a, scale_b = b[0] if shares_b else b, powers(*of_a), powers(*of_b)
    factors = (scale_a if of_a[-1] == 1 else scale_a[..., None]) * scale_b.reshape(-1, 1, N)
    assert (gemm(gpu, a, b, scale_a, scale_b, "row") == factors * product(a, b)).all()


@pytest.mark.parametrize("m", [1, M])
def test_a_batch_with_a_scale_each_is_not_stacked_into_m(gpu, m):
    (a, b), scale_a = operands(3, m=m), np.array([1, 2, 4], np.float32)
    found = gemm(gpu, a, b[0], scale_a, np.ones(1, np.float32), "tensor")
    assert (found == scale_a[:, None, None] * product(a, b[0])).all()


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("order", "CF")
def test_block_scales_in_either_order(gpu, batch, order):
    a, b = operands(*batch)
    scales = [np.asarray(powers(*batch, *shape), order=order) for shape in ((M, 3), (3, 2))]
    assert (gemm(gpu, a, b, *scales, "block") == by_block(a, b, *scales)).all()


@pytest.mark.parametrize("rows", [(2, 3, M), (6 * M,)])
def test_linear_takes_scales_as_its_operands_lie(gpu, rows):
    x, weight = integers(2, 3, M, K, dtype="e4m3"), integers(N, K, dtype="e4m3")
    scale_a, scale_b = np.asfortranarray(powers(*rows, 3)) if len(rows) == 1 else powers(*rows, 3), powers(2, 3)
    expected = by_block(x, weight.T, scale_a.reshape(2, 3, M, 3), scale_b.T)
    assert (gemm(gpu, x, weight, scale_a, scale_b, "block", jitgemm.linear) == expected).all()
    scale_a, scale_b = powers(*rows), powers(N, 1)
    expected = scale_a.reshape(2, 3, M, 1) * scale_b.T * product(x, weight.T)
    assert (gemm(gpu, x, weight, scale_a, scale_b, "row", jitgemm.linear) == expected).all()


def test_numpy_scalars_are_scales_and_the_result_is_bf16(gpu):
    a, b = operands()
    found = jitgemm.gemm(a, b, scale_a=np.float32(2), scale_b=np.float32(1))
    assert found.dtype.name == "bfloat16"
    assert (found == (2 * product(a, b)).astype(found.dtype)).all()


@pytest.mark.parametrize("raw", [False, True])
def test_a_plan_takes_scales(gpu, raw):
    host = (*operands(2), np.zeros((2, M, N), np.float32), powers(2, M, 3), powers(2, 3, 2))
    a, b, out, scale_a, scale_b = (gpu.array(each).pointer if raw else gpu.array(each) for each in host)
    problem = Problem(M, N, K, "e4m3", b_dtype="e5m2", out_dtype="fp32", batch=2, scaling="block")
    jitgemm.plan(problem)(a, b, out, scale_a=scale_a, scale_b=scale_b)
    assert (host[2] == by_block(*host[:2], *host[3:])).all()


@pytest.mark.parametrize(
    ("fields", "names", "message"),
    [
        ({"b_dtype": "e5m2", "scaling": "tensor"}, (), "lacks scale_a and scale_b"),
        ({"b_dtype": "e5m2"}, ("scale_a", "scale_b"), "problem has no scaling"),
        ({}, (), "b is e5m2, but in this plan's problem it is e4m3"),
    ],
)
def test_a_plan_refuses_what_its_problem_does_not_say(gpu, fields, names, message):
    arrays = [gpu.array(each) for each in (*operands(), integers(M, N, dtype="bf16"))]
    with pytest.raises(jitgemm.Error, match=message):
        jitgemm.plan(Problem(M, N, K, "e4m3", **fields))(*arrays, **dict.fromkeys(names, gpu.array(powers(1))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scaling": None}, "need their kind named"),
        ({"scaling": "channel"}, "scaling must be one of"),
        ({"scaling": ["row"]}, "scaling must be one of"),
        ({"scale_b": None}, "lacks scale_b"),
        ({"scale_a": powers(M, 3).astype(np.float16)}, "scale_a is fp16, but scales must be fp32"),
        ({"scale_a": 0.5}, "goes in alpha"),
        ({"scale_b": powers(2, 3)}, r"scale_b must have shape \[3, 2\], not \[2, 3\]"),
        ({"scaling": "row"}, r"scale_a must have shape \[5, 1\] or \[5\], not \[5, 3\]"),
        ({"fast_accumulation": True}, "fast_accumulation skips"),
        ({"b": integers(K, N, dtype="bf16")}, "a is e4m3 but b is bf16"),
        ({"b": integers(K, N, dtype="e4m3")}, "column-major b"),
        ({"out_dtype": "fp8"}, "two kinds; say e4m3"),
    ],
)
def test_bad_scales_are_refused_before_any_compile(gpu, changes, message):
    a, b = operands()
    given = {"a": a, "b": b, "scale_a": powers(M, 3), "scale_b": powers(3, 2), "scaling": "block"} | changes
    with pytest.raises(jitgemm.Error, match=message):
        jitgemm.gemm(**{name: gpu.array(x) if isinstance(x, np.ndarray) else x for name, x in given.items()})
    assert jitgemm.stats().compiles == 0


def test_out_may_not_overlap_a_scale(gpu):
    out = np.zeros((M, N), np.float32)
    with pytest.raises(jitgemm.ArgumentError, match="out overlaps scale_a"):
        jitgemm.gemm(*operands(), out=out, scale_a=out[:, 0], scale_b=powers(N), scaling="row")


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")])
def test_fp8_has_the_dlpack_codes_that_torch_gives_it(gpu, name, dtype):
    torch = pytest.importorskip("torch")
    values = integers(4, 16, dtype=name)
    tensor, array = torch.from_numpy(values.astype(np.float32)).to(getattr(torch, dtype)), gpu.array(values)
    found = jitgemm.linear(posing_as_gpu_memory(tensor), DLPackOnly(array), out_dtype="fp32")
    assert (gpu.read(found) == product(values, values.T)).all()
    assert not hasattr(array, "__cuda_array_interface__")
