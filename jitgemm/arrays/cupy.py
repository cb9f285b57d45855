"""CuPy arrays."""

import contextlib
import types
from typing import Any

import cupy

from jitgemm.arrays.host import numpy_dtype
from jitgemm.arrays.library import Loan
from jitgemm.arrays.pooled import PooledLibrary
from jitgemm.arrays.view import BYTE_STRIDES, Signature, View
from jitgemm.gpu import streams

_NULL_STREAM = streams.null_stream_of("CUPY_CUDA")


class CuPy(PooledLibrary):
    array_type = cupy.ndarray

    def describe(self, array: Any, name: str, stream: int | None, loans: list[Loan]) -> tuple[int, Signature]:
        if not isinstance(array, cupy.ndarray):
            return super().describe(array, name, stream, loans)
        memory = array.data
        pointer = memory.ptr
        if stream is not None:
            self.lend_to_stream([array], memory.device_id, stream, loans)
        return pointer, (array.shape, array.strides, array.dtype, memory.device_id, pointer & 15, BYTE_STRIDES)

    def memory_of(self, array: Any) -> Any:
        return array.data

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr) or _NULL_STREAM

    def empty(self, packed: View, stream: int | None) -> tuple[Any, int]:
        device = packed.device
        with cupy.cuda.Device(device), _using(stream):
            array = cupy.empty(packed.shape, numpy_dtype(packed.dtype))
        return self.kept_for_graph(array, device, self.stream_for(device, stream)), array.data.ptr

    def packed_copy(self, array: Any, axes: tuple[int, ...] | None, stream: int | None) -> Any:
        device = array.device.id
        with array.device, _using(stream):
            copy = array.transpose(axes).copy()
        return self.kept_for_graph(copy, device, self.stream_for(device, stream))


def _using(stream: int | None) -> Any:
    # The memory pool keeps a free list for each stream.
    if stream is None:
        return contextlib.nullcontext()
    handle = stream or (streams.LEGACY_STREAM if _NULL_STREAM else 0)
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cupy.cuda.ExternalStream(handle)
