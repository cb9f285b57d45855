"""What the plugins launch, on the fake driver and with CPU tensors."""

import struct

import numpy as np
import torch

from jitgemm.jit.launcher import Launcher
from jitgemm.packing.packer import Packer, packing_program
from tests.unit import fake_packing
from tests.unit.fake_kernel import DTYPES, strided
from tests.unit.test_checkpoints import values_of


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

    monkeypatch.setattr(Packer, "_launch", load)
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
