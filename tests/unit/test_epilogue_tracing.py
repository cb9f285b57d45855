"""From a Python function to an expression, to its text and back, and what a user is told about mistakes."""

import copy
import functools
import math
import pickle
import time

import numpy as np
import pytest

import jitgemm
from jitgemm import Problem
from jitgemm import math as jm
from jitgemm.spec.expression import values_of
from jitgemm.testing.intervals import NUMPY, through
from tests import epilogues
from tests.configs import kernel_for


@jitgemm.epilogue
def capped(y, gain, limit=30):
    return limit * jm.tanh(gain * y / limit)


def kernel_of(activation, **operands):
    return kernel_for(Problem(16, 256, 256, activation=activation, operands=operands)).build


def test_the_text_reads_as_the_function_does():
    assert capped.text == "plain(y, gain, limit=30.0): limit * tanh(gain * y / limit)"
    shared = jitgemm.epilogue(lambda t0, u: (z := jm.clamp(t0, max=7)) * jm.sigmoid(z) * u**2, interleaved=True)
    assert shared.text == "interleaved(t0, u): t0_ = clamp(t0, max=7.0); t0_ * sigmoid(t0_) * (u * u)"


@pytest.mark.parametrize("seed", range(24))
def test_a_random_function_survives_its_text_and_agrees_with_numpy(seed):
    function, gated = epilogues.random_function(seed), [False, True, "interleaved"][seed % 3]
    traced = epilogues.traced(function, gated)
    read = jitgemm.epilogue(traced.text)
    assert (read.expression, read.form, read) == (traced.expression, traced.form, traced)
    values = list(np.random.default_rng(seed).integers(-24, 25, (len(read.parameters), 500)) / 8)
    expected, inputs = function(epilogues.NUMPY, *values), dict(zip(read.parameters, values, strict=True))
    np.testing.assert_allclose(values_of(read.expression, NUMPY, inputs)[-1], expected, atol=1e-12)
    low, high = through(read.expression, {name: (x, x) for name, x in inputs.items()}, "fp32", 2**-19)
    assert ((low <= expected) & (expected <= high)).all()
    assert np.median(high - low) < 1e-3


@pytest.mark.parametrize(
    "function",
    [
        lambda y: jm.where(y > 0, -0.0, 0.0) + jm.where((y == 1) | True, math.inf, -math.inf) * math.nan,
        lambda y: (jm.sqrt(2) / 3 - -y) * -jm.round_to(0.1, "bfloat16") + np.float32(2) * +y,
        lambda y, abs, number: jm.abs(abs) - number**-3 + y**0.5 + y**0,
        lambda y: 1,
        lambda y: y,
    ],
)
def test_odd_expressions_survive_their_text(function):
    traced = jitgemm.epilogue(function)
    for other in (jitgemm.epilogue(traced.text), pickle.loads(pickle.dumps(traced)), copy.deepcopy(traced)):
        assert other.expression == traced.expression


def test_functions_with_one_expression_share_a_kernel():
    def spelled_otherwise(sums, top, unused, factor):
        scaled = factor * sums
        jm.exp(scaled)
        return top * jm.tanh(scaled / top)

    keys = {
        kernel_of(capped, gain="column:bf16").key,
        kernel_of(jitgemm.epilogue(spelled_otherwise), factor="column:bf16", unused="row:fp32").key,
        kernel_of(jitgemm.epilogue(lambda x, g, top: capped(x, g, limit=top)), g="column:bf16").key,
    }
    assert len(keys) == 1
    assert kernel_of(jitgemm.epilogue(lambda z: z * jm.sigmoid(z))).key == kernel_of("silu").key


def test_a_changed_constant_closure_or_kind_gets_a_new_kernel():
    def scaled(factor):
        return jitgemm.epilogue(lambda y: y * factor)

    builds = [kernel_of(scaled(factor)) for factor in (2, 3, 0.0, -0.0, 1 + 2**-20)]
    builds += [kernel_of(capped, gain=kind) for kind in ("number", "row:bf16", "column:bf16", "column:fp32")]
    assert len({build.key for build in builds}) == len(builds)
    assert kernel_of(scaled(2.0)).key == builds[0].key


def test_none_of_the_users_names_reaches_the_cuda():
    def marker_function(marker_y, marker_ñ, marker_limit=3.0):
        return marker_y * marker_ñ + marker_limit

    build = kernel_of(jitgemm.epilogue(marker_function), marker_ñ="element:bf16")
    assert "operand1" in build.render()
    assert "marker" not in build.render() + repr(build.about)


def test_partial_functions_and_every_kind_of_parameter():
    def function(y, /, low=0.0, *, gain, high):
        return jm.clamp(y * gain, low, high)

    traced = jitgemm.epilogue(functools.partial(function, high=6))
    assert (traced.operands, traced.defaults) == (("gain", "low", "high"), {"low": 0.0, "high": 6.0})


TABLE = np.ones(3)


def branches(y):
    if y > 0:
        return y
    return 0


def grows(y):
    while True:
        y = y * y


MISTAKES = {
    "if y > 0": (branches, "use jitgemm.math.where"),
    "y = y * y": (grows, "may have 128 operations"),
    "max(y, 0)": (lambda y: max(y, 0), "maximum or minimum"),
    "0 < y < 6": (lambda y: 0 < y < 6, "join conditions with &"),
    "math.exp(y)": (lambda y: math.exp(y), "use the function of jitgemm.math"),
    "np.tanh(y)": (lambda y: np.tanh(y), "NumPy cannot take"),
    "y.tanh()": (lambda y: y.tanh(), "has no .tanh"),
    "TABLE * y": (lambda y: TABLE * y, "pass it in operands"),
    "y**1.5": (lambda y: y**1.5, "exponent must be"),
    "y**10**9": (lambda y: y**10**9, "may have 128 operations"),
    "2**y": (lambda y: 2**y, "exponent must be"),
    "y[0]": (lambda y: y[0], "one element at a time"),
    "y % 2": (lambda y: y % 2, "remainder"),
    "y > 0 & y": (lambda y: y > 0 & y, "each in its own brackets"),
    "jm.clamp(y)": (lambda y: jm.clamp(y), "needs min, max or both"),
    '"int8"': (lambda y: jm.round_to(y, "int8"), "round_to takes"),
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_explained_at_the_users_line(line):
    function, advice = MISTAKES[line]
    with pytest.raises(jitgemm.Error, match=advice) as raised:
        jitgemm.epilogue(function)
    place, source = str(raised.value).split("\n")
    assert place.startswith(f"{__file__}, line ")
    assert line in source


@pytest.mark.parametrize(
    ("function", "gated", "message"),
    [
        (lambda y: None, False, "must return one value, not None"),
        (lambda y: (y, y), False, "must return one value"),
        (lambda: 1, False, "must begin with one parameter"),
        (lambda y: y, True, "must begin with two parameters"),
        (lambda y=1: y, False, "with no default"),
        (lambda y, *rest: y, False, "a name of its own"),
        (lambda y, mode="tanh": y, False, "a default must be a number"),
        (lambda y, a, b, c, d, e, f, g, h, i: y, False, "may have 8 operands"),
    ],
)
def test_a_wrong_signature_or_result_names_the_function(function, gated, message):
    with pytest.raises(jitgemm.Error, match=rf"line {function.__code__.co_firstlineno}: .*{message}"):
        jitgemm.epilogue(function, gated=gated)


def test_a_value_cannot_pass_from_one_trace_to_another():
    kept = []
    jitgemm.epilogue(lambda y: kept.append(y) or y)
    with pytest.raises(jitgemm.ArgumentError, match="kept from another epilogue"):
        jitgemm.epilogue(lambda y: y + kept[0])


@pytest.mark.parametrize(
    "text",
    [
        *("plain(y): __import__('os').getpid()", "plain(y): y.real", "plain(y): z", "plain(y): 'a'", "plain(y)"),
        *("plain(y): import os; y", "plain(y, y): y", "gated(y): y", "plain(y): y if y else 0", "plain(y): tanh(y, y)"),
        *("plain(y): 9 ** 9 ** 9", "plain(y): 1 / 0", "plain(y): (-1) ** 0.5", "plain(y, *z): y", "plain(y): \0"),
        *("plain(y, a=y): y", "plain(y): t = y", "plain(y): \x1b[2J", "plain(y): 1" + "0" * 400),
        *("plain(y): " + "-" * 16000 + "y", "plain(y): " + "y + " * 4000 + "y", "plain(y): " + "(" * 10**6),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_bad_text_is_refused_quickly_and_briefly(text):
    start = time.perf_counter()
    with pytest.raises(jitgemm.ArgumentError, match="epilogue") as raised:
        Problem(8, 8, 8, activation=text)
    assert time.perf_counter() - start < 1
    assert len(str(raised.value)) < 400
    assert str(raised.value).isprintable()


def test_the_references_range_covers_a_jump_and_leaves_the_undefined_open():
    def bounds(text, low, high):
        inputs = {"y": (np.array([low], float), np.array([high], float))}
        return [float(each[0]) for each in through(jitgemm.epilogue(text).expression, inputs, "fp32", 0)]

    assert bounds("plain(y): where(y > 0, 5, -5)", -1e-9, 1e-9) == [-5, 5]
    assert bounds("plain(y): where(y == 0, 5, abs(y))", -1, 2) == [0, 5]
    assert bounds("plain(y): where(y > 0, log(y), 3)", -2, -1) == [3, 3]
    assert bounds("plain(y): log(y)", -1, 1) == [-math.inf, math.inf]


def test_a_comment_cannot_swallow_the_rest_of_the_text():
    with pytest.raises(jitgemm.ArgumentError, match="comment"):
        jitgemm.epilogue("plain(y): y # and then\n + 1")


def test_decorating_an_epilogue_again_keeps_its_form():
    assert jitgemm.epilogue(jitgemm.epilogue("swiglu")).gated
