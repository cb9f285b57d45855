"""An epilogue's operands, from a call's arrays to the kernel's parameters, and through the tools."""

import json

import numpy as np
import pytest

import jitgemm
from jitgemm import Problem
from jitgemm.gpu import driver
from jitgemm.testing.operands import RandomOperands
from tests import epilogues
from tests.configs import launches_for
from tests.conftest import forget
from tests.unit.arrays import integers
from tests.unit.commands import calls_in


@jitgemm.epilogue
def affine(y, gain, shift=0.5):
    return gain * y + shift


X, WEIGHT = integers(2, 5, 16), integers(24, 16)
Y = X.astype(float) @ WEIGHT.astype(float).T


def on_gpu(gpu, value):
    return gpu.array(value) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(
    "shape", [(), (1,), (24,), (1, 24), (5, 1), (2, 1, 1), (2, 1, 24), (5, 24), (2, 5, 1), (2, 5, 24)]
)
def test_an_array_broadcasts_to_the_result(gpu, shape):
    gain = np.asarray(integers(*shape, 1)[..., 0], np.float32)
    np.testing.assert_array_equal(jitgemm.linear(X, WEIGHT, activation=affine, operands={"gain": gain}), gain * Y + 0.5)
    operands = {"shift": gpu.array(gain), "gain": 2}
    found = jitgemm.gemm(gpu.array(X), gpu.array(WEIGHT.T), activation=affine.text, operands=operands)
    np.testing.assert_array_equal(gpu.read(found), 2 * Y + gain)


@pytest.mark.parametrize("gated", [False, True, "interleaved"])
@pytest.mark.parametrize("kernel", ["wgmma", "mma"])
def test_a_random_function_with_every_kind_of_operand(gpu, kernel, gated):
    function, n = epilogues.random_function(3), 32 // (1 + bool(gated))
    x, weight = integers(5, 16), integers(32, 16)
    operands = {"number": 1.5, "column": integers(n), "row": integers(5, 1), "element": integers(n, 5).T}
    operands["other"] = np.array([2], np.int32)
    options = {"activation": epilogues.traced(function, gated), "config": jitgemm.Config(kernel=kernel)}
    found = jitgemm.linear(x, weight, operands=operands, out_dtype="fp32", **options)
    doubles = {name: np.asarray(each, float) for name, each in operands.items()}
    epilogues.assert_agrees(found, function, gated, x.astype(float) @ weight.astype(float).T, doubles, "fp32")


def test_each_group_may_have_its_own_vector_or_value(gpu):
    a, b, offsets, groups = X[0], integers(3, 16, 8), np.array([2, 2, 5], np.int32), [0, 0, 2, 2, 2]
    gain, shift = integers(3, 1, 8), integers(3, 1, 1)
    found = jitgemm.grouped_gemm(a, b, offsets=offsets, activation=affine, operands={"gain": gain, "shift": shift})
    np.testing.assert_array_equal(found, gain[groups, 0] * np.einsum("mk,mkn->mn", a, b[groups]) + shift[groups, 0])


def test_a_convolution_takes_operands_by_channel_and_by_element(gpu):
    x, weight, gain, shift = integers(2, 4, 5, 8), integers(6, 3, 3, 8), integers(6), integers(2, 2, 3, 6)
    found = jitgemm.conv2d(x, weight, activation=affine, operands={"gain": gain, "shift": shift})
    np.testing.assert_array_equal(found, gain * jitgemm.conv2d(x, weight) + shift)


def test_changing_a_number_compiles_and_plans_nothing(gpu, calls_to):
    x, weight, plans = gpu.array(X), gpu.array(WEIGHT), calls_to("planning")
    for gain in (1.0, 2, np.float32(-3), True):
        found = jitgemm.linear(x, weight, activation=affine, operands={"gain": gain})
        np.testing.assert_array_equal(gpu.read(found), gain * Y + 0.5)
    assert len(plans) == 1


def test_only_the_same_view_may_be_both_an_operand_and_out(gpu):
    stream = integers(2, 5, 24)
    expected, out = 2 * Y + stream, gpu.array(stream)
    jitgemm.linear(gpu.array(X), gpu.array(WEIGHT), out=out, activation=affine, operands={"gain": 2, "shift": out})
    np.testing.assert_array_equal(stream, expected)
    with pytest.raises(jitgemm.ArgumentError, match="out overlaps the operand gain"):
        jitgemm.linear(
            gpu.array(X), gpu.array(WEIGHT), out=out, activation=affine, operands={"gain": gpu.array(stream[0, 0])}
        )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"operands": None}, r"affine \(.*test_epilogue_calls.py, line \d+\) needs a number or an array for gain"),
        ({"operands": {"gain": None}}, "needs a number or an array for gain"),
        ({"operands": {"gain": 1, "sift": 2}}, "has no operand 'sift'; its operands are gain, shift"),
        ({"operands": [1, 2]}, "operands must map names"),
        (
            {"operands": {"gain": integers(23)}},
            r"gain of affine .* has shape \[23\], but must broadcast to .*\[2, 5, 24\]",
        ),
        ({"operands": {"gain": integers(2, 5)}}, "add a last dimension of 1"),
        ({"operands": {"gain": np.ones(24)}}, "the operand gain is fp64"),
        ({"operands": {"gain": np.ones(24, bool)}}, "the operand gain is bool"),
        ({"operands": {"gain": 1e39}}, "the operand gain must fit in fp32"),
        ({"operands": {"gain": "2"}}, "the operand gain"),
        ({"activation": "relu"}, "operands are given, but relu takes none"),
        ({"activation": None}, "there is no activation to take them"),
        ({"activation": lambda y: y}, "decorate the function with @jitgemm.epilogue"),
        ({"operand0": 1}, "unexpected keyword argument 'operand0'"),
    ],
)
@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_a_bad_operand_is_named_before_any_launch(gpu, is_on_gpu, keywords, message):
    keywords, arrays = {"activation": affine, "operands": {"gain": 1}} | keywords, (X, WEIGHT)
    if is_on_gpu and isinstance(keywords["operands"], dict) and "bool" not in message:
        keywords["operands"] = {name: on_gpu(gpu, value) for name, value in keywords["operands"].items()}
        arrays = gpu.array(X), gpu.array(WEIGHT)
    with pytest.raises(jitgemm.Error, match=message):
        jitgemm.linear(*arrays, **keywords)
    assert not gpu.launches


def test_an_int32_result_takes_only_whole_arithmetic(gpu):
    x, weight = X[0].astype(np.int8), WEIGHT.astype(np.int8)
    np.testing.assert_array_equal(
        jitgemm.linear(x, weight, activation=affine, operands={"gain": 3, "shift": 1}), 3 * Y[0] + 1
    )
    with pytest.raises(jitgemm.ArgumentError, match="the operand shift must fit in int32"):
        jitgemm.linear(x, weight, activation=affine, operands={"gain": 3})
    with pytest.raises(jitgemm.ArgumentError, match="an int32 result cannot hold"):
        jitgemm.linear(x, weight, activation="plain(y): y / 2")


def test_a_plan_takes_arrays_addresses_and_numbers(gpu):
    plan = jitgemm.plan(Problem(5, 24, 16, "fp16", activation=affine, operands={"gain": "element:fp16"}))
    a, b, out, gain = gpu.array(X[0]), gpu.array(WEIGHT.T), gpu.array(integers(5, 24)), integers(5, 24)
    for given, values in ((gpu.array(gain), gain), (gain.ctypes.data, gain), (gpu.array(gain[0]), gain[0])):
        np.testing.assert_array_equal(
            gpu.read(plan(a, b, out, operands={"gain": given, "shift": 2})), values * Y[0] + 2
        )
    with pytest.raises(jitgemm.ArgumentTypeError, match="the operand shift is a number in this plan"):
        plan(a, b, out, operands={"gain": gpu.array(gain), "shift": gpu.array(gain)})
    by_column = jitgemm.plan(Problem(5, 24, 16, "fp16", activation=affine, operands="gain=column:fp16"))
    with pytest.raises(jitgemm.ArgumentTypeError, match="in this plan's problem it is column:fp16"):
        by_column(a, b, out, operands={"gain": gpu.array(gain)})


@pytest.mark.parametrize(
    "operands",
    [
        {"gain": "column"},
        {"gain": 30.0},
        "gain",
        "gain=line:bf16",
        {"gain": "row:int4"},
        "gain=number,gain=row:bf16",
        3,
    ],
)
def test_a_problem_refuses_kinds_that_it_does_not_know(operands):
    with pytest.raises(jitgemm.Error, match=r"operands|gain"):
        Problem(8, 8, 8, activation=affine, operands=operands)


def calls_at_several_ms(gpu):
    for m in (1, 5, 300):
        operands = {"gain": gpu.array(integers(24)), "shift": gpu.array(integers(m, 24))}
        jitgemm.linear(gpu.array(integers(m, 16)), gpu.array(WEIGHT), activation=affine, operands=operands)


@pytest.mark.parametrize("source", ["problem", "manifest", "recording"])
def test_a_warmed_epilogue_serves_every_m(gpu, tmp_path, monkeypatch, source):
    kinds, path = (
        {"gain": "column:fp16", "shift": "element:fp16"},
        tmp_path / f"calls.{'toml' if source == 'manifest' else 'jsonl'}",
    )
    if source == "manifest":
        table = ", ".join(f'{name} = "{kind}"' for name, kind in kinds.items())
        fields = f'dtype = "fp16"\nactivation = {json.dumps(affine.text)}\noperands = {{ {table} }}'
        path.write_text(f'[[problem]]\nshape = "allx24x16"\n{fields}\n')
    elif source == "recording":
        monkeypatch.setenv("JITGEMM_RECORD", str(path))
        calls_at_several_ms(gpu)
        assert all(affine.text in flags and "shift=element:fp16" in flags for flags in calls_in(path))
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "warmed"))
    forget()
    if source == "problem":
        jitgemm.warm(Problem(1, 24, 16, "fp16", activation=affine, operands=kinds), m="all")
    else:
        jitgemm.warm(path)
    jitgemm.freeze()
    calls_at_several_ms(gpu)


def test_a_miss_names_a_command_with_the_epilogue_in_it(gpu):
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError) as raised:
        calls_at_several_ms(gpu)
    assert f"--activation '{affine.text}' --operands gain=column:fp16,shift=element:fp16" in raised.value.command


def test_explain_shows_the_expression_and_its_operands(gpu):
    report = str(jitgemm.explain(Problem(16, 64, 64, activation=affine, operands={"gain": "row:fp32"})))
    assert all(text in report for text in (affine.text, "gain is fp32 for each row", "shift is a number"))


def test_the_tuner_checks_an_epilogue_with_operands(gpu):
    activation = epilogues.traced(epilogues.random_function(1), "interleaved")
    kinds = {"column": "column:bf16", "row": "row:fp32", "element": "element:fp16", "other": "group:fp32"}
    problem = Problem(40, 64, 64, batch=2, activation=activation, operands=kinds)
    other = Problem(40, 64, 64, batch=2, activation=activation.text + " + 0.125", operands=kinds)
    with driver.on_device(0):
        operands = RandomOperands(problem, 0, (2, 16, 16))
        assert operands.fault_in(operands.call_of(launches_for(problem))) is None
        assert "wrong" in operands.fault_in(operands.call_of(launches_for(other)))
