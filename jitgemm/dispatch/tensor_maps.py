"""Describes a GEMM's operands to TMA."""

from typing import Any

from jitgemm.jit import tensor_map
from jitgemm.kernels.family import TensorMapSpec
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import Images, Matrix


def of_operand(spec: TensorMapSpec, matrix: Matrix, images: Images | None, address: int) -> bytes | None:
    if images and spec.operand == "a":
        return _encode_windows(spec, matrix, images, address)
    if images and spec.operand == "b":  # each tap is a matrix of the batch, so that no box overhangs into the next
        window = images.window
        matrix = matrix._replace(batch=window.taps, rows=window.channels, batch_stride=window.channels)
    return _encode_matrix(spec, matrix, address)


def _encode_matrix(spec: TensorMapSpec, matrix: Matrix, address: int) -> bytes | None:
    """A map over (along a line, line, batch), so that no box overhangs into the next matrix of a batch.

    None if the kernel will not use this map.
    """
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
    return tensor_map.encode("Tiled", size, address, extents, strides, [box], **_moved_as(spec))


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
    steps = [1, *window.stride[::-1], 1]
    box = [first[::-1], last[::-1], spec.line_bytes // size, box_lines]
    return tensor_map.encode("Im2col", size, address, extents, strides, box, steps=steps, **_moved_as(spec))


def _moved_as(spec: TensorMapSpec) -> dict[str, Any]:
    # wgmma would truncate fp32 to tf32, which biases the sum. TMA rounds it on the way in.
    swizzle = 0 if spec.line_bytes == 16 else spec.line_bytes
    return {"swizzle": swizzle, "l2_fetch_bytes": spec.l2_fetch_bytes, "rounds_to_tf32": spec.rounds_to_tf32}
