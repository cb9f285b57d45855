from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgemm
from jitgemm import Problem
from tests.unit.arrays import integers, laid_out, product

ORDERS = {"row": (0, 1, 2), "col": (0, 2, 1)}


def test_planning_for_a_named_target_needs_no_gpu_and_compiles_nothing():
    before = jitgemm.stats()
    plan = jitgemm.plan(Problem(16, 4096, 4096), target="h100")
    unset = [name for name, value in vars(plan.config).items() if value is None]
    assert unset == ["instruction", "elastic", "max_utilization"]
    assert (plan.workspace_bytes, jitgemm.stats()) == (0, before)


@pytest.mark.parametrize("layout_a", ["row", "col"])
@pytest.mark.parametrize("layout_b", ["row", "col"])
@pytest.mark.parametrize("layout_out", ["row", "col"])
def test_raw_pointers_are_packed_in_the_problems_layouts(gpu, layout_a, layout_b, layout_out):
    layouts = {"layout_a": layout_a, "layout_b": layout_b, "layout_out": layout_out}
    plan = jitgemm.plan(Problem(8, 16, 24, "fp16", batch=2, c_dtype="fp32", bias_dtype="fp16", **layouts))
    a, b = laid_out(integers(2, 8, 24), ORDERS[layout_a]), laid_out(integers(2, 24, 16), ORDERS[layout_b])
    out, c = (laid_out(integers(2, 8, 16, dtype=dtype), ORDERS[layout_out]) for dtype in ("fp16", "fp32"))
    bias = integers(16)
    pointers = np.uint64(a.ctypes.data), gpu.CUdeviceptr(b.ctypes.data), gpu.array(out).pointer
    plan(*pointers, c=c.ctypes.data, bias=bias.ctypes.data, beta=2, stream=9)
    assert_array_equal(out, product(a, b) + 2 * c + bias)
    assert (gpu.launches[-1].stream, gpu.synchronized) == (9, [])


def test_raw_pointers_run_on_their_own_gpu_whatever_the_threads_context(gpu):
    plan = jitgemm.plan(Problem(8, 8, 8, "fp16"))
    for device in (1, 0, 1):
        arrays = [gpu.array(integers(8, 8), device) for _ in range(3)]
        plan(*(array.pointer for array in arrays))
    assert [launch.device for launch in gpu.launches] == [1, 0, 1]


def test_the_output_dtype_follows_a_replaced_dtype():
    assert replace(Problem(8, 8, 8, align_a=np.int64(16)), dtype="fp16").traits.out_dtype == "fp16"


def test_arrays_bring_their_own_strides(gpu):
    plan = jitgemm.plan(Problem(4, 16, 8, "fp16"))
    for pad in (0, 8, 0):
        a, b, out = laid_out(integers(4, 8), (0, 1), pad), integers(16, 8).T, laid_out(integers(4, 16), (0, 1), pad)
        plan(gpu.array(a), gpu.array(b), gpu.array(out))
        assert_array_equal(out, product(a, b))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": integers(5, 8), "out": integers(5, 16)}, r"\(1, 4, 16, 8\), but the arrays make \(1, 5, 16, 8\)"),
        ({"b": integers(8, 16)}, "needs b in layout 'col'"),
        ({"a": integers(4, 12)[:, :8]}, "needs a in layout 'row' with every line aligned to 16 bytes"),
        ({"out": integers(4, 16, dtype="fp32")}, "out is fp32, but in this plan's problem it is fp16"),
        ({"bias": integers(16)}, "bias is given, but this plan's problem has no bias_dtype"),
    ],
)
def test_arrays_that_are_not_the_problem_are_refused(gpu, change, message):
    arrays = {"a": integers(4, 8), "b": integers(16, 8).T, "out": integers(4, 16)} | change
    with pytest.raises(jitgemm.Error, match=message):
        jitgemm.plan(Problem(4, 16, 8, "fp16"))(**{name: gpu.array(array) for name, array in arrays.items()})
    assert not gpu.launches


@pytest.mark.parametrize(
    ("pointers", "message"),
    [
        (lambda at: (0, at + 256, at + 1024), "a has a null address"),
        (lambda at: (at + 2, at + 256, at + 1024), "2 bytes past a multiple of 16"),
        (lambda at: (at, at + 256, at + 272), "out overlaps b"),
        (lambda at: (-at, at + 256, at + 1024), "a must be at least 0"),
        (lambda at: (at, at + 256, 2**64), "out must be at most"),
        (lambda at: (at, at + 256, 4096), "out, at 0x1000, is not GPU memory"),
    ],
)
def test_bad_pointers_are_refused(gpu, pointers, message):
    with pytest.raises(jitgemm.ArgumentError, match=message):
        jitgemm.plan(Problem(4, 16, 8, "fp16"))(*pointers(gpu.array(integers(1024)).pointer))
    assert not gpu.launches


def test_a_plan_for_another_gpu_is_refused(gpu):
    plan = jitgemm.plan(Problem(4, 16, 8, "fp16"), target="h100-pcie")
    with pytest.raises(jitgemm.ArgumentError, match=r"for sm_90a:114, but GPU 0 \(Fake H100\) is sm_90a:132"):
        plan(1024, 4096, gpu.array(integers(4, 16)).pointer)


def test_an_empty_plan_launches_nothing(gpu):
    jitgemm.plan(Problem(0, 16, 8))(0, 4096, 0)
    assert not gpu.launches


def test_numpy_arrays_are_refused(gpu):
    with pytest.raises(jitgemm.ArgumentError, match="a is on the CPU"):
        jitgemm.plan(Problem(8, 8, 8, "fp16"))(*[np.ones((8, 8), np.float16)] * 3)
