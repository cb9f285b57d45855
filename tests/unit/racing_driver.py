"""The fake driver with graphs and a clock, on which each config takes as long as a test says."""

import ctypes
import types

from cuda.bindings import driver as real

from jitgemm.gpu.streams import LEGACY_STREAM
from tests.unit.fake_driver import INVALID, OK, FakeDriver


class RacingDriver(FakeDriver):
    def __init__(self):
        super().__init__()
        self.name = b"NVIDIA H100 80GB HBM3"
        self.microseconds = lambda kernel: 10.0
        self.is_idle = lambda kernel: False  # such a kernel writes nothing
        self.live, self.replayed = {}, []  # streams, graphs and events by handle; and each graph's launches
        self._clock, self._handles = 0.0, iter(range(1000, 10**9))

    def _made(self, kind, **state):
        self.live[handle := next(self._handles)] = types.SimpleNamespace(kind=kind, **state)
        return OK, kind(handle)

    def _get(self, kind, handle):
        assert self.contexts
        assert self.live[int(handle)].kind is kind
        return self.live[int(handle)]

    def _destroy(self, kind, handle):
        self._get(kind, handle)
        del self.live[int(handle)]
        return (OK,)

    def cuDeviceGetName(self, length, device):
        return OK, self.name + b"\0"

    def cuMemsetD8Async(self, address, value, size, stream):
        assert self._holds(address, size)
        ctypes.memset(address, value, size)
        return (OK,)

    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        assert self._holds(source, size)
        return self.cuMemcpyHtoDAsync(destination, source, size, stream)

    def cuStreamCreate(self, flags):
        return self._made(real.CUstream, captured=None, events=[])

    def cuStreamDestroy(self, stream):
        assert stream not in self.capturing
        return self._destroy(real.CUstream, stream)

    def cuStreamSynchronize(self, stream):
        for event in self.live[stream].events if stream in self.live else ():
            event.done = True
        return super().cuStreamSynchronize(stream)

    def cuCtxSynchronize(self):
        assert self.contexts
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        assert isinstance(mode, real.CUstreamCaptureMode)
        self._get(real.CUstream, stream).captured = []
        self.capturing.add(stream)
        return (OK,)

    def cuStreamEndCapture(self, stream):
        self.capturing.remove(stream)
        return self._made(real.CUgraph, launches=self._get(real.CUstream, stream).captured)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        kernel, stream = self._kernels[int(function) - 1], int(config.hStream)
        if stream in self.capturing:
            start = ctypes.c_void_p.from_address(parameters).value
            places = (2 * 128, 3 * 128) if kernel.maps else (8,)  # b's maps, of which one may be blank, or its pointer
            b = max(ctypes.c_uint64.from_address(start + place).value for place in places)
            self.live[stream].captured.append((kernel, b))
            return (OK,)
        return (OK,) if self.is_idle(kernel) else super().cuLaunchKernelEx(config, function, parameters, extra)

    def cuGraphInstantiate(self, graph, flags):
        return self._made(real.CUgraphExec, launches=self._get(real.CUgraph, graph).launches)

    def cuGraphDestroy(self, graph):
        return self._destroy(real.CUgraph, graph)

    def cuGraphExecDestroy(self, graph):
        return self._destroy(real.CUgraphExec, graph)

    def cuGraphLaunch(self, graph, stream):
        self.replayed.append(launches := self._get(real.CUgraphExec, graph).launches)
        self._clock += sum(self.microseconds(kernel) for kernel, _ in launches if not kernel.adds_up)
        return (OK,)

    def cuEventCreate(self, flags):
        return self._made(real.CUevent, timed=not flags & 2, done=False)

    def cuEventRecord(self, event, stream):
        self._get(real.CUevent, event).time = self._clock
        if stream == LEGACY_STREAM:
            return (OK,)
        self._get(real.CUstream, stream).events.append(self.live[int(event)])
        return (OK,)

    def cuEventQuery(self, event):
        return (OK,)

    def cuEventElapsedTime(self, start, end):
        start, end = (self._get(real.CUevent, event) for event in (start, end))
        return (OK, (end.time - start.time) / 1000) if start.timed and end.done else (INVALID, None)

    def cuEventDestroy(self, event):
        return self._destroy(real.CUevent, event)
