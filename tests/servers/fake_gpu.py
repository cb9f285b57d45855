"""An H100 for the servers to see, and what the plugins launch on it: the fake driver, with CPU tensors."""

import struct
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_map

from jitgemm.jit.launcher import Launcher
from jitgemm.jit.program import Program
from jitgemm.packing.packer import Packer, packing_program
from tests.unit import fake_packing
from tests.unit.fake_kernel import DTYPES, strided
from tests.unit.test_checkpoints import values_of

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    shared_memory_per_block_optin=227 << 10,
    L2_cache_size=50 << 20,
    is_integrated=False,
)


def answer_queries():
    """Has torch describe an H100, for good."""
    torch.cuda.get_device_capability = lambda device=None: (H100.major, H100.minor)
    torch.cuda.get_device_name = lambda device=None: H100.name
    torch.cuda.get_device_properties = lambda device=None: H100
    torch.cuda.current_device = lambda: 0


def on_cpu(args, kwargs):
    """A torch function's arguments, with the CPU in place of the GPU."""

    def moved(value):
        is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
        return torch.device("cpu") if is_cuda else value

    return tree_map(moved, (args, {name: each for name, each in (kwargs or {}).items() if name != "pin_memory"}))


def install(fake, monkeypatch):
    matrices = fake_packing.install(fake, monkeypatch.setattr)

    def storing(pack, values_in):
        def store(packer, given, *rest):
            result, (*_, n, k) = pack(packer, given, *rest), packer._packing.shape
            for index, matrix in enumerate(values_in(given).reshape(-1, n, k)):
                address = packer._address + index * packer._packing.blocks.matrix_bytes(n, k)
                fake_packing.words(address, 1)[0] = len(matrices)
                matrices.append(matrix[:, rest[0].order] if rest and rest[0] else matrix)
            return result

        return store

    def load(packer, packs, *_):  # so that a kernel which the cache lacks is a miss
        packing_program(packer._packing.blocks, packs).function_on(0, 1)

    def unpack(program, storage, experts, n, k, result, *_, **__):
        program.function_on(0, 1)
        for index, matrix in enumerate(result.view(experts, n, k)):
            address = storage.data_ptr() + index * (storage.numel() // experts)
            matrix.copy_(torch.from_numpy(matrices[fake_packing.words(address, 1)[0]]))

    monkeypatch.setattr(Packer, "_launch", load)
    monkeypatch.setattr(Program, "launch", unpack)
    monkeypatch.setattr(Packer, "pack_values", storing(Packer.pack_values, lambda given: given.array.float().numpy()))
    monkeypatch.setattr(Packer, "pack_codes", storing(Packer.pack_codes, lambda parts: values_of(*parts)))
    monkeypatch.setattr(Launcher, "launch_with", _run_norm)
    for name, value in {"current_device": 0, "is_current_stream_capturing": False}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)


def _run_norm(launcher, parameters, stream):
    *addresses, rows, epsilon = struct.unpack("5QIf", parameters[0])
    width, dtype = (launcher.function.build.constants[name] for name in ("width", "dtype"))
    size = DTYPES[dtype].itemsize
    x, residual, weight, normed, total = (
        strided(address, (1 if place == 2 else rows, width), (width * size, size), dtype)
        for place, address in enumerate(addresses)
    )
    total[:] = exact = x.astype("f4") + residual.astype("f4")
    normed[:] = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + epsilon) * weight.astype("f4")
