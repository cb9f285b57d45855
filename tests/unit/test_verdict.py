"""Kernels that have never run are not chosen until the self-test has passed on that model of GPU."""

import functools
import json
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from jitgemm.jit import toolchain
from jitgemm.planning import verdict
from jitgemm.selftest import runner
from jitgemm.selftest import sample as selftest_sample
from jitgemm.selftest.trial import trial_subjects
from jitgemm.spec.options import Options
from jitgemm.spec.request import request_for_call
from jitgemm.spec.target import CARDS
from jitgemm.tuning import storing
from jitgemm.tuning.contest import Contest
from tests.configs import SPREAD, kernel_for, sample
from tests.conftest import forget
from tests.gpu import test_grouped
from tests.gpu.blackwell import stand_in_for_wgmma
from tests.gpu.conftest import reason_to_skip
from tests.processes import CHECKOUT
from tests.unit.caches import Cache

B200, LAYER = CARDS["b200"], Problem(512, 512, 512)
RELEASED = Path(__file__).parent / "released" / "verdict"


@pytest.fixture
def b200(gpu):
    gpu.be_a_b200()
    return gpu


@pytest.fixture
def cli(capsys):
    def run(*words):
        status = main([*map(str, words), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def short_selftest(b200, monkeypatch):
    """Of one tcgen05 kernel and nothing else, in a real child process."""
    monkeypatch.setattr(runner, "_CHILD", "tests.unit.selftest_child")
    monkeypatch.setattr(selftest_sample, "_PAIRS", ())
    monkeypatch.setattr(selftest_sample, "_CONVOLVED_PAIRS", ())
    monkeypatch.setattr(selftest_sample, "_wide_layer_cases", lambda *_: [])
    monkeypatch.setattr(selftest_sample, "layer_cases", lambda *_: [])
    monkeypatch.setattr(selftest_sample, "trial_subjects", lambda target: islice(trial_subjects(target), 6, 7))
    monkeypatch.setenv("SELFTEST_GPU", "b200")


def write_a_pass(root):
    """As another process would, in the format of docs/blackwell.md."""
    gpu, sources = "b200.sm_100a-148", verdict.sources(B200)
    content = {"jitgemm_selftest": 1, "gpu": gpu, "family": "tcgen05", "sources": sources, "passed": True}
    Cache(root).write(f"selftest/{gpu}/tcgen05-{sources}.json", json.dumps(content).encode())


def family(target="b200", **options):
    return jitgemm.plan(LAYER, target=target, **options).config.kernel


def test_the_portable_kernels_are_the_default_and_one_line_says_why(cache_dir, caplog):
    assert {jitgemm.plan(replace(LAYER, n=n), target="b200").config.kernel for n in (64, 512)} == {"mma"}
    assert {config.kernel for config in jitgemm.configs(LAYER, target="b200")} == {"mma", "simt"}
    (line,) = caplog.messages
    assert "`jitgemm selftest`" in line
    assert "JITGEMM_TCGEN05=1" in line


def test_nothing_is_said_where_the_family_could_not_have_served(cache_dir, caplog):
    jitgemm.plan(replace(LAYER, dtype="fp64"), target="b200")
    assert family(config=Config(split_k=2)) == "mma"
    assert (family("a100"), family(config=Config(kernel="mma")), caplog.messages) == ("mma", "mma", [])


def test_a_list_of_configs_says_that_the_family_is_left_out(cache_dir, caplog):
    jitgemm.configs(LAYER, target="b200")
    assert "`jitgemm selftest`" in caplog.text


@pytest.mark.parametrize(("switch", "reason"), [("", "they have not"), ("0", "JITGEMM_TCGEN05 turns")])
def test_a_config_that_only_the_family_could_complete_is_told_so(cache_dir, monkeypatch, switch, reason):
    monkeypatch.setenv("JITGEMM_TCGEN05", switch)
    with pytest.raises(jitgemm.ConfigError, match=f"tcgen05 kernels could complete it, but {reason}"):
        family(config=Config(swap_ab=True))


def test_no_cap_on_utilisation_is_claimed_for_a_family_that_ignores_it(fake_compiler):
    for kernel in (None, "tcgen05"):
        text = str(jitgemm.explain(LAYER, target="b200", config=Config(kernel=kernel, max_utilization=60)))
        assert ("at most 60% busy" in text) == bool(kernel)


@pytest.mark.parametrize("name", ["kernels/tcgen05/rules.py", "kernels/arguments.py", "jit/tensor_map.py"])
def test_a_pass_does_not_outlive_a_change_to_the_python_behind_the_kernels(tmp_path, monkeypatch, name):
    shutil.copytree(Path(jitgemm.__file__).parent, tmp_path / "jitgemm")
    monkeypatch.setattr(verdict, "_PACKAGE", tmp_path / "jitgemm")
    before = verdict.sources.__wrapped__(B200)
    (tmp_path / "jitgemm" / name).write_text("")
    assert verdict.sources.__wrapped__(B200) != before


def test_neither_a_pass_nor_a_cubin_holds_for_another_nvrtc(fake_compiler, monkeypatch):
    verdict.record(B200, passed=True)
    assert jitgemm.warm(LAYER, target="b200").compiled
    monkeypatch.setattr(toolchain, "installed_version", lambda arch="": "13.99")
    forget()
    assert family() == "mma"
    assert jitgemm.warm(LAYER, target="b200", config=Config(kernel="tcgen05"), dry_run=True).cached == 0


@pytest.mark.parametrize(("card", "arch"), [("gb200", "sm_100a"), ("b300", "sm_103a"), ("gb300", "sm_103a")])
def test_the_other_data_centre_blackwells_get_the_family_too(cache_dir, card, arch):
    assert family(card) == "mma"
    verdict.record(CARDS[card], passed=True)
    assert (family(card), kernel_for(LAYER, card).arch) == ("tcgen05", arch)


def test_a_config_or_the_variable_opts_in(cache_dir, monkeypatch):
    assert family(config=Config(kernel="tcgen05")) == "tcgen05"
    monkeypatch.setenv("JITGEMM_TCGEN05", "1")
    assert (family(), family("sm_100a:100"), family("h100")) == ("tcgen05", "tcgen05", "wgmma")
    assert family(config=Config(split_k=2)) == "mma"


def test_the_variable_also_opts_out_and_is_checked(cache_dir, monkeypatch, caplog):
    verdict.record(B200, passed=True)
    monkeypatch.setenv("JITGEMM_TCGEN05", "0")
    assert (family(), caplog.messages) == ("mma", [])
    monkeypatch.setenv("JITGEMM_TCGEN05", "maybe")
    forget()
    with pytest.raises(jitgemm.ArgumentError, match="JITGEMM_TCGEN05 must be 0 or 1"):
        family()


def test_a_pass_holds_only_for_its_model_and_its_sources(cache_dir, tmp_path, override):
    verdict.record(B200, passed=True)
    assert (family(), family("sm_100a:148")) == ("tcgen05", "mma")
    assert not verdict.is_enabled(replace(B200, card="gb200"))
    assert not verdict.is_enabled(replace(B200, sm_count=74))
    edited = shutil.copytree(CHECKOUT / "templates", tmp_path / "edited")
    with (edited / "tcgen05" / "kernel.cu.j2").open("a") as template:
        template.write("\n")
    override("templates", edited)
    forget()
    assert family() == "mma"


def test_a_running_process_keeps_to_what_it_first_found(cache_dir):
    assert family() == "mma"
    write_a_pass(cache_dir)
    assert jitgemm.plan(replace(LAYER, n=64), target="b200").config.kernel == "mma"


def test_a_failure_here_overrides_a_pass_in_a_read_only_layer(cache_dir, tmp_path, monkeypatch):
    write_a_pass(tmp_path / "image")
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", str(tmp_path / "image"))
    assert family() == "tcgen05"
    verdict.record(B200, passed=False)
    assert family() == "mma"


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("{", "", "not valid JSON"),
        (": 1", ": 2", "upgrade jitgemm"),
        ("b200", "b100", "name"),
        ("true", '"no"', "name"),
    ],
)
def test_a_damaged_or_newer_verdict_is_no_pass(cache_dir, caplog, right, wrong, reason):
    verdict.record(B200, passed=True)
    (path,) = cache_dir.rglob("*.json")
    path.write_text(path.read_text().replace(right, wrong, 1))
    assert family() == "mma"
    assert reason in caplog.messages[0]


def test_the_released_format_opens_and_travels(cache_dir, cli, tmp_path, monkeypatch):
    shutil.copytree(RELEASED, cache_dir)
    monkeypatch.setattr(verdict, "sources", functools.cache(lambda target: "0123456789abcdef"))
    assert cli("cache", "export", tmp_path / "bundle.zip")[1]["verdicts"] == 1
    assert family() == "tcgen05"


def test_part_of_the_self_test_records_no_pass(short_selftest, cli, monkeypatch):
    monkeypatch.setattr(runner, "_answers", lambda cases, *_: (("right", "") for _ in cases))
    assert cli("selftest", "--only", 0)[1]["verdicts"] == {}
    assert family(None) == "mma"


def test_the_self_test_records_a_pass(short_selftest, cli):
    status, report = cli("selftest", "--cases", 1)
    assert (status, report["states"], report["verdicts"]) == (0, {"right": 9}, {"tcgen05": True})
    assert family(None) == "tcgen05"


@pytest.mark.parametrize("fault", ["wrong", pytest.param("kill", marks=pytest.mark.lengthy)])
def test_a_fault_takes_a_pass_back(short_selftest, cli, monkeypatch, fault):
    verdict.record(B200, passed=True)
    monkeypatch.setenv("SELFTEST_FAULT", f"{fault}:{selftest_sample.sample(B200, 0, 1).cases[0].problem.m}")
    status, report = cli("selftest", "--cases", 1)
    assert (status, report["verdicts"]) == (1, {"tcgen05": False})
    assert "at fault on b200" in str(jitgemm.explain(LAYER))


def test_the_self_tests_cases_do_not_depend_on_the_verdict(cache_dir):
    before = selftest_sample.sample(B200, 0, 150).cases
    verdict.record(B200, passed=True)
    assert selftest_sample.sample(B200, 0, 150).cases == before


@pytest.mark.parametrize("target", ["b200", "sm_100a:148"])
def test_a_bundle_carries_the_pass_with_the_kernels_that_it_leads_to(b200, cli, tmp_path, monkeypatch, target):
    verdict.record(B200, passed=True)
    assert cli("warm", "--target", target, "--shape", "allx64x64", "--dtype", "fp16")[0] == 0
    cli("cache", "export", tmp_path / "bundle.zip")
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "server"))
    assert cli("cache", "import", tmp_path / "bundle.zip")[1]["verdicts"] == 1
    forget()
    jitgemm.freeze()
    x = b200.array(np.ones((64, 64), np.float16))
    assert (b200.read(jitgemm.linear(x, x)) == 64).all()
    assert family(None) == "tcgen05"


def test_the_tuner_races_the_family_only_once_it_is_trusted(cache_dir):
    request = request_for_call(LAYER, Options())
    assert "tcgen05" not in {config.kernel for config in Contest(request, B200, exhaustive=True).next_heat()}
    verdict.record(B200, passed=True)
    contest = Contest(request, B200, exhaustive=False)
    assert contest.untuned.kernel == "tcgen05"
    winner = replace(contest.untuned, stages=2)
    storing.store(request, contest.decide({contest.untuned: 9.0, winner: 5.0}), B200)
    forget()
    assert replace(jitgemm.plan(LAYER, target="b200").config, swizzle=None) == winner

    verdict.record(B200, passed=False)
    assert jitgemm.plan(LAYER, target="b200").config.kernel == "mma"


def test_explain_says_why_the_family_is_passed_over_and_that_a_pair_does_not_multicast(fake_compiler):
    assert "tcgen05 is passed over: they have not passed" in str(jitgemm.explain(LAYER, target="b200"))
    assert "tcgen05" not in str(jitgemm.explain(LAYER, target="a100"))
    pair = jitgemm.explain(LAYER, target="b200", config=Config(kernel="tcgen05", cluster=(2, 1)))
    assert (pair.cluster, pair.block, pair.ctas_per_sm, pair.multicast_masks) == ((2, 1, 1), (192, 1, 1), 1, ())


def test_the_gpu_tests_would_run_this_family_on_a_b200(b200, monkeypatch):
    assert "GPU" not in (reason_to_skip() or "")
    stand_in_for_wgmma(monkeypatch)
    calls = [(LAYER, None), *((LAYER, config) for config in SPREAD.values()), *map(sample, range(60))]
    calls += [
        (replace(LAYER, batch=3, grouping=grouping), options["config"])
        for options in test_grouped.KERNELS.values()
        for grouping in test_grouped.GROUPINGS
        if options["config"].kernel == "wgmma" and "dtype" in options
    ]
    chosen = [jitgemm.plan(problem, config=config).config for problem, config in calls]
    assert {config.kernel for config in chosen} == {"tcgen05"}
    assert len({(config.swap_ab, config.cluster) for config in chosen}) == 4
    assert family(None, config=Config(kernel="mma")) == "mma"
    with pytest.raises(pytest.skip.Exception, match="not int8"):
        jitgemm.plan(replace(LAYER, dtype="int8"), config=Config(kernel="wgmma"))
