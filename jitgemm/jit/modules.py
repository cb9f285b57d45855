"""The memory cache: kernels loaded into the driver. None is ever unloaded, since a CUDA graph may still use it."""

import threading
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from jitgemm import process
from jitgemm.errors import DriverError
from jitgemm.gpu import driver
from jitgemm.jit.build import Build
from jitgemm.jit.cache import counters
from jitgemm.jit.cache.entry import Entry
from jitgemm.jit.cache.fetch import Fetched, fetch, rebuild
from jitgemm.process import log
from jitgemm.spec.config import Triple


class Function(NamedTuple):
    """One entry point of a build, with the shape that it is launched in."""

    build: Build
    symbol: str
    block: Triple
    cluster: Triple
    shared_bytes: int


class Module(NamedTuple):
    library: Any  # a CUlibrary, which belongs to no one context
    symbols: list[str]  # those that the build asked the compiler for


class _Loaded:
    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}  # by key, since builds that were planned apart can turn out the same
        self.kernels: dict[tuple[str, str, int], Any] = {}  # by key, symbol and device
        self.shared_limits: dict[tuple[str, str, int], int] = {}
        self.lock = threading.Lock()
        self.resident: dict[tuple[Any, ...], int] = {}


_loaded = process.once(_Loaded)


def has_cubin(build: Build) -> bool:
    """Whether loading it, on any device, needs neither the disk nor a compile."""
    return build.key in _loaded().modules


def module_of(
    build: Build, device: int, before_compile: Callable[[], None] | None = None, fetched: Fetched | None = None
) -> Module:
    """`before_compile` may raise to forbid a compile. `fetched` is the cubin, if the caller has it already."""
    if not has_cubin(build):
        with driver.on_device(device):
            fetched = fetched or fetch(build, driver.cuda_version()[0], before_compile)
            _loaded().modules.setdefault(build.key, _load_cubin(build, fetched, before_compile))
    return _loaded().modules[build.key]


def load(
    function: Function, device: int, before_compile: Callable[[], None] | None = None, fetched: Fetched | None = None
) -> Any:
    """The function's CUkernel, ready to launch."""
    loaded, place = _loaded(), (function.build.key, function.symbol, device)
    if function.shared_bytes > loaded.shared_limits.get(place, -1):
        library = module_of(function.build, device, before_compile, fetched).library
        limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with driver.on_device(device):
            with loaded.lock:  # so that no thread lowers the limit that another has raised
                kernel = loaded.kernels.get(place) or driver.call(
                    "cuLibraryGetKernel", library, function.symbol.encode()
                )
                most = max(function.shared_bytes, loaded.shared_limits.get(place, 0))
                driver.call("cuKernelSetAttribute", limit, most, kernel, driver.call("cuDeviceGet", device))
                loaded.kernels[place], loaded.shared_limits[place] = kernel, most
            resident_clusters(function, driver.call("cuCtxGetCurrent"), device)  # which loads the code now
    return loaded.kernels[place]


def launch_config(function: Function, grid: Triple, overlaps_previous: bool = False) -> Any:
    cuda, attributes = driver.api(), []
    if prod(function.cluster) > 1:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = function.cluster
        attributes.append(attribute)
    if overlaps_previous:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = function.block
    config.sharedMemBytes = function.shared_bytes
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def resident_clusters(function: Function, context: Any, device: int) -> int:
    """How many clusters can run at once in `context`."""
    kernel, known = load(function, device), _loaded().resident
    if (place := (int(kernel), *function[2:], driver.call("cuCtxGetId", context))) in known:
        return known[place]
    with driver.on_device(device), driver.in_context(context):
        handle = driver.call("cuKernelGetFunction", kernel)
        if prod(function.cluster) > 1:
            resident = driver.call("cuOccupancyMaxActiveClusters", handle, launch_config(function, function.cluster))
        else:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            per_sm = driver.call(query, handle, prod(function.block), function.shared_bytes)
            resident = per_sm * driver.sms_in(context, device)
    return known.setdefault(place, int(resident))


def _load_cubin(build: Build, fetched: Fetched, before_compile: Callable[[], None] | None) -> Module:
    try:
        return _module_from(fetched.entry, build.entry)
    except DriverError as error:
        if fetched.compiled:
            if int(fetched.entry.nvrtc.partition(".")[0]) > driver.cuda_version()[0]:
                raise DriverError(
                    f"{error}. NVRTC {fetched.entry.nvrtc} is too new for this driver; install jitgemm's [cu12] extra"
                ) from None
            raise
        counters.add(repairs=1)
        log.warning("the driver refused the cached %s (%s), so it must be compiled again", build.entry, error)
    return _module_from(rebuild(build, before_compile).entry, build.entry)


def _module_from(entry: Entry, name: str) -> Module:
    module = Module(
        driver.call("cuLibraryLoadData", entry.cubin, [], [], 0, [], [], 0), entry.about.get("symbols", [name])
    )
    kernel = driver.call("cuLibraryGetKernel", module.library, module.symbols[0].encode())
    driver.call("cuKernelGetFunction", kernel)  # loading is lazy, and a refusal should come now
    return module
