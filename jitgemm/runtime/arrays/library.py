"""The adapter for any DLPack or CUDA-array-interface producer, which the known libraries' adapters refine."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jitgemm.runtime import driver, streams
from jitgemm.runtime.arrays import dlpack
from jitgemm.runtime.arrays.array import Array, allocate
from jitgemm.runtime.arrays.view import BYTE_STRIDES, FOREIGN, READ_ONLY, Signature, View
from jitgemm.spec.dtypes import DTYPES, FP8
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError

_TYPESTRS = {dtype.typestr: name for name, dtype in DTYPES.items() if name not in ("bf16", *FP8)}


class Library:
    """The library of a call's first operand, which chooses the stream and makes the result."""

    def __init__(self, on_host: bool = False) -> None:
        self.on_host = on_host
        self.has_guards = False

    def describe(self, array: Any, name: str, stream: int | None) -> tuple[int, Signature]:
        """The array's address and signature. For another library's array, its queued work is ordered before ours."""
        if isinstance(array, Array):
            self._follow(array.stream, array.device, stream)
            return array.pointer, (array.shape, array.strides, array.dtype, array.device, array.pointer & 15, 0)
        if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
            return self._describe_dlpack(array, name, stream)
        if hasattr(array, "__cuda_array_interface__"):
            return self._describe_interface(array.__cuda_array_interface__, name, stream)
        hint = (
            "a factor on the host goes in alpha" if isinstance(array, float) else "wrap a raw pointer in jitgemm.Array"
        )
        raise ArgumentTypeError(
            f"{name} must be a torch, CuPy, JAX or NumPy array, or have DLPack or the CUDA array interface, but is a "
            f"{type(array).__name__}; {hint}"
        )

    def guard(self, arrays: list[Any]) -> Callable[..., bool] | None:
        """A quick test of whether other arrays have these ones' signatures, addresses apart."""
        return None

    def changed(self, arrays: tuple[Any, ...]) -> None:
        """`wrote`, for arrays that a guard has passed."""

    def current_stream(self, device: int) -> int:
        return 0

    def empty(self, packed: View, stream: int | None) -> tuple[Any, int]:
        """A new array for use on `stream`, or on the current one, and its address."""
        if stream and streams.is_capturing(packed.device, stream):
            raise ArgumentError(
                "stream is capturing a graph, which could outlive a result that jitgemm allocates; pass GPU arrays "
                "and out=, or use torch or CuPy arrays"
            )
        array = allocate(packed.shape, packed.dtype, packed.device)
        return array, array.pointer

    @contextlib.contextmanager
    def scratch(self, size: int, device: int, stream: int | None) -> Iterator[int]:
        """The address of memory that is this call's alone, for launches queued inside the block."""
        handle = self.current_stream(device) if stream is None else stream
        with driver.on_device(device):
            address = int(driver.call("cuMemAllocAsync", size, handle))
            try:
                yield address
            finally:
                driver.call("cuMemFreeAsync", address, handle)

    def packed_copy(self, array: Any, stream: int | None) -> Any | None:
        return None

    def wrote(self, out: Any, stream: int | None) -> None:
        """Notes that `out` is being written on `stream`, or has been if that is None."""
        if isinstance(out, Array):
            out.stream = stream

    def deliver(self, result: Any, stream: int | None) -> Any:
        """What the caller gets for a result from `empty`, once its launch is queued."""
        if type(result) is Array:
            result.stream = stream
        return result

    def records_gradients(self) -> bool:
        return False

    def _describe_dlpack(self, array: Any, name: str, stream: int | None) -> tuple[int, Signature]:
        kind, device = array.__dlpack_device__()
        if int(kind) not in dlpack.CUDA_DEVICE_TYPES:
            raise not_on_gpu(name, "the CPU" if int(kind) == dlpack.CPU else f"DLPack device type {int(kind)}")
        stream = self.current_stream(device) if stream is None else stream
        try:
            pointer, shape, strides, dtype, read_only = dlpack.read(array, stream or streams.LEGACY_STREAM)
        except BufferError as error:
            raise ArgumentError(f"{name} refused to share its memory through DLPack: {error}") from error
        return pointer, (shape, strides, dtype, int(device), pointer & 15, FOREIGN | READ_ONLY * read_only)

    def _describe_interface(self, interface: dict[str, Any], name: str, stream: int | None) -> tuple[int, Signature]:
        if interface.get("mask") is not None:
            raise ArgumentError(f"{name} is masked, and jitgemm would ignore the mask; fill it in first")
        (pointer, read_only), shape, strides = interface["data"], tuple(interface["shape"]), interface.get("strides")
        device = driver.current_device() if 0 in shape else driver.device_of(pointer)
        if device is None:
            raise not_on_gpu(name, "no GPU")
        self._follow(interface.get("stream"), device, stream)
        dtype = _TYPESTRS.get(interface["typestr"], interface["typestr"])
        flags = FOREIGN | BYTE_STRIDES | READ_ONLY * read_only
        return pointer, (shape, strides and tuple(strides), dtype, device, pointer & 15, flags)

    def _follow(self, producer: int | None, device: int, stream: int | None) -> None:
        if producer is not None:
            streams.order(device, producer, self.current_stream(device) if stream is None else stream)


class PooledLibrary(Library):
    """A library whose allocator hands freed memory on in stream order."""

    @contextlib.contextmanager
    def scratch(self, size: int, device: int, stream: int | None) -> Iterator[int]:
        array, address = self.empty(View("workspace", (size,), (1,), "int8", device), stream)
        yield address
        del array


def not_on_gpu(name: str, place: str) -> ArgumentError:
    return ArgumentError(
        f"{name} is on {place}, and jitgemm has no CPU fallback; move every operand to one GPU, or pass all of them "
        "as NumPy arrays to have them copied"
    )
