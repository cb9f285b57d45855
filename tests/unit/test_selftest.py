import json

import numpy as np
import pytest

import jitgemm
from jitgemm.cli import main
from jitgemm.gpu import driver
from jitgemm.kernels import EVERY_FAMILY
from jitgemm.planning.launch import multiplying
from jitgemm.planning.resolve import resolve
from jitgemm.selftest import check, runner
from jitgemm.selftest import sample as sampling
from jitgemm.selftest.sample import sample
from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.formats import SCALINGS
from jitgemm.spec.packing import PACKED_FORMATS
from jitgemm.spec.rows import GROUPINGS
from jitgemm.spec.target import CARDS
from tests.unit import fake_driver, fake_packing

H100 = CARDS["h100"]


def gemms_of(target, count):
    return [case for case in sample(target, 0, count).cases if not case.problem.top_k]


@pytest.fixture
def run(gpu, monkeypatch, capsys):
    monkeypatch.setattr(runner, "_CHILD", "tests.unit.selftest_child")
    monkeypatch.setattr(sampling, "_FRAME", (1, 20, 36, 16))  # the fake driver is slow

    def run(*flags, as_json=True):
        status = main(["selftest", *flags, *["--json"] * as_json])
        text = capsys.readouterr().out
        return status, json.loads(text) if as_json else text

    return run


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.lengthy)])
def test_right_kernels_pass(run, count):
    status, report = run("--cases", str(count))
    assert (status, report["failures"], report["states"]) == (0, [], {"right": count})
    assert report["kernels"] <= count // 8 + 40 + count // 32 * 3  # the layers' kernels and the packers too
    assert len(report["pairs"]) == 12
    assert all(pair["state"] == "right" or (pair["state"] == "refused" and pair["reason"]) for pair in report["pairs"])


@pytest.mark.parametrize(
    ("fault", "state", "detail"),
    [
        pytest.param("wrong", "wrong", "out[0, 0, 0] is", marks=pytest.mark.lengthy),
        ("guard", "wrong", "1 bytes outside out were written, the first at -1"),
        pytest.param("hang", "hung", "no result within 5 s", marks=pytest.mark.lengthy),
        pytest.param("kill", "crashed", "status -9", marks=pytest.mark.lengthy),
        pytest.param("illegal", "crashed", "CUDA_ERROR_ILLEGAL_ADDRESS", marks=pytest.mark.lengthy),
    ],
)
def test_a_fault_is_reported_and_later_kernels_still_run(run, monkeypatch, fault, state, detail):
    cases = sample(H100, 0, 80).cases
    m = cases[0].problem.m
    sound = next(number for number in range(8, 80) if cases[number].problem.m != m)
    monkeypatch.setenv("SELFTEST_FAULT", f"{fault}:{m}")
    timeout = "5" if fault == "hang" else "60"
    status, report = run("--only", "0", "--only", str(sound), "--timeout", timeout)
    (failure,) = report["failures"]
    assert (status, report["states"]) == (1, {state: 1, "right": 1})
    assert detail in failure["detail"]
    assert failure["repeat"] == "jitgemm selftest --seed 0 --only 0"


def test_a_kernel_that_crashes_is_not_run_again(run, monkeypatch):
    monkeypatch.setenv("SELFTEST_FAULT", f"kill:{sample(H100, 0, 1).cases[0].problem.m}")
    status, text = run("--only", "0", "--only", "1", as_json=False)
    assert status == 1
    assert "Case 0: crashed" in text
    assert "1 crashed, 1 skipped" in text


def test_a_case_depends_on_the_seed_and_not_on_the_count():
    assert sample(H100, 1, 100).cases == sample(H100, 1, 130).cases[:100] != sample(H100, 2, 100).cases


def test_the_sample_reaches_the_awkward_cases():
    cases = gemms_of(H100, 1200)
    assert {case.config.kernel for case in cases} == set(EVERY_FAMILY) - {"tcgen05"}
    assert {case.problem.scaling for case in cases} == {None, *SCALINGS}
    assert {case.problem.grouping for case in cases} == {None, *GROUPINGS}
    assert any(case.problem.b_dtype for case in cases)
    assert any(case.problem.act_order_k for case in cases)
    assert any(case.problem.k == 1 for case in cases)
    assert any(case.problem.batch > 1 and case.b.strides[0] == 0 for case in cases)
    assert any(case.out.offset == 1 and max(case.out.strides[1:]) % 2 for case in cases)
    assert any(case.problem.c_dtype and not case.c for case in cases)
    assert any((case.config.split_k or 1) > 1 and case.config.swizzle and case.sm_count for case in cases)


def test_the_sample_has_elastic_tiles_of_mixed_widths_and_in_groups():
    cases = [case for case in gemms_of(H100, 2000) if case.config.elastic]
    cuts = [multiplying(resolve(case.problem, H100, case.options)).schedule.cut for case in cases]
    assert len({case.problem.traits for case in cases}) >= 8
    assert any(cut.wide_count < cut.count for cut in cuts)
    assert any(case.problem.grouping for case in cases)


def test_the_default_sample_has_every_packed_format():
    assert {case.problem.b_format for case in gemms_of(H100, 400)} == {None, *PACKED_FORMATS}


@pytest.mark.parametrize("card", ["h100", "t4"])
def test_packed_cases_pass_and_a_wrong_weight_is_found(gpu, monkeypatch, card):
    gpu.capability = divmod(CARDS[card].capability, 10)
    matrices = fake_packing.install(gpu, monkeypatch.setattr)
    cases = [case for case in gemms_of(driver.device(0).target, 400) if case.problem.b_format]
    with driver.on_device(0):
        assert [fault for case in cases[7::8] if (fault := check.fault_in(case, 0))] == []
        dense = next(case for case in cases if not case.problem.grouping)
        emulate = fake_driver.emulate
        monkeypatch.setattr(fake_driver, "emulate", lambda *launch: (matrices[-1][:, 0].fill(9), emulate(*launch)))
        assert "elements are wrong" in check.fault_in(dense, 0)
        monkeypatch.setattr(fake_packing, "LOSS", 1.5)
        assert "does not unpack" in check.fault_in(next(case for case in cases if case.problem.b_format == "int4"), 0)


def faults_with(activation):
    """Of the default sample's first plain kernel that has this activation."""
    cases = gemms_of(H100, 96 + 16 * len(EPILOGUES))
    cases = [case for case in cases if case.problem.activation == activation and not case.problem.b_format][:8]
    with driver.on_device(0):
        return [check.fault_in(case, 0) for case in cases]


@pytest.mark.parametrize("activation", EPILOGUES)
def test_every_activation_is_drawn_and_an_error_in_it_is_found(gpu, monkeypatch, activation):
    right = fake_driver.ACTIVATIONS[activation]
    monkeypatch.setitem(fake_driver.ACTIVATIONS, activation, lambda sums: right(sums) * 1.001)
    assert any("elements are wrong" in str(fault) for fault in faults_with(activation))


def test_the_two_gelus_are_told_apart(gpu, monkeypatch):
    monkeypatch.setitem(fake_driver.ACTIVATIONS, "gelu", fake_driver.ACTIVATIONS["gelu_tanh"])
    assert any(faults_with("gelu"))


def test_a_new_entry_in_the_table_of_epilogues_is_tested(gpu, monkeypatch):
    def reglu(sums):
        gate, up = np.split(sums, 2, -1)
        return np.maximum(gate, 0) * up

    monkeypatch.setitem(
        EPILOGUES, "reglu", jitgemm.epilogue(lambda gate, up: jitgemm.math.maximum(gate, 0) * up, gated=True)
    )
    monkeypatch.setitem(fake_driver.ACTIVATIONS, "reglu", reglu)
    assert faults_with("reglu") == [None] * 8
