"""What a call needs to know about an array."""

import math
import types
from typing import Any, NamedTuple

import numpy as np

from jitgemm.errors import ArgumentError
from jitgemm.spec.formats import DTYPES, dtype_name

# (shape, strides or None if packed, dtype as its library has it, device, address % 16, flags)
# The warm path builds and hashes one for each operand, so it is a plain tuple of whatever is cheapest to get.
Signature = tuple[Any, Any, Any, int, int, int]

FROM_TORCH = 1
BYTE_STRIDES = 2
READ_ONLY = 4
FOREIGN = 8  # its library does not know the stream that the call runs on

HOST = -1


class View(NamedTuple):
    """A checked signature. Strides count elements."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: int = HOST
    address_offset: int = 0
    flags: int = 0

    def __str__(self) -> str:
        return f"{self.name} has shape {list(self.shape)} and strides {list(self.strides)}"


def view_of(name: str, signature: Signature) -> View:
    shape, strides, dtype, device, address_offset, flags = signature
    dtype = dtype_name(f"the dtype of {name}", dtype)
    size = DTYPES[dtype].bytes
    if strides is None:
        strides = packed_strides(shape)
    elif flags & BYTE_STRIDES:
        if any(stride % size for stride in strides):
            raise ArgumentError(f"{name} has strides of {list(strides)} bytes, which split its {size}-byte elements")
        strides = [stride // size for stride in strides]
    if address_offset % size:
        raise ArgumentError(f"the address of {name} is not a multiple of its {size}-byte elements")
    return View(name, tuple(shape), tuple(strides), dtype, device, address_offset, flags)


def packed_bytes(name: str, signature: Signature) -> int:
    """The size of a contiguous array, which may also be of plain bytes."""
    shape, strides, dtype, *rest = signature
    view = view_of(name, (shape, strides, "int8" if str(dtype).endswith(("uint8", "u1")) else dtype, *rest))  # type: ignore[arg-type]
    if any(e > 1 and s != p for e, s, p in zip(view.shape, view.strides, packed_strides(view.shape), strict=True)):
        raise ArgumentError(f"{name} must be contiguous, but {view}")
    return math.prod(view.shape) * DTYPES[view.dtype].bytes


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(1, extent)
    return tuple(reversed(strides))


def numpy_stand_in(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, owner: Any = None
) -> Any:
    """A NumPy array over GPU addresses, for NumPy's bookkeeping. Reading an element would crash the process."""
    size = DTYPES[dtype].bytes
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "strides": tuple(stride * size for stride in strides),
        "typestr": f"<i{size}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))
