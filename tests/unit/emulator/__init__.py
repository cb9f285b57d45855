"""Runs a tcgen05 kernel's own source on the host, behind the fake driver.

`translate` turns each PTX instruction into a call, and machine.cpp carries those out as the ISA describes them. It
knows nothing of the kernel's layout: it decodes the descriptors and tensor maps that it is given.
"""

import ctypes
import functools
import struct
import subprocess
from pathlib import Path

from tests.unit.emulator.translate import host_source
from tests.unit.fake_driver import MAP, OK, FakeDriver, launch_attributes, real

_HERE = Path(__file__).parent
_BOX = struct.Struct("5Q")  # follows the fake driver's own description of a map


class Builder:
    def __init__(self, compiler, folder):
        self._folder = folder
        self._command = [
            compiler,
            "-std=c++17",
            "-fPIC",
            "-w",
            "-fvisibility=hidden",
            "-Wno-psabi",
            "-U_FORTIFY_SOURCE",
            f"-I{_HERE}",
        ]
        machine = ["-O1", "-ftree-vectorize", "-c", _HERE / "machine.cpp", "-o", folder / "machine.o"]
        subprocess.run([*self._command, *machine], check=True)
        self.library = functools.cache(self._library)

    def _library(self, source, name):
        path = self._folder / f"{self.library.cache_info().misses}.so"
        command = [*self._command, "-shared", self._folder / "machine.o", "-xc++", "-", "-o", path]
        subprocess.run(command, input=host_source(source, name).encode(), check=True)
        library = ctypes.CDLL(str(path))
        library.launch.restype = ctypes.c_char_p
        return library


class EmulatedB200(FakeDriver):
    """`faults` collects what the machine objects to. `edit` may change a kernel's source before it is built."""

    def __init__(self, builder):
        super().__init__()
        self.be_a_b200()
        self.faults, self.edit, self.kernels = [], lambda source: source, {}
        self._builder, self._functions, self._seed = builder, {}, 0

    def cuLibraryGetKernel(self, library, name):
        status, handle = super().cuLibraryGetKernel(library, name)
        self._functions[int(handle)] = self.kernels[self._kernels[library - 1].key]
        return status, handle

    def cuTensorMapEncodeTiled(self, dtype, rank, address, extents, strides, box, steps, interleave, swizzle, *rest):
        status, tensor_map = super().cuTensorMapEncodeTiled(dtype, rank, address, extents, strides, box)
        if status == OK:
            size = int(dtype.name.rpartition("UINT")[2]) // 8
            span = int(swizzle.name.rpartition("_")[2].removesuffix("B"))
            ctypes.memmove(tensor_map.getPtr() + MAP.size, _BOX.pack(*map(int, box), size, span), _BOX.size)
        return status, tensor_map

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        kernel = self._functions[int(function)]
        library = self._builder.library(self.edit(kernel.render()), kernel.entry)
        parameter = ctypes.string_at(
            ctypes.c_void_p.from_address(parameters).value, 3 * 128 + kernel.constants["arguments_bytes"]
        )
        shape = (config.gridDimX, launch_attributes(config)["cluster"], config.blockDimX, config.sharedMemBytes)
        self._seed += 1
        if fault := library.launch(parameter, len(parameter), *shape, self._seed):
            self.faults.append(fault.decode())
            return (real.CUresult.CUDA_ERROR_LAUNCH_FAILED,)
        self.shortest_stage = library.shortest_stage()
        return (OK,)
