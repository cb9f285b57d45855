"""Launches the kernels that write a packed weight's memory, and that read it back."""

import struct
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from jitgemm import process
from jitgemm.arrays.array import Array, allocate
from jitgemm.arrays.host import copy_to_device, copy_to_host, upload
from jitgemm.arrays.library import Library, library_of
from jitgemm.arrays.pooled import PooledLibrary
from jitgemm.arrays.view import View, packed_strides
from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver, streams
from jitgemm.jit.cache.fetch import missed
from jitgemm.jit.program import Program
from jitgemm.kernels.family import template_named
from jitgemm.packing.act_order import Sorted
from jitgemm.packing.fields import TYPES, Field, Quantised, Tensor
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.packing import BLOCK_K, PANEL_ROWS, RUN_ROWS, Blocks, Packing
from jitgemm.spec.target import Target

_THREADS = 256
_SCALE_BYTES = 8  # of the kernel's `Scale`
_SLOT_BYTES = RUN_ROWS * BLOCK_K // 2  # the four bits that each weight of a wide run lacks


class _FormatProgram(Program):
    """Warming any problem of its format builds it, so a miss names a small one."""

    def __init__(self, verb: str, blocks: Blocks, constants: dict[str, Any]) -> None:
        constants = {"packed": blocks.constants(), **constants, "threads": _THREADS}
        super().__init__(template_named(f"packing/{verb}.cu.j2"), f"jitgemm_{verb}", constants=constants)
        self._verb, self._blocks = verb, blocks

    def _missed(self, target: Target) -> None:
        format, group = self._blocks
        flags = f"--shape 1x{PANEL_ROWS}x{BLOCK_K}" + " --dtype fp16" * (self._constants.get("out_dtype") == "fp16")
        flags += f" --b-format {format}" + f" --group-size {group}" * bool(self._blocks.known.group_size)
        missed(f"the kernel that {self._verb}s {format}", f"jitgemm warm --target {target} {flags}")


@process.once
def packing_program(blocks: Blocks, packs: str) -> Program:
    """`packs` is "scales", which chooses them for "values" to round to, or a checkpoint's "codes"."""
    return _FormatProgram("pack", blocks, {"packs": packs, "types": list(TYPES)})


@process.once
def unpacking_program(blocks: Blocks, dtype: str) -> Program:
    return _FormatProgram("unpack", blocks, {"out_dtype": dtype})


def empty_like(array: Any, shape: tuple[int, ...], dtype: str, device: int) -> Any:
    """From the pool of the array's library, if it has one, so that what plain weights gave back is used again."""
    library = library_of(array)
    if not isinstance(library, PooledLibrary):
        return allocate(shape, dtype, device)
    return library.empty(View("a packed weight", shape, packed_strides(shape), dtype, device), None)[0]


class Packer:
    """Writes `storage`. Kernels read a packed weight before their wait, so each method returns only once it is done."""

    def __init__(self, storage: Any, packing: Packing, device: int) -> None:
        self._storage, self._packing, self._device = storage, packing, device
        library = library_of(storage)
        self._stream = library.current_stream(device)
        self._address = library.describe(storage, "a packed weight", None, [])[0]

    def pack_values(self, weight: Tensor) -> Array | None:
        """Returns the overflow area that the storage now points to, if it needs one."""
        packing, values = self._packing, Field(weight, "enk"[-len(weight.shape) :]).arguments
        part = self._part(0, packing.shape[-2])
        if packing.format == "lossless":
            return self._pack_lossless(part, values)
        order = self._address + packing.order_offset if packing.act_order_k else None
        scales = self._scratch(prod(packing.shape[:-1]) * self._groups[1] * _SCALE_BYTES)
        largest = None
        if packing.blocks.known.has_row_factors:
            largest = self._zeroed(prod(packing.shape[:-2]))
            self._launch("scales", None, part, *values, order, largest)
        self._launch("scales", scales, part, *values, order, largest)
        self._launch("values", self._storage, part, *values, order, scales)
        self._finish()
        return None

    def pack_codes(self, parts: Sequence[Quantised], columns: Sorted | None) -> None:
        """`parts` follow each other along N."""
        order = groups = None
        if columns:
            order, groups = self._address + self._packing.order_offset, upload(columns.groups, self._device)
            streams.synchronize(self._device, self._stream)  # the pool may have taken the memory from queued work
            with driver.on_device(self._device):
                copy_to_device(order, columns.order)
        first_row = 0
        for part in parts:
            fields = [each for field in (part.codes, part.scales, part.zeros, part.factors) for each in field.arguments]
            self._launch("codes", self._storage, self._part(first_row, part.shape[-2]), order, groups, *fields)
            first_row += part.shape[-2]
        self._finish()

    def _pack_lossless(self, part: bytes, values: tuple[Any, bytes]) -> Array | None:
        """The first launch counts the runs that overflow. If there are any, a second one has room for them."""
        taken, count = self._zeroed(1), np.zeros(1, np.uint32)
        self._launch("values", self._storage, part, *values, None, taken)
        with driver.on_device(self._device):
            copy_to_host(count, library_of(taken).describe(taken, "the count", None, [])[0], self._stream)
        overflow = allocate((int(count[0]) * _SLOT_BYTES,), "int8", self._device) if count[0] else None
        if overflow:
            self._launch("values", self._storage, part, *values, overflow.pointer, self._zeroed(1))
        self._finish()
        return overflow

    def _finish(self) -> None:
        streams.synchronize(self._device, self._stream)
        library_of(self._storage).wrote(self._storage, None)  # so that no call waits for this stream

    @property
    def _groups(self) -> tuple[int, int]:
        """The length of a group, and how many a row has."""
        k, size = self._packing.stored_k, self._packing.group_size or 0
        size = size if 0 < size < k else max(1, k)
        return size, ceil_div(k, size)

    def _part(self, first_row: int, rows: int) -> bytes:
        *experts, n, _ = self._packing.shape
        return struct.pack("7I", prod(experts), n, self._packing.stored_k, first_row, rows, *self._groups)

    def _scratch(self, size: int) -> Any:
        return empty_like(self._storage, (max(1, size),), "int8", self._device)

    def _zeroed(self, words: int) -> Any:
        array = self._scratch(4 * words)
        address = library_of(array).describe(array, "scratch", None, [])[0]
        with driver.on_device(self._device):
            driver.call("cuMemsetD8Async", address, 0, 4 * words, self._stream or streams.LEGACY_STREAM)
        return array

    def _launch(self, packs: str, *arguments: Any) -> None:
        packing_program(self._packing.blocks, packs).launch(*arguments, block=_THREADS, stream=self._stream)


def check_not_capturing(library: Library, device: int) -> None:
    if streams.is_capturing(device, library.current_stream(device)):
        raise ArgumentError("packing waits for the GPU, which a graph cannot capture; pack before the capture begins")


def unpacked(storage: Any, packing: Packing, dtype: str, device: int, sm_count: int | None = None) -> Any:
    """A new array of the storage's library, written on that library's current stream."""
    result, (*experts, n, k) = empty_like(storage, packing.shape, dtype, device), packing.shape
    sizes, has_order = (prod(experts), n, packing.stored_k), bool(packing.act_order_k)
    program = unpacking_program(packing.blocks, dtype)
    program.launch(storage, *sizes, result, k, has_order, block=_THREADS, sm_count=sm_count)
    return result
