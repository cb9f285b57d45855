"""`PackedWeight`, and `pack`, which makes one."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from jitgemm.arrays.array import Array
from jitgemm.arrays.host import download
from jitgemm.arrays.library import Library, library_of
from jitgemm.arrays.pooled import PooledLibrary
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.packing.act_order import Sorted, sorted_columns
from jitgemm.packing.checkpoints import read_layers
from jitgemm.packing.fields import FLOATS, Quantised, Tensor, tensor_of
from jitgemm.packing.packer import Packer, check_not_capturing, empty_like, unpacked
from jitgemm.spec import checks
from jitgemm.spec.packing import RUN_ROWS, Packed, Packing, group_size_for
from jitgemm.spec.traits import MAX_EXTENT


class PackedWeight(Packed):
    """A weight of [N, K], or experts of [E, N, K], in the order that the kernels decode it.

    `pack` and `from_checkpoint` make one. It stands for `weight` in `linear`, and for the transposed `b` in `gemm`,
    `grouped_gemm` and a `Plan`. Its layout may change between releases, so it cannot be pickled.
    """

    def __init__(self, packing: Packing, like: Tensor, library: Library) -> None:
        """The memory comes from the library of `like`, and `unpack` answers in `library`'s arrays."""
        check_not_capturing(library_of(like.array), like.device)
        self.packing, self.device, self._library = packing, like.device, library
        self.storage = empty_like(like.array, (packing.nbytes,), "int8", like.device)
        self._overflow: Array | None = None

    @classmethod
    def from_checkpoint(
        cls, tensors: Mapping[str, Any] | Sequence[Mapping[str, Any]], quantization_config: Any
    ) -> Self:
        """Packs a layer that is quantised already, and keeps every code and scale as it is.

        Args:
            tensors: The layer's arrays by their own names, such as `qweight`, `qzeros` and `scales`. A list of such
                layers, such as q, k and v, is fused along N.
            quantization_config: That entry of the model's config.json, as a dict or an object with `to_dict()`.
                docs/checkpoints.md lists the schemes.
        """
        return cls.from_parts(read_layers(tensors, quantization_config))

    @classmethod
    def from_parts(cls, parts: Sequence[Quantised], into: Self | None = None) -> Self:
        """For jitgemm's own use. Given `into`, it is like `update`."""
        packing, columns = packing_of(parts)
        placed = [parts[0].on_gpu(into.device if into else None)]
        placed += [part.on_gpu(placed[0].source.device) for part in parts[1:]]
        if into and into.packing != packing:
            raise ArgumentError(f"the packed weight is {into.packing}, but the new one is {packing}")
        if into:
            into._wait_for_readers()
        weight = into or cls(packing, placed[0].source, library_of(parts[0].source.array))
        Packer(weight.storage, packing, weight.device).pack_codes(placed, columns)
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packing.shape

    @property
    def format(self) -> str:
        return self.packing.format

    @property
    def group_size(self) -> int | None:
        """The weights of a row that share a scale: -1 for all, and None for "lossless"."""
        return self.packing.group_size

    @property
    def act_order_k(self) -> int | None:
        """For a GPTQ act-order weight, the K of its sorted columns. A `Problem` needs it."""
        return self.packing.act_order_k

    @property
    def nbytes(self) -> int:
        """The GPU memory that it holds."""
        return self.packing.nbytes + (self._overflow.shape[0] if self._overflow else 0)

    def unpack(self) -> Any:
        """The exact values, in a new fp32 array of the library that the weight came from."""
        result = unpacked(self.storage, self.packing, "fp32", self.device)
        if self._library.on_host:
            return download(result)
        return self._library.deliver(result, result.stream) if type(result) is Array else result

    def update(self, weight: Any) -> None:
        """Packs new values into the same memory, so that captured graphs and plans stay valid.

        It waits for all the GPU's queued work first, and for its own before it returns.
        """
        values = _values_for(self.format, weight, self.device)
        if (values.shape, values.device) != (self.shape, self.device):
            raise ArgumentError(
                f"the packed weight is {list(self.shape)} on GPU {self.device}, but the new one is "
                f"{list(values.shape)} on GPU {values.device}"
            )
        check_not_capturing(library_of(values.array), self.device)
        self._wait_for_readers()
        self._write(values)

    def __repr__(self) -> str:
        return f"<PackedWeight {list(self.shape)} as {self.format}, {self.nbytes:,} bytes on GPU {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a PackedWeight cannot be pickled or copied, since its layout may change between releases; store the plain "
            "weight or the checkpoint's tensors, and pack them again"
        )

    def _wait_for_readers(self) -> None:
        check_not_capturing(library_of(self.storage), self.device)
        with driver.on_device(self.device):
            driver.call("cuCtxSynchronize")  # any stream may still be reading the old values

    def _write(self, values: Tensor) -> None:
        self._overflow = Packer(self.storage, self.packing, self.device).pack_values(values)
        # A backward pass keeps the storage alone, and a graph keeps its memory. Freeing waits for queued launches.
        library = library_of(self.storage)
        memory = library.memory_of(self.storage) if isinstance(library, PooledLibrary) else self.storage.owner
        for holder in (self.storage, memory):
            if hasattr(holder, "__dict__"):
                holder.jitgemm_overflow = self._overflow


def pack(weight: Any, format: str, *, group_size: int | None = None) -> PackedWeight:
    """Packs a weight of [N, K], or experts of [E, N, K], rounding each value to the nearest that the format holds.

    Args:
        weight: bf16, fp16 or fp32, of any library and with any strides.
        format: "lossless", which is for bf16 and keeps every bit, "int4", "int8", "e4m3", "mxfp4" or "nvfp4".
        group_size: How many weights of a row share a scale: a multiple of 16, or -1 for the whole row. It is 128 by
            default for the integers, and -1 for "e4m3". The other formats have their own.
    """
    values = _values_for(format, weight)
    packing = Packing(format, group_size_for(format, group_size, values.shape[-1]), values.shape)
    packed = PackedWeight(packing, values, library_of(weight))
    packed._write(values)
    return packed


def _values_for(format: str, weight: Any, device: int | None = None) -> Tensor:
    group_size_for(format, None, 0)  # a mistyped format should show before anything is copied
    values = tensor_of("weight", weight, device)
    allowed = ("bf16",) if format == "lossless" else FLOATS
    if values.dtype not in allowed:
        advice = "for a weight that is quantised already, use PackedWeight.from_checkpoint"
        if values.dtype in ("fp16", "fp32"):
            advice = "converting it to bf16 would lose bits, so that is left to you"
        raise ArgumentTypeError(
            f"{format} is packed from {' or '.join(allowed)}, but weight is {values.dtype}; {advice}"
        )
    if len(values.shape) not in (2, 3):
        raise ArgumentError(f"weight must be [N, K] or [E, N, K], but has shape {list(values.shape)}")
    checks.integer("each of weight's sizes", max(values.shape), 0, MAX_EXTENT)
    return values


def packing_of(parts: Sequence[Quantised]) -> tuple[Packing, Sorted | None]:
    """Of the weight that they make together, and under act-order its columns."""
    first = parts[0]
    _check_fusable(parts)
    columns = None if first.group_of_column is None else sorted_columns(first.format, first.group_of_column)
    shape = (*first.shape[:-2], sum(part.shape[-2] for part in parts), first.shape[-1])
    packing = Packing(first.format, first.group_size, shape)
    if columns:
        packing = packing._replace(group_size=columns.group_size, act_order_k=len(columns.order))
    checks.integer("each of the packed weight's sizes", max(*shape, packing.stored_k), 0, MAX_EXTENT)
    return packing, columns


def _check_fusable(parts: Sequence[Quantised]) -> None:
    def kind(part: Quantised) -> tuple[Any, ...]:
        return part.format, part.group_size, part.shape[:-2], part.shape[-1]

    for index, part in enumerate(parts):
        if kind(part) != kind(parts[0]):
            raise ArgumentError(
                f"fused layers need one (format, group size, experts, K), but layer 0 has {kind(parts[0])} and layer "
                f"{index} has {kind(part)}"
            )
        if not np.array_equal(part.group_of_column, parts[0].group_of_column):
            raise ArgumentError(f"fused layers need one g_idx, but layer {index} has another than layer 0")
        if part.shape[-2] % RUN_ROWS and index < len(parts) - 1:
            raise ArgumentError(f"a fused layer's N must be a multiple of {RUN_ROWS}, not {part.shape[-2]}")
