"""A race's operands: large, cheap to make, and with every element known to the host without a download."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from jitgemm.arrays.array import allocate
from jitgemm.arrays.host import copy_to_device, copy_to_host
from jitgemm.arrays.view import packed_strides
from jitgemm.dispatch.launcher import GemmLauncher
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.kernels.arguments import TERMS
from jitgemm.planning.resolve import Launch
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT, OPERANDS, Images, Matrix, Operands
from jitgemm.spec.problem import Problem
from jitgemm.testing import timing
from jitgemm.testing.reference import Reference
from jitgemm.testing.values import NAN, Indices, Values, from_bits, normal_bits, normalisation, to_bits

# Memory repeats a block of this many elements. The prime keeps a matrix's lines apart, and the 16 aligns the copies.
_PERIOD = 16 * 65521
_COPY_ALIGNMENT = 512


class DeviceOperand:
    """A batch of matrices, packed but for the padding that aligns their lines. A convolution's `a` is its pixels."""

    def __init__(self, problem: Problem, name: str, device: int, is_rotated: bool) -> None:
        traits = problem.traits
        self.dtype, self.shape = str(traits.dtype_of(name)), (1, 1, *problem.shape_of(name))[-3:]
        if name == "a" and traits.window and problem.image:
            self.shape = 1, problem.images * prod(problem.image), traits.window.channels
        self._layout = getattr(traits, f"layout_{OPERANDS[name].batched_like}", "row")
        alignment = getattr(traits, f"align_{name}", 1)
        if name == "scale_a":  # as servers have them, which suits every peer
            self._layout, alignment = ("col", FULL_ALIGNMENT) if problem.scaling == "block" else ("row", 1)
        self._size, (batch, rows, columns) = DTYPES[self.dtype].bytes, self.shape
        lines, length = (rows, columns) if self._layout == "row" else (columns, rows)
        pitch = length + -length % max(1, alignment // self._size)
        self.strides = (lines * pitch, pitch, 1) if self._layout == "row" else (lines * pitch, 1, pitch)

        span = max(1, batch * lines * pitch) * self._size
        copies, span = timing.copies_of(span) if is_rotated else 1, span + -span % _COPY_ALIGNMENT
        self.memory = allocate((copies * span,), "int8", device)
        self.addresses = range(self.memory.pointer, self.memory.pointer + copies * span, span)

    @property
    def matrix(self) -> Matrix:
        strides = (stride * (extent > 1) for extent, stride in zip(self.shape, self.strides, strict=True))
        return Matrix(self.dtype, *self.shape, *strides)

    def fill(self, block: Values) -> None:
        """Uploads these bits, and doubles them until they fill the memory."""
        self._block, address, size = block, self.memory.pointer, self.memory.shape[0]
        filled = min(block.nbytes, size)
        copy_to_device(address, block.view(np.uint8)[:filled])
        while filled < size:
            driver.call("cuMemcpyDtoDAsync", address + filled, address, min(filled, size - filled), LEGACY_STREAM)
            filled *= 2

    def read(self, index: int, rows: Indices, columns: Indices) -> Values:
        """What the first copy was filled with."""
        return from_bits(self._block[self._offsets(index, rows, columns) % len(self._block)], self.dtype)

    def download(self, index: int, rows: Indices, columns: Indices) -> Values:
        """Each line that is touched is one transfer."""
        offsets, lines = self._offsets(index, rows, columns), []
        for wanted in offsets if self._layout == "row" else offsets.T:
            line = np.empty(wanted[-1] - wanted[0] + 1, f"u{self._size}")
            copy_to_host(line, self.memory.pointer + int(wanted[0]) * self._size)
            lines.append(line[wanted - wanted[0]])
        return from_bits(np.stack(lines, axis=int(self._layout == "col")), self.dtype)

    def _offsets(self, index: int, rows: Indices, columns: Indices) -> Any:
        *_, batch_stride, row_stride, column_stride = self.matrix
        return index * batch_stride + rows[:, None] * row_stride + columns * column_stride


class RandomOperands:
    """All work is on the default stream. The device's context must be current for as long as this is used.

    There are enough copies of the weight to outlast the L2, or with `rotates_a`, as for a convolution's images, of `a`.
    `sample` is how many matrices, rows and columns of a result are checked.
    """

    def __init__(
        self,
        problem: Problem,
        device: int,
        sample: tuple[int, int, int],
        groups: Sequence[int] = (),
        alignment: int = 1,
        *,
        workspace_bytes: int = 0,
        rotates_a: bool = False,
    ) -> None:
        self._problem, self._device, self._alignment = problem, device, alignment
        rotated = ("a",) if rotates_a or problem.window else ("b", "scale_b")
        names = filter(problem.traits.dtype_of, OPERANDS)
        self.arrays = {name: DeviceOperand(problem, name, device, name in rotated) for name in names}
        self.copies = len(self.arrays[rotated[0]].addresses)
        self._workspace = allocate((max(1, workspace_bytes),), "int8", device)
        inputs = {name: array for name, array in self.arrays.items() if name != "out"}
        for name, array in inputs.items():
            array.fill(to_bits(np.array(groups), "int32") if name == "groups" else normal_bits(problem, name, _PERIOD))
        driver.call("cuStreamSynchronize", LEGACY_STREAM)

        carrier, factor = normalisation(problem)
        self._alpha = factor if carrier == "alpha" else 1.0
        readers = {name: array.read for name, array in inputs.items()}
        # Rows that only share a block with a group's are not checked, since other libraries may skip them.
        alignment = 1 if problem.grouping == "indices" else alignment
        reference = Reference(problem, readers, alpha=self._alpha, groups=groups, alignment=alignment)
        self.parts, self._expected = reference.parts, reference.sample(*sample)

    def address_of(self, name: str, copy: int) -> int:
        return array.addresses[copy % len(array.addresses)] if (array := self.arrays.get(name)) else 0

    def call_of(self, launches: Sequence[Launch]) -> timing.Contender:
        problem, images = self._problem, None
        matrices = Operands(**{name: array.matrix for name, array in self.arrays.items()})
        if (window := problem.convolution) and problem.image:
            image, line, pixel, _ = packed_strides(problem.array_shape("a"))
            images = Images(window, (problem.images, *problem.image), (image, line, pixel))
            matrices = matrices._replace(a=Matrix(problem.dtype, 1, problem.m, problem.k, 0, 0, 1))
        launchers = [
            GemmLauncher(launch, matrices, self._device, images, group_alignment=self._alignment) for launch in launches
        ]

        def call(copy: int, stream: int) -> None:
            a, b, out, *extras = (self.address_of(name, copy) for name in OPERANDS)
            for launcher in launchers:
                launcher.launch(a, b, out, TERMS.pack(self._workspace.pointer, self._alpha, 1.0, *extras), stream)

        return call

    def fault_in(self, call: timing.Contender, slack: float = 0) -> str | None:
        """Makes the call, and says what is wrong with its result."""
        out = self.arrays["out"]
        for memory in (out.memory, self._workspace):
            driver.call("cuMemsetD8Async", memory.pointer, NAN, memory.shape[0], LEGACY_STREAM)
        call(0, 0)
        driver.call("cuStreamSynchronize", LEGACY_STREAM)
        for expected in self._expected:
            (index,), rows, columns = expected.places
            if fault := expected.fault_in(out.download(index, rows, columns), slack):
                return f"its result is wrong: in a sample, {fault}"
        return None
