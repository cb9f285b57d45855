"""Describes any tensor to the packing kernel, so that a checkpoint's own layout is read where it lies."""

import struct
from typing import Any, NamedTuple, Self

import numpy as np

from jitgemm.arrays import dlpack
from jitgemm.arrays.host import upload
from jitgemm.arrays.library import Library, library_of
from jitgemm.arrays.view import BYTE_STRIDES, HOST, packed_strides
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.spec.formats import DTYPES

# The types that the kernel reads, and their bytes.
TYPES = {"uint8": 1, "int8": 1, "int32": 4, "bf16": 2, "fp16": 2, "fp32": 4, "e4m3": 1, "e8m0": 1, "e2m1x2": 1}
FLOATS = ("bf16", "fp16", "fp32")

BLOCK_BYTES = 16  # of the codes in one of gpt-oss's blocks

_NAMES = {dtype.long_name: name for name, dtype in DTYPES.items()}
_NAMES |= {"|u1": "uint8", "float8_e8m0fnu": "e8m0", "float4_e2m1fn_x2": "e2m1x2"}
_SAME_SIZE = {1: "int8", 2: "float16", 4: "int32"}  # what every library can copy
_LAYOUT = struct.Struct("4q8I")


class Tensor(NamedTuple):
    """An array of any library. Its strides and device are known once it is `on_gpu`."""

    name: str
    array: Any
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()  # in bytes
    device: int = HOST

    @classmethod
    def of(cls, name: str, array: Any) -> Self:
        """Copies nothing, and needs no GPU for an array on the CPU."""
        library = library_of(array)
        if type(library) is Library and not library.on_host:
            shape, _, given, *_ = library.describe(array, name, None, [])[1]
        else:
            shape, given = array.shape, array.dtype
        dtype = str(given).removeprefix("torch.")
        return cls(name, array, tuple(shape), _NAMES.get(dtype, dtype))

    def on_gpu(self, device: int | None = None) -> Self:
        """An array on the CPU is copied to `device`, or to the current GPU."""
        size = TYPES[self.dtype]
        array = _moved(self.array, size, device)
        address, (_, strides, _, found, _, flags) = library_of(array).describe(array, self.name, None, [])
        if strides is None or not flags & BYTE_STRIDES:
            strides = [stride * size for stride in strides or packed_strides(self.shape)]
        if any(offset % size for offset in (address, *strides)):
            raise ArgumentError(f"the address and strides of {self.name} must be multiples of its {size}-byte elements")
        if device not in (None, found):
            raise ArgumentError(f"{self.name} is on GPU {found}, but the weight is on GPU {device}; move them to one")
        return self._replace(array=array, strides=tuple(strides), device=found)


def _moved(array: Any, size: int, device: int | None) -> Any:
    def target() -> int:
        return driver.current_device() if device is None else device

    if hasattr(array, "is_cuda"):  # it stays torch's, so that the packed weight comes from torch's pool
        array = array.detach()
        if array.is_cuda or not array.is_cpu:
            return array
        # torch has no kernel that gathers a strided tensor of FP4.
        return (array.view(array.new_empty(0).byte().dtype) if size == 1 else array).cuda(target())
    place = getattr(array, "__dlpack_device__", None)
    if library_of(array).on_host or (place and place()[0] == dlpack.CPU):
        return upload(np.asarray(array).view(_SAME_SIZE[size]), target())
    return array


def tensor_of(name: str, array: Any, device: int | None = None) -> Tensor:
    """An array on the CPU is copied to `device`, or to the current GPU."""
    if (tensor := Tensor.of(name, array)).dtype not in TYPES:
        raise ArgumentTypeError(f"{name} is {tensor.dtype}, which no packed format is made from")
    return tensor.on_gpu(device)


class Field(NamedTuple):
    """How a tensor gives a value for each (expert, row, column) of a weight. The kernel has the same struct.

    `axes` has a letter for each of the tensor's dimensions: e, n, k, or - for one that has a single element. Along a
    missing axis the value repeats. With b, the tensor has K in two dimensions: blocks, and the bytes of each.
    """

    tensor: Tensor | None
    axes: str = ""
    rows_per_element: int = 1
    columns_per_element: int = 1
    packed_axis: str = ""  # n or k, if an element holds the codes of its several rows or columns
    is_interleaved: bool = False  # whether a word's eight codes are in the order 0, 2, 4, 6, 1, 3, 5, 7
    is_reciprocal: bool = False
    addend: int = 0  # added to each whole element; without a tensor, it is every code
    skipped: int = 0  # elements along K that belong to earlier shards

    def on_gpu(self, device: int | None) -> Self:
        return self._replace(tensor=self.tensor and self.tensor.on_gpu(device))

    @property
    def arguments(self) -> tuple[Any, bytes]:
        """The kernel's pointer and struct."""
        tensor = self.tensor
        strides = dict(zip(self.axes, tensor.strides, strict=True)) if tensor else {}
        strides.setdefault("b", BLOCK_BYTES * strides.get("k", 0))
        return tensor and tensor.array, _LAYOUT.pack(
            *(strides.get(axis, 0) for axis in "enkb"),
            self.rows_per_element,
            self.columns_per_element,
            list(TYPES).index(tensor.dtype) if tensor else 0,
            ("", "n", "k").index(self.packed_axis),
            self.is_interleaved,
            self.is_reciprocal,
            self.addend,
            self.skipped,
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

    @property
    def source(self) -> Tensor:
        """That of the codes, which chooses the weight's GPU and library."""
        assert self.codes.tensor
        return self.codes.tensor

    def on_gpu(self, device: int | None = None) -> Self:
        placed = self._replace(codes=self.codes.on_gpu(device))
        scales, zeros, factors = (each.on_gpu(placed.source.device) for each in (self.scales, self.zeros, self.factors))
        return placed._replace(scales=scales, zeros=zeros, factors=factors)
