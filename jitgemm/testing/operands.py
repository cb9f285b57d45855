"""A race's operands: large, cheap to make, and with every element known to the host without a download."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from jitgemm.arrays.array import Array, allocate
from jitgemm.arrays.host import copy_to_device, copy_to_host
from jitgemm.arrays.view import packed_strides
from jitgemm.dispatch.epilogue_operands import slot_names
from jitgemm.dispatch.launcher import launcher_for
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.kernels.arguments import terms_of
from jitgemm.planning.launch import Launch
from jitgemm.spec.formats import DTYPES, SCALE_BLOCK
from jitgemm.spec.operands import EXTRAS, FULL_ALIGNMENT, OPERANDS, Images, Matrix, Operands
from jitgemm.spec.problem import Problem
from jitgemm.testing import timing
from jitgemm.testing.packed import packed_for
from jitgemm.testing.reference import Reference
from jitgemm.testing.values import NAN, Indices, Values, from_bits, normal_bits, normalisation, to_bits

# Memory repeats a block of this many elements. The prime keeps a matrix's lines apart, and the 16 aligns the copies.
_PERIOD = 16 * 65521
_COPY_ALIGNMENT = 512

# Further packed experts repeat these, whose unpacked values must fit in memory too.
_DISTINCT_EXPERTS = 3

_WRITTEN = ("out", "scale_out")
_NUMBER = 2.0  # for an epilogue's operand; whole, so that an int32 result can take it


def _copies(size: int, device: int, is_rotated: bool) -> tuple[Array, range]:
    """Memory for an operand's copies, and their addresses."""
    copies, span = timing.copies_of(size) if is_rotated else 1, size + -size % _COPY_ALIGNMENT
    memory = allocate((copies * span,), "int8", device)
    return memory, range(memory.pointer, memory.pointer + copies * span, span)


def _repeat(address: int, filled: int, size: int) -> None:
    """Doubles the first bytes until they fill `size`."""
    while filled < size:
        driver.call("cuMemcpyDtoDAsync", address + filled, address, min(filled, size - filled), LEGACY_STREAM)
        filled *= 2


class DeviceOperand:
    """A batch of matrices, packed but for the padding that aligns their lines. A convolution's `a` is its pixels."""

    def __init__(self, problem: Problem, name: str, device: int, is_rotated: bool) -> None:
        traits = problem.traits
        self.dtype, self.shape = str(traits.dtype_of(name)), (1, 1, *problem.shape_of(name))[-3:]
        if name == "a" and traits.window and problem.image:
            self.shape = 1, problem.images * prod(problem.image), traits.window.channels
        self._layout = getattr(traits, f"layout_{OPERANDS[name].batched_like}", "row")
        alignment = getattr(traits, f"align_{name}", 1)
        if name == "scale_out" or (name == "out" and problem.quantize_out):
            self._layout, alignment = problem.layout_out, 1
        if name == "scale_a":  # as servers have them, which suits every peer
            self._layout, alignment = ("col", FULL_ALIGNMENT) if problem.scaling == "block" else ("row", 1)
        self._size, (batch, rows, columns) = DTYPES[self.dtype].bytes, self.shape
        lines, length = (rows, columns) if self._layout == "row" else (columns, rows)
        pitch = length + -length % max(1, alignment // self._size)
        self.strides = (lines * pitch, pitch, 1) if self._layout == "row" else (lines * pitch, 1, pitch)

        self.memory, self.addresses = _copies(max(1, batch * lines * pitch) * self._size, device, is_rotated)

    @property
    def matrix(self) -> Matrix:
        strides = (stride * (extent > 1) for extent, stride in zip(self.shape, self.strides, strict=True))
        return Matrix(self.dtype, *self.shape, *strides)

    def fill(self, block: Values) -> None:
        """Uploads these bits, and doubles them until they fill the memory."""
        self._block, address, size = block, self.memory.pointer, self.memory.shape[0]
        filled = min(block.nbytes, size)
        copy_to_device(address, block.view(np.uint8)[:filled])
        _repeat(address, filled, size)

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


class PackedOperand:
    """A packed `b`. Its copies all hold the same weight, and a whole batch shares an act-order one."""

    def __init__(self, problem: Problem, device: int, is_rotated: bool) -> None:
        assert problem.packing
        n, k, count = problem.n, problem.k, 1 if problem.act_order_k else problem.batch
        self.matrix = Matrix(problem.dtype, problem.batch, k, n, n * k * (count > 1), 1, k)
        plain = DeviceOperand(Problem(1, n, k, "bf16", batch=min(count, _DISTINCT_EXPERTS)), "b", device, False)
        plain.fill(to_bits(from_bits(normal_bits(problem, "b", _PERIOD), problem.dtype), "bf16"))
        values = Array(plain.memory.pointer, (plain.shape[0], n, k), "bf16", device=device)
        self._weight = packed_for(problem, values)  # kept, since the copies point to its overflow area
        self._unpacked = self._weight.unpack()

        size, distinct = problem.packing._replace(shape=(count, n, k)).nbytes, self._weight.packing.nbytes
        self.memory, self.addresses = _copies(size, device, is_rotated)
        driver.call("cuMemcpyDtoDAsync", self.memory.pointer, self._weight.storage.pointer, distinct, LEGACY_STREAM)
        _repeat(self.memory.pointer, distinct, size)
        _repeat(self.memory.pointer, self.addresses.step, self.memory.shape[0])

    def read(self, index: int, rows: Indices, columns: Indices) -> Values:
        """The unpacked values. Each column is one transfer."""
        experts, n, k = self._unpacked.shape
        lines: Values = np.empty((len(columns), rows[-1] - rows[0] + 1), np.float32)
        for line, start in zip(lines, (index % experts * n + columns) * k + rows[0], strict=True):
            copy_to_host(line, self._unpacked.pointer + int(start) * line.itemsize)
        return np.asarray(lines.T[rows - rows[0]])


class RandomOperands:
    """All work is on the default stream. The device's context must be current for as long as this is used.

    There are enough copies of the weight to outlast the L2, or with `rotates_a`, as for a convolution's images, of `a`.
    `sample` is how many matrices, rows and columns of a result are checked. `arrays` leaves a packed weight out.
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
        packed = {"b": PackedOperand(problem, device, "b" in rotated)} if problem.b_format else {}
        names = (name for name in OPERANDS if problem.traits.dtype_of(name) and name not in packed)
        self.arrays = {name: DeviceOperand(problem, name, device, name in rotated) for name in names}
        self._operands: dict[str, DeviceOperand | PackedOperand] = {**self.arrays, **packed}
        self.copies = len(self._operands[rotated[0]].addresses)
        self._workspace = allocate((max(1, workspace_bytes),), "int8", device)
        inputs = {name: array for name, array in self.arrays.items() if name not in _WRITTEN}
        for name, array in inputs.items():
            array.fill(to_bits(np.array(groups), "int32") if name == "groups" else normal_bits(problem, name, _PERIOD))
        driver.call("cuStreamSynchronize", LEGACY_STREAM)

        carrier, factor = normalisation(problem)
        self._alpha = factor if carrier == "alpha" else 1.0
        defaults, named = problem.epilogue.defaults if problem.epilogue else {}, slot_names(problem.activation)
        self._numbers = {slot: defaults.get(named[slot], _NUMBER) for slot, kind in problem.slots.items() if not kind}
        readers = {name: array.read for name, array in self._operands.items() if name not in _WRITTEN}
        # Rows that only share a block with a group's are not checked, since other libraries may skip them.
        alignment = 1 if problem.grouping == "indices" else alignment
        reference = Reference(
            problem, {**readers, **self._numbers}, alpha=self._alpha, groups=groups, alignment=alignment
        )
        self.parts, self._expected = reference.parts, reference.sample(*sample)

    def address_of(self, name: str, copy: int) -> int:
        return array.addresses[copy % len(array.addresses)] if (array := self._operands.get(name)) else 0

    def call_of(self, launches: Sequence[Launch]) -> timing.Contender:
        problem, images = self._problem, None
        matrices = Operands(**{name: array.matrix for name, array in self._operands.items()})
        if (window := problem.convolution) and problem.image:
            image, line, pixel, _ = packed_strides(problem.array_shape("a"))
            images = Images(window, (problem.images, *problem.image), (image, line, pixel))
            matrices = matrices._replace(a=Matrix(problem.dtype, 1, problem.m, problem.k, 0, 0, 1))
        launchers = [
            launcher_for(launch, matrices, self._device, images, group_alignment=self._alignment) for launch in launches
        ]

        pack = terms_of(problem.slots).pack

        def call(copy: int, stream: int) -> None:
            a, b, out = (self.address_of(name, copy) for name in ("a", "b", "out"))
            extras = [self._numbers.get(name, self.address_of(name, copy)) for name in EXTRAS]
            for launcher in launchers:
                launcher.launch(a, b, out, pack(self._workspace.pointer, self._alpha, 1.0, *extras), stream)

        return call

    def fault_in(self, call: timing.Contender, slack: float = 0) -> str | None:
        """Makes the call, and says what is wrong with its result."""
        out, scales = self.arrays["out"], self.arrays.get("scale_out")
        for memory in (out.memory, self._workspace, *([scales.memory] if scales else ())):
            driver.call("cuMemsetD8Async", memory.pointer, NAN, memory.shape[0], LEGACY_STREAM)
        call(0, 0)
        driver.call("cuStreamSynchronize", LEGACY_STREAM)
        for expected in self._expected:
            (index,), rows, columns = expected.places
            found = out.download(index, rows, columns)
            if scales:
                found = found * scales.download(index, rows, columns // SCALE_BLOCK)
            if fault := expected.fault_in(found, slack):
                return f"its result is wrong: in a sample, {fault}"
        return None
