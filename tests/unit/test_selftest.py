import argparse
import json

import ml_dtypes
import numpy as np
import pytest

from jitgemm.cli import selftest as command
from jitgemm.kernels import EVERY_FAMILY, FAMILIES
from jitgemm.selftest import runner, sample
from jitgemm.selftest.memory import from_bits, to_bits
from jitgemm.selftest.sample import sample
from jitgemm.spec.formats import DTYPES, FP8, SCALINGS
from jitgemm.spec.rows import GROUPINGS
from jitgemm.spec.target import CARDS

H100 = CARDS["h100"]


@pytest.fixture(autouse=True)
def _pairs_in_a_family_that_exists(monkeypatch):
    if "mma" not in FAMILIES:
        monkeypatch.setattr(sample, "_PAIRS_FAMILY", "wgmma")


@pytest.fixture
def run(gpu, monkeypatch, capsys):
    monkeypatch.setattr(runner, "_CHILD", "tests.unit.selftest_child")
    monkeypatch.setattr(sample, "_FRAME", (1, 20, 36, 16))  # the fake driver is slow

    def run(*flags, as_json=True):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        status = command.run(parser.parse_args(flags, argparse.Namespace(json=as_json)))
        text = capsys.readouterr().out
        return status, json.loads(text) if as_json else text

    return run


def test_right_kernels_pass(run):
    status, report = run("--cases", "300")
    assert (status, report["failures"], report["states"]) == (0, [], {"right": 300})
    assert report["kernels"] <= 41
    assert len(report["pairs"]) == 12
    assert all(pair["state"] == "right" or (pair["state"] == "refused" and pair["reason"]) for pair in report["pairs"])


@pytest.mark.parametrize(
    ("fault", "state", "detail"),
    [
        ("wrong", "wrong", "out[0, 0, 0] is"),
        ("guard", "wrong", "1 bytes outside out were written, the first at -1"),
        ("hang", "hung", "no result within 5 s"),
        ("kill", "crashed", "status -9"),
        ("illegal", "crashed", "CUDA_ERROR_ILLEGAL_ADDRESS"),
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
    cases = sample(H100, 0, 800).cases
    assert {case.config.kernel for case in cases} == set(EVERY_FAMILY) - {"tcgen05"}
    assert {case.problem.scaling for case in cases} == {None, *SCALINGS}
    assert {case.problem.grouping for case in cases} == {None, *GROUPINGS}
    assert any(case.problem.b_dtype for case in cases)
    assert any(case.problem.k == 1 for case in cases)
    assert any(case.problem.batch > 1 and case.b.strides[0] == 0 for case in cases)
    assert any(case.out.offset == 1 and max(case.out.strides[1:]) % 2 for case in cases)
    assert any(case.problem.c_dtype and not case.c for case in cases)
    assert any((case.config.split_k or 1) > 1 and case.config.swizzle and case.sm_count for case in cases)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_small_integers_have_the_fp8_bits_that_ml_dtypes_gives(name, dtype):
    values = np.arange(-8.0, 9.0)
    assert (to_bits(values, name) == values.astype(dtype).view(np.uint8)).all()


def test_bf16_rounds_as_ml_dtypes_does():
    values = np.arange(-5000, 5000) / 2
    expected = values.astype(ml_dtypes.bfloat16)
    assert (to_bits(values, "bf16") == expected.view(np.uint16)).all()
    assert (from_bits(expected.view(np.uint16), "bf16") == expected.astype(np.float32)).all()


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_is_decoded_without_ml_dtypes_as_it_would(dtype):
    bits = np.arange(256, dtype=np.uint8)
    expected = bits.view(getattr(ml_dtypes, DTYPES[dtype].long_name)).astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(from_bits(bits, dtype)[finite], expected[finite])
