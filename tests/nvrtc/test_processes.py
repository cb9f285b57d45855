"""What only a fresh process, or several, can show."""

import json
import os
import subprocess
import sys
from pathlib import Path

PRELUDE = """
import json, sys, threading
import jitgemm
def fetch_one():
    from jitgemm.cache.fetch import fetch
    from jitgemm.planning.resolve import resolve
    from jitgemm.spec.options import Options
    from jitgemm.spec.target import CARDS
    return fetch(resolve(jitgemm.Problem(8, 512, 512), CARDS["h100"], Options())[0].kernel, 13)
def loaded():
    heavy = {"cuda.bindings.driver", "cuda.bindings.nvrtc", "numpy", "jinja2", "filelock", "rich", "torch"}
    return sorted(heavy & set(sys.modules))
"""


def start(code, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | variables
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def result(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return json.loads(output)


def test_importing_loads_nothing_heavy_starts_no_thread_and_writes_nothing(cache_dir):
    assert result(start("print(json.dumps([loaded(), threading.active_count()]))")) == [[], 1]
    assert not cache_dir.exists()


def test_a_later_process_hits_without_the_compilers_imports(cache_dir):
    code = "print(json.dumps([fetch_one().compiled, loaded(), 'libcuda.so' in open('/proc/self/maps').read()]))"
    compiled, _, _ = result(start(code, PYTHONHASHSEED="1"))
    assert compiled
    assert result(start(code, PYTHONHASHSEED="2")) == [False, ["numpy"], False]


def test_processes_that_miss_together_compile_once(cache_dir):
    code = """
import filelock, numpy, zlib
print(flush=True)
sys.stdin.readline()
fetched = fetch_one()
print(json.dumps([fetched.compiled, zlib.crc32(fetched.entry.cubin)]))
"""
    processes = [start(code) for _ in range(6)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    compiled, checksums = zip(*map(result, processes), strict=True)
    assert (sum(compiled), len(set(checksums))) == (1, 1)
    assert [path.suffix for path in cache_dir.glob("v1/nvrtc-*/*")] == [".kernel"]


def test_the_chosen_compiler_is_the_one_that_runs():
    code = """
from jitgemm.compiler import toolchain
print(json.dumps([toolchain.chosen_major(), toolchain.installed_version(), toolchain.load().version]))
"""
    major, installed, loaded = result(start(code))
    assert loaded.startswith(f"{major}.")
    assert installed in (None, loaded)
