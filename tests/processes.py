"""Runs code in a fresh Python, which has loaded neither NVRTC nor the driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]

PRELUDE = """
import contextlib, json, os, signal, sys, threading, time, traceback
import jitgemm
from jitgemm.jit import nvrtc
from jitgemm.jit.build import Build
from jitgemm.jit.cache.fetch import fetch, rebuild
def planned():
    from jitgemm.planning.resolve import resolve
    from jitgemm.spec.options import Options
    from jitgemm.spec.target import CARDS
    return resolve(jitgemm.Problem(8, 512, 512), CARDS["h100"], Options())[0].kernel.build
def fetch_one():
    return fetch(planned(), 13)
def loaded():
    heavy = {"cuda.bindings.driver", "cuda.bindings.nvrtc", "numpy", "jinja2", "rich", "torch", "filelock"}
    return sorted(heavy & set(sys.modules))
def forked(succeeds):
    if pid := os.fork():
        return pid
    signal.alarm(90)
    try:
        os._exit(0 if succeeds() else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(2)
@contextlib.contextmanager
def compiling_in_a_thread(kernel, stage):
    owner = Build if stage == "render" else nvrtc
    function, reached = getattr(owner, stage), threading.Event()
    setattr(owner, stage, lambda *arguments: reached.set() or function(*arguments))
    thread = threading.Thread(target=rebuild, args=[kernel])
    thread.start()
    reached.wait()
    setattr(owner, stage, function)
    time.sleep(0.02)
    yield
    thread.join()
"""


def start(code, cwd=None, **variables):
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)} | variables
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, cwd=cwd)


def result(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return json.loads(output)


def after_a_bare_import(code):
    command = [sys.executable, "-c", f"import json, sys, jitgemm\n{code}"]
    return json.loads(subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, check=True, timeout=120).stdout)


def check_that_compiles_repeat_and_leave_no_trace(tmp_path):
    """NVRTC's own cache would answer a repeat with no ptxas log, and keep its files under HOME."""
    code = """
from concurrent.futures import ThreadPoolExecutor
kernel = planned()
def compiled(_):
    entry = rebuild(kernel).entry
    return entry.about["registers"], entry.cubin
results = [compiled(0), *ThreadPoolExecutor(16).map(compiled, range(16))]
print(json.dumps([registers for registers, _ in set(results)]))
"""
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"), str(elsewhere))
    (registers,) = result(start(code, cwd=elsewhere, **places))
    assert registers > 0
    assert list(elsewhere.iterdir()) == []
