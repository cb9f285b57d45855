"""Runs a kernel's own source on the host, behind the fake driver.

`translate` turns each PTX instruction into a call, and machine.cpp carries those out as the ISA describes them. It
knows nothing of the kernel's layout: it decodes the descriptors and tensor maps that it is given. simt.cpp is a much
smaller machine, for the fp32 simt kernels.
"""

import ctypes
import functools
import json
import struct
import subprocess
from pathlib import Path

from jitgemm import DriverError
from jitgemm.gpu import driver
from jitgemm.jit.build import Build
from jitgemm.jit.nvrtc import Compiled
from jitgemm.selftest.check import fault_in
from tests.unit.emulator.translate import host_source
from tests.unit.fake_driver import MAP, OK, FakeDriver, launch_attributes, real

_HERE = Path(__file__).parent
_BOX = struct.Struct("5Q")  # follows the fake driver's own description of a map


class Builder:
    def __init__(self, compiler, folder, machine="machine.cpp"):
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
        options = ["-O1", "-ftree-vectorize", "-c", _HERE / machine, "-o", folder / "machine.o"]
        subprocess.run([*self._command, *options], check=True)
        self.library = functools.cache(self._library)

    def _library(self, source, name):
        path = self._folder / f"{self.library.cache_info().misses}.so"
        command = [*self._command, "-shared", self._folder / "machine.o", "-xc++", "-", "-o", path]
        subprocess.run(command, input=host_source(source, name).encode(), check=True)
        library = ctypes.CDLL(str(path))
        library.launch.restype = ctypes.c_char_p
        return library


class Emulated(FakeDriver):
    """`faults` collects what the machine objects to. `edit` may change a kernel's source before it is built."""

    MAPS = 0  # tensor maps before a kernel's arguments

    def __init__(self, builder):
        super().__init__()
        self.faults, self.edit, self.kernels = [], lambda source: source, {}
        self._builder, self._functions, self._seed = builder, {}, 0

    def installed(self, monkeypatch):
        monkeypatch.setattr(driver, "bindings", lambda: self)
        monkeypatch.setattr(Build, "compile", lambda build: self.compile(build))
        return self

    def cuLibraryGetKernel(self, library, name):
        status, handle = super().cuLibraryGetKernel(library, name)
        self._functions[int(handle)] = self.kernels[self._kernels[library - 1].key], name.decode()
        return status, handle

    def compile(self, build):
        self.kernels[build.key] = build
        return Compiled(json.dumps({"key": build.key}).encode(), "13.0")

    def fault_of(self, case):
        try:
            with driver.on_device(0):
                return fault_in(case, 0)
        except DriverError:
            return self.faults[-1]

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        kernel, entry = self._functions[int(function)]
        self._library = self._builder.library(self.edit(kernel.render()), entry)
        size = self.MAPS * 128 + kernel.constants["arguments_bytes"]
        parameter = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, size)
        shape = (config.gridDimX, launch_attributes(config)["cluster"], config.blockDimX, config.sharedMemBytes)
        self._seed += 1
        if fault := self._library.launch(parameter, size, *shape, self._seed):
            self.faults.append(fault.decode())
            return (real.CUresult.CUDA_ERROR_LAUNCH_FAILED,)
        return (OK,)


class EmulatedB200(Emulated):
    MAPS = 3

    def __init__(self, builder):
        super().__init__(builder)
        self.be_a_b200()

    @property
    def shortest_stage(self):
        return self._library.shortest_stage()

    def cuTensorMapEncodeTiled(self, dtype, rank, address, extents, strides, box, steps, interleave, swizzle, *rest):
        status, tensor_map = super().cuTensorMapEncodeTiled(dtype, rank, address, extents, strides, box)
        if status == OK:
            size = int(dtype.name.rpartition("UINT")[2]) // 8
            span = int(swizzle.name.rpartition("_")[2].removesuffix("B"))
            ctypes.memmove(tensor_map.getPtr() + MAP.size, _BOX.pack(*map(int, box), size, span), _BOX.size)
        return status, tensor_map
