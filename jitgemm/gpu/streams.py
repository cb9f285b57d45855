"""Streams, as integer handles. Inside jitgemm, 0 is always the legacy default stream."""

from typing import Any

from jitgemm import process, settings
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver

# The driver's own names for the two default streams. The bindings can be set to read 0 as either, so they never get 0.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


@process.once
def torch_streams() -> dict[int, Any]:
    """By handle, those of torch's own pool that calls have named. Unlike any other stream, they are never destroyed."""
    return {}


def stream_handle(stream: Any) -> int:
    """The CUstream of a torch, CuPy or cuda-python stream, or of a raw handle."""
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
        if getattr(stream, "stream_id", handle) != handle:  # an external stream's id is its handle
            torch_streams()[handle] = stream
    elif hasattr(stream, "ptr"):
        handle = stream.ptr or null_stream_of("CUPY_CUDA")
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream) or null_stream_of("CUDA_PYTHON_CUDA")
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentTypeError(f"stream must be a torch, CuPy or cuda-python stream, or its handle, not {stream!r}")
    return 0 if handle == LEGACY_STREAM else handle


def null_stream_of(library: str) -> int:
    """What a library means by stream 0, which a variable can make the thread's own."""
    return PER_THREAD_STREAM if settings.has_per_thread_stream(library) else 0


def order(device: int, first: int, then: int) -> None:
    """Makes later work on `then` wait for what is queued on `first`."""
    first, then = first or LEGACY_STREAM, then or LEGACY_STREAM
    if first == then:
        return
    with driver.on_device(device):
        if is_capturing(device, then) and not is_capturing(device, first):
            driver.call("cuStreamSynchronize", first)  # a graph cannot wait for work outside it
            return
        if then == LEGACY_STREAM and is_capturing(device, first):
            raise ArgumentError(
                "an operand is written by the graph that is being captured, which the default stream cannot join; "
                "pass the capturing stream as stream="
            )
        event = record_event(first)
        try:
            driver.call("cuStreamWaitEvent", then, event, 0)
        finally:
            driver.call("cuEventDestroy", event)


def record_event(stream: int) -> Any:
    """An event that follows the work now queued on `stream`. The caller is on the stream's device, and destroys it."""
    with driver.in_context(context_of(stream)):
        event = driver.call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        driver.call("cuEventRecord", event, stream or LEGACY_STREAM)
    return event


def context_of(stream: int) -> Any:
    """The context that the stream's work runs in. For a default stream, that is the thread's."""
    return driver.call("cuStreamGetCtx", stream or LEGACY_STREAM)


def synchronize(device: int, stream: int) -> None:
    with driver.on_device(device):
        if not is_capturing(device, stream):  # where nothing runs yet, and waiting would spoil the capture
            driver.call("cuStreamSynchronize", stream or LEGACY_STREAM)


def is_capturing(device: int, stream: int) -> bool:
    if stream <= LEGACY_STREAM:  # which cannot be captured
        return False
    failed, status = driver.api().cuStreamIsCapturing(stream)
    if failed:  # as in a thread that has no context yet
        with driver.on_device(device):
            status = driver.call("cuStreamIsCapturing", stream)
    return bool(status)
