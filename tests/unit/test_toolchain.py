"""Which NVRTC is chosen, how many compiles run at once, and what is read from its log."""

import functools
import os
import subprocess
import sys

import pytest

import jitgemm
from jitgemm.jit import toolchain
from jitgemm.jit.nvrtc import Compiled
from jitgemm.jit.parallel import default_jobs


@pytest.mark.parametrize(
    ("variable", "driver", "packages", "arch", "version"),
    [
        ("", 0, ["13.0"], "sm_90a", "13.0"),
        ("", 13000, ["13.2"], "sm_90a", "13.2"),
        ("", 12080, ["13.0"], "sm_90a", None),
        ("", 12080, ["12.8", "13.0"], "sm_90a", "12.8"),
        ("", 13000, ["12.8", "13.0", "extra"], "sm_90a", "12.8"),
        ("", 13000, ["12.8"], "sm_90a", "12.8"),
        ("13", 12080, ["12.8", "13.0"], "sm_90a", "13.0"),
        # What a CUDA 12 torch brings is not the extra.
        ("", 13000, ["12.4", "13.0"], "sm_90a", "13.0"),
        ("", 0, ["12.8", "13.0"], "sm_90a", "13.0"),
        ("", 13000, ["12.6", "13.0", "extra"], "sm_90a", "13.0"),
        *(("", 0, ["12.8", "13.0", "extra"], arch, "13.0") for arch in ("sm_103a", "sm_110", "sm_121")),
        ("", 0, ["12.9", "13.0", "extra"], "sm_103", "12.9"),
    ],
)
def test_the_choice_of_compiler(tmp_path, monkeypatch, variable, driver, packages, arch, version):
    for wheel in set(packages) - {"extra"}:
        folder = tmp_path / ("nvidia/cu13/lib" if wheel.startswith("13") else "nvidia/cuda_nvrtc/lib")
        folder.mkdir(parents=True)
        (folder / f"libnvrtc.so.{wheel[:2]}").touch()
        (folder / f"libnvrtc-builtins.so.{wheel}").touch()
    if "extra" in packages:
        (tmp_path / "cuda_python-12.9.4.dist-info").mkdir()
    monkeypatch.setattr(toolchain, "_driver_version", lambda: driver)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("JITGEMM_CUDA", variable)
    assert toolchain.installed_version(arch) == version


def test_the_drivers_version_comes_from_its_library_and_not_the_kernel_module(tmp_path):
    source = "int cuDriverGetVersion(int* version) { *version = 12080; return 0; }"
    subprocess.run(
        ["c++", "-xc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"], input=source.encode(), check=True
    )
    script = "from jitgemm.jit import toolchain; print(toolchain.chosen_major())"
    settings = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "JITGEMM_CUDA": ""}
    assert subprocess.check_output([sys.executable, "-c", script], env=settings, text=True) == "12\n"


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("JITGEMM_CUDA", "11")
    with pytest.raises(jitgemm.ArgumentError, match="JITGEMM_CUDA must be 12 or 13"):
        toolchain.chosen_major()


def test_spills_and_notes_are_flaws():
    read_report = functools.partial(Compiled, b"", "13.0")
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\nptxas info    : Used 168 registers\n"
    assert (read_report(clean).registers, read_report(clean).flaws) == (168, ())
    note = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    flawed = read_report(clean.replace("0 bytes spill stores", "24 bytes spill stores") + note)
    assert flawed.flaws == ("24 bytes of stack and spills", note)


@pytest.mark.parametrize(
    ("membership", "files", "jobs"),
    [
        ("0::/", {}, 12),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 12),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 2),
        ("0::/", {"memory.max": str(512 << 20)}, 4),
        ("0::/", {"memory.max": str(100 << 20)}, 1),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
        ("7:memory:/job\n4:cpu:/", {"memory/job/memory.limit_in_bytes": str(384 << 20)}, 2),
        ("7:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 12),
        ("nonsense", {"cpu.max": "junk"}, 12),
    ],
)
def test_jobs_keep_within_the_containers_limits(tmp_path, monkeypatch, membership, files, jobs):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("jitgemm.jit.parallel._MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("jitgemm.jit.parallel._CGROUPS", tmp_path)
    for cpus, expected in ((12, jobs), (2, min(2, jobs))):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, cpus=cpus: set(range(cpus)))
        assert default_jobs() == expected
