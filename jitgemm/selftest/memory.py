"""Operands for the self-test, with poison all round their elements. NumPy has no bf16, so all are held as bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgemm.arrays.array import Array, allocate
from jitgemm.arrays.host import copy_to_device, copy_to_host
from jitgemm.selftest.cases import Placement
from jitgemm.spec.formats import DTYPES, FP8

_GUARD_BYTES = 16 << 10

# Bytes of this make a NaN in every floating-point type, and -1 in an integer one.
NAN = 0xFF

# Round an output, where a NaN would hide a stray store of one. No exact result is made of these bytes.
UNWRITTEN = 0xA5


def to_bits(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Finite values, rounded to the nearest and ties to even. FP8 takes only values that it holds exactly."""
    if dtype in FP8:  # each is some of an fp16's bits; the division makes up for e4m3's smaller exponent bias
        half = (values / (256 if dtype == "e4m3" else 1)).astype(np.float16).view(np.uint16)
        return np.asarray(half >> 8 & 0x80 | half >> (7 if dtype == "e4m3" else 8) & 0x7F, np.uint8)
    if dtype != "bf16":
        return values.astype(DTYPES[dtype].long_name).view(f"u{DTYPES[dtype].bytes}")
    wide = values.astype(np.float32).view(np.uint32)
    bits: NDArray[Any] = ((wide + 0x7FFF + (wide >> 16 & 1)) >> 16).astype(np.uint16)
    return bits


def from_bits(bits: NDArray[Any], dtype: str) -> NDArray[Any]:
    if dtype in FP8:  # as `to_bits`, backwards, since NumPy has neither
        wide, shift, factor = bits.astype(np.uint16), *((7, 256) if dtype == "e4m3" else (8, 1))
        return ((wide & 0x80) << 8 | (wide & 0x7F) << shift).view(np.float16).astype(np.float32) * factor
    return (bits.astype(np.uint32) << 16).view(np.float32) if dtype == "bf16" else bits.view(DTYPES[dtype].long_name)


class Buffer:
    """An operand and its guard bands, in an allocation of their own and in a copy on the host."""

    def __init__(self, shape: tuple[int, int, int], dtype: str, placement: Placement, poison: int, device: int) -> None:
        self.dtype, self._size, self._strides = dtype, DTYPES[dtype].bytes, placement.strides
        # The elements that exist: one along each axis that is broadcast.
        self.stored = tuple(extent if stride else 1 for extent, stride in zip(shape, self._strides, strict=True))
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, self._strides, strict=True))
        self._start = _GUARD_BYTES + placement.offset * self._size
        self._host = np.full(self._start + span * self._size + _GUARD_BYTES, poison, np.uint8)
        self._memory = allocate(self._host.shape, "int8", device)
        self.array = Array(self._memory.pointer + self._start, shape, dtype, strides=self._strides, device=device)

    @property
    def matrix(self) -> Array:
        """The first of the batch."""
        array = self.array
        return Array(array.pointer, array.shape[1:], self.dtype, strides=array.strides[1:], device=array.device)

    @property
    def bits(self) -> NDArray[Any]:
        """The elements as they are uploaded."""
        return self._elements(self._host).copy()

    def fill(self, values: NDArray[Any]) -> None:
        self._elements(self._host)[...] = to_bits(values, self.dtype)

    def upload(self) -> None:
        copy_to_device(self._memory.pointer, self._host)

    def download(self) -> tuple[NDArray[Any], list[int]]:
        """The elements' bits, and the offsets from the first of them of all other bytes that have changed."""
        now = np.empty_like(self._host)
        copy_to_host(now, self._memory.pointer)
        bits = self._elements(now).copy()
        self._elements(now)[...] = self._elements(self._host)
        return bits, [int(at) - self._start for at in np.flatnonzero(now != self._host)]

    def _elements(self, raw: NDArray[np.uint8]) -> NDArray[Any]:
        strides = [stride * self._size for stride in self._strides]
        return np.ndarray(self.stored, f"u{self._size}", raw.data, self._start, strides)
