"""Stored tuning results: where they apply, and how they are kept and carried."""

import hashlib
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import jitgemm
from jitgemm import Config, Problem
from jitgemm.cli import main
from tests.configs import kernel_for, kernel_set
from tests.conftest import forget
from tests.unit.caches import Cache, cache_command, store_result
from tests.unit.commands import report

pytestmark = pytest.mark.usefixtures("fake_compiler")

RELEASED = Path(__file__).parent / "released" / "tuning"
PROBLEM = Problem(16, 4096, 4096)
# On no search space, so that only a tuning result can bring it in.
ODD = Config(kernel="wgmma", tile=(16, 64, 128), warp_tile=(16, 64, 128), stages=3, cluster=(1, 1), split_k=5)


def save(chosen=ODD, m=16, gpu="h100.sm_90a-132", **changes):
    """Writes a result as docs/tuning.md describes it."""
    content = {
        "jitgemm_tuning": 1,
        "call": {"shape": f"{m}x4096x4096"},
        "config": {name: value for name, value in vars(chosen).items() if value is not None},
        "us": 8.0,
        "untuned_us": 10.0,
        "tuned_at": 1.0,
    } | changes
    text = json.dumps(content, sort_keys=True).encode()
    name = f"tuned/{gpu}/mx4096x4096-{hashlib.sha256(text).hexdigest()[:16]}.json"
    forget()
    return Cache(Path(os.environ["JITGEMM_CACHE_DIR"])).write(name, text)


def split(problem=PROBLEM, target="h100", **options):
    return jitgemm.plan(problem, target=target, **options).config.split_k


@pytest.mark.parametrize(
    ("name", "capability", "folder_name"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), "h100.sm_90a-132"),
        ("NVIDIA H100 NVL", (9, 0), "h100-nvl.sm_90a-132"),
        ("NVIDIA H100 PCIe", (9, 0), "h100-pcie.sm_90a-114"),
        ("NVIDIA H200", (9, 0), "h200.sm_90a-132"),
        ("NVIDIA GH200 144G HBM3e", (9, 0), "gh200.sm_90a-132"),
        ("NVIDIA A100-SXM4-80GB", (8, 0), "a100.sm_80-108"),
        ("NVIDIA A100 80GB PCIe", (8, 0), "a100.sm_80-108"),
        ("Tesla T4", (7, 5), "t4.sm_75-40"),
        ("NVIDIA GeForce RTX 5090", (12, 0), "rtx5090.sm_120-170"),
        ("NVIDIA H800 PCIe", (9, 0), "h800-pcie.sm_90a-114"),
    ],
)
def test_a_detected_gpu_gets_its_cards_results(gpu, name, capability, folder_name):
    gpu.name, gpu.capability, gpu.sm_count = name.encode(), capability, int(folder_name.rpartition("-")[2])
    save(Config(kernel="simt", split_k=5), gpu=folder_name)
    card = folder_name.partition(".")[0]
    for target in (None, card) if card != "h800-pcie" else (None,):  # a card that has no name as a target
        found = jitgemm.explain(PROBLEM, target=target)
        assert (found.tuned, found.config.split_k) == (True, 5)


def test_a_result_serves_its_own_card_and_call_and_the_same_tiles_nearby():
    save()
    assert split() == split(replace(PROBLEM, m=15)) == split(replace(PROBLEM, align_a=16, out_dtype="bf16")) == 5
    assert 5 not in (
        *(split(target=target) for target in ("h200", "sm_90a:132")),
        *(split(replace(PROBLEM, **change)) for change in ({"m": 17}, {"batch": 2}, {"k": 2048}, {"dtype": "fp16"})),
        *(split(**options) for options in ({"sm_count": 100}, {"batch_invariant": True}, {"dynamic": ""})),
    )


def test_warming_covers_the_winners_of_every_card_that_its_target_stands_for():
    def count(target):
        return jitgemm.warm(PROBLEM, target=target, sm_count=132, dry_run=True).kernels

    save()
    assert count("h100") == count("sm_90a:132") == count("h200") + 1


def test_winners_take_places_by_gain_and_the_set_stays_bounded(folder):
    sizes = range(100, 4100, 100)
    for m, config in zip(sizes, reversed(jitgemm.configs(PROBLEM, target="h100")), strict=False):
        save(config, m, us=10 - m / 1000)
    kernels = kernel_set(PROBLEM)
    assert len(kernels) == 32
    assert [jitgemm.explain(replace(PROBLEM, m=m), target="h100").tuned for m in (100, 4000)] == [False, True]

    ms = range(1, 4100, 33)
    shutil.rmtree(folder.root / "v1")
    jitgemm.warm(PROBLEM, m=ms, target="h100")
    used = {kernel_for(replace(PROBLEM, m=m), sm_count=cap).build.key for m in ms for cap in (1, 7, 132)}
    assert used <= {path.stem for path in folder.paths()} <= {kernel.build.key for kernel in kernels}


def test_results_are_read_once_for_a_weight():
    path = save()
    split()
    path.unlink()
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
def test_a_bad_file_costs_a_warning(caplog, spoil, words):
    path = save()
    path.write_text(spoil(path.read_text()))
    assert split() != 5
    assert words in caplog.text


@pytest.mark.parametrize("change", [{"call": {"shape": "16x4096x4096", "later": 1}}, {"config": 3}, {"us": 0}])
def test_a_result_that_makes_no_sense_here_costs_a_warning(caplog, change):
    save(**change)
    assert split() != 5
    assert "ignoring the tuning result" in caplog.text


def test_concurrent_tuners_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: store_result(replace(PROBLEM, m=1 + i % 8), ODD, 1.0 + i), range(32)))
    assert {each["call"]["shape"] for each in report("tune", "--list")} == {f"{m}x4096x4096" for m in range(1, 9)}


def test_a_read_only_layers_result_holds_until_it_is_tuned_again(cache_dir, tmp_path, monkeypatch):
    save(tuned_at=time.time() + 3600)  # by a machine whose clock is ahead
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", str(cache_dir.rename(tmp_path / "layer")))
    assert split() == 5
    store_result(PROBLEM, replace(ODD, split_k=7), 8.0)
    forget()
    assert (split(), len(list(tmp_path.glob("*/tuned/*/*")))) == (7, 2)


def test_importing_a_bundle_adds_its_results_to_those_present(cache_dir, tmp_path):
    save()
    assert cache_command("export", tmp_path / "bundle.zip")["tuned"] == 1
    shutil.rmtree(cache_dir)
    save(replace(ODD, split_k=7), m=32)
    assert cache_command("import", tmp_path / "bundle.zip")["added"] == 1
    forget()
    assert (split(), split(replace(PROBLEM, m=32))) == (5, 7)


def test_results_are_deleted_only_on_request():
    save()
    for arguments in (["prune", "--limit", "1"], ["clear"], ["clear", "--tuned", "--dry-run"]):
        cache_command(*arguments)
    assert cache_command("clear", "--tuned")["tuned"] == 1
    assert report("tune", "--list") == []


def test_a_released_result_opens(monkeypatch, capsys):
    monkeypatch.setenv("JITGEMM_READ_ONLY_CACHES", str(RELEASED))
    assert main(["tune", "--list", "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert (listed["gpu"], listed["call"]) == ("h100", {"shape": "16x4096x4096", "bias_dtype": "bf16", "sm_count": 120})
    assert split(replace(PROBLEM, bias_dtype="bf16"), sm_count=120) == 5


def test_verify_finds_damaged_results_and_deletes_none_that_a_later_release_could_use(folder):
    whole, cut, newer = (save(m=m) for m in (16, 32, 48))
    cut.write_bytes(cut.read_bytes()[:-9])
    newer.write_text(json.dumps({"jitgemm_tuning": 2}))
    found = cache_command("verify", "--delete", status=1)
    assert {each["path"]: each["status"] for each in found["bad"]} == {str(cut): "damaged", str(newer): "newer"}
    assert (found["tuned"], found["ok"], found["deleted"]) == (3, 1, 1)
    assert (whole.exists(), cut.exists(), newer.exists()) == (True, False, True)


def test_results_stored_under_a_cards_longer_name_still_apply():
    problem, config = Problem(16, 4096, 4096), Config(kernel="mma", tile=(32, 32, 64), warp_tile=(16, 16, 64))
    save(config, gpu="b300-ac.sm_103-148")
    assert jitgemm.plan(problem, target="b300").config.tile == config.tile
