"""One launch with everything settled but its addresses, scalars and stream. This is the warm path."""

import os

from jitgemm.kernels.arguments import image_fields, operand_fields, pack_arguments
from jitgemm.planning.grid import clusters_to_launch
from jitgemm.planning.resolve import Launch
from jitgemm.runtime import driver, modules
from jitgemm.runtime.frame import Frame
from jitgemm.spec import checks
from jitgemm.spec.matrix import Operands

pdl_allowed = True  # DeepGEMM's set_pdl changes it


def pdl_enabled() -> bool:
    return checks.switch("JITGEMM_PDL", os.environ.get("JITGEMM_PDL", "")) is not False and pdl_allowed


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
            | (image_fields(operands.images, kernel.patch) if operands.images else {})
            | schedule.fields()
            | {
                "a_read_once": schedule.columns == 1 and (a.batch == 1 or a.batch_stride != 0),
                "b_read_once": schedule.rows == 1 and (b.batch == 1 or b.batch_stride != 0),
                "constant_b": launch.constant_b,
                "overlap_next": self.overlaps and launch.hands_over,
                "max_utilization": (launch.max_utilization or 0) % 100,
                "sm_trace": sm_trace,
            }
        )
        # The launch releases the GIL, so each call in flight takes a frame of its own from this pool.
        self._frames: list[Frame] = []
        self._current_device = driver.api().cuCtxGetDevice
        self._has_other_devices = driver.call("cuDeviceGetCount") > 1

    def launch(self, a: int, b: int, out: int, terms: bytes, stream: int) -> None:
        """`terms` are packed by `arguments.TERMS`."""
        # With one GPU, a thread is either on it or has no context, which the launch itself reports.
        if self._has_other_devices and not self._is_on_device():
            return self._launch_on_device(a, b, out, terms, stream)
        try:
            frame = self._frames.pop()
        except IndexError:
            with driver.on_device(self.device):
                config = modules.launch_config(self.kernel, self.clusters, self.overlaps)
                frame = Frame(self.kernel, self._function, config, self.arguments, self.operands, a, b, out)

        words = frame.words
        of_a, of_b, of_out, out_pointer = frame.places
        words[of_a] = a
        words[of_b] = b
        words[of_out] = words[out_pointer] = out
        if frame.more_places:
            for word, operand in frame.more_places:
                words[word] = (a, b, out)[operand]
        if terms is not frame.terms:
            frame.terms_memory[:] = frame.terms = terms
        if stream != frame.stream:
            frame.config.hStream = frame.stream = stream

        status = frame.launch()
        if frame.is_reusable:
            self._frames.append(frame)
        if status:
            if not self._is_on_device():
                return self._launch_on_device(a, b, out, terms, stream)
            raise driver.failure("cuLaunchKernelEx", driver.api().CUresult(status))
        return None

    def _is_on_device(self) -> bool:
        status, device = self._current_device()
        return not status and int(device) == self.device

    def _launch_on_device(self, a: int, b: int, out: int, terms: bytes, stream: int) -> None:
        with driver.on_device(self.device):
            driver.call("cuCtxGetDevice")  # raises if the context is dead, where trying again would never end
            self.launch(a, b, out, terms, stream)
