"""Large random operands that are cheap to make, and whose every element the host knows without a download."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgemm.arrays.array import allocate
from jitgemm.arrays.host import copy_to_device, copy_to_host
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.selftest.memory import NAN, from_bits, to_bits
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import Matrix

Indices = NDArray[np.int64]
Values = NDArray[np.float64]

INTEGER_DEVIATION = 32

# Memory repeats a block of this many elements. The prime keeps a matrix's lines apart, and the 16 aligns the copies.
_PERIOD = 16 * 65521
_COPY_ALIGNMENT = 512


def laid_out(dtype: str, batch: int, rows: int, columns: int, layout: str = "row", alignment: int = 1) -> Matrix:
    """Packed, but for the padding that starts every line on a multiple of `alignment` bytes."""
    lines, length = (rows, columns) if layout == "row" else (columns, rows)
    pitch = length + -length % max(1, alignment // DTYPES[dtype].bytes)
    strides = (lines * pitch, pitch, 1) if layout == "row" else (lines * pitch, 1, pitch)
    extents = (batch, rows, columns)
    return Matrix(dtype, *extents, *(stride * (extent > 1) for extent, stride in zip(extents, strides, strict=True)))


def span_bytes(matrix: Matrix) -> int:
    last = _offsets(matrix, matrix.batch - 1, max(0, matrix.rows - 1), max(0, matrix.columns - 1))
    return int(last + 1) * DTYPES[matrix.dtype].bytes


class DeviceMatrix:
    """Memory for some copies of a matrix. All work is on the default stream, in the device's context."""

    def __init__(self, matrix: Matrix, device: int, copies: int = 1) -> None:
        self.matrix, self._size = matrix, DTYPES[matrix.dtype].bytes
        pitch = span_bytes(matrix) + -span_bytes(matrix) % _COPY_ALIGNMENT
        self._bytes = copies * pitch
        self._memory = allocate((self._bytes,), "int8", device)
        self.address = self._memory.pointer
        self.addresses = range(self.address, self.address + self._bytes, pitch)

    def poison(self) -> None:
        driver.call("cuMemsetD8Async", self.address, NAN, self._bytes, LEGACY_STREAM)

    def download(self, batch: int, rows: Indices, columns: Indices) -> Values:
        """Where the rows cross the columns. Each line that they touch is one copy."""
        offsets = _offsets(self.matrix, batch, rows[:, None], columns)
        by_columns = self.matrix.column_stride > self.matrix.row_stride > 0
        lines = []
        for wanted in offsets.T if by_columns else offsets:
            first = int(wanted.min())
            line = np.empty(int(wanted.max()) - first + 1, f"u{self._size}")
            copy_to_host(line, self.address + first * self._size)
            lines.append(line[wanted - first])
        values = from_bits(np.stack(lines), self.matrix.dtype).astype(np.float64)
        return values.T if by_columns else values


class RandomMatrix(DeviceMatrix):
    """Normally distributed, or for scales about 1. One block is uploaded, and doubled until it fills the memory."""

    def __init__(self, matrix: Matrix, device: int, seed: int, copies: int = 1, is_scale: bool = False) -> None:
        super().__init__(matrix, device, copies)
        self._block = _block(matrix.dtype, seed, is_scale)
        filled = min(self._block.nbytes, self._bytes)
        copy_to_device(self.address, self._block.view(np.uint8)[:filled])
        while filled < self._bytes:
            driver.call(
                "cuMemcpyDtoDAsync",
                self.address + filled,
                self.address,
                min(filled, self._bytes - filled),
                LEGACY_STREAM,
            )
            filled *= 2

    def values(self, batch: int, rows: Indices, columns: Indices) -> Values:
        """What `download` would give for the first copy."""
        return self.values_at(_offsets(self.matrix, batch, rows[:, None], columns))

    def values_at(self, offsets: Indices) -> Values:
        return from_bits(self._block[offsets % _PERIOD], self.matrix.dtype).astype(np.float64)


def uploaded(integers: list[int], device: int) -> DeviceMatrix:
    vector, host = DeviceMatrix(laid_out("int32", 1, 1, len(integers)), device), np.array(integers, np.int32)
    copy_to_device(vector.address, host)
    return vector


def _offsets(matrix: Matrix, batch: int, rows: Any, columns: Any) -> Any:
    return batch * matrix.batch_stride + rows * matrix.row_stride + columns * matrix.column_stride


@functools.lru_cache(maxsize=8)
def _block(dtype: str, seed: int, is_scale: bool) -> NDArray[Any]:
    generator = np.random.default_rng(seed)
    values = generator.uniform(0.5, 1.5, _PERIOD) if is_scale else generator.standard_normal(_PERIOD)
    if DTYPES[dtype].is_integer:
        values = np.clip(np.rint(values * INTEGER_DEVIATION), -128, 127)
    return to_bits(values, dtype)
