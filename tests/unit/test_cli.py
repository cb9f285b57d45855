import pytest

import jitgemm
from jitgemm.cli import main
from tests.unit import fake_driver
from tests.unit.arrays import integers
from tests.unit.commands import report

WARM = ["warm", "--target", "h100"]


def test_warm_compiles_once(no_gpu, folder):
    first = report(*WARM, "--shape", "1-16384x4096x4096")
    count = len(folder.paths())
    assert first == {"kernels": count, "compiled": count, "cached": 0, "failed": 0}
    assert 1 < count <= 32
    again = report(*WARM, "--shape", " 1 - 16384 X 4096 X 4096 ", "--shape", "7x4096x4096", "--dtype", "BFloat16")
    assert again == {"kernels": count, "compiled": 0, "cached": count, "failed": 0}


def test_warm_for_one_shape_and_cap_is_one_kernel(no_gpu):
    assert report(*WARM, "--shape", "16x4096x4096", "--sm-count", "128")["kernels"] == 1


@pytest.mark.parametrize(("n", "k"), [(64, 64), (61, 64), (1, 64), (8, 60)])
def test_calls_after_warming_compile_nothing(gpu, n, k):
    flags = ["--dtype", "fp16", "--bias-dtype", "fp16", "--align-a", "16", "--align-b", "16"]
    report("warm", "--shape", f"1-70x{n}x{k}", *flags)
    compiles = jitgemm.stats().compiles
    for m in range(1, 71):
        jitgemm.linear(integers(m, k), integers(n, k), integers(n), sm_count=2 * m)
    assert jitgemm.stats().compiles == compiles


def test_warm_fails_when_nothing_could_be_saved(no_gpu, cache_dir):
    cache_dir.write_text("a file is in the way")
    assert report(*WARM, "--shape", "16x64x64", "--sm-count", "132", status=1)["failed"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*WARM, "--shape", "4096x4096"], "--shape must be MxNxK"),
        ([*WARM, "--shape", "1-1000000000000x64x64"], "M in --shape must be at most"),
        ([*WARM, "--shape", "9-1x64x64"], "runs backwards"),
        ([*WARM, "--shape", "0x64x64"], "M in --shape must be at least 1"),
        ([*WARM, "--shape", "8x64x63", "--kernel", "wgmma"], "TMA cannot address a"),
        ([*WARM, "--shape", "8x64x64", "--dtype", "int4"], "dtype is int4"),
        ([*WARM, "--shape", "8x64x64", "--sm-count", "0"], "sm_count must be at least 1"),
        ([*WARM, "--shape", "8x64x64", "--tile", "128x128x32", "--kernel", "wgmma"], "tile-depth"),
        ([*WARM, "--shape", "1-9999x64x64", "--dynamic", ""], "at most 256 values"),
        (["warm", "--shape", "8x64x64", "--target", "a100", "--kernel", "wgmma"], "need a Hopper GPU"),
        (["warm", "--shape", "8x64x64"], "--target h100"),
        (["bench", "--shape", "1-8x64x64"], "one M for each --shape"),
    ],
)
def test_bad_input_exits_2_with_a_reason(no_gpu, capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_bench_without_a_gpu_exits_1(no_gpu, capsys):
    assert main(["bench"]) == 1
    assert "no usable GPU" in capsys.readouterr().err


def test_the_demo_without_a_gpu_says_that_nothing_was_launched(no_gpu, capsys):
    for _ in range(2):
        facts = report("demo")
        assert [step["source"] for step in facts["steps"]] == ["compiled", "disk"]
    assert main(["demo"]) == 0
    assert "Nothing was launched" in capsys.readouterr().out


def test_the_demo_checks_its_result(gpu, monkeypatch, override):
    override("demo's calls", 1)
    facts = report("demo")
    assert ([step["source"] for step in facts["steps"]], facts["correct"]) == (["compiled", "disk", "memory"], True)
    monkeypatch.setattr(fake_driver, "emulate", lambda *arguments: None)
    assert report("demo", status=1)["correct"] is False


def test_doctor_tries_each_gpu(gpu):
    def statuses(status):
        return {finding["check"]: finding["status"] for finding in report("doctor", status=status)}

    assert set(statuses(0).values()) == {"ok"}
    assert [launch.device for launch in gpu.launches] == [0, 1]
    gpu.launch_status = fake_driver.INVALID
    assert statuses(1)["GPU 1"] == "failed"


def test_doctor_accepts_a_build_machine(no_gpu):
    assert {"check": "driver", "status": "warning"}.items() <= report("doctor")[3].items()
