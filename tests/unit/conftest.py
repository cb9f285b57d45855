import ctypes
import functools
import importlib
import json
import shutil
import subprocess

import pytest

import jitgemm
from jitgemm.arrays import array
from jitgemm.gpu import driver
from jitgemm.gpu.lifetimes import keeper
from jitgemm.jit.build import Build
from jitgemm.jit.nvrtc import Compiled
from jitgemm.kernels.family import TEMPLATES
from jitgemm.spec.formats import DTYPES
from tests.unit.caches import Cache
from tests.unit.fake_driver import FakeDriver


@pytest.fixture
def release_finished():
    """Does at once what a background thread does a little later."""
    return keeper.release_finished


@pytest.fixture
def fake_compiler(cache_dir, monkeypatch):
    """Compiles at once, to a "cubin" that tells the fake driver what the kernel would compute."""

    def describe(build):
        if not build.about:  # a Program
            return Compiled(build.key.encode() * 16, "13.0", "Used 1 registers")
        maps = {"wgmma": 5, "tcgen05": 3}.get(build.about["config"].get("kernel"), 0)
        facts = {"maps": maps} | {name: build.constants.get(name) for name in ("arguments", "quantizes")}
        facts["combines"] = "combine" in build.entry
        return Compiled(json.dumps(build.about["problem"] | facts).encode(), "13.0", "Used 1 registers")

    monkeypatch.setattr(Build, "compile", describe)


@pytest.fixture
def while_compiling(fake_compiler, monkeypatch):
    """Makes the fake compiler do something first."""

    def insert(action):
        compile_build = Build.compile
        monkeypatch.setattr(Build, "compile", lambda build: (action(), compile_build(build))[1])

    return insert


@pytest.fixture
def folder(fake_compiler, cache_dir, monkeypatch):
    monkeypatch.setenv("JITGEMM_CUDA", "13")  # as the fake compiler is
    return Cache(cache_dir)


@pytest.fixture
def gpu(fake_compiler, monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "bindings", bindings := lambda: fake)
    # A traceback can keep an array until a later test, whose driver never allocated it.
    free = array._free
    monkeypatch.setattr(array, "_free", lambda *memory: driver.bindings is bindings and free(*memory))
    yield fake
    fake.busy.clear()
    fake.destroy_graphs()
    keeper.release_finished()


@pytest.fixture
def no_gpu(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "cuInit", lambda flags: (gpu.CUresult.CUDA_ERROR_NO_DEVICE,))


HOST_PRELUDE = """
#include <cstring>
#include <initializer_list>
using u32 = unsigned; using u64 = unsigned long long; using i64 = long long; using bf16 = short; using fp32 = float;
#define DEVICE inline
"""


@pytest.fixture(scope="session")
def host_compiler():
    return shutil.which("c++") or pytest.skip("needs a C++ compiler, to run kernels' code on the host")


@pytest.fixture(scope="session")
def on_host(host_compiler, tmp_path_factory):
    """Builds a harness round some of a kernel's templates as a host library."""

    @functools.cache
    def library(harness, kernel):
        path = tmp_path_factory.mktemp("host") / "harness.so"
        (file := path.with_suffix(".j2")).write_text(
            HOST_PRELUDE + harness.replace('include "', f'include "{TEMPLATES}/')
        )
        source = jitgemm.Program(file, "harness", constants=kernel.constants).render()
        command = [host_compiler, "-std=c++17", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.CDLL(str(path))

    return library


@pytest.fixture
def host_tensors(gpu, monkeypatch):
    """torch, whose CPU tensors pass for those of the fake GPU."""
    torch = pytest.importorskip("torch")
    from jitgemm.arrays.library import library_of

    def empty(packed, stream):
        tensor = torch.empty(packed.shape, dtype=getattr(torch, DTYPES[packed.dtype].long_name))
        return tensor.fill_(torch.nan), tensor.data_ptr()

    library = library_of(torch.empty(0))
    for name, stand_in in (("device_of", lambda *_: 0), ("empty", empty), ("current_stream", lambda device: 0)):
        monkeypatch.setattr(library, name, stand_in)
    return torch


@pytest.fixture
def cuda(gpu, monkeypatch):
    """The fake GPU, with CPU tensors that say that they are on it, even to the integration."""
    torch = pytest.importorskip("torch")
    from jitgemm.arrays import library
    from jitgemm.arrays import torch as adapter

    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_cpu), raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronized.append)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(adapter._guards, "_empty_strided_cuda", lambda shape, _, dtype: torch.empty(shape, dtype=dtype))
    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setitem(library.LIBRARIES, kind, adapter.Torch())
    torch.manual_seed(0)
    return gpu


@pytest.fixture
def device(cuda, monkeypatch):
    """For tests that the GPU runs too. Weights can be packed, also from checkpoints."""
    from jitgemm.packing.packer import Packer
    from tests.unit import fake_packing
    from tests.unit.test_checkpoints import values_of

    matrices = fake_packing.install(cuda, monkeypatch.setattr)

    def pack_codes(packer, parts, columns):
        (n, k), address = packer._packing.shape[-2:], packer._storage.data_ptr()
        for index, matrix in enumerate(values_of(*parts).reshape(-1, n, k)):
            fake_packing.words(address + index * packer._packing.blocks.matrix_bytes(n, k), 1)[0] = len(matrices)
            matrices.append(matrix[:, columns.order] if columns else matrix)
        if columns:
            fake_packing.words(address + packer._packing.order_offset, k)[:] = columns.order

    monkeypatch.setattr(Packer, "pack_codes", pack_codes)
    variables = importlib.import_module("torch._dynamo.variables")  # Dynamo would go by the device
    monkeypatch.setattr(variables.TensorVariable, "method_attr_is_cuda", lambda *_: variables.ConstantVariable(True))
    return "cpu"
