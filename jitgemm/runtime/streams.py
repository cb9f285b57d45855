"""Streams, as the integer handles that every library can give."""

from typing import Any

from jitgemm.runtime import driver
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError

# The default stream, which the driver also knows as 0. DLPack and the CUDA array interface allow only this name.
LEGACY_STREAM = 1


def stream_handle(stream: Any) -> int:
    """The CUstream of a torch, CuPy or cuda-python stream, or of a raw handle."""
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream)
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentTypeError(f"stream must be a torch, CuPy or cuda-python stream, or its handle, not {stream!r}")
    return handle


def order(device: int, first: int, then: int) -> None:
    """Makes later work on `then` wait for what is queued on `first`."""
    if (first or LEGACY_STREAM) == (then or LEGACY_STREAM):
        return
    with driver.on_device(device):
        if _is_capturing(then) and not _is_capturing(first):
            driver.call("cuStreamSynchronize", first)  # a graph cannot wait for work outside it
            return
        if (then or LEGACY_STREAM) == LEGACY_STREAM and _is_capturing(first):
            raise ArgumentError(
                "an operand is written by the graph that is being captured, which the default stream cannot join; "
                "pass the capturing stream as stream="
            )
        event = driver.call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            driver.call("cuEventRecord", event, first)
            driver.call("cuStreamWaitEvent", then, event, 0)
        finally:
            driver.call("cuEventDestroy", event)


def synchronize(device: int, stream: int) -> None:
    with driver.on_device(device):
        if not _is_capturing(stream):  # where nothing runs yet, and waiting would spoil the capture
            driver.call("cuStreamSynchronize", stream)


def is_capturing(device: int, stream: int) -> bool:
    with driver.on_device(device):
        return _is_capturing(stream)


def _is_capturing(stream: int) -> bool:
    return bool(int(driver.call("cuStreamIsCapturing", stream)))
