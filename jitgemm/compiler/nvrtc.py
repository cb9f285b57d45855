"""Compiles CUDA source to a cubin."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jitgemm.compiler import forks, toolchain
from jitgemm.compiler.ptxas_log import Report, read_report
from jitgemm.spec.errors import CompileError

OPTIONS = (
    "--std=c++17",
    "--minimal",
    "--device-as-default-execution-space",
    "--jump-table-density=101",  # no jump tables: reading one misses the constant cache
    "--ptxas-options=-v",
)


class Compiled(NamedTuple):
    cubin: bytes
    nvrtc_version: str
    report: Report


@forks.postponed()
def compile_source(source: str, name: str, arch: str) -> Compiled:
    nvrtc = toolchain.load(arch)
    with _compiled(nvrtc, source, name, arch) as (program, log):
        cubin = _read(nvrtc, program, "CUBIN")
    return Compiled(cubin, nvrtc.version, read_report(log))


@forks.postponed()
def compile_to_ptx(source: str, name: str, arch: str) -> str:
    """The PTX that the same compile passes through, for people to read."""
    nvrtc = toolchain.load(arch)
    with _compiled(nvrtc, source, name, arch) as (program, _):
        return _read(nvrtc, program, "PTX").rstrip(b"\0").decode()


@contextmanager
def _compiled(nvrtc: toolchain.Nvrtc, source: str, name: str, arch: str) -> Iterator[tuple[ctypes.c_void_p, str]]:
    """The compiled program and its log."""
    api = nvrtc.api
    options = [f"--gpu-architecture={arch}", *OPTIONS]
    if (nvrtc.major, nvrtc.minor) >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache calls cuInit, which breaks CUDA in a child forked later

    program, encoded = ctypes.c_void_p(), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    _check(nvrtc, api.nvrtcCreateProgram(ctypes.byref(program), source.encode(), f"{name}.cu".encode(), 0, None, None))
    try:
        status = api.nvrtcCompileProgram(program, len(options), encoded)
        log = _read(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(
                f"NVRTC {nvrtc.version} could not compile {name} for {arch} "
                f"({api.nvrtcGetErrorString(status).decode()}). The rendered source is this error's .source.\n{log}",
                log,
                source,
            )
        yield program, log
    finally:
        api.nvrtcDestroyProgram(ctypes.byref(program))


def _read(nvrtc: toolchain.Nvrtc, program: ctypes.c_void_p, part: str) -> bytes:
    size = ctypes.c_size_t()
    _check(nvrtc, getattr(nvrtc.api, f"nvrtcGet{part}Size")(program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(nvrtc, getattr(nvrtc.api, f"nvrtcGet{part}")(program, buffer))
    return buffer.raw


def _check(nvrtc: toolchain.Nvrtc, status: int) -> None:
    if status:
        raise CompileError(f"NVRTC failed with {nvrtc.api.nvrtcGetErrorString(status).decode()}")
