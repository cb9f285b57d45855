"""Launches a function within a cap on SMs, with everything settled but its parameters' values and its stream."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

from jitgemm.errors import DriverError
from jitgemm.gpu import driver, streams
from jitgemm.jit import modules
from jitgemm.jit.modules import Function
from jitgemm.spec.config import Triple

# The driver copies a parameter with its padding, which a tensor map can make this long.
_PADDING = 128


def clusters_to_launch(tiles: int, resident_clusters: int, cluster_size: int, sm_cap: int | None) -> int:
    """A CTA runs on one SM, so at most `sm_cap` CTAs use at most `sm_cap` SMs. Occupancy can only lower that."""
    clusters = min(tiles, resident_clusters)
    return clusters if sm_cap is None else min(clusters, sm_cap // cluster_size)


class Frame:
    """The memory that one launch takes its parameters and its config from."""

    def __init__(self, kernel: Any, config: Any, sizes: Sequence[int]) -> None:
        memory = bytearray(sum(sizes) + _PADDING)
        self.parameters = memoryview(memory)[: sum(sizes)]
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._pointers = (ctypes.c_void_p * (len(sizes) + 1))(*accumulate(sizes, initial=base))
        self.config, self.launch = config, driver.bound_launch(config, kernel, ctypes.addressof(self._pointers))
        # The stream and the thread's context that the config was last set up for.
        self.stream: int | None = None
        self.context: int | None = None
        self.depends_on_context = True
        self.thread_context = ctypes.c_void_p()
        self.read_context = driver.bound_context_reader(self.thread_context)


class Launcher:
    """Without a `grid`, the launch is persistent: as many clusters as can run at once, and at most `work` of them.

    `overlaps` is for a kernel that waits for the previous one by itself.
    """

    def __init__(
        self,
        function: Function,
        device: int,
        sm_cap: int | None,
        work: int = 2**31,
        grid: Triple | None = None,
        overlaps: bool = False,
    ) -> None:
        self.function, self.device, self.sm_cap = function, device, sm_cap
        self._work, self._grid, self._overlaps = work, grid, overlaps
        self.handle = modules.load(function, device)
        # The launch releases the GIL, so each call in flight takes a frame of its own from this pool.
        self.frames: list[Any] = []

    def launch_with(self, parameters: Sequence[bytes], stream: int) -> None:
        try:
            frame = self.frames.pop()
        except IndexError:
            config = modules.launch_config(self.function, self._grid or self.function.cluster, self._overlaps)
            frame = Frame(self.handle, config, list(map(len, parameters)))
        frame.parameters[:] = b"".join(parameters)
        self.submit(frame, stream)
        self.frames.append(frame)

    def submit(self, frame: Frame, stream: int) -> None:
        frame.read_context()
        if (stream != frame.stream or frame.thread_context.value != frame.context) and not self._aim(frame, stream):
            with driver.on_device(self.device):
                driver.call("cuCtxGetDevice")  # raises if the context is dead, where trying again would never end
                self.submit(frame, stream)
        elif status := frame.launch():
            raise driver.failure("cuLaunchKernelEx", status)

    def _aim(self, frame: Frame, stream: int) -> bool:
        """Sets the stream, and a grid that suits its context. False if the thread is not on the kernel's device."""
        status, device = driver.api().cuCtxGetDevice()
        if status or int(device) != self.device:
            return False
        function = self.function
        if not (resident := modules.resident_clusters(function, streams.context_of(stream), self.device)):
            raise DriverError(
                f"there is no room for a cluster of {function.build.entry}; choose a smaller cluster, block or split_k"
            )
        if not self._grid:
            clusters = clusters_to_launch(self._work, resident, prod(function.cluster), self.sm_cap)
            frame.config.gridDimX = clusters * function.cluster[0]
            # With a cluster for each piece of work, the grid suits any context, if that cannot be another GPU's.
            frame.depends_on_context = clusters < self._work or driver.call("cuDeviceGetCount") > 1
        frame.config.hStream = frame.stream = stream
        frame.context = frame.thread_context.value
        return True
