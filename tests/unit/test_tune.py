"""The tuner, from its inputs to the calls that use its winners, on a driver whose clock the tests set."""

import json
import threading
import types
from dataclasses import replace

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from jitgemm.gpu import driver
from jitgemm.gpu.lifetimes import keeper
from jitgemm.jit.build import Build
from jitgemm.planning import results
from jitgemm.spec.epilogues import EPILOGUES
from jitgemm.spec.options import Options
from jitgemm.spec.shapes import EVERY_M
from jitgemm.testing import timing
from jitgemm.tuning import contest, tuner
from tests.conftest import forget
from tests.unit import fake_driver
from tests.unit.racing_driver import RacingDriver

PROBLEM = Problem(16, 128, 256, "fp16")
FLAGS = ["--shape", "16x128x256", "--dtype", "fp16"]
FIELD = 6


@pytest.fixture
def gpu(fake_compiler, monkeypatch):
    def with_config(build):
        compiled = describe(build)
        if not build.about:  # a Program
            return compiled
        about = json.loads(compiled.code) | {"config": repr(Config(**build.about["config"]))}
        return compiled._replace(code=json.dumps(about).encode())

    fake, describe = RacingDriver(), Build.compile
    monkeypatch.setattr(Build, "compile", with_config)
    monkeypatch.setattr(driver, "bindings", lambda: fake)
    monkeypatch.setattr(contest, "FIRST_FIELD", FIELD)
    monkeypatch.setattr(timing, "_MOST_COPIES", 3)
    monkeypatch.setattr(timing, "_MOST_CALLS", 6)
    forget()
    yield fake
    forget()
    keeper.release_finished()
    assert (fake.live, fake.spoilt_by, fake.contexts) == ({}, [], [])


def planned(problem=PROBLEM, **options):
    return replace(jitgemm.plan(problem, **options).config, swizzle=None)


def favour(gpu, place=3, us=8.0):
    """Makes one config that the planner does not choose the fastest."""
    favourite = [config for config in jitgemm.configs(PROBLEM) if config != planned()][place]
    gpu.microseconds = lambda kernel: us if kernel.config == repr(favourite) else 10.0
    return favourite


@pytest.mark.parametrize("channels", [3, 64])
def test_a_convolution_is_checked_raced_and_stored(gpu, channels):
    problem = Problem.conv2d(
        (2, 9, 8, channels), (16, 3, 2, channels), "fp16", stride=(2, 1), padding=1, dilation=(1, 2)
    )
    favourite = next(config for config in jitgemm.configs(problem) if config != planned(problem))
    gpu.microseconds = lambda kernel: 8.0 if kernel.config == repr(favourite) else 10.0
    assert jitgemm.tune(problem).failures == ()
    forget()
    assert planned(problem) == favourite
    assert planned(replace(problem, dilation=None)) == planned(replace(problem, dilation=None), target="sm_90a:132")


def test_the_fastest_config_wins_and_later_calls_use_it(gpu):
    a, b = gpu.array(np.ones((16, 256), np.float16)), gpu.array(np.ones((128, 256), np.float16).T)
    jitgemm.gemm(a, b)
    untuned, favourite = planned(), favour(gpu)
    report = jitgemm.tune(PROBLEM)
    (result,) = report.results
    assert (result.config, result.untuned_config, report.failures, report.gpu) == (favourite, untuned, (), "h100")
    assert (result.us, result.untuned_us, report.speedup) == pytest.approx((8, 10, 1.25))
    assert sum(each.final_us is not None for each in result.timings) == contest.FINALISTS + 1

    launched = []
    gpu.is_idle = lambda kernel: launched.append(kernel.config)
    jitgemm.gemm(a, b)
    forget()
    jitgemm.freeze()
    assert (gpu.read(jitgemm.gemm(a, b)) == 256).all()
    assert launched == [repr(favourite)] * 2
    assert jitgemm.warm(PROBLEM, m="all", dry_run=True).missing == 0
    assert jitgemm.explain(PROBLEM).tuned
    assert "tuned on h100 at M = 16: measured at 8.0 us" in str(jitgemm.explain(PROBLEM))


def test_every_turn_goes_round_all_copies_of_the_weight(gpu):
    jitgemm.tune(PROBLEM, store=False)
    for launches in gpu.replayed:
        weights = [b for kernel, b in launches if not kernel.adds_up]
        assert len(set(weights)) == 3
        assert weights == weights[:3] * 2


def test_a_lead_within_the_noise_leaves_the_planners_choice(gpu):
    favour(gpu, us=9.95)
    (result,) = jitgemm.tune(PROBLEM).results
    assert (result.config, result.speedup) == (result.untuned_config, 1)


def test_a_config_with_a_wrong_result_cannot_win(gpu, capsys):
    untuned, favourite = planned(), favour(gpu)
    gpu.is_idle = lambda kernel: kernel.config == repr(favourite)
    assert main(["tune", *FLAGS, "--json"]) == 1
    (failure,) = json.loads(capsys.readouterr().out)["failures"]
    assert "out[0, 0, 0] is nan" in failure
    assert planned() == untuned


def test_nothing_is_stored_if_the_planners_own_choice_is_wrong(gpu):
    untuned = planned()
    gpu.is_idle = lambda kernel: kernel.config == repr(untuned)
    report = jitgemm.tune(PROBLEM, budget=100)
    assert (report.results, len(report.failures), report.skipped, list(results.stored())) == ((), 1, 0, [])


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (Problem(70, 200, 136, layout_a="col", layout_b="row", layout_out="col", align_a=16), {}),
        (Problem(1, 72, 64, batch=5, c_dtype="fp32", bias_dtype="bf16", activation="gelu"), {"constant_b": True}),
        (Problem(33, 1, 77, "fp16", activation="gelu_tanh", align_b=16), {"sm_count": 1}),
        (Problem(40, 132, 64, c_dtype="bf16", bias_dtype="fp32", activation="swiglu"), {}),
        pytest.param(Problem(40, 64, 9000, "fp64", activation="silu"), {"dynamic": "k"}, marks=pytest.mark.lengthy),
        (Problem(40, 64, 128, "int8", bias_dtype="int32", activation="relu"), {"dynamic": ""}),
        (Problem(40, 64, 128, "int8", out_dtype="fp16"), {"batch_invariant": True}),
        (Problem(40, 64, 512, "fp32", tf32=True), {"config": Config(kernel="mma", split_k=3, swizzle=2)}),
        (Problem(8, 64, 0, bias_dtype="bf16"), {}),
    ],
)
def test_every_kind_of_call_can_be_tuned(gpu, problem, options):
    untuned = planned(problem, **options)
    gpu.microseconds = lambda kernel: 10.0 if kernel.config == repr(untuned) else 5.0
    report = jitgemm.tune(problem, **options)
    assert (report.failures, report.speedup) == ((), pytest.approx(2))
    forget()
    assert planned(problem, **options) == replace(report.results[0].config, swizzle=None) != untuned


@pytest.mark.parametrize("activation", EPILOGUES)
def test_every_activation_is_checked(gpu, monkeypatch, activation):
    problem, right = replace(PROBLEM, activation=activation), fake_driver.ACTIVATIONS[activation]
    assert jitgemm.tune(problem, store=False).failures == ()
    monkeypatch.setitem(fake_driver.ACTIVATIONS, activation, lambda sums: right(sums) * 1.005)
    assert "its result is wrong" in jitgemm.tune(problem, store=False).failures[0]


def test_the_check_sees_one_missing_step_of_k(gpu, monkeypatch):
    def all_but_the_last_step(kernel, maps, fields):
        emulate(types.SimpleNamespace(**vars(kernel) | {"k": 16368}), maps, fields)

    problem, options, emulate = Problem(4, 16, 16384), {"config": Config(kernel="mma", split_k=1)}, fake_driver.emulate
    assert jitgemm.tune(problem, store=False, **options).results
    monkeypatch.setattr(fake_driver, "emulate", all_but_the_last_step)
    assert not jitgemm.tune(problem, store=False, **options).results


@pytest.mark.parametrize("layout", [pytest.param("row", marks=pytest.mark.lengthy), "col"])
def test_an_operand_that_is_longer_than_the_random_block_is_checked(gpu, layout):
    report = jitgemm.tune(Problem(1500, 8, 1203, "fp16", layout_a=layout, align_a=16), store=False)
    assert (len(report.results), report.failures) == (1, ())


def test_the_cost_models_tools_can_race_configs(gpu):
    from tools.racing import race_configs

    problem, options = Problem(200, 128, 256, batch=3, grouping="offsets"), Options(expected_m=50)
    configs = jitgemm.configs(problem)[:2]
    assert race_configs(problem, options, configs, rough_us=10) == pytest.approx(dict.fromkeys(configs, 10))


def test_drawn_shapes_are_raced_on_weights_that_no_other_contender_reads(gpu, monkeypatch, tmp_path):
    from tools import measure_drawn

    monkeypatch.setattr(timing, "_MOST_COPIES", 64)
    monkeypatch.setattr(measure_drawn, "_TURN_US", 10)
    race = measure_drawn.Race(measure_drawn.Case("drawn", "", 200, 128, 256, "bf16"), Options(dynamic="mnk"))
    configs = measure_drawn.contenders(race)[:3]
    measure_drawn.work({race: configs}, tmp_path / "drawn.jsonl", 60, threading.Lock(), threading.Barrier(1))
    line = json.loads((tmp_path / "drawn.jsonl").read_text())
    assert {Config(**config): us for config, us in line["configs"]} == pytest.approx(dict.fromkeys(configs, 10))
    weights = [b for launches in gpu.replayed[:3] for _, b in launches]
    assert len(set(weights)) == len(weights) > 3


def test_weights_share_the_kernels_of_their_heats(gpu):
    jitgemm.tune(["16x128x256", "16x128x320"], store=False)
    sizes = {(kernel.n, kernel.k) for launches in gpu.replayed for kernel, _ in launches}
    assert sizes == {(None, None), (128, 256), (128, 320)}
    assert not list(results.stored())


@pytest.mark.lengthy
def test_spare_budget_goes_to_more_configs(gpu):
    favourite = favour(gpu, place=FIELD + 2)
    assert jitgemm.tune(PROBLEM).speedup == pytest.approx(1)
    assert jitgemm.tune(PROBLEM, budget=1000).results[0].config == favourite == planned()
    assert len(list(results.stored())) == 1


@pytest.mark.lengthy
def test_exhaustive_races_every_config(gpu):
    narrow = Config(kernel="mma")
    (result,) = jitgemm.tune(PROBLEM, config=narrow, exhaustive=True, store=False).results
    assert [each.config for each in result.timings] == jitgemm.configs(PROBLEM, config=narrow)


def test_results_survive_the_end_of_the_budget(gpu, monkeypatch):
    monkeypatch.setattr(tuner, "time", types.SimpleNamespace(monotonic=lambda: len(gpu.replayed)))
    report = jitgemm.tune("16-19x128x256", budget=1, jobs=1)
    assert (len(report.results), report.skipped, len(list(results.stored()))) == (1, 3, 1)


def test_results_survive_an_interrupt(gpu, cache_dir, capsys):
    def interrupt(kernel):
        if (cache_dir / "tuned").exists():
            raise KeyboardInterrupt
        return 10.0

    gpu.microseconds = interrupt
    assert main(["tune", "--shape", "16-19x128x256", "--jobs", "1", "--json"]) == 130
    assert len(json.loads(capsys.readouterr().out)["results"]) == len(list(results.stored())) == 1


def test_a_problem_too_large_for_the_gpu_fails_alone(gpu):
    allocate, full = gpu.cuMemAlloc, (gpu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    gpu.cuMemAlloc = lambda size: full if size > 10**7 else allocate(size)
    report = jitgemm.tune([PROBLEM, replace(PROBLEM, m=10**6)], store=False)
    assert (len(report.results), report.skipped) == (1, 0)
    assert "OUT_OF_MEMORY" in report.failures[0]


def test_a_folder_that_cannot_be_written_is_a_failure(gpu, cache_dir):
    cache_dir.mkdir()
    (cache_dir / "tuned").write_text("")
    assert "cannot write a tuning result" in jitgemm.tune(PROBLEM).failures[0]


def test_the_command_shows_every_time_and_lists_what_it_stored(gpu, capsys):
    favour(gpu)
    assert main(["tune", *FLAGS, "--show-all", "--target", "h100"]) == 0
    text = capsys.readouterr().out
    assert text.count("10.00") > FIELD
    assert "geometric mean speed-up 1.250" in text
    assert main(["tune", *FLAGS, "--show-all", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["speedup"], len(result["timings"])) == (pytest.approx(1.25), result["configs"])
    assert main(["tune", "--list"]) == 0
    assert "16x128x256 --dtype fp16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "name some problems"),
        ([*FLAGS, "--budget", "0"], "positive number of seconds"),
        ([*FLAGS, "--budget", "nan"], "positive number of seconds"),
        ([*FLAGS, "--target", "h200"], "measures the GPU present"),
        ([*FLAGS, "--list"], "takes no problems"),
        ([*FLAGS, "--stages", "99"], "no legal completion"),
    ],
)
def test_bad_input_is_refused(gpu, capsys, flags, words):
    assert main(["tune", *flags]) == 2
    assert words in capsys.readouterr().err


def test_a_range_is_tuned_at_its_ends_and_at_usual_sizes_between():
    assert contest.sampled_ms(range(3, 7)) == [3, 4, 5, 6]
    assert contest.sampled_ms(range(20, 101)) == [20, 32, 48, 64, 96, 100]
    assert contest.sampled_ms(range(10, 101, 10)) == [10, 20, 40, 50, 70, 100]
    assert (len(contest.sampled_ms(EVERY_M)), contest.sampled_ms(EVERY_M)[-1]) == (17, 8192)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "e4m3", "scaling": "block"},
        {"dtype": "e5m2", "b_dtype": "e4m3", "scaling": "tensor", "fast_accumulation": True},
        {"dtype": "e4m3", "scaling": "row", "grouping": "offsets", "batch": 5},
        {"dtype": "e4m3", "scaling": "block", "grouping": "counts", "batch": 3, "expected_m": 20},
        {"grouping": "indices", "batch": 2},
        {"grouping": "k", "batch": 3, "out_dtype": "fp32", "c_dtype": "fp32", "dynamic": "k"},
    ],
    ids=lambda fields: " ".join(map(str, fields.values())),
)
def test_scales_and_groups_are_checked_raced_and_stored(gpu, fields):
    report = jitgemm.tune("200x256x256", **fields)
    assert (len(report.results), report.failures) == (1, ())
    assert [each.result.problem for each in results.stored()] == [report.results[0].problem]
    gpu.is_idle = lambda kernel: True
    assert "its result is wrong" in jitgemm.tune("200x256x256", **fields).failures[0]


def test_expert_layers_are_left_out_and_the_rest_is_tuned(gpu, caplog, capsys):
    report = jitgemm.tune([Problem.moe(4, 128, 64, 4, 2, "fp16"), PROBLEM])
    assert ([result.problem for result in report.results], report.left_out, report.failures) == ([PROBLEM], 1, ())
    assert "left out 1 expert layer" in caplog.text
    assert main(["tune", *FLAGS, "--top-k", "2", "--batch", "4"]) == 0
    assert "1 expert layer left out" in capsys.readouterr().out
