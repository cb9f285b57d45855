"""Quantising on the fake driver: shapes, launches, the workspace and warming. tests/gpu has the formulas."""

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.testing.operands import RandomOperands
from tests.configs import launches_for
from tests.conftest import forget
from tests.unit.fake_kernel import DTYPES

RANDOM = np.random.default_rng(0)
X, WEIGHT = (RANDOM.standard_normal(shape).astype(np.float16) for shape in ((2, 5, 272), (512, 272)))
SCALINGS = ["tensor", "row", "block"]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.astype(np.float32), theirs.astype(np.float32))


@pytest.mark.parametrize(
    ("scaling", "weight", "shape"),
    [
        *(("tensor", False, (1,)), ("row", False, (2, 5, 1)), ("block", False, (2, 5, 3))),
        *(("tensor", True, (2, 1, 1)), ("row", True, (2, 5, 1)), ("block", True, (2, 1, 3))),
    ],
)
def test_values_times_scales_are_near_x(gpu, scaling, weight, shape):
    values, scales = jitgemm.quantize(X, scaling, weight=weight)
    assert (values.dtype, scales.shape) == (DTYPES["e4m3"], shape)
    spread = scales.repeat(128, -1)[..., :272] if scaling == "block" else scales
    np.testing.assert_allclose(values.astype(np.float32) * spread, X, rtol=2**-4, atol=1e-4)
    assert abs(values.astype(np.float32)).max() == 448


def test_known_scales(gpu):
    x = np.array([[0, 0], [448 * 3, np.inf], [np.nan, -7]], np.float32)
    values, scales = jitgemm.quantize(x, "row")
    assert_same(
        (values, scales),
        (np.array([[0, 0], [448, np.nan], [np.nan, -448]]), np.array([[1 / 448 / 512], [3], [1 / 64]])),
    )
    assert jitgemm.quantize(x, "block", power_of_two=True)[1].ravel().tolist() == [2**-42, 4, 1 / 64]


@pytest.mark.parametrize("scaling", SCALINGS)
def test_quantize_a_is_quantize_and_then_the_gemm(gpu, scaling):
    (weight, scale_b), (values, scale_a) = jitgemm.quantize(WEIGHT, scaling, weight=True), jitgemm.quantize(X, scaling)
    expected = jitgemm.linear(values, weight, scale_a=scale_a, scale_b=scale_b, scaling=scaling, out_dtype="fp16")
    gpu.launches.clear()
    assert_same(jitgemm.linear(X, weight, scale_b=scale_b, scaling=scaling, quantize_a=True, sm_count=3), expected)
    assert len(gpu.launches) == 2 + (scaling == "tensor")
    assert all(launch.ctas <= 3 for launch in gpu.launches)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("m", [1, 100, 5000])
def test_quantize_a_multiplies_with_the_plain_calls_kernel(scaling, m):
    *_, fused = launches_for(Problem(m, 4096, 4096, b_dtype="e4m3", scaling=scaling, quantize_a=True))
    assert fused.kernel is launches_for(Problem(m, 4096, 4096, "e4m3", scaling=scaling))[0].kernel
    assert not fused.constant_b


@pytest.mark.parametrize(("tile_n", "launches"), [(256, 1), (128, 2)])
def test_a_wide_gated_tile_quantises_its_result_itself(gpu, tile_n, launches):
    options = {"activation": "swiglu", "config": Config(tile=(16, tile_n, 64), swap_ab=True)}
    expected = jitgemm.quantize(jitgemm.linear(X, WEIGHT, **options), "block")
    gpu.launches.clear()
    assert_same(jitgemm.linear(X, WEIGHT, quantize_out=True, **options), expected)
    assert len(gpu.launches) == launches
    out = tuple(np.zeros_like(each) for each in expected)
    jitgemm.linear(gpu.array(X), gpu.array(WEIGHT), out=tuple(map(gpu.array, out)), quantize_out=True, **options)
    assert_same(out, expected)


@pytest.mark.parametrize("grouping", [None, "offsets", "counts"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_tuner_checks_both_kinds_of_quantising(gpu, scaling, grouping):
    fields = {"b_dtype": "e4m3", "scaling": scaling, "quantize_a": True, "quantize_out": True, "grouping": grouping}
    problem = Problem(40, 288, 400, batch=2, activation="swiglu", **fields)
    launches, wrong = launches_for(problem), launches_for(Problem(40, 288, 400, batch=2, activation="geglu", **fields))
    with driver.on_device(0):
        size = max(launch.workspace_bytes for launch in launches + wrong)
        operands = RandomOperands(problem, 0, (2, 16, 64), [9, 33] if grouping else [], workspace_bytes=size)
        assert operands.fault_in(operands.call_of(launches)) is None
        assert "wrong" in operands.fault_in(operands.call_of(wrong))


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_a_recording_warms_quantize_by_itself(gpu, tmp_path, monkeypatch, dtype):
    monkeypatch.setenv("JITGEMM_RECORD", str(tmp_path / "calls.jsonl"))
    jitgemm.quantize(X, "block", dtype=dtype)
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "warmed"))
    forget()
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError, match="--scaling block --quantize-a"):
        jitgemm.quantize(X, "block", dtype=dtype)
    assert jitgemm.warm(tmp_path / "calls.jsonl").kernels == 1
    jitgemm.quantize(WEIGHT, "block", dtype=dtype, weight=True, power_of_two=True)
    assert jitgemm.warm(tmp_path / "calls.jsonl", target="l40s", dry_run=True).missing == 1


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_weight_needs_at_most_32_kernels_with_its_quantisers(cache_dir, scaling):
    fields = {"b_dtype": "e4m3", "scaling": scaling, "quantize_a": True, "quantize_out": True, "activation": "swiglu"}
    assert 3 < jitgemm.warm("allx28672x4096", target="h100", dry_run=True, **fields).kernels <= 32


FP8, SCALE = WEIGHT.astype(DTYPES["e4m3"]), np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jitgemm.quantize(X, "token"), "scaling must be one of"),
        (lambda: jitgemm.quantize(X, "block", dtype="int8"), "block scales are for e4m3 and e5m2"),
        (lambda: jitgemm.quantize(X, "row", dtype="bf16"), "dtype must be one of"),
        (lambda: jitgemm.quantize(FP8, "row"), "x is e4m3, but quantize takes"),
        (lambda: jitgemm.quantize(X[0, 0], "row", weight=True), r"a weight must be \[N, K\]"),
        (lambda: jitgemm.quantize(np.array(1, np.float32), "row"), r"x must be \[..., K\]"),
        (lambda: jitgemm.quantize(WEIGHT, "row", out=FP8), "out must be a pair"),
        (lambda: jitgemm.quantize(WEIGHT, "row", out=(FP8.copy(), SCALE)), r"out's scales must have .* \[512, 1\]"),
        (lambda: jitgemm.quantize(x := np.ones((4, 1), np.float32), "row", out=(FP8[:4, :1].copy(), x)), "overlaps x"),
        (lambda: jitgemm.linear(X, FP8, scale_b=SCALE), "or pass quantize_a=True"),
        (lambda: jitgemm.linear(X, WEIGHT, quantize_a=True), "a plain weight in e4m3 or e5m2 or int8"),
        (lambda: jitgemm.linear(X, FP8, quantize_a=True), "pass scale_b alone"),
        (lambda: jitgemm.linear(X, FP8, quantize_a=True, scale_a=SCALE, scale_b=SCALE), "pass scale_b alone"),
        (lambda: jitgemm.linear(X, FP8, quantize_a=True, scale_b=SCALE), "need their kind named"),
        (
            lambda: jitgemm.linear(X, FP8, quantize_a=True, scale_b=SCALE, scaling="tensor", batch_invariant=True),
            "depends on all its rows",
        ),
        (lambda: jitgemm.linear(X, WEIGHT, quantize_out=True, out_dtype="fp32"), "rounds to bf16 or fp16 first"),
        (lambda: jitgemm.linear(X, WEIGHT, quantize_out=True, out=X), "out must be a pair"),
        (lambda: Problem(8, 8, 8, quantize_out=True, grouping="k"), "groups by offsets or counts"),
    ],
)
def test_bad_input_is_refused_before_any_launch(gpu, call, message):
    with pytest.raises(jitgemm.Error, match=message):
        call()
    assert not gpu.launches
