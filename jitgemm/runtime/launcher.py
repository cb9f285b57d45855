"""One launch with everything settled but its addresses, scalars and stream. This is the warm path."""

import ctypes
import os

from jitgemm.kernels.arguments import ARGUMENTS, PER_CALL, operand_fields, pack_arguments
from jitgemm.planning.grid import clusters_to_launch
from jitgemm.planning.resolve import Launch
from jitgemm.runtime import driver, modules, tensor_map
from jitgemm.runtime.tensor_map import MAP_BYTES
from jitgemm.spec.errors import ArgumentError
from jitgemm.spec.matrix import Operands

_MAP_ALIGNMENT = 128
_ARGUMENTS_OFFSET = 3 * MAP_BYTES


def pdl_enabled() -> bool:
    value = os.environ.get("JITGEMM_PDL", "").strip().lower()
    if value not in ("", "1", "on", "true", "yes", "0", "off", "false", "no"):
        raise ArgumentError(f"JITGEMM_PDL must be 0 or 1, not {value!r}")
    return value not in ("0", "off", "false", "no")


class _Frame:
    """The memory that one launch reads its parameters from: the maps of a, b and out, then `Arguments`."""

    __slots__ = ("a", "b", "buffer", "config", "map_a", "map_b", "map_out", "out", "parameters", "pointers", "stream")

    def __init__(self, launcher: "Launcher", a: int, b: int, out: int) -> None:
        size = _ARGUMENTS_OFFSET + ARGUMENTS.size
        memory = ctypes.create_string_buffer(size + _MAP_ALIGNMENT)
        padding = -ctypes.addressof(memory) % _MAP_ALIGNMENT
        start = ctypes.addressof(memory) + padding
        self.buffer = memoryview(memory).cast("B")[padding : padding + size]
        self.buffer[_ARGUMENTS_OFFSET:] = launcher.arguments

        maps = []
        for index, address in enumerate((a, b, out)):
            spec, matrix = launcher.kernel.tensor_maps[index], launcher.operands[index]
            # With K = 0 nothing is loaded, and there is nothing to describe.
            if spec and matrix and matrix.rows and matrix.columns:
                self.buffer[index * MAP_BYTES : (index + 1) * MAP_BYTES] = tensor_map.encode(spec, matrix, address)
                maps.append(driver.api().CUtensorMap(_ptr=start + index * MAP_BYTES))
            else:
                maps.append(None)
        self.map_a, self.map_b, self.map_out = maps
        self.a, self.b, self.out = a, b, out

        self.pointers = (ctypes.c_void_p * 4)(*range(start, start + _ARGUMENTS_OFFSET + 1, MAP_BYTES))
        self.parameters = ctypes.addressof(self.pointers)
        self.config = modules.launch_config(launcher.kernel, launcher.clusters, launcher.overlaps)
        self.stream = 0


class Launcher:
    def __init__(self, launch: Launch, operands: Operands, device: int, sm_trace: int = 0, **tweaks) -> None:
        kernel, schedule = launch.kernel, launch.schedule
        # Under a cap, an overlapping neighbour would take the SMs that were meant to stay free.
        self.overlaps = launch.sm_cap is None and pdl_enabled()
        self.kernel, self.operands, self.device = kernel, operands, device
        self._function, resident_clusters = modules.load(kernel, device)
        self.clusters = clusters_to_launch(schedule.tiles, resident_clusters, kernel.cluster_size, launch.sm_cap)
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
            | tweaks
        )
        # The launch releases the GIL, so each call in flight takes a frame of its own from this pool.
        self._frames: list[_Frame] = []
        cuda = driver.api()
        self._current_device = cuda.cuCtxGetDevice
        self._replace_address = cuda.cuTensorMapReplaceAddress
        self._launch = cuda.cuLaunchKernelEx

    def launch(self, a: int, b: int, out: int, c: int, bias: int, alpha: float, beta: float, stream: int) -> None:
        status, device = self._current_device()
        if status or int(device) != self.device:
            with driver.on_device(self.device):
                return self.launch(a, b, out, c, bias, alpha, beta, stream)
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = _Frame(self, a, b, out)

        replace = self._replace_address
        if (
            (a != frame.a and frame.map_a is not None and (status := replace(frame.map_a, a)[0]))
            or (b != frame.b and frame.map_b is not None and (status := replace(frame.map_b, b)[0]))
            or (out != frame.out and frame.map_out is not None and (status := replace(frame.map_out, out)[0]))
        ):
            raise driver.failure("cuTensorMapReplaceAddress", status)
        frame.a, frame.b, frame.out = a, b, out
        PER_CALL.pack_into(frame.buffer, _ARGUMENTS_OFFSET, out, c, bias, alpha, beta)
        if stream != frame.stream:
            frame.config.hStream = frame.stream = stream

        (status,) = self._launch(frame.config, self._function, frame.parameters, 0)
        if status:
            raise driver.failure("cuLaunchKernelEx", status)
        self._frames.append(frame)
        return None
