"""The adapter for any DLPack or CUDA-array-interface producer, which the known libraries' adapters refine."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jitgemm import forks
from jitgemm.arrays import dlpack
from jitgemm.arrays.array import Array, allocate
from jitgemm.arrays.view import BYTE_STRIDES, FOREIGN, READ_ONLY, Signature, View
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver, streams
from jitgemm.gpu.lifetimes import keeper
from jitgemm.spec.formats import DTYPES, FP8
from jitgemm.spec.packing import Packed

_TYPESTRS = {dtype.typestr: name for name, dtype in DTYPES.items() if name not in ("bf16", *FP8)}


class Loan(NamedTuple):
    """Memory that a launch uses, on a stream that its allocator does not know of."""

    owner: Any
    follower: int | None = None  # the current stream of the memory's library, if that must wait for the launch


def settle(loans: list[Loan], device: int, stream: int) -> None:
    """For a launch that has just been queued on `stream`."""
    keeper.keep([loan.owner for loan in loans], device, stream)
    for follower in {loan.follower for loan in loans}:
        if follower is not None:
            streams.order(device, stream, follower)


class Library:
    """An array library. That of a call's first operand chooses the stream and makes the result."""

    has_guards = is_immutable = False
    unordered_dlpack_stream: int | None = -1  # asks `__dlpack__` to make no stream wait

    def __init__(self, on_host: bool = False) -> None:
        self.on_host = on_host

    def describe(self, array: Any, name: str, stream: int | None, loans: list[Loan]) -> tuple[int, Signature]:
        """The address and signature of any library's array. Adds to `loans` what must outlive the launch."""
        return (LIBRARIES.get(type(array)) or library_of(array)).lend(array, name, self, stream, loans)

    def lend(
        self, array: Any, name: str, borrower: "Library", stream: int | None, loans: list[Loan]
    ) -> tuple[int, Signature]:
        """`describe`, for this library's array in a call of `borrower`'s. Its queued work is ordered before ours."""
        if isinstance(array, Array):
            if array.stream is not None:
                streams.order(array.device, array.stream, borrower.stream_for(array.device, stream))
            if array.owner is not None:
                loans.append(Loan(array.owner))
            return array.pointer, (array.shape, array.strides, array.dtype, array.device, array.pointer & 15, 0)
        if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
            return _through_dlpack(array, name, borrower, stream, loans, self.unordered_dlpack_stream)
        if hasattr(array, "__cuda_array_interface__"):
            loans.append(Loan(array))
            return _through_interface(array.__cuda_array_interface__, name, borrower, stream)
        if isinstance(array, Packed):
            raise ArgumentTypeError(f"{name} cannot be a PackedWeight, which serves only as the weight or as b")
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

    def current_stream(self, device: int) -> int:
        return 0

    def stream_for(self, device: int, stream: int | None) -> int:
        return self.current_stream(device) if stream is None else stream

    def empty(self, packed: View, stream: int | None) -> tuple[Any, int]:
        """A new array for use on `stream`, or on the current one, and its address."""
        if stream and streams.is_capturing(packed.device, stream):
            raise ArgumentError(
                "stream is capturing a graph, which could outlive a result that jitgemm allocates; pass GPU arrays "
                "and out=, or use torch or CuPy arrays"
            )
        array = allocate(packed.shape, packed.dtype, packed.device)
        return array, array.pointer

    def lend_result(self, result: Any, stream: int | None, loans: list[Loan]) -> None:
        """Adds an array from `empty` to `loans`, if the caller could free it too early by dropping it."""
        loans.append(Loan(result))

    @contextlib.contextmanager
    def scratch(self, size: int, device: int, stream: int | None) -> Iterator[int]:
        """The address of memory that is this call's alone, for launches queued inside the block."""
        handle = self.stream_for(device, stream)
        if not driver.device(device).has_memory_pools:
            memory = allocate((size,), "int8", device)
            yield memory.pointer
            keeper.keep(memory, device, handle)
            return
        with driver.on_device(device):  # in a capture, this memory belongs to the graph
            address = int(driver.call("cuMemAllocAsync", size, handle or streams.LEGACY_STREAM))
            try:
                yield address
            finally:
                driver.call("cuMemFreeAsync", address, handle or streams.LEGACY_STREAM)

    def packed_copy(self, array: Any, axes: tuple[int, ...] | None, stream: int | None) -> Any | None:
        """A contiguous copy, with its axes in this order, if the library can make one."""
        return None

    def wrote(self, out: Any, stream: int | None) -> None:
        """Notes that this library's `out` is being written on `stream`, or has been if that is None."""
        if isinstance(out, Array):
            out.stream = stream

    def deliver(self, result: Any, stream: int | None) -> Any:
        """What the caller gets for a result from `empty`, once its launch is queued."""
        if type(result) is Array:
            result.stream = stream
        return result


def _through_dlpack(
    array: Any, name: str, borrower: Library, stream: int | None, loans: list[Loan], unordered: int | None
) -> tuple[int, Signature]:
    kind, device = array.__dlpack_device__()
    if int(kind) not in dlpack.CUDA_DEVICE_TYPES:
        raise not_on_gpu(name, "the CPU" if int(kind) == dlpack.CPU else f"DLPack device type {int(kind)}")
    # A capture cannot wait for work outside it, and a producer that tried to make it would spoil it.
    launching = borrower.stream_for(device, stream)
    consumer = unordered if streams.is_capturing(device, launching) else launching or streams.LEGACY_STREAM
    try:
        pointer, shape, strides, dtype, read_only, capsule = dlpack.read(array, consumer)
    except BufferError as error:
        raise ArgumentError(f"{name} refused to share its memory through DLPack: {error}") from error
    loans.append(Loan(capsule))
    return pointer, (shape, strides, dtype, int(device), pointer & 15, FOREIGN | READ_ONLY * read_only)


def _through_interface(
    interface: dict[str, Any], name: str, borrower: Library, stream: int | None
) -> tuple[int, Signature]:
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} is masked, and jitgemm would ignore the mask; fill it in first")
    (pointer, read_only), shape, strides = interface["data"], tuple(interface["shape"]), interface.get("strides")
    device = driver.current_device() if 0 in shape else driver.device_of(pointer)
    if device is None:
        raise not_on_gpu(name, "no GPU")
    if (producer := interface.get("stream")) is not None:
        streams.order(device, producer, borrower.stream_for(device, stream))
    dtype = _TYPESTRS.get(interface["typestr"], interface["typestr"])
    flags = FOREIGN | BYTE_STRIDES | READ_ONLY * read_only
    return pointer, (shape, strides and tuple(strides), dtype, device, pointer & 15, flags)


def not_on_gpu(name: str, place: str) -> ArgumentError:
    return ArgumentError(
        f"{name} is on {place}, and jitgemm has no CPU fallback; move every operand to one GPU, or pass all of them "
        "as NumPy arrays to have them copied"
    )


# Filled as types are met, so that no library is imported before the caller has imported it.
LIBRARIES: dict[type, Library] = {}

_ADAPTERS = {"torch": "torch.Torch", "cupy": "cupy.CuPy", "jax": "jax.Jax", "jaxlib": "jax.Jax"}


def library_of(array: Any) -> Library:
    kind = type(array)
    if kind not in LIBRARIES:
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        adapter = next((adapter for package, adapter in _ADAPTERS.items() if package in packages), None)
        LIBRARIES[kind] = _load(adapter) if adapter else Library(on_host="numpy" in packages)
    return LIBRARIES[kind]


@functools.cache
@forks.postponed()
def _load(adapter: str) -> Library:
    module, name = adapter.split(".")
    library: Library = getattr(importlib.import_module(f"{__package__}.{module}"), name)()
    return library
