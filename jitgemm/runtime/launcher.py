"""One launch with everything settled but its addresses, scalars and stream. This is the warm path."""

import ctypes
import os
from typing import Any

from jitgemm.kernels.arguments import ARGUMENTS, PER_CALL, operand_fields, pack_arguments
from jitgemm.planning.grid import clusters_to_launch
from jitgemm.planning.resolve import Launch
from jitgemm.runtime import driver, modules, tensor_map
from jitgemm.runtime.tensor_map import MAP_BYTES
from jitgemm.spec.errors import ArgumentError
from jitgemm.spec.matrix import Operands

_MAP_ALIGNMENT = 128
_pack_per_call = PER_CALL.pack_into


def pdl_enabled() -> bool:
    value = os.environ.get("JITGEMM_PDL", "").strip().lower()
    if value not in ("", "1", "on", "true", "yes", "0", "off", "false", "no"):
        raise ArgumentError(f"JITGEMM_PDL must be 0 or 1, not {value!r}")
    return value not in ("0", "off", "false", "no")


class _Frame:
    """The struct that one launch takes as its parameter: the tensor maps, then `Arguments`."""

    __slots__ = (
        "a",
        "arguments",
        "b",
        "config",
        "maps_a",
        "maps_b",
        "maps_out",
        "out",
        "parameters",
        "pointers",
        "stream",
    )

    def __init__(self, launcher: "Launcher", a: int, b: int, out: int) -> None:
        specs = launcher.kernel.tensor_maps
        maps_bytes = len(specs) * MAP_BYTES
        memory = ctypes.create_string_buffer(maps_bytes + ARGUMENTS.size + 2 * _MAP_ALIGNMENT)  # padded at both ends
        padding = -ctypes.addressof(memory) % _MAP_ALIGNMENT
        start = ctypes.addressof(memory) + padding
        self.arguments = memoryview(memory).cast("B")[padding + maps_bytes :][: ARGUMENTS.size]
        self.arguments[:] = launcher.arguments

        self.a, self.b, self.out = a, b, out
        maps: dict[str, list[Any]] = {"a": [], "b": [], "out": []}
        for spec, place in zip(specs, range(start, start + maps_bytes, MAP_BYTES), strict=True):
            if encoded := tensor_map.encode(
                spec, getattr(launcher.operands, spec.operand), getattr(self, spec.operand)
            ):
                ctypes.memmove(place, encoded, MAP_BYTES)
                maps[spec.operand].append(driver.api().CUtensorMap(_ptr=place))
        self.maps_a, self.maps_b, self.maps_out = maps.values()

        self.pointers = (ctypes.c_void_p * 1)(start)
        self.parameters = ctypes.addressof(self.pointers)
        self.config = modules.launch_config(launcher.kernel, launcher.clusters, launcher.overlaps)
        self.stream = 0


class Launcher:
    def __init__(self, launch: Launch, operands: Operands, device: int, sm_trace: int = 0) -> None:
        kernel, schedule = launch.kernel, launch.schedule
        # Under a cap, an overlapping neighbour would take the SMs that were meant to stay free.
        self.overlaps = launch.sm_cap is None and pdl_enabled() and driver.device(device).target.capability >= 90
        self.kernel, self.operands, self.device = kernel, operands, device
        self._function, resident_clusters = modules.load(kernel, device)
        self.clusters = clusters_to_launch(launch.units, resident_clusters, kernel.cluster_size, launch.sm_cap)
        a, b = operands.a, operands.b
        self.arguments = pack_arguments(
            operand_fields(operands)
            | schedule.fields()
            | {
                "a_read_once": schedule.columns == 1 and (a.batch == 1 or a.batch_stride != 0),
                "b_read_once": schedule.rows == 1 and (b.batch == 1 or b.batch_stride != 0),
                "constant_b": launch.constant_b,
                "overlap_next": self.overlaps,
                "sm_trace": sm_trace,
            }
        )
        # The launch releases the GIL, so each call in flight takes a frame of its own from this pool.
        self._frames: list[_Frame] = []
        cuda = driver.api()
        self._current_device = cuda.cuCtxGetDevice
        self._replace_address = cuda.cuTensorMapReplaceAddress
        self._launch = cuda.cuLaunchKernelEx

    def launch(
        self, a: int, b: int, out: int, c: int, bias: int, workspace: int, alpha: float, beta: float, stream: int
    ) -> None:
        status, device = self._current_device()
        if status or int(device) != self.device:
            with driver.on_device(self.device):
                return self.launch(a, b, out, c, bias, workspace, alpha, beta, stream)
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = _Frame(self, a, b, out)

        # Written out, since a helper would cost as much as the driver calls do. A frame that fails is dropped.
        replace = self._replace_address
        if a != frame.a:
            frame.a = a
            for each in frame.maps_a:
                status = status or replace(each, a)[0]
        if b != frame.b:
            frame.b = b
            for each in frame.maps_b:
                status = status or replace(each, b)[0]
        if out != frame.out:
            frame.out = out
            for each in frame.maps_out:
                status = status or replace(each, out)[0]
        if status:
            raise driver.failure("cuTensorMapReplaceAddress", status)
        _pack_per_call(frame.arguments, 0, a, b, out, c, bias, workspace, alpha, beta)
        if stream != frame.stream:
            frame.config.hStream = frame.stream = stream

        (status,) = self._launch(frame.config, self._function, frame.parameters, 0)
        if status:
            raise driver.failure("cuLaunchKernelEx", status)
        self._frames.append(frame)
        return None
