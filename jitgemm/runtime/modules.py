"""The memory cache: kernels loaded into the driver. None is ever unloaded, since a CUDA graph may still use it."""

import functools
import logging
from typing import Any, NamedTuple

from jitgemm.cache import counters
from jitgemm.cache.fetch import fetch, rebuild
from jitgemm.cache.key import key_of
from jitgemm.kernels.family import Kernel
from jitgemm.runtime import driver
from jitgemm.spec.errors import DriverError
from jitgemm.spec.target import Target

_log = logging.getLogger("jitgemm")

# By key, since kernels that were planned apart can turn out the same.
_libraries: dict[str, Any] = {}


class Loaded(NamedTuple):
    function: Any  # a CUkernel, which belongs to no one context, as the CUfunction that launches take
    resident_clusters: int


@functools.cache
def load(kernel: Kernel, device: int) -> Loaded:
    cuda, key = driver.api(), key_of(kernel)
    with driver.on_device(device):
        if key not in _libraries:
            _libraries.setdefault(key, _load_cubin(kernel))
        handle = driver.call("cuLibraryGetKernel", _libraries[key], (kernel.name + kernel.entry_suffix).encode())
        smem_limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuKernelSetAttribute", smem_limit, kernel.smem_bytes, handle, driver.call("cuDeviceGet", device))
        resident = _resident_clusters(kernel, driver.call("cuKernelGetFunction", handle), driver.device(device).target)
    if resident < 1:
        raise DriverError(f"this GPU has no room for one cluster of {kernel.name}; choose a smaller cluster or split_k")
    return Loaded(cuda.CUfunction(int(handle)), resident)


def forget() -> None:
    """Makes the next use of each kernel go to the disk again."""
    _libraries.clear()
    load.cache_clear()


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


def _resident_clusters(kernel: Kernel, function: Any, target: Target) -> int:
    if kernel.cluster_size > 1:
        return int(driver.call("cuOccupancyMaxActiveClusters", function, launch_config(kernel, 1, False)))
    per_sm = driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, kernel.threads, kernel.smem_bytes)
    return int(per_sm) * target.sm_count


def _load_cubin(kernel: Kernel) -> Any:
    fetched = fetch(kernel, newest_major=driver.cuda_version()[0])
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
        _log.warning("the driver refused the cached %s (%s); compiling it again", kernel.name, error)
    return _library_from(rebuild(kernel).entry.cubin, kernel.name)


def _library_from(cubin: bytes, name: str) -> Any:
    library = driver.call("cuLibraryLoadData", cubin, [], [], 0, [], [], 0)
    handle = driver.call("cuLibraryGetKernel", library, name.encode())
    driver.call("cuKernelGetFunction", handle)  # loading is lazy, and a refusal should come now
    return library
