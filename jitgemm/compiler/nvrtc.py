"""Compiles CUDA source to a cubin."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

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
    nvrtc = toolchain.load()
    with _compiled(nvrtc, source, name, arch) as (program, log):
        cubin = _read(program, nvrtc.api.nvrtcGetCUBINSize, nvrtc.api.nvrtcGetCUBIN)
    return Compiled(cubin, nvrtc.version, read_report(log))


@forks.postponed()
def compile_to_ptx(source: str, name: str, arch: str) -> str:
    """The PTX that the same compile passes through, for people to read."""
    nvrtc = toolchain.load()
    with _compiled(nvrtc, source, name, arch) as (program, _):
        return _read(program, nvrtc.api.nvrtcGetPTXSize, nvrtc.api.nvrtcGetPTX).rstrip(b"\0").decode()


@contextmanager
def _compiled(nvrtc: toolchain.Nvrtc, source: str, name: str, arch: str) -> Iterator[tuple[Any, str]]:
    """The compiled program and its log."""
    api = nvrtc.api
    options = [f"--gpu-architecture={arch}", *OPTIONS]
    if (nvrtc.major, nvrtc.minor) >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache calls cuInit, which breaks CUDA in a child forked later

    program = _checked(api.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], []))
    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
        if int(status):
            raise CompileError(
                f"NVRTC {nvrtc.version} could not compile {name} for {arch} ({status.name}). "
                f"The rendered source is this error's .source.\n{log}",
                log,
                source,
            )
        yield program, log
    finally:
        api.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise CompileError(f"NVRTC failed with {status.name}")
    return values[0] if values else None
