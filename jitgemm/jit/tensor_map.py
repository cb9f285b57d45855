"""Describes an array to TMA."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitgemm.arrays.view import View
from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver
from jitgemm.spec import checks
from jitgemm.spec.formats import DTYPES
from jitgemm.text import shown

MAP_BYTES = 128

# Drivers up to CUDA 13.1 set bit 21 of a map's second word even for a tensor too small for it, and Blackwell can fault.
_SMALL_TENSOR_BYTES, _SMALL_TENSOR_BIT = 128 * 1024, 64 + 21


@dataclass(frozen=True)
class TensorMap:
    """An argument of `Program.launch` that describes `array` to TMA, for a parameter of the type CUtensorMap.

    `box` is the shape that one copy moves, in the array's own order of dimensions; the kernel gives coordinates
    innermost first. `swizzle` is 32, 64 or 128 bytes, or 0. What lies outside the array is read as zeros.
    `read_only` promises that the kernel only loads through the map.
    """

    array: Any
    box: Sequence[int]
    swizzle: int = 0
    read_only: bool = False

    def encode(self, view: View, address: int) -> bytes:
        rank, size = len(view.shape), DTYPES[view.dtype].bytes
        strides = [stride * size for stride in view.strides]
        if not 1 <= rank <= 5 or 0 in view.shape or strides[-1] != size or address % 16:
            raise ArgumentError(f"TMA needs 1 to 5 dimensions, the last contiguous and aligned to 16 bytes, but {view}")
        if any(stride % 16 or stride < 0 for stride in strides[:-1]):
            raise ArgumentError(f"TMA needs strides that are multiples of 16 bytes, but {view}; pad its rows")
        box = checks.integers("box", self.box, "VWXYZ"[-rank:], 256)
        if self.swizzle not in (0, 32, 64, 128):
            raise ArgumentError(f"swizzle must be 0, 32, 64 or 128 bytes, not {shown(self.swizzle)}")
        if (line := box[-1] * size) % 16 or line > (self.swizzle or line):
            raise ArgumentError(f"a box's rows must be a multiple of 16 bytes, and within the swizzle, not {line}")
        return encode("Tiled", size, address, view.shape[::-1], strides[-2::-1], [box[::-1]], self.swizzle)


def encode(
    mode: str, size: int, address: int, extents: Sequence[int], strides: Sequence[int], box: list[Any], swizzle: int,
    steps: Sequence[int] = (), l2_fetch_bytes: int = 128, rounds_to_tf32: bool = False,
) -> bytes:  # fmt: skip
    """`mode` is "Tiled" or "Im2col", and `box` holds that mode's own arguments. Dimensions go innermost first."""
    cuda = driver.api()
    element = "TFLOAT32" if rounds_to_tf32 else f"UINT{8 * size}"
    tensor_map = driver.call(
        f"cuTensorMapEncode{mode}",
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(extents),
        address,
        [cuda.cuuint64_t(extent) for extent in extents],
        [cuda.cuuint64_t(stride) for stride in strides],
        *([[cuda.cuuint32_t(extent) for extent in box[0]]] if mode == "Tiled" else box),
        [cuda.cuuint32_t(step) for step in steps or [1] * len(extents)],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(
            cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B" if swizzle else "CU_TENSOR_MAP_SWIZZLE_NONE"
        ),
        getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{l2_fetch_bytes}B"),
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which means zeros
    )
    encoded = bytearray(ctypes.string_at(tensor_map.getPtr(), MAP_BYTES))
    span = extents[0] * size + sum((extent - 1) * stride for extent, stride in zip(extents[1:], strides, strict=True))
    if span < _SMALL_TENSOR_BYTES and _faults_on_small_tensors():
        encoded[_SMALL_TENSOR_BIT // 8] &= ~(1 << _SMALL_TENSOR_BIT % 8)
    return bytes(encoded)


def _faults_on_small_tensors() -> bool:
    return driver.cuda_version() <= (13, 1) and driver.current_target().capability >= 100


def starts_with_its_address(encoded: bytes, address: int) -> bool:
    """Whether moving the map is a store to its first word, which is far cheaper than asking the driver to.

    The format is not documented, so the driver is asked once for each map, and the two results are compared.
    """
    elsewhere = address ^ 0x7F_FFFF_FFF0
    memory = ctypes.create_string_buffer(2 * MAP_BYTES)
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % MAP_BYTES
    ctypes.memmove(start, encoded, MAP_BYTES)
    (status,) = driver.api().cuTensorMapReplaceAddress(driver.api().CUtensorMap(_ptr=start), elsewhere)
    moved = ctypes.string_at(start, MAP_BYTES)
    return not status and (encoded, moved) == tuple(x.to_bytes(8, "little") + encoded[8:] for x in (address, elsewhere))
