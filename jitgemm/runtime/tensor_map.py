"""Describes an operand to TMA."""

import ctypes
from typing import Any

from jitgemm.kernels.family import TensorMapSpec, ceil_div
from jitgemm.runtime import driver
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.matrix import Images, Matrix, Operands

MAP_BYTES = 128

# Drivers up to CUDA 13.1 set bit 21 of a map's second word even for a tensor too small for it, and Blackwell can fault.
_SMALL_TENSOR_BYTES, _SMALL_TENSOR_BIT = 128 * 1024, 64 + 21


def of_operand(spec: TensorMapSpec, operands: Operands, address: int) -> bytes | None:
    matrix, images = getattr(operands, spec.operand), operands.images
    if images and spec.operand == "a":
        return _encode_windows(spec, matrix, images, address)
    if images and spec.operand == "b":  # each tap is a matrix of the batch, so that no box overhangs into the next
        window = images.window
        matrix = matrix._replace(batch=window.taps, rows=window.channels, batch_stride=window.channels)
    return encode(spec, matrix, address)


def encode(spec: TensorMapSpec, matrix: Matrix, address: int) -> bytes | None:
    """A map over (along a line, line, batch), so that no box overhangs into the next matrix of a batch.

    None if the kernel will not use this map.
    """
    cuda = driver.api()
    size = DTYPES[matrix.dtype].bytes
    length, lines, line_stride = matrix.lines(spec.layout)
    box_lines = spec.box_lines_for(lines)
    if not (box_lines and length and lines):
        return None
    batch = matrix.batch if matrix.batch_stride else 1
    # A dimension of size 1 never uses its stride, but must have a valid one.
    spare_stride = ceil_div(length * size, 16) * 16
    strides = [line_stride * size if lines > 1 else spare_stride, matrix.batch_stride * size or spare_stride]
    extents, box = [length, lines, batch], [spec.line_bytes // size, box_lines, 1]
    if run := spec.gate_run:  # the lines become (line of a run, half, run)
        extents[1:2], box[1:2] = (run, 2, lines // (2 * run)), (run, 2, box_lines // (2 * run))
        strides[1:1] = strides[0] * (lines // 2), strides[0] * run
    return _encoded("Tiled", spec, size, address, extents, strides, [[cuda.cuuint32_t(x) for x in box]], [1] * len(box))


def _encode_windows(spec: TensorMapSpec, matrix: Matrix, images: Images, address: int) -> bytes | None:
    """A map over (channel, x, y, image), whose boxes are one tap of each of a run of windows."""
    if not (box_lines := spec.box_lines_for(matrix.rows)):
        return None
    window, size = images.window, DTYPES[matrix.dtype].bytes
    # The first taps of the windows lie between these, which are counted from the image's own corners.
    first = [-padding for padding in window.padding]
    last = [padding - (span - 1) for padding, span in zip(window.padding, window.span, strict=True)]
    extents = [window.channels, *images.shape[::-1]]
    strides = [stride * size for stride in images.strides[::-1]]
    box = [first[::-1], last[::-1], spec.line_bytes // size, box_lines]
    return _encoded("Im2col", spec, size, address, extents, strides, box, [1, *window.stride[::-1], 1])


def _encoded(
    mode: str, spec: TensorMapSpec, size: int, address: int,
    extents: list[int], strides: list[int], box: list[Any], steps: list[int],
) -> bytes:  # fmt: skip
    cuda = driver.api()
    swizzle = "NONE" if spec.line_bytes == 16 else f"{spec.line_bytes}B"
    # wgmma would truncate fp32 to tf32, which biases the sum. TMA rounds it on the way in.
    element = "TFLOAT32" if spec.rounds_to_tf32 else f"UINT{8 * size}"
    tensor_map = driver.call(
        f"cuTensorMapEncode{mode}",
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(extents),
        address,
        [cuda.cuuint64_t(extent) for extent in extents],
        [cuda.cuuint64_t(stride) for stride in strides],
        *box,
        [cuda.cuuint32_t(step) for step in steps],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{spec.l2_fetch_bytes}B"),
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which means zeros
    )
    encoded = bytearray(ctypes.string_at(tensor_map.getPtr(), MAP_BYTES))
    span = extents[0] * size + sum((extent - 1) * stride for extent, stride in zip(extents[1:], strides, strict=True))
    if span < _SMALL_TENSOR_BYTES and _faults_on_small_tensors():
        encoded[_SMALL_TENSOR_BIT // 8] &= ~(1 << _SMALL_TENSOR_BIT % 8)
    return bytes(encoded)


def _faults_on_small_tensors() -> bool:
    return driver.cuda_version() <= (13, 1) and driver.device(driver.current_device()).target.capability >= 100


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
