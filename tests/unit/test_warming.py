"""From requests to kernels in the cache."""

import json
import logging
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import jitgemm
from jitgemm import Config, Problem, WarmReport
from jitgemm.cli import main
from tests.configs import kernel_for, launches_for
from tests.conftest import forget
from tests.unit.arrays import integers

WARM = ["warm", "--target", "h100"]
SIXTY_FOUR_KERNELS = ["--shape=1-64x64x64", "--dynamic=", "--sm-count=128", "--kernel=mma", "--tile=64x64x32"]


def entries(cache_dir):
    return sorted(cache_dir.rglob("*.kernel"))


def test_a_model_is_warmed_without_the_driver_and_only_once(gpu, cache_dir, monkeypatch):
    monkeypatch.setattr(gpu, "cuInit", lambda flags: pytest.fail("warming asked the driver"))
    first = jitgemm.warm("llama-3-8b", target="h100")
    count = len(entries(cache_dir))
    assert 8 < count <= 8 * 32
    assert first == WarmReport(kernels=count, compiled=count)
    assert jitgemm.warm("llama-3-8b", target="h100") == WarmReport(kernels=count, cached=count)


def test_a_warmed_weight_serves_every_m_and_cap_from_a_bounded_set(fake_compiler, cache_dir):
    problem = Problem(1, 6144, 4096)
    jitgemm.warm(problem, m="all", target="h100")
    warmed = {path.stem for path in entries(cache_dir)}
    ms = [*range(1, 513), *range(513, 65537, 61), 16384, 65536, 131072, 2**24]
    used = {
        launch.kernel.build.key
        for index, m in enumerate(ms)
        for cap in (None, (1, 7, 112, 129)[index % 4])
        for launch in launches_for(replace(problem, m=m), sm_count=cap, constant_b=m % 3 == 0)
    }
    assert 1 < len(used) <= len(warmed) <= 32
    assert used <= warmed


@pytest.mark.parametrize("m", [pytest.param(range(1, 49), marks=pytest.mark.lengthy), "all"])
def test_every_entry_point_runs_frozen_after_warming(gpu, m):
    problem = Problem(1, 64, 512, "fp16")
    jitgemm.warm(problem, m=m, target="h100")
    forget()
    jitgemm.freeze()
    weight, wide = gpu.array(integers(64, 512)), integers(49, 1024)
    for rows in range(1, 49):
        x, out = gpu.array(integers(rows, 512)), gpu.array(integers(rows, 64))
        jitgemm.linear(x, weight, sm_count=rows)
        jitgemm.linear(gpu.array(wide[1 : rows + 1, 8:520]), weight)  # an aligned slice
        jitgemm.linear(gpu.array(integers(1, rows, 512)), weight)
        jitgemm.gemm(integers(rows, 512), integers(64, 512).T)
        jitgemm.plan(replace(problem, m=rows))(x, gpu.array(integers(64, 512).T), out)
    assert len(gpu.launches) >= 5 * 48


def test_a_dynamic_k_is_warmed_for_every_k(gpu):
    jitgemm.warm(Problem(64, 64, 8, "fp16"), dynamic="k", sm_count=132)
    jitgemm.freeze()
    for k in (8, 256, 8192):
        jitgemm.linear(integers(64, k), integers(64, k), dynamic="k")
    assert gpu.launches


def test_m_and_max_tokens_narrow_the_set(fake_compiler):
    def kernels(problems, **options):
        return jitgemm.warm(problems, target="h100", sm_count=128, dry_run=True, **options).kernels

    problem = Problem(16, 4096, 4096)
    assert kernels(problem) == 1 < kernels(problem, m=range(65)) < kernels(problem, m="all")
    assert kernels("allx4096x4096", max_tokens=64) == kernels("1-64x4096x4096") == kernels(problem, m=range(64, 0, -1))
    assert kernels([]) == kernels(Problem(0, 64, 64)) == kernels(Problem(1, 0, 64), m="all") == 0


def test_dry_run_and_check_write_nothing_and_check_fails_until_all_is_there(no_gpu, cache_dir, capsys):
    def run(*flags):
        status = main([*WARM, "--json", "--shape", "1-16x512x512", "--shape", "8x64x64", *flags])
        return status, json.loads(capsys.readouterr().out)

    (dry_status, dry), (check_status, checked) = run("--dry-run"), run("--check")
    assert (dry_status, check_status, dry, cache_dir.exists()) == (0, 1, checked, False)
    assert [row["flags"] for row in dry["problems"]] == ["--shape 1-16x512x512", "--shape 8x64x64"]
    assert run()[1]["compiled"] == dry["missing"] == sum(row["missing"] for row in dry["problems"])
    assert run("--check")[0] == 0

    entries(cache_dir)[0].write_bytes(b"damaged")
    status, checked = run("--check")
    assert (status, checked["missing"], checked["compiled"]) == (1, 1, 0)


def test_check_lists_only_what_is_missing(no_gpu, capsys):
    main([*WARM, "--shape", "8x64x64"])
    capsys.readouterr()
    assert main([*WARM, "--check", "--shape", "8x64x64", "--shape", "8x128x64"]) == 1
    listing = capsys.readouterr().out
    assert ("8x128x64" in listing, "8x64x64" in listing) == (True, False)


def test_a_compile_that_runs_out_of_memory_fails_alone(while_compiling, caplog):
    failures = [MemoryError()]

    def fail_once():
        if failures:
            raise failures.pop()

    while_compiling(fail_once)
    report = jitgemm.warm("allx512x512", target="h100", jobs=1)
    assert (report.failed, report.compiled) == (1, report.kernels - 1)
    assert "fewer jobs" in caplog.text
    assert jitgemm.warm("allx512x512", target="h100").compiled == 1


def test_a_warm_up_that_outgrows_the_cache_fails(no_gpu, cache_dir, monkeypatch, capsys):
    monkeypatch.setenv("JITGEMM_CACHE_LIMIT", "10kB")
    report = jitgemm.warm("allx4096x4096", target="h100")
    assert 0 < report.failed == report.kernels - len(entries(cache_dir))
    assert main([*WARM, "--shape", "allx4096x4096"]) == 1
    assert "others were warmed; raise JITGEMM_CACHE_LIMIT" in capsys.readouterr().err


def test_compiles_run_side_by_side(while_compiling, override):
    together = threading.Barrier(2, timeout=30)
    while_compiling(together.wait)
    override("default jobs", lambda: 2)
    assert jitgemm.warm(["8x64x64", "8x128x64"], target="h100", sm_count=128).kernels == 2
    assert not together.broken


def start_warming(notes, seconds, ranks, flags):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.unit.warming_child", notes, str(seconds), str(ranks), *flags],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )


def test_ranks_that_warm_together_share_the_work(cache_dir, tmp_path):
    process = start_warming(tmp_path / "notes", 0.15, 8, SIXTY_FOUR_KERNELS)
    _, log = process.communicate(timeout=200)
    keys, starts, ends = zip(*map(str.split, (tmp_path / "notes").read_text().splitlines()), strict=True)
    starts, ends = list(map(float, starts)), list(map(float, ends))
    assert (process.returncode, len(keys), len(set(keys)), log.count("warming 64/64")) == (0, 64, 64, 8)
    assert max(ends) - min(starts) < (sum(ends) - sum(starts)) * 0.6


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_run_that_is_stopped_fails_and_the_next_resumes(no_gpu, cache_dir, tmp_path, capsys, stop, status):
    process = start_warming(tmp_path / "notes", 0.2, 1, SIXTY_FOUR_KERNELS)
    while len(entries(cache_dir)) < 2 and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(stop)
    _, log = process.communicate(timeout=60)
    kept = len(entries(cache_dir))
    assert (process.returncode, "Traceback" in log, kept < 64) == (status, False, True)
    assert main([*WARM, "--json", *SIXTY_FOUR_KERNELS]) == 0
    assert json.loads(capsys.readouterr().out) == {"kernels": 64, "compiled": 64 - kept, "cached": kept, "failed": 0}


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(no_gpu, capsys, monkeypatch):
    main([*WARM, "--shape", "8x64x64", "--sm-count", "132"])
    assert capsys.readouterr().err == "warming 1/1\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    main([*WARM, "--shape", "8x64x64", "--sm-count", "132"])
    assert "\x1b[" in capsys.readouterr().err


def test_python_logs_its_progress(fake_compiler, caplog):
    with caplog.at_level(logging.INFO, "jitgemm"):
        jitgemm.warm(["8x64x64", "8x128x64"], target="h100", sm_count=128)
    assert "warming 2/2" in caplog.messages


@pytest.mark.parametrize(
    ("problems", "options", "message"),
    [
        ("8x64x64", {"m": range(1, 10**12)}, "m must hold sizes from 1 to"),
        ("8x64x64", {"m": range(5, 5)}, "m must hold sizes"),
        ("8x64x64", {"m": range(-1, 5)}, "m must hold sizes"),
        ("8x64x64", {"m": 16}, "m must be a range"),
        ("allx64x64", {"dynamic": ""}, "at most 256 values of it, not all"),
        ("allx64x64", {"max_tokens": 0}, "max_tokens must be at least 1"),
        ("8x64x64", {"tp": 2}, "no input is a model"),
        ("8x64x64", {"jobs": 0}, "jobs must be at least 1"),
        ("8x64x64", {"dtpye": "fp16"}, "did you mean dtype"),
        ("8x64", {}, "'8x64' is not a file or folder, a shape"),
        ("meta-llama/Llama-3.1-8B", {}, "llama-3-8b.*Nothing is downloaded"),
        ((8, 64, 64), {}, "problems must be jitgemm.Problems"),
        (Problem(8, 64, 64), {"dtype": "fp16"}, "a Problem has its own dtype"),
        pytest.param(iter(lambda: "8x64x64", None), {}, "over 20000 problems", marks=pytest.mark.lengthy),
        (
            "llama-3-8b",
            {"config": Config(tile=(128, 128, 32), kernel="wgmma")},
            "(?s)llama-3-8b qkv_proj: .*tile-depth",
        ),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_compiled(no_gpu, cache_dir, problems, options, message):
    with pytest.raises((jitgemm.ArgumentError, jitgemm.ArgumentTypeError), match=message):
        jitgemm.warm(problems, target="h100", **options)
    assert not cache_dir.exists()


def test_a_cache_serves_calls_with_constant_b_and_without(fake_compiler, cache_dir):
    problems = [Problem(m, 1024 * n, 2048) for m in (1, 64) for n in range(1, 9)]
    plain, early = ([jitgemm.plan(p, target="h100", constant_b=x).config for p in problems] for x in (False, True))
    assert plain != early
    jitgemm.warm(problems, target="h100")
    keys = {kernel_for(p, constant_b=True).build.key for p in problems}
    assert keys <= {path.stem for path in entries(cache_dir)}
