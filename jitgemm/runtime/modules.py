"""The memory cache: kernels loaded into the driver. None is ever unloaded, since a CUDA graph may still use it."""

import logging
from collections.abc import Callable
from typing import Any

from jitgemm.cache import counters
from jitgemm.cache.fetch import Fetched, fetch, rebuild
from jitgemm.cache.key import key_of
from jitgemm.kernels.family import Kernel
from jitgemm.runtime import driver
from jitgemm.spec.errors import DriverError

_log = logging.getLogger("jitgemm")

# By key, since kernels that were planned apart can turn out the same.
_libraries: dict[str, Any] = {}


# Each is a CUkernel, which belongs to no one context.
_loaded: dict[tuple[str, str, int], Any] = {}
_resident: dict[tuple[int, int], int] = {}  # by a CUkernel and the id of a context


def load(
    kernel: Kernel, device: int, before_compile: Callable[[], None] | None = None, fetched: Fetched | None = None
) -> Any:
    """`before_compile` may raise to forbid a compile. `fetched` is the cubin, if the caller has it already."""
    key = key_of(kernel)
    if (place := (key, kernel.entry_suffix, device)) in _loaded:
        return _loaded[place]
    cuda = driver.api()
    with driver.on_device(device):
        if key not in _libraries:
            fetched = fetched or fetch(kernel, driver.cuda_version()[0], before_compile)
            _libraries.setdefault(key, _load_cubin(kernel, fetched, before_compile))
        handle = driver.call("cuLibraryGetKernel", _libraries[key], (kernel.name + kernel.entry_suffix).encode())
        smem_limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuKernelSetAttribute", smem_limit, kernel.smem_bytes, handle, driver.call("cuDeviceGet", device))
        _loaded.setdefault(place, handle)
        resident_clusters(kernel, driver.call("cuCtxGetCurrent"), device)  # loads the code now, not at the first launch
    return _loaded[place]


def has_cubin(kernel: Kernel) -> bool:
    """Whether loading it, on any device, needs neither the disk nor a compile."""
    return key_of(kernel) in _libraries


def forget() -> None:
    """Makes the next use of each kernel go to the disk again."""
    _libraries.clear()
    _loaded.clear()
    _resident.clear()


def launch_config(kernel: Kernel, clusters: int, overlap_previous: bool) -> Any:
    cuda = driver.api()
    attributes = []
    if kernel.cluster_size > 1:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = kernel.cluster_size, 1, 1
        attributes.append(attribute)
    if overlap_previous:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = clusters * kernel.cluster_size, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.smem_bytes
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def resident_clusters(kernel: Kernel, context: Any, device: int) -> int:
    """How many clusters can run at once in `context`."""
    handle = load(kernel, device)
    if (place := (int(handle), driver.call("cuCtxGetId", context))) in _resident:
        return _resident[place]
    with driver.on_device(device), driver.in_context(context):
        function = driver.call("cuKernelGetFunction", handle)
        if kernel.cluster_size > 1:
            resident = driver.call("cuOccupancyMaxActiveClusters", function, launch_config(kernel, 1, False))
        else:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            resident = driver.call(query, function, kernel.threads, kernel.smem_bytes) * driver.sms_in(context, device)
    return _resident.setdefault(place, int(resident))


def _load_cubin(kernel: Kernel, fetched: Fetched, before_compile: Callable[[], None] | None) -> Any:
    try:
        return _library_from(fetched.entry.cubin, kernel.name)
    except DriverError as error:
        if fetched.compiled:
            if int(fetched.entry.nvrtc.partition(".")[0]) > driver.cuda_version()[0]:
                raise DriverError(
                    f"{error}. NVRTC {fetched.entry.nvrtc} is too new for this driver; install jitgemm's [cu12] extra"
                ) from None
            raise
        counters.add(repairs=1)
        _log.warning("the driver refused the cached %s (%s), so it must be compiled again", kernel.name, error)
    return _library_from(rebuild(kernel, before_compile).entry.cubin, kernel.name)


def _library_from(cubin: bytes, name: str) -> Any:
    library = driver.call("cuLibraryLoadData", cubin, [], [], 0, [], [], 0)
    handle = driver.call("cuLibraryGetKernel", library, name.encode())
    driver.call("cuKernelGetFunction", handle)  # loading is lazy, and a refusal should come now
    return library
