"""Expert layers on the fake driver: arguments, launches, the workspace and warming. tests/gpu has the kernels."""

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.planning.experts import resolve_layer
from jitgemm.planning.launch import workspace_of
from jitgemm.spec.options import Options
from jitgemm.spec.target import CARDS
from tests.conftest import forget
from tests.experts import CLAMPED, EXTRAS, assert_matches, random_layer, spread
from tests.unit import fake_packing

LAYER = random_layer(40, 144, 80, 6, 3)


@pytest.mark.parametrize("config", [None, Config(kernel="mma")], ids=["wgmma", "mma"])
@pytest.mark.parametrize("extras", [(), EXTRAS], ids=["bare", "extras"])
@pytest.mark.parametrize(("tokens", "launches"), [(0, 0), (1, 3), (5, 3), (40, 4)])
def test_a_layer_takes_at_most_four_launches(gpu, tokens, launches, extras, config):
    arrays = random_layer(tokens, 72, 40, 6, 3, extras=extras)
    assert_matches(jitgemm.moe(**arrays, config=config), arrays)
    assert len(gpu.launches) == launches


@pytest.mark.parametrize("activation", [None, "relu", "geglu", CLAMPED], ids=lambda each: str(each)[:20])
@pytest.mark.parametrize("weighted_input", [False, True])
def test_activations_and_their_operands(gpu, activation, weighted_input):
    arrays = random_layer(9, 67, 33, 4, 2, activation=activation, extras=["gate_up_bias"])
    gain = np.linspace(-1, 2, 4 * 33, dtype=np.float32).reshape(4, 1, 33)
    how = {
        "operands": {"limit": 0.5, "gain": gain} if activation is CLAMPED else None,
        "weighted_input": weighted_input,
    }
    assert_matches(jitgemm.moe(**arrays, activation=activation, **how), arrays, activation, **how)


def test_int64_ids_and_weights_that_are_stored_transposed(gpu):
    ids = LAYER["expert_ids"].astype(np.int64)
    ids[::3, 1], ids[1] = 2**32, -1
    arrays = LAYER | {"expert_ids": ids, "down": LAYER["down"].swapaxes(1, 2).copy().swapaxes(1, 2)}
    assert_matches(jitgemm.moe(**arrays), arrays)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("scaling", "dtype"), [("tensor", "e4m3"), ("row", "e4m3"), ("block", "e4m3"), ("row", "int8")]
)
def test_activations_are_quantised_inside(gpu, scaling, dtype, tokens):
    arrays = random_layer(tokens, 272, 144, 4, 2, extras=EXTRAS)
    given, exact = dict(arrays), dict(arrays)
    for name in ("gate_up", "down"):
        given[name], scales = jitgemm.quantize(arrays[name], scaling, dtype=dtype, weight=True)
        given[f"{name}_scale"] = scales
        exact[name] = given[name].astype(float) * spread(scales, arrays[name].shape, scaling)
    quantises = ("block" if scaling == "block" else "row", dtype)
    gpu.launches.clear()
    assert_matches(jitgemm.moe(**given, scaling=scaling), exact, quantises=quantises)
    assert len(gpu.launches) == (4 if scaling == "block" else 5)


def test_packed_weights(gpu, monkeypatch):
    fake_packing.install(gpu, monkeypatch.setattr)
    packed = {name: jitgemm.pack(LAYER[name], "int4") for name in ("gate_up", "down")}
    assert_matches(jitgemm.moe(**LAYER | packed), LAYER)
    with pytest.raises(jitgemm.ArgumentTypeError, match=r"gate_up is int4 .* but down is plain"):
        jitgemm.moe(**LAYER | {"gate_up": packed["gate_up"]})


def test_a_cap_binds_every_launch(gpu):
    arrays = random_layer(3000, 72, 40, 6, 3)
    jitgemm.moe(**arrays, sm_count=3)
    assert [(launch.ctas <= 3, launch.pdl) for launch in gpu.launches] == [(True, False)] * 4


@pytest.mark.parametrize("fields", [{}, {"b_format": "int4"}, {"b_dtype": "e4m3", "scaling": "block"}], ids=str)
@pytest.mark.parametrize("shape", [(2048, 768, 128, 8), (4096, 14336, 8, 2), (7168, 256, 256, 8)], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 4096, 100_000])
def test_the_workspace_is_within_vllms(tokens, shape, fields):
    """`fused_experts` has two 16-bit buffers, the padded ids, and for FP8 the codes of each GEMM's input."""
    (hidden, width, experts, top_k), layer = shape, Problem.moe(tokens, *shape, **fields)
    routes = tokens * top_k
    vllms = 2 * routes * (max(2 * width, hidden) + width) + 4 * (routes + min(routes, experts) * 15)
    vllms += (tokens * hidden + routes * width) * layer.quantize_a
    launches = [launch for part in resolve_layer(layer, CARDS["h100"], Options()) for launch in part]
    assert workspace_of(launches) <= vllms


def test_a_recording_warms_every_number_of_tokens(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_RECORD", str(tmp_path / "calls.jsonl"))
    jitgemm.moe(**random_layer(1, 72, 40, 6, 3, extras=EXTRAS))
    monkeypatch.delenv("JITGEMM_RECORD")
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "warmed"))
    forget()
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError, match=r"--shape allx80x72 .*--top-k 3"):
        jitgemm.moe(**random_layer(2, 72, 40, 6, 3, extras=EXTRAS))
    jitgemm.warm(tmp_path / "calls.jsonl")
    for tokens, sm_count in ((1, None), (7, 1), (300, None), (5000, 100)):
        jitgemm.moe(**random_layer(tokens, 72, 40, 6, 3, extras=EXTRAS), sm_count=sm_count)


def test_a_recording_keeps_the_alignment_of_a_padded_down_weight(gpu, tmp_path, monkeypatch):
    arrays = random_layer(3, 72, 36, 6, 3)  # NumPy's arrays are padded on their way to the GPU
    monkeypatch.setenv("JITGEMM_RECORD", str(tmp_path / "calls.jsonl"))
    jitgemm.moe(**arrays)
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "warmed"))
    forget()
    jitgemm.warm(tmp_path / "calls.jsonl")
    jitgemm.freeze()
    assert_matches(jitgemm.moe(**arrays), arrays)


def test_a_described_layer_preloads_what_calls_launch(gpu):
    jitgemm.preload(Problem.moe(1, 144, 80, 6, 3, "fp16"))
    jitgemm.freeze()
    assert_matches(jitgemm.moe(**LAYER), LAYER)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": LAYER["x"][None]}, r"x must be \[T, H\]"),
        ({"x": LAYER["x"].astype(np.float32)}, "the weights must both be of x's dtype"),
        ({"activation": "relu"}, r"an ungated activation, gate_up must be \[E, I, 144\]"),
        ({name: LAYER[name].swapaxes(1, 2) for name in ("gate_up", "down")}, "swap their last two axes"),
        ({"expert_ids": LAYER["expert_ids"][:-1]}, r"must both be \[T, top_k\] with T = 40"),
        ({"expert_ids": LAYER["expert_weights"]}, "expert_ids is fp32, but must be int32 or int64"),
        ({name: LAYER[name].repeat(11, 1) for name in ("expert_ids", "expert_weights")}, "top_k must be"),
        ({"expert_map": LAYER["expert_ids"]}, "expert_map must have an entry for each"),
        ({"down_bias": LAYER["x"]}, r"down_bias must have shape \[6, 144\] or \[144\]"),
        ({"addend": LAYER["x"][:1]}, r"addend must be fp16 of shape \[40, 144\]"),
        ({"down_scale": np.ones(6, np.float32)}, "weights in fp16 take no scales"),
        ({"scaling": "row"}, "takes scales for plain weights in FP8 or int8"),
        ({"activation": CLAMPED, "operands": {"gain": LAYER["x"][:, :80]}}, r"it must be \[I\] = \[80\]"),
        ({"out": LAYER["x"][:, :8]}, "out must have the result's shape"),
        ({"weighted_inputs": True}, "weighted_input"),
    ],
)
def test_mistakes_are_named_before_any_launch(gpu, changes, message):
    with pytest.raises(jitgemm.Error, match=message):
        jitgemm.moe(**LAYER | changes)
    assert not gpu.launches
