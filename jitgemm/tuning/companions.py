"""The kernels that run with the GEMMs in a benchmark: one that holds SMs, and the peer's activation."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch

from jitgemm.compiler.nvrtc import compile_source
from jitgemm.compiler.render import TEMPLATES
from jitgemm.runtime import driver
from jitgemm.spec.errors import Error

_LONGEST_HOLD_SECONDS = 30
_ACTIVATION_THREADS = 256


@contextlib.contextmanager
def holding(sms: int) -> Iterator[None]:
    """Keeps `sms` SMs from the work that the block queues on the current stream. The block must not synchronise."""
    flags = torch.zeros(2, device="cuda", dtype=torch.int32)
    release = functools.partial(flags[:1].fill_, 1)
    release()  # loading its kernel later would wait for the holder
    flags.zero_()
    smem_bytes, side = driver.device(driver.current_device()).target.smem_per_cta(), torch.cuda.Stream()
    torch.cuda.synchronize()
    _launch("holder", (sms, 1), 32, smem_bytes, side.cuda_stream, flags.data_ptr(), _LONGEST_HOLD_SECONDS * 10**9)
    time.sleep(0.005)  # so that it has its SMs first
    try:
        yield
    finally:
        release()
        torch.cuda.synchronize()
    if flags[1]:
        raise Error(f"the race outlasted the {_LONGEST_HOLD_SECONDS} s for which SMs are held; use fewer rounds")


def silu_and_multiply(sums: Any, out: Any) -> None:
    """For packed bf16 matrices, whose rows are multiples of 16 bytes."""
    rows, vectors = out.shape[0], out.shape[1] // 8
    grid, stream = (-(-vectors // _ACTIVATION_THREADS), rows), torch.cuda.current_stream().cuda_stream
    _launch("silu_and_multiply", grid, _ACTIVATION_THREADS, 0, stream, sums.data_ptr(), out.data_ptr(), vectors)


def _launch(name: str, grid: tuple[int, int], threads: int, smem_bytes: int, stream: int, *arguments: int) -> None:
    function = _function(name, smem_bytes, driver.current_device())
    parameters = (arguments, (ctypes.c_longlong,) * len(arguments))
    driver.call("cuLaunchKernel", function, *grid, 1, threads, 1, 1, smem_bytes, stream or 1, parameters, 0)


@functools.cache
def _function(name: str, smem_bytes: int, device: int) -> Any:
    source = (TEMPLATES / "bench" / f"{name}.cu").read_text(encoding="utf-8")
    module = driver.call("cuModuleLoadData", compile_source(source, name, driver.device(device).target.arch).cubin)
    function = driver.call("cuModuleGetFunction", module, name.encode())
    limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call("cuFuncSetAttribute", function, limit, smem_bytes)
    return function
