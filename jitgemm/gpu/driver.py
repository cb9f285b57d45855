"""The driver API, loaded on first use, and the devices and contexts behind it."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jitgemm import forks, process
from jitgemm.errors import ArgumentError, DriverError
from jitgemm.spec.target import Target, named, parse_target, target_of

_FIRST_VERSION = 12000
_FIRST_WITH_GREEN_CONTEXTS = (12, 4)

# Made once, since each call of PYFUNCTYPE makes a class of 3 KB, which only a full collection frees.
_KEEPING_GIL, _RELEASING_GIL = ctypes.PYFUNCTYPE(None), ctypes.CFUNCTYPE(ctypes.c_int)


class Device(NamedTuple):
    ordinal: int
    name: str
    target: Target
    has_memory_pools: bool  # some virtual GPUs have none


@forks.postponed()
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


@process.once
def api() -> Any:
    """The initialised driver."""
    cuda = bindings()
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:  # with no libcuda, every call raises
        raise DriverError(
            "no NVIDIA driver was found (libcuda.so.1 could not be loaded), and jitgemm has no CPU fallback. In a "
            "container, pass the GPU through. Planning and warming work without one if you name a target, such as h100"
        ) from error
    if status:
        raise DriverError(
            f"the NVIDIA driver has no usable GPU ({status.name}); check nvidia-smi and CUDA_VISIBLE_DEVICES, and "
            "that this process was not forked from one that had used CUDA"
        )
    return cuda


def call(function: str, *arguments: Any) -> Any:
    """Calls the driver and returns its result, or raises."""
    status, *results = getattr(api(), function)(*arguments)
    if status:
        raise failure(function, status)
    return results[0] if results else None


def failure(function: str, status: Any) -> DriverError:
    _, meaning = api().cuGetErrorString(status := api().CUresult(status))
    return DriverError(f"{function} failed with {status.name}: {(meaning or b'').decode()}")


def bound_launch(config: Any, function: Any, parameters: int) -> Callable[[], int]:
    """cuLaunchKernelEx with these arguments, which the caller keeps alive. The bindings would add a tenth."""
    converted = map(ctypes.c_void_p.from_param, (config.getPtr(), int(function), parameters))
    return functools.partial(_function("cuLaunchKernelEx"), *converted, None)


def bound_context_reader(place: ctypes.c_void_p) -> Callable[[], None]:
    """cuCtxGetCurrent into `place`. It only reads a thread-local value, so it keeps the GIL."""
    return functools.partial(_function("cuCtxGetCurrent", _FIRST_VERSION, _KEEPING_GIL), ctypes.byref(place))


def call_directly(function: str, version: int, *pointers: Any) -> None:
    """Past the bindings, in the form that the function has in that version of CUDA."""
    if status := _function(function, version)(*pointers):
        raise failure(function, status)


@process.once
def _function(name: str, version: int = _FIRST_VERSION, prototype: Any = _RELEASING_GIL) -> Any:
    legacy_streams = api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    return prototype(int(call("cuGetProcAddress", name.encode(), version, legacy_streams)))


@process.once
def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    version = call("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


@process.once
def device(ordinal: int) -> Device:
    handle = call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        return int(
            call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        )

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    name = call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
    target = named(target_of(capability, attribute("MULTIPROCESSOR_COUNT")), name)
    return Device(ordinal, name, target, bool(attribute("MEMORY_POOLS_SUPPORTED")))


def current_device() -> int:
    """The device of this thread's context, or 0 if it has none."""
    status, handle = api().cuCtxGetDevice()
    return 0 if status else int(handle)


def current_target() -> Target:
    return device(current_device()).target


def device_of(pointer: int) -> int | None:
    """The device that owns an address, or None if the driver does not know it."""
    cuda = api()
    status, ordinal = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)
    return None if status else int(ordinal)


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Keeps the caller's context if it is on that device, and otherwise borrows the device's primary one.

    Inside, the thread may allocate, free and wait while a graph is being captured. In the default mode the driver
    would refuse, and spoil the capture, even one that another thread is making on another stream.
    """
    cuda = api()
    status, current = cuda.cuCtxGetDevice()
    borrows = status or int(current) != ordinal
    if borrows:
        call("cuCtxPushCurrent", _primary_context(ordinal))
    mode = call("cuThreadExchangeStreamCaptureMode", cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)
        if borrows:
            call("cuCtxPopCurrent")


@contextlib.contextmanager
def in_context(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def sms_in(context: Any, ordinal: int) -> int:
    """A green context has only some of its device's SMs."""
    if cuda_version() < _FIRST_WITH_GREEN_CONTEXTS:
        return device(ordinal).target.sm_count
    return int(call("cuCtxGetDevResource", context, api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM).sm.smCount)


@process.once
def _primary_context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


def target_named(name: str | None, example: str = 'target="h100"') -> Target:
    """The current GPU's, if there is no name."""
    if name is not None:
        return parse_target(name)
    try:
        return current_target()
    except DriverError as error:
        raise ArgumentError(f"there is no GPU here to take the target from; name one, as in {example}") from error
