"""Warming as an image's build does it: with no GPU, driver or CUDA toolkit."""

import shutil

from jitgemm.cli import main
from tests.processes import CHECKOUT, result, start


def test_a_cache_built_with_pip_packages_alone_is_whole_after_a_move(cache_dir, tmp_path):
    code = """
reports = [
    jitgemm.warm("16x256x256", target="sm_90a:114", sm_count=114, config=jitgemm.Config(kernel=kernel), dtype=dtype)
    for kernel, dtype in (("wgmma", "bf16"), ("mma", "bf16"), ("simt", "fp32"))
]
print(json.dumps([[report.compiled for report in reports], "libcuda.so" in open("/proc/self/maps").read()]))
"""
    slim = dict.fromkeys(("PATH", "CUDA_HOME", "CUDA_PATH", "CPATH", "LD_LIBRARY_PATH"), str(tmp_path / "nothing"))
    assert result(start(code, **slim)) == [[1, 1, 1], False]
    moved = cache_dir.rename(tmp_path / "moved")
    assert result(start(code, JITGEMM_CACHE_DIR=str(moved), **slim)) == [[0, 0, 0], False]


def test_a_broken_template_fails_with_the_log_and_caches_nothing(cache_dir, tmp_path, override, capsys):
    broken = shutil.copytree(CHECKOUT / "templates", tmp_path / "templates")
    with open(broken / "wgmma" / "kernel.cu.j2", "a") as template:
        template.write("\nint broken = no_such_name;\n")
    override("templates", broken)
    assert main(["warm", "--target", "h100", "--shape", "16x264x248", "--sm-count", "132"]) == 1
    assert '"no_such_name" is undefined' in capsys.readouterr().err
    assert list(cache_dir.rglob("*.kernel")) == []
