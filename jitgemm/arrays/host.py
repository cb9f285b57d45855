"""Copies NumPy arrays to the GPU and back."""

import functools
from typing import Any

import numpy as np

from jitgemm import forks
from jitgemm.arrays.array import Array, allocate
from jitgemm.errors import ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.spec.formats import DTYPES, FP8, dtype_name
from jitgemm.spec.operands import FULL_ALIGNMENT


@functools.cache
@forks.postponed()
def numpy_dtype(dtype: str) -> Any:
    if dtype not in ("bf16", *FP8):
        return np.dtype(DTYPES[dtype].long_name)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentTypeError(f"NumPy has no {dtype} of its own; install ml_dtypes, or use fp16 or fp32") from None
    return np.dtype(getattr(ml_dtypes, DTYPES[dtype].long_name))


def upload(host: Any, device: int) -> Array:
    """A copy whose lines are padded to the alignment of the fastest kernels. A transposed matrix stays transposed."""
    transposed = host.ndim > 1 and host.strides[-2] == host.itemsize != host.strides[-1]
    lines = host.swapaxes(-1, -2) if transposed else host
    if host.ndim > 1 and (padding := -lines.shape[-1] % (FULL_ALIGNMENT // host.itemsize)):
        padded = np.zeros((*lines.shape[:-1], lines.shape[-1] + padding), host.dtype)
        padded[..., :-padding] = lines
    else:
        padded = np.asarray(lines, order="C")
    memory = allocate(padded.shape, dtype_name("the array's dtype", host.dtype), device)
    if padded.size:
        with driver.on_device(device):
            copy_to_device(memory.pointer, padded)
    strides = (*memory.strides[:-2], *memory.strides[:-3:-1]) if transposed else memory.strides
    return Array(memory.pointer, host.shape, memory.dtype, strides=strides, device=device, owner=memory)


def download(packed: Array) -> Any:
    host = np.empty(packed.shape, numpy_dtype(packed.dtype))
    if host.size:
        with driver.on_device(packed.device):
            copy_to_host(host, packed.pointer, packed.stream or 0)
    return host


def copy_to_device(address: int, host: Any) -> None:
    """On the default stream, which it waits for."""
    driver.call("cuMemcpyHtoDAsync", address, host.ctypes.data, host.nbytes, LEGACY_STREAM)
    driver.call("cuStreamSynchronize", LEGACY_STREAM)


def copy_to_host(host: Any, address: int, stream: int = 0) -> None:
    driver.call("cuMemcpyDtoHAsync", host.ctypes.data, address, host.nbytes, stream or LEGACY_STREAM)
    driver.call("cuStreamSynchronize", stream or LEGACY_STREAM)
