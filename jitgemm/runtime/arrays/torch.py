"""torch tensors."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from jitgemm.runtime.arrays.library import PooledLibrary, not_on_gpu
from jitgemm.runtime.arrays.view import Signature, View
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.errors import ArgumentTypeError

_Tensor = torch.Tensor
_increment_version = torch.autograd.graph.increment_version
_DTYPES = {name: getattr(torch, dtype.long_name) for name, dtype in DTYPES.items()}


def _private(path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch._C)


# The shortcuts that torch.compile's own output takes. Each public equivalent costs about as much as a launch.
_raw_stream = _private("_cuda_getCurrentRawStream")
_current_device = _private("_cuda_getDevice") or torch.cuda.current_device
_empty_on_current_device = _private("_dynamo.guards._empty_strided_cuda")
_increment_versions = _private("_increment_version")
_TensorGuards = _private("_dynamo.guards.TensorGuards")


class Torch(PooledLibrary):
    def __init__(self) -> None:
        super().__init__()
        self.has_guards = _TensorGuards is not None
        if _raw_stream:
            setattr(self, "current_stream", _raw_stream)  # noqa: B010
        with contextlib.suppress(TypeError):  # an older one takes a single tensor
            _increment_versions(())
            setattr(self, "changed", _increment_versions)  # noqa: B010

    def describe(self, array: Any, name: str, stream: int | None) -> tuple[int, Signature]:
        if not isinstance(array, _Tensor):
            return super().describe(array, name, stream)
        if not array.is_cuda:
            raise not_on_gpu(name, "the CPU" if array.is_cpu else str(array.device))
        try:
            pointer, strides = array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise ArgumentTypeError(f"{name} must be a dense tensor with memory of its own: {error}") from error
        if array.is_neg():  # the imaginary part of a conjugate, negated only in name
            raise ArgumentTypeError(f"{name} is lazily negated; call .resolve_neg() on it first")
        return pointer, (array.shape, strides, array.dtype, array.get_device(), pointer & 15, array.requires_grad)

    def guard(self, arrays: list[Any]) -> Callable[..., bool] | None:
        # It compares type, dispatch keys (so also lazy negation), dtype, device, requires_grad, sizes and strides.
        if not all(isinstance(array, _Tensor) for array in arrays):
            return None
        if len(set(map(id, arrays))) < len(arrays):  # it refuses a tensor that comes twice, as with c=out
            guards = [self.guard([array]) for array in arrays]
            return lambda *others: all(guard and guard(other) for guard, other in zip(guards, others, strict=True))
        try:
            return _TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]
        except (TypeError, RuntimeError):  # a torch in which it takes other arguments
            self.has_guards = False
            return None

    def changed(self, arrays: tuple[Any, ...]) -> None:
        for array in arrays:
            _increment_version(array)

    def current_stream(self, device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def empty(self, packed: View, stream: int | None) -> tuple[Any, int]:
        _, shape, strides, dtype, device, _, _ = packed
        if stream is None and _empty_on_current_device and _current_device() == device:
            array = _empty_on_current_device(shape, strides, _DTYPES[dtype])
        else:
            with self._using(stream, device):
                array = torch.empty(shape, dtype=_DTYPES[dtype], device=device)
        return array, array.data_ptr()

    def wrote(self, out: Any, stream: int | None) -> None:
        if isinstance(out, _Tensor):
            _increment_version(out)  # so that autograd notices if it had saved the old values
        else:
            super().wrote(out, stream)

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
