import shlex
import shutil

import pytest

import jitgemm
from jitgemm import Config, Problem, WarmReport
from jitgemm.cli import main
from tests.unit.arrays import integers, product

PROBLEM = Problem(1, 64, 512, "fp16")
LOADING = ("cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction", "cuKernelSetAttribute")


@pytest.mark.parametrize(("config", "launches"), [(None, 1), (Config(kernel="mma", split_k=2), 2)])
@pytest.mark.parametrize(("device", "ordinal"), [(None, 0), (1, 1), ("cuda:1", 1)])
def test_first_launches_neither_read_nor_load(gpu, cache_dir, monkeypatch, config, launches, device, ordinal):
    count = jitgemm.warm(PROBLEM, m="all", config=config).kernels
    jitgemm.freeze()
    assert jitgemm.preload(PROBLEM, m="all", config=config, device=device) == WarmReport(kernels=count, cached=count)
    assert (gpu.launches, gpu.contexts) == ([], [])

    shutil.rmtree(cache_dir)
    for name in LOADING:
        monkeypatch.setattr(gpu, name, lambda *arguments, name=name: pytest.fail(f"{name} was called"))
    for m, sm_count in ((1, None), (40, 2), (300, None), (2000, 112)):
        x, weight = integers(m, 512), integers(64, 512)
        out = jitgemm.linear(gpu.array(x, ordinal), gpu.array(weight, ordinal), config=config, sm_count=sm_count)
        assert (gpu.read(out) == product(x, weight.T)).all()
    assert len(gpu.launches) == 4 * launches


def test_a_cold_cache_is_compiled_once_even_if_it_cannot_be_written(gpu, cache_dir):
    cache_dir.write_text("a file is in the way")
    before = jitgemm.stats().compiles
    report = jitgemm.preload(PROBLEM, m="all")
    assert report.kernels == report.compiled == jitgemm.stats().compiles - before > 1
    jitgemm.freeze()
    assert jitgemm.preload(PROBLEM, m="all", device=1).cached == report.kernels


def test_one_error_gives_the_commands_for_all_that_is_missing(gpu, tmp_path, cache_dir):
    recording = tmp_path / "a run's calls"
    recording.write_text('{"jitgemm_recording": 1, "shape": "8x64x64", "dynamic": ""}')
    problems = [PROBLEM, "1-9x128x64", recording]
    jitgemm.freeze()
    with pytest.raises(jitgemm.MissError, match="kernels to preload") as caught:
        jitgemm.preload(problems)
    assert not cache_dir.exists()
    assert [main(shlex.split(command)[1:]) for command in caught.value.command.split(" && ")] == [0, 0, 0]
    assert jitgemm.preload(problems).compiled == 0


def test_warn_says_it_once_for_all(gpu, caplog):
    jitgemm.freeze("warn")
    assert jitgemm.preload(PROBLEM, m="all").compiled > len(caplog.records) == 1


@pytest.mark.parametrize("device", [2, -1, "cpu", True])
def test_a_device_that_is_not_there_is_refused(gpu, device):
    with pytest.raises(jitgemm.ArgumentError, match="device must be a GPU's ordinal, from 0 to 1"):
        jitgemm.preload(PROBLEM, device=device)
