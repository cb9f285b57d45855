"""Stored tuning results: where they apply, and how they are kept and carried."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from jitgemm.jit.cache import tuned
from jitgemm.jit.cache.folder import Folder
from jitgemm.planning import results
from jitgemm.planning.kernel_set import MAX_KERNELS
from jitgemm.planning.resolve import kernels_for, resolve
from jitgemm.spec.options import Options
from jitgemm.spec.request import request_for_call
from jitgemm.spec.target import CARDS, Target, named
from jitgemm.tuning.report import Tuned
from jitgemm.tuning.storing import store
from jitgemm.workloads.kernels import kernels_to_warm
from tests.conftest import forget
from tests.unit.caches import cache_command

pytestmark = pytest.mark.usefixtures("fake_compiler")

RELEASED = Path(__file__).parent / "released" / "tuning"
PROBLEM, H100 = Problem(16, 4096, 4096), CARDS["h100"]
# On no search space, so that only a tuning result can bring it in.
ODD = Config(kernel="wgmma", tile=(16, 64, 128), warp_tile=(16, 64, 128), stages=3, cluster=(1, 1), split_k=5)


def save(config=ODD, problem=PROBLEM, us=8.0, **options):
    times = {"us": us, "untuned_us": 10.0, "timings": ()}
    outcome = Tuned(problem=problem, name="", flags="", config=config, untuned_config=config, **times)
    store(request_for_call(problem, Options(**options)), outcome, H100)
    forget()


def split(problem=PROBLEM, target="h100", **options):
    return jitgemm.plan(problem, target=target, **options).config.split_k


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA GH200 144G HBM3e", "gh200"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("Tesla T4", "t4"),
        ("NVIDIA GeForce RTX 5090", "rtx5090"),
    ],
)
def test_a_detected_gpu_is_its_card(name, card):
    assert named(replace(CARDS[card], card=None), name).card == card


def test_another_gpu_has_a_name_of_its_own():
    assert named(Target("sm_90a", 114), "NVIDIA H800 PCIe").card == "h800-pcie"


def test_a_result_serves_its_own_card_and_call_and_the_same_tiles_nearby():
    save()
    assert split() == split(replace(PROBLEM, m=15)) == split(replace(PROBLEM, align_a=16, out_dtype="bf16")) == 5
    assert 5 not in (
        *(split(target=target) for target in ("h200", "sm_90a:132")),
        *(split(replace(PROBLEM, **change)) for change in ({"m": 17}, {"batch": 2}, {"k": 2048}, {"dtype": "fp16"})),
        *(split(**options) for options in ({"sm_count": 100}, {"batch_invariant": True}, {"dynamic": ""})),
    )


def test_a_plan_for_one_card_runs_on_another_with_its_target():
    assert CARDS["h100"] == CARDS["h200"] != CARDS["h100-pcie"]


def test_warming_covers_the_winners_of_every_card_that_its_target_stands_for():
    def count(target):
        return jitgemm.warm(PROBLEM, target=target, sm_count=132, dry_run=True).kernels

    save()
    assert count("h100") == count("sm_90a:132") == count("h200") + 1


def test_winners_take_places_by_gain_and_the_set_stays_bounded():
    sizes = range(100, 4100, 100)
    for m, config in zip(sizes, reversed(jitgemm.configs(PROBLEM, target="h100")), strict=False):
        save(config, replace(PROBLEM, m=m), us=10 - m / 1000)
    kernels = kernels_for(PROBLEM, H100, Options())
    assert len(kernels.kernels) == MAX_KERNELS
    assert [jitgemm.explain(replace(PROBLEM, m=m), target="h100").tuned for m in (100, 4000)] == [False, True]

    ms = range(1, 4100, 33)
    warmed = kernels_to_warm([request_for_call(PROBLEM, Options())._replace(ms=ms)], H100)
    used = {resolve(replace(PROBLEM, m=m), H100, Options(sm_count=cap))[0].kernel for m in ms for cap in (1, 7, 132)}
    assert used <= set(warmed) <= set(kernels.kernels)


def test_results_are_read_once_for_a_weight(monkeypatch):
    save()
    split()
    monkeypatch.setattr(results, "stored", None)
    assert split(replace(PROBLEM, m=14)) == 5


def test_a_config_that_has_become_illegal_is_skipped(caplog):
    save(replace(ODD, stages=99))
    assert split() != 5
    assert "ignoring the tuned config for 16x4096x4096" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:50], "not valid JSON"),
        (lambda text: "[]", "not a tuning result"),
        (lambda text: text.replace("8.0", "7.0"), "does not match its name"),
        (lambda text: text.replace('tuning": 1', 'tuning": 2'), "upgrade jitgemm"),
    ],
)
def test_a_bad_file_costs_a_warning(cache_dir, caplog, spoil, words):
    save()
    (path,) = cache_dir.glob("tuned/*/*")
    path.write_text(spoil(path.read_text()))
    assert split() != 5
    assert words in caplog.text


@pytest.mark.parametrize("change", [{"call": {"shape": "16x4096x4096", "later": 1}}, {"config": 3}, {"us": 0}])
def test_a_result_that_makes_no_sense_here_costs_a_warning(cache_dir, caplog, change):
    content = results.Result(PROBLEM, Options(), ODD, 8, 10, 1).content() | change
    tuned.write(Folder(cache_dir), results.gpu_name(H100), "mx4096x4096", content)
    assert split() != 5
    assert "ignoring the tuning result" in caplog.text


def test_concurrent_tuners_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: save(problem=replace(PROBLEM, m=1 + i % 8), us=1.0 + i), range(32)))
    assert {each.result.problem.m for each in results.stored()} == set(range(1, 9))


def test_a_read_only_layers_result_holds_until_it_is_tuned_again(cache_dir, tmp_path, monkeypatch):
    save()
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", str(cache_dir.rename(tmp_path / "layer")))
    assert split() == 5
    save(replace(ODD, split_k=7))
    assert (split(), len(list(results.stored()))) == (7, 2)


def test_importing_a_bundle_adds_its_results_to_those_present(cache_dir, tmp_path, capsys):
    save()
    assert cache_command(capsys, "export", tmp_path / "bundle.zip")["tuned"] == 1
    shutil.rmtree(cache_dir)
    save(replace(ODD, split_k=7), replace(PROBLEM, m=32))
    assert cache_command(capsys, "import", tmp_path / "bundle.zip")["added"] == 1
    forget()
    assert (split(), split(replace(PROBLEM, m=32))) == (5, 7)


def test_results_are_deleted_only_on_request(capsys):
    save()
    for arguments in (["prune", "--limit", "1"], ["clear"], ["clear", "--tuned", "--dry-run"]):
        cache_command(capsys, *arguments)
    assert cache_command(capsys, "clear", "--tuned")["tuned"] == 1
    assert not list(results.stored())


def test_a_released_result_opens(monkeypatch, capsys):
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", str(RELEASED))
    assert main(["tune", "--list", "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert (listed["gpu"], listed["call"]) == ("h100", {"shape": "16x4096x4096", "bias_dtype": "bf16", "sm_count": 120})
    assert split(replace(PROBLEM, bias_dtype="bf16"), sm_count=120) == 5


def test_verify_finds_damaged_results_and_deletes_none_that_a_later_release_could_use(folder, capsys):
    for m in (16, 32, 48):
        save(problem=replace(PROBLEM, m=m))
    whole, cut, newer = (folder.root / name for name in tuned.names_in(folder))
    cut.write_bytes(cut.read_bytes()[:-9])
    newer.write_text(json.dumps({tuned.MARK: tuned.VERSION + 1}))
    found = cache_command(capsys, "verify", "--delete", status=1)
    assert {each["path"]: each["status"] for each in found["bad"]} == {str(cut): "damaged", str(newer): "newer"}
    assert (found["tuned"], found["ok"], found["deleted"]) == (3, 1, 1)
    assert (whole.exists(), cut.exists(), newer.exists()) == (True, False, True)


def test_results_stored_under_a_cards_longer_name_still_apply(cache_dir):
    problem, config = Problem(16, 4096, 4096), Config(kernel="mma", tile=(32, 32, 64), warp_tile=(16, 16, 64))
    content = results.Result(problem, Options(), config, 1.0, 2.0, 3.0).content()
    tuned.write(Folder(cache_dir), "b300-ac.sm_103-148", "mx4096x4096", content)
    assert jitgemm.plan(problem, target="b300").config.tile == config.tile
