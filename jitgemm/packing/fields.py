"""Describes any tensor to the packing kernel, so that a checkpoint's own layout is read where it lies."""

import struct
from typing import Any, NamedTuple

from jitgemm.arrays.host import upload
from jitgemm.arrays.library import library_of
from jitgemm.arrays.view import BYTE_STRIDES, packed_strides
from jitgemm.errors import ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.spec.formats import DTYPES

# The types that the kernel reads, and their bytes.
TYPES = {"uint8": 1, "int32": 4, "bf16": 2, "fp16": 2, "fp32": 4, "e4m3": 1, "e8m0": 1}

_NAMES = {dtype.long_name: name for name, dtype in DTYPES.items()}
_LAYOUT = struct.Struct("3q8I")


class Tensor(NamedTuple):
    """An array of any library, on the GPU."""

    name: str
    array: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str  # a key of TYPES
    device: int


def tensor_of(name: str, array: Any) -> Tensor:
    """An array on the CPU is copied to the current GPU."""
    if library_of(array).on_host:
        array = upload(array, driver.current_device())
    elif hasattr(array, "detach"):
        array = array.detach() if array.is_cuda else array.detach().cuda()
    _, (shape, strides, given, device, _, flags) = library_of(array).describe(array, name, None, [])
    dtype = str(given).removeprefix("torch.")
    if (dtype := _NAMES.get(dtype, dtype)) not in TYPES:
        raise ArgumentTypeError(f"{name} is {dtype}, which no packed format is made from")
    if strides is None or not flags & BYTE_STRIDES:
        strides = [stride * TYPES[dtype] for stride in strides or packed_strides(shape)]
    return Tensor(name, array, tuple(shape), tuple(strides), dtype, device)


class Field(NamedTuple):
    """How a tensor gives a value for each (expert, row, column) of a weight. The kernel has the same struct."""

    tensor: Tensor | None
    axes: str = ""  # one of e, n and k for each of the tensor's dimensions; along a missing one, the value repeats
    rows_per_element: int = 1
    columns_per_element: int = 1
    packed_axis: str = ""  # n or k, if an element holds the codes of its several rows or columns
    is_interleaved: bool = False  # whether a word's eight codes are in the order 0, 2, 4, 6, 1, 3, 5, 7
    is_reciprocal: bool = False
    addend: int = 0  # added to each whole element; without a tensor, it is every code

    @property
    def arguments(self) -> tuple[Any, bytes]:
        """The kernel's pointer and struct."""
        tensor = self.tensor
        strides = dict(zip(self.axes, tensor.strides, strict=True)) if tensor else {}
        return tensor and tensor.array, _LAYOUT.pack(
            *(strides.get(axis, 0) for axis in "enk"),
            self.rows_per_element,
            self.columns_per_element,
            list(TYPES).index(tensor.dtype) if tensor else 0,
            ("", "n", "k").index(self.packed_axis),
            self.is_interleaved,
            self.is_reciprocal,
            self.addend,
            0,
        )


class Quantised(NamedTuple):
    """A layer that a checkpoint has quantised already."""

    format: str
    group_size: int | None  # as `group_size_for` gives it
    shape: tuple[int, ...]  # [N, K] or [E, N, K]
    codes: Field
    scales: Field
    zeros: Field = Field(None)
    factors: Field = Field(None)  # nvfp4's scale for the tensor, which may differ by row and by expert
    group_of_column: Any = None  # for act-order, a NumPy vector; an element of scales and zeros then covers 1 column
