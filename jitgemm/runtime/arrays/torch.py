"""torch tensors."""

import contextlib
from typing import Any

import torch

from jitgemm.runtime.arrays.library import Library, not_on_gpu
from jitgemm.runtime.arrays.view import Signature
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.errors import ArgumentTypeError

_Tensor = torch.Tensor
_DTYPES = {name: getattr(torch, dtype.long_name) for name, dtype in DTYPES.items()}


class Torch(Library):
    def __init__(self) -> None:
        super().__init__()
        # The public route to the handle costs more than a launch.
        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            self.__dict__["current_stream"] = raw_stream

    def describe(self, array: Any, name: str, stream: int | None) -> tuple[int, Signature]:
        if not isinstance(array, _Tensor):
            return super().describe(array, name, stream)
        if not array.is_cuda:
            raise not_on_gpu(name, "the CPU" if array.is_cpu else str(array.device))
        try:
            pointer, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise ArgumentTypeError(f"{name} must be a dense tensor with memory of its own: {error}") from error
        if strides and strides[-1] == 2 and array.is_neg():  # the imaginary part of a conjugate, negated only in name
            raise ArgumentTypeError(f"{name} is lazily negated; call .resolve_neg() on it first")
        return pointer, (array.shape, strides, array.dtype, array.get_device(), pointer & 15, array.requires_grad)

    def current_stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: int, stream: int | None) -> tuple[Any, int]:
        if stream is None:
            array = like.new_empty(shape, dtype=_DTYPES[dtype])
        else:
            with self._using(stream, device):
                array = like.new_empty(shape, dtype=_DTYPES[dtype])
        return array, array.data_ptr()

    def packed_copy(self, array: Any, stream: int | None) -> Any:
        with self._using(stream, array.get_device()):
            return array.contiguous()

    def records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def _using(self, stream: int | None, device: int) -> Any:
        # The allocator reuses a block in the order of the stream that it was taken on.
        if stream is None or stream == self.current_stream(device):
            return contextlib.nullcontext()
        return torch.cuda.stream(
            torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        )
