import ctypes
import functools
import json
import shutil
import subprocess

import pytest

from jitgemm.cache import fetch
from jitgemm.cache.folder import Folder
from jitgemm.compiler import render
from jitgemm.compiler.nvrtc import Compiled
from jitgemm.compiler.ptxas_log import Report
from jitgemm.runtime import driver
from jitgemm.runtime.arrays import array
from jitgemm.runtime.lifetimes import keeper
from jitgemm.spec.dtypes import DTYPES
from tests.unit.fake_driver import FakeDriver


@pytest.fixture
def fake_compiler(cache_dir, monkeypatch):
    """Compiles at once, to a "cubin" that tells the fake driver what the kernel would compute."""

    def describe(kernel):
        return json.dumps(kernel.traits._asdict() | kernel.sizes._asdict() | {"maps": len(kernel.tensor_maps)})

    monkeypatch.setattr(fetch, "render", describe)
    monkeypatch.setattr(fetch, "compile_source", lambda source, *_: Compiled(source.encode(), "13.0", Report(1, 0, ())))


@pytest.fixture
def folder(fake_compiler, cache_dir):
    return Folder(cache_dir)


@pytest.fixture
def gpu(fake_compiler, monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "bindings", bindings := lambda: fake)
    # A traceback can keep an array until a later test, whose driver never allocated it.
    free = array._free
    monkeypatch.setattr(array, "_free", lambda *memory: driver.bindings is bindings and free(*memory))
    forget_driver()
    yield fake
    fake.busy.clear()
    fake.destroy_graphs()
    keeper.release_finished()
    forget_driver()


@pytest.fixture
def no_gpu(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "cuInit", lambda flags: (gpu.CUresult.CUDA_ERROR_NO_DEVICE,))
    forget_driver()


def forget_driver():
    for function in (driver.api, driver.device, driver.cuda_version, driver._primary_context):
        function.cache_clear()


HOST_PRELUDE = """
#include <cstring>
#include <initializer_list>
using u32 = unsigned; using u64 = unsigned long long; using i64 = long long; using bf16 = short; using fp32 = float;
#define DEVICE inline
"""


@pytest.fixture(scope="session")
def on_host(tmp_path_factory):
    """Builds a harness round some of a kernel's templates as a host library."""
    compiler = shutil.which("c++")
    if not compiler:
        pytest.skip("needs a C++ compiler, to run the scheduler on the host")

    @functools.cache
    def library(harness, kernel):
        path = tmp_path_factory.mktemp("host") / "harness.so"
        source = render.environment(render.TEMPLATES).from_string(HOST_PRELUDE + harness).render(kernel.constants)
        command = [compiler, "-std=c++17", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.CDLL(str(path))

    return library


@pytest.fixture
def host_tensors(gpu, monkeypatch):
    """torch, whose CPU tensors pass for those of the fake GPU."""
    torch = pytest.importorskip("torch")
    from jitgemm.runtime.arrays.library import library_of

    def empty(packed, stream):
        tensor = torch.empty(packed.shape, dtype=getattr(torch, DTYPES[packed.dtype].long_name))
        return tensor.fill_(torch.nan), tensor.data_ptr()

    library = library_of(torch.empty(0))
    for name, stand_in in (("device_of", lambda *_: 0), ("empty", empty), ("current_stream", lambda device: 0)):
        monkeypatch.setattr(library, name, stand_in)
    return torch
