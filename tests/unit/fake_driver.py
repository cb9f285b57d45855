"""Two pretend H100s whose memory is the host's.

The structs are the real bindings'. A launch is carried out by `fake_kernel`.
"""

import ctypes
import json
import math
import threading
import traceback
import types
import weakref

import numpy as np
from cuda.bindings import driver as real

import jitgemm
from tests.unit.fake_kernel import ACTIVATIONS as ACTIVATIONS
from tests.unit.fake_kernel import DTYPES, IM2COL_MAP, MAP, emulate, read_arguments, strided
from tests.unit.fake_routing import with_routes

OK = real.CUresult.CUDA_SUCCESS
INVALID = real.CUresult.CUDA_ERROR_INVALID_VALUE
NO_CONTEXT = real.CUresult.CUDA_ERROR_INVALID_CONTEXT

# Measured on an H100 at one CTA per SM, by cluster size.
RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}


class LaunchConfig(real.CUlaunchConfig):
    """One that can be referred to weakly."""


class FakeDriver:
    def __init__(self):
        self.launches, self.waits, self.synchronized = [], [], []
        self.version, self.capability, self.ctas_per_sm = 13000, (9, 0), 1
        self.name, self.sm_count, self.launch_status = b"Fake H100", 132, OK
        self.capturing, self.spoilt_by = set(), []  # streams that capture in the global mode, and calls that broke that
        self.has_memory_pools, self.busy = True, set()  # the second holds streams whose work has not finished
        self.green_sms = {}  # by the stream of a green context, whose handle is the context's too
        self.ended_graphs, self._graph_ends, self.streams_seen = 0, [], []
        self._kernels, self._memory, self._events = [], {}, []
        self._thread = threading.local()
        self._configs = weakref.WeakValueDictionary()
        self._launch_entry = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(self._launch_by_address)
        self._context_entry = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64))(self._read_context)

    def __getattr__(self, name):
        if name.startswith("cu") and not name.endswith("_t"):
            raise AttributeError(f"the fake driver has no {name}")
        return getattr(real, name)

    def be_a_b200(self):
        self.name, self.capability, self.sm_count = b"NVIDIA B200", (10, 0), 148

    @property
    def contexts(self):
        """This thread's stack of contexts. A primary context is its device's ordinal. Green ones are on device 0."""
        return self._thread.__dict__.setdefault("contexts", [])

    def array(self, host, device=0):
        """`host`'s own memory, declared to be on a GPU."""
        base = host if host.base is None else host.base
        self._memory[base.ctypes.data] = (base, device)
        strides = [stride // host.itemsize for stride in host.strides]
        return jitgemm.Array(host.ctypes.data, host.shape, host.dtype, strides=strides, device=device, owner=host)

    def read(self, array):
        size = DTYPES[array.dtype].itemsize
        return strided(array.pointer, array.shape, [stride * size for stride in array.strides], array.dtype).copy()

    def _holds(self, address, size):
        return any(start <= address <= start + memory.nbytes - size for start, (memory, _) in self._memory.items())

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        assert self._holds(destination, size)
        assert abs(destination - source) >= size
        return self.cuMemcpyHtoDAsync(destination, source, size, stream)

    def cuInit(self, flags):
        return (OK,)

    def cuGetErrorString(self, status):
        return OK, b"it went wrong"

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGet(self, ordinal):
        return (OK, real.CUdevice(ordinal)) if ordinal < 2 else (real.CUresult.CUDA_ERROR_INVALID_DEVICE, None)

    def cuDeviceGetName(self, length, device):
        return OK, self.name + b"\0   "

    def cuDeviceGetAttribute(self, attribute, device):
        values = {"MAJOR": self.capability[0], "MINOR": self.capability[1], "COUNT": self.sm_count}
        values["SUPPORTED"] = self.has_memory_pools
        return OK, values[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, int(device)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuCtxGetDevice(self):
        return (OK, real.CUdevice(self.device)) if self.contexts else (NO_CONTEXT, None)

    @property
    def device(self):
        return 0 if self.contexts[-1] in self.green_sms else self.contexts[-1]

    def _read_context(self, place):
        place[0] = self.contexts[-1] + 1 if self.contexts else 0

    def cuStreamGetCtx(self, stream):
        return OK, stream if stream in self.green_sms else self.contexts[-1]

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxGetId(self, context):
        return OK, context

    def cuCtxGetDevResource(self, context, kind):
        return OK, types.SimpleNamespace(sm=types.SimpleNamespace(smCount=self.green_sms.get(context, self.sm_count)))

    def cuStreamGetCaptureInfo(self, stream):
        return OK, real.CUstreamCaptureStatus(1), stream + self.ended_graphs, "graph", []

    def cuUserObjectCreate(self, pointer, destroy, references, flags):
        return OK, lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(destroy))(pointer)

    def cuGraphRetainUserObject(self, graph, end, references, flags):
        self._graph_ends.append(end)
        return (OK,)

    def destroy_graphs(self):
        self.ended_graphs += 1000
        while self._graph_ends:
            self._graph_ends.pop()()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self._thread.mode = self.capture_mode, mode
        return OK, previous

    def cuStreamIsCapturing(self, stream):
        return OK, real.CUstreamCaptureStatus(int(stream in self.capturing))

    @property
    def capture_mode(self):
        return getattr(self._thread, "mode", real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)

    def _unsafe(self, name, always=False):
        if always or (self.capturing and self.capture_mode != real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED):
            self.spoilt_by.append(name)

    def cuMemAlloc(self, size):
        self._unsafe("cuMemAlloc")
        memory = np.full(size, 0xFF, np.uint8)
        self._memory[memory.ctypes.data] = (memory, self.device)
        return OK, real.CUdeviceptr(memory.ctypes.data)

    def cuMemFree(self, pointer):
        self._unsafe("cuMemFree")
        self._memory.pop(pointer, None)
        return (OK,)

    def cuMemAllocAsync(self, size, stream):
        self.streams_seen.append(stream)
        return self.cuMemAlloc(size) if self.has_memory_pools else (real.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)

    def cuMemFreeAsync(self, pointer, stream):
        return self.cuMemFree(pointer)

    def cuMemsetD8Async(self, destination, value, size, stream):
        ctypes.memset(destination, value, size)
        return (OK,)

    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        self.streams_seen.append(stream)
        ctypes.memmove(destination, source, size)
        return (OK,)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuPointerGetAttribute(self, attribute, pointer):
        for start, (memory, device) in self._memory.items():
            if start <= pointer < start + memory.nbytes:
                return OK, device
        return INVALID, None

    def cuStreamSynchronize(self, stream):
        self._unsafe("cuStreamSynchronize", always=stream in self.capturing)
        self.synchronized.append(stream)
        return (OK,)

    def cuEventCreate(self, flags):
        return OK, types.SimpleNamespace()

    def cuEventRecord(self, event, stream):
        event.stream = stream
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        if stream in self.capturing and event.stream not in self.capturing:
            self.spoilt_by.append("cuStreamWaitEvent")
        self.waits.append((stream, event.stream))
        return (OK,)

    def cuEventQuery(self, event):
        return (real.CUresult.CUDA_ERROR_NOT_READY if event.stream in self.busy else OK,)

    def cuEventDestroy(self, event):
        return (OK,)

    def cuLibraryLoadData(self, cubin, *options):
        try:
            self._kernels.append(types.SimpleNamespace(**json.loads(cubin)))
        except ValueError:
            return real.CUresult.CUDA_ERROR_INVALID_IMAGE, None
        return OK, len(self._kernels)

    def cuLibraryGetKernel(self, library, name):
        self._kernels.append(types.SimpleNamespace(**vars(self._kernels[library - 1]), adds_up=name.endswith(b"_sum")))
        self._kernels[-1].smem_limit = {}
        return OK, real.CUkernel(len(self._kernels))

    def cuKernelGetFunction(self, kernel):
        return (OK, real.CUfunction(int(kernel))) if self.contexts else (NO_CONTEXT, None)

    def cuKernelSetAttribute(self, attribute, value, kernel, device):
        self._kernels[int(kernel) - 1].smem_limit[int(device)] = value
        return (OK,)

    def cuOccupancyMaxActiveClusters(self, function, config):
        size = launch_attributes(config)["cluster"]
        return OK, min(RESIDENT_CLUSTERS[size], self.green_sms.get(self.contexts[-1], 132) // size) * self.ctas_per_sm

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, smem_bytes):
        return OK, self.ctas_per_sm

    def cuTensorMapEncodeTiled(self, dtype, rank, address, extents, strides, box, *rest):
        extents, strides, box = ([int(value) for value in values] for values in (extents, strides, box))
        if not address or address % 16 or any(s % 16 for s in strides) or 0 in extents or max(box) > 256:
            return INVALID, None
        if rank == 5:  # a gated b, whose lines are (line of a run, half, run)
            line, run = min(strides[:2]), extents[1]
            assert strides[:3] in ([line, line * run * extents[3], line * run], [2 * line, line, 2 * line * run])
            strides[0] = line
            extents[1:4], strides[1:3] = [math.prod(extents[1:4])], []
        tensor_map = real.CUtensorMap()
        ctypes.memmove(tensor_map.getPtr(), MAP.pack(address, *extents, *strides), MAP.size)
        return OK, tensor_map

    def cuTensorMapEncodeIm2col(self, dtype, rank, address, extents, strides, lower, upper, run, pixels, steps, *rest):
        extents, strides, steps = ([int(value) for value in values] for values in (extents, strides, steps))
        in_range = all(-128 <= corner <= 127 for corner in lower + upper) and max(steps) <= 8 and 0 < pixels <= 1024
        if not address or any(each % 16 for each in (address, *strides)) or 0 in extents or not in_range:
            return INVALID, None
        tensor_map, packed = (
            real.CUtensorMap(),
            IM2COL_MAP.pack(address, *extents, *strides, *lower, *upper, *steps[1:3]),
        )
        ctypes.memmove(tensor_map.getPtr(), packed, len(packed))
        return OK, tensor_map

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        if address % 16 or tensor_map.getPtr() % 64:
            return (INVALID,)
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        return (OK,)

    def CUlaunchConfig(self):
        config = LaunchConfig()
        self._configs[config.getPtr()] = config
        return config

    def cuGetProcAddress(self, name, version, flags):
        entry = {b"cuLaunchKernelEx": self._launch_entry, b"cuCtxGetCurrent": self._context_entry}[name]
        return OK, ctypes.cast(entry, ctypes.c_void_p).value, None

    def _launch_by_address(self, config, *rest):
        try:
            return int(self.cuLaunchKernelEx(self._configs[config], *rest)[0])
        except Exception:  # ctypes would swallow it
            traceback.print_exc()
            return int(real.CUresult.CUDA_ERROR_LAUNCH_FAILED)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        kernel, attributes = self._kernels[int(function) - 1], launch_attributes(config)
        if not self.contexts:
            return (NO_CONTEXT,)
        if config.gridDimX % attributes["cluster"] or config.sharedMemBytes > kernel.smem_limit[self.device]:
            return (INVALID,)
        if self.launch_status:
            return (self.launch_status,)
        start = ctypes.c_void_p.from_address(parameters).value
        *maps, struct_address = range(start, start + (kernel.maps + 1) * 128, 128)
        fields = read_arguments(struct_address, kernel.arguments)
        self.launches.append(
            types.SimpleNamespace(
                ctas=config.gridDimX, stream=int(config.hStream), device=self.device, fields=fields, **attributes
            )
        )
        with_routes(emulate)(kernel, maps, fields)
        return (OK,)


def launch_attributes(config):
    found = {"cluster": 1, "pdl": False}
    for attribute in config.attrs[: config.numAttrs]:
        if attribute.id == real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            found["cluster"] = attribute.value.clusterDim.x
        else:
            found["pdl"] = bool(attribute.value.programmaticStreamSerializationAllowed)
    return found
