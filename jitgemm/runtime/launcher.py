"""One launch with everything settled but its addresses, scalars and stream. This is the warm path."""

import os

from jitgemm.kernels.arguments import operand_fields, pack_arguments
from jitgemm.planning.grid import clusters_to_launch
from jitgemm.planning.resolve import Launch
from jitgemm.runtime import driver, modules
from jitgemm.runtime.frame import Frame
from jitgemm.spec.errors import ArgumentError
from jitgemm.spec.matrix import Operands

pdl_allowed = True  # DeepGEMM's set_pdl changes it


def pdl_enabled() -> bool:
    value = os.environ.get("JITGEMM_PDL", "").strip().lower()
    if value not in ("", "1", "on", "true", "yes", "0", "off", "false", "no"):
        raise ArgumentError(f"JITGEMM_PDL must be 0 or 1, not {value!r}")
    return pdl_allowed and value not in ("0", "off", "false", "no")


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
        self._frames: list[Frame] = []
        self._current_device = driver.api().cuCtxGetDevice

    def launch(self, a: int, b: int, out: int, terms: bytes, stream: int) -> None:
        """`terms` are packed by `arguments.TERMS`."""
        status, device = self._current_device()
        if status or int(device) != self.device:
            with driver.on_device(self.device):
                return self.launch(a, b, out, terms, stream)
        try:
            frame = self._frames.pop()
        except IndexError:
            config = modules.launch_config(self.kernel, self.clusters, self.overlaps)
            frame = Frame(self.kernel, self._function, config, self.arguments, self.operands, a, b, out)

        # Written out, since a loop would cost several times as much.
        words = frame.words
        a0, a1, a2, b0, b1, b2, out0, out1 = frame.places
        words[a0] = words[a1] = words[a2] = a
        words[b0] = words[b1] = words[b2] = b
        words[out0] = words[out1] = out
        if terms is not frame.terms:
            frame.terms_memory[:] = frame.terms = terms
        if stream != frame.stream:
            frame.config.hStream = frame.stream = stream

        if status := frame.launch():
            raise driver.failure("cuLaunchKernelEx", driver.api().CUresult(status))
        if frame.is_reusable:
            self._frames.append(frame)
        return None
