"""jitgemm's own array: GPU memory with a shape, and nothing more."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

from jitgemm.arrays import dlpack
from jitgemm.arrays.view import packed_strides
from jitgemm.errors import ArgumentError, ArgumentTypeError, DriverError
from jitgemm.gpu import driver, streams
from jitgemm.spec import checks
from jitgemm.spec.formats import DTYPES, FP8, dtype_name


class Array:
    """Describes the GPU memory at `pointer`, and exports it through DLPack and the CUDA array interface.

    `strides` count elements and default to packed rows. `owner` is kept alive as long as the array. `stream` has
    work on the memory that readers must wait for; a call that writes the array sets it.
    """

    def __init__(
        self,
        pointer: int,
        shape: Sequence[int],
        dtype: Any,
        *,
        strides: Sequence[int] | None = None,
        device: int | None = None,
        owner: Any = None,
        stream: Any = None,
    ) -> None:
        self.pointer = checks.integer("pointer", pointer, 0, 2**64 - 1)
        if not isinstance(shape, Sequence) or not isinstance(strides, Sequence | None):
            raise ArgumentTypeError(f"shape and strides must be sequences of integers, not {shape!r} and {strides!r}")
        self.shape = tuple(checks.integer("each extent", extent, 0) for extent in shape)
        self.dtype = dtype_name("dtype", dtype)
        strides = packed_strides(self.shape) if strides is None else strides
        self.strides = tuple(checks.integer("each stride", stride, -(2**62), 2**62) for stride in strides)
        if len(self.strides) != len(self.shape):
            raise ArgumentError(f"shape {list(self.shape)} needs {len(self.shape)} strides, not {list(self.strides)}")
        if device is None:
            device = driver.current_device() if 0 in self.shape else driver.device_of(self.pointer)
        if device is None:
            raise ArgumentError(f"pointer {self.pointer:#x} is not GPU memory")
        self.device = checks.integer("device", device, 0)
        self.stream = None if stream is None else streams.stream_handle(stream)
        self.owner = owner

    def __repr__(self) -> str:
        return f"Array({self.pointer:#x}, {self.shape}, {self.dtype!r}, strides={self.strides}, device={self.device})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(map(int, dl_device)) != self.__dlpack_device__()):
            raise BufferError("a jitgemm.Array only shares its memory, and makes no copies")
        if self.stream is not None and stream != -1:
            streams.order(self.device, self.stream, stream or 0)
        return dlpack.export(self.pointer, self.shape, self.strides, self.dtype, self.device, self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype in ("bf16", *FP8):
            raise AttributeError(f"the CUDA array interface has no name for {self.dtype}; use DLPack")
        size = DTYPES[self.dtype].bytes
        return {
            "version": 3,
            "data": (self.pointer, False),
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides),
            "typestr": DTYPES[self.dtype].typestr,
            "stream": None if self.stream is None else self.stream or streams.LEGACY_STREAM,
        }


class _Allocation:
    def __init__(self, size: int, device: int) -> None:
        with driver.on_device(device):
            self.pointer = int(driver.call("cuMemAlloc", size))
        weakref.finalize(self, _free, self.pointer, device).atexit = False


def _free(pointer: int, device: int) -> None:
    with contextlib.suppress(DriverError), driver.on_device(device):
        driver.call("cuMemFree", pointer)


def allocate(shape: tuple[int, ...], dtype: str, device: int) -> Array:
    size = math.prod(shape) * DTYPES[dtype].bytes
    memory = _Allocation(size, device) if size else None
    return Array(memory.pointer if memory else 0, shape, dtype, device=device, owner=memory)
