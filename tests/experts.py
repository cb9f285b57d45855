"""A random expert layer in NumPy's fp16, and a check of `moe` on it. Either the fake or a real GPU can run it."""

import numpy as np

import jitgemm
from jitgemm.spec.epilogues import is_gated
from jitgemm.testing.experts import layer_reference

CLAMPED = jitgemm.epilogue(
    "interleaved(gate, up, limit=7, gain=1): g = clamp(gate, max=limit); "
    "gain * g * sigmoid(1.702 * g) * (clamp(up, -limit, limit) + 1)"
)


def random_layer(tokens, hidden, width, experts, top_k, *, seed=0, activation="swiglu", extras=()):
    """Ids are drawn independently, so a token may choose an expert twice."""
    rng, n = np.random.default_rng(seed), width * (1 + is_gated(activation))

    def normal(*shape, deviation=1.0):
        return (rng.standard_normal(shape, np.float32) * deviation).astype(np.float16)

    arrays = {
        "x": normal(tokens, hidden),
        "gate_up": normal(experts, n, hidden, deviation=hidden**-0.5),
        "down": normal(experts, hidden, width, deviation=width**-0.5),
        "expert_ids": rng.integers(0, experts * (3 if "expert_map" in extras else 1), (tokens, top_k), np.int32),
        "expert_weights": rng.uniform(0.25, 1, (tokens, top_k)).astype(np.float32),
    }
    optional = {"gate_up_bias": normal(experts, n), "down_bias": normal(experts, hidden)}
    optional |= {
        "addend": normal(tokens, hidden),
        "expert_map": rng.permutation(3 * experts).astype(np.int32) - experts,
    }
    return arrays | {name: optional[name] for name in extras}


EXTRAS = ("gate_up_bias", "down_bias", "addend", "expert_map")


def spread(scales, shape, scaling):
    """One scale for each of a weight's elements."""
    if scaling == "block":
        return scales.repeat(128, 1).repeat(128, 2)[:, : shape[1], : shape[2]]
    return np.broadcast_to(scales, shape)


def assert_matches(found, arrays, activation="swiglu", dtype="fp16", **how):
    """Token by token, since one wrong route changes its token's result by far more than rounding does."""
    expected = layer_reference(arrays, activation, rounds_to=dtype, **how)
    allowed = 2**-5 if how.get("quantises") else {"fp16": 2**-9, "bf16": 2**-6}[dtype]
    errors, sizes = (np.abs(each).max(1, initial=0) for each in (found - expected, expected))
    assert found.shape == expected.shape
    assert not len(wrong := np.flatnonzero(~(errors <= allowed * sizes))), (wrong, errors[wrong], sizes[wrong])
