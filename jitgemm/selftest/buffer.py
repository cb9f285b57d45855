"""An array between guard bands, which show whether a kernel wrote outside it."""

import numpy as np

from jitgemm.arrays.array import Array, allocate
from jitgemm.arrays.host import copy_to_device, copy_to_host
from jitgemm.selftest.cases import Placement
from jitgemm.spec.formats import DTYPES, Shape
from jitgemm.testing.values import Values, from_bits, to_bits

_GUARD_BYTES = 16 << 10

# Round an output, where a NaN would hide a stray store of one. No exact result is made of these bytes.
UNWRITTEN = 0xA5

VECTOR = Placement(0, (1,))


class Buffer:
    """An operand and its guard bands, in an allocation of their own and in a copy on the host."""

    def __init__(self, shape: Shape, dtype: str, placement: Placement, poison: int, device: int) -> None:
        self._dtype, self._size, self._strides = dtype, DTYPES[dtype].bytes, placement.strides[-len(shape) :]
        # The elements that exist: one along each axis that is broadcast.
        self.stored = tuple(extent if stride else 1 for extent, stride in zip(shape, self._strides, strict=True))
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, self._strides, strict=True))
        self._start = _GUARD_BYTES + placement.offset * self._size
        self._host = np.full(self._start + span * self._size + _GUARD_BYTES, poison, np.uint8)
        self._memory = allocate(self._host.shape, "int8", device)
        self.array = Array(self._memory.pointer + self._start, shape, dtype, strides=self._strides, device=device)

    @property
    def values(self) -> Values:
        return from_bits(self._elements(self._host), self._dtype)

    def fill(self, values: Values) -> None:
        self._elements(self._host)[...] = to_bits(values, self._dtype)

    def upload(self) -> Array:
        copy_to_device(self._memory.pointer, self._host)
        return self.array

    def download(self, name: str) -> str | None:
        """Brings `values` up to date, and says whether any other bytes have changed."""
        before, self._host = self._host, np.empty_like(self._host)
        copy_to_host(self._host, self._memory.pointer)
        self._elements(before)[...] = self._elements(self._host)
        if not len(strays := np.flatnonzero(before != self._host) - self._start):
            return None
        return f"{len(strays):,} bytes outside {name} were written, the first at {strays[0]:+,} from its address"

    def _elements(self, raw: Values) -> Values:
        strides = [stride * self._size for stride in self._strides]
        return np.ndarray(self.stored, f"u{self._size}", raw.data, self._start, strides)
