import json

import numpy as np
import pytest

import jitgemm
from jitgemm import Problem
from tests.unit.arrays import integers
from tests.unit.fake_kernel import ACTIVATIONS


@pytest.mark.parametrize("half", [24, 5])
def test_the_result_has_half_the_columns(gpu, half):
    x, weight, bias = integers(3, 16), integers(2 * half, 16), integers(2 * half)
    sums = x.astype(float) @ weight.astype(float).T + bias.astype(float)
    expected = sums[:, :half] / (1 + np.exp(-sums[:, :half])) * sums[:, half:]
    result = jitgemm.linear(x, weight, bias, activation="swiglu", out_dtype="fp32")
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("fields", "family"), [({"n": 96}, "wgmma"), ({"n": 88}, "mma"), ({"n": 96, "layout_b": "row"}, "mma")]
)
def test_weights_that_tma_cannot_interleave_go_to_the_portable_kernels(fields, family):
    assert jitgemm.plan(Problem(m=8, k=64, activation="swiglu", **fields), target="h100").config.kernel == family


@pytest.mark.parametrize("activation", ["geglu", "geglu_tanh"])
def test_a_warmed_gate_is_served_frozen(gpu, activation):
    assert jitgemm.warm("3x48x16", dtype="fp16", out_dtype="fp32", activation=activation).compiled
    jitgemm.freeze()
    x, weight = integers(3, 16), integers(48, 16)
    result = jitgemm.linear(x, weight, alpha=0.25, activation=activation, out_dtype="fp32")
    np.testing.assert_allclose(result, ACTIVATIONS[activation](x.astype(float) @ weight.T / 4), rtol=1e-6, atol=1e-9)


def test_an_odd_n_and_a_full_width_out_are_refused():
    with pytest.raises(jitgemm.ArgumentError, match="even N"):
        Problem(8, 7, 8, activation="swiglu")
    with pytest.raises(jitgemm.ArgumentError, match="weight has N = 7"):
        jitgemm.linear(integers(2, 8), integers(7, 8), activation="swiglu")
    with pytest.raises(jitgemm.ArgumentError, match=r"shape \[2, 4\], not \[2, 8\]"):
        jitgemm.linear(integers(2, 8), integers(8, 8), activation="swiglu", out=integers(2, 8))


def test_a_result_dtype_that_the_epilogue_needs_is_recorded(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_RECORD", str(tmp_path / "calls"))
    jitgemm.linear(integers(8, 16, dtype="int8"), integers(16, 16, dtype="int8"), out_dtype="fp32", activation="swiglu")
    assert json.loads((tmp_path / "calls").read_text())["out_dtype"] == "fp32"
