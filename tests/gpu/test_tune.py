from dataclasses import replace

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.gpu import driver
from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.target import CARDS
from jitgemm.tuning import contest


@pytest.fixture(autouse=True)
def _small_field(cache_dir, monkeypatch):
    monkeypatch.setattr(contest, "FIRST_FIELD", 4)


def test_a_winner_is_stored_and_gives_the_right_result(torch):
    problem = Problem(48, 4096, 4096)
    report = jitgemm.tune(problem)
    (result,) = report.results
    assert not report.failures
    assert report.gpu in CARDS
    # The weight's 32 MB cannot come from memory any faster.
    assert 4 < result.us <= result.untuned_us < 100
    assert replace(jitgemm.plan(problem, target=driver.device(0).target.card).config, swizzle=None) == result.config

    x, weight = (torch.randint(-2, 3, (rows, 4096), device="cuda").bfloat16() for rows in (48, 4096))
    jitgemm.freeze()
    assert torch.equal(jitgemm.linear(x, weight), (x.double() @ weight.double().T).bfloat16())


def test_right_kernels_pass_the_check_on_every_kind_of_problem():
    problems = [
        *(Problem(48, 512, 4096, activation=name) for name in EPILOGUES),
        Problem(200, 1024, 520, "fp16", layout_a="col", layout_b="row", layout_out="col", activation="gelu"),
        Problem(33, 2048, 1024, batch=3, c_dtype="fp32", bias_dtype="bf16", activation="swiglu"),
        Problem(300, 512, 1024, "fp32", tf32=True, activation="gelu_tanh"),
        Problem(1, 512, 1024, "int8", bias_dtype="int32"),
    ]
    report = jitgemm.tune(problems, sm_count=100, store=False)
    assert (report.failures, len(report.results)) == ((), len(problems))


@pytest.mark.parametrize(
    "fields",
    [{"dtype": dtype} for dtype in ("bf16", "fp32", "fp64", "e4m3")]
    + [{"dtype": "fp32", "tf32": True}, {"dtype": "e4m3", "fast_accumulation": True}],
    ids=str,
)
def test_the_tolerance_allows_for_a_long_sum(fields):
    problem = Problem(64, 64, 2**18, out_dtype="fp64" if fields["dtype"] == "fp64" else "fp32", **fields)
    report = jitgemm.tune(problem, config=Config(split_k=1, stream_k=False), store=False)
    assert (report.failures, len(report.results)) == ((), 1)


def test_kernels_with_a_workspace_can_race():
    report = jitgemm.tune(Problem(64, 64, 20000, "fp64"), config=Config(split_k=8), constant_b=True, store=False)
    assert (report.failures, len(report.results)) == ((), 1)


@pytest.mark.parametrize("grouping", [None, "offsets"])
def test_block_scaled_fp8_passes_the_tuners_check(grouping):
    problem = Problem(200, 512, 1024, "e4m3", scaling="block", grouping=grouping, batch=4 if grouping else 1)
    report = jitgemm.tune(problem, store=False)
    assert (len(report.results), report.failures) == (1, ())
