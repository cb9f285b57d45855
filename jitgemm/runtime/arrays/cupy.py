"""CuPy arrays."""

import contextlib
import types
from typing import Any

import cupy

from jitgemm.runtime.arrays.host import numpy_dtype
from jitgemm.runtime.arrays.library import PooledLibrary
from jitgemm.runtime.arrays.view import BYTE_STRIDES, Signature, View


class CuPy(PooledLibrary):
    def describe(self, array: Any, name: str, stream: int | None) -> tuple[int, Signature]:
        if not isinstance(array, cupy.ndarray):
            return super().describe(array, name, stream)
        memory = array.data
        pointer = memory.ptr
        return pointer, (array.shape, array.strides, array.dtype, memory.device_id, pointer & 15, BYTE_STRIDES)

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    def empty(self, packed: View, stream: int | None) -> tuple[Any, int]:
        with cupy.cuda.Device(packed.device), _using(stream):
            array = cupy.empty(packed.shape, numpy_dtype(packed.dtype))
        return array, array.data.ptr

    def packed_copy(self, array: Any, stream: int | None) -> Any:
        with array.device, _using(stream):
            return cupy.ascontiguousarray(array)


def _using(stream: int | None) -> Any:
    # The memory pool keeps a free list for each stream.
    if stream is None:
        return contextlib.nullcontext()
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
    return cupy.cuda.ExternalStream(stream)
