"""One launch with everything settled but its addresses, scalars and stream. This is the warm path."""

import os

from jitgemm.kernels.arguments import image_fields, operand_fields, pack_arguments
from jitgemm.planning.grid import clusters_to_launch
from jitgemm.planning.resolve import Launch
from jitgemm.runtime import driver, modules, streams
from jitgemm.runtime.frame import Frame
from jitgemm.spec import checks
from jitgemm.spec.errors import DriverError
from jitgemm.spec.matrix import Operands

pdl_allowed = True  # DeepGEMM's set_pdl changes it


def pdl_enabled() -> bool:
    return checks.switch("JITGEMM_PDL", os.environ.get("JITGEMM_PDL", "")) is not False and pdl_allowed


class Launcher:
    def __init__(self, launch: Launch, operands: Operands, device: int, **fields: int) -> None:
        """`fields` are further ones of the kernel's `Arguments`."""
        kernel, schedule = launch.kernel, launch.schedule
        # Under a cap, an overlapping neighbour would take the SMs that were meant to stay free.
        self.overlaps = launch.sm_cap is None and pdl_enabled() and driver.device(device).target.capability >= 90
        self.kernel, self.operands, self.device = kernel, operands, device
        self._function, self._units, self._sm_cap = modules.load(kernel, device), launch.units, launch.sm_cap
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
            }
            | fields
        )
        # The launch releases the GIL, so each call in flight takes a frame of its own from this pool.
        self._frames: list[Frame] = []

    def launch(self, a: int, b: int, out: int, terms: bytes, stream: int) -> None:
        """`terms` are packed by `arguments.TERMS`."""
        try:
            frame = self._frames.pop()
        except IndexError:
            with driver.on_device(self.device):
                config = modules.launch_config(self.kernel, 1, self.overlaps)
                frame = Frame(self.kernel, self._function, config, self.arguments, self.operands, a, b, out)

        frame.read_context()
        if (stream != frame.stream or frame.thread_context.value != frame.context) and not self._aim(frame, stream):
            self._frames.append(frame)
            with driver.on_device(self.device):
                driver.call("cuCtxGetDevice")  # raises if the context is dead, where trying again would never end
                return self.launch(a, b, out, terms, stream)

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

        status = frame.launch()
        if frame.is_reusable:
            self._frames.append(frame)
        if status:
            raise driver.failure("cuLaunchKernelEx", driver.api().CUresult(status))
        return None

    def _aim(self, frame: Frame, stream: int) -> bool:
        """Sets the stream, and a grid that suits its context. False if the thread is not on the kernel's device."""
        status, device = driver.api().cuCtxGetDevice()
        if status or int(device) != self.device:
            return False
        if not (resident := modules.resident_clusters(self.kernel, streams.context_of(stream), self.device)):
            raise DriverError(
                f"there is no room for one cluster of {self.kernel.name}; choose a smaller cluster or split_k"
            )
        size = self.kernel.cluster_size
        frame.config.gridDimX = clusters_to_launch(self._units, resident, size, self._sm_cap) * size
        frame.config.hStream = frame.stream = stream
        frame.context = frame.thread_context.value
        return True
