"""Compiles CUDA source to a cubin."""

import ctypes
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jitgemm import forks
from jitgemm.errors import CompileError
from jitgemm.jit import toolchain

OPTIONS = (
    "--std=c++17",
    "--minimal",
    "--device-as-default-execution-space",
    "--jump-table-density=101",  # no jump tables: reading one misses the constant cache
    "--no-source-include",  # a header from the working directory would be missing from the key
    "--ptxas-options=-v",
)


class Compiled(NamedTuple):
    code: bytes
    nvrtc_version: str
    log: str = ""
    symbols: Sequence[str] = ()  # for the name expressions

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=0)

    @property
    def flaws(self) -> tuple[str, ...]:
        """What makes this kernel slower than it was written to be."""
        spilt = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", self.log)), default=0)
        # ptxas reports serialised wgmma and ignored setmaxnreg only as C75xx information.
        notes = (line.strip() for line in self.log.splitlines() if re.search(r"\bC75\d\d\b", line))
        return (*[f"{spilt} bytes of stack and spills"] * bool(spilt), *notes)


@forks.postponed()
def compile_source(
    source: str, name: str, arch: str, headers: Mapping[str, str] = {}, names: Sequence[str] = (), form: str = "CUBIN"
) -> Compiled:
    """`names` are C++ expressions whose symbols are wanted. `form` may also be "PTX"."""
    nvrtc = toolchain.load(arch)
    options = [f"--gpu-architecture={arch}", *OPTIONS]
    if (nvrtc.major, nvrtc.minor) >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache calls cuInit, which breaks CUDA in a child forked later
    program, symbol = ctypes.c_void_p(), ctypes.c_char_p()

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(nvrtc.api, f"nvrtc{function}")(*arguments):
            raise CompileError(f"NVRTC failed with {nvrtc.api.nvrtcGetErrorString(status).decode()}")

    def read(part: str) -> bytes:
        call(f"Get{part}Size", program, ctypes.byref(size := ctypes.c_size_t()))
        call(f"Get{part}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def symbol_of(expression: str) -> str:
        call("GetLoweredName", program, expression.encode(), ctypes.byref(symbol))
        return (symbol.value or b"").decode()

    files = (source.encode(), f"{name}.cu".encode(), len(headers), _strings(headers.values()), _strings(headers))
    call("CreateProgram", ctypes.byref(program), *files)
    try:
        for expression in names:
            call("AddNameExpression", program, expression.encode())
        status = nvrtc.api.nvrtcCompileProgram(program, len(options), _strings(options))
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            reason = nvrtc.api.nvrtcGetErrorString(status).decode()
            raise CompileError(f"NVRTC {nvrtc.version} could not compile {name} for {arch} ({reason})", log, source)
        return Compiled(read(form), nvrtc.version, log, list(map(symbol_of, names)))
    finally:
        nvrtc.api.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
