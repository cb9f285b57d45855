"""What a GEMM's kernel computes, in NumPy.

It decodes its parameters as a kernel would, so a wrong address, stride or flag shows as a wrong number.
"""

import ctypes
import math
import struct
import types

import numpy as np

from jitgemm.arrays.host import numpy_dtype
from jitgemm.kernels import arguments
from jitgemm.spec import formats
from jitgemm.spec.epilogues import epilogue_of, is_gated
from jitgemm.spec.expression import values_of
from jitgemm.spec.operand_kinds import kinds_in
from jitgemm.testing.groups import groups_of
from jitgemm.testing.intervals import NUMPY
from jitgemm.testing.quantised import magnitudes, quantised

DTYPES = {name: numpy_dtype(name) for name in formats.DTYPES}
MAP = struct.Struct("6Q")  # address, three extents, two strides
IM2COL_MAP = struct.Struct("8Q6q")  # address, four extents, three strides, two corners, two steps

# Written here on their own, so that they check the package's table of epilogues.
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x * 0.5**0.5) / 2,
    "gelu_tanh": lambda x: x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "swiglu": lambda x: ACTIVATIONS["silu"](np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
    "geglu": lambda x: ACTIVATIONS["gelu"](np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
    "geglu_tanh": lambda x: ACTIVATIONS["gelu_tanh"](np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
}


def read_arguments(address, declared):
    packing = arguments.struct_of(layout := tuple(arguments.Field(*field) for field in declared))
    values = iter(packing.unpack(ctypes.string_at(address, packing.size)))
    fields = {f.name: [next(values) for _ in range(3 if f.type == "Divisor" else 1)][0] for f in layout}  # noqa: RUF015
    return types.SimpleNamespace(**fields)


def strided(address, shape, byte_strides, dtype):
    dtype = DTYPES[dtype]
    interface = {"version": 3, "data": (address, False), "shape": tuple(shape), "strides": tuple(byte_strides)}
    bits = np.asarray(types.SimpleNamespace(__array_interface__=interface | {"typestr": f"<u{dtype.itemsize}"}))
    return bits.view(dtype)


def emulate(kernel, maps, fields):
    m, n, k = (getattr(fields, f"dynamic_{x}") if getattr(kernel, x) is None else getattr(kernel, x) for x in "mnk")

    def through_map(addresses, layout, dtype, index):
        # An operand's maps differ only in their boxes, and one that is not needed is blank.
        (described,) = {MAP.unpack(ctypes.string_at(address, MAP.size)) for address in addresses} - {(0,) * 6}
        pointer, length, lines, count, line_stride, batch_stride = described
        array = strided(pointer, (count, lines, length), (batch_stride, line_stride, DTYPES[dtype].itemsize), dtype)
        return array[index] if layout == "row" else array[index].T

    def through_pointer(name, dtype, group, **extents):
        size = DTYPES[dtype].itemsize
        address = getattr(fields, name) + group * getattr(fields, f"{name}_stride_batch") * size
        return strided(
            address, extents.values(), [getattr(fields, f"{name}_stride_{x}") * size for x in extents], dtype
        )

    def inputs(group):
        if kernel.routing == "gate_up":
            of_b = maps and through_map(maps[2:4], kernel.layout_b, kernel.b_dtype, group * bool(fields.b_stride_batch))
            return fields.gathered, of_b if maps else through_pointer("b", kernel.b_dtype, group, k=k, n=n)
        if kernel.window and maps:
            taps = [through_map(maps[2:4], "col", kernel.dtype, tap) for tap in range(math.prod(kernel.window[1]))]
            return windows_through_map(kernel, maps[0:2])[:m], np.concatenate(taps)
        if kernel.window:
            return windows_through_pointer(kernel, fields, m), through_pointer("b", kernel.dtype, 0, k=k, n=n)
        if not maps:
            return through_pointer("a", kernel.dtype, group, m=m, k=k), through_pointer(
                "b", kernel.b_dtype, group, k=k, n=n
            )
        return (
            through_map(maps[: len(maps) // 2], kernel.layout_a, kernel.dtype, group * bool(fields.a_stride_batch)),
            through_map(
                maps[len(maps) // 2 : -1], kernel.layout_b, kernel.b_dtype, group * bool(fields.b_stride_batch)
            ),
        )

    def scales(group):
        """One for each element of a, and of b."""
        rows, blocks, columns = {"tensor": (1, 1, 1), "row": (m, 1, n), "block": (m, -(-k // 128), -(-n // 128))}[
            kernel.scaling
        ]
        of_a = through_pointer("scale_a", "fp32", group, m=rows, k=blocks)
        of_b = through_pointer("scale_b", "fp32", group, k=blocks, n=columns)
        if kernel.scaling == "block":
            return of_a.repeat(128, 1)[:, :k], of_b.repeat(128, 0).repeat(128, 1)[:k, :n]
        return of_a, of_b

    def activated(sums, group, rows):
        """Which axes an operand varies along shows in its strides."""
        epilogue = epilogue_of(kernel.activation)
        parts = (sums[:, ::2], sums[:, 1::2]) if epilogue.form == "interleaved" else np.hsplit(sums, len(epilogue.sums))
        inputs = dict(zip(epilogue.sums, parts, strict=True)) | {slot: getattr(fields, slot) for slot in epilogue.slots}
        for slot, kind in kinds_in(kernel.operands).items():
            extents = {"m": m if "m" in kind.axes else 1, "n": width if "n" in kind.axes else 1}
            inputs[slot] = np.broadcast_to(through_pointer(slot, kind.dtype, group, **extents), (m, width))[
                rows
            ].astype(float)
        return np.broadcast_to(values_of(epilogue.expression, NUMPY, inputs)[-1], parts[0].shape)

    def store_quantised(x, group, rows, sharers=None):
        scaling, dtype = kernel.quantizes["scaling"], kernel.quantizes["dtype"]
        down = 128 if scaling == "block" and fields.square_blocks else 1
        across = 128 if scaling == "block" else max(1, width)
        padded = np.pad(magnitudes(x), ((0, -len(x) % down), (0, -width % across if width else scaling != "block")))
        largest = padded.reshape(len(padded) // down, down, padded.shape[1] // across, across).max((1, 3))
        if scaling == "tensor":
            largest = np.full((1, 1), max(magnitudes(each).max(initial=0) for each in sharers or [x]))
        spread = largest if scaling == "tensor" else largest.repeat(down, 0).repeat(across, 1)[: len(x), :width]
        how = scaling, dtype, fields.power_of_two, fields.like_helpers
        through_pointer("out", dtype, group, m=m, n=width)[rows] = quantised(x, spread, *how)[0]
        stored = through_pointer(
            "scale_out", "fp32", group, m=1 if scaling == "tensor" else -(-m // down), n=largest.shape[1]
        )
        stored[slice(None) if scaling == "tensor" else rows] = quantised(largest, largest, *how)[1]

    if fields.parts and not fields.workspace:
        raise AssertionError("K is shared out, but there is no workspace")
    if kernel.adds_up:
        return
    only_quantizes = kernel.quantizes and kernel.quantizes["has_variants"]
    width = k if only_quantizes else n // (1 + is_gated(kernel.activation))
    if fields.zeroes_unowned:
        for group in range(fields.group_count if kernel.grouping == "counts" else 1):
            through_pointer("out", "e4m3" if kernel.quantizes else kernel.out_dtype, group, m=m, n=width)[...] = 0
            if kernel.quantizes:
                through_pointer("scale_out", "fp32", group, m=m, n=-(-width // 128))[...] = 0
    if only_quantizes:
        parts = [part[:2] for part in pieces(kernel.grouping, fields, m, k)]
        xs = [through_pointer("a", kernel.dtype, group, m=m, k=k)[rows].astype(np.float32) for group, rows in parts]
        for (group, rows), x in zip(parts, xs, strict=True):
            store_quantised(x, group, rows, None if fields.scale_out_stride_batch else xs)
        return
    for group, rows, depth in pieces(kernel.grouping, fields, m, k):
        result = np.zeros((m, n))[rows]
        if not result.size:
            continue
        if k and fields.alpha:
            a, b = (each.astype(float) for each in inputs(group))
            if kernel.scaling:
                a, b = (each * scale for each, scale in zip((a, b), scales(group), strict=True))
            result += fields.alpha * (a[rows, depth] @ b[depth])
        if kernel.c_dtype and fields.beta:
            result += fields.beta * through_pointer("c", kernel.c_dtype, group, m=m, n=n)[rows].astype(float)
        if kernel.bias_dtype:
            size = DTYPES[kernel.bias_dtype].itemsize
            address = fields.bias + group * fields.bias_stride_batch * size
            result += strided(address, (n,), (fields.bias_stride_n * size,), kernel.bias_dtype).astype(float)
        if kernel.activation:
            result = (
                ACTIVATIONS[kernel.activation](result)
                if kernel.activation in ACTIVATIONS
                else activated(result, group, rows)
            )
        if kernel.quantizes:
            store_quantised(result.astype(DTYPES[kernel.out_dtype]).astype(np.float32), group, rows)
        elif maps and kernel.align_out == 16:
            index = 0 if kernel.grouping in ("offsets", "indices") else group
            through_map(maps[-1:], kernel.layout_out, kernel.out_dtype, index)[rows] = result
        else:
            through_pointer("out", kernel.out_dtype, group, m=m, n=result.shape[-1])[rows] = result


def windows_through_map(kernel, maps):
    (described,) = {IM2COL_MAP.unpack(ctypes.string_at(address, IM2COL_MAP.size)) for address in maps} - {(0,) * 14}
    address, channels, width, height, count, *strides, left, top, right, bottom, across, down = described
    images = strided(
        address, (count, height, width, channels), (*strides[::-1], DTYPES[kernel.dtype].itemsize), kernel.dtype
    )
    return windows(kernel, images, np.arange(top, height + bottom, down), np.arange(left, width + right, across))


def windows_through_pointer(kernel, fields, m):
    channels, _, stride, padding, _ = kernel.window
    shape = (-(-m // (fields.out_height * fields.out_width)), fields.height, fields.width, channels)
    strides = np.array([fields.image_stride, fields.y_stride, fields.x_stride, 1]) * DTYPES[kernel.dtype].itemsize
    ys, xs = (
        np.arange(count) * stride[i] - padding[i] for i, count in enumerate((fields.out_height, fields.out_width))
    )
    return windows(kernel, strided(fields.a, shape, strides.tolist(), kernel.dtype), ys, xs)[:m]


def windows(kernel, images, ys, xs):
    """A row for each image and each first tap at (y, x)."""
    channels, (taps_y, taps_x), _, _, (down, across) = kernel.window
    y = ys[:, None, None, None] + np.arange(taps_y)[:, None] * down
    x = xs[:, None, None] + np.arange(taps_x) * across
    height, width = images.shape[1:3]
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    taps = np.where(inside[..., None], images[:, y % height, x % width].astype(float), 0)
    return taps.reshape(-1, taps_y * taps_x * channels)


def pieces(grouping, fields, m, k):
    """The (group, rows, range of K) that a launch computes."""
    if hasattr(fields, "pieces"):  # an expert layer's
        return fields.pieces
    if not grouping:
        return [(index, slice(m), slice(k)) for index in range(fields.tiles // fields.group_tiles)]
    entries = m if grouping == "indices" else fields.group_count
    vector = strided(fields.groups, (entries,), (4 * fields.groups_stride,), "int32").tolist()
    return groups_of(grouping, vector, fields.group_count, m, k, fields.group_alignment)
