"""Random functions that can be run on jitgemm.math, NumPy or torch, and a check of the first against the second."""

import math
import random
from types import SimpleNamespace

import numpy as np

import jitgemm

OPERANDS = ("number", "column", "row", "element", "other")


def _rounded(x, digits, least):
    exponent = np.maximum(np.frexp(x)[1], least) - digits
    return np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent)


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("where", "minimum", "maximum", "abs", "exp", "log", "sqrt", "tanh")},
    clamp=np.clip,
    rsqrt=lambda x: 1 / np.sqrt(x),
    erf=np.vectorize(math.erf, otypes=[float]),
    sigmoid=lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    round_to=lambda x, dtype: _rounded(x, *{"e4m3": (4, -5), "bf16": (8, -125)}[dtype]),
)

# Each stays in its domain and has a modest slope, so errors do not grow. Only exact values are compared or rounded.
SMOOTH = [
    *(lambda xp, a, b: a + b, lambda xp, a, b: a - b, lambda xp, a, b: a * xp.tanh(b), lambda xp, a, b: 1.5 - a / 3),
    *(lambda xp, a, b: a / (xp.abs(b) + 1), lambda xp, a, b: xp.minimum(a, b), lambda xp, a, b: xp.maximum(-a, b)),
    *(lambda xp, a, b: xp.clamp(a, -2, 3) ** 2 / 4, lambda xp, a, b: xp.exp(xp.clamp(a, None, 1)) + b),
    *(
        lambda xp, a, b: xp.log(abs(a) + 0.5),
        lambda xp, a, b: xp.sqrt(a * a + 1),
        lambda xp, a, b: b * xp.rsqrt(a * a + 2),
    ),
    *(lambda xp, a, b: xp.erf(a) * b, lambda xp, a, b: xp.sigmoid(a) * b),
]
CONDITIONS = [
    *(lambda a, b: a < b, lambda a, b: a >= b, lambda a, b: a == b, lambda a, b: a != b),
    *(lambda a, b: (a > 0) & (b <= 1), lambda a, b: ~(a > 1) | (b < -1)),
]


def random_function(seed):
    """Takes a namespace, the sums and then OPERANDS, and reads all of them."""

    def function(xp, *inputs):
        rng = random.Random(seed)
        left = rng.sample(inputs, len(inputs)) + [xp.round_to(inputs[0] * 1.125, rng.choice(["e4m3", "bf16"]))] * (
            seed % 4 == 3
        )
        while len(left) > 1:
            a, b = left.pop(0), left.pop(0)
            value, (first, second) = rng.choice(SMOOTH)(xp, a, b), rng.sample(inputs, 2)
            chosen = xp.where(rng.choice(CONDITIONS)(first + 0 * inputs[0], second), value, b)
            left.append(chosen + a / 2 + b / 4 if rng.random() < 0.4 else value - b / 2 + a / 4)
        return left[0]

    return function


def traced(function, gated=False):
    if not gated:
        return jitgemm.epilogue(
            lambda y, number, column, row, element, other: function(
                jitgemm.math, y, number, column, row, element, other
            )
        )
    return jitgemm.epilogue(
        lambda g, u, number, column, row, element, other: function(
            jitgemm.math, g, u, number, column, row, element, other
        ),
        gated=True,
        interleaved=gated == "interleaved",
    )


def factors(sums, gated):
    half = sums.shape[-1] // 2
    pairs = (sums[..., ::2], sums[..., 1::2]) if gated == "interleaved" else (sums[..., :half], sums[..., half:])
    return pairs if gated else (sums,)


def assert_agrees(found, function, gated, sums, operands, out_dtype):
    """All in float64. `sums` must be exact."""
    expected = function(NUMPY, *factors(sums, gated), *(operands[name] for name in OPERANDS))
    tolerance = {"bf16": 2**-8, "fp16": 2**-11, "fp32": 2**-20, "fp64": 2**-45}[out_dtype]
    assert expected.shape == found.shape
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=min(2**-12, 64 * tolerance))
